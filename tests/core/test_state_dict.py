"""Named parameters and running statistics."""

import numpy as np
import pytest
from catalogue import entries

import nnmod as nn


def set_name(module, name):
    module.name = name
    return module


def build_model():
    block = nn.Sequential(nn.Linear(3, 3, False), set_name(nn.BatchNormalization(3), "bn"))
    return nn.Sequential(set_name(nn.Linear(2, 3), "fc"), nn.ReLU(), block)


def test_keys_use_names_or_positions():
    statistics = ["2.bn.running_mean", "2.bn.running_var"]
    parameters = ["fc.weight", "fc.bias", "2.0.weight", "2.bn.weight", "2.bn.bias"]
    assert list(build_model().stateDict()) == parameters + statistics


def test_empty_name_adds_no_level_and_duplicate_names_use_positions():
    wrapper = set_name(nn.Sequential(set_name(nn.Mul(), "inner")), "")
    model = nn.Sequential(wrapper, set_name(nn.Mul(), "a"), set_name(nn.Mul(), "a"))
    assert list(model.stateDict()) == ["inner.weight", "1.weight", "2.weight"]
    with pytest.raises(ValueError, match=r"two arrays have the key 'inner\.weight'"):
        model.add(set_name(nn.Mul(), "inner")).stateDict()


def test_user_module_uses_attribute_names():
    class Network(nn.Module):
        def __init__(self):
            self.stem = nn.Mul()
            self.blocks = [nn.Mul(), nn.Mul()]
            self.heads = {"left": nn.Mul()}
            self.addParameter("gain", (2,))

    class Listed(nn.Module):
        def __init__(self):
            self.tables = [np.ones(2, np.float32)]
            self.gradTables = [np.zeros(2, np.float32)]

        def parameters(self):
            return self.tables, self.gradTables

    children = ["stem.weight", "blocks.0.weight", "blocks.1.weight", "heads.left.weight"]
    assert list(Network().stateDict()) == ["gain", *children]
    assert list(Listed().stateDict()) == ["tables.0"]


def test_loading_is_in_place_and_reaches_compiled_graphs():
    source = build_model()
    model = build_model().evaluate()
    inputs = np.random.default_rng(0).normal(size=(5, 2))
    source.forward(inputs)
    parameters = model.getParameters()[0]
    model.forward(inputs)
    arrays = {key: array.astype(np.float64) for key, array in source.stateDict().items()}
    assert model.loadStateDict(arrays | {"2.bn.num_batches_tracked": np.array(7)}) == ([], [])
    assert model.getParameters()[0] is parameters
    assert (parameters == source.getParameters()[0]).all()
    assert (model.forward(inputs) == source.evaluate().forward(inputs)).all()
    model.stateDict()["fc.weight"].fill(9)
    assert not (parameters == 9).any()


def test_state_dict_covers_all_parameters_of_every_module():
    for entry in entries():
        model = entry.build()
        arrays = model.stateDict()
        parameters = model.getParameters()[0]
        expected = parameters.copy()
        parameters.fill(np.nan)
        model.loadStateDict(arrays)
        np.testing.assert_array_equal(parameters, expected, repr(model))


def test_error_lists_every_mismatch_and_changes_nothing():
    model = build_model()
    before = model.stateDict()
    arrays = build_model().stateDict() | {"fc.bias": np.ones((3, 1)), "2.0.weight": "text", "x": 1}
    del arrays["2.bn.running_var"]
    with pytest.raises(ValueError) as error:
        model.loadStateDict(arrays)
    for problem in (
        "'fc.bias': expected shape (3,), got (3, 1)",
        "'2.0.weight': expected real numbers",
        "'2.bn.running_var': missing",
        "'x': not a key",
    ):
        assert problem in str(error.value)
    np.testing.assert_equal(model.stateDict(), before)


def test_lenient_loading_returns_unmatched_keys_but_checks_shapes():
    model = nn.Linear(1, 2)
    result = model.loadStateDict({"bias": [1, 2], "other": 0}, strict=False)
    assert (result.missing, result.unexpected) == (["weight"], ["other"])
    assert model.bias.tolist() == [1, 2]
    with pytest.raises(ValueError, match="expected shape"):
        model.loadStateDict({"bias": [1]}, strict=False)
    with pytest.raises(ValueError, match="no key matches"):
        model.loadStateDict({"module.bias": [1, 2]}, strict=False)


def test_tied_weights_need_one_key_and_must_agree():
    layer = nn.Linear(1, 1, False)
    model = nn.Sequential(layer, layer.clone("weight", "gradWeight"))
    model.getParameters()
    model.loadStateDict({"1.weight": [[3]]})
    assert layer.weight == 3
    with pytest.raises(ValueError, match=r"ties it to '0\.weight'"):
        model.loadStateDict({"0.weight": [[1]], "1.weight": [[2]]})


def test_own_arrays_can_be_swapped():
    model = nn.Sequential(nn.Mul(), nn.Mul())
    expected = model.getParameters()[0][::-1].copy()
    model.loadStateDict({"0.weight": model[1].weight, "1.weight": model[0].weight})
    assert (model.getParameters()[0] == expected).all()
