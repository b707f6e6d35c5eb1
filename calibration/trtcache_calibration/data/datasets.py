"""Samples from a file of arrays or images, checked against a model's inputs and cut into batches."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from trtcache.errors import InvalidCalibrationError
from trtcache.graph.summary import InputSpec
from trtcache.preprocess import Preprocess
from trtcache_calibration.data.archives import DataFile, data_kind, open_members, sniff
from trtcache_calibration.data.array_samples import ArraySamples
from trtcache_calibration.data.batching import Feed
from trtcache_calibration.data.image_samples import ImageSamples

_NO_RECIPE = Preprocess()


class Dataset:
    """The constructor checks the file's names and first sample. `role` is how error messages refer to the file."""

    def __init__(
        self,
        path: Path,
        inputs: Sequence[InputSpec],
        batch_size: int,
        preprocess: Preprocess = _NO_RECIPE,
        *,
        role: str = "calibration_data",
        recipe_is_shared: bool = False,  # True if `preprocess` may be meant for another data set of the request.
    ) -> None:
        if batch_size < 1:
            raise InvalidCalibrationError(f"The calibration batch size is {batch_size}. Give 1 or more.")
        if not inputs:
            raise InvalidCalibrationError("The model has no inputs, so there is nothing to calibrate. Use fp32.")
        file = DataFile.on_disk(path, role, role)
        with _open_images(file) as images:
            self.has_images = bool(images)
        self._reader: ImageSamples | ArraySamples
        if self.has_images:
            self._reader = ImageSamples(partial(_open_images, file), role, inputs, batch_size, preprocess)
        elif preprocess and not recipe_is_shared:
            raise InvalidCalibrationError(
                f"calibration.preprocess applies to images, but {role} holds none; arrays are fed as they are. "
                "Leave the recipe out, or give the images."
            )
        else:
            self._reader = ArraySamples(file, role, inputs, batch_size)

    @property
    def samples(self) -> int:
        """For a zip of arrays, the first use of this or `batch_count` reads and checks every file's header."""
        return self._reader.counts[0]

    @property
    def batch_count(self) -> int:
        return self._reader.counts[1]

    def batches(self) -> Iterator[Feed]:
        """Read the file again and yield each batch by input name. Batches may differ in shape."""
        return self._reader.batches()


@contextmanager
def _open_images(file: DataFile) -> Iterator[list[DataFile]]:
    """List the image itself, or the images in a zip. The list is empty for a file of arrays."""
    kind = sniff(file.head())
    if kind is None:
        problem = "is neither a .npy nor a .npz file, an image or a zip" if file.size else "is an empty file"
        raise InvalidCalibrationError(
            f"{file.subject} {problem}. Save arrays with numpy.save or numpy.savez, or zip a folder of samples."
        )
    if kind != "zip":
        yield [file] if kind == "image" else []
        return
    with open_members(file, file.subject) as members:
        data = [(member, found) for member in members if (found := data_kind(member))]
        images = [member for member, found in data if found == "image"]
        if images and len(images) < len(data):
            other = next(member for member, found in data if found != "image")
            raise InvalidCalibrationError(
                f"{file.subject} mixes images, such as {images[0].name!r}, with arrays or zips, such as "
                f"{other.name!r}. Keep only the kind that holds the samples."
            )
        yield images
