"""Measures INT8 and FP16 lowering beside NVIDIA's ModelOpt and ONNX Runtime's tools, and prints a Markdown table.

--resnet is a folder with resnet50.onnx (microsoft/resnet-50, dynamic batch) and images.npy (96 or more preprocessed
images). The first 32 calibrate and the last 64 compare. MiniLM comes from the Hugging Face Hub.

The peers need an environment of their own, with a CPU build of torch:

    pip install torch onnxruntime tokenizers psutil rich pydantic scipy lief cppimport ninja pulp omegaconf \\
        nvidia-ml-py polygraphy onnx-graphsurgeon onnxconverter-common onnxscript onnxslim
    pip install --no-deps nvidia-modelopt

Accuracy is simulated on the CPU, in the same way for every contender, on samples that none of them has seen.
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
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

import numpy as np
import onnx_ir as ir
import psutil
from huggingface_hub import hf_hub_download

from trtcache_calibration.cast.simulation import simulate
from trtcache_calibration.graph.runtime import Session
from trtcache_calibration.quantize.prequantized import count_layers

CONTENDERS = {"trtcache": "trtcache", "modelopt": "ModelOpt", "onnxruntime": "ONNX Runtime"}
MINILM = "Xenova/all-MiniLM-L6-v2"
CALIBRATION, UNSEEN, MANY = 32, 64, 320
STEPS = Path(__file__).with_name("precision_contenders.py")
POLL_SECONDS = 0.02


class StepError(Exception):
    pass


@dataclass(frozen=True)
class Run:
    model: Path
    seconds: float
    megabytes: float

    def __str__(self) -> str:
        return f"{self.seconds:.1f} s, {self.megabytes:.0f} MB"


@dataclass(eq=False)
class EngineDescription:
    model: Path
    data: Path
    unseen: list[dict[str, np.ndarray]]
    shapes: list[str]
    is_classifier: bool

    @cached_property
    def expected(self) -> list[np.ndarray]:
        return self.outputs(ir.load(self.model))

    def outputs(self, model: ir.Model) -> list[np.ndarray]:
        name = model.graph.outputs[0].name
        session = Session(simulate(model), self.model.parent, optimize="all")
        return [session.run([name], feed, "an unseen sample")[name].ravel() for feed in self.unseen]

    def accuracy(self, lowered: Path) -> str:
        pairs = list(zip(self.expected, self.outputs(ir.load(lowered)), strict=True))
        text = f"cosine {np.mean([np.corrcoef(want, got)[0, 1] for want, got in pairs]):.5f}"
        agreement = np.mean([want.argmax() == got.argmax() for want, got in pairs])
        return f"{text}, top-1 {agreement:.1%}" if self.is_classifier else text


def run_step(command: list[object], folder: Path) -> tuple[dict, float]:
    """The JSON that a process printed last, and the peak private memory of it and its children in MB."""
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as log:
        environment = os.environ | {"ORT_DISABLE_TELEMETRY": "1"}
        process = psutil.Popen(list(map(str, command)), cwd=folder, env=environment, stdout=output, stderr=log)
        peak, family, polls = 0, [process], 0
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                if (polls := polls + 1) % 25 == 0:  # looking for children takes milliseconds
                    family = [process, *process.children(recursive=True)]
                peak = max(peak, sum(it.rss - it.shared for it in (each.memory_info() for each in family)))
            time.sleep(POLL_SECONDS)
        output.seek(0)
        log.seek(0)
        if process.returncode:
            raise StepError(log.read()[-2000:] or f"exit status {process.returncode}")
        return json.loads(output.read().splitlines()[-1]), peak / 1e6


class Benchmark:
    def __init__(self, resnet_folder: Path | None, peer_python: str, folder: Path) -> None:
        self.resnet_folder, self.peer_python, self.folder = resnet_folder, peer_python, folder
        self.lowered = cache(self._lower)
        self.engine_size = cache(self._engine_size)

    @cached_property
    def images(self) -> np.ndarray:
        return np.load(self.resnet_folder / "images.npy", mmap_mode="r")

    @cached_property
    def resnet(self) -> EngineDescription:
        model = Path(shutil.copy(self.resnet_folder / "resnet50.onnx", self.folder))
        name, data = ir.load(model).graph.inputs[0].name, self.folder / "images.npz"
        np.savez(data, **{name: self.images[:CALIBRATION]})
        unseen = [{name: np.array(image[np.newaxis])} for image in self.images[-UNSEEN:]]
        return EngineDescription(model, data, unseen, [f"{name}=1x3x224x224"], is_classifier=True)

    @cached_property
    def many_images(self) -> Path:
        """The calibration images, shifted sideways by more and more pixels."""
        shifted = [np.roll(self.images[:CALIBRATION], 7 * step, axis=-1) for step in range(MANY // CALIBRATION)]
        np.savez(self.folder / "many.npz", images=np.concatenate(shifted))
        return self.folder / "many.npz"

    @cached_property
    def minilm(self) -> EngineDescription:
        model = Path(shutil.copyfile(hf_hub_download(MINILM, "onnx/model.onnx"), self.folder / "minilm.onnx"))
        tokenizer, data = hf_hub_download(MINILM, "tokenizer.json"), self.folder / "sentences.npz"
        run_step([self.peer_python, STEPS, "sentences", tokenizer, data, CALIBRATION + UNSEEN], self.folder)
        arrays = dict(np.load(data))
        np.savez(data, **{name: array[:CALIBRATION] for name, array in arrays.items()})
        unseen = [  # without their padding, so that only real tokens count
            {name: array[row : row + 1, : arrays["attention_mask"][row].sum()] for name, array in arrays.items()}
            for row in range(CALIBRATION, CALIBRATION + UNSEEN)
        ]
        return EngineDescription(model, data, unseen, [f"{name}=1x64" for name in arrays], is_classifier=False)

    def run(
        self, who: str, subject: EngineDescription, precision: str, *, repair: bool = True, data: Path | None = None
    ) -> Run:
        """Each distinct run is made once, however many rows show it. Only trtcache can repair."""
        return self.lowered(who, subject.model, data or subject.data, precision, repair and who == "trtcache")

    def _lower(self, who: str, model: Path, data: Path, precision: str, repair: bool) -> Run:
        output = self.folder / f"{who}-{data.stem}-{precision}{'-repaired' * repair}.onnx"
        python = sys.executable if who == "trtcache" else self.peer_python
        command = [python, STEPS, who, model, data, output, precision, *["repair"] * repair]
        result, megabytes = run_step(command, self.folder)
        run = Run(output, result["seconds"], megabytes)
        print(f"{output.stem}: {run}", file=sys.stderr)
        return run

    def _engine_size(self, model: Path, subject: EngineDescription, *flags: object) -> int:
        command = [sys.executable, "-c", "from trtcache_service.cli.main import main; main()", "build", model, "--json"]
        command += [f"--cache-dir={self.folder / 'cache'}", *(f"--shape={shape}" for shape in subject.shapes), *flags]
        built = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
        if built.returncode:
            raise StepError(built.stdout + built.stderr)
        return json.loads(built.stdout)["engine"]["size"]

    def int8(self, subject: EngineDescription, who: str) -> str:
        lowered = self.run(who, subject, "int8").model
        layers, in_int8 = count_layers(ir.load(subject.model))[0], count_layers(ir.load(lowered))[1]
        return f"{subject.accuracy(lowered)}, {in_int8} of {layers} layers ({in_int8 / layers:.0%})"

    def fp16(self, subject: EngineDescription, who: str) -> str:
        lowered = self.run(who, subject, "fp16", repair=False).model
        if who == "trtcache":  # from the original, as a user builds it
            flags = ["--precision=fp16", f"--calibration-data={subject.data}"]
            size = self.engine_size(subject.model, subject, *flags)
        else:
            size = self.engine_size(lowered, subject)
        return f"{subject.accuracy(lowered)}, engine {size / self.engine_size(subject.model, subject):.2f}"

    def cost(self, who: str, *, repair: bool) -> str:
        run = self.run(who, self.resnet, "int8", repair=repair)
        if who == "trtcache":
            with contextlib.suppress(StepError):  # its own cell says why
                return (
                    f"{run} ({run.seconds / self.run('modelopt', self.resnet, 'int8').seconds:.2f} of ModelOpt's time)"
                )
        return f"{run}{' (no repair)' * (repair and who != 'trtcache')}"

    def scaling(self, who: str, *, repair: bool) -> str:
        if who != "trtcache":
            return "not run"  # they would take many minutes, or ten times the memory
        few, many = (self.run(who, self.resnet, "int8", repair=repair, data=it) for it in (None, self.many_images))
        return (
            f"{many}: {many.seconds / few.seconds:.1f} times the time, {many.megabytes / few.megabytes:.2f} the memory"
        )


FP16_TARGET = "cosine ≥ 0.999, engine ≤ 0.6 of FP32's"
SCALING_TARGET = "memory within 20%, time at most linear"
ROWS: dict[str, tuple[str, str, Callable[[Benchmark, str], str]]] = {
    "resnet": (
        "ResNet-50 INT8",
        "cosine ≥ 0.99, top-1 ≥ 88%, ≥ 85% of layers",
        lambda it, who: it.int8(it.resnet, who),
    ),
    "minilm": ("MiniLM INT8", "cosine ≥ 0.99, ≥ 75% of layers", lambda it, who: it.int8(it.minilm, who)),
    "resnet-fp16": ("ResNet-50 FP16", FP16_TARGET, lambda it, who: it.fp16(it.resnet, who)),
    "minilm-fp16": ("MiniLM FP16", FP16_TARGET, lambda it, who: it.fp16(it.minilm, who)),
    "speed": (
        f"Table and Q/DQ for ResNet-50, {CALIBRATION} samples",
        "≤ 1/3 of ModelOpt's time, less memory",
        lambda it, who: it.cost(who, repair=False),
    ),
    "repair": ("The same with check and repair", "no slower than ModelOpt", lambda it, who: it.cost(who, repair=True)),
    "scaling": (f"Table and Q/DQ, {MANY} samples", SCALING_TARGET, lambda it, who: it.scaling(who, repair=False)),
    "scaling-repair": (f"{MANY} samples with repair", SCALING_TARGET, lambda it, who: it.scaling(who, repair=True)),
}


def table(benchmark: Benchmark, rows: list[str], contenders: list[str]) -> Iterator[list[str]]:
    yield ["Work", "Target", *(CONTENDERS[who] for who in contenders)]
    yield ["---"] * (2 + len(contenders))
    for work, target, measure in (ROWS[row] for row in rows):
        cells = [work, target]
        for who in contenders:
            try:
                cells.append(measure(benchmark, who))
            except Exception as error:  # one contender's failure must not lose the others' figures
                print(f"{work}, {who}: {error}", file=sys.stderr)
                cells.append("failed")
        yield cells


def main() -> None:
    logging.getLogger("onnx_ir").setLevel(logging.ERROR)  # it warns of each untyped tensor in a peer's model
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--resnet", type=lambda text: Path(text).resolve(), metavar="FOLDER")
    parser.add_argument("--peer-python", default=sys.executable, help="the Python that has the peers and tokenizers")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS)[:-1], help="default: all but the last")
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    arguments = parser.parse_args()
    if arguments.resnet is None and not all(row.startswith("minilm") for row in arguments.rows):
        parser.error("these rows need --resnet")
    if (peer_python := shutil.which(arguments.peer_python)) is None:
        parser.error(f"there is no program {arguments.peer_python}")
    with tempfile.TemporaryDirectory() as folder:
        benchmark = Benchmark(arguments.resnet, str(Path(peer_python).absolute()), Path(folder))
        lines = [f"| {' | '.join(cells)} |" for cells in table(benchmark, arguments.rows, arguments.contenders)]
    print("\n".join(lines))


if __name__ == "__main__":
    main()
