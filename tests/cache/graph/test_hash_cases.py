"""Pairs of models that a simpler hash would get wrong."""

import os
import subprocess
import sys

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

from tests.cache.graph.models import (
    FUNCTION,
    affine,
    every_feature,
    hash_of,
    make_external,
    parse,
    ramp,
    save,
    summary_of,
)
from trtcache.graph.skeleton import INLINE_BYTES, set_external_data
from trtcache.graph.summarise import graph_hash


def body(text, declared=""):
    return parse(f"g (float[2] x, bool flag) => (float[2] y) {declared} {{ {text} }}")


def branches(text):
    return f"y = If(flag) <then_branch = t () => (float[2] r) {{ {text} }}, else_branch = e () => (s) {{ s = Neg(a) }}>"


NOISE = "RandomNormal <shape = [2]> ()"
DIFFERENT = {
    "one random value or two": (f"a = {NOISE} y = Sub(a, a)", f"a = {NOISE} b = {NOISE} y = Sub(a, b)"),
    "a random value captured or made anew": (
        f"a = {NOISE}" + branches("r = Abs(a)"),
        f"a = {NOISE}" + branches(f"b = {NOISE} r = Abs(b)"),
    ),
    "a name captured or shadowed": (
        "a = Relu(x)" + branches("b = Tanh(x) r = Add(a, b)"),
        "a = Relu(x)" + branches("a = Tanh(x) r = Add(a, a)"),
    ),
    "which output is used": ("a, b = acme.Two(x) y = Neg(a)", "a, b = acme.Two(x) y = Neg(b)"),
    "how many outputs share the input": ("y, b = Split(x)", "y, b, c = Split(x)"),
    "which operand is left out": ("y = Clip(x, x)", "y = Clip(x, , x)"),
    "where strings are cut": ('y = acme.Op <s = ["ab", "c"]> (x)', 'y = acme.Op <s = ["a", "bc"]> (x)'),
    "an int or a list of one": ("y = acme.Op <v = 1> (x)", "y = acme.Op <v = [1]> (x)"),
    "an int or a float of zero": ("y = acme.Op <v = 0> (x)", "y = acme.Op <v = 0.0> (x)"),
    "the sign of zero": ("y = Constant <value_float = 0.0> ()", "y = Constant <value_float = -0.0> ()"),
    "a scalar or a vector of one": ("y = Constant <value_int = 1> ()", "y = Constant <value_ints = [1]> ()"),
    "a tensor attribute": (
        "y = ConstantOfShape <value = float[1] {1}> (x)",
        "y = ConstantOfShape <value = float[1] {2}> (x)",
    ),
}


@pytest.mark.parametrize("case", DIFFERENT)
def test_it_counts(case):
    one, other = DIFFERENT[case]
    assert hash_of(body(one)) != hash_of(body(other))


def test_add_over_other_sizes_under_one_graph_name():
    one, other = (parse(f"main_graph (float[{n}, {n}] x) => (float[{n}, {n}] y) {{ y = Add(x, x) }}") for n in (3, 4))
    assert hash_of(one) != hash_of(other)


def test_value_info_counts_only_for_a_custom_operator():
    def hashes(operator):
        return {hash_of(body(f"a = {operator}(x) y = Neg(a)", it)) for it in ("", "<float[2] a>", "<float16[2] a>")}

    assert (len(hashes("acme.Op")), len(hashes("Relu"))) == (3, 1)


def test_a_default_of_a_function_counts():
    def with_default(slope):
        function = f"{FUNCTION} F <slope: float = {slope}> (p) => (q) {{ q = Elu <alpha: float = @slope> (p) }}"
        return parse("g (float[2] x) => (float[2] y) { y = local.F(x) }" + function)

    assert hash_of(with_default(0.5)) != hash_of(with_default(0.25))


def test_a_string_constant_counts_to_its_last_byte():
    def with_text(text):
        model = body('y = Constant <value_strings = ["a"]> ()')
        model.graph.node[0].attribute[0].strings[0] = text
        return model

    assert hash_of(with_text(b"a")) != hash_of(with_text(b"a\0"))


