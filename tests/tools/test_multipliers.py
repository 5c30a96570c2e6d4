"""Selecting layers, freezing them and setting their multipliers."""

import pickle

import numpy as np
import pytest

import nnmod as nn
import optim


@pytest.fixture
def model():
    model = nn.Sequential(nn.Sequential(nn.Linear(2, 3), nn.Tanh()), nn.Linear(3, 2))
    model[0].name, model[0][0].name, model[1].name = "features", "fc1", "fc2"
    return model


@pytest.mark.parametrize(
    "layers",
    [
        "fc1",
        "features",
        "f*1",
        ["fc1", nn.Tanh],
        lambda m: isinstance(m, nn.Linear) and len(m.bias) == 3,
    ],
)
def test_every_selector_type_selects_the_layer(model, layers):
    nn.freeze(model, layers)
    assert nn.learningRates(model).tolist() == [0] * 9 + [1] * 8


def test_multipliers_by_class_and_parameter_name_survive_copying(model):
    nn.setMultipliers(model, "nn.Linear", "bias", learningRate=2, weightDecay=0)
    nn.setMultipliers(model, model[1], "weight", weightDecay=4)
    for copy in (model, model.clone(), pickle.loads(pickle.dumps(model)), model.clone().double()):
        assert nn.learningRates(copy).tolist() == [1] * 6 + [2] * 3 + [1] * 6 + [2] * 2
        assert nn.weightDecays(copy, 0.25).tolist() == [0.25] * 6 + [0] * 3 + [1] * 6 + [0] * 2
        assert nn.weightDecays(copy, 0.25).dtype == copy.getParameters()[0].dtype
    assert nn.learningRates(model[1]).tolist() == [1] * 6 + [2] * 2


@pytest.mark.parametrize("method", [optim.sgd, optim.adamw])
def test_frozen_weights_stay_bit_identical(model, method):
    nn.unfreeze(nn.freeze(model), "fc2")
    x = model.getParameters()[0]
    before = x.copy()
    config = {"learningRates": nn.learningRates(model), "weightDecays": nn.weightDecays(model, 0.1)}
    config |= {"momentum": 0.9} if method is optim.sgd else {}
    for _ in range(3):
        method(nn.closure(model, nn.MSECriterion(), np.ones((4, 2)), np.ones((4, 2))), x, config)
    assert x[:9].tobytes() == before[:9].tobytes()
    assert (x[9:] != before[9:]).all()


def test_shared_weights_have_one_factor():
    first = nn.Linear(2, 2)
    model = nn.Sequential(first, first.clone("weight", "gradWeight"))
    nn.unfreeze(nn.freeze(model), model[1])
    assert nn.learningRates(model).tolist() == [1, 1, 1, 1, 0, 0, 1, 1]
    first.learningRateMultipliers = {"weight": 3}
    with pytest.raises(ValueError, match="shares its weight"):
        nn.learningRates(model)


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["fc3"], "Did you mean"),
        ([["fc1", nn.Dropout]], "no layer"),
        ([nn.Tanh], "no parameters"),
        ([None, "biases"], "Did you mean 'bias'"),
        ([0], "such as model"),
        ([[]], "layers must be"),
    ],
)
def test_empty_selection_raises_and_changes_nothing(model, arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        nn.freeze(model, *arguments)
    assert (nn.learningRates(model) == 1).all()


def test_invalid_factors_are_rejected(model):
    with pytest.raises(ValueError, match="0 or more"):
        nn.setMultipliers(model, learningRate=-1)
    model[1].weightDecayMultipliers = {"bais": 0}
    with pytest.raises(ValueError, match=r"fc2\.weightDecayMultipliers.*'bais'"):
        nn.weightDecays(model, 1)


@pytest.mark.parametrize("method", [optim.sgd, optim.lbfgs])
def test_freezing_holds_in_a_handwritten_loop(model, method):
    criterion = nn.MSECriterion()
    parameters, gradParameters = model.getParameters()
    nn.freeze(model, "fc1")
    initial = parameters.copy()
    inputs = np.ones((4, 2))

    def feval(x):
        gradParameters.fill(0)
        loss, gradOutput = criterion(model.forward(inputs), inputs)
        model.backward(inputs, gradOutput)
        return loss, gradParameters

    method(feval, parameters, {"weightDecay": 0.1} if method is optim.sgd else {})
    assert parameters[:9].tobytes() == initial[:9].tobytes()
    assert (parameters[9:] != initial[9:]).all()
