import math

import numpy as np
import pytest

from tests.calibration.helpers import normal
from trtcache_calibration.calibrate.scales import METHODS, _may_keep, entropy_bins
from trtcache_calibration.calibrate.statistics import Magnitudes


def observed(*batches):
    observer = Magnitudes.empty()
    for batch in batches:
        observer.observe(np.asarray(batch, getattr(batch, "dtype", np.float32)))
    return observer


def bins_to_keep_by_definition(histogram):
    counts = histogram.astype(float)
    counts[0] = counts[1]
    divergences = {}
    for kept in 128 + np.flatnonzero(_may_keep(histogram)[128:]):
        p = counts[:kept].copy()
        p[-1] += counts[kept:].sum()
        level = 128 * np.arange(kept) // kept
        q = (np.bincount(level, counts[:kept]) / np.maximum(np.bincount(level, p > 0), 1))[level][p > 0]
        p = p[p > 0]
        divergences[kept] = (p * np.log(p / q)).sum() / counts.sum() if q.all() else math.inf
    least = min(divergences.values())
    return max(kept for kept, divergence in divergences.items() if divergence <= least + 1e-12)


@pytest.mark.parametrize("size", [30, 2_000, 200_000])
@pytest.mark.parametrize("distribution", ["normal", "laplace", "lognormal", "poisson"])
def test_the_search_agrees_with_the_definition(distribution, size):
    values = np.abs(getattr(np.random.default_rng(size), distribution)(size=size))
    histogram, _ = np.histogram(values, 2048, (0, values.max() * 1.3))
    assert entropy_bins(histogram) == bins_to_keep_by_definition(histogram)


def test_minmax_maps_the_largest_magnitude_to_127():
    assert observed([1, 2], [-254, 3], [], [5]).scale("minmax") == 2.0


def test_entropy_clips_an_outlier():
    assert 3 < observed(normal(200_000), [30]).amax("entropy", 100) < 6


def test_entropy_does_not_cut_off_a_channel_among_constant_ones():
    constant = np.repeat(np.linspace(0.1, 3, 40), 10_000)
    varying, large = normal(100_000), np.linspace(10, 60, 10_000)
    assert observed(np.concatenate([constant, varying, large])).amax("entropy", 100) > 57


def test_entropy_does_not_cut_off_a_few_very_large_features():
    assert observed(normal(200_000), np.full(50, 40)).amax("entropy", 100) > 38


@pytest.mark.parametrize("percentile", [50, 99, 99.99, 100])
def test_percentile_is_right_to_one_bin(percentile):
    batches = [normal(50_000), 3 * normal(50_000, seed=1)]
    seen = observed(*batches)
    expected = np.percentile(np.abs(batches), percentile, method="inverted_cdf")
    assert 0 <= seen.amax("percentile", percentile) - expected <= seen.limit / 2048


def test_the_percentile_of_a_tensor_that_is_nearly_all_zeros_is_of_its_other_values():
    assert observed(np.concatenate([np.zeros(100_000), [1, 2, 3]])).amax("percentile", 99.99) == 3


@pytest.mark.parametrize("distribution", ["normal", "laplace", "lognormal"])
def test_mse_finds_the_scale_with_the_least_squared_error(distribution):
    values = getattr(np.random.default_rng(0), distribution)(size=100_000)

    def error(scale):
        return np.square(np.clip(np.round(values / scale), -127, 127) * scale - values).sum()

    least = min(error(share * np.abs(values).max() / 127) for share in np.linspace(0.3, 1, 71))
    assert error(observed(values).scale("mse")) < 1.01 * least


def test_entropy_keeps_a_uniform_tensor_whole():
    assert observed(np.linspace(-1, 1, 100_000)).amax("entropy", 100) == 2048.5 / 2048


def test_the_histogram_doubles_its_range_and_keeps_its_counts():
    batches = [np.zeros(5), np.array([1.0, 0.3]) - 1e-9, normal(100_000, dtype=np.float64)]
    observer = observed(*batches)
    assert observer.limit == pytest.approx(8)
    expected, _ = np.histogram(np.abs(np.concatenate(batches)), 2048, (0, observer.limit))
    expected[255:257] += [1, -1]  # the first limit was counted in the last bin of its time
    np.testing.assert_array_equal(observer.counts, expected)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("batches", "scale"),
    [
        ([[0, -0.0]], 0),
        ([[]], 0),
        ([[1], [-math.inf], [2]], math.inf),
        ([[1], [math.nan], [2]], math.nan),
        ([[2.0**-140], [-(2.0**127)]], 2.0**127 / 127),
        ([np.float16([1e-5, 0])], 1e-5 / 127),
        ([np.float32(127)], 1),
    ],
)
def test_extreme_tensors(method, batches, scale):
    assert observed(*batches).scale(method) == pytest.approx(scale, rel=0.01, abs=0, nan_ok=True)
