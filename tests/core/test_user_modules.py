"""Modules written with Torch7's habits, against built-in ones that compute the same."""

import numpy as np
import pytest

import nnmod as nn

X, Y = np.random.default_rng(0).normal(size=(2, 5, 4))


class Chain(nn.Container):
    """Its accGradParameters reads what updateGradInput left in the children."""

    def updateOutput(self, input):
        for module in self:
            input = module.updateOutput(input)
        return input

    def _iter_reversed(self, input):
        inputs = [input, *(module.output for module in self[:-1])]
        return zip(self[::-1], inputs[::-1], strict=True)

    def updateGradInput(self, input, gradOutput):
        for module, child_input in self._iter_reversed(input):
            gradOutput = module.updateGradInput(child_input, gradOutput)
        return gradOutput

    def accGradParameters(self, input, gradOutput, scale):
        for module, child_input in self._iter_reversed(input):
            module.accGradParameters(child_input, gradOutput, scale)
            gradOutput = module.gradInput


class Wrapper(nn.Module):
    def __init__(self, *modules):
        self.inner = nn.Sequential(*modules)

    def forward(self, input):
        return self.inner.forward(input)

    def backward(self, input, gradOutput):
        return self.inner.backward(input, gradOutput)


class AllInOne(nn.Container):
    def updateOutput(self, input):
        return self[0].forward(input)

    def updateGradInput(self, input, gradOutput):
        return self[0].backward(input, gradOutput)


class Negated(nn.Sequential):
    def forward(self, input):
        return -super().forward(input)

    def backward(self, input, gradOutput, scale=1.0):
        return super().backward(input, -gradOutput, scale)


class Unscaled(nn.Linear):
    def accGradParameters(self, input, gradOutput):
        super().accGradParameters(input, gradOutput)


def create_layers():
    nn.manualSeed(0)
    return nn.Linear(4, 3), nn.Tanh(), nn.Linear(3, 4)


def run_step(model):
    return nn.closure(model, nn.MSECriterion(), X, Y)(model.getParameters()[0])


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(
    "build",
    [
        Chain,
        Wrapper,
        lambda *modules: AllInOne(nn.Sequential(*modules)),
        lambda *modules: Negated(*modules, nn.MulConstant(-1)),
    ],
)
def test_a_closure_runs_a_users_container_as_it_is_written(build, nested):
    model = nn.Sequential(build(*create_layers())) if nested else build(*create_layers())
    for actual, expected in zip(
        run_step(model), run_step(nn.Sequential(*create_layers())), strict=True
    ):
        np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_a_backward_set_on_one_layer_is_called_by_its_container():
    model = nn.Sequential(*create_layers())
    run_step(model)
    model[2].backward = lambda input, gradOutput: model[2].updateGradInput(input, gradOutput)
    run_step(model)
    assert model[0].gradWeight.any() and not model[2].gradWeight.any()


def test_accGradParameters_may_leave_out_the_scale():
    layer = Unscaled(4, 4)
    layer.forward(X)
    layer.backward(X, Y, 0.5)
    np.testing.assert_allclose(layer.gradWeight, 0.5 * Y.T @ X, atol=1e-6)


def test_a_layer_whose_parameters_are_none_is_left_out_of_the_flat_vector():
    frozen = type("Frozen", (nn.Linear,), {"parameters": lambda self: None})
    assert run_step(nn.Sequential(nn.Linear(4, 3), frozen(3, 4)))[1].shape == (15,)


def test_replace_and_listModules_reach_what_a_users_module_holds_once():
    model = Negated(*create_layers())
    model.activation, model.extra = model[1], {"a": nn.Tanh()}
    assert len(model.listModules()) == 5
    model.replace(lambda module: nn.ReLU() if isinstance(module, nn.Tanh) else module)
    assert model.activation is model[1]
    assert [type(model[1]), type(model.extra["a"])] == [nn.ReLU, nn.ReLU]


def test_a_gradient_assigned_in_backward_reaches_the_flat_vector():
    class Assigning(nn.Linear):
        def accGradParameters(self, input, gradOutput, scale=1.0):
            self.gradWeight = self.gradWeight + scale * gradOutput.T @ input

    model = nn.Sequential(Assigning(4, 4, False))
    parameters, gradParameters = model.getParameters()
    model.forward(X)
    model.backward(X, Y), model.backward(X, Y)
    np.testing.assert_allclose(gradParameters, 2 * (Y.T @ X).ravel(), atol=1e-5)
    assert model.getParameters()[0] is parameters


def test_a_parameter_without_accGradParameters_is_an_error_unless_it_is_frozen():
    class Gain(nn.Module):
        def __init__(self):
            self.addParameter("weight", (4,))

        def updateOutput(self, input):
            return input * self.weight

        def updateGradInput(self, input, gradOutput):
            return gradOutput * self.weight

    model = nn.Sequential(nn.Linear(4, 4), Gain())
    with pytest.raises(NotImplementedError, match=r"\[1\] Gain: .*'weight'.*write accGradParam"):
        run_step(model)
    assert run_step(nn.freeze(model, model[1]))[0] == pytest.approx(np.mean(Y * Y))


@pytest.mark.parametrize("base", [nn.Module, nn.Sequential])
def test_a_forward_without_a_gradient_says_which_methods_to_write(base):
    class Squashing(base):
        def forward(self, input):
            return np.tanh(input if base is nn.Module else super().forward(input))

    with pytest.raises(NotImplementedError, match=r"^Squashing: [^:]*: write updateOutput"):
        run_step(Squashing())
