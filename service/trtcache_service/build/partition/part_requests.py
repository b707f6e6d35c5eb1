"""Derives the build request of each engine part from the request for the whole model.

This covers the part's precision, target, input and output formats, and calibration and validation data.
"""

import tempfile
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import onnx_ir as ir

from trtcache.errors import InvalidOptionsError
from trtcache.graph.canonical import canonical_proto
from trtcache.graph.model import Model
from trtcache.graph.quantization import check_quantization
from trtcache.graph.skeleton import MODEL_FILE
from trtcache.keys.specs import SCALES_SUPPLIED
from trtcache.options import BuilderOptions, Options
from trtcache.request import validate
from trtcache_calibration.cast.convert import cast, require_own_precision
from trtcache_calibration.data.datasets import Dataset
from trtcache_calibration.quantize.layers import choose_layers
from trtcache_calibration.tables.text import format_table, listed_scales
from trtcache_service.build.model.normalise import normalised
from trtcache_service.build.partition.part_data import write_data
from trtcache_service.build.partition.part_formats import builder_options
from trtcache_service.build.partition.split import SavedPart

# These options were applied to the whole model, so they are not copied to its parts. The same goes for the
# preprocessing and batch size of the data.
_APPLIED = {"partition", "partition_min_nodes", "fold_constants", "profiles", "keep_float", "precision", "remainder"}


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
class Whole:
    """The model before it was split, with the options and data from its request."""

    model: ir.Model
    weights_dir: Path
    options: Options
    keep_float: Collection[str] = ()  # exact node names, not patterns
    supplied_scales: Mapping[str, float] | None = None
    calibration_data: Dataset | None = None
    validation_data: Dataset | None = None


def part_requests(
    whole: Whole, parts: Sequence[SavedPart], on_progress: Callable[[float], None] = lambda _: None
) -> dict[int, PartRequest]:
    """Returns the build request of each engine part, by part index.

    Each part's data sets and calibration table are written beside the part's model file.
    """
    builders = builder_options(whole.model, whole.options.builder, [it.part for it in parts])
    engines = {it.part.index: _Engine(it, whole) for it in parts if it.part.kind == "engine"}
    is_quantized = any(engine.has_int8_qdq for engine in engines.values())
    requests = {index: engine.request(builders[index], is_quantized) for index, engine in engines.items()}
    wanted = whole.options.precision
    if wanted != "fp32" and requests and all(it.options.precision != wanted for it in requests.values()):
        raise InvalidOptionsError(
            f"No engine part of this model has a layer that can run in {wanted.upper()}. Use "
            f"{'fp16 or fp32' if wanted == 'int8' else 'fp32'}, or name fewer nodes in keep_float."
        )
    # An FP32 request has data only if its engines are to be validated on a GPU.
    readers = [
        engines[index].saved for index, it in requests.items() if wanted == "fp32" or it.options.precision != "fp32"
    ]
    data_sets = {"calibration_data": whole.calibration_data, "validation_data": whole.validation_data}
    calibration, validation = (
        write_data(whole.model, whole.weights_dir, readers, dataset, role, on_progress) if dataset else {}
        for role, dataset in data_sets.items()
    )
    return {
        index: replace(request, calibration_data=calibration.get(index), validation_data=validation.get(index))
        for index, request in requests.items()
    }


class _Engine:
    """An engine part, loaded in the same way as its build will load it, in order to choose its precision."""

    def __init__(self, saved: SavedPart, whole: Whole) -> None:
        self.saved = saved
        self._whole = whole
        self._folder = saved.model.parent
        source = Model(saved.model)
        weights = source.weights(saved.external_data)
        self.has_int8_qdq = check_quantization(source, weights)
        locations = {MODEL_FILE: saved.model.name} | {name: path.name for name, path in saved.external_data.items()}
        self._model, _ = normalised(canonical_proto(source, weights, locations))
        ir.external_data.set_base_dir(self._model.graph, self._folder)
        self._keep_float = sorted({node.name or "" for node in self._model.graph.all_nodes()} & set(whole.keep_float))

    def request(self, builder: BuilderOptions, is_quantized: bool) -> PartRequest:
        """Returns the part's request, falling back to a higher precision if no layer can use the requested one.

        If the whole model already has Q/DQ nodes (`is_quantized`), a part without them is not quantized.
        """
        asked = self._whole.options
        precision, remainder, table = asked.precision, asked.remainder, None
        if precision == "int8" and not self.has_int8_qdq:
            scales = self._scales()
            if is_quantized or not choose_layers(self._model, scales, self._keep_float).layers:
                precision = remainder
            elif self._whole.supplied_scales:
                table = self._folder / "calibration_table.cache"
                table.write_text(format_table(scales, SCALES_SUPPLIED), "utf-8")
        if precision in ("fp16", "bf16") and not self._can_cast(precision):
            precision = "fp32"
        if precision != "int8" or (remainder == "fp16" and self.has_int8_qdq and not self._can_cast("fp16")):
            remainder = "fp32"

        members = asked.model_dump(mode="json", exclude_defaults=True, exclude=_APPLIED)
        members |= {
            "precision": precision,
            "remainder": remainder,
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
