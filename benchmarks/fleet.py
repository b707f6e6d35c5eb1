"""A fleet beside one machine. Prints a Markdown table.

It needs temporal, weed, wrk and curl on the PATH, and the extras `dev` and `fleet`. All runs on this machine, so the
figures hold no network's time. Contenders take turns, and each figure is a median.
"""

import argparse
import os
import shutil
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path

import servers
from models import write_products

from service import OPTIONS, Benchmark, medians, row, timed

sys.path.append(str(Path(__file__).resolve().parents[1]))
from tests.fleet.bucket_server import BucketServer
from tests.fleet.temporal_server import TemporalServer


@contextmanager
def farm(folder):
    """Yields an API node and a worker, each with a directory of its own."""

    def start(command, *flags):
        words = [servers.COMMAND, command, f"--cache-dir={folder / command}", *flags]
        return stack.enter_context(servers._running(lambda port: [*words, f"--port={port}"], folder, "/readyz"))

    with TemporalServer(folder) as temporal, BucketServer(folder) as bucket, ExitStack() as stack:
        temporal.await_start()
        os.environ.update(environment := bucket.environment())
        flags = f"--temporal={temporal.address}", f"--bucket={environment['TRTCACHE_BUCKET']}"
        yield start("serve", *flags), start("worker", *flags)


class FleetBenchmark(Benchmark):
    def compare(self, rows):
        with self.warm_server() as (alone, _), farm(self.folder) as (node, worker):
            self.key, self.pair, self.worker = node.post(self.resnet, OPTIONS)["key"], (node, alone), worker
            for name in rows:
                yield from getattr(self, name)()

    def hits(self):
        posts = medians(*(self.rate(f"{it.url}/engines", bodies=[self.hit]) for it in self.pair), rounds=3)
        yield row("Hit by digest on a warm node", "≥ 0.8", *posts, "one machine", "{:,.0f}/s")

    def builds(self):
        widths = count(32)

        def small(server):
            width = next(widths)
            model = write_products(self.folder / f"small-{width}", layers=1, width=width)
            return timed(lambda: server.post(model, {}, model.with_name("weights.bin")))

        def resnet(server):
            model = self.fine_tuned()
            return timed(lambda: server.post(model, OPTIONS))

        for name, build, rounds in (("one layer", small, 7), ("ResNet-50", resnet, 3)):
            before = self.worker.builds()
            ours, theirs = medians(*(lambda it=it, build=build: build(it) for it in self.pair), rounds=rounds)
            assert self.worker.builds() == before + rounds
            work = f"Cold build of {name}: the fleet adds {ours - theirs:.2f} s"
            yield row(work, "", ours, theirs, "one machine", "{:.2f} s")


ROWS = ("hits", "builds")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--resnet", type=lambda text: Path(text).resolve(), help="default: one with random weights")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS)
    arguments = parser.parse_args()
    if missing := [program for program in ("temporal", "weed", "wrk", "curl") if not shutil.which(program)]:
        parser.error(f"install {' and '.join(missing)}; conda-forge has temporalio-cli and seaweedfs")
    with tempfile.TemporaryDirectory() as folder:
        print("| Work | Target | Fleet | Beside | Ratio |\n|---|---|---|---|---|")
        for cells in FleetBenchmark(Path(folder), arguments.resnet).compare(arguments.rows):
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
