import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

from tests.calibration.data_files import npy, npz, saved, values
from tests.calibration.helpers import normal
from trtcache.errors import InvalidCalibrationError
from trtcache.graph.summary import InputSpec
from trtcache_calibration.data import array_files
from trtcache_calibration.data.datasets import Dataset

X = InputSpec("x", "float32", ("batch", 3))
IDS = InputSpec("ids", "int32", ("batch", None))
ROWS = normal(5, 3)


@pytest.fixture
def dataset(tmp_path):
    def make(content, inputs=(X,), batch_size=2):
        (tmp_path / "blob").write_bytes(content)
        return Dataset(tmp_path / "blob", inputs, batch_size)

    return make


@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("dtype", ["<f4", ">f4", ">f8"])
def test_every_storage_gives_the_same_native_batches(dataset, monkeypatch, save, order, dtype):
    monkeypatch.setattr(array_files, "_FORTRAN_WINDOW_BYTES", 400)
    monkeypatch.setattr(array_files, "_READ_BYTES", 200)
    array = normal(9, 3, 4)
    data = dataset(saved(save, array.astype(dtype, order=order)), [InputSpec("x", "float32", (None, 3, 4))])
    assert (data.samples, data.batch_count) == (9, 5)
    assert values(data) == values(data) == [array[start : start + 2].tolist() for start in range(0, 9, 2)]
    assert all(batch["x"].dtype == np.float32 and batch["x"].flags.c_contiguous for batch in data.batches())


@pytest.mark.parametrize("batch_size", [1, 3])
@pytest.mark.parametrize(("size", "rows"), [(4, [[0, 1, 2, 3], [4, 0, 1, 2]]), (12, [[0, 1, 2, 3, 4] * 2 + [0, 1]])])
def test_a_fixed_batch_is_filled_by_wrapping_around(dataset, batch_size, size, rows):
    assert values(dataset(npy(ROWS), [InputSpec("x", "float32", (size, 3))], batch_size)) == ROWS[rows].tolist()


def test_one_more_axis_means_whole_feeds(dataset):
    feeds = normal(4, 5, 3)
    assert values(dataset(npy(feeds))) == feeds.tolist()


def test_unknown_rank_is_cut_into_batches(dataset):
    assert values(dataset(npy(np.float32([1, 2, 3])), [InputSpec("x", "float32", None)])) == [[1, 2], [3]]


def test_arrays_are_matched_by_name_and_others_ignored(dataset):
    data = dataset(npz(labels=np.array([{}]), ids=np.arange(5).reshape(5, 1), x=ROWS), [X, IDS], 4)
    assert values(data, "ids") == [[[0], [1], [2], [3]], [[4]]]
    assert {name: array.dtype.name for name, array in next(data.batches()).items()} == {"x": "float32", "ids": "int32"}


@pytest.mark.parametrize(("runs", "batch_size", "rows"), [(4, 3, 1), (2, 2, 2)])
def test_state_and_scalar_inputs_keep_in_step_with_batched_ones(dataset, runs, batch_size, rows):
    inputs = [X, InputSpec("state", "float32", (2, 1, 8)), InputSpec("rate", "int64", ())]
    data = dataset(npz(x=ROWS[:4], state=normal(runs, 2, 1, 8), rate=np.arange(runs)), inputs, batch_size)
    assert [[array.shape for array in batch.values()] for batch in data.batches()] == [
        [(rows, 3), (2, 1, 8), ()]
    ] * runs
    assert values(data, "rate") == list(range(runs))
    assert isinstance(next(data.batches())["rate"], np.ndarray)


