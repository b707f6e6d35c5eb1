"""Opening the data sets of a request."""

from dataclasses import replace
from pathlib import Path

from trtcache.graph.summary import ModelSummary
from trtcache.keys.specs import DataSpec
from trtcache.request import BuildRequest
from trtcache_calibration.data.datasets import Dataset


def open_feed(path: Path, feed: DataSpec, request: BuildRequest, model: ModelSummary) -> Dataset:
    has_both = bool(request.calibration_data and request.validation_data)
    # A BF16 model that is converted to FP16 is run in float32, which a .npy file can hold.
    widens = request.options.precision == "fp16"
    inputs = [replace(it, dtype="float32") if widens and it.dtype == "bfloat16" else it for it in model.inputs]
    return Dataset(path, inputs, feed.batch_size, feed.preprocess, role=feed.role, recipe_is_shared=has_both)
