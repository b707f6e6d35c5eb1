import pytest

from trtcache_service.build.info.layer_log import parse_layer_log

_IO = (
    "\n\nI/O Tensors:\n Name: {0}, IOMode: Input, DataType: Float, Dimensions: [-1,2], Location: Device, "
    "IsShapeInferenceIO: false, ProfileInfo: [ {{ MinShape: [1,2], OptShape: [2,2], MaxShape: [4,2], Format: Row }}]"
    "\n\nEngine Metadata:\n Multi-Device: Disabled"
)
_KERNEL = (
    "Name: {0}, LayerType: kgen, Inputs: [ {{ Name: {0}, Dimensions: [-1,2], Datatype: Half, Format: order = [1,0] }}, "
    "{{ Name: b, Dimensions: [], Datatype: Bool, Format: Row }}], Constants: [], Outputs: [], TacticName: t, "
    "StreamId: 0, Metadata: [ONNX Layer: {0}]\x1f[ONNX Layer: next]"
)
_COPY = (
    "Name: [Copy 0], LayerType: ShapeHostToDevice, Inputs: [], Outputs: [ { Name: y, Location: Device, "
    "Dimensions: [2], Datatype: Int64, Format: none }], shapeValues0: [1, 3], TacticValue: 0x00, "
    "StreamId: 0, Metadata: "
)


@pytest.mark.parametrize(
    "name", ["x", "a, b", "a]", "{ a }]", "a, LayerType: b", "a, Dimensions: [", "a\nb", "\x01é", "1"]
)
def test_names_are_text_whatever_they_hold(name):
    layers, (tensor,) = parse_layer_log(
        f"Layers:\n{_KERNEL.format(name)}\n{_COPY}\n{_KERNEL.format(name)}{_IO.format(name)}"
    )
    assert layers[0] == layers[2]
    assert layers[0] == {
        "Name": name,
        "LayerType": "kgen",
        "Inputs": [
            {"Name": name, "Dimensions": [-1, 2], "Datatype": "Half", "Format": "order = [1,0]"},
            {"Name": "b", "Dimensions": [], "Datatype": "Bool", "Format": "Row"},
        ],
        "Constants": [],
        "Outputs": [],
        "TacticName": "t",
        "StreamId": 0,
        "Metadata": f"[ONNX Layer: {name}]\x1f[ONNX Layer: next]",
    }
    assert (layers[1]["shapeValues0"], layers[1]["TacticName"], layers[1]["Metadata"]) == ([1, 3], "", "")
    assert (tensor["Name"], tensor["IsShapeInferenceIO"], tensor["ProfileInfo"][0]["MaxShape"]) == (name, False, [4, 2])


@pytest.mark.parametrize("text", ["Layers:\n" + _COPY, "Layers:\nsomething else" + _IO.format("x")])
def test_another_form_is_an_error_and_not_an_empty_list(text):
    with pytest.raises(ValueError, match=r"no I/O tensors|unexpected text"):
        parse_layer_log(text)


@pytest.mark.parametrize(
    ("start", "piece"),
    [
        ("Name: a, LayerType: k, Inputs: [ { Name: ", ", Dimensions: [], "),
        ("Name: a, LayerType: k, Inputs: []", ", Metadata: ["),
        ("\n\nI/O Tensors:\n Name: ", ", IOMode: a, DataType: b, ProfileInfo: ["),
        ("\n\nI/O Tensors:\n Name: a, IOMode: a, DataType: ", ", ProfileInfo: ["),
    ],
)
def test_a_name_full_of_field_names_is_read_once(start, piece):
    """Reading on to the end from each of them would take an hour."""
    with pytest.raises(ValueError, match="unexpected text"):
        parse_layer_log(f"Layers:{start}{piece * 100_000}\n\nI/O Tensors:\n Name: x")


@pytest.mark.parametrize("field", ["Name", "Inputs", "Outputs"])
def test_a_later_field_does_not_replace_a_name_or_the_tensors(field):
    with pytest.raises(ValueError, match=f"unexpected text '{field}'"):
        parse_layer_log(f"Layers:\n{_COPY.replace('StreamId', field)}{_IO.format('x')}")
