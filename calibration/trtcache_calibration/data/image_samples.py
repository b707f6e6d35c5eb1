"""Turns images into samples with the preprocessing recipe, which is first checked against the model's input."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtcache.errors import InvalidCalibrationError, listed
from trtcache.graph.summary import Dim, InputSpec
from trtcache.preprocess import Preprocess
from trtcache_calibration.data.archives import DataFile
from trtcache_calibration.data.batching import Feed, check_batch_bytes, rebatch
from trtcache_calibration.data.images import check_image, load_pixels

_RECIPE = "calibration.preprocess"
_INPUT_TYPES = ("float32", "float16", "float64", "uint8")
_EXAMPLES = (
    'For ImageNet classifiers: {"resize": "crop", "shorter_side": 256, "scale": "1/255", '
    '"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}. '
    'For YOLO: {"resize": "letterbox", "scale": "1/255"}. For plain values of 0 to 255: {"scale": 1}.'
)


class ImageSamples:
    """The constructor checks the recipe and the first image's header."""

    def __init__(
        self,
        open_files: Callable[[], AbstractContextManager[Sequence[DataFile]]],
        subject: str,
        inputs: Sequence[InputSpec],
        batch_size: int,
        recipe: Preprocess,
    ) -> None:
        self._open_files, self._recipe = open_files, recipe
        self._spec = spec = _image_input(inputs, subject)
        if not recipe or (recipe.scale is None and spec.dtype != "uint8"):
            raise InvalidCalibrationError(
                f"{subject} holds images, so {_RECIPE} must say how the model's inputs are made from them, with "
                f"at least a scale. Use the values that the model was trained with. {_EXAMPLES}"
            )
        shape = (None,) * 4 if spec.shape is None else spec.shape
        self._layout = recipe.layout or _infer_layout(spec, shape)
        channels, height, width = shape[-3:] if self._layout == "nchw" else (shape[-1], shape[-3], shape[-2])
        self._channels = _channels(spec, channels, self._layout, recipe)
        self._size = _size(spec, height, width, recipe)
        self._check_values()

        self._has_batch_axis = len(shape) == 4
        fixed = shape[0] if self._has_batch_axis else 1
        self._fill = isinstance(fixed, int)
        self._step = fixed if isinstance(fixed, int) else batch_size
        with open_files() as files:
            largest = self._step if self._fill else min(self._step, len(files))
            values = largest * self._channels * self._size[0] * self._size[1]
            check_batch_bytes(values * max(4, np.dtype(spec.dtype).itemsize), subject)
            check_image(files[0])
            self.counts = (len(files), -(-len(files) // self._step))

    def batches(self) -> Iterator[Feed]:
        name = self._spec.name
        with self._open_files() as files:
            samples = ({name: self._sample(file)[np.newaxis]} for file in files)
            for batch in rebatch(samples, self._step, self._fill):
                yield batch if self._has_batch_axis else {name: batch[name][0]}

    def _sample(self, file: DataFile) -> NDArray[Any]:
        pixels = load_pixels(file, self._recipe, *self._size, self._channels)
        values = self._normalise(pixels[..., ::-1] if self._recipe.channel_order == "bgr" else pixels)
        if self._spec.dtype == "uint8":
            values = values.round()
        return (values.transpose(2, 0, 1) if self._layout == "nchw" else values).astype(self._spec.dtype, order="C")

    def _normalise(self, pixels: NDArray[Any]) -> NDArray[Any]:
        recipe = self._recipe
        scale, mean, std = (np.asarray(value, np.float32) for value in (recipe.scale or 1, recipe.mean, recipe.std))
        return np.asarray((pixels * scale - mean) / std)

    def _check_values(self) -> None:
        spec, recipe = self._spec, self._recipe
        if spec.dtype == "uint8" and (recipe.scale or 1, recipe.mean, recipe.std) != (1, 0, 1):
            raise InvalidCalibrationError(
                f"Input {spec.name!r} is uint8, so it takes the pixels as they are. "
                f"In {_RECIPE}, set scale to 1 and leave out mean and std."
            )
        with np.errstate(over="ignore"):
            extremes = self._normalise(np.array([[0], [255]], np.float32)).astype(spec.dtype)
        if not np.isfinite(extremes).all():
            raise InvalidCalibrationError(
                f"{_RECIPE} gives values that do not fit input {spec.name!r}, which is {spec.dtype}. "
                "Check scale, mean and std."
            )


def _image_input(inputs: Sequence[InputSpec], subject: str) -> InputSpec:
    remedy = "Preprocess the samples yourself and give them as .npz, one array for each input."
    if len(inputs) > 1:
        raise InvalidCalibrationError(
            f"{subject} holds images, which feed one input, but the model has {len(inputs)}: "
            f"{listed(repr(spec.name) for spec in inputs)}. {remedy}"
        )
    (spec,) = inputs
    has_image_shape = spec.shape is None or (len(spec.shape) in (3, 4) and 0 not in spec.shape)
    if spec.dtype not in _INPUT_TYPES or not has_image_shape:
        raise InvalidCalibrationError(
            f"{subject} holds images, which feed a float or uint8 input of 3 or 4 axes, but input {spec.name!r} is "
            f"{spec.dtype} {spec.shape_text()}. {remedy}"
        )
    return spec


def _infer_layout(spec: InputSpec, shape: Sequence[Dim]) -> str:
    channel_axes = {"nchw": shape[-3], "nhwc": shape[-1]}
    fitting = [layout for layout, dim in channel_axes.items() if dim in (1, 3)]
    fitting = fitting or [layout for layout, dim in channel_axes.items() if not isinstance(dim, int)]
    if not fitting:
        raise InvalidCalibrationError(
            f"Input {spec.name!r} is {spec.shape_text()}, which has no axis for the 1 or 3 channels of an image. "
            "Preprocess the samples yourself and give .npy arrays."
        )
    if len(fitting) > 1 or not isinstance(channel_axes[fitting[0]], int):
        raise InvalidCalibrationError(
            f"Input {spec.name!r} is {spec.shape_text()}, which does not show where the channels are. "
            f"Set {_RECIPE}.layout to nchw or nhwc."
        )
    return fitting[0]


def _channels(spec: InputSpec, dim: Dim, layout: str, recipe: Preprocess) -> int:
    channels = dim if isinstance(dim, int) else 3
    if channels not in (1, 3):
        raise InvalidCalibrationError(
            f"As {layout}, input {spec.name!r} {spec.shape_text()} has {channels} channels, but images give 1 or 3. "
            f"Correct {_RECIPE}.layout, or give .npy arrays."
        )
    if channels == 1 and any(isinstance(value, tuple) for value in (recipe.scale, recipe.mean, recipe.std)):
        raise InvalidCalibrationError(
            f"Input {spec.name!r} {spec.shape_text()} has one channel, but {_RECIPE} has numbers for three. "
            "Give one number each for scale, mean and std."
        )
    return channels


def _size(spec: InputSpec, height: Dim, width: Dim, recipe: Preprocess) -> tuple[int, int]:
    if recipe.size is not None:
        size = recipe.size
    elif isinstance(height, int) and isinstance(width, int):
        size = (height, width)
    else:
        raise InvalidCalibrationError(
            f"Input {spec.name!r} is {spec.shape_text()}, which does not fix the size of an image. "
            f"Set {_RECIPE}.size to the [height, width] that the engine will see most."
        )
    if any(isinstance(dim, int) and dim != side for dim, side in zip((height, width), size, strict=True)):
        raise InvalidCalibrationError(
            f"{_RECIPE}.size is {list(size)} (height, width), but input {spec.name!r} is {spec.shape_text()}. "
            "Correct the size, or leave it out."
        )
    if recipe.shorter_side is not None and recipe.shorter_side < max(size):
        raise InvalidCalibrationError(
            f"{_RECIPE}.shorter_side is {recipe.shorter_side}, too small for a crop of {list(size)} for input "
            f"{spec.name!r}. Give {max(size)} or more, or leave it out."
        )
    return size
