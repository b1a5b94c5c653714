import numpy as np
import pytest
from scipy import stats

from posx.reports.analysis.statistics import estimate, paired_difference, reach, wilson
from posx.reports.tables import number


def test_three_seeds_that_disagree_span_everything():
    found = estimate([0, 1, 1], examples=256)
    assert (found.mean, found.low, found.high) == (pytest.approx(2 / 3), 0, 1)


def test_one_seed_shows_no_spread():
    assert estimate([0.7], 256).low is None and paired_difference([1], [0], 256).low is None


def test_the_interval_is_students():
    found = estimate([0.4, 0.5, 0.6], examples=256)  # 4.302653 x 0.1 / sqrt(3) = 0.248414
    assert (found.low, found.high) == pytest.approx((0.251586, 0.748414), abs=1e-6)


def test_seeds_that_agree_still_leave_the_examples_uncertainty():
    found = estimate([1, 1, 1], examples=256)
    assert (found.low, found.high) == pytest.approx((256 / (256 + 1.959964**2), 1))


@pytest.mark.parametrize("hits", [0, 3, 40, 64])
def test_wilson_against_scipy(hits):
    assert wilson(hits / 64, 64) == pytest.approx(
        stats.binomtest(hits, 64).proportion_ci(method="wilson")
    )


def test_paired_differences_against_scipy():
    ours, theirs = np.random.default_rng(0).uniform(0.3, 0.7, (2, 5))
    found = paired_difference(ours, theirs, examples=10**6)
    assert (found.low, found.high) == pytest.approx(
        stats.ttest_rel(ours, theirs).confidence_interval()
    )


def test_one_example_of_difference_is_not_significant():
    assert paired_difference([1, 1, 1], [255 / 256] * 3, examples=256).low < 0


def test_reach_ends_at_the_first_fall():
    assert reach({32: 0.1, 64: 1, 128: 0.9, 256: 0.5, 512: 1}, train_length=64) == 128
    assert reach({64: 0.89, 128: 1}, train_length=64) is None


def test_rounding_never_flatters():
    assert [number(x) for x in (0.99996, 1, 0.89996, 0.9)] == ["0.999", "1.000", "0.899", "0.900"]
