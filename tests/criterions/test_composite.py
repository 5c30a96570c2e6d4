import numpy as np
import pytest

import nnmod as nn

SCORES = np.array([[0.5, -1.0, 2.0], [0.25, 1.5, -0.5]])


def test_weight_changes_apply_and_error_names_child():
    criterion = nn.MultiCriterion().add(nn.L1Cost())
    assert criterion.forward(SCORES) == 5.75
    criterion.weights[0] = 2
    assert criterion.forward(SCORES) == 11.5
    with pytest.raises(ValueError, match=r"MultiCriterion\[1\] ClassNLLCriterion: got the label"):
        criterion.add(nn.ClassNLLCriterion()).forward(SCORES, [0, 3])
