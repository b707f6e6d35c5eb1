import numpy as np
import onnx
import onnx_ir as ir
import pytest

from tests.calibration.helpers import make_model, normal, run_model
from trtcache.errors import AccuracyNotMetError, InvalidOptionsError
from trtcache_calibration.lowering.sensitivity import Ranking

X = normal(48, 16)


def chain(length, fragile=(), *, offset=300, ending="y = Identity(last)", result="float[N, 16]", batch="N", opset=17):
    """Rotations named layer0, layer1 and so on. The `fragile` ones see their input on top of a large offset."""
    lines, weights, tensor = [], {}, "x"
    for index in range(length):
        rotation = weights[f"w{index}"] = np.linalg.qr(normal(16, 16, seed=index + 1))[0]
        if index in fragile:
            weights[f"up{index}"] = np.full(16, offset, np.float32)
            weights[f"down{index}"] = weights[f"up{index}"] @ rotation
            lines.append(f"""[up{index}] a{index} = Add({tensor}, up{index})
                             [layer{index}] b{index} = MatMul(a{index}, w{index})
                             [down{index}] t{index} = Sub(b{index}, down{index})""")
        else:
            lines.append(f"[layer{index}] t{index} = MatMul({tensor}, w{index})")
        tensor = f"t{index}"
    body = f"{' '.join(lines)} last = Identity({tensor}) {ending}"
    return make_model(f"(float[{batch}, 16] x) => ({result} y) {{ {body} }}", opset, **weights)


def cosine(original, model, x):
    pairs = zip(run_model(original, x=x), run_model(model, x=x), strict=True)
    return np.mean([np.corrcoef(want, got)[0, 1] for want, got in pairs])


def test_the_report_is_of_the_model_returned(lowered, tmp_path):
    model = chain(3)
    result = lowered(model, data_name="validation_data")
    accuracy = result.accuracy
    assert accuracy.cosine == pytest.approx(cosine(model, result.model, X), abs=1e-6)
    assert 0.999 < accuracy.cosine < 1
    assert accuracy.outputs[0].max_error == pytest.approx(
        np.abs(run_model(model, x=X) - run_model(result.model, x=X)).max(), abs=1e-5
    )
    assert (accuracy.met, accuracy.measured_on) == (True, "onnxruntime-cpu")
    assert (accuracy.data, accuracy.samples, accuracy.cosine_before_repair) == ("validation_data", 48, None)
    assert (accuracy.layers, accuracy.layers_lowered, accuracy.kept_float, result.warnings) == (3, 3, [], [])
    assert list(tmp_path.glob("scratch*/*")) == []


@pytest.mark.parametrize(
    ("length", "fragile", "opset"), [(2, [0], 17), (6, [1, 5], 9), (12, [0, 1, 2, 3, 8], 17), (90, [47], 17)]
)
def test_repair_leaves_exactly_the_fragile_layers_in_float(lowered, length, fragile, opset):
    model, progress = chain(length, fragile, opset=opset), []
    result = lowered(model, limits={"min_cosine": 0.98}, on_progress=lambda *report: progress.append(report))
    accuracy = result.accuracy
    assert accuracy.kept_float_reasons == {f"layer{index}": "repair" for index in fragile}
    assert (accuracy.met, accuracy.layers_lowered) == (True, length - len(fragile))
    assert accuracy.cosine_before_repair < 0.9
    assert cosine(model, result.model, normal(64, 16, seed=99)) > 0.98
    onnx.checker.check_model(ir.to_proto(result.model), full_check=True)
    assert progress == sorted(progress, key=lambda report: (["lower", "check", "repair"].index(report[0]), report[1]))
    assert progress[-1] == ("repair", 1)


def test_repair_aims_above_the_limit_but_settles_for_it(lowered):
    model = chain(8, [3])
    best = lowered(model).accuracy.cosine
    assert lowered(model, limits={"min_cosine": best - 1e-7}).accuracy.layers_lowered < 7
    model = chain(2, [1])
    best = lowered(model).accuracy.cosine
    assert lowered(model, limits={"min_cosine": best - 1e-7}).accuracy.kept_float == ["layer1"]


