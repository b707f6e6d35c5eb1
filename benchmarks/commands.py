"""The command's start and its local hit, beside importing its libraries and Polygraphy. Prints a Markdown table.

It needs Polygraphy in this environment. Contenders take turns, and each figure is a median of whole processes.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from models import write_resnet50

from service import SHAPES, digest, medians, row, timed

TRTCACHE, POLYGRAPHY = (Path(sys.executable).with_name(name) for name in ("trtcache", "polygraphy"))


def rows(folder, resnet, rounds):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("TRTCACHE_")}
    environment |= {
        "TRTCACHE_CACHE_DIR": "cache",
        "TRTCACHE_BACKEND": "tensorrt-rtx",
        "POLYGRAPHY_USE_TENSORRT_RTX": "1",
    }
    output = folder / "out.engine"

    def run(*command):
        return subprocess.run(command, cwd=folder, env=environment, check=True, capture_output=True, text=True)

    def seconds(*command):
        output.unlink(missing_ok=True)
        return timed(lambda: run(*command))

    imports = "import onnxruntime, onnx, fastapi"
    times = medians(lambda: seconds(TRTCACHE, "--help"), lambda: seconds(sys.executable, "-c", imports), rounds=rounds)
    yield row("`trtcache --help`", "≤ 0.33", *times, f"`{imports}`", "{:.2f} s")

    shapes = ",".join("x".join(map(str, shape)) for shape in SHAPES.values())
    build = [TRTCACHE, "build", resnet, "--shape", f"input={shapes}", "-o", output]
    convert = [POLYGRAPHY, "convert", resnet, "--convert-to=trt", "-o", output]
    convert += [part for name, shape in SHAPES.items() for part in (f"--trt-{name}-shapes", f"input:{shape}")]
    run(*build)
    built = digest(output)

    def hit():
        time = seconds(*build)
        assert digest(output) == built  # a second build would give other bytes
        return time

    ours, theirs = medians(hit, lambda: seconds(*convert), rounds=rounds)
    yield row("Local hit of `trtcache build -o`, ResNet-50", "< 1", ours, theirs, "`polygraphy convert`", "{:.2f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--resnet", type=lambda text: Path(text).resolve(), help="default: one with random weights")
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        print("| Work | Target | trtcache | Beside | Ratio |\n|---|---|---|---|---|")
        for cells in rows(folder, arguments.resnet or write_resnet50(folder / "resnet50.onnx"), arguments.rounds):
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
