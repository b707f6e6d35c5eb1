"""What lowering to 16 bits needs to know about ONNX operators."""

import functools

import onnx
import onnx_ir as ir


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


WEIGHTED = _names("Conv ConvTranspose Einsum Gemm MatMul")
QUANTIZERS = _names("DequantizeLinear QuantizeLinear")
ARITHMETIC = _names("Abs Add Clip Div Max Mean Min Mul Neg Reciprocal Sqrt Sub Sum")
# Their results are elements of their operands, so they round nothing.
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
# Their results are small whatever they are given.
BOUNDED = NORMS | _names("Atan Cos Erf GRU Hardmax HardSigmoid Log LSTM Sigmoid Sign Sin Softmax Softsign Tanh")
# Their results may be far larger than their operands.
GROWING = _names("Cosh CumSum Exp Pow ReduceL1 ReduceL2 ReduceProd ReduceSum ReduceSumSquare Sinh Tan")
# Rounding an operand of these changes the answer by a whole step.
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
NO_BF16_IN_TENSORRT = _names("ConvTranspose GRU HardSwish Mish")  # its parser or its builder fails on them

# Coordinates, counts and ratios, by input index. They stay float32 also where the operator is lowered.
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
    """The operator's name, which for another domain's matches none of the standard ones."""
    return f"{node.domain}.{node.op_type}" if node.domain else node.op_type


def is_exact_operand(node: ir.Node, index: int) -> bool:
    return index in _EXACT_OPERANDS.get(operator(node), ())


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    return [attribute.as_graph() for attribute in node.attributes.values() if attribute.type == ir.AttributeType.GRAPH]


def opset_of(model: ir.Model) -> int:
    return model.opset_imports.get("") or model.opset_imports.get("ai.onnx", 0)


@functools.cache
def schema(name: str, opset: int) -> onnx.defs.OpSchema | None:
    return onnx.defs.get_schema(name, opset) if onnx.defs.has(name, opset) else None


@functools.cache
def takes(name: str, opset: int, dtype: ir.DataType) -> bool:
    """Whether the operator's data may be of `dtype` in this opset."""
    found = schema(name, opset)
    return found is not None and any(_TYPE_NAMES[dtype] in formal.types for formal in found.inputs[:2])
