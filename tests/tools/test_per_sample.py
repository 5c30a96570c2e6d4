import numpy as np
import pytest
from catalogue import entries
from torch7_cases import assert_close

import nnmod as nn
from nnmod.caffe.layers.normalization import BatchNorm
from nnmod.core.criterion import get_sample
from nnmod.tools import per_sample
from nnmod.trees import is_table

RANDOM = np.random.default_rng(0)
LABELS = np.array([2, 0, 1])


def compute_looped_gradients(model, criterion, inputs, targets, batches=False):
    gradient = model.getParameters()[1]
    rows = []
    for i in range(len(targets)):
        input, target = (
            (inputs[i, None], targets[i, None]) if batches else (get_sample(inputs, i), targets[i])
        )
        gradient.fill(0)
        model.backward(input, criterion.backward(model.forward(input), target))
        rows.append(gradient.copy())
    return np.array(rows)


@pytest.fixture
def forbid_sample_loop(monkeypatch):
    monkeypatch.delattr(per_sample._PerSampleEvaluator, "_run_sample_loop")


def assert_matches_loop(model, criterion, inputs, targets, batches=False):
    actual = nn.perSampleGradients(model.double(), criterion, inputs, targets)
    assert_close(
        actual, compute_looped_gradients(model, criterion, inputs, targets, batches), 1e-10
    )


def create_convnet(*middle):
    first = nn.SpatialConvolution(2, 4, 3, 2, 1, 2, 1, groups=2)
    last = nn.SpatialMaxPooling(2, 2), nn.View(16), nn.Linear(16, 3), nn.LogSoftMax()
    return nn.Sequential(first, *middle, nn.Tanh(), *last)


def has_parameters_and_array_output(entry):
    module = entry.build()
    input = entry.draw(0)
    return entry.per_sample and module.parameters()[0] and not is_table(module.forward(input))


@pytest.mark.parametrize(
    "entry",
    list(filter(has_parameters_and_array_output, entries())),
    ids=lambda e: type(e.build()).__name__,
)
def test_every_module_with_parameters_matches_the_loop(entry):
    module = entry.build().double()
    inputs = entry.draw(0)
    assert_matches_loop(module, nn.MSECriterion(), inputs, np.cos(module.forward(inputs)))


@pytest.mark.parametrize(
    "criterion",
    [
        nn.ClassNLLCriterion(),
        nn.ClassNLLCriterion([1, 2, 5]),
        nn.ClassNLLCriterion([1, 2, 5], False),
        nn.ClassNLLCriterion(ignoreIndex=1),
        nn.MultiCriterion().add(nn.ClassNLLCriterion([3, 2, 1]), 2),
    ],
)
@pytest.mark.parametrize("count", [1, 3])
def test_convnet_takes_one_pass_with_any_class_weights(forbid_sample_loop, criterion, count):
    model = create_convnet(nn.SpatialFullConvolution(4, 4, 1, 1, groups=2), nn.PReLU())
    assert_matches_loop(model, criterion, RANDOM.normal(size=(count, 2, 7, 5)), LABELS[:count])


def test_batch_normalization_uses_running_statistics_and_nothing_changes(forbid_sample_loop):
    model = create_convnet(norm := nn.SpatialBatchNormalization(4)).double()
    inputs = RANDOM.normal(size=(3, 2, 7, 5))
    criterion = nn.ClassNLLCriterion()
    gradOutput = np.cos(model.forward(inputs))
    gradInput = model.backward(inputs, gradOutput)
    state = [*model.getParameters(), norm.running_mean, norm.running_var]
    before = np.hstack(state)
    actual = nn.perSampleGradients(model, criterion, inputs + 1, LABELS)
    assert (np.hstack(state) == before).all() and norm.train
    assert_close(model.backward(inputs, gradOutput), gradInput, 0)
    assert_close(
        actual,
        compute_looped_gradients(model.evaluate(), criterion, inputs + 1, LABELS, batches=True),
        1e-10,
    )


@pytest.mark.parametrize("tie", ["same module", "shared", "transposed", "unused"])
def test_shared_weights_accumulate_in_the_same_columns(forbid_sample_loop, tie):
    first = nn.Linear(3, 3)
    second = {"same module": first, "shared": first.clone("weight")}.get(tie, nn.Linear(3, 3))
    if tie == "transposed":
        second.weight = first.weight.T
    if tie == "unused":
        second = nn.Sequential(nn.ConcatTable(nn.Identity(), second), nn.SelectTable(0))
    model = nn.Sequential(first, nn.Tanh(), second)
    assert_matches_loop(model, nn.MSECriterion(), *RANDOM.normal(size=(2, 4, 2, 3)))


def test_embedding_and_lstm_take_one_pass(forbid_sample_loop):
    table = nn.LookupTable(4, 3).scaleGradByFreq()
    model = nn.Sequential(table, nn.LSTM(3, 3), nn.Select(-2, -1))
    assert_matches_loop(model, nn.CrossEntropyCriterion(), RANDOM.integers(0, 4, (3, 5)), LABELS)


