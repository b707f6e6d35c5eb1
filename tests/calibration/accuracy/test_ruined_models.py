"""Models of six kinds are ruined on purpose, and must miss the default limit. Harmless changes must meet it.

Each model ends as real models of its kind do. A change is made to the raw values before that ending.
"""

import re

import numpy as np
import pytest

from tests.calibration.helpers import make_dataset, make_model, normal
from trtcache.options import AccuracyOptions
from trtcache_calibration.accuracy.evaluation import Checker

SAMPLES, ANCHORS, CLASSES = 12, 400, 20
GRID = np.float32(np.stack([*np.meshgrid(np.arange(20), np.arange(20)), *np.full((2, 20, 20), 2)]).reshape(4, -1) * 32)
SHAPES = {
    "classifier": (100,),
    "embedder": (64,),
    "language model": (12, 500),
    "segmenter": (4, 16, 16),
    "detector": (4 + CLASSES, ANCHORS),
}
_DECODE = """b, l = Split<axis = 1>(raw, sizes)  boxes = Add(b, grid)
             wide = Mul(l, two_times)  logits = Add(wide, prior)  scores = Sigmoid(logits)"""
_TOP = f"""{_DECODE}  best = ReduceMax<axes = [1], keepdims = 0>(scores)  top, ids = TopK(best, k)
           rows = Transpose<perm = [0, 2, 1]>(boxes)  at = Unsqueeze(ids, last)
           picked = GatherND<batch_dims = 1>(rows, at)"""
MODELS = {  # The shape of the raw values, the outputs, and the nodes that compute them.
    "classifier": ("classifier", "y", "wide = Mul(raw, two_times)  y = Sub(wide, fifty)"),
    "softmax classifier": ("classifier", "y", "wide = Mul(raw, two_times)  y = Softmax(wide)"),
    "embedder with outlier channels": ("embedder", "y", "y = Add(raw, outliers)"),
    "embedder with a common direction": ("embedder", "y", "y = Add(raw, direction)"),
    "language model": ("language model", "y", "y = Add(raw, token_offsets)"),
    "masked language model": ("language model", "y", "y = Add(raw, mask)"),
    "segmenter": ("segmenter", "y", "y = Add(raw, class_offsets)"),
    "segmenter, channels last": (
        "segmenter",
        "y",
        "z = Add(raw, class_offsets)  y = Transpose<perm = [0, 2, 3, 1]>(z)",
    ),
    "joined detector": ("detector", "y", f"{_DECODE}  y = Concat<axis = 1>(boxes, scores)"),
    "joined detector, channels last": (
        "detector",
        "y",
        f"{_DECODE}  z = Concat<axis = 1>(boxes, scores)  y = Transpose<perm = [0, 2, 1]>(z)",
    ),
    "joined detector, boxes from 0 to 1": (
        "detector",
        "y",
        f"{_DECODE}  small = Div(boxes, side)  y = Concat<axis = 1>(small, scores)",
    ),
    "detector with two outputs": ("detector", "boxes scores", _DECODE),
    "detector with TopK": ("detector", "top picked", _TOP),
    "joined detector with TopK": (
        "detector",
        "y",
        f"{_TOP}  s = Unsqueeze(top, last)  y = Concat<axis = 2>(picked, s)",
    ),
    "detector with TopK, rows last": ("detector", "top y", f"{_TOP}  y = Transpose<perm = [0, 2, 1]>(picked)"),
    "detector with NMS": (
        "detector",
        "y",
        f"""{_DECODE}  rows = Transpose<perm = [0, 2, 1]>(boxes)  best = ReduceMax<axes = [1]>(scores)
            kept = NonMaxSuppression<center_point_box = 1>(rows, best, k, iou)  ids = Gather<axis = 1>(kept, two)
            y = Gather<axis = 1>(rows, ids)""",
    ),
}
CONSTANTS = {
    **{name: np.array(it, np.float32) for name, it in {"two_times": 2, "fifty": 50, "side": 640, "iou": 0.9}.items()},
    "outliers": np.float32([300, -200] + [0] * 62),
    "direction": 20 * normal(64, seed=3),
    "token_offsets": 40 * normal(12, 1, seed=4) - 100,
    "mask": np.float32([0, -1e9, 0, 0] * 125),
    "class_offsets": np.float32([30, -10, -12, -9]).reshape(4, 1, 1),
    "grid": GRID,
    "prior": np.float32([-6, -7] + [-14] * (CLASSES - 2)).reshape(-1, 1),  # Most classes never appear.
    "sizes": np.int64([4, CLASSES]),
    "k": np.int64([60]),
    "last": np.int64([-1]),
    "two": np.array(2, np.int64),
}


