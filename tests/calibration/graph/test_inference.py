import numpy as np
import pytest

from tests.service.build.partition.helpers import floats, loaded, parsed, run
from trtcache_calibration.graph.inference import Inference

WEIGHTS = {"zero": [0], "one": [1], "two": [2], "rest": [-1], "split": [2, 2], "ones": [1, 1], "five": [5]}


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        ("y = AveragePool<kernel_shape=[2], strides=[3], pads=[1,1], ceil_mode=1>(x)", ("n", 4, None)),
        ("y = MaxPool<kernel_shape=[3], strides=[2], ceil_mode=1>(x)", ("n", 4, 5)),
        ('y = Resize(x, "", scales)', ("n", 4, 7)),
        ("t = Concat<axis=0>(n, split, rest)  y = Reshape(x, t)", ("n", 2, 2, 10)),
        ("t = Concat<axis=0>(rest, split, two, five)  y = Reshape(x, t)", ("n", 2, 2, 2, 5)),
        ("t = Concat<axis=0>(rest, five)  y = Reshape(x, t)", (None, 5)),
        ("t = Concat<axis=0>(n, ones, one)  y = Expand(x, t)", ("n", "n", 4, 10)),
        ("c = Cast<to=6>(s)  t = Cast<to=7>(c)  y = ConstantOfShape(t)", ("n", 4, 10)),
        ("y = Slice(x, zero, n, two)", ("n", 4, None)),
        ("y = ReduceSum(x, n)", (None, None, None)),
        ("y = NonZero(x)", (3, None)),
        (
            "y = Scan(x) <num_scan_inputs=1, scan_input_axes=[1],"
            " body = b (float[?,?] r) => (float[?,?] o) { o = Transpose(r) }>",
            (4, 10, "n"),
        ),
    ],
)
def test_shapes_are_those_of_a_real_run(tmp_path, nodes, expected):
    text = f"(float[n,4,10] x) => (y) {{ s = Shape(x)  n = Gather(s, zero)  {nodes} }}"
    weights = {name: np.int64(it) for name, it in WEIGHTS.items()}
    proto = parsed(text, scales=np.float32([1, 1, 0.7]), **weights)
    model = loaded(proto, tmp_path)
    inference, (x,), (y,) = Inference(model, use_declared=False), model.graph.inputs, model.graph.outputs
    assert inference.run()[y].shape == expected
    real = run(proto, {"x": floats(2, 4, 10)})["y"].shape
    found = inference.run({x: inference.inputs[x]._replace(shape=(2, 4, 10))})[y].shape
    assert found == ((*real[:-1], None) if nodes.startswith(("y = NonZero", "y = AveragePool")) else real)


def test_axes_that_are_all_called_the_same_are_not_taken_for_equal(tmp_path):
    model = loaded(parsed("(float[d,d,?] x, float[n] z) => (y) { y = Add(x, z) }"), tmp_path)
    shapes = [fact.shape for fact in Inference(model, use_declared=False).inputs.values()]
    assert shapes == [("x[0]", "x[1]", "x[2]"), ("n",)]
