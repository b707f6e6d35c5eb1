"""Starting trtcache and its peers on loopback, and loading them with wrk."""

import http.client
import json
import os
import random
import re
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

COMMAND = str(Path(sys.executable).with_name("trtcache"))

_NGINX = """
daemon off; master_process off; pid nginx.pid; error_log stderr; events {{}}
http {{
    access_log off; sendfile on; tcp_nopush on;
    client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
    server {{ listen 127.0.0.1:{port}; root .; }}
}}
"""
_BARE_FASTAPI = """
import sys, pathlib, fastapi, uvicorn
app, hit, info = fastapi.FastAPI(), pathlib.Path("hit").read_bytes(), pathlib.Path("info").read_bytes()
@app.post("/engines")
async def post(): return fastapi.Response(hit, media_type="application/json")
@app.get("/aliases/{name}")
async def resolve(name: str): return fastapi.Response(hit, media_type="application/json")
@app.get("/info")
async def get(): return fastapi.Response(info, media_type="application/json")
uvicorn.run(app, port=int(sys.argv[1]), access_log=False)
"""
_REPORT = """
done = function(summary, latency)
    local errors, seconds = summary.errors, summary.duration / 1e6
    print(string.format('{"requests": %f, "bytes": %f, "p99": %f, "errors": %d}', summary.requests / seconds,
        summary.bytes / seconds, latency:percentile(99) / 1000, errors.status + errors.read + errors.timeout))
end
"""
_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@dataclass(frozen=True)
class Server:
    url: str
    pid: int
    start_seconds: float

    def get(self, path, method="GET", data=None):
        with _direct.open(urllib.request.Request(self.url + path, data, method=method)) as response:
            return response.read()

    def post(self, model, options=None, *external):
        """As a pipeline does it. Returns the record."""
        parts = [
            f"model=@{model}",
            f"options={json.dumps(options or {})}",
            *(f"external_data=@{it}" for it in external),
        ]
        return json.loads(curl(f"{self.url}/engines?wait=600", *(f"-F{part}" for part in parts)))

    def cpu_seconds(self):
        """The CPU time of the server and of all its child processes, living or ended."""
        total = 0
        for process in [main := psutil.Process(self.pid), *main.children(recursive=True)]:
            with suppress(psutil.Error):
                total += sum(process.cpu_times()[:4])
        return total

    def builds(self):
        return int(float(re.search(rb"^trtcache_builds_total (.*)", self.get("/metrics"), re.MULTILINE)[1]))


def curl(*arguments):
    return subprocess.run(["curl", "-sS", "--fail-with-body", *arguments], check=True, stdout=subprocess.PIPE).stdout


@contextmanager
def _running(command_for, folder, probe):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("TRTCACHE_")}
    command, started, log = command_for(port), time.perf_counter(), folder / f"{port}.log"
    with log.open("wb") as file, subprocess.Popen(command, cwd=folder, env=environment, stderr=file) as process:
        try:
            while True:
                try:
                    _direct.open(f"http://127.0.0.1:{port}{probe}").close()
                    break
                except OSError:
                    if process.poll() is not None:
                        raise SystemExit(log.read_text()) from None
                    time.sleep(0.01)
            yield Server(f"http://127.0.0.1:{port}", process.pid, time.perf_counter() - started)
        finally:
            process.terminate()


def trtcache(cache, *flags):
    """It has its default settings, so it logs each request, which the peers do not."""
    command = [COMMAND, "serve", f"--cache-dir={cache}", *flags]
    return _running(lambda port: [*command, f"--port={port}"], cache.parent, "/readyz")


def nginx(folder):
    def command_for(port):
        (folder / "nginx.conf").write_text(_NGINX.format(port=port))
        return ["nginx", "-p", folder, "-c", "nginx.conf", "-e", "stderr"]

    return _running(command_for, folder, "/nginx.conf")


def bare_fastapi(folder):
    return _running(lambda port: [sys.executable, "-c", _BARE_FASTAPI, str(port)], folder, "/info")


def wrk(folder, url, *, connections, seconds, bodies=(), paths=()):
    """Requests and bytes a second, and the 99th percentile in ms. Each request has a random body or path."""
    script = _REPORT
    if bodies:
        script += 'wrk.method = "POST"; wrk.headers["Content-Type"] = "application/json"\n'
    if bodies or paths:
        (folder / "lines").write_text("\n".join(bodies or paths))
        script += 'lines = {}; for line in io.lines("lines") do table.insert(lines, line) end\n'
        script += f"math.randomseed({random.randrange(2**31)})\n"
        arguments = "nil, nil, nil, " if bodies else "nil, "
        script += f"request = function() return wrk.format({arguments}lines[math.random(#lines)]) end\n"
    (folder / "wrk.lua").write_text(script)
    command = ["wrk", "-t1", f"-c{connections}", f"-d{seconds}s", "--timeout=30s", "-swrk.lua", url]
    result = json.loads(subprocess.run(command, cwd=folder, check=True, capture_output=True).stdout.splitlines()[-1])
    if result["errors"]:
        raise SystemExit(f"{result['errors']} requests to {url} failed")
    return result


def ask_each(url, requests):
    """Send each (method, path, body) once, over one connection. Returns the seconds that each took."""
    times = []
    with closing(http.client.HTTPConnection(url.removeprefix("http://"))) as connection:
        for method, path, body in requests:
            started = time.perf_counter()
            connection.request(method, path, body, {"Content-Type": "application/json"})
            text = (response := connection.getresponse()).read()
            times.append(time.perf_counter() - started)
            assert response.status < 300, text
    return times