def test_repair_for_top1_agreement_alone(lowered):
    accuracy = lowered(chain(5, [2]), limits={"min_cosine": None, "min_top1_agreement": 0.8}).accuracy
    assert (accuracy.kept_float, accuracy.met) == (["layer2"], True)


def test_a_model_that_gives_only_labels_is_repaired_too(lowered):
    model = chain(5, [2], ending="y = ArgMax<axis = 1, keepdims = 0>(last)", result="int64[N]")
    accuracy = lowered(model, limits={"min_cosine": 0.8}).accuracy
    assert (accuracy.kept_float, accuracy.cosine, accuracy.met) == (["layer2"], None, True)


def test_repair_passes_subgraphs_and_sequences_that_read_earlier_tensors(lowered):
    ending = """flag = Constant<value = bool {1}>()  zero = Constant<value = int64 {0}>()  item = SequenceAt(list, zero)
                y = If(flag) <then_branch = a () => (float[N, 16] p) {
                                  [inner] m = MatMul(t0, w0)  p = Sum(m, last, item) },
                              else_branch = b () => (float[N, 16] q) { q = Neg(last) }>"""
    model = chain(9, [7], ending=ending)
    sequence = ir.node("SequenceConstruct", model.graph[0].outputs, outputs=[ir.Value(name="list")], name="sequence")
    model.graph.insert_after(model.graph[0], sequence)
    next(node for node in model.graph if node.op_type == "SequenceAt").replace_input_with(0, sequence.outputs[0])
    proto = ir.to_proto(model)
    result = lowered(ir.from_proto(proto))
    assert result.accuracy.kept_float_reasons == {"layer7": "repair"}
    assert (result.accuracy.layers, result.accuracy.layers_lowered) == (10, 9)


def test_samples_that_fill_up_a_fixed_batch_are_not_counted(lowered):
    model = chain(2, [0], batch=4)
    result = lowered(model, x=X[:5], limits={"on_miss": "warn"})
    want, got = (np.concatenate([run_model(it, x=X[i : i + 4]) for i in (0, 4)])[:5] for it in (model, result.model))
    expected = np.mean([np.corrcoef(a, b)[0, 1] for a, b in zip(want, got, strict=True)])
    assert result.accuracy.cosine == pytest.approx(expected, abs=1e-4)


def test_fail_names_the_worst_layers(lowered):
    with pytest.raises(AccuracyNotMetError, match=r"'y' is 0\.\d+, below min_cosine 0.99.*first: 'layer4'") as raised:
        lowered(chain(8, [4]), limits={"on_miss": "fail"})
    assert (raised.value.code, raised.value.extra["nodes"][0]) == ("accuracy_not_met", "layer4")


def test_warn_goes_on(lowered):
    result = lowered(chain(3, [1]), limits={"on_miss": "warn"})
    assert (result.accuracy.met, result.accuracy.layers_lowered) == (False, 3)
    assert "below min_cosine 0.99" in result.warnings[0]


@pytest.mark.parametrize(
    ("precision", "length", "fragile", "limit"),
    [("int8", 1, [0], 0.99), ("int8", 3, [0, 1, 2], 0.99), ("int8", 20, [], 1), ("fp16", 3, [], 1)],
)
def test_a_repair_that_would_leave_nothing_lowered_fails(lowered, precision, length, fragile, limit):
    with pytest.raises(AccuracyNotMetError, match="No repair"):
        lowered(chain(length, fragile), precision, limits={"min_cosine": limit})


@pytest.mark.parametrize("precision", ["int8", "fp16", "bf16"])
def test_keep_float_is_obeyed_and_no_data_means_unchecked(lowered, precision):
    result = lowered(chain(3), precision, keep_float=["layer1"], checks=False)
    accuracy = result.accuracy
    assert (accuracy.kept_float_reasons, accuracy.layers_lowered) == ({"layer1": "keep_float"}, 2)
    assert (accuracy.checked, accuracy.met, accuracy.cosine, accuracy.measured_on) == (False, None, None, None)
    (warning,) = result.warnings
    assert "unchecked" in warning
    with pytest.raises(InvalidOptionsError, match="keep_float"):
        lowered(chain(1), precision, keep_float=["layer0"])


