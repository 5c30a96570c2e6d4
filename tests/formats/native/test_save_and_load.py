"""Round trips through nn.save and nn.load."""

import functools
import os
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import nnmod as nn
import optim
from nnmod.formats import limits
from nnmod.formats.native import encoding


@pytest.fixture
def path(tmp_path):
    return tmp_path / "saved.h5"


def round_trip(path, value):
    nn.save(path, value)
    return nn.load(path)


def assert_same(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, np.ndarray):
        assert (actual.dtype.name, actual.shape) == (expected.dtype.name, expected.shape)
        np.testing.assert_array_equal(actual, expected)
    elif isinstance(expected, dict):
        assert_same(list(actual.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    else:
        assert repr(actual) == repr(expected)


numeric = hnp.boolean_dtypes() | hnp.integer_dtypes() | hnp.floating_dtypes()
simple = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary()
plain_data = st.recursive(
    simple | hnp.arrays(numeric, hnp.array_shapes(min_dims=0, min_side=0)),
    lambda inner: (
        st.lists(inner)
        | st.tuples(inner, inner)
        | st.dictionaries(st.text() | st.integers(), inner)
    ),
    max_leaves=8,
)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(plain_data)
def test_plain_data_round_trips(tmp_path_factory, value):
    assert_same(round_trip(tmp_path_factory.getbasetemp() / "plain.h5", value), value)


def test_uncommon_types_round_trip(path):
    value = [np.float32(0.1), np.bool_(True), np.uint64(2**63), np.float64("nan"), 1 - 2j, {3}]
    value += [np.array([["cat", "ü"]]), np.array([1j]), slice(1, None), range(3), np.dtype("f4")]
    value += [{(1, "a/b"): None, "array": 0}, "\udc80", np.zeros(3, "u1,f4")["f1"]]
    assert_same(round_trip(path, value), value)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(st.tuples(hnp.basic_indices((4, 5, 6)), st.booleans()), min_size=1, max_size=4))
def test_views_keep_their_overlap(tmp_path_factory, selections):
    base = np.arange(120.0).reshape(4, 5, 6)
    views = [
        np.asarray(base[index].T if is_transposed else base[index])
        for index, is_transposed in selections
    ]
    loaded = round_trip(tmp_path_factory.getbasetemp() / "views.h5", views)
    assert_same(loaded, views)
    for arrays in (views, loaded):
        arrays[0][...] = -1
    assert_same(loaded, views)


def test_only_the_visible_part_of_an_array_is_stored(path):
    matrix = np.random.default_rng(0).random((500, 500))
    row = matrix[0].copy()
    value = [matrix[:, 0], matrix[:, 1], np.broadcast_to(row[5:7], (9, 2)), row[6:8]]
    assert_same(round_trip(path, value), value)
    assert path.stat().st_size < 20_000


@pytest.mark.parametrize("flat", [False, True])
def test_shared_weights_and_modules_stay_shared(path, flat):
    encoder = nn.Linear(4, 3)
    decoder = nn.Linear(3, 4)
    reused = nn.Linear(4, 4)
    decoder.weight = encoder.weight.T
    decoder.gradWeight = encoder.gradWeight.T
    model = nn.Sequential(encoder, decoder, reused, reused, reused.clone("weight", "gradWeight"))
    if flat:
        model.getParameters()
    restored = round_trip(path, model)
    assert restored[2] is restored[3]
    x = np.ones((2, 4), np.float32)
    for net in (model, restored):
        net.backward(x, net.forward(x))
        net.updateParameters(0.1)
    assert restored.getParameters()[0].size == 12 + 3 + 4 + 16 + 4 + 4
    assert_same(restored.getParameters(), model.getParameters())


def test_file_holds_parameters_once_and_no_activations(path):
    model = nn.Sequential(nn.Linear(200, 200), nn.Tanh(), nn.Linear(200, 50))
    parameters, gradParameters = model.getParameters()
    x = np.ones((500, 200), np.float32)
    model.backward(x, model.forward(x))
    before = gradParameters.copy(), model[1].output.copy()
    loaded = round_trip(path, {"model": model, "x": parameters})
    assert path.stat().st_size < parameters.nbytes + 10_000
    assert_same((gradParameters, model[1].output), before)
    assert loaded["model"].getParameters()[0] is loaded["x"]
    assert not loaded["model"].getParameters()[1].any()
    assert_same(round_trip(path, [model, gradParameters])[0].getParameters()[1], before[0])


def test_submodules_of_a_flat_model_store_only_their_parameters(path):
    model = nn.Sequential(nn.Linear(2, 300), nn.Linear(300, 300), nn.Linear(300, 2))
    model.getParameters()
    outer_layers = round_trip(path, nn.Sequential(model[0], model[2]))
    assert path.stat().st_size < 20_000
    expected = np.concatenate([model[0].getParameters()[0], model[2].getParameters()[0]])
    assert_same(outer_layers.getParameters()[0], expected)


def test_loaded_flat_vector_is_invalidated_by_add(path):
    model = nn.Sequential(nn.Linear(2, 2))
    model, x = round_trip(path, (model, model.getParameters()[0]))
    model.add(nn.Linear(2, 2))
    with pytest.raises(ValueError, match="added"):
        optim.sgd(lambda x: (0.0, x), x)


def test_clones_share_weights_but_not_gradients(path):
    layer = nn.Linear(100, 100, False)
    clones = round_trip(path, [layer.clone("weight") for _ in range(150)])
    assert np.shares_memory(clones[0].weight, clones[-1].weight)
    assert not np.shares_memory(clones[0].gradWeight, clones[-1].gradWeight)


@pytest.mark.parametrize("method", ["adam", "rprop", "lbfgs", "asgd"])
def test_training_resumes_exactly(path, method):
    nn.manualSeed(0)
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNormalization(4), nn.Dropout(), nn.Linear(4, 1))
    model[0].gradInput = None
    x = np.random.default_rng(0).normal(size=(8, 3))

    def train(model, criterion, state, random):
        nn.setRNGState(random)
        for _ in range(2):
            feval = nn.closure(model, criterion, x, x[:, :1])
            getattr(optim, method)(feval, model.getParameters()[0], state)
        return [model, criterion, state, nn.getRNGState()]

    checkpoint = train(model, nn.MSECriterion(), {}, nn.getRNGState())
    restored = train(*round_trip(path, checkpoint))[0]
    train(*checkpoint)
    assert_same(restored.evaluate().forward(x), model.evaluate().forward(x))
    assert restored.backward(x, x[:, :1]) is None


