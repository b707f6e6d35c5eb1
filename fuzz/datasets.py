"""Fuzzes the data set reader: any input must raise a trtcache error or give batches that fit the model."""

import contextlib
import itertools

import numpy as np
from harness import SCRATCH, fuzz, instrumented

with instrumented("trtcache_calibration", "zipfile"):
    from tests.calibration.data_files import npy, npz, picture, zipped
    from trtcache.errors import TrtcacheError
    from trtcache.graph.summary import InputSpec
    from trtcache.preprocess import Preprocess
    from trtcache_calibration.data.datasets import Dataset

PATH = SCRATCH / "data"
RECIPE = Preprocess(scale=1, resize="crop")
ROWS = np.arange(6, dtype=np.float32).reshape(2, 3)
MODELS = [
    [InputSpec("x", "float32", ("batch", 3))],
    [InputSpec("x", "float16", None)],
    [InputSpec("x", "float32", (4, None)), InputSpec("n", "int32", ())],
    [InputSpec("x", "float32", (1, 3, 4, 4))],
]
# A zip's checksums would reject any mutation inside it, so these functions can zip the input after it is mutated.
WRAPPERS = [
    lambda data: data,
    lambda data: zipped({"x.npy": data, "n.npy": npy(np.int32([1, 2]))}),
    lambda data: zipped({"a/0": data, "a/1": data}),
    lambda header: b"\x93NUMPY\1\0" + len(header).to_bytes(2, "little") + header + ROWS.tobytes(),
]
WORDS = ["True", "False", "'<i8'", "'|b1'", "'>f2'", "'|V0'", "[('a','<f4')]", "()", "(0,)", "-1", "9" * 20, "L", "1,"]


def seeds():
    arrays = [
        npy(ROWS),
        npy(np.asfortranarray(ROWS)),
        npz(x=ROWS, n=1),
        zipped({"0/x.npy": npy(ROWS), "0/n.npy": npy(1)}),
    ]
    images = [
        picture(np.zeros((2, 3), np.uint8), kind) for kind in ("PNG", "JPEG", "TIFF", "BMP", "GIF", "WEBP", "PPM")
    ]
    for wrapper in range(len(WRAPPERS) - 1):
        yield from (bytes([model, wrapper]) + data for model in range(3) for data in arrays)
    header = b"{'descr': '<f4', 'fortran_order': False, 'shape': (2, 3)}"
    yield from (bytes([model, len(WRAPPERS) - 1]) + header for model in range(2))
    yield from (bytes([3, 0]) + data for data in images)


def target(data):
    if len(data) < 2:
        return
    inputs = MODELS[data[0] % len(MODELS)]
    PATH.write_bytes(WRAPPERS[data[1] % len(WRAPPERS)](data[2:]))
    with contextlib.suppress(TrtcacheError):
        dataset = Dataset(PATH, inputs, 2, RECIPE, recipe_is_shared=True)
        batches = list(itertools.islice(dataset.batches(), 50))
        assert len(batches) == min(dataset.batch_count, 50)
        for batch, spec in itertools.product(batches, inputs):
            array = batch[spec.name]
            assert array.dtype == spec.dtype
            for dim, size in zip(spec.shape or (), array.shape, strict=spec.shape is not None):
                assert dim == size or not isinstance(dim, int)


if __name__ == "__main__":
    fuzz(target, seeds(), words=WORDS)
