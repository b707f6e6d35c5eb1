"""Small hand-built models, and ways to save and open them."""

import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from trtcache.graph.locations import files_beside
from trtcache.graph.model import Model
from trtcache.graph.skeleton import set_external_data
from trtcache.graph.summarise import graph_hash, summarise

HEADER = '<ir_version: 10, opset_import: ["": 21, "local": 1, "acme": 1, "com.microsoft": 1]>'
FUNCTION = '<domain: "local", opset_import: ["": 21, "local": 1]>'


def parse(text, **weights):
    model = onnx.parser.parse_model(HEADER + text)
    model.graph.initializer.extend(numpy_helper.from_array(value, name) for name, value in weights.items())
    return model


def ramp(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape) / 8


def affine(size=4):
    return parse(f"g (float[{size}] x) => (float[{size}] y) {{ y = Add(x, w) }}", w=ramp(size))


def sparse(name, values, indices, shape):
    values = numpy_helper.from_array(np.float32(values), name)
    return helper.make_sparse_tensor(values, numpy_helper.from_array(np.asarray(indices)), shape)


def make_external(tensor, location, offset=0):
    """Point the tensor at a file, and return the bytes that belong there."""
    data = numpy_helper.to_array(tensor).tobytes()
    for field in ("raw_data", "float_data", "int32_data", "int64_data"):
        tensor.ClearField(field)
    set_external_data(tensor, location, offset, len(data))
    return data


def save(model, folder, name="model.onnx"):
    path = Path(folder) / name
    path.write_bytes(model if isinstance(model, bytes) else model.SerializeToString())
    return path


def summary_at(path):
    model = Model(path)
    return summarise(model, files_beside(path, model.locations))


def summary_of(model):
    with tempfile.TemporaryDirectory() as folder:
        return summary_at(save(model, folder))


def hash_of(model):
    with tempfile.TemporaryDirectory() as folder:
        return graph_hash(save(model, folder))


def every_feature():
    """Captures, a loop, a function, a custom operator and each kind of weight. Its hash is pinned."""
    model = parse(
        f"""
        g (float[batch, 4] x, float[batch, 4] other, bool flag) => (float[batch, 4] y, float[?, 300] wide)
            <float[batch, 4] custom> {{
            half = Constant <value_float = 0.5> ()
            trips = Constant <value = int64 {{2}}> ()
            scaled = local.Leak <slope = 0.25> (x)
            picked = If (flag) <
                then_branch = yes () => (float[batch, 4] a) {{ a = Mul(scaled, half) }},
                else_branch = no () => (float[batch, 4] b) {{ b = Add(other, few) }}>
            looped = Loop (trips, , picked) <
                body = step (int64 i, bool go, float[batch, 4] sum) => (bool more, float[batch, 4] next) {{
                    more = Identity(go)
                    next = Add(sum, small)
                }}>
            custom = acme.Blur <mode = "box", sizes = [1, 2], gains = [0.5]> (looped)
            y = Relu(custom)
            wide = MatMul(y, large)
        }}
        {FUNCTION}
        Leak <slope: float = 0.5> (p) => (q) {{ q = LeakyRelu <alpha: float = @slope> (p) }}
        """,
        small=ramp(4),
        large=ramp(4, 300),
    )
    model.graph.sparse_initializer.append(sparse("few", [1, 2], np.int64([0, 3]), [4]))
    return model


def quantized(zero_point=np.int8(0)):  # noqa: B008
    return parse(
        """g (float[1, 4] x) => (float[1, 4] y) {
            [quantize] q = QuantizeLinear(x, scale, zero)
            [restore] y = DequantizeLinear(q, scale, zero)
        }""",
        scale=np.array(0.125, np.float32),
        zero=np.array(zero_point),
    )
