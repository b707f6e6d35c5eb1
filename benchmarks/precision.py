"""Measures trtcache's INT8, FP8, INT4 and FP16 beside NNCF and NVIDIA's ModelOpt, and prints a Markdown table.

The peers and the export of the models need an environment of their own, with a CPU build of torch:

    pip install torch transformers scikit-image nncf onnx onnxruntime onnxscript psutil rich scipy lief cppimport \\
        ninja pulp omegaconf nvidia-ml-py polygraphy onnx-graphsurgeon onnxconverter-common onnxslim
    pip install --no-deps nvidia-modelopt
    python benchmarks/precision_models.py FOLDER

Accuracy is simulated on the CPU, in the same way for every contender, on 64 samples that none of them has seen. The
cosine is taken along the last axis after subtracting the mean, and averaged. Padding tokens are left out.
"""

import argparse
import contextlib
import json
import logging
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import numpy as np
import onnx_ir as ir
import psutil

from trtcache_calibration.cast.simulation import simulate
from trtcache_calibration.graph.runtime import Session
from trtcache_calibration.quantize.prequantized import count_layers

CONTENDERS = {"trtcache": "trtcache", "nncf": "NNCF", "modelopt": "ModelOpt"}
TRANSFORMERS = ["minilm", "distilbert-qa", "dinov2", "distilgpt2", "smollm2", "e5", "t5-encoder", "roberta", "vit"]
MANY = "int8x10"  # INT8 with ten times the samples.
# For each kind of run: the models, and the peers that it is compared with.
RUNS = {
    "int8": (["resnet50", *TRANSFORMERS], ["nncf", "modelopt"]),
    "fp8": (TRANSFORMERS, []),
    "int4": (["smollm2"], []),
    "fp16": (["resnet50", "minilm"], ["modelopt"]),
    MANY: (["resnet50", "minilm"], []),
}
CONTENDER_SCRIPT = Path(__file__).with_name("precision_contenders.py")
POLL_SECONDS = 0.05


class StepError(Exception):
    pass


def run_step(command: list[object], folder: Path, most_seconds: float) -> tuple[dict, float]:
    """Return the JSON that a process printed last, and its peak private memory in MB."""
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as log:
        environment = os.environ | {"ORT_DISABLE_TELEMETRY": "1", "NNCF_CI": "1"}  # NNCF_CI turns its telemetry off.
        environment["OPENBLAS_NUM_THREADS"] = "1"  # As in a server's workers. Idle BLAS threads would spin.
        process = psutil.Popen(list(map(str, command)), cwd=folder, env=environment, stdout=output, stderr=log)
        peak = 0
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                memory = process.memory_info()
                peak = max(peak, memory.rss - memory.shared)
                if sum(process.cpu_times()[:2]) > most_seconds:
                    process.kill()
                    process.wait()
                    raise StepError(f"stopped after {most_seconds:.0f} CPU-seconds")
            time.sleep(POLL_SECONDS)
        output.seek(0)
        log.seek(0)
        if process.returncode:
            raise StepError((log.read().strip() or f"exit status {process.returncode}").splitlines()[-1][:200])
        return json.loads(output.read().splitlines()[-1]), peak / 1e6


