import hashlib
import os
import tracemalloc
import zipfile

import numpy as np
import pytest

from tests.calibration.data_files import STRAYS, npy, npz, open_dataset, picture, values, zipped
from trtcache.errors import InvalidCalibrationError
from trtcache.graph.summary import InputSpec
from trtcache_calibration.data import archives, array_samples, batching
from trtcache_calibration.data.archives import pack_folder

X = InputSpec("x", "float32", ("batch", 3))
TEXT = [InputSpec("ids", "int64", ("batch", "length")), InputSpec("mask", "int64", ("batch", "length"))]
ROWS = np.arange(15.0).reshape(5, 3)
PNG = picture(np.zeros((2, 2), np.uint8))


@pytest.mark.parametrize(("first_axis", "rows"), [("batch", [[0, 1], [2, 3], [4]]), (4, [[0, 1, 2, 3], [4, 0, 1, 2]])])
@pytest.mark.parametrize(
    ("suffix", "save"), [(".npy", npy), (".NPY", npy), ("", npy), (".npz", lambda array: npz(arr_0=array))]
)
def test_samples_and_stacks_are_batched_in_order_of_name(tmp_path, suffix, save, first_axis, rows):
    files = {"b/0": ROWS[4:], "a/1": np.asfortranarray(ROWS[1:4]), "a\\0": ROWS[0]}
    members = {name + suffix: save(array) for name, array in files.items()} | STRAYS | {"a/": b""}
    data = open_dataset(tmp_path, members, [InputSpec("x", "float32", (first_axis, 3))])
    assert values(data) == [ROWS[batch].tolist() for batch in rows]
    assert (data.samples, data.batch_count) == (5, len(rows))


@pytest.mark.parametrize("layout", ["{index}.npz", "data/{index}/{name}.npy", "data/{name}/{index}.npy"])
def test_samples_of_different_lengths_share_a_batch_only_when_alike(tmp_path, layout):
    members = {}
    for index, ids in enumerate([[1, 2], [[3, 4]], [5, 6, 7], [[8], [9], [10]]]):
        arrays = {"ids": np.int32(ids), "mask": np.int32(ids) * 2, "label": np.int32(index)}
        for name, array in arrays.items():
            members[layout.format(index=index, name=name)] = npz(**arrays) if "npz" in layout else npy(array)
    data = open_dataset(tmp_path, members, TEXT)
    assert values(data, "ids") == [[[1, 2], [3, 4]], [[5, 6, 7]], [[8], [9]], [[10]]]
    assert values(data, "mask")[:2] == [[[2, 4], [6, 8]], [[10, 12, 14]]]
    assert (data.samples, data.batch_count) == (6, 4)


def test_a_file_may_be_one_feed(tmp_path):
    inputs = [X, InputSpec("state", "float32", (2, 1)), InputSpec("rate", "int64", ())]
    members = {f"{rows}.npz": npz(x=ROWS[:rows], state=np.ones((2, 1)), rate=rows) for rows in (2, 5)}
    data = open_dataset(tmp_path, members, inputs)
    assert values(data) == [ROWS[:2].tolist(), ROWS.tolist()]
    assert (values(data, "rate"), data.batch_count) == ([2, 5], 2)


