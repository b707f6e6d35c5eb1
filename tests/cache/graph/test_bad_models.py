"""Files that are no model, or a damaged one, are refused with the cause."""

import contextlib
import gzip
import io
import pickle
import random
import zipfile

import numpy as np
import pytest
from onnx import TensorProto

from tests.cache.graph.models import (
    FUNCTION,
    affine,
    every_feature,
    make_external,
    parse,
    quantized,
    ramp,
    save,
    summary_of,
)
from trtcache.errors import InvalidModelError, TrtcacheError
from trtcache.graph.canonical import canonical_proto
from trtcache.graph.locations import files_beside
from trtcache.graph.model import Model
from trtcache.graph.skeleton import MODEL_FILE
from trtcache.graph.summarise import summarise


def zipped(member):
    with io.BytesIO() as buffer:
        with zipfile.ZipFile(buffer, "w") as archive:
            archive.writestr(zipfile.ZipInfo(member), "x")
        return buffer.getvalue()


NOT_MODELS = {
    "empty": (b"", "empty"),
    "lfs": (b"version https://git-lfs.github.com/spec/v1\noid sha256:ab\n", "Git LFS pointer.*git lfs pull"),
    "html": (b"\xef\xbb\xbf\r\n<!DOCTYPE html><html>", "HTML"),
    "utf-16 html": ("<html></html>".encode("utf-16"), "HTML"),
    "xml": (b'<?xml version="1.0"?><Error/>', "XML"),
    "checkpoint": (zipped("archive/data.pkl"), "is a PyTorch checkpoint.*Export"),
    "zip": (zipped("model.onnx"), "zip archive"),
    "pickle": (pickle.dumps({}, 2), "pickle"),
    "engine": (b"ftrt\0\0\0\0", "TensorRT engine"),
    "rtx engine": (b"vtrt\0\0\0\0", "TensorRT engine"),
    "old engine": (b"ptrt\0\0\0\0", "TensorRT engine"),
    "engine after json": (b'\x40\x01\0\0{"description": 1}', "TensorRT engine"),
    "hdf5": (b"\x89HDF\r\n\x1a\n", "HDF5"),
    "gguf": (b"GGUF\x03\0\0\0", "GGUF"),
    "npy": (b"\x93NUMPY\x01\0", "NumPy array.*calibration_data"),
    "gzip": (gzip.compress(b"model", mtime=0), "gzip"),
    "json": (b' {"error": "not found"}', "JSON"),
    "safetensors": (b'\x40\x01\0\0\0\0\0\0{"w":', "safetensors"),
    "safetensors that begins like ONNX": (b'\x08\x01\0\0\0\0\0\0{"w":', "safetensors"),
    "tflite": (b"\x1c\0\0\0TFL3", "TensorFlow Lite"),
    "ort": (b"\x14\0\0\0ORTM", r"\.ort file"),
    "no graph": (b"\x08\x0a", "holds no graph"),
    "text": (b"Entry not found", "cannot be parsed as ONNX"),
}


@pytest.mark.parametrize("kind", NOT_MODELS)
def test_another_kind_of_file_is_named(kind):
    data, message = NOT_MODELS[kind]
    with pytest.raises(InvalidModelError, match=message):
        summary_of(data)


ONE = "g (float[2] x) => (float[2] y)"
CALL = f"{ONE} {{ y = local.F(x) }}"
MALFORMED = [
    (f"{ONE} {{ [sum] y = Add(x, ghost) }}", "Add node 'sum' needs the tensor 'ghost'"),
    (f"{ONE} {{ a = Neg(x) }}", "output of the graph needs the tensor 'y'"),
    (f"{ONE} {{ y = If(x) <then_branch = t () => (r) {{ r = Neg(ghost) }}> }}", "Neg node with output 'r' needs"),
    (f"{ONE} {{ a = Neg(y) y = Neg(a) }}", "cycle"),
    (f"{ONE} {{ y = If(x) <then_branch = t () => (r) {{ r = Neg(y) }}> }}", "cycle"),
    (f"{ONE} {{ y = Neg(x) y = Abs(x) }}", "'y' more than once"),
    (f"{ONE} {{ y, x = Split(x) }}", "'x' more than once"),
    (f"{ONE} {{ y = Elu <alpha = 1.0, alpha = 2.0> (x) }}", "attribute twice"),
    ("g (float[2] x) => () { y = Neg(x) }", "no outputs"),
    (f"{CALL} {FUNCTION} F (p) => (q) {{ q = local.F(p) }}", "'F'.* call themselves"),
    (f"{CALL} {FUNCTION} F (p) => (q) {{ q = Neg(x) }}", "needs the tensor 'x'"),
    (CALL + f"{FUNCTION} F (p) => (q) {{ q = Neg(p) }}" * 2, "'F' twice"),
]


