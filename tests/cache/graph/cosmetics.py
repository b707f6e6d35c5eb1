"""Changes that must not count. Each alters a model in place, and may write files beside it."""

from collections import defaultdict

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from tests.cache.graph.generated import OPSETS, bodies, copy_of, dense_weights, graphs, nodes, rename, rows, tensors
from tests.cache.graph.models import make_external


def _shuffle(items, rng):
    shuffled = [copy_of(item) for item in rng.sample(list(items), len(items))]
    del items[:]
    items.extend(shuffled)


def producer(model, rng, folder):
    model.producer_name, model.producer_version, model.domain, model.model_version = "other", "9", "org.other", 7


def doc_strings(model, rng, folder):
    attributes = [attribute for node in nodes(model) for attribute in node.attribute]
    for item in [model, *bodies(model), *nodes(model), *attributes, *tensors(model), *model.graph.input]:
        item.doc_string = "remark" * rng.choice([1, 300])


def metadata(model, rng, folder):
    for item in [model, *bodies(model), *nodes(model), *tensors(model), *model.graph.output]:
        item.metadata_props.add(key="source", value=str(rng.random()))


def graph_names(model, rng, folder):
    for graph in graphs(model):
        graph.name = str(rng.random())


def node_names(model, rng, folder):
    for node in nodes(model):
        node.name = rng.choice(["", "same", f"/層/{rng.random()}"])


def tensor_names(model, rng, folder):
    names = defaultdict(lambda: f"t:{rng.random()}")
    names.update({value.name: value.name for value in [*model.graph.input, *model.graph.output]})
    rename(model, names.__getitem__)


def node_order(model, rng, folder):
    for body in reversed(bodies(model)):
        _shuffle(body.node, rng)


def attribute_order(model, rng, folder):
    for node in reversed(nodes(model)):
        node.attribute.reverse()


def initializer_order(model, rng, folder):
    for graph in graphs(model):
        graph.initializer.reverse()
        _shuffle(graph.sparse_initializer, rng)


def function_and_opset_order(model, rng, folder):
    model.functions.reverse()
    model.opset_import.reverse()


def symbol_names(model, rng, folder):
    for graph in graphs(model):
        for value in [*graph.input, *graph.output]:
            for dim in value.type.tensor_type.shape.dim:
                if dim.dim_param:
                    dim.dim_param = f"other_{dim.dim_param}"


def value_info(model, rng, folder):
    for body in bodies(model):
        body.value_info.extend(rows(node.output[0]) for node in body.node if node.op_type != "Constant")


def dead_nodes(model, rng, folder):
    for body in bodies(model):
        source, dead = rng.choice(body.node).output[0], f"dead{rng.random()}"
        body.node.extend([helper.make_node("Det", [source], [dead]), helper.make_node("Nope", [dead], [dead + "2"])])


def unused_weights(model, rng, folder):
    for graph in graphs(model):
        graph.initializer.append(numpy_helper.from_array(np.ones(rng.choice([1, 999])), f"unused{rng.random()}"))


def unused_function_and_opset(model, rng, folder):
    model.functions.append(
        helper.make_function("local", "Idle", ["a"], ["b"], [helper.make_node("Neg", ["a"], ["b"])], OPSETS)
    )
    model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 3))


def initializers_as_inputs(model, rng, folder):
    for tensor in model.graph.initializer:
        model.graph.input.insert(0, helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))


def initializers_as_constant_nodes(model, rng, folder):
    listed = {value.name for value in model.graph.input}
    for graph in graphs(model):
        for tensor in [tensor for tensor in graph.initializer if tensor.name not in listed]:
            graph.node.insert(0, helper.make_node("Constant", [], [tensor.name], value=tensor))
            graph.initializer.remove(tensor)


def spelled_out_domain(model, rng, folder):
    for node in nodes(model):
        node.domain = node.domain or "ai.onnx"


def typed_fields(model, rng, folder):
    for tensor in tensors(model):
        if tensor.raw_data:
            values = numpy_helper.to_array(tensor)
            tensor.CopyFrom(helper.make_tensor(tensor.name, tensor.data_type, tensor.dims, values))


def one_external_file(model, rng, folder):
    data = bytearray()
    for tensor in rng.sample(tensors(model), len(tensors(model))):
        if tensor.data_location != TensorProto.EXTERNAL:
            data += rng.randbytes(rng.randrange(100))
            data += make_external(tensor, "all.data", len(data))
    (folder / "all.data").write_bytes(data)


def file_per_weight(model, rng, folder):
    (folder / "weights").mkdir()
    for number, tensor in enumerate(dense_weights(model)):
        if tensor.data_location != TensorProto.EXTERNAL and (number == 0 or rng.random() < 0.5):
            (folder / "weights" / str(number)).write_bytes(make_external(tensor, f"./weights/{number}"))


COSMETICS = [
    *(producer, doc_strings, metadata, graph_names, node_names, tensor_names, symbol_names, value_info),
    *(node_order, attribute_order, initializer_order, function_and_opset_order, spelled_out_domain),
    *(dead_nodes, unused_weights, unused_function_and_opset, initializers_as_inputs, initializers_as_constant_nodes),
    *(typed_fields, one_external_file, file_per_weight),
]