def test_batch_only_model_takes_one_pass(forbid_sample_loop):
    branches = nn.Concat(1, nn.SpatialConvolution(2, 1, 1, 1), nn.Identity())
    model = nn.Sequential(branches, nn.Flatten(), nn.Linear(12, 3))
    assert_matches_loop(
        model, nn.CrossEntropyCriterion(), RANDOM.normal(size=(3, 2, 2, 2)), LABELS, True
    )


@pytest.mark.parametrize("layer", [nn.Sum(0), nn.Sum(1), nn.Select(1, 0), nn.Max(-2)], ids=repr)
def test_axes_refer_to_one_sample_when_all_sizes_are_equal(layer):
    model = nn.Sequential(nn.Linear(3, 3), layer)
    assert_matches_loop(model, nn.CrossEntropyCriterion(), RANDOM.normal(size=(3, 3, 3)), LABELS)


class Centered(nn.Module):
    def __init__(self):
        self.weight = np.arange(3.0)
        self.calls = 0

    def updateOutput(self, input):
        self.calls += 1
        return (input - input.mean()) * self.weight

    def updateGradInput(self, input, gradOutput):
        return gradOutput * self.weight - (gradOutput * self.weight).mean()

    def accGradParameters(self, input, gradOutput, scale=1):
        self.gradWeight += ((input - input.mean()) * gradOutput).reshape(3)


@pytest.mark.parametrize("batches", [False, True])
def test_user_module_is_called_per_sample(batches):
    custom = Centered()
    model = nn.Sequential(nn.Linear(2, 3), custom, *[nn.BatchNormalization(3)] * batches)
    inputs = RANDOM.normal(size=(3, 2))
    assert_matches_loop(model, nn.CrossEntropyCriterion(), inputs, LABELS, batches)
    assert custom.calls == 3  # those of the test's own loop


def test_table_input_takes_one_pass(forbid_sample_loop):
    model = nn.Sequential(nn.ParallelTable(nn.Linear(2, 3), nn.Linear(4, 3)), nn.CMulTable())
    inputs = [RANDOM.normal(size=(3, 2)), RANDOM.normal(size=(3, 4))]
    assert_matches_loop(model, nn.CrossEntropyCriterion(), inputs, LABELS.tolist())


@pytest.mark.parametrize(
    "width, labels, message",
    [
        (4, LABELS, "Linear: expected"),
        (2, LABELS + 1, "label 3"),
        (2, [0, 1], r"starts with \(3,\)"),
    ],
)
def test_invalid_input_is_rejected_without_side_effects(width, labels, message):
    model = nn.Linear(2, 3)
    model.getParameters()[1].fill(7)
    with pytest.raises(ValueError, match=message):
        nn.perSampleGradients(model, nn.CrossEntropyCriterion(), np.ones((3, width)), labels)
    assert (model.getParameters()[1] == 7).all()


@pytest.mark.parametrize("middle", [nn.Tanh, Centered])
def test_frozen_parameters_have_zero_columns(middle):
    model = nn.Sequential(nn.Linear(2, 3), middle(), nn.Linear(3, 3)).double()
    arguments = nn.CrossEntropyCriterion(), RANDOM.normal(size=(3, 2)), LABELS
    expected = compute_looped_gradients(model, *arguments)
    expected[:, :9] = expected[:, -3:] = 0
    nn.freeze(nn.freeze(model, model[0]), model[2], "bias")
    assert_close(nn.perSampleGradients(model, *arguments), expected, 1e-10)


@pytest.mark.parametrize("use_global_statistics", [None, False])
def test_caffe_normalization_treats_each_sample_alone(use_global_statistics):
    normalization = BatchNorm(4, 1e-5, 0.9, use_global_statistics)
    model = create_convnet(normalization).double()
    inputs = RANDOM.normal(size=(3, 2, 7, 5))
    model.forward(inputs)
    statistics = normalization.meanSum.copy()
    actual = nn.perSampleGradients(model, nn.ClassNLLCriterion(), inputs, LABELS)
    assert_close(normalization.meanSum, statistics, 0)
    expected = compute_looped_gradients(
        model.evaluate(), nn.ClassNLLCriterion(), inputs, LABELS, batches=True
    )
    assert_close(actual, expected, 1e-10)


def test_rows_do_not_depend_on_state_left_by_earlier_samples():
    model = nn.Sequential(nn.LSTM(2, 3, rememberStates=True), nn.Select(-2, -1))
    inputs = np.tile(RANDOM.normal(size=(1, 4, 2)), (2, 1, 1))
    first, second = nn.perSampleGradients(model, nn.CrossEntropyCriterion(), inputs, [1, 1])
    assert_close(second, first, 0)


def test_graph_takes_one_pass(forbid_sample_loop):
    x = nn.Linear(2, 3)()
    model = nn.Sequential(nn.gModule(x, nn.CAddTable()([x, nn.Linear(3, 3)(x)])))
    assert_matches_loop(model, nn.CrossEntropyCriterion(), RANDOM.normal(size=(3, 2)), LABELS)
