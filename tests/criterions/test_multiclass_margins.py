import numpy as np
import pytest

import nnmod as nn


@pytest.mark.parametrize("classes", [6, 60])
def test_label_lists_end_at_the_first_minus_one(classes):
    x = np.random.default_rng(0).normal(size=(3, classes))
    target = np.full(x.shape, 99)
    lists = [[2, 0, 2], [], [5]]
    expected = 0
    for row, scores, listed in zip(target, x, lists, strict=True):
        row[: len(listed) + 1] = [*listed, -1]
        expected += sum(
            np.maximum(0, 1 - scores[t] + np.delete(scores, listed)).sum() for t in listed
        )
    assert nn.MultiLabelMarginCriterion().forward(x, target) == pytest.approx(expected / x.size)
    target[2, 0] = classes
    with pytest.raises(ValueError, match=f"got the label {classes}"):
        nn.MultiLabelMarginCriterion().forward(x, target)
