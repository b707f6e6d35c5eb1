import math

import numpy as np
import onnx_ir as ir
import pytest

from tests.calibration.helpers import input_specs, make_dataset, make_model, normal, with_external_weights
from tests.support.models import sample
from trtcache.errors import InvalidCalibrationError, InvalidModelError, InvalidOptionsError, UnsupportedOperatorError
from trtcache_calibration.calibrate.collect import collect
from trtcache_calibration.calibrate.scales import METHODS
from trtcache_calibration.calibrate.statistics import Statistics
from trtcache_calibration.data.datasets import Dataset
from trtcache_calibration.lowering.selection import match_table
from trtcache_calibration.tables.text import parse_table

X = np.float32([[1, -2], [127, 0], [3, -254]])


@pytest.fixture
def scales_of(tmp_path):
    def run(model, x=X, method="minmax", on_progress=lambda fraction: None):
        return collect(model, tmp_path, make_dataset(tmp_path, model, 2, x=x), on_progress).scales(method)

    return run


def model_of(nodes, **options):
    return make_model(f"(float[N, 2] x) => (float[N, 2] y) {{ {nodes} }}", **options)


def test_every_float_activation_gets_a_scale_in_graph_order(scales_of):
    model = model_of(
        """four = Add(two, two)  positive = Relu(x)  shape = Shape(x)  zeros = ConstantOfShape(shape)
           half = Cast<to = 10>(x)  list = SequenceConstruct(x)  y = Mul(positive, four)""",
        two=np.array(2, np.float32),
    )
    before, progress = ir.to_proto(model), []
    scales = scales_of(model, on_progress=progress.append)
    assert list(scales.items()) == [("x", 2), ("positive", 1), ("zeros", 0), ("half", 2), ("y", 4)]
    assert progress == [0.5, 1]
    assert ir.to_proto(model) == before


def test_entropy_puts_the_threshold_in_the_middle_of_a_bin(scales_of):
    x = np.linspace(-127, 127, 100_000, dtype=np.float32).reshape(1, -1, 2)
    assert scales_of(model_of("y = Neg(x)"), x, "entropy") == {"x": 2048.5 / 2048, "y": 2048.5 / 2048}


@pytest.mark.parametrize("name", ["add_scalar_trt100600", "conv3x3_trt7000"])
def test_entropy_matches_published_tables_to_one_float32_step(name):
    folder = sample(f"pairs/{name}")
    model = ir.load(folder / "model.onnx")
    dataset = Dataset(folder / "batches.npy", input_specs(model), 8)
    scales = collect(model, folder, dataset, lambda _: None).scales("entropy")
    expected = parse_table((folder / "tensorrt.cache").read_text())
    assert list(scales) == list(expected)
    np.testing.assert_array_max_ulp(np.float32(list(scales.values())), np.float32(list(expected.values())), 1)


def test_external_weights_an_old_opset_and_a_future_ir_version(scales_of, tmp_path):
    weights = normal(2, 512)
    model = make_model("(float[N, 2] x) => (float[N, 512] y) { y = MatMul(x, w) }", opset=7, w=weights)
    model = with_external_weights(model, tmp_path)
    model.ir_version = 99
    assert scales_of(model)["y"] == pytest.approx(np.abs(X @ weights).max() / 127)
    assert isinstance(model.graph.initializers["w"].const_value, ir.ExternalTensor)


def test_a_branch_on_a_constant_still_makes_an_activation(scales_of):
    model = model_of(
        """y = If(flag) <then_branch = a () => (float[N, 2] inner) { inner = Relu(x) },
                         else_branch = b () => (float[N, 2] other) { other = Neg(x) }>""",
        flag=np.array(True),
    )
    assert scales_of(model) == {"x": 2, "y": 1}


def test_tensors_in_branches_with_layers_get_scales(scales_of):
    model = model_of(
        """y = If(flag) <then_branch = a () => (float[N, 2] inner) { half = Relu(x)  inner = MatMul(half, w) },
                         else_branch = b () => (float[N, 2] other) { other = Neg(x) }>""",
        flag=np.array(True),
        w=3 * np.eye(2, dtype=np.float32),
    )
    scales = scales_of(model)
    assert scales == {"x": 2, "y": 3, "half": 1, "inner": 3, "other": 0}
    assert match_table(model, scales).scales == scales


@pytest.mark.parametrize("method", METHODS)
def test_infinity_gives_an_infinite_scale_and_nan_names_its_tensor(scales_of, method):
    assert scales_of(model_of("y = Reciprocal(x)"), method=method)["y"] == math.inf
    with pytest.raises(InvalidCalibrationError, match="'root' became NaN on calibration batch 1 of 2"):
        scales_of(model_of("root = Sqrt(x)  y = Neg(root)"), method=method)


@pytest.mark.parametrize(
    ("nodes", "error", "message"),
    [
        ("y = Mystery(x)", UnsupportedOperatorError, "Mystery"),
        ("b = Cast<to = 16>(x)  e = Cosh(b)  y = Cast<to = 1>(e)", UnsupportedOperatorError, "Cosh"),
        ("y = Add(x, pair)", InvalidModelError, "Type"),
        ("y = Reshape(x, pair)", InvalidCalibrationError, r"batch 2 of 2 \('x' \[1, 2\]\).*Reshape"),
    ],
)
def test_failures_of_onnx_runtime_keep_their_reason(scales_of, nodes, error, message):
    model = model_of(nodes, opset=22, pair=np.int64([2, 2]))
    with pytest.raises(error, match=message):
        scales_of(model)


def test_an_unknown_method_is_refused(scales_of):
    with pytest.raises(InvalidOptionsError, match="minmax, entropy"):
        scales_of(model_of("y = Neg(x)"), method="mean")


def test_stored_statistics_give_every_method_the_same_scales(tmp_path):
    model = model_of("e = Exp(x)  y = Reciprocal(e)")
    model.graph[0].outputs[0].name = "two\nlines\0"
    statistics = collect(model, tmp_path, make_dataset(tmp_path, model, 5000, x=normal(20_000, 2)), lambda _: None)
    restored = Statistics.from_bytes(statistics.to_bytes())
    assert (restored.samples, restored.ranges()) == (20_000, statistics.ranges())
    scales = [restored.scales(method, 99.9) for method in METHODS]
    assert scales == [statistics.scales(method, 99.9) for method in METHODS]
    assert len({each["x"] for each in scales}) == len(METHODS)


def test_without_histograms_there_are_still_ranges(tmp_path):
    model = model_of("y = Relu(x)")
    statistics = collect(model, tmp_path, make_dataset(tmp_path, model, x=X), lambda _: None, histograms=False)
    assert Statistics.from_bytes(statistics.to_bytes()).ranges() == {"x": 254, "y": 127}


@pytest.mark.parametrize("data", [b"", b"PK\x03\x04 cut short", b"\x80\x04N."])
def test_damaged_statistics_are_refused(data):
    with pytest.raises(InvalidCalibrationError, match="Calibrate again"):
        Statistics.from_bytes(data)
