"""The table of precisions against ONNX, and against the lists that the web UI has of its own."""

import json
import re

import ml_dtypes
import pytest
from onnx import helper

from tests.support.paths import CHECKOUT
from trtcache.precisions import NUMBER_TYPES, PRECISIONS, REQUESTABLE


@pytest.mark.parametrize("name", PRECISIONS)
def test_the_largest_value_is_that_of_the_onnx_type(name):
    dtype = helper.tensor_dtype_to_np_dtype(PRECISIONS[name].onnx_type)
    limits = ml_dtypes.iinfo(dtype) if name.startswith("int") else ml_dtypes.finfo(dtype)
    assert PRECISIONS[name].largest == float(limits.max)


def test_stored_number_types_keep_their_names_and_order():
    assert [name for name in NUMBER_TYPES if name in ("bf16", "fp8", "int4", "fp4")] == ["fp4", "int4", "fp8", "bf16"]
    assert not NUMBER_TYPES.keys() & {"fp32", "fp16", "int8"}


@pytest.mark.parametrize(("constant", "names"), [("REQUESTABLE", REQUESTABLE), ("PRECISIONS", PRECISIONS)])
def test_the_web_ui_offers_the_precisions_of_the_table(constant, names):
    source = (CHECKOUT / "service/trtcache_service/web/ui/precisions.js").read_text()
    assert json.loads(re.search(rf"const {constant} = (\[.*\])", source)[1]) == list(names)
