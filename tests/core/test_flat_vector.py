import copy
import pickle

import numpy as np
import pytest

import nnmod as nn
import optim

SHARED = "weight", "bias", "gradWeight", "gradBias"


def create_network():
    return nn.Sequential(nn.Linear(3, 2), nn.Sequential(nn.Tanh(), nn.Linear(2, 4)))


def run_step(vector):
    optim.sgd(lambda x: (0.0, np.ones_like(x)), vector, {"learningRate": 1})


def test_the_vector_holds_weight_then_bias_layer_by_layer():
    model = create_network()
    expected = np.concatenate([array.ravel() for array in model.parameters()[0]])
    parameters, gradient = model.getParameters()
    np.testing.assert_array_equal(parameters, expected, strict=True)
    assert not gradient.any()
    parameters[:] = np.arange(20)
    assert model[0].bias.tolist() == [6, 7] and model[1][1].weight[1].tolist() == [10, 11]


def test_every_call_returns_the_same_vectors_and_a_childs_are_slices():
    model = create_network()
    parameters, gradient = model.getParameters()
    child = model[1].getParameters()
    model.evaluate().float().add(nn.ReLU())
    assert model.getParameters()[0] is parameters and model.getParameters()[1] is gradient
    assert model[1].getParameters()[0] is child[0]
    child[0][:], child[1][:] = 5, 6
    assert (parameters[8:] == 5).all() and (gradient[8:] == 6).all() and not gradient[:8].any()
    run_step(parameters)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.double(),
        lambda model: model[0].double(),
        lambda model: model[1].add(nn.Linear(4, 1)),
        lambda model: model.modules.pop(0),
        lambda model: model.replace(lambda m: nn.Linear(3, 2) if m is model[0] else m),
        lambda model: model[0].noBias(),
        lambda model: setattr(model[0], "weight", np.ones((2, 3), np.float32)),
        lambda model: setattr(model[0], "gradWeight", np.ones((2, 3), np.float32)),
        lambda model: nn.Sequential(model, nn.Linear(4, 1)).getParameters(),
    ],
)
def test_a_vector_that_no_longer_drives_the_model_is_rejected(change):
    model = create_network()
    stale = model.getParameters()[0]
    change(model)
    for vector in (stale, stale[:3]):
        with pytest.raises(ValueError, match="getParameters"):
            run_step(vector)
    before = model.parameters()[0][0].copy()
    run_step(model.getParameters()[0])
    np.testing.assert_allclose(model.parameters()[0][0], before - 1, rtol=1e-6)


def test_a_layer_added_to_a_container_that_was_added_later_retires_the_vector_too():
    model = create_network()
    stale = model.getParameters()[0]
    model.add(nn.Sequential())[-1].add(nn.Linear(4, 1))
    with pytest.raises(ValueError, match="added"):
        run_step(stale)


@pytest.mark.parametrize("names", [SHARED, ("weight", "bias")])
def test_tied_weights_appear_once_and_their_gradients_add_up(names):
    first = nn.Linear(2, 2)
    model = nn.ConcatTable(first, first.clone(*names)).double()
    parameters, gradient = model.getParameters()
    x, before = np.array([1.0, 2.0]), parameters.copy()
    model.forward(x)
    model.backward(x, [np.array([1.0, 0.0]), np.array([10.0, 0.0])])
    assert gradient.tolist() == [11, 22, 0, 0, 11, 0]
    model.updateParameters(0.5)
    np.testing.assert_allclose(parameters, before - 0.5 * gradient)


def test_a_transposed_tie_survives_casting_flattening_and_copying():
    model = nn.Sequential(nn.Linear(3, 2), nn.Tanh(), nn.Linear(2, 3))
    model[2].weight = model[0].weight.T
    assert model.double().getParameters()[0].size == 6 + 2 + 3
    for duplicate in (
        model,
        model.clone(),
        copy.deepcopy(model),
        pickle.loads(pickle.dumps(model)),
    ):
        duplicate.getParameters()[0][1] = 9
        assert duplicate[2].weight[1, 0] == 9
        assert nn.Jacobian.testJacobianParameters(duplicate, np.ones(3)) < 1e-6


