import numpy as np
import onnx
import pytest

from tests.service.build.partition.helpers import analysed, parsed
from tests.support import models
from trtcache_service.build.tensorrt.trials import Trials


def _reasons(faults):
    return {fault.node: fault.reason for fault in faults}


def test_a_supported_model_is_one_group(tmp_path):
    analysis = analysed(models.dense("n"), tmp_path)
    assert (analysis.supported, analysis.unsupported, analysis.node_count) == (True, [], 2)
    (group,) = analysis.groups
    assert [it.model_dump() for it in group.inputs] == [{"name": "x", "dtype": "float32", "shape": ["n", 32]}]


def test_groups_lie_on_both_sides_of_an_unknown_operator(tmp_path):
    text = "(float[n,4,4] x) => (float[n] y) {a=MatMul(x,w) b=Relu(a) d=Det(b) e=Sigmoid(d) y=Neg(e)}"
    analysis = analysed(parsed(text, w=(4, 4)), tmp_path)
    assert not analysis.supported
    assert [it.model_dump() for it in analysis.unsupported] == [
        {"operator": "Det", "node": "D", "reason": "TensorRT has no such operator", "within": None}
    ]
    assert [group.nodes for group in analysis.groups] == [["A", "B"], ["E", "Y"]]
    assert [(it.name, it.shape) for it in analysis.groups[1].inputs] == [("d", ["n"])]


def test_every_kind_of_fault_is_listed_at_once(tmp_path):
    text = """(float[1,2,4,4] x, uint8[2] u, int64[1] axes) => (float[?] y, uint8[2] v, float[?] r2, float[?] t) {
        p = MaxPool<kernel_shape=[2,2], dilations=[2,2]>(x)  d = Det(p)  r = ReduceSum(d, axes)  y = Relu(r)
        r2 = ReduceSum(x, axes)  s = Add(u, u)  v = Mul(s, s)  c = Cast<to=1>(short)  t = Add(c, x) }"""
    reasons = _reasons(analysed(parsed(text, short=np.int16([1])), tmp_path).unsupported)
    assert set(reasons) == {"P", "D", "R", "R2", "S", "V", "C"}
    assert "dilations" in reasons["P"]
    assert reasons["R"] == reasons["R2"]
    assert reasons["R"].startswith("Axis input must resolve to a build-time constant")
    assert reasons["V"].startswith("ElementWiseOperation PROD requires")
    assert reasons["V"].endswith("But type is UInt8")
    assert reasons["C"] == "TensorRT cannot read the weight 'short'"


def test_faults_in_subgraphs_are_listed_with_the_node_that_holds_them(tmp_path):
    text = """(bool c, float[2,3,3] x, int64[1] axes) => (float[?] y) {
        a = Relu(x)
        y = If(c) <then_branch = t () => (float[2] d) { n = Neg(a)  d = Det(n) },
                   else_branch = e () => (float[?] m) { s = ReduceSum(a, axes)  m = ReduceMax(s, axes) }> }"""
    analysis = analysed(parsed(text, opset=18), tmp_path)
    assert {(it.node, it.within) for it in analysis.unsupported} == {("Y", None), ("D", "Y"), ("S", "Y"), ("M", "Y")}
    assert [group.nodes for group in analysis.groups] == [["A"]]


def test_behind_a_custom_operator_types_come_from_value_info(tmp_path):
    text = """(float[n,1,4,4] x) => (float[?] y) %s {
        a = custom.Mystery(x)  b = Relu(a)  y = MaxPool<kernel_shape=[2,2], dilations=[2,2]>(b) }"""
    declared = analysed(parsed(text % "<float[n,1,4,4] a>"), tmp_path / "declared")
    bare = analysed(parsed(text % ""), tmp_path / "bare")
    assert list(_reasons(declared.unsupported)) == list(_reasons(bare.unsupported)) == ["A", "Y"]
    assert "plugins" in bare.unsupported[0].reason
    assert ([group.nodes for group in declared.groups], declared.stranded) == ([["B"]], [])
    assert bare.groups == []
    assert "value_info" in _reasons(bare.stranded)["B"]


def test_onnx_runtimes_own_operators_need_no_value_info(tmp_path):
    text = "(float[n,3,3] x) => (float[?] y) {a = com.microsoft.Inverse(x)  y = Relu(a)}"
    (group,) = analysed(parsed(text), tmp_path).groups
    assert group.inputs[0].shape == ["n", 3, 3]


@pytest.mark.parametrize(
    ("nodes", "words"),
    [
        ("a = custom.Relu(x)", {"A": "for the standard one"}),
        ("q = QuantizeLinear(x, s, three)  a = DequantizeLinear(q, s, three)", {"Q": "point 3", "A": "point 3"}),
        ("q = QuantizeLinear(x, s)  a = DequantizeLinear(q, s)", {"Q": "uint8", "A": "uint8"}),
        ("q, k, z = DynamicQuantizeLinear(x)  a = DequantizeLinear(q, k, z)", {"Q": "symmetric", "A": "uint8"}),
        ("t = Cast<to=8>(x)  a = Cast<to=1>(t)", {"T": "Cast", "A": "string"}),
        ("l = SequenceConstruct(x, x)  a = ConcatFromSequence<axis=0>(l)", {"L": "no such", "A": "no such"}),
    ],
)
def test_what_a_build_refuses_outright_is_an_unsupported_node_here(tmp_path, nodes, words):
    text = f"(float[4] x) => (float[?] y) <float[?] a> {{ {nodes}  y = Relu(a) }}"
    analysis = analysed(parsed(text, s=np.float32(0.5), three=np.int8(3)), tmp_path)
    reasons = _reasons(analysis.unsupported)
    assert set(reasons) == set(words)
    assert all(words[node] in reason for node, reason in reasons.items())
    assert [group.nodes for group in analysis.groups] == [["Y"]]


def test_an_input_of_a_foreign_type_is_named(tmp_path):
    analysis = analysed(parsed("(int16[2] x) => (float[2] y) {a = Cast<to=1>(x)  y = Relu(a)}"), tmp_path)
    assert _reasons(analysis.unsupported) == {"A": "TensorRT lacks the type of 'x', which is int16"}
    assert analysis.warnings == ["No engine can take or give 'x', which is int16."]


def test_repeated_faults_do_not_each_cost_a_parse_of_the_rest(tmp_path, monkeypatch):
    body = " ".join(f"r{n} = ReduceSum(t{n}, axes)  t{n + 1} = Add(r{n}, x)" for n in range(60))
    proto = parsed(f"(float[2,2] x, int64[1] axes) => (float[?] t60) {{ t0 = Relu(x) {body} }}")
    parse, sizes = Trials.parse, []
    monkeypatch.setattr(Trials, "parse", lambda self, it: sizes.append(len(it.graph.node)) or parse(self, it))
    assert len(analysed(proto, tmp_path).unsupported) == 60
    assert sum(sizes) < 8 * len(proto.graph.node)


@pytest.mark.parametrize(
    ("name", "operators"),
    [
        ("paddle2onnx_ppocr_cls", set()),
        ("pytorch_silero_vad_if_lstm", set()),
        ("plugin_efficientnms_trt", {"EfficientNMS_TRT"}),
        ("unsupported_qlinearconv", {"QLinearConv"}),
    ],
)
def test_exported_models(tmp_path, name, operators):
    analysis = analysed(onnx.load(models.sample(f"onnx/{name}.onnx")), tmp_path)
    assert ({it.operator for it in analysis.unsupported}, analysis.supported) == (operators, not operators)