@pytest.mark.parametrize(("precision", "offset"), [("fp16", 3000), ("bf16", 300)])
def test_casts_are_repaired_too(lowered, precision, offset):
    accuracy = lowered(chain(6, [3], offset=offset), precision).accuracy
    assert accuracy.kept_float_reasons == dict.fromkeys(["up3", "layer3", "down3"], "repair")
    assert accuracy.cosine_before_repair < 0.99 < accuracy.cosine < 1


def test_the_rest_of_an_int8_model_may_be_fp16(lowered):
    result = lowered(chain(4, [2], offset=100), remainder="fp16")
    assert (result.accuracy.kept_float, result.accuracy.layers_lowered, result.accuracy.met) == (["layer2"], 3, True)
    assert result.model.graph.node("layer2").outputs[0].dtype == ir.DataType.FLOAT16


def test_a_model_that_came_quantized_is_left_as_it_is(lowered):
    quantized = lowered(chain(3), keep_float=["layer0"]).model
    result = lowered(quantized, table=None)
    assert result.model is quantized
    assert (result.accuracy.checked, result.accuracy.layers, result.accuracy.layers_lowered) == (False, 3, 2)


def test_a_repair_leaves_external_weights_in_their_file(lowered, tmp_path):
    model = chain(4, [2])
    ir.save(model, tmp_path / "model.onnx", external_data="weights.bin", size_threshold_bytes=512)
    result = lowered(ir.load(tmp_path / "model.onnx"))
    assert result.accuracy.kept_float == ["layer2"]
    assert {result.model.graph.initializers[f"w{index}"].const_value.location for index in range(4)} == {"weights.bin"}


def test_a_repair_that_gets_nowhere_stops_and_says_so(lowered, monkeypatch):
    """The last nodes amplify any rounding at all, and the ranking wrongly blames one layer after the other."""
    monkeypatch.setattr(Ranking, "loss_without", lambda self, count: 1e-4**count)
    model = chain(40, ending="factor = Constant<value = float {1e4}>()  big = Mul(last, factor)  y = Sin(big)")
    with pytest.raises(AccuracyNotMetError, match="search stopped, because leaving up to 20 of 40 layers"):
        lowered(model)


def test_a_quantized_model_is_checked_against_its_reference(lowered):
    original = chain(3, [1], offset=100)
    quantized = lowered(original, limits={"on_miss": "warn"})
    itself = lowered(quantized.model, "fp16", ranges=None)
    assert (itself.accuracy.compared_with, itself.accuracy.met) == ("quantized_model", True)
    assert "reference_model" in itself.warnings[-1]

    true = lowered(quantized.model, table=None, reference=original, limits={"on_miss": "warn"}).accuracy
    assert (true.compared_with, true.met) == ("reference_model", False)
    assert true.cosine == pytest.approx(quantized.accuracy.cosine)
    for precision in ("int8", "fp16"):
        with pytest.raises(AccuracyNotMetError, match="uploaded model itself"):
            lowered(quantized.model, precision, table=None, reference=original)


def test_a_reference_with_other_outputs_is_refused(lowered):
    other = make_model("(float[N, 16] x) => (float[N, 16] z) { z = Neg(x) }")
    with pytest.raises(InvalidOptionsError, match="reference_model has no output 'y'"):
        lowered(chain(2), reference=other)


def test_a_fitted_model_gives_up_few_layers_for_its_margin(lowered):
    """All layers do equal harm, so the full margin would take about half of them."""
    model = chain(26)
    cosine = lowered(model, "fp8", fits=True, smoothing=True, limits={"on_miss": "warn"}).accuracy.cosine
    accuracy = lowered(model, "fp8", fits=True, smoothing=True, limits={"min_cosine": cosine - 1e-6}).accuracy
    assert accuracy.met
    assert accuracy.layers_lowered >= 25
