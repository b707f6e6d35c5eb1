"""Files of samples, made in memory."""

import io
import zipfile

import numpy as np
from PIL import Image

from trtcache.preprocess import Preprocess
from trtcache_calibration.data.datasets import Dataset

STRAYS = {
    ".DS_Store": b"\0\0\0\1Bud1",
    "__MACOSX/a/._0.jpg": b"\0\5\x16\7",
    "a/._0.npy": b"\0\5\x16\7",
    "a/Thumbs.db": b"\xd0\xcf\x11\xe0",
    "README": b"BMW pictures\n",
    "labels.txt": b"0 cat\n",
    "train.cache": b"\x93NUMPY",
}


def saved(save, *arrays, **named):
    file = io.BytesIO()
    save(file, *arrays, **named)
    return file.getvalue()


def npy(array):
    return saved(np.save, array)


def npz(**arrays):
    return saved(np.savez, **arrays)


def picture(image, kind="PNG", **options):
    image = image if isinstance(image, Image.Image) else Image.fromarray(image)
    return saved(image.save, kind, **options)


def zipped(members, compression=zipfile.ZIP_DEFLATED):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", compression) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return file.getvalue()


def open_dataset(folder, content, inputs, batch_size=2, role="calibration_data", **recipe):
    (folder / "blob").write_bytes(zipped(content) if isinstance(content, dict) else content)
    return Dataset(folder / "blob", inputs, batch_size, Preprocess(**recipe), role=role)


def values(dataset, name="x"):
    return [batch[name].tolist() for batch in dataset.batches()]
