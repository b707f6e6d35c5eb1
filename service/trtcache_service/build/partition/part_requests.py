"""Derives the build request of each engine part from the request for the whole model.

This covers the part's precision, target, input and output formats, and calibration and validation data.
"""

import tempfile
import unicodedata
import zipfile
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np
import onnx_ir as ir

from trtcache.errors import InvalidCalibrationError, InvalidOptionsError
from trtcache.graph.canonical import canonical_proto
from trtcache.graph.model import Model
from trtcache.graph.number_types import number_types
from trtcache.graph.quantization import check_quantization
from trtcache.graph.skeleton import MODEL_FILE
from trtcache.keys.specs import SCALES_SUPPLIED
from trtcache.options import BuilderOptions, Options
from trtcache.parts import Part
from trtcache.precisions import PRECISIONS
from trtcache.request import validate
from trtcache_calibration.cast.convert import cast, require_own_precision
from trtcache_calibration.data.archives import MAX_FILES
from trtcache_calibration.data.batching import Feed, check_batch_bytes
from trtcache_calibration.data.datasets import Dataset
from trtcache_calibration.graph.facts import Fact
from trtcache_calibration.graph.runtime import Session
from trtcache_calibration.quantize.formats import FORMATS
from trtcache_calibration.quantize.layers import choose_layers
from trtcache_calibration.tables.text import format_table, listed_scales
from trtcache_service.build.model.io_casts import IoCasts
from trtcache_service.build.model.normalise import normalised
from trtcache_service.build.partition.cutting import Cut, Cutter
from trtcache_service.build.partition.split import SavedPart

# These options were applied to the whole model, so they are not copied to its parts. The same goes for the
# preprocessing and batch size of the data.
_APPLIED = {
    "partition",
    "partition_min_nodes",
    "fold_constants",
    "profiles",
    "dims",
    "keep_float",
    "precision",
    "remainder",
}


@dataclass(frozen=True)
class PartRequest:
    """The build request for one part. It is like a `BuildRequest`, but has file paths instead of digests."""

    model: Path
    external_data: dict[str, Path]
    options: Options
    # The precision that the engine's record will show, which is int8 if the part already has Q/DQ nodes.
    precision: str
    calibration_data: Path | None = None
    validation_data: Path | None = None
    calibration_table: Path | None = None
    warning: str | None = None  # set if the part is not built in the requested precision


@dataclass(frozen=True)
class UnsplitModel:
    """The model before it was split, with the options and data from its request."""

    model: ir.Model
    weights_dir: Path
    options: Options
    keep_float: Collection[str] = ()  # exact node names, not patterns
    supplied_scales: Mapping[str, float] | None = None
    calibration_data: Dataset | None = None
    validation_data: Dataset | None = None


def part_requests(
    whole: UnsplitModel, parts: Sequence[SavedPart], on_progress: Callable[[float], None] = lambda _: None
) -> dict[int, PartRequest]:
    """Returns the build request of each engine part, by part index.

    Each part's data sets and calibration table are written beside the part's model file.
    """
    builders = _builder_options(whole.model, whole.options.builder, [it.part for it in parts])
    engines = {it.part.index: _EnginePart(it, whole) for it in parts if it.part.kind == "engine"}
    is_quantized = any(engine.has_own_qdq for engine in engines.values())
    requests = {index: engine.request(builders[index], is_quantized) for index, engine in engines.items()}
    wanted = whole.options.precision
    if wanted != "fp32" and requests and all(it.options.precision != wanted for it in requests.values()):
        raise InvalidOptionsError(
            f"No engine part of this model has a layer that can run in {wanted.upper()}. Use "
            f"{'fp16 or fp32' if PRECISIONS[wanted].is_quantized else 'fp32'}, or name fewer nodes in keep_float."
        )
    # An FP32 request has data only if its engines are to be validated on a GPU.
    readers = [
        engines[index].saved for index, it in requests.items() if wanted == "fp32" or it.options.precision != "fp32"
    ]
    data_sets = {"calibration_data": whole.calibration_data, "validation_data": whole.validation_data}
    calibration, validation = (
        _write_part_data(whole.model, whole.weights_dir, readers, dataset, role, on_progress) if dataset else {}
        for role, dataset in data_sets.items()
    )
    return {
        index: replace(request, calibration_data=calibration.get(index), validation_data=validation.get(index))
        for index, request in requests.items()
    }


