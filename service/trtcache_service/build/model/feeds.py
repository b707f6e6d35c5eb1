"""Opening the data sets of a request."""

from pathlib import Path

from trtcache.graph.summary import ModelSummary
from trtcache.keys.specs import DataSpec
from trtcache.request import BuildRequest
from trtcache_calibration.data.datasets import Dataset


def open_feed(path: Path, feed: DataSpec, request: BuildRequest, model: ModelSummary) -> Dataset:
    has_both = bool(request.calibration_data and request.validation_data)
    return Dataset(path, model.inputs, feed.batch_size, feed.preprocess, role=feed.role, recipe_is_shared=has_both)
