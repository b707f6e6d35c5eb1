"""The histogram that calibration collected for a tensor, and the threshold at which the table clips that tensor."""

import math

from pydantic import BaseModel, Field

from trtcache.errors import NotFoundError
from trtcache.store.store import Store
from trtcache_service.engines.files import Files


class Threshold(BaseModel):
    name: str
    threshold: float | None = Field(description="The magnitude that maps to 127. Null if it is not finite.")


class Histogram(BaseModel):
    tensor: str
    limit: float = Field(description="The bins divide the magnitudes from 0 to this evenly.")
    counts: list[int]
    threshold: float | None
    largest: float | None


class Histograms(BaseModel):
    tensors: list[Threshold]
    histogram: Histogram | None = Field(description="Null where no data was run, or its statistics were evicted.")


def histograms(store: Store, files: Files, key: str, tensor: str | None) -> Histograms:
    # These are imported here, because they load NumPy.
    from trtcache_calibration.calibrate.scales import INT8_MAX
    from trtcache_calibration.calibrate.statistics import Statistics
    from trtcache_calibration.tables.text import parse_table, table_name

    thresholds = {name: _finite(scale * INT8_MAX) for name, scale in parse_table(files.table(key).decode()).items()}
    if tensor is not None and tensor not in thresholds:
        raise NotFoundError(f"The table of {key} has no tensor {tensor!r:.200}. Leave `tensor` out for the list.")
    chosen = next(iter(thresholds), "") if tensor is None else tensor
    calibration = files.spec(key).calibration
    histogram = None
    if calibration and calibration.statistics and (stored := store.statistics.get(calibration.statistics.key)):
        seen = {table_name(name): it for name, it in Statistics.from_bytes(stored).tensors.items()}.get(chosen)
        if seen and seen.counts is not None:
            histogram = Histogram(
                tensor=chosen,
                limit=seen.limit,
                counts=seen.counts.tolist(),
                threshold=thresholds[chosen],
                largest=_finite(seen.largest),
            )
    return Histograms(
        tensors=[Threshold(name=name, threshold=it) for name, it in thresholds.items()], histogram=histogram
    )


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
