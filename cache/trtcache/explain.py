"""The public types that say why a request missed the cache, and how two engines differ."""

from typing import Any

from pydantic import BaseModel, Field

from trtcache.errors import listed

_WORDS = {
    "weights": "the weights",
    "graph": "the graph",
    "names": "the inner names",
    "calibration_data": "the calibration data",
    "validation_data": "the validation data",
    "calibration_table": "the calibration table",
    "plugins": "the plugins",
    "target.version": "the TensorRT version",
    "target.gpu": "the GPU",
    "reference_model": "the reference model",
}


class Difference(BaseModel):
    what: str = Field(description="`weights`, `graph`, a part such as `calibration_data`, or an option's name.")
    was: Any
    now: Any

    def describe(self) -> str:
        values = [self.was, self.now]
        if self.what == "keep_float":
            return f"keep_float ({', now '.join(listed(map(str, it or ['none']), ' and ') for it in values)})"
        if self.what == "trtcache":  # Each value lists the versions of the precision step and of calibration.
            was, now = next((pair for pair in zip(*values, strict=False) if pair[0] != pair[1]), values)
            return f"the version of trtcache's own code for this precision ({was}, now {now})"
        is_readable = all(not isinstance(it, list | dict) and len(str(it)) < 40 for it in values)
        was, now = ("none" if it is None else str(it).lower() if isinstance(it, bool) else it for it in values)
        return _WORDS.get(self.what, self.what) + (f" ({was}, now {now})" if is_readable else "")


class Miss(BaseModel):
    nearest: str | None = Field(description="The key of the most similar entry. Null if none is of a similar model.")
    changed: list[str] = Field(description="The names of the things that differ.")
    differences: list[Difference] = []
    summary: str = ""


class LayerChange(BaseModel):
    name: str = Field(description="One of the model's own ONNX nodes.")
    was: str | None = Field(description="The node's precision in the first engine. Null if that engine lacks the node.")
    now: str | None


class Diff(BaseModel):
    """A comparison of two engines. Each pair holds the first engine's value and then the second's."""

    keys: tuple[str, str]
    changed: list[str]
    differences: list[Difference]
    sizes: tuple[int, int]
    layer_counts: tuple[int, int]
    layers_by_precision: tuple[dict[str, int], dict[str, int]]
    layers: list[LayerChange] = Field(description="The nodes whose precision differs.")
