"""Every shape of the inspector's output becomes one."""

import json
from collections import Counter

import pytest

from tests.support import models
from trtcache_service.build.info.inspector import layer_precision, read_build_log, read_inspector

MEMBERS = {"Name", "LayerType", "Inputs", "Outputs", "TacticName", "Metadata"}


@pytest.mark.parametrize(
    ("name", "precisions"),
    [
        ("cookbook_names_only_tf.json", {"None"}),
        ("cookbook_trt10_detailed.json", {"Float", "Int32"}),
        ("trex_resnet_qat.graph.json", {"Float", "Half", "Int8"}),
        ("trex_tf_resnet_fp16.graph.json", {"Float", "Half"}),
    ],
)
def test_published_files(name, precisions):
    text = models.sample(f"inspector/{name}").read_text()
    layers, io_tensors = read_inspector(text)
    given = json.loads(text, strict=False)["Layers"]
    assert [layer["Name"] for layer in layers] == [it if isinstance(it, str) else it["Name"] for it in given]
    assert (all(layer.keys() >= MEMBERS for layer in layers), io_tensors) == (True, None)
    assert Counter(map(layer_precision, layers)).keys() == precisions


@pytest.mark.parametrize(
    ("both", "dtype", "has_format"),
    [
        ("Half", "Half", False),
        ("Row major linear FP32", "Float", True),
        ("Row major linear UInt8 format", "UInt8", True),
        ("Row major linear BOOL", "Bool", True),
        ("Channel major BFloat16 format where channel % 8 == 0", "BFloat16", True),
        ("Thirty-two wide channel vectorized row major Int8 format", "Int8", True),
        ("N/A due to dynamic shapes", "None", True),
    ],
)
def test_the_type_is_taken_out_of_the_prose(both, dtype, has_format):
    tensor = {"Name": "x", "Format/Datatype": both}
    (layer,), _ = read_inspector(json.dumps({"Layers": [{"Name": "a", "Inputs": [tensor]}], "Bindings": ["x"]}))
    assert layer["Inputs"] == [tensor | {"Datatype": dtype, "Format": both if has_format else ""}]


def test_bare_names_control_characters_and_tensorrt_11():
    (layer,), io_tensors = read_inspector('{"Layers": ["a\x1fb\n"\n], "I/O Tensors": [{"Name": "x"}]}')
    assert (layer["Name"], layer.keys(), io_tensors) == ("a\x1fb\n", MEMBERS, [{"Name": "x"}])


@pytest.mark.parametrize("text", ["", "[]", "{}", '{"Layers": [1]}'])
def test_other_text_is_refused(text):
    with pytest.raises(ValueError, match=r"Expecting|no layers|a layer is"):
        read_inspector(text)


@pytest.mark.parametrize("ending", ["", "\n", "\n\nBindings:\nx\ny\n"])
def test_the_log_of_tensorrt_10(ending):
    tensors = "Inputs: [ { Name: x, Location: Device, Dimensions: [-1,3], Format/Datatype: Half }], Outputs: []"
    lines = [
        f"Name: copy, LayerType: Reformat, {tensors}, TacticValue: 0x3e8, StreamId: 0, Metadata: ",
        f'Name: a + b, LayerType: Cask, {tensors}, Bias: {{"Type": "Half", "Count": 4}}, Metadata: [ONNX Layer: a]',
    ]
    layers, _ = read_build_log("Layers:\n" + "\n".join(lines) + ending)
    assert [(it["Name"], it["Metadata"], layer_precision(it)) for it in layers] == [
        ("copy", "", "Half"),
        ("a + b", "[ONNX Layer: a]", "Half"),
    ]


@pytest.mark.parametrize("form", ["{} ({}[{}])", "{}[{}({})]"], ids=["TensorRT 10", "TensorRT 8"])
def test_the_older_log_has_a_summary_of_each_layer(form):
    x, mask, y = form.format("x", "Int8", "-7,3"), form.format("a, b -> [c]", "Bool", ""), form.format("y", "Half", "4")
    lines = [
        "Engine Layer Information:",
        f"Layer(Constant): w + (Unnamed Layer* 1) [Shuffle], Tactic: 0,  -> {y}",
        f"Layer(CaskConvolution): conv + re\nlu, Tactic: 0x3e8, {x}, {mask} -> {y}, {y}",
        f"Layer(Assertion): check, Tactic: 0x0, {mask} -> ",
    ]
    (constant, conv, check), io_tensors = read_build_log("\n".join(lines) + "\n")
    assert (constant["Name"], constant["Inputs"], io_tensors) == ("w + (Unnamed Layer* 1) [Shuffle]", [], None)
    assert conv == {
        "Name": "conv + re\nlu",
        "LayerType": "CaskConvolution",
        "Inputs": [
            {"Name": "x", "Dimensions": [-1, 3], "Datatype": "Int8"},
            {"Name": "a, b -> [c]", "Dimensions": [], "Datatype": "Bool"},
        ],
        "Outputs": [{"Name": "y", "Dimensions": [4], "Datatype": "Half"}] * 2,
        "TacticName": "",
        "TacticValue": "0x3e8",
        "Metadata": "",
    }
    assert (len(check["Inputs"]), check["Outputs"]) == (1, [])


def test_detailed_layers_are_read_under_the_older_heading_too():
    line = "Name: a, LayerType: NoOp, Inputs: [], Outputs: [], StreamId: 0, Metadata: "
    assert read_build_log(f"Engine Layer Information:\n{line}") == read_build_log(f"Layers:\n{line}")


@pytest.mark.parametrize(
    "line", ["Layer(A): a", "Layer(A): a, Tactic: 0, x -> y", "Layer(A): a, Tactic: 0, x (Half[1])"]
)
def test_a_summary_in_another_form_is_an_error(line):
    with pytest.raises(ValueError, match="unexpected text"):
        read_build_log(f"Engine Layer Information:\n{line}")
