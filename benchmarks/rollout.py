"""A rollout to many nodes: many keys, many aliases, and crowds. Prints a Markdown table.

It needs wrk and curl on the PATH. Requests are drawn at random, contenders take turns, and each figure is a median.
"""

import argparse
import asyncio
import json
import signal
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import cached_property
from itertools import count
from pathlib import Path

import psutil
import servers
from filling import digest, fill, write_aliases
from models import write_chain
from servers import ask_each

from service import medians, print_table, row

KEYS, ALIASES = 10_000, 1000
NODE = "?compute_capability=8.9"


def resolving(names):
    return [f"/aliases/{name}{NODE}" for name in names]


class Rollout:
    def __init__(self, folder):
        self.folder = folder
        self._models = count()

    @cached_property
    def filled(self):
        filled = fill(self.folder / "cache", KEYS)
        write_aliases(self.folder / "cache", filled.record, {f"model-{it}": [filled.keys[it]] for it in range(ALIASES)})
        return filled

    @contextmanager
    def beside_bare_fastapi(self):
        hit = self.filled.requests[0].encode()
        with servers.trtcache(self.folder / "cache") as server:
            (self.folder / "hit").write_bytes(server.get("/engines", "POST", hit))
            (self.folder / "info").write_bytes(b"{}")
            with servers.bare_fastapi(self.folder) as bare:
                yield server, bare

    def rate(self, url, **load):
        return lambda: servers.wrk(self.folder, url, connections=16, seconds=2, **load)["requests"]

    def new_model(self, nodes):
        return write_chain(self.folder / f"chain-{(number := next(self._models))}.onnx", nodes, seed=number)

    def hits(self):
        bodies, paths = self.filled.requests, resolving(f"model-{it}" for it in range(ALIASES))
        with self.beside_bare_fastapi() as (server, bare):
            first = statistics.median(ask_each(server.url, [("POST", "/engines", it) for it in bodies]))
            hits = medians(*(self.rate(f"{it.url}/engines", bodies=bodies) for it in (server, bare)))
            ask_each(server.url, [("GET", it, None) for it in paths])
            aliases = medians(*(self.rate(it.url, paths=paths) for it in (server, bare)))
            memory = psutil.Process(server.pid).memory_info().rss
            assert server.builds() == 0
        yield row(f"Hits by digest, over {KEYS:,} keys", "≥ 0.5", *hits, "bare FastAPI", "{:,.0f}/s")
        yield row(f"Resolving, over {ALIASES:,} aliases", "≥ 0.5", *aliases, "bare FastAPI", "{:,.0f}/s")
        yield "A key's first hit in a new server process", "", f"{first * 1000:.1f} ms", "", ""
        yield "The server's resident memory after these", "", f"{memory / 1e6:.0f} MB", "", ""

    def history(self):
        def with_aliases(name, aliases, revisions):
            filled = fill(cache := self.folder / name, 102)
            names = {f"model-{it}": filled.keys[:1] for it in range(aliases)}
            write_aliases(cache, filled.record, names | {"long": filled.keys[:2] * (revisions // 2)})
            return cache, iter(filled.keys[2:])

        def deleting(server, keys):
            requests = lambda: [("DELETE", f"/engines/{next(keys)}", None) for _ in range(20)]  # noqa: E731
            return lambda: statistics.median(ask_each(server.url, requests())) * 1000

        (many, many_keys), (few, few_keys) = with_aliases("many", 3000, 10_000), with_aliases("few", 10, 10)
        with servers.trtcache(many) as large, servers.trtcache(few) as small:
            rates = medians(*(self.rate(it.url, paths=resolving(["long"])) for it in (large, small)), rounds=3)
            deletes = medians(deleting(large, many_keys), deleting(small, few_keys))
        yield row("Resolving an alias with 10,000 revisions", "≤ 1.5", *(1000 / it for it in rates), "10", "{:.3f} ms")
        yield row("A DELETE among 3,000 aliases", "≤ 1.5", *deletes, "10 aliases", "{:.1f} ms")

    def crowd(self):
        def cpu_for(requests):
            model, before = self.new_model(10_000), server.cpu_seconds()
            with ThreadPoolExecutor(requests) as pool:
                posts = [
                    pool.submit(servers.curl, f"{server.url}/engines", f"-Fmodel=@{model}") for _ in range(requests)
                ]
                while not all(post.done() for post in posts):
                    slowest.append(max(ask_each(server.url, [("GET", "/readyz", None), ("POST", "/engines", hit)])))
                    time.sleep(0.2)
            used = server.cpu_seconds() - before
            server.get(f"/engines/{json.loads(posts[0].result())['key']}/cancel", "POST")
            return used

        # The server's one slot is taken, so that the figures hold the requests' own work and no build.
        with servers.trtcache(self.folder / "crowd", "--max-builds=1") as server:
            server.post(small := self.new_model(1))
            hit, slowest = json.dumps({"model": digest(small)}), []
            with self.paused_build(server):
                times = medians(lambda: cpu_for(64), lambda: cpu_for(1), rounds=3)
        yield row("CPU for 64 equal first requests, 10,000 nodes", "≤ 3", *times, "one request", "{:.2f} s")
        yield "The slowest `/readyz` or hit meanwhile", "answers", f"{max(slowest) * 1000:.0f} ms", "", ""

    def waiting(self):
        async def wait(key, is_stream):
            # These are plain sockets, because an HTTP client's pool of 500 connections would add its own delay.
            reader, writer = await asyncio.open_connection(*server.url.removeprefix("http://").split(":"))
            path = f"/engines/{key}/events" if is_stream else f"/engines/{key}?wait=600"
            with closing(writer):
                writer.write(f"GET {path} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n".encode())
                assert b"cancelled" in await reader.read()
            return time.perf_counter()

        async def measure():
            waits = [[asyncio.create_task(wait(key, it % 2)) for it in range(10)] for key in keys]
            await asyncio.sleep(6)
            before = server.cpu_seconds()
            await asyncio.sleep(10)
            share, delays = (server.cpu_seconds() - before) / 10, []
            assert not any(it.done() for group in waits for it in group)
            for key, group in zip(keys, waits, strict=True):
                await asyncio.to_thread(other.get, f"/engines/{key}/cancel", "POST")
                changed = time.perf_counter()
                delays.append(max(await asyncio.gather(*group)) - changed)
            return share, max(delays)

        cache = self.folder / "waiting"
        with servers.trtcache(cache, "--max-builds=1") as server, self.paused_build(server):  # noqa: SIM117
            with servers.trtcache(cache, "--max-builds=1") as other:
                started = time.perf_counter()
                key = self.submit(server, self.new_model(1))
                while json.loads(server.get(f"/engines/{key}"))["status"] == "queued":
                    time.sleep(0.01)
                taken = time.perf_counter() - started
                assert json.loads(server.get(f"/engines/{key}?wait=600"))["status"] == "ready"
                built = time.perf_counter() - started
                assert other.builds() == 1
                with self.paused_build(other):
                    keys = [self.submit(server, self.new_model(1)) for _ in range(50)]
                    share, delay = asyncio.run(measure())
        yield "500 idle waits and event streams, on 50 jobs", "≤ 5% of a core", f"{share:.1%}", "", ""
        yield "The slowest of them to answer another process's change", "≤ 0.3 s", f"{delay:.2f} s", "", ""
        yield (
            "A job queued on a busy server, beside an idle one",
            "≤ 2 s",
            f"begun in {taken:.2f} s, built in {built:.2f} s",
            "",
            "",
        )

    def submit(self, server, model):
        return json.loads(servers.curl(f"{server.url}/engines", f"-Fmodel=@{model}"))["key"]

    @contextmanager
    def paused_build(self, server):
        """Occupy one of a server's slots with a real worker, which is stopped so that it uses no CPU."""
        key, workers = self.submit(server, self.new_model(2000)), []
        while not workers:
            workers = [it for child in psutil.Process(server.pid).children() for it in child.children()]
        workers[0].send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            server.get(f"/engines/{key}/cancel", "POST")


ROWS = ("hits", "history", "crowd", "waiting")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        benchmark = Rollout(Path(folder))
        print_table(cells for name in arguments.rows for cells in getattr(benchmark, name)())


if __name__ == "__main__":
    main()
