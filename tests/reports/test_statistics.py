import numpy as np
import pytest
from scipy import stats

from posx.reports.statistics import estimate, reach, wilson
from posx.reports.tables import number
from posx.tasks.metrics import LOSS
from tests.reports.made_up import paired


def test_three_seeds_that_disagree_span_everything():
    found = estimate([0, 1, 1], examples=256)
    assert (found.mean, found.low, found.high) == (pytest.approx(2 / 3), 0, 1)


def test_one_seed_shows_no_spread():
    assert estimate([0.7], 256).low is None and paired([1], [0], 256).estimate.low is None


def test_a_loss_has_students_interval():
    found = estimate([0.4, 0.5, 0.6], 256, LOSS)  # 4.302653 x 0.1 / sqrt(3) = 0.248414
    assert (found.low, found.high) == pytest.approx((0.251586, 0.748414), abs=1e-6)


@pytest.mark.parametrize(("seeds", "examples"), [(3, 256), (10, 256), (30, 16)])
def test_seeds_that_agree_leave_the_doubt_of_the_smaller_sample(seeds, examples):
    expected = stats.binomtest(0, min(seeds, examples)).proportion_ci(method="wilson")
    found = estimate([0] * seeds, examples)
    assert (found.low, found.high) == pytest.approx(expected)


def test_each_end_is_a_mixture_that_is_just_significant():
    scores = np.array([0.3, 0.35, 0.5, 0.45])
    for end, bound in zip(wilson(scores.mean(), 4, scores.var()), (0, 1), strict=True):
        share = (end - scores.mean()) / (bound - scores.mean())
        mixed = stats.rv_discrete(values=([*scores, bound], [*[(1 - share) / 4] * 4, share]))
        assert abs(end - scores.mean()) / (mixed.std() / 2) == pytest.approx(stats.norm.ppf(0.975))


@pytest.mark.parametrize("seeds", [3, 5, 10, 30])
@pytest.mark.parametrize(("fails", "works"), [(0, 0.86), (0, 1), (0.3, 1)])
def test_the_interval_covers_the_mean_of_two_valued_seeds(seeds, fails, works):
    """Exactly, by summing over how many seeds work. ALiBi on copy at 256 is 0 or about 0.86."""
    found = [estimate([works] * k + [fails] * (seeds - k), 256) for k in range(seeds + 1)]
    coverage = []
    for share in np.arange(0.01, 1, 0.01):
        truth = fails + share * (works - fails)
        covers = [interval.low <= truth <= interval.high for interval in found]
        coverage.append(stats.binom.pmf(range(seeds + 1), seeds, share) @ covers)
    # Like Wilson's own, it dips below 95% at a few shares, since the counts are whole numbers.
    assert np.mean(coverage) > 0.95 and min(coverage) > 0.9


@pytest.mark.parametrize(("seeds", "ours", "theirs"), [(3, 1, 0), (3, 0.95, 0.1), (10, 1, 0.6)])
def test_a_plain_gap_is_still_told(seeds, ours, theirs):
    assert paired([ours] * seeds, [theirs] * seeds, 256).estimate.low > 0


def test_a_difference_of_two_valued_seeds_has_at_least_newcombes_interval():
    found = paired([1] * 10, [0] * 10, 256).estimate  # 1 - sqrt(2) x 3.8415 / 13.8415
    assert (found.low, found.high) == pytest.approx((0.6075, 1), abs=1e-4)


@pytest.mark.parametrize("hits", [0, 3, 40, 64])
def test_wilson_against_scipy(hits):
    assert wilson(hits / 64, 64) == pytest.approx(
        stats.binomtest(hits, 64).proportion_ci(method="wilson")
    )


def test_paired_differences_against_scipy():
    ours, theirs = np.random.default_rng(0).uniform(0.3, 0.7, (2, 5))
    found = paired(ours, theirs, 10**6, LOSS).estimate
    assert (found.low, found.high) == pytest.approx(
        stats.ttest_rel(ours, theirs).confidence_interval()
    )


def test_one_example_of_difference_is_not_significant():
    assert paired([1, 1, 1], [255 / 256] * 3, examples=256).estimate.low < 0


def test_reach_ends_at_the_first_fall():
    assert reach({32: 0.1, 64: 1, 128: 0.9, 256: 0.5, 512: 1}, train_length=64) == 128
    assert reach({64: 0.89, 128: 1}, train_length=64) is None


def test_rounding_never_flatters():
    assert [number(x) for x in (0.99996, 1, 0.89996, 0.9)] == ["0.999", "1.000", "0.899", "0.900"]
