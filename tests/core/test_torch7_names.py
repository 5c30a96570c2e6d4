"""Methods that exist for the sake of ported scripts."""

import numpy as np
import pytest

import nnmod as nn


def test_type_names_and_casts():
    model = nn.Sequential(nn.Linear(2, 1))
    assert model.type() == "torch.FloatTensor"
    assert model.type("torch.DoubleTensor")[0].weight.dtype == np.float64
    assert model.type() == "torch.DoubleTensor"
    with pytest.raises(ValueError, match="got 'half'"):
        model.type("half")


def test_backwardUpdate_steps_down_its_own_gradient_alone():
    layer, input = nn.Linear(2, 1), np.array([1.0, 2.0])
    parameters, gradParameters = layer.getParameters()
    parameters[:], gradParameters[:] = (3, 4, 5), 7
    layer.forward(input)
    assert layer.backwardUpdate(input, np.ones(1), 0.5).tolist() == [3, 4]
    layer.accUpdateGradParameters(input, np.ones(1), 0.5)
    assert (parameters.tolist(), gradParameters.tolist()) == ([2, 2, 4], [7, 7, 7])


def test_cross_entropy_is_set_through_nll():
    criterion = nn.CrossEntropyCriterion()
    criterion.nll.sizeAverage = False
    assert criterion.forward(np.zeros((3, 2)), [0, 1, 1]) == pytest.approx(3 * np.log(2))
