"""Deep and wide graphs. Work is counted in calls, which a busy machine does not change."""

import cProfile
import itertools
import pstats

import pytest
from onnx import TensorProto, helper

from tests.cache.graph.models import parse, save
from trtcache.graph.canonical import canonical_proto
from trtcache.graph.digest import digest_model
from trtcache.graph.model import Model
from trtcache.graph.summarise import summarise
from trtcache.keys.profiles import normalise_profiles
from trtcache.options import ShapeRange

ONE = "g (float[2] x) => (float[2] y)"


def chain(size):
    model = parse(ONE + "{}")
    for source, made in itertools.pairwise(["x", *map(str, range(size - 1)), "y"]):
        model.graph.node.add(op_type="Neg", input=[source], output=[made])
    return model


def many_inputs(size):
    model = parse("g () => (float[n] y) {}")
    model.graph.input.extend(helper.make_tensor_value_info(f"i{it}", TensorProto.FLOAT, ["n"]) for it in range(size))
    model.graph.node.add(op_type="Sum", input=[value.name for value in model.graph.input], output=["y"])
    return model


def wide_subgraph(size):
    outer = " ".join(f"a{it} = Neg(x)" for it in range(size))
    captured = ", ".join(f"a{it}" for it in range(size))
    return parse(f"{ONE} {{ {outer} y = If(x) <then_branch = t () => (r) {{ r = Sum({captured}) }}> }}")


def many_subgraphs(size):
    steps = " ".join(f"a{it + 1} = If(x) <then_branch = t () => (r) {{ r = Neg(a{it}) }}>" for it in range(size))
    return parse(f"{ONE} {{ a0 = Neg(x) {steps} y = Neg(a{size}) }}")


def diamonds(size):
    steps = " ".join(f"a{it + 1} = Add(a{it}, a{it})" for it in range(size))
    return parse(f"{ONE} {{ a0 = Neg(x) {steps} y = Neg(a{size}) }}")


def functions_in_their_own_domains(size):
    model = chain(size)
    for it, node in enumerate(model.graph.node):
        node.op_type, node.domain = "F", f"d{it}"
        model.opset_import.add(domain=f"d{it}", version=1)
        calls = [helper.make_node("G", [source], [made], domain=f"d{it}") for source, made in ("pq", "qr")]
        model.functions.add(name="F", domain=f"d{it}", input=["p"], output=["r"], node=calls)
        model.functions.add(name="G", domain=f"d{it}", input=["p"], output=["p"])
    return model


def prepare(path):
    model = Model(path)
    inputs = summarise(model, {}).inputs
    normalise_profiles([{spec.name: ShapeRange(min=[2], max=[2]) for spec in inputs}], inputs)
    canonical_proto(model, model.weights({}), {})


SHAPES = [chain, many_inputs, wide_subgraph, many_subgraphs, diamonds, functions_in_their_own_domains]


@pytest.mark.parametrize("make", SHAPES)
def test_work_grows_in_step_with_the_graph(make, tmp_path):
    calls = []
    for size in (100, 400):
        path = save(make(size), tmp_path, f"{size}.onnx")
        with cProfile.Profile() as profile:
            prepare(path)
        calls.append(pstats.Stats(profile).total_calls)
    assert calls[1] < 4.5 * calls[0]


def test_a_100_000_node_chain_is_hashed_to_its_end(tmp_path):
    model = Model(save(chain(100_000), tmp_path))
    assert len(model.main.graph.nodes) == 100_000
    assert (
        digest_model(model, model.weights({})).graph_hash
        == "d569a10454c2f7e8dde308cfb068f9453972cbdf26081857ed87641e6aa99195"
    )
