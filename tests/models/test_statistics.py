"""scipy is the yardstick for an evaluation's intervals and paired tests."""

import numpy as np
import pytest

from workbench.evaluation import statistics


@pytest.mark.second_environment
def test_intervals_and_tests_equal_scipys():
    stats, rng = pytest.importorskip("scipy.stats"), np.random.default_rng(0)
    for count in (2, 3, 4, 5, 30, 31, 5000):
        one, other = rng.random((2, count))
        test = stats.ttest_1samp(one, 0)
        assert statistics.interval(one) == pytest.approx(tuple(test.confidence_interval()))
        assert statistics.paired_p_value(one, other) == pytest.approx(stats.ttest_rel(one, other).pvalue)
        one, other = (one < 0.7).astype(float), (other < 0.68).astype(float)
        wilson = stats.binomtest(int(one.sum()), count).proportion_ci(method="wilson")
        assert statistics.interval(one) == pytest.approx(tuple(wilson))
        if differing := int((one != other).sum()):
            mcnemar = stats.binomtest(int((one > other).sum()), differing)
            assert statistics.paired_p_value(one, other) == pytest.approx(mcnemar.pvalue)