def test_a_tensor_in_the_wrong_member_of_an_attribute_counts():
    model = body("y = ConstantOfShape <value = float[1] {1}> (x)")
    right = hash_of(model)
    attribute = model.graph.node[0].attribute[0]
    attribute.tensors.append(attribute.t)
    attribute.ClearField("t")
    assert hash_of(model) != right


def test_every_form_of_a_constant_is_one_weight():
    forms = [
        body(f"w = Constant <{it}> () y = Add(x, w)") for it in ("value_floats = [1.0, 2.0]", "value = float[2] {1, 2}")
    ]
    forms.append(body("y = Add(x, w)", "<float[2] w = {1, 2}>"))
    assert len(set(map(hash_of, forms))) == 1


def test_every_spelling_of_an_unknown_size_is_one():
    def with_size(size):
        model = affine()
        model.graph.input[0].CopyFrom(helper.make_tensor_value_info("x", TensorProto.FLOAT, [size]))
        return model

    assert len({hash_of(with_size(size)) for size in (None, -1, "", "n")}) == 1


@pytest.mark.parametrize("size", [3, INLINE_BYTES // 4, INLINE_BYTES // 4 + 1, 3 * INLINE_BYTES])
@pytest.mark.parametrize(
    "name", ["FLOAT", "DOUBLE", "FLOAT16", "BFLOAT16", "INT4", "INT8", "INT64", "UINT32", "BOOL", "COMPLEX64"]
)
def test_typed_fields_equal_raw_data(name, size):
    element = TensorProto.DataType.Value(name)
    values = (np.arange(size) % 7).astype(helper.tensor_dtype_to_np_dtype(element))
    raw, typed = affine(), affine()
    raw.graph.initializer[0].CopyFrom(numpy_helper.from_array(values, "w"))
    typed.graph.initializer[0].CopyFrom(helper.make_tensor("w", element, [size], values))
    assert hash_of(raw) == hash_of(typed) != hash_of(affine())


def test_identical_model_files_with_other_external_weights(tmp_path):
    model = affine()
    (tmp_path / "w.bin").write_bytes(make_external(model.graph.initializer[0], "w.bin"))
    (tmp_path / "tuned.bin").write_bytes((ramp(4) + 1).tobytes())
    path = save(model, tmp_path)
    assert graph_hash(path) == hash_of(affine()) != graph_hash(path, {"w.bin": tmp_path / "tuned.bin"})


def test_a_byte_past_two_gigabytes_counts(tmp_path):
    size = 2**31 + 4096
    model = affine()
    weight = model.graph.initializer[0]
    weight.ClearField("raw_data")
    weight.dims[0] = size // 4
    set_external_data(weight, "w.bin", 0, size)
    path = save(model, tmp_path)
    with (tmp_path / "w.bin").open("wb", buffering=0) as file:
        file.truncate(size)  # a hole, which takes no disk
        before = graph_hash(path)
        file.seek(size - 100)
        file.write(b"\1")
        after = graph_hash(path)
        file.truncate(0)
    assert before != after


def test_inner_names_have_digests_of_their_own():
    plain, tensor, node = (
        summary_of(body(text))
        for text in ("a = Relu(x) y = Neg(a)", "b = Relu(x) y = Neg(b)", "[named] a = Relu(x) y = Neg(a)")
    )
    assert plain.graph_hash == tensor.graph_hash == node.graph_hash
    assert plain.tensor_names == node.tensor_names != tensor.tensor_names
    assert plain.node_names == tensor.node_names != node.node_names


def test_another_hash_seed_gives_the_same_hash(tmp_path):
    path = save(every_feature(), tmp_path)
    code = "import sys, pathlib, trtcache.graph.summarise as s; print(s.graph_hash(pathlib.Path(sys.argv[1])))"
    for seed in ("1", "2"):
        printed = subprocess.check_output([sys.executable, "-c", code, path], env=os.environ | {"PYTHONHASHSEED": seed})
        assert printed.decode().strip() == graph_hash(path)
