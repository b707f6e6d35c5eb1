"""The form that is built: it computes what the upload does, and holds nothing that the hash leaves out."""

import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import TensorProto, numpy_helper

from tests.cache.graph import cosmetics
from tests.cache.graph.generated import WIDTH, copy_of, examples, graphs, models, nodes, randoms, rename, tensors
from tests.cache.graph.models import FUNCTION, affine, every_feature, parse, ramp, save, sparse
from trtcache.errors import InvalidModelError
from trtcache.graph.canonical import canonical_proto
from trtcache.graph.locations import files_beside
from trtcache.graph.model import Model
from trtcache.graph.skeleton import MODEL_FILE
from trtcache.graph.summarise import graph_hash
from trtcache_service.build.model.normalise import normalised


def canonical_at(path):
    model = Model(path)
    locations = {location: location for location in model.locations} | {MODEL_FILE: path.name}
    return canonical_proto(model, model.weights(files_beside(path, model.locations)), locations)


def with_weights_inline(proto, folder):
    for tensor in tensors(proto):
        if tensor.data_location == TensorProto.EXTERNAL:
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor, str(folder)), tensor.name))
    return proto


def as_built(path):
    loaded, _ = normalised(canonical_at(path))
    return with_weights_inline(ir.serde.serialize_model(loaded), path.parent)


def run(proto, feed):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(proto.SerializeToString(), options, providers=["CPUExecutionProvider"])
    return {it.name: value.tolist() for it, value in zip(session.get_outputs(), session.run(None, feed), strict=True)}


def disguised(model, changes, rng, folder):
    model = copy_of(model)
    for change in changes:
        change(model, rng, Path(folder))
    return save(model, folder)


@examples(8)
@given(models(), st.permutations(cosmetics.COSMETICS), st.integers(0, len(cosmetics.COSMETICS)), randoms)
def test_it_computes_what_the_upload_does(model, changes, count, rng):
    with tempfile.TemporaryDirectory() as folder:
        path = disguised(model, changes[:count], rng, folder)
        canonical, built = with_weights_inline(canonical_at(path), folder), as_built(path)
    onnx.checker.check_model(built)
    assert not built.functions
    for node in nodes(canonical):
        node.name = ""  # ONNX Runtime refuses equal ones, which only the loader's passes tell apart
    x, z = np.random.default_rng(0).normal(size=(2, 2, WIDTH)).astype(np.float32)
    for flag in (True, False):
        feed = {"x": x, "z": z, "flag": np.array(flag)}
        assert run(canonical, feed) == run(built, feed) == run(model, feed)


def nameless_form(path):
    proto = with_weights_inline(canonical_at(path), path.parent)
    names = defaultdict(lambda: str(len(names)))
    rename(proto, names.__getitem__)
    for node in nodes(proto):
        node.name = ""
    for tensor in tensors(proto):
        tensor.name = ""
    for value in [value for graph in graphs(proto) for value in [*graph.input, *graph.output]]:
        for dim in filter(lambda dim: dim.dim_param, value.type.tensor_type.shape.dim):
            dim.dim_param = names[dim.dim_param]
    return proto.SerializeToString()


@examples(8)
@given(models(), st.permutations(cosmetics.COSMETICS), randoms)
def test_equal_hashes_give_one_form_up_to_names(model, changes, rng):
    with tempfile.TemporaryDirectory() as folder:
        plain, other = save(model, folder, "plain.onnx"), disguised(model, changes, rng, folder)
        assert graph_hash(plain) == graph_hash(other)
        assert nameless_form(plain) == nameless_form(other)