def build(name, change="raw = Identity(x)"):
    kind, outputs, nodes = MODELS[name]
    shape = SHAPES[kind]
    spared = np.ones(shape, np.float32)
    if kind == "detector":
        spared[:4] = 0  # The boxes stay right, and only the scores change.
    dims = ", ".join(map(str, shape))
    constants = CONSTANTS | {"share": spared, "noise": normal(*shape, seed=5), "fast": np.float32([977])}
    constants |= {"tiny": np.float32([0.03]), "drop": np.float32([-2.5])}
    model = make_model(
        f"(float[1, {dims}] x) => ({', '.join(f'float[] {it}' for it in outputs.split())}) {{ {change}  {nodes} }}",
        **constants,
    )
    return model, shape


def measure(folder, name, change):
    original, shape = build(name)
    dataset = make_dataset(folder, original, x=normal(SAMPLES, *shape))
    checker = Checker(original, original, dataset, "validation_data", folder, folder / "spill", lambda _: None)
    return checker.measure(build(name, change)[0], (), lambda _: None)


_RANDOM = "f = Mul(x, fast)  r = Sin(f)"  # Noise that differs from sample to sample.
RUINS = {
    "ignores its input": "d = Sub(noise, x)  e = Mul(d, share)  raw = Add(x, e)",
    "gives noise": f"{_RANDOM}  rr = Add(r, r)  d = Sub(rr, x)  e = Mul(d, share)  raw = Add(x, e)",
    "gives a constant": "e = Mul(x, share)  raw = Sub(x, e)",
}


@pytest.mark.parametrize("ruin", RUINS)
@pytest.mark.parametrize("name", MODELS)
def test_a_ruined_model_misses(tmp_path, name, ruin):
    assert measure(tmp_path, name, RUINS[ruin]).misses(AccuracyOptions())


@pytest.mark.parametrize("name", [name for name in MODELS if "detector" in name and "NMS" not in name])
def test_a_detector_whose_scores_all_drop_misses(tmp_path, name):
    assert measure(tmp_path, name, "e = Mul(drop, share)  raw = Add(x, e)").misses(AccuracyOptions())


@pytest.mark.parametrize(
    "change",
    [
        "raw = Identity(x)",
        "h = Cast<to = 10>(x)  raw = Cast<to = 1>(h)",
        f"{_RANDOM}  e = Mul(r, tiny)  raw = Add(x, e)",
    ],
    ids=["nothing", "fp16", "slight noise"],
)
@pytest.mark.parametrize("name", MODELS)
def test_a_harmless_change_passes(tmp_path, name, change):
    assert measure(tmp_path, name, change).misses(AccuracyOptions()) == []


@pytest.mark.parametrize("name", ["classifier", "language model"])
def test_an_offset_to_all_logits_is_harmless(tmp_path, name):
    assert measure(tmp_path, name, "raw = Add(x, drop)").misses(AccuracyOptions()) == []


def test_the_miss_names_the_part_that_is_ruined(tmp_path):
    (missed,) = measure(tmp_path, "joined detector", RUINS["gives noise"]).misses(AccuracyOptions())
    assert re.search(r"'y' \(indices [45] to 23 of axis -2\)", missed)


