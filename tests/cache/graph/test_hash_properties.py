"""What counts and what does not, on generated graphs."""

import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import TensorProto

from tests.cache.graph import cosmetics
from tests.cache.graph.generated import (
    constants_in,
    copy_of,
    dense_weights,
    examples,
    graphs,
    models,
    nodes,
    randoms,
    rename,
)
from tests.cache.graph.models import save
from trtcache.graph.summarise import graph_hash


def hash_after(model, changes, rng):
    model = copy_of(model)
    with tempfile.TemporaryDirectory() as folder:
        for change in changes:
            change(model, rng, Path(folder))
        return graph_hash(save(model, folder, f"{rng.random()}.onnx"))


@examples(5)
@given(models(), randoms)
def test_no_cosmetic_change_counts_alone(model, rng):
    expected = hash_after(model, [], rng)
    assert [it.__name__ for it in cosmetics.COSMETICS if hash_after(model, [it], rng) != expected] == []


@examples(15)
@given(models(), st.permutations(cosmetics.COSMETICS), randoms)
def test_all_cosmetic_changes_together_do_not_count(model, changes, rng):
    assert hash_after(model, changes, rng) == hash_after(model, [], rng)


def flip_a_bit(tensors, rng):
    tensor = rng.choice(list(tensors))
    data = bytearray(tensor.raw_data)
    data[rng.randrange(len(data) // 4) * 4] ^= 1
    tensor.raw_data = bytes(data)


def swap(items):
    first = copy_of(items[0])
    items[0].CopyFrom(items[1])
    items[1].CopyFrom(first)


def operator(model, rng):
    rng.choice(nodes(model, "Add", "Sub")).op_type = "Mul"


def domain(model, rng):
    rng.choice(nodes(model, "Add", "Sub")).domain = "local"


def opset_version(model, rng):
    rng.choice(model.opset_import).version += 1


def attribute_value(model, rng):
    rng.choice(rng.choice(nodes(model, "HardSigmoid")).attribute).f += 0.001


def attribute_name(model, rng):
    alpha, beta = rng.choice(nodes(model, "HardSigmoid")).attribute
    alpha.name, beta.name = beta.name, alpha.name


def attribute_left_out(model, rng):
    rng.choice(nodes(model, "HardSigmoid")).attribute.pop()


def operand_order(model, rng):
    rng.choice(nodes(model, "Sub")).input.reverse()


def edge(model, rng):
    node = rng.choice([node for node in model.graph.node if node.op_type == "Sub"])
    node.input[0] = node.input[1]


def captured_tensor(model, rng):
    node = rng.choice(graphs(model)[1:]).node[0]
    node.input[0] = "z" if node.input[0] == "x" else "x"


def branches(model, rng):
    one, other = rng.choice(nodes(model, "If")).attribute
    one.name, other.name = other.name, one.name


def trip_count(model, rng):
    rng.choice([it for node in nodes(model, "Constant") for it in node.attribute if it.name == "value_int"]).i += 1


def function_body(model, rng):
    rng.choice(model.functions).node[-1].op_type = "LeakyRelu"


def function_parameter_order(model, rng):
    rng.choice(model.functions).input.reverse()


def function_opset(model, rng):
    rng.choice(model.functions).opset_import[0].version += 1


def function_attribute_reference(model, rng):
    rng.choice(model.functions).node[-1].attribute[0].ref_attr_name = "other"


def function_argument(model, rng):
    rng.choice([node for node in nodes(model) if node.domain]).attribute[0].f += 1


def small_weight(model, rng):
    flip_a_bit((tensor for tensor in model.graph.initializer if tensor.dims == [1]), rng)


def large_weight(model, rng):
    flip_a_bit((tensor for tensor in model.graph.initializer if tensor.dims != [1]), rng)


def constant_node(model, rng):
    flip_a_bit(constants_in([model.graph]), rng)


def subgraph_weight(model, rng):
    flip_a_bit(rng.choice(graphs(model)[1:]).initializer, rng)


def function_weight(model, rng):
    flip_a_bit(constants_in(model.functions), rng)


def sparse_value(model, rng):
    flip_a_bit((weight.values for weight in model.graph.sparse_initializer), rng)


def sparse_index(model, rng):
    flip_a_bit((weight.indices for weight in model.graph.sparse_initializer), rng)


def sparse_shape(model, rng):
    rng.choice(model.graph.sparse_initializer).dims[0] += 1


def weight_type(model, rng):
    rng.choice(dense_weights(model)).data_type = TensorProto.INT32


def weight_shape(model, rng):
    rng.choice(dense_weights(model)).dims.append(1)


def input_name(model, rng):
    rename(model, lambda name: "renamed" if name == "x" else name)


def output_name(model, rng):
    rename(model, lambda name: "renamed" if name == "y" else name)


def input_order(model, rng):
    swap(model.graph.input)


def output_order(model, rng):
    swap(model.graph.output)


def unused_input(model, rng):
    model.graph.input.add(name="extra", type=model.graph.input[0].type)


def interface_type(model, rng):
    return rng.choice([*model.graph.input[:2], *model.graph.output]).type.tensor_type


def element_type(model, rng):
    interface_type(model, rng).elem_type = TensorProto.FLOAT16


def fixed_size(model, rng):
    interface_type(model, rng).shape.dim[1].dim_value += 1


def size_made_fixed(model, rng):
    interface_type(model, rng).shape.dim[0].dim_value = rng.choice([0, 1])


def shape_left_out(model, rng):
    interface_type(model, rng).ClearField("shape")


def equal_symbols(model, rng):
    interface_type(model, rng).shape.dim[0].dim_param = rng.choice(["", "other"])


CHANGES = [
    *(operator, domain, opset_version, attribute_value, attribute_name, attribute_left_out, operand_order, edge),
    *(captured_tensor, branches, trip_count),
    *(function_body, function_parameter_order, function_opset, function_attribute_reference, function_argument),
    *(small_weight, large_weight, constant_node, subgraph_weight, function_weight, weight_type, weight_shape),
    *(sparse_value, sparse_index, sparse_shape),
    *(input_name, output_name, input_order, output_order, unused_input),
    *(element_type, fixed_size, size_made_fixed, shape_left_out, equal_symbols),
]


@pytest.mark.parametrize("storage", [cosmetics.producer, cosmetics.typed_fields, cosmetics.one_external_file])
@examples(2)
@given(model=models(), rng=randoms)
def test_each_real_change_counts_however_weights_are_stored(storage, model, rng):
    original = hash_after(model, [storage], rng)
    for change in CHANGES:
        changed = copy_of(model)
        change(changed, rng)
        assert hash_after(changed, [storage], rng) != original, change.__name__