@pytest.mark.parametrize(
    ("content", "inputs", "message"),
    [
        (b"", [X], "empty file"),
        (b"1,2,3\n", [X], "neither a .npy nor a .npz"),
        (npy(ROWS)[:-1], [X], "truncated: .* 60 bytes, but there are 59"),
        (npy(ROWS)[:20], [X], "truncated or corrupt"),
        (npy(ROWS).replace(b"(5, 3)", b"((5, 3"), [X], "not a .npy header"),
        (npy(ROWS) * 2, [X], "goes on after its array"),
        (npz(x=ROWS)[:-30], [X], "truncated or corrupt"),
        (npy({"x": ROWS}), [X], "pickled"),
        (npy(ROWS[:0]), [X], "no samples"),
        (npy(ROWS.T), [X], r"\[3, 5\], but input 'x' is \[batch, 3\].*\[samples, 3\] or \[runs, batch, 3\]"),
        (npy(ROWS[0]), [X], r"has shape \[3\]"),
        (npy(np.float32(1)), [InputSpec("x", "float32", ())], r"with shape \[runs\]"),
        (npy(np.ones((5, 3), np.uint8)), [X], "is uint8, but input 'x' is float32"),
        (npy(ROWS), [IDS], "is float32, but input 'ids' is int32"),
        (npy(ROWS), [InputSpec("x", "bfloat16", (1, 3))], "bfloat16, which calibration cannot feed"),
        (npy(ROWS), [X, IDS], "2 inputs: 'x', 'ids'"),
        (npy(ROWS), [], "no inputs"),
        (npz(x=ROWS, id=ROWS), [X, IDS], "no array for input 'ids'; it holds 'id', 'x'"),
        (npz(), [X], "no .npy arrays"),
        (npz(x=ROWS, ids=np.ones((6, 2), int)), [X, IDS], "'x' has 5 .*'ids' has 6"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_headers_alone_refuse_unfit_data(dataset, tmp_path, content, inputs, message):
    with pytest.raises(InvalidCalibrationError, match=message) as refusal:
        dataset(content, inputs)
    assert str(tmp_path) not in str(refusal.value)


@pytest.mark.parametrize(
    ("spec", "value", "problem"),
    [(X, np.nan, "finite"), (X, -np.inf, "finite"), (X, 1e300, "fit float32"), (IDS, 2**31, "fit int32")],
)
def test_a_bad_value_is_refused_with_its_input_and_sample(dataset, spec, value, problem):
    array = np.ones((5, 3), type(value))
    array[3, 1] = value
    data = dataset(npy(array), [spec])
    with pytest.raises(InvalidCalibrationError, match=f"sample 3 .*'{spec.name}'.*{problem}"):
        list(data.batches())


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_damage_midway_is_not_taken_for_the_end(dataset, save):
    content = bytearray(saved(save, x=normal(20_000, 3)))
    content[len(content) // 2] ^= 1
    data = dataset(content, batch_size=1000)
    with pytest.raises(InvalidCalibrationError, match="corrupt"):
        list(data.batches())


def test_a_file_cut_short_after_its_header_was_read(dataset, tmp_path):
    data = dataset(npy(ROWS))
    (tmp_path / "blob").write_bytes(npy(ROWS)[:-20])
    with pytest.raises(InvalidCalibrationError, match="ends before its last sample"):
        list(data.batches())


@pytest.mark.parametrize(("save", "order"), [(np.save, "C"), (np.savez_compressed, "C"), (np.save, "F")])
def test_memory_does_not_grow_with_the_data(dataset, monkeypatch, save, order):
    monkeypatch.setattr(array_files, "_FORTRAN_WINDOW_BYTES", 1 << 20)
    array = np.ones((2000, 4096), np.float32, order=order)
    data = dataset(saved(save, array), [InputSpec("x", "float32", (None, 4096))], 8)
    tracemalloc.start()
    try:
        assert sum(len(batch["x"]) for batch in data.batches()) == 2000
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < array.nbytes / 6


def test_reading_data_does_not_import_onnx():
    code = "import sys, trtcache_calibration.data.datasets, trtcache_calibration.tables.formats; "
    code += "print([name for name in sys.modules if name.startswith(('onnx', 'tensorrt'))])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
