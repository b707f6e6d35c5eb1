"""Engine parts go through the real command as ordinary requests."""

import json
import zipfile

import numpy as np
import onnx
import pytest
from huggingface_hub import hf_hub_download

from tests.service.build.partition import helpers
from tests.service.build.partition.helpers import floats, layout, parsed
from tests.support import models
from tests.support.server import run
from trtcache.errors import InvalidCalibrationError, InvalidOptionsError
from trtcache.graph.inputs import input_specs
from trtcache.graph.model import Model
from trtcache.keys.profiles import normalise_profiles
from trtcache.options import Options
from trtcache_calibration.data.datasets import Dataset
from trtcache_calibration.tables.text import parse_table
from trtcache_service.build.partition.part_requests import UnsplitModel, part_requests

TEXT = """(float[n,32] x) => (float[n,32] y, float[n,1] z) {
    a = MatMul(x, w1)  b = Tanh(a)  "/block/c:0" = Reshape(b, cubes)  d = Det("/block/c:0")  m = ReduceMax(x)
    e = Tile(d, four)  f = Add(e, b)  g = Mul(f, m)  y = MatMul(g, w2)
    h = Reshape(y, squares)  i = Det(h)  j = Abs(i)  k = Sqrt(j)  z = ReduceMean<axes=[1]>(k) }"""
PROFILES = [{"x": {"min": [1, 32], "opt": [2, 32], "max": [8, 32]}}]


def _model():
    shapes = {"cubes": np.int64([0, 8, 2, 2]), "squares": np.int64([0, 2, 4, 4]), "four": np.int64([1, 4])}
    return parsed(TEXT, w1=(32, 32), w2=(32, 32), **shapes)


def _requests(proto, folder, options, data=None, **members):
    model, options = helpers.loaded(proto, folder), Options(**options)
    inputs = input_specs(Model(folder / "whole.onnx"))
    parts = helpers.parts_of(model, folder, normalise_profiles(options.profiles, inputs))
    if data is not None:
        (folder / "data").write_bytes(models.as_bytes(data))
        members["calibration_data"] = Dataset(folder / "data", inputs, options.calibration.batch_size)
    return parts, part_requests(UnsplitModel(model, folder, options, **members), parts)


def _build(request, server):
    (options := request.model.with_name("options.json")).write_text(request.options.model_dump_json())
    files = {name: getattr(request, name) for name in ("calibration_data", "validation_data", "calibration_table")}
    flags = [f"--{name.replace('_', '-')}={path}" for name, path in files.items() if path]
    result = run("build", request.model, "--options", options, *flags, "--cache-dir", server.cache, "--json")
    assert result.returncode == 0, result.stdout + result.stderr
    return json.loads(result.stdout)


def test_a_part_builds_with_its_derived_profile(server, tmp_path):
    parts, requests = _requests(_model(), tmp_path, {"profiles": PROFILES, "partition": True})
    assert layout(parts) == "/BLOCK/C:0 A B M | (D) | E F G H Y | (I) | J K Z"
    record = _build(requests[2], server)
    (profile,) = record["key_parts"]["options"]["profiles"]
    assert (record["status"], set(profile)) == ("ready", {"b", "d"})
    assert profile["d"] == {"min": [1, 8], "opt": [2, 8], "max": [8, 8]}


def test_an_int8_part_builds_with_its_derived_data(server, tmp_path):
    options = {"profiles": PROFILES, "precision": "int8", "remainder": "fp16", "calibration": {"batch_size": 4}}
    proto, data = _model(), floats(10, 32)
    parts, requests = _requests(proto, tmp_path, options | {"accuracy": {"on_miss": "warn"}}, data)
    assert [it.options.precision for it in requests.values()] == ["int8", "int8", "fp16"]
    assert requests[4].warning == "Part 4 has no layer to run in INT8, so it is built in FP16."
    record = _build(requests[2], server)
    assert (record["precision"], record["accuracy"]["layers_lowered"]) == ("int8", 1)

    for index, request in requests.items():
        batches = list(Dataset(request.calibration_data, input_specs(Model(request.model)), 1).batches())
        assert len(batches) == 3
        for number, batch in enumerate(batches):
            tensors = helpers.run_parts(parts, {"x": data[4 * number : 4 * number + 4]})
            assert set(batch) == {it.name for it in parts[index].part.inputs}
            for name, array in batch.items():
                np.testing.assert_array_equal(array, tensors[name], strict=True)

    _, again = _requests(proto, tmp_path / "again", options, data)
    assert again[2].calibration_data.read_bytes() == requests[2].calibration_data.read_bytes()
    with zipfile.ZipFile(again[2].calibration_data) as outer, zipfile.ZipFile(outer.open("000001.npz")) as inner:
        assert {it.date_time[0] for it in (*outer.infolist(), *inner.infolist())} == {1980}


def test_keep_float_and_a_table_go_to_the_parts_that_they_name(server, tmp_path):
    options = {"profiles": PROFILES, "precision": "int8", "keep_float": ["A", "F"]}
    scales = {"x": 0.25, "a": 0.5, "g": 2.0, "k": 1.0}
    _, requests = _requests(_model(), tmp_path, options, keep_float=["A", "F"], supplied_scales=scales)
    found = [(it.options.precision, it.options.keep_float) for it in requests.values()]
    assert found == [("fp32", []), ("int8", ["F"]), ("fp32", [])]
    assert parse_table(requests[2].calibration_table.read_text()) == {"g": 2.0}
    record = server.build(
        requests[2].model.read_bytes(),
        requests[2].options.model_dump(mode="json"),
        calibration_table=requests[2].calibration_table.read_bytes(),
    )
    assert record["calibration"]["method"] == "supplied"


