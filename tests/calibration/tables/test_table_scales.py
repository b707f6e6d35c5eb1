"""Scales that parse, but that nobody can have meant."""

import math
import re

import onnx_ir as ir
import pytest
from onnx import helper

from tests.support import models
from tests.support.server import problem
from trtcache.errors import InvalidCalibrationError
from trtcache_calibration.lowering.selection import match_table
from trtcache_calibration.tables.formats import read_table, write_table

HEADER = "TRT-8601-EntropyCalibration2"
FORMS = ["tensorrt", "json", "ort", "ort-text"]


def residual_block():
    """`a` is a layer's input, `skip` is quantized for the Add, and `c` and `y` stay in float."""
    nodes = [
        helper.make_node("Sigmoid", ["x"], ["skip"]),
        helper.make_node("Relu", ["x"], ["a"]),
        helper.make_node("Conv", ["a", "w"], ["c"]),
        helper.make_node("Add", ["c", "skip"], ["y"]),
    ]
    inputs, outputs = [models.tensor("x", [1, 32, 8, 8])], [models.tensor("y", None)]
    return models.model(nodes, inputs, outputs, [models.weight("w", 32, 32, 1, 1)])


def matched(data):
    return match_table(ir.from_proto(residual_block()), read_table(data).scales).scales


def table(form, **scales):
    scales = {"a": 0.5} | scales
    if form == "ort-text":
        return "".join(f"{name} {scale * 127}\n" for name, scale in scales.items()).encode()
    return write_table(scales, form, HEADER)


@pytest.mark.parametrize("written", ["127", "1", "6", "1000000", "12345678", "1e3", "3c0102", "0x7f", "7e010204"])
def test_digits_that_are_not_the_bits_of_a_scale_are_refused(written):
    with pytest.raises(InvalidCalibrationError, match="tensor 'a' the scale") as caught:
        matched(f"{HEADER}\r\na: {written}\r\n".encode())
    assert caught.value.extra == {"tensor": "a"}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("name", "scale"), [("a", 1e-42), ("a", 1e-25), ("a", 1e30), ("skip", 1e-25), ("y", 1e-42)])
def test_a_scale_that_cannot_be_meant_is_refused_in_every_form(form, name, scale):
    with pytest.raises(InvalidCalibrationError, match=f"tensor '{name}' the scale"):
        matched(table(form, **{name: scale}))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("name", "scale"), [("a", 0), ("a", 2.0**-40), ("a", 2.0**40), ("y", 2.0**120), ("y", 2.0**-100), ("y", math.inf)]
)
def test_dead_tensors_masks_and_other_models_tensors_are_still_taken(form, name, scale):
    assert matched(table(form, elsewhere=1e-42, **{name: scale}))[name] == scale


def test_the_remedy_for_a_decimal_number_builds(server):
    model, int8 = residual_block(), {"precision": "int8"}
    refused = server.post(model, int8, calibration_table=f"{HEADER}\na: 127\n".encode())
    detail = problem(refused, 422, "invalid_calibration")
    assert "tensor 'a' the scale 4.13e-43" in detail
    advice = re.search(r"Write (\w+) for values up to 127, or (\w+) for a scale of 127", detail)
    for bits, scale in zip(advice.groups(), (1, 127), strict=True):
        record = server.build(model, int8, calibration_table=f"{HEADER}\na: {bits}\n".encode())
        assert models.table_scales(server.get(record, "calibration").text) == {"a": scale}
