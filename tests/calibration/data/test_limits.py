"""Data and tables that would cost far more to read than they weigh."""

import struct
import zipfile

import numpy as np
import pytest

from tests.calibration.data_files import npy, open_dataset, picture, values, zipped
from trtcache.errors import InvalidCalibrationError, TooLargeError
from trtcache.graph.summary import InputSpec
from trtcache_calibration.data import archives, array_samples
from trtcache_calibration.tables import formats as table_formats
from trtcache_calibration.tables.formats import read_table, write_table

X = [InputSpec("x", "float32", ("batch", 3))]
IMAGE = [InputSpec("x", "float32", (1, 3, 2, 2))]
ROWS = np.ones((2, 3), np.float32)
COMPRESSED_SIZE, SIZE = 20, 24  # places in an entry of a zip's directory


def claiming(archive, place, size):
    first, *entries = archive.split(b"PK\1\2")
    entries = [entry[: place - 4] + struct.pack("<I", size) + entry[place:] for entry in entries]
    return b"PK\1\2".join([first, *entries])


def test_a_zip_is_refused_for_what_it_says_that_it_expands_to(tmp_path):
    bomb = claiming(zipped({"0.npy": npy(ROWS), "1.npy": npy(ROWS)}), SIZE, 3 << 30)
    with pytest.raises(TooLargeError, match="at least 6,442,450,944 bytes; the limit is 4,294,967,296"):
        open_dataset(tmp_path, bomb, X)


def test_a_large_zip_may_expand_in_proportion(tmp_path, monkeypatch):
    monkeypatch.setattr(archives, "FREE_BYTES", 0)
    zeros = {"x.npy": npy(np.zeros((100_000, 3), np.float32))}
    assert open_dataset(tmp_path, zipped(zeros, zipfile.ZIP_STORED), X).samples == 100_000
    with pytest.raises(TooLargeError, match="without compression"):
        open_dataset(tmp_path, zeros, X)


@pytest.mark.parametrize(("limit", "value"), [("FREE_BYTES", 2_000_000), ("MAX_FILES", 5)])
def test_zips_in_a_zip_count_towards_its_limits(tmp_path, monkeypatch, limit, value):
    monkeypatch.setattr(archives, limit, value)
    inner = zipped({"x.npy": npy(np.zeros((50_000, 3), np.float32))})
    assert open_dataset(tmp_path, {f"{it}.npz": inner for it in range(2)}, X).samples == 100_000
    with pytest.raises((TooLargeError, InvalidCalibrationError), match=f"calibration_data .*the limit is {value:,}"):
        _ = open_dataset(tmp_path, {f"{it}.npz": inner for it in range(4)}, X).samples


@pytest.mark.parametrize("limit", ["MAX_FILES", "MAX_DIRECTORY_BYTES"])
def test_a_long_directory_is_refused_before_it_is_parsed(tmp_path, monkeypatch, limit):
    archive = zipped({str(it): b"" for it in range(101)})
    monkeypatch.setattr(archives, limit, 100)
    monkeypatch.setattr(zipfile, "ZipInfo", pytest.fail)
    with pytest.raises((TooLargeError, InvalidCalibrationError), match="the limit is 100"):
        open_dataset(tmp_path, archive, X)


def test_files_that_overlap_in_a_zip_are_damage(tmp_path):
    archive = zipped({"0.npy": npy(ROWS), "1.npy": npy(ROWS)})
    with pytest.raises(InvalidCalibrationError, match="its files overlap"):
        open_dataset(tmp_path, claiming(archive, COMPRESSED_SIZE, len(archive) - 100), X)


def test_each_input_looks_only_at_its_own_files(tmp_path, monkeypatch):
    inputs = [InputSpec(f"in/{it}", "float32", ("batch", 3)) for it in range(30)]
    seen, by_place = [], array_samples._by_sample
    monkeypatch.setattr(array_samples, "_by_sample", lambda files, name: seen.extend(files) or by_place(files, name))
    open_dataset(tmp_path, {f"{spec.name}/a.npy": npy(ROWS) for spec in inputs}, inputs)
    assert len(seen) == 30


def with_header(text, data=ROWS):
    return b"\x93NUMPY\1\0" + struct.pack("<H", len(text)) + text.encode() + data.tobytes()


def test_a_header_may_be_padded_but_not_long(tmp_path):
    header = "{'descr': '<f4', 'fortran_order': False, 'shape': (2, 3), }"
    assert values(open_dataset(tmp_path, with_header(header.ljust(4085) + "\n"), X)) == [ROWS.tolist()]
    with pytest.raises(InvalidCalibrationError, match="header is longer"):
        open_dataset(tmp_path, with_header("{" + "'shape': (), " * 100 + header[1:]), X)


def overlapping_tags(count=2000, size=50_000):
    tags = b"".join(struct.pack("<HHII", 1000 + it, 7, size, 0) for it in range(count))
    return (b"II*\0" + struct.pack("<IH", 8, count) + tags).ljust(size, b"\0")


@pytest.mark.parametrize("kind", ["TIFF", "JPEG"])
def test_image_tags_that_share_their_bytes_are_refused(tmp_path, kind):
    black = np.zeros((2, 2), np.uint8)
    data = overlapping_tags() if kind == "TIFF" else picture(black, kind, exif=b"Exif\0\0" + overlapping_tags())
    with pytest.raises(TooLargeError, match="2,000 tags of metadata with 100,000,000 bytes"):
        open_dataset(tmp_path, data, IMAGE, scale=1)


@pytest.mark.parametrize("form", ["tensorrt", "json", "ort"])
def test_a_table_has_a_limit_on_its_entries(form, monkeypatch):
    monkeypatch.setattr(table_formats, "MAX_ENTRIES", 3)
    assert len(read_table(write_table(dict.fromkeys("abc", 1.0), form, "TRT-1-A")).scales) == 3
    with pytest.raises(TooLargeError, match="at least 4 entries; the limit is 3"):
        read_table(write_table(dict.fromkeys("abcd", 1.0), form, "TRT-1-A"))


@pytest.mark.parametrize(
    ("start", "piece", "what"),
    [(b"", b"a 1\n", "line ends"), (b'{"a":[', b"[],", "JSON values"), (b"", b"//\n", "comments")],
)
def test_a_table_of_tiny_pieces_is_refused_before_it_is_split(start, piece, what):
    with pytest.raises(TooLargeError, match=what):
        read_table(start + piece * 2_100_000)


@pytest.mark.parametrize("descr", ["()", "('f4',)"])
def test_a_type_that_is_half_a_tuple_is_damage(tmp_path, descr):
    with pytest.raises(InvalidCalibrationError, match=r"not a \.npy header"):
        open_dataset(tmp_path, with_header(f"{{'descr': {descr}, 'fortran_order': False, 'shape': (2, 3)}}"), X)


def test_an_empty_array_of_a_vast_shape_in_fortran_order_is_damage(tmp_path):
    empty = with_header(f"{{'descr': '<f4', 'fortran_order': True, 'shape': (2, 0, {2**61})}}", ROWS[:0])
    data = open_dataset(tmp_path, {"x.npy": npy(ROWS), "y.npy": empty}, [*X, InputSpec("y", "float32", None)])
    with pytest.raises(InvalidCalibrationError, match=r"'y\.npy'.*corrupt"):
        list(data.batches())