def test_a_tied_clone_outside_the_model_follows_its_weights():
    model = create_network()
    duplicate = model.clone(*SHARED)
    model.double().getParameters()[0][:] = 2
    assert (duplicate[0].weight == 2).all()
    assert duplicate.double().getParameters()[0] is model.getParameters()[0]


def test_a_tied_clone_that_shares_only_weights_has_its_own_gradient():
    model = create_network()
    parameters, gradient = model.getParameters()
    duplicate_parameters, duplicate_gradient = model.clone("weight", "bias").getParameters()
    assert duplicate_parameters is parameters and not np.shares_memory(gradient, duplicate_gradient)
    run_step(parameters)


def test_flattening_one_of_two_partly_tied_networks_retires_the_others_vector():
    a, b = create_network(), create_network()
    b[0].share(a[0], *SHARED)
    stale = a.getParameters()[0]
    b.getParameters()[0][:] = 3
    assert (a[0].weight == 3).all()
    with pytest.raises(ValueError, match="tied"):
        run_step(stale)


@pytest.mark.parametrize(
    "copy_function", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x, 5))]
)
def test_a_vector_copied_with_its_model_drives_the_copy(copy_function):
    model = create_network()
    duplicate, (parameters, gradient) = copy_function((model, model.getParameters()))
    assert duplicate.getParameters()[0] is parameters and duplicate.getParameters()[1] is gradient
    parameters[:] = 7
    assert (duplicate[0].weight == 7).all() and not (model[0].weight == 7).any()


def test_a_model_without_parameters_has_empty_vectors():
    assert [vector.shape for vector in nn.Tanh().getParameters()] == [(0,), (0,)]


def test_a_cast_container_casts_what_is_added_later():
    assert nn.Sequential().double().add(nn.Linear(2, 2))[0].weight.dtype == np.float64


COPY_FUNCTIONS = [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))]


@pytest.mark.parametrize("copy_function", COPY_FUNCTIONS)
@pytest.mark.parametrize("is_flat", [False, True])
def test_a_tie_to_a_slice_survives_copying(copy_function, is_flat):
    embedding, output = nn.LookupTable(100, 8), nn.Linear(8, 20)
    output.weight, output.gradWeight = embedding.weight[:20], embedding.gradWeight[:20]
    model = nn.Sequential(embedding, output, nn.Linear(20, 1))
    if is_flat:
        model.getParameters()
    assert copy_function(model).getParameters()[0].size == 800 + 20 + 21
    first, second = copy_function((embedding, output))
    assert np.shares_memory(first.weight, second.weight)
    assert not np.shares_memory(first.weight, embedding.weight)


def test_a_pickled_layer_holds_only_its_own_part_of_the_flat_vectors():
    model = nn.Sequential(nn.Linear(200, 200), nn.Linear(200, 2))
    model.getParameters()
    data = pickle.dumps(model[1])
    assert len(data) < 3 * model[1].weight.nbytes
    np.testing.assert_array_equal(pickle.loads(data).weight, model[1].weight)


def test_a_criterion_that_holds_weights_follows_them():
    class Penalty(nn.Criterion):
        def __init__(self, layers):
            self.arrays = []
            self.arrays.extend(layer.weight for layer in layers)

    model = create_network()
    penalty = Penalty([model[0]])
    model.getParameters()[0][:] = 3
    assert (penalty.arrays[0] == 3).all()


def test_backward_and_updateParameters_obey_the_multipliers():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    parameters, gradient = model.getParameters()
    nn.freeze(model, model[0], "weight")
    nn.setMultipliers(model, model[1], learningRate=2)
    model.backward(np.ones(2), model.forward(np.ones(2)))
    assert not gradient[:4].any() and gradient[4:].all()
    gradient[:] = 1
    expected = parameters - 0.5 * np.array([0] * 4 + [1] * 2 + [2] * 6)
    model.updateParameters(0.5)
    np.testing.assert_allclose(parameters, expected, atol=1e-6)


def test_a_retired_vector_is_read_only_but_the_layers_are_not():
    model = nn.Sequential(nn.Linear(2, 2))
    parameters = model.getParameters()[0]
    model.add(nn.Linear(2, 2)).getParameters()
    with pytest.raises(ValueError, match="read-only"):
        parameters -= 1
    model[0].weight[...] = 3
    assert model.getParameters()[0][:4].tolist() == [3] * 4
