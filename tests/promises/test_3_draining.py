"""Promise 3 when a server is told to stop: running builds finish, and the next server runs the rest."""

import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil

from tests.support import models
from tests.support.desk import Desk, Order
from tests.support.processes import is_gone
from tests.support.server import Server, eventually


def test_sigterm_to_every_process_lets_the_running_build_finish_and_keeps_the_queue(tmp_path):
    with Server(tmp_path, "--max-builds", "1", "--drain-timeout", "150") as server, ThreadPoolExecutor() as pool:
        with server.held_build() as post:
            running = pool.submit(post)
            server.worker()
            queued = pool.submit(server.post, models.dense())
            eventually(lambda: server.client.get("/engines?status=queued").json()["items"])
            descendants = psutil.Process(server.process.pid).children(recursive=True)
            for process in [*descendants, server.process]:  # as systemd does, in the worst order
                process.terminate()
            assert (queued.result().status_code, queued.result().json()["status"]) == (202, "queued")
            assert not running.done()
        assert running.result().status_code == 201
        server.process.wait(60)
        eventually(lambda: all(map(is_gone, descendants)))
    assert server.files("tmp") == set()
    with Desk(tmp_path) as next_server:
        next_server.work()
        assert (next_server.builds, next_server.service.record(queued.result().json()["key"]).status) == (1, "ready")


def test_ctrl_c_while_the_fork_server_imports_puts_no_traceback_in_the_log(tmp_path):
    def importing():
        for child in psutil.Process(server.process.pid).children() if hasattr(server, "process") else []:
            with suppress(psutil.Error, OSError):  # the probe of TensorRT comes and goes
                if "forkserver" in " ".join(child.cmdline()) and "numpy" in Path(f"/proc/{child.pid}/maps").read_text():
                    return child
        return None

    def interrupt():
        (fork_server := eventually(importing)).send_signal(signal.SIGINT)
        return fork_server

    server = Server(tmp_path)
    with ThreadPoolExecutor() as pool:
        interrupted = pool.submit(interrupt)
        with server:
            fork_server = interrupted.result()
            server.build(models.dense())
            assert not is_gone(fork_server)
    assert {line["level"] for line in server.log_lines()} == {"info"}


def test_a_build_that_outlasts_the_drain_is_run_by_the_next_server(folder):
    def too_slow(settings, job, folder, is_wanted):
        assert is_wanted()
        desk.service.runner.drain(0)
        assert not is_wanted()

    with Desk(folder, worker=too_slow) as desk:
        key = desk.submit(Order()).key
        desk.work()
        assert desk.service.record(key).is_active
    with Desk(folder) as desk:
        desk.work()
        assert desk.service.record(key).status == "ready"