TWO = "g (float[2] x) => (float[2] y, float[2] z)"
CALL = f"{TWO} {{ y, z = local.F(x) }}"
SAME, NEGATED = [1, 2], [-1, -2]
AWKWARD = {
    "a function hands back its input": (f"{CALL} {FUNCTION} F (p) => (p, q) {{ q = Neg(p) }}", SAME, NEGATED),
    "a function has one value as two outputs": (
        f"{CALL} {FUNCTION} F (p) => (output_0, output_0) {{ output_0 = Neg(p) }}",
        NEGATED,
        NEGATED,
    ),
    "a function hands back an output": (
        f"{TWO} {{ z = Neg(x) y = local.F(z) }} {FUNCTION} F (p) => (p) {{ q = Neg(p) }}",
        NEGATED,
        NEGATED,
    ),
    "a function has an older opset": (
        CALL + '<domain: "local", opset_import: ["": 18]> F (p) => (r, q) { q = Neg(p) r = Abs(p) }',
        SAME,
        NEGATED,
    ),
    "a function uses its caller's names": (
        f"{CALL} {FUNCTION} F (y) => (x, q) {{ z = Neg(y) x = Neg(z) q = Mul(z, x) }}",
        SAME,
        [-1, -4],
    ),
    "a function calls another": (
        f"{TWO} {{ y = local.F(x) z = local.G(y) }} {FUNCTION} F (p) => (q) {{ a = local.G(p) q = local.G(a) }}"
        f"{FUNCTION} G (p) => (q) {{ q = Neg(p) }}",
        SAME,
        NEGATED,
    ),
    "a function's attribute takes its default": (
        f"{TWO} {{ y = local.F(x) z = local.F <by = [4.0]> (x) }} {FUNCTION} F <by: floats = [3.0]> (p) => (q)"
        "{ k = Constant <value_floats: floats = @by> () q = Mul(p, k) }",
        [3, 6],
        [4, 8],
    ),
    "outputs are constants": (
        f"""{TWO} {{
            y = Constant <value_floats = [3.0, 4.0]> ()
            yes = Constant <value = bool {{1}}> ()
            z = If(yes) <then_branch = t () => (float[2] a) {{ a = Constant <value_floats = [5.0, 6.0]> () }},
                         else_branch = e () => (float[2] b) {{ b = Neg(x) }}>
        }}""",
        [3, 4],
        [5, 6],
    ),
    "a subgraph reuses an outer name": (
        f"""{TWO} {{
            a = Neg(x)
            yes = Constant <value = bool {{1}}> ()
            y = If(yes) <then_branch = t () => (float[2] r) {{ a = Add(x, x) r = Neg(a) }},
                         else_branch = e () => (float[2] r) {{ r = Abs(a) }}>
            z = Identity(a)
        }}""",
        [-2, -4],
        NEGATED,
    ),
}


@pytest.mark.parametrize("case", AWKWARD)
def test_the_interface_and_the_values_are_kept(case, tmp_path):
    text, y, z = AWKWARD[case]
    assert run(as_built(save(parse(text), tmp_path)), {"x": np.float32(SAME)}) == {"y": y, "z": z}


def test_a_function_keeps_its_opset_where_an_operator_has_changed(tmp_path):
    text = 'g (float[2] x) => (float[2] y) { y = local.F(x) } <domain: "local", opset_import: ["": 11]>'
    proto = canonical_at(save(parse(text + "F (p) => (q) { q = Softmax(p) }"), tmp_path))
    assert proto.functions[0].opset_import[0].version == 11


def test_dead_nodes_weights_and_value_info_are_dropped(tmp_path):
    text = "g (float[4] x, float[4] w) => (float[4] y) <int8[9] a> { d = Det(idle) y = Neg(a) a = Add(x, w) }"
    graph = canonical_at(save(parse(text, w=ramp(4), idle=ramp(2, 2)), tmp_path)).graph
    assert [node.op_type for node in graph.node] == ["Add", "Neg"]
    assert [[it.name for it in part] for part in (graph.input, graph.initializer, graph.value_info)] == [
        ["x"],
        ["w"],
        [],
    ]


def test_large_weights_stay_in_the_file_and_custom_types_are_kept(tmp_path):
    graph = canonical_at(save(every_feature(), tmp_path)).graph
    assert [it.name for it in graph.initializer if it.data_location == TensorProto.EXTERNAL] == ["large"]
    assert [value.name for value in graph.value_info] == ["custom"]


def densified(folder, values, indices, shape):
    model = affine()
    del model.graph.initializer[:]
    model.graph.sparse_initializer.append(sparse("w", values, indices, shape))
    graph = canonical_at(save(model, folder)).graph
    assert not graph.sparse_initializer
    return numpy_helper.to_array(graph.initializer[0]).tolist()


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]])
def test_sparse_weights_become_dense(indices, tmp_path):
    assert densified(tmp_path, [7, 8], indices, [2, 3]) == [[0, 7, 0], [0, 0, 8]]


def test_a_sparse_weight_with_no_values_is_zero(tmp_path):
    assert densified(tmp_path, [], np.int64([]), [2]) == [0, 0]


@pytest.mark.parametrize(
    "indices", [[1, 6], [-1, 2], [[0, -1], [1, 2]], [[0, 3], [1, 2]], [[0], [1]], [1], [1, 2, 3], [0.5, np.nan]]
)
def test_sparse_indices_that_do_not_fit_are_refused(indices, tmp_path):
    with pytest.raises(InvalidModelError, match="sparse weight 'w' is damaged"):
        densified(tmp_path, [7, 8], indices, [2, 3])


def test_a_sparse_weight_too_large_to_be_dense_is_refused(tmp_path):
    with pytest.raises(InvalidModelError, match="Store them dense"):
        densified(tmp_path, [7], [1], [2**20, 2**20])
