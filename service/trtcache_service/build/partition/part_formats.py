"""The request's input and output formats are for the whole model's ends. Tensors between parts keep their own."""

from collections.abc import Sequence

import onnx_ir as ir

from trtcache.errors import InvalidOptionsError
from trtcache.options import BuilderOptions
from trtcache.parts import Part
from trtcache_service.build.model.io_casts import IoCasts


def builder_options(model: ir.Model, asked: BuilderOptions, parts: Sequence[Part]) -> dict[int, BuilderOptions]:
    """Returns each part's builder options, by part index.

    The requested formats apply only to the whole model's inputs and outputs, not to tensors between parts. It raises if
    a tensor with a format is used by an ONNX part, or is an output that another part reads.
    """
    boundary, graph = IoCasts.of(model, asked), model.graph
    inputs = {graph.inputs[place].name or "": str(it) for place, it in boundary.inputs.items()}
    outputs = {graph.outputs[place].name or "": str(it) for place, it in boundary.outputs.items()}
    options = {}
    for part in parts:
        takes = {it.name: inputs[it.name] for it in part.inputs if it.name in inputs}
        gives = {it.name: outputs[it.name] for it in part.outputs if it.name in outputs}
        if part.kind == "onnx" and takes:
            raise _refusal("input_formats", min(takes), f"part {part.index} takes it and stays ONNX")
        if part.kind == "onnx" and gives:
            raise _refusal("output_formats", min(gives), f"part {part.index} gives it and stays ONNX")
        if read := [it.name for it in part.inputs if it.name in outputs]:
            raise _refusal("output_formats", read[0], f"part {part.index} reads it too")
        options[part.index] = asked.model_copy(update={"input_formats": takes, "output_formats": gives})
    return options


def _refusal(option: str, name: str, reason: str) -> InvalidOptionsError:
    return InvalidOptionsError(
        f"builder.{option} gives {name!r:.200} a format, but {reason}. Name only the other tensors there."
    )
