"""Fuzzes the layer log parser: any text must raise ValueError, or give well-formed layers and tensors."""

import json

from harness import fuzz, instrumented

with instrumented("trtcache_service"):
    from trtcache_service.build.info.layer_log import parse_layer_log

SEED = (
    "Layers:\nName: a, LayerType: kgen, Inputs: [ { Name: x, Dimensions: [-1,2], Datatype: Half }, { Name: b, "
    "Location: Device, Dimensions: [], Datatype: Bool }], Constants: [], Outputs: [], TacticName: t, StreamId: 0, "
    "Metadata: [ONNX Layer: a]\nName: c, LayerType: Copy, Inputs: [], Outputs: [], Values: [1, 3], Metadata: "
    "\n\nI/O Tensors:\n Name: x, IOMode: Input, DataType: Float, IsShapeInferenceIO: false, "
    "ProfileInfo: [ { MinShape: [1,2], Format: Row }]\n\nEngine Metadata:\n"
)
FIELDS = ["Name", "LayerType", "Inputs", "Outputs", "Dimensions", "Datatype", "Metadata", "IOMode", "ProfileInfo"]


def target(data):
    try:
        layers, tensors = parse_layer_log(data.decode(errors="replace"))
    except ValueError:
        return
    json.dumps([layers, tensors])
    for layer in layers:
        assert isinstance(layer["Inputs"], list)
        assert isinstance(layer["Outputs"], list)
        tensors += layer["Inputs"] + layer["Outputs"]
    assert all(isinstance(item["Name"], str) for item in layers + tensors)
    assert all(isinstance(tensor.get("Datatype", ""), str) for tensor in tensors)


if __name__ == "__main__":
    fuzz(target, [SEED.encode()], words=[*(f", {name}: " for name in FIELDS), " { Name: ", " }", "[]", "\nName: "])
