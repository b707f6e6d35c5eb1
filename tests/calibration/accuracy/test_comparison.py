import numpy as np
import pytest

from tests.calibration.helpers import normal
from trtcache_calibration.accuracy.comparison import Comparison


def compared(expected, found, step=None):
    expected, found = np.asarray(expected), np.asarray(found)
    comparison = Comparison(["y"], {})
    for start in range(0, len(expected), step := step or len(expected)):
        want, got = expected[start : start + step], found[start : start + step]
        comparison.add({"y": want}, {"y": got}, len(want), len(want))
    (output,) = comparison.report()
    return output


@pytest.mark.parametrize("step", [1, 7, 40])
def test_the_cosine_is_per_sample_and_ignores_a_shared_offset(step):
    want = normal(40, 10) + 100
    got = want + normal(40, 10, seed=1)
    output = compared(want, got, step)
    assert output.cosine == pytest.approx(np.mean([np.corrcoef(a, b)[0, 1] for a, b in zip(want, got, strict=True)]))
    assert output.max_error == pytest.approx(np.abs(got - want).max())
    assert output.top1_agreement == pytest.approx(np.mean(want.argmax(1) == got.argmax(1)))


@pytest.mark.parametrize(
    ("shape", "applies"), [((4, 10, 1, 1), True), ((4, 5, 10), True), ((4, 3, 5, 10), False), ((4, 1), False)]
)
def test_top1_applies_to_vectors_and_sequences_of_them(shape, applies):
    assert compared(normal(*shape), normal(*shape)).top1_agreement == (1 if applies else None)


@pytest.mark.parametrize("shape", [(200,), (200, 1), (200, 2)])
def test_one_or_two_values_a_sample_are_compared_across_samples(shape):
    want = normal(*shape, dtype=np.float64) + 1000
    got = want + 0.3 * normal(*shape, seed=1)
    assert compared(want, got, 3).cosine == pytest.approx(np.corrcoef(want.ravel(), got.ravel())[0, 1], abs=1e-3)
    assert compared(want, want + 1, 3).cosine == pytest.approx(0.5**0.5, abs=0.03)


@pytest.mark.parametrize("shape", [(1, 1), (5, 1), (5, 8)])
@pytest.mark.parametrize(("want", "got", "cosine"), [(0, 0, 1), (0, 1, 0), (0.1, 0.1, 1), (4, 7, 0.8)])
def test_constant_outputs_are_judged_by_their_relative_error(shape, want, got, cosine):
    assert compared(np.full(shape, float(want)), np.full(shape, float(got))).cosine == pytest.approx(cosine)


def test_integers_are_judged_by_how_many_stay_the_same():
    output = compared([[1, 2], [3, 4]], [[1, 2], [3, 9]])
    assert (output.cosine, output.max_error, output.top1_agreement) == (None, 5, 0.75)


@pytest.mark.parametrize("width", [1, 6])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_sample_that_overflows_scores_zero(width, bad):
    want = normal(4, width)
    got = want.copy()
    got[0, 0] = bad
    output = compared(want, got)
    assert (output.cosine, output.max_error) == (pytest.approx(0.75), None)


def test_infinities_of_the_original_are_left_out():
    masked = [[1.0, 2.0, 4.0, -np.inf]]
    assert (compared(masked, masked).cosine, compared(masked, masked).max_error) == (pytest.approx(1), 0)


def test_a_missing_detection_counts_as_zeros():
    boxes, comparison = normal(3, 4), Comparison(["y"], {})
    comparison.add({"y": boxes}, {"y": boxes[:2]}, 1, 1)
    assert comparison.cosine == pytest.approx(np.corrcoef(boxes.ravel(), [*boxes[:2].ravel(), 0, 0, 0, 0])[0, 1])
