"""Reading options as people write and save them."""

import re

import pytest

from tests.cache.keys.specs import DIGEST, request
from trtcache.errors import InvalidOptionsError, TooLargeError
from trtcache.options import Options
from trtcache.request import MAX_JSON_BYTES, load_json_object, validate


def read(data):
    return validate(Options, load_json_object(data if isinstance(data, bytes) else data.encode(), "options"))


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_encodings_and_line_ends_make_no_difference(encoding, newline):
    text = '\n{\n"labels": {"größe": "大"},\n\n"builder": {"tf32": false}\n}\n'.replace("\n", newline)
    assert read(text.encode(encoding)) == Options(labels={"größe": "大"}, builder={"tf32": False})


def test_whole_numbers_may_be_spelled_otherwise():
    assert read('{"profiles": [{"x": [1.0, "3"]}]}') == read('{"profiles": [{"x": [1, 3]}]}')


ERRORS = [
    ('{"precison": "fp32"}', "Unknown field 'precison'; the nearest known name is 'precision'"),
    ('{"builder": {"workspace": 1}}', "'builder.workspace'; the nearest known name is 'builder.workspace_mib'"),
    ('{"tf32": false}', "the nearest known name is 'builder.tf32'"),
    ('{"profiles": [{"x": {"min": [1], "max": [1], "optimum": [1]}}]}', "the nearest known name is 'opt'"),
    ('{"precision": "fp32", "precision": "int8"}', "'precision' is given twice"),
    ('{"profiles": [{"x": [1], "x": [2]}]}', "'x' is given twice"),
    ('{"builder": {"tf32": true, "TF32": false}}', "given twice, in different letter case"),
    ('{"precision": "fp4"}', "precision: Input should be 'fp32'"),
    ('{"quantization": {"block_size": 48}}', "quantization.block_size: give 16, 32, 64 or 128"),
    ('{"builder": {"optimization_level": 6}}', "builder.optimization_level: Input should be less than or equal to 5"),
    ('{"target": {"compute_capability": "ada"}}', "write it as 8.9, 89 or sm_89"),
    ('{"profiles": [{"x": [1.5]}]}', "profiles[0].x.min[0]: Input should be a valid integer"),
    ('{"profiles": [{"x": [true]}]}', "whole number"),
    ('{"target": {"version": 10.10}}', "in quotes"),
    ('{"calibration": {"preprocess": {"standard": 1}}}', "the nearest known name is 'calibration.preprocess.std'"),
    (b"\xef\xbb\xbf \r\n", "is empty"),
    ('{"profiles": {"x": [1]}}', "profiles: Input should be a valid list"),
    ('{"calibration": {"percentile": NaN}}', "finite number"),
    ("{'precision': 'fp32'}", "JSON has double quotes"),
    ("```json\n{}\n```", "at '```json'"),
    ("[]", "must be a JSON object"),
    (b'{"labels": {"a": "\xff"}}', "not valid JSON"),
    ("[" * 100_000, "not valid JSON"),
]


@pytest.mark.parametrize(("text", "message"), ERRORS, ids=[message for _, message in ERRORS])
def test_a_mistake_is_explained(text, message):
    with pytest.raises(InvalidOptionsError, match=re.escape(message)):
        read(text)


def test_oversized_json_is_refused():
    with pytest.raises(TooLargeError, match="Send files as files"):
        read(b" " * (MAX_JSON_BYTES + 1))


def test_digests_are_normalised_and_checked():
    assert request(model=f" {DIGEST.upper()}\n").model == DIGEST
    with pytest.raises(InvalidOptionsError, match="model: a digest is 'sha256:' followed by 64 hex digits"):
        request(model="model.onnx")
