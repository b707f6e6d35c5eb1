"""Checks one array for each of a model's inputs, and reads the arrays together, sample by sample."""

import math
from collections.abc import Generator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtcache.errors import InvalidCalibrationError, listed
from trtcache.graph.summary import InputSpec
from trtcache_calibration.data.archives import DataFile
from trtcache_calibration.data.array_files import StoredArray, read_header
from trtcache_calibration.data.batching import Feed

_FLOAT_TYPES = {"float16", "float32", "float64"}
_INTEGER_TYPES = {"bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"}


@dataclass(frozen=True)
class BatchFormat:
    """How a group's samples are cut into batches. Consecutive groups of the same format can share a batch."""

    shapes: tuple[tuple[int, ...], ...]  # The shape of one sample, for each input.
    step: int  # samples in a batch
    fill: bool  # Whether the model has a fixed batch size, so that a short batch must be filled up.
    whole_feeds: bool  # Whether each item of the arrays is already a whole batch.
    batch_bytes_per_sample: int


class ArrayGroup:
    """Samples lie along the first axis. With `may_be_single`, the arrays may instead be one sample or one batch."""

    def __init__(
        self,
        files: Sequence[DataFile],
        inputs: Sequence[InputSpec],
        batch_size: int,
        subject: str,
        *,
        may_be_single: bool,
    ) -> None:
        arrays = map(read_header, files)
        sources = [_Source(spec, array, array.shape) for spec, array in zip(inputs, arrays, strict=True)]
        if may_be_single:
            sources = _with_sample_axes(sources)
        for source in sources:
            source.check_type()
            source.check_shape()
        if not any(source.sample_bytes for source in sources):
            raise InvalidCalibrationError(f"{subject} has samples with no values. Give real inputs of the model.")
        self._sources = sources
        self._steps = _steps(sources, batch_size, subject)
        self.samples = sources[0].samples
        step_bytes = sum(source.sample_bytes * step for source, step in zip(sources, self._steps, strict=True))
        self.batch_format = BatchFormat(
            shapes=tuple(source.array.shape[1:] for source in sources),
            step=self._steps[0],
            fill=any(source.required_step for source in sources),
            whole_feeds=len(set(self._steps)) > 1 or any(source.holds_whole_feeds for source in sources),
            batch_bytes_per_sample=step_bytes // self._steps[0],
        )

    def parts(self) -> Generator[Feed]:
        """Yield up to one batch of samples at a time."""
        with ExitStack() as stack:
            streams = [
                stack.enter_context(closing(source.parts(step)))
                for source, step in zip(self._sources, self._steps, strict=True)
            ]
            for arrays in zip(*streams, strict=True):
                yield {
                    source.spec.name: array[0, ...] if source.holds_whole_feeds else array
                    for source, array in zip(self._sources, arrays, strict=True)
                }