@pytest.mark.parametrize(("text", "message"), MALFORMED, ids=[message for _, message in MALFORMED])
def test_a_malformed_graph_is_explained(text, message):
    with pytest.raises(InvalidModelError, match=message):
        summary_of(parse(text))


def test_a_model_with_no_opset():
    model = affine()
    del model.opset_import[:]
    with pytest.raises(InvalidModelError, match="no opset"):
        summary_of(model)


DAMAGED_WEIGHTS = {
    "short": {"dims": [4], "raw_data": bytes(12)},
    "long and large": {"dims": [4], "raw_data": bytes(4000)},
    "short typed": {"dims": [4], "float_data": [1, 2, 3]},
    "in the wrong field": {"dims": [1], "int64_data": [1]},
    "stored twice": {"dims": [1], "raw_data": bytes(4), "float_data": [1]},
    "negative size": {"dims": [-1, -1], "raw_data": bytes(4)},
    "a thousand axes": {"dims": [2**60] * 1000, "raw_data": b""},
    "vast and unfilled": {"dims": [2**50], "data_type": TensorProto.INT4},
    "vast and empty": {"dims": [0, 2**62, 2**62], "raw_data": b""},
    "unknown type": {"dims": [1], "raw_data": bytes(4), "data_type": 99},
}


@pytest.mark.parametrize("kind", DAMAGED_WEIGHTS)
def test_a_damaged_weight_is_named(kind):
    model = quantized()
    model.graph.initializer[1].CopyFrom(TensorProto(name="zero", **{"data_type": 1} | DAMAGED_WEIGHTS[kind]))
    with pytest.raises(InvalidModelError, match="weight 'zero' is damaged"):
        summary_of(model)


def open_fully(data, folder):
    path = save(data, folder)
    try:
        model = Model(path)
        files = files_beside(path, model.locations)
        summarise(model, files)
        canonical_proto(model, model.weights(files), dict.fromkeys([*files, MODEL_FILE], "blob")).SerializeToString()
    finally:
        path.unlink()


@pytest.fixture
def small_model(tmp_path):
    """Mostly structure, so that damage lands in it; one weight is still over the inline limit."""
    model = every_feature()
    small, large = model.graph.initializer
    (tmp_path / "w.bin").write_bytes(make_external(small, "w.bin"))
    large.dims[1], large.raw_data = 65, bytes(4 * 4 * 65)
    model.graph.node.extend(quantized().graph.node)
    model.graph.node[-1].output[0] = "restored"
    model.graph.output.add(name="restored")
    model.graph.initializer.extend(quantized().graph.initializer)
    open_fully(model, tmp_path)
    return model.SerializeToString()


def test_a_file_cut_at_any_length_raises_nothing_unexpected(small_model, tmp_path):
    accepted = []
    for length in range(len(small_model)):
        with contextlib.suppress(InvalidModelError):
            open_fully(small_model[:length], tmp_path)
            accepted.append(length)
    # A cut between the last fields leaves a well-formed model that lacks an opset import or its function.
    assert len(accepted) == 4


def test_changed_bytes_raise_nothing_unexpected(small_model, tmp_path):
    rng = random.Random(0)
    payload = small_model.index(bytes(1040))
    positions = [*range(payload), *range(payload + 1040, len(small_model))]
    refused = 0
    for position in positions[::2]:
        data = bytearray(small_model)
        data[position] = rng.choice([0, 1, 0x7F, 0xFF, rng.randrange(256), data[position] ^ 1 << rng.randrange(8)])
        try:
            open_fully(bytes(data), tmp_path)
        except TrtcacheError:
            refused += 1
    assert len(positions) / 4 < refused < len(positions) / 2


@pytest.mark.parametrize(
    "text", ["other", "wide", "scaled", "large", "quantize", "Relu", "acme", "Leak", "sizes", "w.bin"]
)
def test_a_name_that_is_not_utf8_is_refused(text, small_model, tmp_path):
    with pytest.raises(InvalidModelError, match="not UTF-8"):
        open_fully(small_model.replace(text.encode(), b"\xff" + text[1:].encode()), tmp_path)


def test_remarks_and_symbols_need_not_be_utf8(tmp_path):
    model = parse("g (float[batch] x) => (float[batch] y) { y = Add(x, w) }", w=ramp(1))
    model.doc_string = model.graph.node[0].doc_string = "batch"
    data = model.SerializeToString().replace(b"batch", "größe".encode("latin-1"))
    assert summary_of(data).graph_hash == summary_of(model).graph_hash
    open_fully(data, tmp_path)


def test_subgraphs_nested_too_deeply():
    model = parse(ONE + "{ y = Neg(x) }", w=np.zeros(1))
    graph = model.graph
    for _ in range(60):
        graph = graph.node.add(op_type="If").attribute.add(name="then_branch").g
    graph.name = "deep" * 1000
    with pytest.raises(InvalidModelError, match="nested too deeply"):
        summary_of(model)