class _EnginePart:
    """An engine part, loaded in the same way as its build will load it, in order to choose its precision."""

    def __init__(self, saved: SavedPart, whole: UnsplitModel) -> None:
        self.saved = saved
        self._whole = whole
        self._folder = saved.model.parent
        source = Model(saved.model)
        weights = source.weights(saved.external_data)
        self.has_int8_qdq = check_quantization(source, weights).has_int8
        asked = PRECISIONS[whole.options.precision]
        self.has_own_qdq = self.has_int8_qdq or (asked.is_quantized and asked.name in number_types(source))
        locations = {MODEL_FILE: saved.model.name} | {name: path.name for name, path in saved.external_data.items()}
        self._model, _ = normalised(canonical_proto(source, weights, locations))
        ir.external_data.set_base_dir(self._model.graph, self._folder)
        self._keep_float = sorted({node.name or "" for node in self._model.graph.all_nodes()} & set(whole.keep_float))

    def request(self, builder: BuilderOptions, is_quantized: bool) -> PartRequest:
        """Returns the part's request, falling back to a higher precision if no layer can use the requested one.

        If the whole model already has Q/DQ nodes (`is_quantized`), a part without them is not quantized.
        """
        asked, has_data = self._whole.options, bool(self._whole.calibration_data or self._whole.validation_data)
        precision, remainder, table = asked.precision, asked.resolved_remainder(has_data=has_data), None
        if PRECISIONS[precision].is_quantized and not self.has_own_qdq:
            scales, block_size = self._scales(), asked.quantization.block_size
            if (
                is_quantized
                or not choose_layers(self._model, FORMATS[precision], scales, self._keep_float, block_size).layers
            ):
                precision = remainder
            elif self._whole.supplied_scales:
                table = self._folder / "calibration_table.cache"
                table.write_text(format_table(scales, SCALES_SUPPLIED), "utf-8")
        if precision in ("fp16", "bf16") and not self._can_cast(precision):
            precision = "fp32"
        is_quantized = PRECISIONS[precision].is_quantized
        if not is_quantized or (remainder == "fp16" and self.has_own_qdq and not self._can_cast("fp16")):
            remainder = "fp32"

        members = asked.model_dump(mode="json", exclude_defaults=True, exclude=_APPLIED)
        members |= {
            "precision": precision,
            "remainder": remainder,
            "accuracy": asked.accuracy.model_dump(),
            "builder": builder.model_dump(mode="json"),
            "profiles": [{name: it.model_dump() for name, it in each.items()} for each in self.saved.part.profiles],
            "keep_float": [] if precision == "fp32" else self._keep_float,
            "calibration": asked.calibration.model_dump(exclude={"batch_size", "preprocess"}),
        }
        warning = None
        if precision != asked.precision:
            warning = (
                f"Part {self.saved.part.index} has no layer to run in {asked.precision.upper()}, so it is built in "
                f"{precision.upper()}."
            )
        options = validate(Options, members)
        runs_in = "int8" if self.has_int8_qdq else precision
        return PartRequest(
            self.saved.model, self.saved.external_data, options, runs_in, calibration_table=table, warning=warning
        )

    def _scales(self) -> Mapping[str, float]:
        """Returns the INT8 scales of the part's tensors, to decide whether any layer can be quantized.

        They come from the user's table. Without a table, calibration will cover every tensor, so 1.0 is a placeholder.
        """
        graph = self._model.graph
        names = [value.name or "" for value in (*graph.inputs, *(value for node in graph for value in node.outputs))]
        known = self._whole.supplied_scales or dict.fromkeys(names, 1.0)
        return listed_scales({name: known[name] for name in names if name in known})

    def _can_cast(self, precision: Literal["fp16", "bf16"]) -> bool:
        """Returns whether any layer of the part would run in `precision`, after a cast or because it already does."""
        with tempfile.TemporaryDirectory(dir=self._folder) as scratch:
            result = cast(
                self._model,
                precision,
                ranges=None,
                keep_float=self._keep_float,
                weights_dir=self._folder,
                scratch=Path(scratch),
            )
        if result.layers:
            return result.layers_lowered > 0
        try:
            require_own_precision(self._model, precision)
        except InvalidOptionsError:
            return False
        return True


def _builder_options(model: ir.Model, asked: BuilderOptions, parts: Sequence[Part]) -> dict[int, BuilderOptions]:
    """Returns each part's builder options, by part index.

    The requested formats apply only to the whole model's inputs and outputs, not to tensors between parts. It raises if
    a tensor with a format is used by an ONNX part, or is an output that another part reads.
    """
    boundary, graph = IoCasts.of(model, asked), model.graph
    inputs = {graph.inputs[place].name or "": str(it) for place, it in boundary.inputs.items()}
    outputs = {graph.outputs[place].name or "": str(it) for place, it in boundary.outputs.items()}
    options = {}
    for part in parts:
        takes = {it.name: inputs[it.name] for it in part.inputs if it.name in inputs}
        gives = {it.name: outputs[it.name] for it in part.outputs if it.name in outputs}
        if part.kind == "onnx" and takes:
            raise _format_error("input_formats", min(takes), f"part {part.index} takes it and stays ONNX")
        if part.kind == "onnx" and gives:
            raise _format_error("output_formats", min(gives), f"part {part.index} gives it and stays ONNX")
        if read := [it.name for it in part.inputs if it.name in outputs]:
            raise _format_error("output_formats", read[0], f"part {part.index} reads it too")
        options[part.index] = asked.model_copy(update={"input_formats": takes, "output_formats": gives})
    return options