class Gate(nn.Module):
    def __init__(self, size):
        self.weight = np.full(size, 2, np.float32)
        self.inner = {"net": nn.Linear(size, size)}
        self.mask = None
        self.history = []

    @functools.cached_property
    def size(self):
        return len(self.weight)

    def updateOutput(self, input):
        self.mask = input > 0
        self.history.append(input)
        self.output = self.inner["net"].forward(input) * self.mask * self.weight / self.size
        return self.output

    def clearState(self):
        self.mask = None
        self.history.clear()
        return super().clearState()


def test_user_class_is_saved_without_the_caches_that_clearState_drops(path):
    gate = Gate(3).evaluate()
    x = np.ones((20_000, 3), np.float32)
    expected = gate.forward(x)
    restored = round_trip(path, gate)
    assert path.stat().st_size < 10_000
    assert gate.mask.shape == gate.inner["net"].output.shape == gate.history[0].shape == x.shape
    assert (type(restored), restored.train, restored.mask) == (Gate, False, None)
    assert_same(restored.forward(x), expected)


def test_user_class_is_found_after_a_move_or_redefinition(path):
    def define_class(module):
        return type("MovedLayer", (nn.Module,), {"__module__": module})

    nn.save(path, define_class("script")())
    redefined = define_class("script")
    assert type(nn.load(path)) is redefined
    redefined.__module__ = "elsewhere"
    for module_class in nn.Module.__subclasses__():
        if module_class.__module__ == "script":
            module_class.__name__ = module_class.__qualname__ = "Gone"
    assert type(nn.load(path)) is redefined
    other_class = define_class("other")
    with pytest.raises(
        ValueError, match=f"elsewhere:MovedLayer, {other_class.__module__}:MovedLayer"
    ):
        nn.load(path)


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("hook", print, "hook is of type builtin_function"),
        ("table", {"rng": [np.random.default_rng()]}, r"table\['rng'\]\[0\] is of type Generator"),
        ("objects", np.array([None]), "objects is an array of object"),
        ("forward", nn.Tanh(), "forward shadows a method or field of Tanh"),
    ],
)
def test_unsupported_value_is_located_and_nothing_is_written(path, name, value, cause):
    nn.save(path, "earlier")
    model = nn.Sequential(nn.Linear(2, 2), nn.Tanh())
    setattr(model[1], name, value)
    with pytest.raises(TypeError, match=rf"saved.h5: obj\['net'\].modules\[1\].{cause}"):
        nn.save(path, {"net": model})
    assert nn.load(path) == "earlier"
    assert os.listdir(path.parent) == [path.name]


