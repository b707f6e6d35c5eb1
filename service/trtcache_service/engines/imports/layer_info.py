"""The engine info of an import. It comes from the importer's file, since only loading the plan could tell it."""

import json
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, TypeAdapter

from trtcache.errors import InvalidImportError, TooLargeError
from trtcache.keys.specs import BuildSpec
from trtcache.precisions import NUMBER_TYPES
from trtcache.support.text import decode_text
from trtcache_service.build.info.inspector import Members, layer_precision, read_inspector

MAX_INFO_BYTES = 64 << 20
_ROLES = ("Inputs", "Constants", "Outputs")


class _Checked(BaseModel):
    """The members that listings, exports and the web page rely on. Other members are kept as they are."""

    model_config = ConfigDict(strict=True)


class _Tensor(_Checked):
    Name: str = ""
    Datatype: str = ""
    Dimensions: list[int] = []


class _Layer(_Checked):
    Name: str
    LayerType: str
    TacticName: str
    Metadata: str
    Inputs: list[_Tensor]
    Constants: list[_Tensor] = []
    Outputs: list[_Tensor]


class _Profile(_Checked):
    Format: str = ""
    MinShape: list[int] = []
    MaxShape: list[int] = []


class _IoTensor(_Checked):
    Name: str
    IOMode: Literal["Input", "Output"]
    DataType: str
    Dimensions: list[int]
    IsShapeInferenceIO: bool
    ProfileInfo: list[_Profile]


@dataclass(frozen=True)
class LayerInfo:
    layers: list[Members]
    io_tensors: list[Members]  # TensorRT 10 gives only their names, in `bindings`.
    bindings: list[str]

    @property
    def number_types(self) -> list[str]:
        tensors = [it for layer in self.layers for role in _ROLES for it in layer.get(role, [])]
        names = {it.get("Datatype", "") for it in tensors} | {it["DataType"] for it in self.io_tensors}
        return [it.name for it in NUMBER_TYPES.values() if any(name.startswith(it.inspector_name) for name in names)]

    def as_engine_info(self, spec: BuildSpec) -> bytes:
        precisions = list(map(layer_precision, self.layers))
        own: dict[str, Any] = {
            "key": spec.key,
            "source": "import",
            "target": spec.engine_target.model_dump(),
            "options": {"precision": spec.precision, "profiles": [], "builder": {}},
            "memory": {},
            "plugins": [],
            "layers_by_precision": dict(Counter(precisions)),
            "layer_precisions": precisions,
            "node_precisions": {},
            "gpu": None,
        }
        info = {"Layers": self.layers, "Bindings": self.bindings, "I/O Tensors": self.io_tensors, "trtcache": own}
        return json.dumps(info).encode() + b"\n"


def read_layer_info(path: Path) -> LayerInfo:
    if path.stat().st_size > MAX_INFO_BYTES:
        raise TooLargeError(f"The info is over {MAX_INFO_BYTES >> 20} MiB, the limit. Import the plan without it.")
    try:
        layers, io_tensors = read_inspector(text := decode_text(path.read_bytes()))
        json.dumps([layers, io_tensors], allow_nan=False, ensure_ascii=False).encode()
        TypeAdapter(list[_Layer]).validate_python(layers)
        for tensor in TypeAdapter(list[_IoTensor]).validate_python(io_tensors := io_tensors or []):
            if any(len(it.model_fields_set & {"MinShape", "MaxShape"}) == 1 for it in tensor.ProfileInfo):
                raise ValueError
        names = [it["Name"] for it in io_tensors] or json.loads(text, strict=False).get("Bindings", [])
        return LayerInfo(layers, io_tensors, TypeAdapter(list[str]).validate_python(names))
    except (ValueError, TypeError, AttributeError, RecursionError):
        raise InvalidImportError(
            "The info is not the JSON of TensorRT's engine inspector, an object with a list named Layers. Give the "
            "file from trtexec --exportLayerInfo, or leave it out."
        ) from None
