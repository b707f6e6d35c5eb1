"""Writes the accuracy report and the warnings for a converted model."""

import onnx_ir as ir

from trtcache.accuracy import Accuracy, DataName
from trtcache.errors import listed
from trtcache.options import AccuracyOptions
from trtcache_calibration.graph.constants import find_constants
from trtcache_calibration.lowering.repair import Attempt
from trtcache_calibration.lowering.variants import Variant

_WORTH_CONVERTING = 1 << 20  # Bytes of FP32 weights.


def unchecked(variant: Variant, why: str) -> tuple[Accuracy, list[str]]:
    return _accuracy(variant), [f"The accuracy of this engine is unchecked. {why}", *variant.warnings]


def checked(
    first: Attempt,
    result: Attempt,
    limits: AccuracyOptions,
    label: str,
    data_name: DataName,
    samples: int,
    compared_with: str,
) -> tuple[Accuracy, list[str]]:
    """`first` is the attempt before any repair."""
    variant, comparison, held_out = result.variant, result.measurement.comparison, result.measurement.held_out
    if comparison.cosine is None and comparison.top1_agreement is None:
        return unchecked(variant, f"On {data_name} its outputs hold no numbers to compare.")
    missed = result.measurement.misses(limits)
    warnings = list(variant.warnings)
    if missed:
        remedy = "" if compared_with == "reference_model" else " Set accuracy.on_miss to repair to have that corrected."
        warnings.insert(0, describe_miss(result, limits, label, data_name) + remedy)
    if compared_with == "quantized_model":
        warnings.append(
            "The model came already quantized and was compared with itself, so the cosine leaves out what its "
            "quantization lost. Give the float model as reference_model to measure that too."
        )
    if limits.min_top1_agreement is not None and comparison.top1_agreement is None:
        warnings.append(
            "accuracy.min_top1_agreement was not applied: no output has a vector of scores per sample or token."
        )
    measured = {
        "checked": True,
        "met": None if missed is None else not missed,
        "cosine": comparison.cosine,
        "top1_agreement": comparison.top1_agreement,
        "cosine_before_repair": None if result is first else first.measurement.comparison.cosine,
        "held_out_cosine": held_out.cosine if held_out else None,
        "compared_with": compared_with,
        "measured_on": "onnxruntime-cpu",
        "data": data_name,
        "samples": samples,
        "outputs": comparison.report(),
    }
    return _accuracy(variant).model_copy(update=measured), warnings


def describe_miss(attempt: Attempt, limits: AccuracyOptions, label: str, data_name: DataName) -> str:
    missed = listed(attempt.measurement.misses(limits) or [], "; ")
    return f"In {label}, on {data_name}, {missed} (simulated on the CPU)."


def suggest_fp16_remainder(quantized: ir.Model) -> list[str]:
    """Return a warning if a quantized model leaves large weights, or the products of attention, in FP32."""
    constants = find_constants(quantized)
    stored = [
        value for graph in quantized.graphs() for value in graph.initializers.values() if _is_read_in_float(value)
    ]
    size = sum(it.const_value.nbytes for it in stored if it.const_value and it.const_value.dtype == ir.DataType.FLOAT)
    products = sum(
        node.op_type == "MatMul" and constants.isdisjoint(node.inputs) for node in quantized.graph.all_nodes()
    )
    left = [f"{size / 1e6:.0f} MB of weights"] if size >= _WORTH_CONVERTING else []
    left += [f"{products} products of two activations"] if products > 1 and size else []
    if not left:
        return []
    return [f"{' and '.join(left)} stay in FP32. With remainder auto they would be in FP16, and checked on the data."]


def _is_read_in_float(value: ir.Value) -> bool:
    return any(
        _is_read_in_float(node.outputs[0])
        if node.op_type in ("Identity", "Reshape", "Transpose")
        else node.op_type != "QuantizeLinear"
        for node in value.consumers()
    )


def _accuracy(variant: Variant) -> Accuracy:
    return Accuracy(
        checked=False,
        layers=variant.layers,
        layers_lowered=variant.layers_lowered,
        kept_float=list(variant.kept),
        kept_float_reasons=variant.kept,
        layers_refined=variant.layers_refined,
        changed_scales=variant.changed_scales,
    )