def test_cycles_deep_nesting_and_swapped_arguments_are_rejected(path):
    cycle = []
    cycle.append(cycle)
    with pytest.raises(ValueError, match=r"obj\[0\] refers back"):
        nn.save(path, cycle)
    nested = functools.reduce(lambda inner, _: nn.Sequential(inner), range(99), nn.Tanh())
    assert len(round_trip(path, nested).listModules()) == 100
    with pytest.raises(ValueError, match="nested more than 200"):
        nn.save(path, [nested, [[nested]]])
    with pytest.raises(TypeError, match="path first"):
        nn.save(nested, path)


@pytest.mark.parametrize("limit", [100, 100_000])
def test_full_disk_keeps_the_existing_file(path, limit):
    pytest.importorskip("resource")
    nn.save(path, "earlier")
    script = f"""
import resource, h5py, numpy, nnmod
resource.setrlimit(resource.RLIMIT_FSIZE, ({limit}, {limit}))
nnmod.save({str(path)!r}, numpy.ones(100_000))
"""
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    run = subprocess.run([sys.executable, "-B", "-c", script], capture_output=True, env=environment)
    assert run.returncode == 1
    assert b"File too large" in run.stderr and b"saved.h5'" in run.stderr.splitlines()[-1]
    assert nn.load(path) == "earlier"
    assert os.listdir(path.parent) == [path.name]


def test_loading_allocates_only_weights_and_gradients(path):
    nn.save(path, nn.Linear(1000, 1000))
    tracemalloc.start()
    nn.load(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2.2 * path.stat().st_size


@pytest.mark.gpu
def test_gpu_model_loads_on_the_cpu(path):
    model = nn.Sequential(nn.Linear(3, 2), nn.Tanh())
    x = np.ones((2, 3), np.float32)
    expected = model.forward(x)
    restored, parameters = round_trip(path, [model.cuda(), model.getParameters()[0]])
    assert restored.getParameters()[0] is parameters
    assert_same(restored.forward(x), expected)


class Reducing(nn.Module):
    def __init__(self, type):
        self.type = type

    def updateOutput(self, input):
        return getattr(np, self.type)(input, keepdims=True)


def test_attribute_may_be_named_type(path):
    model = round_trip(path, nn.Sequential(Reducing("max"))).double()
    assert model[0].type == "max" and model.type() == "torch.DoubleTensor"
    assert model.forward(np.arange(3)).tolist() == [2]


def test_values_past_the_loaders_limits_are_not_saved(path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_MODULE_COUNT", 3)
    monkeypatch.setattr(encoding, "MAX_STRING_ARRAY_CHARACTERS", 5)
    with pytest.raises(ValueError, match=r"saved.h5.*more than 3 modules"):
        nn.save(path, nn.Sequential(*[nn.Tanh()] * 3))
    with pytest.raises(ValueError, match=r"saved.h5.*more than 5 characters"):
        nn.save(path, np.array(["abc", "d"]))
    assert not os.listdir(path.parent)
