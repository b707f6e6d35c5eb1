"""Reading the inspector's one-line layer descriptions, as TensorRT logs them, into the inspector's JSON shape.

Names are not quoted and may hold commas, brackets and line breaks. So a name is taken to end only where the
fields that must follow it do.
"""

import re
from typing import Any

# The first line of the message that lists the layers. Older releases of classic TensorRT write the second.
HEADINGS = ("Layers:\n", "Engine Layer Information:\n")

_LAYER = re.compile(r"Name: (.*?), LayerType: ([\w ]+)(?=, Inputs: \[(?:\]| \{ Name: ))", re.DOTALL)
_TENSOR_LIST = re.compile(r", (Inputs|Constants|Outputs): \[")
# Each try at the end of a name stops where the next would begin, so that no text is read twice.
_TENSOR = re.compile(
    r",? \{ Name: (.*?), ((?:Location: \w+, )?Dimensions: \[[-\d, ]*\], (?:(?!Dimensions: \[)[^{}\n])*) \}"
    r"(?=\]|, \{ Name: )",
    re.DOTALL,
)
_LAYER_REST = re.compile(r"(?>([^\n]*?), Metadata: (?=\[|\n|\Z))(|\[.*?\])(?:\n(?=Name: )|\n*\Z)", re.DOTALL)
_IO_HEADING = "\n\nI/O Tensors:\n Name: "
_IO_TENSOR = re.compile(
    r" Name: (.*?), (IOMode: \w+, DataType: (?:(?!, IOMode: |, ProfileInfo: \[)[^\n])*+)"
    r", ProfileInfo: \[((?:(?!, IOMode: )[^\n])*)\](?:\n|\Z)",
    re.DOTALL,
)
_FIELD_START = re.compile(r"(?:^|, )(\w+): ")
_READ_BY_PLACE = frozenset(("Name", "Inputs", "Outputs"))
_INTEGERS = re.compile(r"\[(?:-?\d+(?:, ?-?\d+)*)?\]")

_SUMMARY_START = re.compile(r"\n(?=Layer\([\w ]+\): )")
_SUMMARY = re.compile(r"Layer\(([\w ]+)\): (.*?), Tactic: (-?\w+), ", re.DOTALL)
# After a tensor's name, TensorRT 10 writes " (Half[1,3])" and earlier releases write "[Half(1,3)]".
_SUMMARY_TENSOR = re.compile(r"(.*?)(?: \((\w+)\[([^][]*)\]\)|\[(\w+)\(([^][()]*)\)\])(?:, |(?= ->|\Z))", re.DOTALL)


def parse_layer_log(message: str) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """The layers and the I/O tensors. Raises ValueError where the text has another form."""
    layers, heading, rest = message.removeprefix("Layers:").partition(_IO_HEADING)
    if not heading:
        raise ValueError("it lists no I/O tensors")
    return _layers(layers.lstrip("\n")), _io_tensors(f" Name: {rest}")


def parse_layer_summaries(text: str) -> list[dict[str, Any]]:
    """The layers of an older log, whose lines are `Layer(type): name, Tactic: number, inputs -> outputs`."""
    layers = []
    for line in map(str.rstrip, _SUMMARY_START.split(text)):
        head = _expect(_SUMMARY, line, 0)
        layer: dict[str, Any] = {"Name": head[2], "LayerType": head[1], "Inputs": [], "Outputs": []}
        position = head.end()
        while not line.startswith(" ->", position):
            position = _add_summary_tensor(layer["Inputs"], line, position)
        position += len(" -> ")
        while position < len(line):
            position = _add_summary_tensor(layer["Outputs"], line, position)
        layers.append(layer | {"TacticValue": head[3]})
    return layers


def _add_summary_tensor(tensors: list[dict[str, Any]], line: str, position: int) -> int:
    """Returns the position after the tensor."""
    tensor = _expect(_SUMMARY_TENSOR, line, position)
    name, dtype, dims = (group for group in tensor.groups() if group is not None)
    sizes = [int(size) if size.isdecimal() else -1 for size in dims.split(",") if size]
    tensors.append({"Name": name, "Dimensions": sizes, "Datatype": dtype})
    return tensor.end()


def _layers(text: str) -> list[dict[str, Any]]:
    layers = []
    position = 0
    while position < len(text):
        head = _expect(_LAYER, text, position)
        layer: dict[str, Any] = {"Name": head[1], "LayerType": head[2], "Inputs": [], "Outputs": []}
        position = head.end()
        while opening := _TENSOR_LIST.match(text, position):
            layer[opening[1]], position = _tensors(text, opening.end())
        rest = _expect(_LAYER_REST, text, position)
        layers.append(layer | {"TacticName": ""} | _fields(rest[1]) | {"Metadata": rest[2]})
        position = rest.end()
    return layers


def _tensors(text: str, position: int) -> tuple[list[dict[str, Any]], int]:
    tensors = []
    while not text.startswith("]", position):
        tensor = _expect(_TENSOR, text, position)
        tensors.append({"Name": tensor[1]} | _fields(tensor[2]))
        position = tensor.end()
    return tensors, position + 1


def _io_tensors(text: str) -> list[dict[str, Any]]:
    tensors = []
    position = 0
    while text.startswith(" Name: ", position):
        tensor = _expect(_IO_TENSOR, text, position)
        profiles = [_fields(profile) for profile in re.findall(r"\{ ([^{}]*) \}", tensor[3])]
        tensors.append({"Name": tensor[1]} | _fields(tensor[2]) | {"ProfileInfo": profiles})
        position = tensor.end()
    return tensors


def _fields(text: str) -> dict[str, Any]:
    _, *pieces = _FIELD_START.split(text)
    fields = dict(zip(pieces[::2], pieces[1::2], strict=True))
    if misplaced := _READ_BY_PLACE.intersection(fields):
        raise ValueError(f"unexpected text {min(misplaced)!r} in {text[:200]!r}")
    return {name: value if name == "Datatype" else _value(value) for name, value in fields.items()}


def _value(text: str) -> Any:
    if _INTEGERS.fullmatch(text):
        return [int(number) for number in re.findall(r"-?\d+", text)]
    if re.fullmatch(r"-?\d{1,19}", text):
        return int(text)
    return {"true": True, "false": False}.get(text, text)


def _expect(pattern: re.Pattern[str], text: str, position: int) -> re.Match[str]:
    if (match := pattern.match(text, position)) is None:
        raise ValueError(f"unexpected text {text[position : position + 200]!r}")
    return match
