"""Groups ONNX operators by how they behave in FP16 and BF16."""

import functools

import onnx
import onnx_ir as ir


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


WEIGHTED = _names("Conv ConvTranspose Einsum Gemm MatMul")
QUANTIZERS = _names("DequantizeLinear QuantizeLinear")
ARITHMETIC = _names("Abs Add Clip Div Max Mean Min Mul Neg Reciprocal Sqrt Sub Sum")
# These operators only copy elements of their inputs, so they add no rounding error.
MOVERS = _names(
    "Concat DepthToSpace Dropout Expand Flatten Gather GatherElements GatherND Identity Pad Reshape Slice "
    "SpaceToDepth Split Squeeze Tile Transpose Trilu Unsqueeze Where"
)
SHAPE_READERS = _names("Shape Size")
CASTS = _names("Cast CastLike")
SOURCES = _names("Constant ConstantOfShape")
SUMS = _names("GlobalAveragePool ReduceMean ReduceSum")
MAXIMA = _names("GlobalMaxPool Max MaxPool ReduceMax")
MINIMA = _names("Min ReduceMin")
NORMS = _names(
    "GroupNormalization InstanceNormalization LayerNormalization LpNormalization LRN MeanVarianceNormalization "
    "RMSNormalization"
)
# The outputs of these operators are small for any input.
BOUNDED = NORMS | _names("Atan Cos Erf GRU Hardmax HardSigmoid Log LSTM Sigmoid Sign Sin Softmax Softsign Tanh")
# The outputs of these operators may be far larger than their inputs.
GROWING = _names("Cosh CumSum Exp Pow ReduceL1 ReduceL2 ReduceProd ReduceSum ReduceSumSquare Sinh Tan")
# These are step functions: a tiny rounding error in the input can change the output by a whole step.
STEPS = _names("Ceil Equal Floor Greater GreaterOrEqual Less LessOrEqual Mod Round")

# An operator that is not listed stays in FP32, so that a new or custom one is never given a type that it lacks.
LOWERABLE = (
    WEIGHTED
    | QUANTIZERS
    | ARITHMETIC
    | MOVERS
    | SUMS
    | MAXIMA
    | MINIMA
    | _names(
        "Attention AveragePool BatchNormalization Elu Erf Gelu GRU HardSigmoid HardSwish LeakyRelu LSTM Mish PRelu "
        "Relu Resize Selu Sigmoid Softmax Softsign Tanh ThresholdedRelu Upsample"
    )
)
NO_BF16_IN_TENSORRT = _names("ConvTranspose GRU HardSwish Mish")  # TensorRT's parser or builder fails.

# The indices of inputs that hold coordinates, counts or ratios. They stay float32 even in a 16-bit node.
_EXACT_OPERANDS = {
    "Dropout": (1,),
    "GridSample": (1,),
    "OneHot": (0, 1),
    "Range": (0, 1, 2),
    "Resize": (1, 2),
    "RoiAlign": (1,),
    "Upsample": (1,),
}
_TYPE_NAMES = {ir.DataType.FLOAT16: "tensor(float16)", ir.DataType.BFLOAT16: "tensor(bfloat16)"}


def operator(node: ir.Node) -> str:
    """Return the operator's name. A custom domain is prefixed, so that the name never matches a standard one."""
    return f"{node.domain}.{node.op_type}" if node.domain else node.op_type


def is_exact_operand(node: ir.Node, index: int) -> bool:
    return index in _EXACT_OPERANDS.get(operator(node), ())


def opset_of(model: ir.Model) -> int:
    return model.opset_imports.get("") or model.opset_imports.get("ai.onnx", 0)


@functools.cache
def schema(name: str, opset: int) -> onnx.defs.OpSchema | None:
    return onnx.defs.get_schema(name, opset) if onnx.defs.has(name, opset) else None


@functools.cache
def takes(name: str, opset: int, dtype: ir.DataType) -> bool:
    """Return whether the operator accepts data of type `dtype` in this opset."""
    found = schema(name, opset)
    return found is not None and any(_TYPE_NAMES[dtype] in formal.types for formal in found.inputs[:2])