def _format_error(option: str, name: str, reason: str) -> InvalidOptionsError:
    return InvalidOptionsError(
        f"builder.{option} gives {name!r:.200} a format, but {reason}. Name only the other tensors there."
    )


def _write_part_data(
    model: ir.Model,
    weights_dir: Path,
    parts: Sequence[SavedPart],
    dataset: Dataset,
    role: str,
    on_progress: Callable[[float], None] = lambda _: None,
) -> dict[int, Path]:
    """Runs the unsplit `model` on a data set, and saves the tensors that each part receives as that part's data set.

    It writes `<role>.zip` beside each part, with one .npz per batch, and returns the paths by part index. Only one
    batch is in memory at a time. A part without inputs gets no file.
    """
    names = {it.part.index: [tensor.name for tensor in it.part.inputs] for it in parts if it.part.inputs}
    paths = {it.part.index: it.model.with_name(f"{role}.zip") for it in parts if it.part.inputs}
    if not names:
        return {}
    # Each .npz, and each array in it, counts towards the limit on files.
    most = MAX_FILES // (1 + max(map(len, names.values())))
    if dataset.batch_count > most:
        raise InvalidCalibrationError(
            f"{role} makes {dataset.batch_count} batches; with partition the limit is {most}. Raise "
            "calibration.batch_size, or give fewer samples."
        )
    filled = set()
    with ExitStack() as stack:
        archives = {index: stack.enter_context(zipfile.ZipFile(path, "w")) for index, path in paths.items()}
        wanted = list(dict.fromkeys(name for each in names.values() for name in each))
        for number, (tensors, batch) in enumerate(
            _intermediate_tensors(model, weights_dir, wanted, dataset, role), start=1
        ):
            for index, archive in archives.items():
                feed = {name: tensors[name] for name in names[index]}
                # An empty batch is useless, and the data set reader would reject it.
                if any(array.size for array in feed.values()):
                    _check_part_inputs(feed, batch, index)
                    _add_batch(archive, f"{number:06}.npz", feed)
                    filled.add(index)
            on_progress(number / dataset.batch_count)
    if empty := paths.keys() - filled:
        raise InvalidCalibrationError(
            f"On all of {role} the inputs of part {min(empty)} are empty. Give other samples."
        )
    return paths


def _intermediate_tensors(
    model: ir.Model, weights_dir: Path, names: list[str], dataset: Dataset, role: str
) -> Iterator[tuple[Feed, str]]:
    """Yields, for each batch, the values of the tensors in `names` and a description of the batch for errors.

    Only the nodes that compute these tensors are run, so ONNX Runtime need not support the rest of the model.
    """
    values = {value.name: value for node in model.graph for value in node.outputs}
    computed = {name: values[name] for name in names if name in values}
    cutter = Cutter(model)
    cut = cutter.gather(filter(None, (value.producer() for value in computed.values())), cutter.positions)
    cut = Cut(cut.nodes, cut.weights, cut.inputs, tuple(computed.values()))
    session = None
    if computed:
        proto = cutter.proto(cut, {value: Fact.declared(value) for value in cut.inputs})
        session = Session(ir.from_proto(proto), weights_dir)
    for number, feed in enumerate(dataset.batches(), start=1):
        batch = f"batch {number} of {dataset.batch_count} of {role}"
        needed = {name: feed[name] for name in (value.name or "" for value in cut.inputs)}
        yield feed | (session.run(list(computed), needed, batch) if session else {}), batch


def _check_part_inputs(feed: Mapping[str, np.ndarray], batch: str, index: int) -> None:
    """Rejects part inputs that `Dataset` would reject later.

    The error from `Dataset` would name a generated file that the user has never seen.
    """
    check_batch_bytes(sum(array.nbytes for array in feed.values()), f"The data for part {index}")
    for name, array in feed.items():
        if not np.isfinite(array).all():
            raise InvalidCalibrationError(
                f"Tensor {name!r}, an input of part {index}, holds NaN or infinity on {batch}. Check that the samples "
                "are preprocessed as for inference, or build without data.",
                tensor=name,
            )
        if len(feed) > 1 and (
            "\\" in name or "\0" in name or name.startswith("./") or not unicodedata.is_normalized("NFC", name)
        ):
            raise InvalidCalibrationError(
                f"Tensor {name!r}, an input of part {index}, has a name that a .npz file cannot hold. Rename it.",
                tensor=name,
            )


def _add_batch(archive: zipfile.ZipFile, name: str, feed: Feed) -> None:
    """Adds one batch to `archive` as a .npz file.

    Each array gets an extra leading axis, so that it is read back as a whole batch whatever its own first axis means.
    """
    # numpy.savez is not used, because its timestamps would make the file differ between runs.
    with archive.open(zipfile.ZipInfo(name), "w", force_zip64=True) as member, zipfile.ZipFile(member, "w") as npz:
        for key, array in feed.items():
            with npz.open(zipfile.ZipInfo(f"{key}.npy"), "w") as file:
                np.lib.format.write_array(file, np.ascontiguousarray(array[np.newaxis]), allow_pickle=False)
