"""TensorRT 10's own INT8 calibrator, in a weakly typed build of its own whose engine is thrown away."""

from collections.abc import Callable, Iterator, Mapping
from itertools import chain
from typing import Any

import numpy as np
import onnx_ir as ir

from trtcache.errors import InvalidCalibrationError, InvalidOptionsError, listed
from trtcache_calibration.data.batching import Feed
from trtcache_calibration.data.datasets import Dataset
from trtcache_service.build.gpu.device import Device
from trtcache_service.build.gpu.layouts import NUMPY_TYPES
from trtcache_service.build.tensorrt import failures
from trtcache_service.build.tensorrt.backend import Backend
from trtcache_service.build.tensorrt.builder import Builder
from trtcache_service.build.tensorrt.callbacks import implement

_USE_ENTROPY = "Use calibration.method entropy, which has no such limit."


def calibrate_natively(
    backend: Backend, model: ir.Model, dataset: Dataset, on_progress: Callable[[float], None]
) -> bytes:
    """Return the table as TensorRT wrote it. Fail if TensorRT stopped before the end of the data."""
    trt = backend.trt
    batches = dataset.batches()
    first = next(batches)
    build = Builder(backend, strongly_typed=False)
    build.parse(model)
    # Paired by position: the parser renames an input that is also an output.
    tensors = {value.name or "": build.network.get_input(place) for place, value in enumerate(model.graph.inputs)}
    if shape_inputs := [repr(name) for name, tensor in tensors.items() if tensor.is_shape_tensor]:
        raise InvalidOptionsError(
            f"Native calibration does not take an input that is a shape, as {listed(shape_inputs)} is. {_USE_ENTROPY}"
        )

    config = build.builder.create_builder_config()
    config.set_flag(trt.BuilderFlag.INT8)
    config.builder_optimization_level = 0
    if any(-1 in tuple(tensor.shape) for tensor in tensors.values()):
        profile = build.builder.create_optimization_profile()
        for name, tensor in tensors.items():
            profile.set_shape(tensor.name, *[first[name].shape] * 3)
        config.add_optimization_profile(profile)
        config.set_calibration_profile(profile)
    feeds = _one_shape(first, batches)
    config.int8_calibrator = calibrator = implement(
        trt.IInt8EntropyCalibrator2,
        _Calibrator,
        backend.device,
        tensors,
        feeds,
        lambda done: on_progress(done / dataset.batch_count),
    )
    config.progress_monitor = monitor = implement(trt.IProgressMonitor, _StopWhenCalibrated, calibrator)
    build.builder.build_serialized_network(build.network, config)
    del monitor  # it had to outlive the build

    if calibrator.error:
        raise calibrator.error
    if calibrator.table is None:
        raise failures.build_failure(backend.logger.errors, backend.logger.warnings, has_profiles=False)
    if not calibrator.saw_the_end:
        raise InvalidCalibrationError(
            f"TensorRT stopped calibrating after {calibrator.batches} of {dataset.batch_count} batches, so its table "
            "is not kept. The build log may say why."
        )
    return calibrator.table


def _one_shape(first: Feed, rest: Iterator[Feed]) -> Iterator[Feed]:
    """TensorRT reads every batch at the first one's shapes. A short last batch is filled up with the first samples."""
    for number, feed in enumerate(chain([first], rest), start=1):
        filled = {}
        for name, array in feed.items():
            wanted = first[name]
            if array.shape[1:] != wanted.shape[1:] or array.shape[:1] > wanted.shape[:1]:
                raise InvalidCalibrationError(
                    f"Native calibration takes one shape, but input {name!r} is {list(wanted.shape)} in batch 1 and "
                    f"{list(array.shape)} in batch {number}. {_USE_ENTROPY}"
                )
            filled[name] = array if array.shape == wanted.shape else np.concatenate([array, wanted])[: len(wanted)]
        yield filled


class _Calibrator:
    def __init__(
        self, device: Device, tensors: Mapping[str, Any], feeds: Iterator[Feed], on_batch: Callable[[int], None]
    ) -> None:
        self._device = device
        self._inputs = {tensor.name: (name, NUMPY_TYPES[tensor.dtype.name]) for name, tensor in tensors.items()}
        self._feeds = feeds
        self._on_batch = on_batch
        self._memory: list[Any] = []
        self.batches = 0
        self.saw_the_end = False
        self.error: Exception | None = None
        self.table: bytes | None = None

    def get_batch_size(self) -> int:
        return 1  # The real batch size is in the input shapes.

    def get_batch(self, names: list[str]) -> list[int] | None:
        # TensorRT takes an exception for the end of the data, and writes a table of what it has seen.
        try:
            if self.error or (feed := next(self._feeds, None)) is None:
                self.saw_the_end = True
                return None
            inputs = (self._inputs[name] for name in names)
            self._memory = [self._device.upload(feed[name].astype(dtype, copy=False)) for name, dtype in inputs]
            self.batches += 1
            self._on_batch(self.batches)
        except Exception as error:
            self.error = error
            return None
        return list(map(int, self._memory))

    def read_calibration_cache(self) -> None:
        return None

    def write_calibration_cache(self, cache: Any) -> None:
        self.table = bytes(cache)


class _StopWhenCalibrated:
    """Stops the build once the table is written, because timing tactics for an unused engine could take hours."""

    def __init__(self, calibrator: _Calibrator) -> None:
        self._calibrator = calibrator

    def phase_start(self, phase_name: str, parent_phase: str | None, num_steps: int) -> None:
        pass

    def step_complete(self, phase_name: str, step: int) -> bool:
        return self._calibrator.table is None and self._calibrator.error is None

    def phase_finish(self, phase_name: str) -> None:
        pass
