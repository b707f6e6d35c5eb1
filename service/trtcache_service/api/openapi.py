"""The parts of the OpenAPI page that FastAPI cannot derive, because the routes read their bodies themselves."""

from typing import Any

from pydantic.json_schema import models_json_schema

from trtcache.lifecycle import AliasRebuildRequest, ComparisonRequest, PromotionRequest, RebuildRequest
from trtcache.request import BuildRequest
from trtcache_service.api.access import OPEN_PATHS
from trtcache_service.api.problems import Problem, documented

_FILE = {"type": "string", "format": "binary"}
_SOME_DIGEST = "sha256:" + "ab" * 32
_BATCHES = {"input": {"min": [1, 3, 224, 224], "opt": [8, 3, 224, 224], "max": [32, 3, 224, 224]}}

BUILD_BODY = {
    "required": True,
    "content": {
        "multipart/form-data": {
            "schema": {
                "type": "object",
                "required": ["model"],
                "properties": {
                    "model": _FILE | {"description": "The ONNX model."},
                    "external_data": {"type": "array", "items": _FILE, "description": "Named as in the model."},
                    "calibration_data": _FILE | {"description": "A .npy, a .npz, or a zip of those or of images."},
                    "validation_data": _FILE | {"description": "The same. Accuracy is checked on it."},
                    "calibration_table": _FILE | {"description": "From TensorRT or ONNX Runtime."},
                    "reference_model": _FILE | {"description": "The float model that a quantized model came from."},
                    "options": {"type": "string", "description": "Options, as JSON.", "examples": ["{}"]},
                },
            }
        },
        "application/json": {
            "schema": {"$ref": "#/components/schemas/BuildRequest"},
            "examples": {
                "dynamic batch": {"value": {"model": _SOME_DIGEST, "options": {"profiles": [_BATCHES]}}},
                "INT8 for one GPU generation": {
                    "value": {
                        "model": _SOME_DIGEST,
                        "calibration_data": "sha256:" + "cd" * 32,
                        "options": {
                            "precision": "int8",
                            "profiles": [_BATCHES],
                            "target": {"compute_capability": ["8.9"]},
                        },
                    }
                },
                "external weights": {
                    "value": {"model": _SOME_DIGEST, "external_data": {"model.onnx.data": "sha256:" + "ef" * 32}}
                },
            },
        },
    },
}

INFO_SCHEMA = {
    "type": "object",
    "required": ["Layers", "Bindings", "I/O Tensors", "trtcache"],
    "properties": {
        "Layers": {
            "type": "array",
            "items": {
                "type": "object",
                "required": ["Name", "LayerType", "Inputs", "Outputs", "TacticName", "Metadata"],
            },
        },
        "Bindings": {"type": "array", "items": {"type": "string"}},
        "I/O Tensors": {"type": "array", "items": {"type": "object"}},
        "trtcache": {"type": "object"},
    },
}


def add_referenced_schemas(document: dict[str, Any]) -> dict[str, Any]:
    bodies = BuildRequest, Problem, RebuildRequest, AliasRebuildRequest, ComparisonRequest, PromotionRequest
    _, schemas = models_json_schema(
        [(body, "validation") for body in bodies], ref_template="#/components/schemas/{model}"
    )
    document["components"]["schemas"].update(schemas["$defs"])
    document["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    for path, operations in document["paths"].items():
        for operation in operations.values():
            if path not in OPEN_PATHS:
                operation["security"] = [{"token": []}, {}]
                operation["responses"].update({str(status): it for status, it in documented(401, 403).items()})
    return document
