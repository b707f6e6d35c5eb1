"""Joins samples into batches, and limits how large one may be."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtcache.errors import InvalidCalibrationError

MAX_BATCH_BYTES = 1 << 30

Feed = dict[str, NDArray[Any]]


def check_batch_bytes(size: int, subject: str) -> None:
    if size > MAX_BATCH_BYTES:
        raise InvalidCalibrationError(
            f"{subject} makes batches of {-(-size >> 20)} MiB; the limit is {MAX_BATCH_BYTES >> 20} MiB. "
            "Lower calibration.batch_size, or give smaller samples."
        )


def rebatch(parts: Iterable[Feed], step: int, fill: bool) -> Iterator[Feed]:
    """Yield batches of `step` samples. With `fill`, a short last batch is filled up with the first samples."""
    first: Feed = {}
    held: list[Feed] = []
    held_samples = 0
    for part in parts:
        held.append(part)
        held_samples += _length(part)
        while held_samples >= step:
            joined = _join(held)
            batch = {name: array[:step] for name, array in joined.items()}
            held_samples -= step
            held = [{name: array[step:].copy() for name, array in joined.items()}] if held_samples else []
            if fill and step > 1 and not first:
                first = {name: array.copy() for name, array in batch.items()}
            yield batch
    if held and fill:
        first = first or _join(held)
        rows = np.arange(step - held_samples) % _length(first)
        held.append({name: array[rows] for name, array in first.items()})
    if held:
        yield _join(held)


def _length(feed: Feed) -> int:
    return len(next(iter(feed.values())))


def _join(feeds: list[Feed]) -> Feed:
    return feeds[0] if len(feeds) == 1 else {name: np.concatenate([feed[name] for feed in feeds]) for name in feeds[0]}
