"""The result of a check."""

from dataclasses import dataclass
from typing import Any, Literal

from trtcache.errors import listed


@dataclass(frozen=True)
class Finding:
    check: str
    status: Literal["ok", "note", "problem"]  # A problem prevents builds, and a note does not.
    detail: str  # For a problem, it includes the remedy.


def plugin_finding(item: dict[str, Any]) -> Finding:
    if item["problems"]:
        return Finding(f"plugin {item['name']}", "problem", " ".join(item["problems"]))
    gives = [operator["name"] for operator in item["operators"]] + ["operators for ONNX Runtime"] * item["onnxruntime"]
    return Finding(f"plugin {item['name']}", "ok", f"It gives {listed(gives)}")