@pytest.mark.parametrize(
    ("members", "inputs", "message"),
    [
        ({"0.npy": npy(ROWS), "1.npy": b""}, [X], "'1.npy' in validation_data is truncated or corrupt"),
        ({"0.npy": npy(ROWS), "1.npy": npy(ROWS[0, :2])}, [X], r"'1.npy'.* shape \[2\], but input 'x' is \[batch, 3\]"),
        ({"0.npy": npy(ROWS), "1.npy": npy([{}])}, [X], "'1.npy'.*pickled"),
        ({"0.npy": npy(ROWS), "1.npy": npy(ROWS * np.nan)}, [X], "'1.npy'.*nan in sample 0 .*'x'"),
        ({"0.npz": npz(x=ROWS), "1.npz": npz(x=ROWS)[:-30]}, [X], "'1.npz'.*corrupt"),
        ({"0.npz": npz(ids=[1], masks=[1])}, TEXT, "'0.npz'.*no array for input 'mask'; it holds 'ids', 'masks'"),
        ({"0.npz": npz(ids=[1], mask=[0.5])}, TEXT, "'mask.npy' in '0.npz'.*float64, but input 'mask' is int64"),
        ({"0.npz": npz(ids=[[1], [2]], mask=[[1]])}, TEXT, "'0.npz'.*'ids' has 2 .*'mask' has 1"),
        ({name: npy([1]) for name in ("ids/0.npy", "ids/1.npy", "mask/0.npy")}, TEXT, "no partner 'mask/1.npy'"),
        ({"0.npy": npy(ROWS), "1.png": PNG}, [X], "mixes images, such as '1.png', .*'0.npy'"),
        (STRAYS, [X], "no .npy arrays, .npz files or images"),
        (npy(np.empty((10**12, 0), np.int64)), TEXT[:1], "no values"),
        (zipped({"a/0.npy": npy(ROWS), "a\\0.npy": npy(ROWS)}), [X], "'a/0.npy' twice"),
        (zipped({"0.npy": npy(ROWS)}, zipfile.ZIP_BZIP2), [X], "'0.npy'.*Deflate"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unfit_files_are_named(tmp_path, members, inputs, message):
    with pytest.raises(InvalidCalibrationError, match=message) as refusal:
        list(open_dataset(tmp_path, members, inputs, role="validation_data").batches())
    assert str(tmp_path) not in str(refusal.value)


@pytest.mark.parametrize(
    ("module", "limit", "value"),
    [(batching, "MAX_BATCH_BYTES", 200), (archives, "MAX_FILES", 1), (array_samples, "MAX_INNER_NPZ_BYTES", 100)],
)
def test_limits_hold_before_the_first_batch(tmp_path, monkeypatch, module, limit, value):
    monkeypatch.setattr(module, limit, value)
    with pytest.raises(InvalidCalibrationError, match="the limit"):
        next(open_dataset(tmp_path, {"0.npz": npz(x=ROWS), "1.npz": npz(x=ROWS)}, [X], 10).batches())


def test_memory_does_not_grow_with_the_files(tmp_path):
    sample = npz(x=np.ones(1 << 15, np.float32))
    spec = InputSpec("x", "float32", (None, None))
    data = open_dataset(tmp_path, {f"{index}.npz": sample for index in range(200)}, [spec])
    tracemalloc.start()
    try:
        assert sum(len(batch["x"]) for batch in data.batches()) == 200
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 200 * len(sample) / 8


def write_folder(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def test_the_same_files_pack_to_the_same_bytes(tmp_path):
    clean = write_folder(tmp_path / "clean", {"a/0.JPG": b"one", "caf\u00e9.png": b"two"})
    messy = write_folder(tmp_path / ".messy", {"cafe\u0301.png": b"two", **STRAYS})
    (messy / "a/0.JPG").symlink_to(clean / "a/0.JPG")
    (messy / "a/loop").symlink_to(messy)
    (messy / "cafe\u0301.png").chmod(0o700)
    os.utime(messy / "cafe\u0301.png", (0, 0))
    pack_folder(clean, tmp_path / "clean.zip")
    for _ in range(2):
        pack_folder(messy, messy / "packed.zip")
    packed = (messy / "packed.zip").read_bytes()
    assert packed == (tmp_path / "clean.zip").read_bytes()
    assert hashlib.sha256(packed).hexdigest() == "5fc67dbaa8b073b3137e1ad2bde17871bca2c3134bfd58dcd968678022f7802f"
    with zipfile.ZipFile(messy / "packed.zip") as archive:
        assert [archive.read(name) for name in ("a/0.JPG", "caf\u00e9.png")] == [b"one", b"two"]


@pytest.mark.parametrize(("name", "message"), [("strays", "holds no images"), ("absent", "Cannot read .*absent")])
def test_a_folder_without_data_is_refused(tmp_path, name, message):
    write_folder(tmp_path / "strays", STRAYS)
    with pytest.raises(InvalidCalibrationError, match=message):
        pack_folder(tmp_path / name, tmp_path / "packed.zip")
    assert not (tmp_path / "packed.zip").exists()
