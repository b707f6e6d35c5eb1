import json
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnxruntime.quantization import write_calibration_table
from onnxruntime.quantization.calibrate import CalibrationMethod, TensorsData
from onnxruntime.quantization.CalTableFlatBuffers.TrtTable import TrtTable

from tests.support.models import sample
from trtcache.errors import InvalidCalibrationError, InvalidOptionsError
from trtcache_calibration.tables.formats import MAX_TABLE_BYTES, SuppliedTable, read_table, write_table
from trtcache_calibration.tables.ort_flatbuffers import write_pairs
from trtcache_calibration.tables.text import table_name

HEADER = "TRT-8601-MinMaxCalibration"
SCALES = {"input:0": 1.0, "a b: é": 0.5}
FORMS = ["tensorrt", "json", "ort"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-16-le", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", " \r\n\r\n"])
@pytest.mark.parametrize(
    ("lines", "form", "method"),
    [
        ([HEADER, "input:0: 3F800000", "a b: é: 3f000000", "input:0: 3f800000"], "tensorrt", "minmax"),
        (["TRT-8XXX-EntropyCalibration2 ", "input:0: 3f800000", "a b: é: 3f000000"], "tensorrt", "entropy"),
        (["1", "input:0: 3f800000", "a b: é: 3f000000"], "tensorrt", None),
        (["input:0 127", "a b: é\t6.35E1"], "ort-text", None),
        (["{", '"input:0": [-127, 3],', '"a b: é": [0, 63.5]}'], "json", None),
    ],
)
def test_text_is_read_however_it_was_saved(lines, form, method, newline, encoding):
    assert read_table(newline.join(["", *lines]).encode(encoding)) == SuppliedTable(SCALES, form, method)


def test_pasted_json_may_have_a_fence_and_comment_lines():
    assert read_table(b'```json\n// exported\n{"//x": [0, 127]}\n```\n').scales == {"//x": 1.0}


def test_reads_what_onnx_runtime_writes(tmp_path):
    ranges = {name: (np.float32([-1]), np.float32([scale * 127])) for name, scale in SCALES.items()}
    write_calibration_table(TensorsData(CalibrationMethod.MinMax, ranges), dir=tmp_path)
    assert read_table((tmp_path / "calibration.json").read_bytes()) == SuppliedTable(SCALES, "json", "minmax")
    assert read_table((tmp_path / "calibration.cache").read_bytes()) == SuppliedTable(SCALES, "ort-text", None)
    assert read_table((tmp_path / "calibration.flatbuffers").read_bytes()) == SuppliedTable(SCALES, "ort", None)


def test_onnx_runtime_reads_the_flatbuffers():
    table = TrtTable.GetRootAs(write_table(SCALES, "ort", HEADER))
    entries = map(table.Dict, range(table.DictLength()))
    assert [(entry.Key().decode(), entry.Value()) for entry in entries] == [("a b: é", b"63.5"), ("input:0", b"127.0")]


def test_writes_text_and_strict_json():
    assert write_table(SCALES, "tensorrt", HEADER).decode() == f"{HEADER}\ninput:0: 3f800000\na b: é: 3f000000\n"
    text = write_table({"x": 1.0, "mask": math.inf, "bad": math.nan}, "json", HEADER)
    expected = {"x": [-127, 127], "mask": [-math.inf, math.inf], "bad": [None, None]}
    assert json.loads(text, parse_constant=pytest.fail) == expected


@pytest.mark.parametrize("form", FORMS)
@settings(derandomize=True, database=None, deadline=None, max_examples=50)
@given(st.text(min_size=1), st.floats(min_value=0, width=32) | st.just(math.nan))
def test_any_name_and_scale_survive_a_round_trip(form, name, scale):
    table = read_table(write_table({name: scale}, form, HEADER))
    assert (table.form, repr(table.scales)) == (form, repr({table_name(name): scale}))


