import numpy as np
import pytest

import nnmod as nn

SCORES = np.array([[0.5, -1.0, 2.0], [0.25, 1.5, -0.5]])


def test_target_distinguishes_one_pair_from_batch():
    criterion = nn.L1HingeEmbeddingCriterion(10)
    pair = [SCORES, 0 * SCORES]
    for _ in range(2):
        assert criterion.forward(pair, -1) == pytest.approx(10 - 5.75)
        assert criterion.forward(pair, [1, -1]) == pytest.approx((3.5 + 10 - 2.25) / 2)


def test_ranking_averages_over_first_axis_only():
    loss = nn.MarginRankingCriterion(0).forward([0 * SCORES, SCORES], np.ones((2, 3)))
    assert loss == pytest.approx(4.25 / 2)
