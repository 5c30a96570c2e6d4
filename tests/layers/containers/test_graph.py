"""gModule and its nodes."""

import pickle

import numpy as np
import pytest

import nnmod as nn

X = np.linspace(-1, 1, 6, dtype=np.float32).reshape(2, 3)


class GradientProbe(nn.Module):
    def updateOutput(self, input):
        return input

    def updateGradInput(self, input, gradOutput):
        self.was_called = True
        return gradOutput


def test_calling_a_module_on_arrays_runs_forward():
    np.testing.assert_allclose(nn.Tanh()(X), np.tanh(X), 1e-6)
    np.testing.assert_allclose(nn.CAddTable()([X, X]), 2 * X)


def test_nested_graphs_compute_the_expected_output():
    a = nn.Identity()()
    b = nn.Tanh()()
    linear = nn.Linear(3, 3)
    inner = nn.gModule([a, b], [nn.CAddTable()([linear([a]), b]), b])
    x = nn.Identity()()
    total, activated = inner([x, x]).split(2)
    output = nn.Sequential(nn.gModule([x], [activated, total])).forward(X)
    expected = X @ linear.weight.T + linear.bias + np.tanh(X)
    np.testing.assert_allclose(output, [np.tanh(X), expected], atol=1e-6)


def test_module_shared_by_two_nodes_is_listed_once():
    x = nn.Identity()()
    shared = nn.Linear(3, 3)
    graph = nn.gModule(x, shared(shared(x)))
    assert len(graph) == 2 and graph.getParameters()[0].size == 12


def test_unused_input_has_zero_gradient():
    a = nn.Identity()()
    b = nn.Identity()()
    graph = nn.gModule([a, b], [b])
    graph.forward([X, X])
    np.testing.assert_array_equal(graph.backward([X, X], X), [0 * X, X])


def test_deep_graph_does_not_exceed_recursion_limit():
    node = x = nn.Identity()()
    for _ in range(3000):
        node = nn.Identity()(node)
    graph = pickle.loads(pickle.dumps(nn.gModule(x, node)))
    np.testing.assert_array_equal(graph.forward(X), X)
    np.testing.assert_array_equal(graph.backward(X, 2 * X), 2 * X)


def test_unneeded_gradients_are_skipped():
    probe = GradientProbe()
    linear = nn.Linear(3, 2)
    x = probe()
    graph = nn.gModule(x, linear(x))
    probe.gradInput = None
    graph.forward(X)
    assert graph.backward(X, np.ones((2, 2))) is None
    assert not hasattr(probe, "was_called")
    np.testing.assert_array_equal(linear.gradBias, [2, 2])


def test_modules_are_in_depth_first_order():
    x = nn.Identity()()
    left = nn.Linear(3, 3)(x)
    right = nn.Linear(3, 3)(x)
    graph = nn.gModule(x, nn.CAddTable()([nn.Tanh()(left), nn.ReLU()(right)]))
    kinds = [type(module).__name__ for module in graph]
    assert kinds == ["Identity", "Linear", "Tanh", "Linear", "ReLU", "CAddTable"]


def test_node_names_appear_in_lookup_and_errors():
    x = nn.Identity()()
    linear = nn.Linear(4, 2)
    graph = nn.gModule(x, linear(x).annotate(name="scores"))
    assert graph["scores"] is linear and linear.name == "scores"
    assert "(1): node0 -> nn.Linear(4 -> 2) -> scores" in repr(graph)
    with pytest.raises(LookupError, match="the names are: scores"):
        graph.get("score")
    with pytest.raises(ValueError, match=r"gModule\[1\] 'scores' Linear: expected"):
        graph.forward(X)


def test_modules_can_be_replaced_but_not_added():
    x = nn.Tanh()()
    graph = nn.gModule(x, x)
    graph[0] = nn.ReLU()
    with pytest.raises(TypeError, match="not added or removed"):
        graph.add(nn.Tanh())
    np.testing.assert_array_equal(graph.forward(X), np.maximum(X, 0))


def test_invalid_graphs_are_rejected():
    a = nn.Identity()()
    b = nn.Identity()().annotate("b")
    total = nn.CAddTable()([a, b])
    with pytest.raises(ValueError, match="'b'>, which is not among the inputs"):
        nn.gModule(a, total)
    with pytest.raises(ValueError, match="called without arguments"):
        nn.gModule(total, total)
    with pytest.raises(ValueError, match="twice"):
        nn.gModule([a, a], a)
    with pytest.raises(TypeError, match="gModule: expected nodes, got Tanh"):
        nn.gModule(a, nn.Tanh())
    with pytest.raises(TypeError, match="expected nodes, got ndarray"):
        nn.CAddTable()([a, X])
    total.source = a, nn.Tanh()(total)
    with pytest.raises(ValueError, match="cycle"):
        nn.gModule(a, total)


def test_tables_of_wrong_length_are_rejected():
    a = nn.Identity()().annotate("a")
    b = nn.Identity()()
    with pytest.raises(ValueError, match="gModule: expected a list of 2 entries, got an array"):
        nn.gModule([a, b], [a, b]).forward(X)
    with pytest.raises(ValueError, match="splitting a: expected a list of 2 entries, got one of 3"):
        nn.gModule(a, a.split(2)).forward([X, X, X])


def test_large_fan_out_and_fan_in():
    x = nn.Identity()()
    graph = nn.gModule(x, nn.CAddTable()([nn.Identity()(x) for _ in range(1000)]))
    ones = np.ones_like(X)
    np.testing.assert_array_equal(graph.forward(ones), 1000 * ones)
    np.testing.assert_array_equal(graph.backward(ones, ones), 1000 * ones)