def test_a_language_model_has_agreement_by_token(tmp_path):
    comparison = measure(tmp_path, "language model", f"{_RANDOM}  e = Mul(r, tiny)  raw = Add(x, e)").comparison
    x = normal(SAMPLES, *SHAPES["language model"])
    expected = np.mean(x.argmax(axis=2) == (x + 0.03 * np.sin(x * np.float32(977))).argmax(axis=2))
    assert comparison.top1_agreement == pytest.approx(expected, abs=0.01)
    assert expected < 0.99


def test_a_mask_of_labels_that_loses_its_small_object_misses(tmp_path):
    def segmenter(threshold):
        text = "(float[1, 64, 64] x) => (int64[1, 64, 64] y) { above = Greater(x, limit)  y = Cast<to = 7>(above) }"
        return make_model(text, limit=np.float32([threshold]))

    assert misses(tmp_path, segmenter(2.7), segmenter(9), normal(4, 64, 64))
    assert misses(tmp_path, segmenter(2.7), segmenter(2.72), normal(4, 64, 64)) == []


def misses(folder, original, changed, x):
    dataset = make_dataset(folder, original, x=x)
    checker = Checker(original, original, dataset, "validation_data", folder, folder / "spill", lambda _: None)
    return checker.measure(changed, (), lambda _: None).misses(AccuracyOptions())


@pytest.mark.parametrize("others", ["Sigmoid", "Identity"], ids=["class scores", "mask coefficients"])
@pytest.mark.parametrize(("share", "is_missed"), [(0, True), (0.5, True), (0.97, False)])
def test_one_lost_score_among_many_sound_columns_misses(tmp_path, others, share, is_missed):
    """YOLOv5 multiplies 80 class scores by one objectness."""

    def detector(factor):
        nodes = f"""b, o, c = Split<axis = 2>(x, sizes)  boxes = Mul(b, side)  rest = {others}(c)
                    wide = Mul(o, gain)  low = Add(wide, prior)  p = Sigmoid(low)  objectness = Mul(p, factor)
                    y = Concat<axis = 2>(boxes, objectness, rest)"""
        numbers = {"side": 640, "gain": 4, "prior": -7, "factor": factor}
        constants = {name: np.float32([it]) for name, it in numbers.items()} | {"sizes": np.int64([4, 1, 80])}
        return make_model(f"(float[1, 400, 85] x) => (float[] y) {{ {nodes} }}", **constants)

    missed = misses(tmp_path, detector(1), detector(share), normal(SAMPLES, 400, 85))
    assert ["index 4 of axis -1" in it for it in missed] == [True] * is_missed


def test_an_offset_to_a_vector_of_probabilities_misses(tmp_path):
    def tagger(offset):
        text = "(float[1, 20] x) => (float[] y) { p = Sigmoid(x)  y = Add(p, offset) }"
        return make_model(text, offset=np.float32([offset]))

    assert misses(tmp_path, tagger(0), tagger(-0.5), normal(SAMPLES, 20))
    assert misses(tmp_path, tagger(0), tagger(0.01), normal(SAMPLES, 20)) == []


@pytest.mark.parametrize(
    ("ending", "is_quantity"),
    [
        ("s = Sigmoid(a)  v = Mul(s, white)", True),
        ("s = Mul(a, white)  c = Clip(s, black, white)  v = Round(c)", True),
        ("v = ArgMax<axis = 2>(a)", False),
    ],
)
def test_integer_pixels_may_be_one_off_but_labels_may_not(tmp_path, ending, is_quantity):
    def model(step, seed=0):
        nodes = f"a = MatMul(x, w)  {ending}  i = Cast<to = 6>(v)  y = Add(i, step)"
        constants = {"white": np.array(255, np.float32), "black": np.array(0, np.float32), "step": np.int32([step])}
        return make_model(
            f"(float[1, 30, 64] x) => (int32[] y) {{ {nodes} }}", w=normal(64, 200, seed=seed) / 32, **constants
        )

    x = normal(SAMPLES, 30, 64)
    assert bool(misses(tmp_path, model(0), model(1), x)) != is_quantity
    assert misses(tmp_path, model(0), model(0, seed=1), x)