@dataclass(frozen=True)
class _Source:
    """One input of the model, and the array that holds its samples."""

    spec: InputSpec
    array: StoredArray
    saved_shape: tuple[int, ...]

    @property
    def samples(self) -> int:
        return self.array.shape[0]

    @property
    def subject(self) -> str:
        return self.array.file.subject

    @property
    def sample_bytes(self) -> int:
        return math.prod(self.array.shape[1:]) * max(self.array.dtype.itemsize, np.dtype(self.spec.dtype).itemsize)

    @property
    def holds_whole_feeds(self) -> bool:
        return self.spec.shape is not None and len(self.array.shape) == len(self.spec.shape) + 1

    @property
    def required_step(self) -> int | None:
        """How many samples one run must take, or None where any number will do."""
        if self.holds_whole_feeds:
            return 1
        return self.spec.shape[0] if self.spec.shape and isinstance(self.spec.shape[0], int) else None

    def as_one_item(self) -> "_Source":
        return replace(self, array=replace(self.array, shape=(1, *self.array.shape)))

    def check_type(self) -> None:
        name, wanted, found = self.spec.name, self.spec.dtype, self.array.dtype.name
        if wanted not in _FLOAT_TYPES | _INTEGER_TYPES:
            raise InvalidCalibrationError(
                f"Input {name!r} is {wanted}, which calibration cannot feed. "
                "Export the model with float32, float16, integer or bool inputs."
            )
        if found not in (_FLOAT_TYPES if wanted in _FLOAT_TYPES else _INTEGER_TYPES):
            raise InvalidCalibrationError(
                f"{self.subject} is {found}, but input {name!r} is {wanted}. "
                f"Preprocess the samples as for inference and save them as {wanted}."
            )

    def check_shape(self) -> None:
        if not self._shape_fits():
            raise InvalidCalibrationError(
                f"{self.subject} has shape {list(self.saved_shape)}, but input {self.spec.name!r} is "
                f"{self.spec.shape_text()}. Save it with shape {self._accepted_shapes()}."
            )
        if self.samples == 0:
            raise InvalidCalibrationError(f"{self.subject} has no samples. Give at least one.")

    def parts(self, step: int) -> Generator[NDArray[Any]]:
        with closing(self.array.slices(step)) as slices:
            for index, stored in enumerate(slices):
                yield self._convert(stored, index * step)

    def _shape_fits(self) -> bool:
        wanted, found = self.spec.shape, self.array.shape
        if not found or wanted is None:
            return bool(found)
        if not self.holds_whole_feeds:
            if len(found) != len(wanted) or wanted[0] == 0:
                return False
            wanted = wanted[1:]
        return all(dim == size for dim, size in zip(wanted, found[1:], strict=True) if isinstance(dim, int))

    def _accepted_shapes(self) -> str:
        if self.spec.shape is None:
            return "[samples, ...]"
        dims = ["?" if dim is None else str(dim) for dim in self.spec.shape]
        whole_feeds = f"[{', '.join(['runs', *dims])}]"
        return f"[{', '.join(['samples', *dims[1:]])}] or {whole_feeds}" if dims else whole_feeds

    def _convert(self, stored: NDArray[Any], first_sample: int) -> NDArray[Any]:
        with np.errstate(over="ignore", invalid="ignore"):
            converted = stored.astype(self.spec.dtype, order="C")
        intact = np.isfinite(converted) if self.spec.dtype in _FLOAT_TYPES else converted == stored
        if intact.all():
            return converted
        position = np.unravel_index(intact.argmin(), intact.shape)
        value, sample = stored[position], first_sample + int(position[0])
        problem = f"does not fit {self.spec.dtype}" if np.isfinite(value) else "is not a finite number"
        raise InvalidCalibrationError(
            f"{self.subject} holds {value} in sample {sample} (counting from 0) for input {self.spec.name!r}, "
            f"which {problem}. Fix or remove that sample."
        )


def _with_sample_axes(sources: list[_Source]) -> list[_Source]:
    sources = [
        source.as_one_item() if source.spec.shape and len(source.array.shape) == len(source.spec.shape) - 1 else source
        for source in sources
    ]
    lengths = {source.array.shape[:1] for source in sources}
    is_stack = len(lengths) == 1 and () not in lengths
    return [source.as_one_item() for source in sources] if not is_stack and _is_one_feed(sources) else sources


def _is_one_feed(sources: Sequence[_Source]) -> bool:
    named_lengths: dict[str, int] = {}
    for source in sources:
        wanted, found = source.spec.shape, source.array.shape
        if wanted is None or len(wanted) != len(found):
            return False
        if wanted and isinstance(wanted[0], str) and named_lengths.setdefault(wanted[0], found[0]) != found[0]:
            return False
    return True


def _steps(sources: Sequence[_Source], batch_size: int, subject: str) -> list[int]:
    """How many samples of each source one run takes."""
    required = {source.required_step for source in sources if source.required_step}
    if len(required) <= 1 and len({source.samples for source in sources}) == 1:
        # Sample i of every input belongs together, so an input that fixes the step fixes it for all.
        return [required.pop() if required else batch_size] * len(sources)

    steps = [source.required_step or batch_size for source in sources]
    runs = {divmod(source.samples, step) for source, step in zip(sources, steps, strict=True)}
    if len(runs) == 1 and runs.pop()[1] == 0:
        return steps
    counts = (
        f"{source.spec.name!r} has {source.samples} (a run takes {step})"
        for source, step in zip(sources, steps, strict=True)
    )
    raise InvalidCalibrationError(
        f"{subject} has unequal numbers of samples: {listed(counts)}. Give every input the same "
        "number, and store an input that has no batch axis with one more leading axis, one item for each run."
    )