@pytest.mark.parametrize(
    "header", ["", "1", "TRT-8601", "TRT-8.6.1-MinMaxCalibration", f"{HEADER}\n", f"{HEADER}\nx: 0"]
)
def test_a_bad_header_is_refused(header):
    with pytest.raises(InvalidOptionsError, match="TRT-<version>-<Algorithm>"):
        write_table(SCALES, "tensorrt", header)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "no tensors"),
        (HEADER.encode(), "no tensors"),
        (b"\x89PNG\r\n\x1a\n", "Line 1"),
        (b"x: 40000000\n", "Line 1 .*no header"),
        (b"1\n\nx: 0.5\n", "Line 3 .*'x: 0.5'"),
        (b"1\nx: 3f80", "Line 2 .*truncated"),
        (b"1\nx: 3f800000\ny: 0\nx: 3f000000\n", "'x' two scales: 1 at line 2 and 0.5 at line 4"),
        (b"x 1.5\ny 1,5\n", "Line 2 .*'y 1,5'"),
        (b'{"x": [0, 127], "x": [0, 254]}', "'x' two scales"),
        (b'{\n"x": [0, 1', "Line 2, column 11"),
        (b'{"x": 0.5}', "no range for 'x'"),
        (b'{"x": [true, 1]}', "no range for 'x'"),
        (b'{"CLS": "TensorsData", "data": {"x": {"hist": []}}}', "no range for 'x'"),
        (b'{"x":' + b"[" * 100_000, "nested too deeply"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refuses_what_is_not_a_table(data, message):
    with pytest.raises(InvalidCalibrationError, match=message):
        read_table(data)


def test_refuses_a_table_over_the_limit():
    with pytest.raises(InvalidCalibrationError, match="over 32 MiB"):
        read_table(bytes(MAX_TABLE_BYTES + 1))


@pytest.mark.parametrize(
    "table_with", [lambda value: write_pairs({"x": value}), lambda value: json.dumps({"x": [0, value]}).encode()]
)
def test_a_number_may_have_any_white_space_around_it(table_with):
    assert read_table(table_with("\x1c 127\x1e")).scales == {"x": 1.0}


@pytest.mark.parametrize("data", [write_pairs({"x": "\u0131nf"}), b'{"x": [0, "\\u0131nf"]}', "x \u0130nf".encode()])
def test_a_letter_that_only_folds_to_one_of_inf_is_no_number(data):
    with pytest.raises(InvalidCalibrationError, match="expected"):
        read_table(data)


@pytest.mark.parametrize("form", ["json", "ort"])
def test_an_entry_with_no_name_is_no_tensor(form):
    assert read_table(write_table({"": 2.0, **SCALES}, form, HEADER)).scales == SCALES


def test_flatbuffers_cut_anywhere_are_refused():
    data = write_table(SCALES, "ort", HEADER)
    for length in range(len(data.rstrip(b"\0")) + 1):
        with pytest.raises(InvalidCalibrationError):
            read_table(data[:length])


@pytest.mark.parametrize(
    "name",
    [
        "toolwritten_trt8600_qat2ptq.cache",
        "trt101401_entropy2.bin",
        "trt5102_entropy2_tf_colon.cache",
        "trt6001_entropy2_vgg16.cache",
        "trt6001_minmax_gnmt_inf.cache",
        "trt8502_entropy2_yolo.table",
        "v1_googlenet.dat",
    ],
)
def test_real_tensorrt_tables_are_rewritten_unchanged(name):
    data = sample(f"tables/{name}").read_bytes()
    assert write_table(read_table(data).scales, "tensorrt", HEADER).splitlines()[1:] == data.splitlines()[1:]


def test_the_three_forms_of_a_real_onnx_runtime_table_agree():
    paths = [sample(f"tables/ort_crestereo_calibration.{suffix}") for suffix in ("cache", "json", "flatbuffers")]
    text, as_json, binary = (read_table(path.read_bytes()).scales for path in paths)
    assert text == as_json == binary
    assert (len(text), text["init_K"]) == (4520, pytest.approx(6.910108 / 127))
