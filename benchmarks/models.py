"""Models for the benchmarks of speed and memory, where the values of the weights do not matter."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper


def _model(nodes, first, last, weights):
    graph = helper.make_graph(nodes, "benchmark", [first], [last], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8).SerializeToString()


def _tensor(name, *shape):
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)


def write_resnet50(path):
    """ResNet-50 with batch norms folded, as exporters write it, and random weights."""
    random, nodes, weights = np.random.default_rng(0), [], []

    def weight(*shape):
        weights.append(numpy_helper.from_array(random.normal(0, 0.02, shape).astype(np.float32), f"w{len(weights)}"))
        return weights[-1].name

    def node(operator, *inputs, **attributes):
        nodes.append(helper.make_node(operator, inputs, [f"t{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    def conv(source, before, after, size, stride=1):
        parameters = weight(after, before, size, size), weight(after)
        return node("Conv", source, *parameters, strides=[stride] * 2, pads=[size // 2] * 4)

    last, channels = node("Relu", conv("input", 3, 64, 7, 2)), 64
    last = node("MaxPool", last, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            stride = 2 if block == 0 and width > 64 else 1
            inner = node("Relu", conv(node("Relu", conv(last, channels, width, 1)), width, width, 3, stride))
            skip = last if block else conv(last, channels, 4 * width, 1, stride)
            last, channels = node("Relu", node("Add", conv(inner, width, 4 * width, 1), skip)), 4 * width
    last = node("Gemm", node("Flatten", node("GlobalAveragePool", last)), weight(1000, 2048), weight(1000), transB=1)
    path.write_bytes(_model(nodes, _tensor("input", "batch", 3, 224, 224), _tensor(last, "batch", 1000), weights))
    return path


def write_products(folder, layers=9, width=8192):
    """A chain of products, with its weights in weights.bin. The defaults give 2.4 GB."""
    nodes, weights = [], []
    folder.mkdir(exist_ok=True)
    with (folder / "weights.bin").open("wb") as file:
        for index in range(layers):
            weight = TensorProto(name=f"w{index}", data_type=TensorProto.FLOAT, dims=[width, width])
            weight.data_location = TensorProto.EXTERNAL
            weight.external_data.add(key="location", value="weights.bin")
            weight.external_data.add(key="offset", value=str(file.tell()))
            np.random.default_rng(index).random((width, width), np.float32).tofile(file)
            weights.append(weight)
            nodes.append(helper.make_node("MatMul", [f"h{index}", weight.name], [f"h{index + 1}"]))
    (folder / "model.onnx").write_bytes(
        _model(nodes, _tensor("h0", 1, width), _tensor(f"h{layers}", 1, width), weights)
    )
    return folder / "model.onnx"


def write_chain(path, nodes, seed):
    """A chain of additions. Each seed gives other weights, and so another key."""
    random = np.random.default_rng(seed)
    weights = [numpy_helper.from_array(random.random(8, np.float32), f"w{index}") for index in range(nodes)]
    chain = [helper.make_node("Add", [f"h{index}", f"w{index}"], [f"h{index + 1}"]) for index in range(nodes)]
    path.write_bytes(_model(chain, _tensor("h0", 1, 8), _tensor(f"h{nodes}", 1, 8), weights))
    return path
