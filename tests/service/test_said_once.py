"""A builder option is one field, and a precision is one row. Each is added to a copy of the source, and then used."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest

from tests.support.paths import CHECKOUT

FIELDS = """
    new_switch: Annotated[
        bool, TensorRtSetting(flag="DEBUG", trtexec=("--newSwitch",), needs={RTX: Need("1.2")})
    ] = Field(False, description="A new switch.")
    new_number: Annotated[int | None, TensorRtSetting(attribute="max_aux_streams", trtexec=("--newNumber",))] = Field(
        None, description="A new number."
    )
"""
ROW = """
    NumberType(
        name="int16", onnx_type=5, inspector_name="Int16", largest=32767, opset=21, lowest_capability={CLASSIC: "8.9"},
        min_cosine=0.5, is_quantized=True, can_be_requested=True, needs_calibration=True, trtexec_flag="--int16",
    ),
"""
PROGRAM = """
import json, types
import tensorrt_rtx as trt
from tests.cache.keys.machines import L4, T4, classic
from tests.cache.keys.specs import AVAILABLE, DIGEST, dense, spec
from tests.service.trtexec.commands import invoke
from trtcache.errors import TrtcacheError
from trtcache.options import Options
from trtcache_service.build.tensorrt.config import create_config
from trtcache_service.trtexec.line import Line
from trtcache_service.trtexec.options import translate

def outcome(options, machine=AVAILABLE, **parts):
    try:
        return spec(dense(batch=1), options, machine, **parts).key_parts
    except TrtcacheError as error:
        return error.detail

def translated(*flags):
    translate(line := Line(flags), types.SimpleNamespace(has_weights_of=lambda _: False))
    return line.options

builder = {"builder": {"new_switch": True, "new_number": 2}}
config = create_config(trt, trt.Builder(trt.Logger()), Options(**builder).builder, AVAILABLE.own())
int16 = {"precision": "INT16", "remainder": "fp16"}
print(json.dumps({
    "help": " ".join(invoke("build", "--help").stdout.split()),
    "default key": outcome({}),
    "option key": outcome(builder),
    "option refusal": outcome(builder, classic()),
    "config": [config.get_flag(trt.BuilderFlag.DEBUG), config.max_aux_streams],
    "option line": translated("--newSwitch", "--newNumber=2"),
    "schema": Options.model_json_schema()["properties"]["precision"]["enum"],
    "precision key": outcome(int16, classic(L4), calibration_data=DIGEST),
    "without data": outcome(int16),
    "old gpu": outcome(int16, classic(T4)),
    "precision line": translated("--fp16", "--int16"),
    "limits": [Options(**int16, **more).accuracy.min_cosine for more in ({}, {"accuracy": {"min_cosine": 0.99}})],
}))
"""


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    package = shutil.copytree(CHECKOUT / "cache/trtcache", folder / "trtcache")
    for file, anchor, addition in (
        ("options.py", '    """Settings of TensorRT\'s builder."""\n', FIELDS),
        ("precisions.py", "_ROWS = (\n", ROW),
    ):
        before, after = (package / file).read_text().split(anchor)
        (package / file).write_text(before + anchor + addition + after)
    environment = os.environ | {"PYTHONPATH": f"{folder}:{CHECKOUT}"}
    result = subprocess.run([sys.executable, "-c", PROGRAM], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout.splitlines()[-1])


def test_a_field_alone_adds_a_builder_option(seen):
    assert seen["default key"]["options"] == {}
    assert seen["option key"]["options"] == {"builder": {"new_switch": True, "new_number": 2}}
    assert seen["option refusal"].startswith("builder.new_switch needs TensorRT-RTX 1.2 or later.")
    assert seen["config"] == [True, 2]
    assert seen["option line"] == {"builder.new_switch": True, "builder.new_number": 2}
    assert re.search(r"--no-new-switch A new switch. Default: no. --new-number \S+ A new number.", seen["help"])


def test_a_row_alone_makes_a_precision_that_can_be_requested(seen):
    assert "int16" in seen["schema"]
    assert "One of int16, fp32" in seen["help"]
    parts = seen["precision key"]
    assert (parts["options"]["precision"], parts["lowering"]["remainder"]) == ("int16", "fp16")
    assert parts["calibration"]["method"] == "entropy"
    assert seen["without data"].startswith("INT16 needs scales")
    assert seen["old gpu"].startswith("precision int16 needs classic TensorRT with a GPU of compute capability 8.9")
    assert seen["precision line"] == {"precision": "int16", "remainder": "fp16"}
    assert seen["limits"] == [0.5, 0.99]


def test_no_module_compares_the_name_of_a_backend():
    name = r"""(RTX|CLASSIC|"tensorrt(-rtx)?")"""
    comparison = re.compile(rf"[=!]= (RTX|CLASSIC)\b|\b(RTX|CLASSIC) [=!]=|backend ([=!]=|in|not in) \(?{name}")
    sources = [path for package in ("cache", "calibration", "service") for path in (CHECKOUT / package).rglob("*.py")]
    assert len(sources) > 100
    assert [path for path in sources if comparison.search(path.read_text())] == []