def test_a_precision_that_no_part_can_have_is_refused(tmp_path):
    with pytest.raises(InvalidOptionsError, match="No engine part of this model has a layer that can run in INT8"):
        _requests(_model(), tmp_path, {"profiles": PROFILES, "precision": "int8"}, keep_float=["A", "Y"])


@pytest.mark.parametrize("inputs", ["fp16", {"x": "fp16"}])
def test_formats_are_for_the_ends_of_the_whole_model(tmp_path, inputs):
    builder = {"input_formats": inputs, "output_formats": {"z": "fp16"}, "tf32": False}
    _, requests = _requests(_model(), tmp_path, {"profiles": PROFILES, "builder": builder})
    assert [it.options.builder.model_dump(exclude_defaults=True) for it in requests.values()] == [
        {"tf32": False, "input_formats": {"x": "fp16:linear"}},
        {"tf32": False},
        {"tf32": False, "output_formats": {"z": "fp16:linear"}},
    ]


@pytest.mark.parametrize(
    ("builder", "words"),
    [
        ({"input_formats": "fp16"}, "'x' a format, but part 0 takes it"),
        ({"output_formats": "fp16"}, "'d' a format, but part 0 gives it"),
        ({"output_formats": {"c": "fp16"}}, "'c' a format, but part 2 reads it"),
    ],
)
def test_a_format_that_the_wiring_cannot_keep_is_refused(tmp_path, builder, words):
    text = """(float[2,2,2,2] x) => (float[2,2] d, float[2,2] c, float y) {
        d = Det(x)  a = Abs(d)  b = Sqrt(a)  c = Tanh(b)  y = Det(c) }"""
    with pytest.raises(InvalidOptionsError, match=words):
        _requests(parsed(text), tmp_path, {"builder": builder})


def test_fp32_parts_get_the_data_that_a_gpu_checks_them_on(tmp_path):
    (path := tmp_path / "validation").write_bytes(models.as_bytes(floats(2, 32)))
    (whole := tmp_path / "whole.onnx").write_bytes(_model().SerializeToString())
    data = Dataset(path, input_specs(Model(whole)), 1)
    _, requests = _requests(_model(), tmp_path, {"profiles": PROFILES}, validation_data=data)
    samples = [Dataset(it.validation_data, input_specs(Model(it.model)), 1).samples for it in requests.values()]
    assert samples == [2, 2, 2]


def test_a_part_with_its_own_qdq_nodes_is_int8(tmp_path):
    text = """(float[2,2,2] x) => (float[2] y) {
        q = QuantizeLinear(x, s, z)  r = DequantizeLinear(q, s, z)  a = Mul(r, r)  b = Tanh(a)  c = Abs(b)
        d = Det(c)  e = Abs(d)  f = Sqrt(e)  y = Tanh(f) }"""
    _, requests = _requests(parsed(text, s=np.array(0.5, np.float32), z=np.array(0, np.int8)), tmp_path, {})
    assert [it.precision for it in requests.values()] == ["int8", "fp32"]


def test_data_needs_only_the_operators_before_a_part_and_must_be_finite(tmp_path):
    text = """(float[2,2,2] x) => (float[2] y) {
        d = Det(x)  l = Log(d)  u = Unsqueeze(l, one)  a = Relu(u)  t = Exp(a)  y = custom.Last(t) }"""
    proto, options = parsed(text, one=np.int64([1])), {"precision": "fp16"}
    _, requests = _requests(proto, tmp_path, options, floats(4, 2, 2))
    assert requests[1].calibration_data.exists()
    with pytest.raises(InvalidCalibrationError, match="'d', an input of part 1, holds NaN or infinity on batch 1 of"):
        _requests(proto, tmp_path, options, floats(4, 2, 2) * 1e30)


def test_minilm_with_an_unsupported_node_in_it(server, tmp_path):
    try:
        proto = onnx.load(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    except OSError as error:
        pytest.skip(f"the Hugging Face Hub cannot be reached: {error}")
    softmax = [node for node in proto.graph.node if node.op_type == "Softmax"][3]
    name, softmax.output[0] = softmax.output[0], "spliced"
    proto.graph.node.append(onnx.helper.make_node("QuickGelu", ["spliced"], [name], name="odd", domain="com.microsoft"))
    proto.opset_import.add(domain="com.microsoft", version=1)
    names = ("input_ids", "attention_mask", "token_type_ids")
    profile = {name: {"min": [1, 1], "opt": [1, 128], "max": [8, 256]} for name in names}
    parts, requests = _requests(proto, tmp_path, {"profiles": [profile]})
    assert [it.part.kind for it in parts] == ["engine", "onnx", "engine"]
    assert parts[2].part.profiles[0][name].max == [8, 12, 256, 256]
    assert (
        server.build(requests[2].model.read_bytes(), requests[2].options.model_dump(mode="json"))["status"] == "ready"
    )
    ids = np.arange(1000, 1014).reshape(2, 7)
    helpers.assert_same_outputs(proto, parts, input_ids=ids, attention_mask=np.sign(ids % 5), token_type_ids=ids * 0)
