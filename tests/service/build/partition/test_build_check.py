"""Trial builds find the nodes that parse but cannot be built, and blame no others."""

import numpy as np
import pytest

from tests.service.build.partition.helpers import analysed, layout, loaded, parsed, saved_parts, support_of
from trtcache_service.build.partition.analysis import analysis_of
from trtcache_service.build.partition.build_check import first_failing
from trtcache_service.build.tensorrt import messages
from trtcache_service.build.tensorrt.trials import Trials

WEIGHTS = {
    "many": np.int64([5000]),
    "few": np.int64([5]),
    "bytes": np.int8([1]),
    "boxes": np.ones((1, 8, 4), np.float32),
    "scores": np.ones((1, 1, 8), np.float32),
}


def _unsupported(analysis):
    return {fault.node for fault in analysis.unsupported}


@pytest.mark.parametrize("count", [1, 2, 3, 8, 21])
def test_the_first_failure_is_found(count):
    for first in range(count):
        asked = []
        assert first_failing(count, lambda at, first=first, asked=asked: asked.append(at) or at >= first) == first
        assert max(asked, default=0) <= 2 * first + 1


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        ("s, j = TopK(a, few)  t, i = TopK(a, many)  y = Concat<axis=1>(s, t)", {"T"}),
        ("c = Cast<to=3>(a)  s = Add(c, c)  t = Add(s, bytes)  y = Cast<to=1>(t)", {"T"}),
        ("c = Cast<to=17>(a)  y = Cast<to=1>(c)", {"C"}),
        ("k = NonMaxSuppression(boxes, scores, few)  c = Cast<to=1>(k)  s = ReduceSum(c)  y = Add(a, s)", {"K"}),
        ("t, i = TopK(a, many)  c = Cast<to=3>(t)  u = Add(c, bytes)  f = Cast<to=1>(u)  y = Det(f)", {"T", "U", "Y"}),
        (
            "y = If(flag) <then_branch = t () => (float[?,?] o) { n = Neg(a)  o, i = TopK(n, many) },"
            " else_branch = e () => (float[?,?] p) { p = Neg(a) }>",
            {"Y", "O"},
        ),
    ],
)
@pytest.mark.parametrize("rows", ["5000", "n"])
def test_the_nodes_at_fault_are_found(tmp_path, rows, nodes, expected):
    proto = parsed(f"(float[{rows},6000] x, bool flag) => (float[?,?] y) {{ a = Relu(x)  {nodes} }}", 19, **WEIGHTS)
    assert _unsupported(analysed(proto, tmp_path)) == expected


def test_a_second_fault_behind_one_of_the_parser_is_partitioned_out_too(tmp_path):
    text = "(float[6000,2,2] x) => (float[?] y) {d = Det(x)  a = Abs(d)  t, i = TopK(a, many)  y = Neg(t)}"
    assert layout(saved_parts(parsed(text, **WEIGHTS), tmp_path, min_nodes=1)) == "(D) | A | (T) | Y"


@pytest.mark.parametrize(
    "nodes",
    [
        "c = Conv(x, w)  y = Relu(c)",
        "r = Reshape(x, odd)  y = Relu(r)",
        "y = ScatterElements(x, places, w)",
        "y = Reshape(x, shape)",
    ],
)
def test_made_up_sizes_are_never_a_nodes_fault(tmp_path, nodes):
    weights = {"w": (2, 3, 1, 1), "odd": np.int64([7, -1]), "places": np.zeros((2, 3, 1, 1), np.int64)}
    proto = parsed(f"(float[n,c,h,w] x, int64[2] shape) => (float[?] y) {{ {nodes} }}", **weights)
    assert analysed(proto, tmp_path).supported


def test_a_fault_behind_sizes_that_do_not_fit_is_still_found(tmp_path):
    text = "(float[n,c,8,1000] x) => (float[?] y) {c = Conv(x, w)  f = Flatten(c)  y, i = TopK(f, many)}"
    assert _unsupported(analysed(parsed(text, w=(2, 3, 1, 1), **WEIGHTS), tmp_path)) == {"Y"}


def test_repeated_blocks_are_built_once(tmp_path, monkeypatch):
    block = "q{0} = MatMul(t{0}, w{0})  a{0} = Attention(q{0}, t{0}, t{0})  t{1} = Tanh(a{0})"
    body = " ".join(block.format(n, n + 1) for n in range(40))
    weights = {f"w{n}": (64, 64) for n in range(40)}
    proto = parsed(f"(float[1,2,s,64] t0) => (float[?] t40) {{ {body} }}", 23, **weights)
    build, sizes = Trials.build, []
    monkeypatch.setattr(Trials, "build", lambda self, it, how: sizes.append(len(it.graph.node)) or build(self, it, how))
    analysis = analysed(proto, tmp_path)
    assert _unsupported(analysis) == {f"A{n}" for n in range(40)}
    assert all(fault.reason.endswith("cast to fp16, this node builds") for fault in analysis.unsupported)
    assert len(sizes) < 12
    assert sum(sizes) < 1.5 * len(proto.graph.node)  # One build of them all confirms the sample's failure.


def test_a_fault_of_the_trial_process_is_not_taken_for_a_crash_of_tensorrt(tmp_path):
    proto = parsed("(float[2] x) => (float[2] y) {y = Relu(x)}")
    with support_of(loaded(proto, tmp_path), tmp_path) as support:
        with pytest.raises(RuntimeError, match="AttributeError"):
            support.trials.build(proto, None)
        assert analysis_of(support).supported


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        (
            "IBuilder::buildSerializedNetwork: Error Code 4: API Usage Error (K exceeds the maximum (3840). In f at "
            "/_src/optimizer/topK.cpp:12)",
            "K exceeds the maximum (3840)",
        ),
        ("Assertion failed: a->getType() == nvinfer1::DataType::kHALF: input A must be FP16.", "input A must be FP16"),
        ("some word " * 100, f"{('some word ' * 50).strip()} …"),
    ],
)
def test_the_gist_of_a_message(message, expected):
    assert messages.gist(message) == expected
