"""Samples from arrays: a .npy or .npz file, or a zip of either."""

import shutil
import tempfile
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property
from itertools import groupby

from trtcache.errors import InvalidCalibrationError, listed
from trtcache.graph.summary import InputSpec
from trtcache_calibration.data.archives import DataFile, Expansion, data_kind, open_members, sniff
from trtcache_calibration.data.array_groups import ArrayGroup, BatchFormat
from trtcache_calibration.data.batching import Feed, check_batch_bytes, rebatch

MAX_INNER_NPZ_BYTES = 2 << 30
_SPOOL_BYTES = 8 << 20
_NAME_THE_ARRAYS = "Save one array for each input, under the input's name: numpy.savez(file, **{name: array, ...})."


class ArraySamples:
    """The constructor checks the first file's headers. The other files are checked before the first batch."""

    def __init__(self, file: DataFile, role: str, inputs: Sequence[InputSpec], batch_size: int) -> None:
        self._file, self._role, self._inputs, self._batch_size = file, role, inputs, batch_size
        with closing(self._groups()) as groups:
            first = next(groups)
            self._count_batches(first.batch_format, first.samples)

    @cached_property
    def counts(self) -> tuple[int, int]:
        """The number of samples and the number of batches."""
        samples = batches = 0
        with closing(self._groups()) as groups:
            for batch_format, alike in groupby(groups, lambda group: group.batch_format):
                count = sum(group.samples for group in alike)
                samples += count
                batches += self._count_batches(batch_format, count)
        return samples, batches

    def batches(self) -> Iterator[Feed]:
        _ = self.counts  # refuses what is too large before any of it is read
        with closing(self._groups()) as groups:
            for batch_format, alike in groupby(groups, lambda group: group.batch_format):
                parts = (part for group in alike for part in group.parts())
                with closing(parts):
                    yield from (
                        parts if batch_format.whole_feeds else rebatch(parts, batch_format.step, batch_format.fill)
                    )

    def _count_batches(self, batch_format: BatchFormat, samples: int) -> int:
        largest = batch_format.step if batch_format.fill else min(batch_format.step, samples)
        check_batch_bytes(largest * batch_format.batch_bytes_per_sample, self._file.subject)
        return -(-samples // batch_format.step)

    def _groups(self) -> Generator[ArrayGroup]:
        """Yield the groups of arrays. A group can be read only until the next group is requested."""
        if sniff(self._file.head()) == "npy":
            yield self._lone_array(self._file, may_be_single=False)
            return
        expansion = Expansion(self._file.subject, self._file.size)
        with open_members(self._file, self._role, expansion) as members:
            if named := self._named_arrays(members):
                yield self._group(named, self._file, may_be_single=False)
                return
            data = [(member, kind) for member in members if (kind := data_kind(member))]
            if any(kind == "zip" for _, kind in data):
                for member, kind in data:
                    if kind == "zip":
                        with self._inner_npz(member, expansion) as group:
                            yield group
                    else:
                        yield self._lone_array(member, may_be_single=True)
            else:
                yield from self._npy_groups([member for member, _ in data])

    def _npy_groups(self, members: list[DataFile]) -> Iterator[ArrayGroup]:
        by_input = _by_input(members, self._inputs)
        if all(by_input):
            for place in sorted(set().union(*by_input)):
                files = [found[place] for found in by_input if place in found]
                for spec, found in zip(self._inputs, by_input, strict=True):
                    if place not in found:
                        raise InvalidCalibrationError(
                            f"{files[0].subject} has no partner {spec.name.join(place)!r} for input {spec.name!r}. "
                            "Give every sample an array for each input."
                        )
                yield self._group(files, files[0], may_be_single=True)
        elif members and len(self._inputs) == 1:
            for member in members:
                try:
                    group = self._lone_array(member, may_be_single=True)
                except InvalidCalibrationError as error:
                    if len(members) == 1:
                        raise
                    raise InvalidCalibrationError(
                        f"{error.detail} (No array is named {self._inputs[0].name!r} after the input, "
                        f"so all {len(members)} were taken for samples.)"
                    ) from error
                yield group
        else:
            raise self._missing_arrays(self._file, members)

    @contextmanager
    def _inner_npz(self, file: DataFile, expansion: Expansion) -> Iterator[ArrayGroup]:
        if file.size > MAX_INNER_NPZ_BYTES:
            raise InvalidCalibrationError(
                f"{file.subject} is over {MAX_INNER_NPZ_BYTES >> 20} MiB, the limit for a .npz file in a zip. "
                "Split it, or give it by itself."
            )
        # A zip is read out of order, and every step back in a compressed member would inflate it from its start.
        with tempfile.SpooledTemporaryFile(_SPOOL_BYTES) as copy:
            with file.open() as stream:
                shutil.copyfileobj(stream, copy)
            owner = f"{file.name!r} in {self._role}"
            with open_members(replace(file, opener=lambda: nullcontext(copy)), owner, expansion) as members:
                arrays = [member for member in members if member.name.endswith(".npy")]
                files = arrays if len(arrays) == len(self._inputs) == 1 else self._named_arrays(arrays)
                if not files:
                    raise self._missing_arrays(file, members)
                yield self._group(files, file, may_be_single=True)

    def _lone_array(self, file: DataFile, *, may_be_single: bool) -> ArrayGroup:
        if len(self._inputs) > 1:
            raise InvalidCalibrationError(
                f"{file.subject} is one .npy array, but the model has {len(self._inputs)} inputs: "
                f"{listed(repr(spec.name) for spec in self._inputs)}. {_NAME_THE_ARRAYS}"
            )
        return self._group([file], file, may_be_single=may_be_single)

    def _group(self, files: Sequence[DataFile], holder: DataFile, *, may_be_single: bool) -> ArrayGroup:
        return ArrayGroup(files, self._inputs, self._batch_size, holder.subject, may_be_single=may_be_single)

    def _named_arrays(self, members: Sequence[DataFile]) -> list[DataFile] | None:
        """Return the array of each input, or None if one is missing. Other arrays, such as labels, are ignored."""
        by_name = {member.name: member for member in members}
        names = [f"{spec.name}.npy" for spec in self._inputs]
        return [by_name[name] for name in names] if all(name in by_name for name in names) else None

    def _missing_arrays(self, holder: DataFile, members: Sequence[DataFile]) -> InvalidCalibrationError:
        by_input = zip(self._inputs, _by_input(members, self._inputs), strict=True)
        missing = [repr(spec.name) for spec, found in by_input if not found]
        held = [repr(member.name.removesuffix(".npy")) for member in members]
        return InvalidCalibrationError(
            f"{holder.subject} has no array for input {listed(missing) or repr(self._inputs[0].name)}; "
            f"it holds {listed(held) or 'no .npy arrays, .npz files or images'}. {_NAME_THE_ARRAYS}"
        )


def _by_input(members: Sequence[DataFile], inputs: Sequence[InputSpec]) -> list[dict[tuple[str, str], DataFile]]:
    """Find each input's files. For speed, only paths that contain the last part of the input's name are tried."""
    last_parts = [spec.name.rpartition("/")[2] for spec in inputs]
    candidates: dict[str, list[DataFile]] = {part: [] for part in last_parts}
    for member in members:
        for part in set(member.name.removesuffix(".npy").split("/")):
            if part in candidates:
                candidates[part].append(member)
    return [_by_sample(candidates[part], spec.name) for part, spec in zip(last_parts, inputs, strict=True)]


def _by_sample(members: Sequence[DataFile], input_name: str) -> dict[tuple[str, str], DataFile]:
    """Index files such as `7/<input>.npy` and `<input>/7.npy` by the text before and after the input's name."""
    places = {}
    for member in members:
        path = f"/{member.name}"
        before, found, after = path.rpartition(f"/{input_name}/")
        if path.endswith(f"/{input_name}.npy"):
            places[member.name.removesuffix(f"{input_name}.npy"), ".npy"] = member
        elif found:
            places[f"{before}/"[1:], f"/{after}"] = member
    return places
