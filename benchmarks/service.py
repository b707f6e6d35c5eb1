"""The service beside nginx, a bare FastAPI route and Polygraphy. Prints a Markdown table.

It needs nginx, wrk and curl on the PATH, Polygraphy in this environment, 8 GB of memory and 25 GB in TMPDIR.
Contenders take turns, and each figure is a median.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import cached_property
from itertools import count
from pathlib import Path

import psutil
import servers
from filling import digest, fill
from models import write_products, write_resnet50

from trtcache.store.disk.layout import Layout
from trtcache.store.store import Store

SHAPES = {"min": [1, 3, 224, 224], "opt": [8, 3, 224, 224], "max": [32, 3, 224, 224]}
OPTIONS = {"profiles": [{"input": SHAPES}]}
ROUNDS, SECONDS = 5, 2


def medians(*contenders, rounds=ROUNDS):
    results = [[contender() for contender in contenders] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*results, strict=True)]


def timed(work):
    os.sync()  # so that nobody pays for writing what another left
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def print_table(rows):
    print("| Work | Target | trtcache | Beside | Ratio |\n|---|---|---|---|---|")
    for cells in rows:
        print(f"| {' | '.join(cells)} |", flush=True)


def row(work, target, ours, theirs, peer, form):
    return work, target, form.format(ours), f"{form.format(theirs)}, {peer}", f"{ours / theirs:.2f}"


class Benchmark:
    def __init__(self, folder, resnet):
        self.folder = folder
        self.resnet = resnet or write_resnet50(folder / "resnet50.onnx")
        self.hit = json.dumps({"model": digest(self.resnet), "options": OPTIONS})
        self._variants = count(1)

    @cached_property
    def large(self):
        return write_products(self.folder / "large")

    @contextmanager
    def fresh_cache(self):
        with tempfile.TemporaryDirectory(dir=self.folder) as cache:
            yield Path(cache)

    @contextmanager
    def warm_server(self):
        with self.fresh_cache() as cache, servers.trtcache(cache) as server:
            yield server, server.post(self.resnet, OPTIONS)["key"]

    @contextmanager
    def beside_bare_fastapi(self):
        with self.warm_server() as (server, key):
            (self.folder / "hit").write_bytes(server.get("/engines", "POST", self.hit.encode()))
            (self.folder / "info").write_bytes(server.get(f"/engines/{key}/info"))
            with servers.bare_fastapi(self.folder) as bare:
                yield server, bare, key

    def fine_tuned(self):
        """ResNet-50 with other weights each time, so that nothing of it is known."""
        path = shutil.copyfile(self.resnet, self.folder / "tuned.onnx")
        with path.open("r+b") as file:
            file.seek(path.stat().st_size // 2)
            file.write(next(self._variants).to_bytes(2, "little") * 4)
        return path

    def rate(self, url, figure="requests", connections=16, **load):
        return lambda: servers.wrk(self.folder, url, connections=connections, seconds=SECONDS, **load)[figure]

    def download(self):
        with self.warm_server() as (server, key), servers.nginx(self.folder) as nginx:
            size = (self.folder / "engine").write_bytes(server.get(f"/engines/{key}/blob"))
            urls = f"{server.url}/engines/{key}/blob", f"{nginx.url}/engine"
            ours, theirs = medians(*(self.rate(url, "bytes", connections=4) for url in urls))
        work = f"Download of a {size / 1e6:.0f} MB engine, 4 connections"
        yield row(work, "≥ 1.0", ours / 1e9, theirs / 1e9, "nginx with sendfile", "{:.2f} GB/s")

    def info(self):
        with self.beside_bare_fastapi() as (server, bare, key):
            infos = medians(self.rate(f"{server.url}/engines/{key}/info"), self.rate(f"{bare.url}/info"))
        yield row("`GET /info`", "≥ 0.5", *infos, "bare FastAPI", "{:,.0f}/s")

    def cold(self):
        convert = [Path(sys.executable).with_name("polygraphy"), "convert", "--convert-to=trt", "-o", "by-hand.engine"]
        convert += [part for name, shape in SHAPES.items() for part in (f"--trt-{name}-shapes", f"input:{shape}")]
        environment = os.environ | {"POLYGRAPHY_USE_TENSORRT_RTX": "1"}

        def ours():
            model = self.fine_tuned()
            return timed(lambda: server.post(model, OPTIONS))

        def theirs():
            command = [*convert[:2], self.fine_tuned(), *convert[2:]]
            return timed(
                lambda: subprocess.run(command, cwd=self.folder, env=environment, check=True, capture_output=True)
            )

        with self.warm_server() as (server, _):
            times = medians(ours, theirs, rounds=9)
            assert server.builds() == 10
        yield row("Cold build of ResNet-50, from upload to fsync", "≤ 1.0", *times, "`polygraphy convert`", "{:.2f} s")

    def signing(self):
        subprocess.run(
            [servers.COMMAND, "signing-key", "create", key := self.folder / "key.pem"], check=True, capture_output=True
        )

        def build(server):
            model = self.fine_tuned()
            return timed(lambda: server.post(model, OPTIONS))

        with (
            self.warm_server() as (unsigned, _),
            self.fresh_cache() as cache,
            servers.trtcache(cache, f"--signing-key={key}") as signed,
        ):
            assert "attestation" in signed.post(self.resnet, OPTIONS)["links"]
            times = medians(lambda: build(signed), lambda: build(unsigned), rounds=15)
            assert signed.builds() == unsigned.builds() == 16
        yield row("Cold build of ResNet-50, signed", "≤ 1.05", *times, "unsigned", "{:.2f} s")

    def latency(self):
        weights = self.large.with_name("weights.bin")
        weights_digest, stop = digest(weights), threading.Event()

        def repeat(work):
            while not stop.is_set():
                work()

        with self.beside_bare_fastapi() as (server, bare, _), ThreadPoolExecutor() as pool:
            # The bare route is another process, so what the load does to it is the machine's doing.
            p99s = [self.rate(f"{it.url}/engines", "p99", connections=1, bodies=[self.hit]) for it in (server, bare)]
            loads = [
                pool.submit(repeat, lambda: servers.curl("-T", weights, f"{server.url}/blobs/{weights_digest}")),
                pool.submit(repeat, lambda: server.post(self.fine_tuned(), OPTIONS)),
            ]
            try:
                psutil.cpu_times_percent()
                busy = medians(*p99s, rounds=15)
                print(f"Under load, the host withheld {psutil.cpu_times_percent().steal}% of the CPU", file=sys.stderr)
            finally:
                stop.set()
            for load in loads:
                load.result()
        yield row("p99 of hits, during builds and 2.4 GB uploads", "≤ 1.25", *busy, "bare FastAPI", "{:.2f} ms")

    def entries(self):
        def start(cache):
            with servers.trtcache(cache) as server:
                return server.start_seconds

        with self.fresh_cache() as many, self.fresh_cache() as few:
            filled = {many: fill(many, 100_000), few: fill(few, 1000)}
            # Both servers are asked about 1,000 of their keys, so that only the size of the cache differs.
            paths = {cache: [f"/engines/{key}" for key in it.keys[:1000]] for cache, it in filled.items()}
            starts = medians(lambda: start(many), lambda: start(few))
            with servers.trtcache(many) as large, servers.trtcache(few) as small:
                both = {many: large.url, few: small.url}
                # A key's first hit reads its files, so it is timed apart from the hits that follow.
                hits = {it: [("POST", "/engines", body) for body in filled[it].requests[:1000]] for it in both}
                firsts = [statistics.median(servers.ask_each(url, hits[it])) for it, url in both.items()]
                search = [("GET", "/engines?q=nothing", None)] * ROUNDS
                searches = [statistics.median(servers.ask_each(url, search)) for url in both.values()]
                rates = {
                    "hit": medians(
                        *(self.rate(f"{url}/engines", bodies=filled[it].requests[:1000]) for it, url in both.items())
                    ),
                    "record of a random key": medians(*(self.rate(both[it], paths=paths[it]) for it in both)),
                    "page of 100": medians(*(self.rate(f"{url}/engines", connections=1) for url in both.values())),
                }
            (Layout(many).root / "index.sqlite").unlink()
            with closing(Store(many)) as store:
                rebuild = timed(store.open)
        for work, pair in rates.items():
            yield row(f"100,000 entries: {work}", "≤ 1.5", *(1000 / it for it in pair), "1,000 entries", "{:.2f} ms")
        yield row("100,000 entries: start", "≤ 2", *starts, "1,000 entries", "{:.2f} s")
        for work, pair in ("a key's first hit", firsts), ("search that finds nothing", searches):
            yield row(f"100,000 entries: {work}", "", *(1000 * it for it in pair), "1,000 entries", "{:.1f} ms")
        yield "100,000 entries: rebuilding a lost index", "", f"{rebuild:.0f} s", "", ""

    def memory(self):
        def in_and_out():
            record = server.post(self.large, {}, self.large.with_name("weights.bin"))
            servers.curl("-o", os.devnull, server.url + record["links"]["blob"])

        with self.fresh_cache() as cache, servers.trtcache(cache) as server, ThreadPoolExecutor() as pool:
            main = psutil.Process(server.pid)
            processes, peak = [main, *main.children()], 0  # the fork server too, but not the worker
            work = pool.submit(in_and_out)
            while not work.done():
                peak = max(peak, sum(it.rss - it.shared for it in (each.memory_info() for each in processes)))
                time.sleep(0.01)
            work.result()
        yield "Private memory, 2.4 GB model in and engine out", "< 300 MB", f"{peak / 1e6:.0f} MB", "", ""

    def race(self):
        with self.fresh_cache() as cache, servers.trtcache(cache) as one, servers.trtcache(cache) as two:
            with ThreadPoolExecutor(64) as pool:
                records = list(pool.map(lambda server: server.post(self.resnet, OPTIONS), [one, two] * 32))
            builds, digests = one.builds() + two.builds(), {record["engine"]["sha256"] for record in records}
        result = f"{builds} build, {len(digests)} digest"
        yield f"{len(records)} equal uploads at once, to two servers", "1 build, 1 digest", result, "", ""


ROWS = ("download", "info", "cold", "signing", "latency", "entries", "memory", "race")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--resnet", type=lambda text: Path(text).resolve(), help="default: one with random weights")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS)
    arguments = parser.parse_args()
    os.environ["PATH"] += ":/usr/sbin"
    if missing := [program for program in ("nginx", "wrk", "curl") if not shutil.which(program)]:
        parser.error(f"install {' and '.join(missing)}: apt-get install nginx-light wrk curl")
    with tempfile.TemporaryDirectory() as folder:
        benchmark = Benchmark(Path(folder), arguments.resnet)
        print_table(cells for name in arguments.rows for cells in getattr(benchmark, name)())


if __name__ == "__main__":
    main()