class Subject:
    """One model with its data, copied to a temporary folder."""

    def __init__(self, source: Path, folder: Path) -> None:
        self.folder = folder
        self.model = Path(shutil.copy(source / "model.onnx", folder))
        self.data = source / "calibration.npz"
        self.arrays = dict(np.load(source / "unseen.npz"))

    def many_samples(self) -> Path:
        """Repeat the calibration data ten times, each time rotated further along the last axis."""
        arrays = np.load(self.data).items()
        many = {name: np.concatenate([np.roll(it, step, axis=-1) for step in range(10)]) for name, it in arrays}
        np.savez(self.folder / "many.npz", **many)
        return self.folder / "many.npz"

    @cached_property
    def expected(self) -> list[np.ndarray]:
        return list(self._outputs(self.model))

    @cached_property
    def layers(self) -> int:
        return count_layers(ir.load(self.model))[0]

    @cached_property
    def fp16_engine_size(self) -> int:
        return self.engine(self.model, "--precision=fp16")[0]

    def accuracy(self, converted: Path) -> tuple[float, float]:
        """Return the cosine and the top-1 agreement."""
        cosines, agreements = [], []
        for want, got in zip(self.expected, self._outputs(converted), strict=True):
            agreements.append(np.mean(want.argmax(axis=1) == got.argmax(axis=1)))
            want, got = (it - it.mean(axis=1, keepdims=True) for it in (want, got))
            cosines.append(np.mean((want * got).sum(1) / np.linalg.norm(want, axis=1) / np.linalg.norm(got, axis=1)))
        return float(np.mean(cosines)), float(np.mean(agreements))

    def engine(self, model: Path, *flags: str) -> tuple[int, dict[str, int]]:
        """Build an engine, and return its size and the number of its layers in each type."""
        shapes = [f"--shape={name}={'x'.join(map(str, it[:1].shape))}" for name, it in self.arrays.items()]
        with tempfile.TemporaryDirectory(dir=self.folder) as cache:
            command = [sys.executable, "-c", "from trtcache_service.cli.main import main; main()", "build", str(model)]
            command += ["--json", f"--cache-dir={cache}", *shapes, *flags]
            built = subprocess.run(command, capture_output=True, text=True, check=False)
            if built.returncode:
                raise StepError(built.stdout + built.stderr)
            infos = [
                json.loads(it.read_bytes()) for it in Path(cache).rglob("*.json") if b'"Layers"' in it.read_bytes()
            ]
        return json.loads(built.stdout)["engine"]["size"], infos[0]["trtcache"]["layers_by_precision"]

    def _outputs(self, path: Path) -> Iterator[np.ndarray]:
        model = ir.load(path)
        name = model.graph.outputs[0].name
        session = Session(simulate(model), path.parent, optimize="all")
        for row in range(len(next(iter(self.arrays.values())))):
            feed = {key: array[row : row + 1] for key, array in self.arrays.items()}
            output = session.run([name], feed, "an unseen sample")[name].astype(np.float32)
            if "attention_mask" in feed:
                output = output[feed["attention_mask"] == 1]
            yield output.reshape(-1, output.shape[-1])


def measure(subject: Subject, run: str, who: str, arguments: argparse.Namespace) -> list[str]:
    precision, output = "int8" if run == MANY else run, subject.folder / "converted.onnx"
    python = sys.executable if who == "trtcache" else arguments.peer_python
    data = subject.many_samples() if run == MANY else subject.data
    command = [python, CONTENDER_SCRIPT, who, subject.model, data, output, precision]
    result, megabytes = run_step(command, subject.folder, float("inf") if who == "trtcache" else arguments.peer_limit)
    print(f"{run}, {who}: {result}", file=sys.stderr)
    cosine, agreement = subject.accuracy(output)
    layers = "" if run == "fp16" else f"{count_layers(ir.load(output))[1]} of {subject.layers}"
    size = types = ""
    if who == "trtcache" and run not in (MANY, "fp16"):
        engine_size, by_type = subject.engine(output)
        size = f"{engine_size / subject.fp16_engine_size:.2f}"
        types = ", ".join(f"{count} {name}" for name, count in by_type.items() if name.lower().startswith(precision))
    return [layers, f"{cosine:.5f}", f"{agreement:.1%}", size, types, f"{result['seconds']:.1f}", f"{megabytes:.0f}"]


def table(arguments: argparse.Namespace) -> Iterator[list[str]]:
    columns = ["Layers", "Cosine", "Top-1", "Engine / FP16's", "TensorRT's layers", "CPU-seconds", "Peak MB"]
    yield ["Model", "Precision", "Tool", *columns]
    yield ["---"] * (3 + len(columns))
    for name in arguments.models:
        with tempfile.TemporaryDirectory() as folder:
            subject = Subject(arguments.folder / name, Path(folder))
            for run in (it for it in arguments.runs if name in RUNS[it][0]):
                for who in (it for it in ["trtcache", *RUNS[run][1]] if it in arguments.contenders):
                    try:
                        cells = measure(subject, run, who, arguments)
                    except Exception as error:  # One contender's failure must not lose the figures of the others.
                        cells = [f"failed: {' '.join(str(error).split()):.200}", *[""] * (len(columns) - 1)]
                    yield [name, run, CONTENDERS[who], *cells]


def main() -> None:
    logging.getLogger("onnx_ir").setLevel(logging.ERROR)  # It warns of each untyped tensor in a peer's model.
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=lambda text: Path(text).resolve(), help="written by precision_models.py")
    parser.add_argument("--peer-python", default=sys.executable, help="the Python that has NNCF and ModelOpt")
    parser.add_argument("--peer-limit", type=float, default=150, help="CPU-seconds after which a peer is stopped")
    parser.add_argument("--models", nargs="+", choices=RUNS["int8"][0], default=RUNS["int8"][0])
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=list(RUNS))
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    arguments = parser.parse_args()
    if (peer_python := shutil.which(arguments.peer_python)) is None:
        parser.error(f"there is no program {arguments.peer_python}")
    arguments.peer_python = str(Path(peer_python).absolute())
    for cells in table(arguments):
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
