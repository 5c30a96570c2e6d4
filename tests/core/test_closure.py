import numpy as np
import pytest
from graphs import get_counts
from loops import create_sample_closure

import nnmod as nn
import optim


class Cubic(nn.Criterion):
    def updateOutput(self, input, target):
        return -(input[int(target)] ** 3)

    def updateGradInput(self, input, target):
        return -3 * input**2 * (np.arange(len(input)) == target)


class Unscaled(nn.Linear):
    def accGradParameters(self, input, gradOutput, scale=1):
        super().accGradParameters(input, gradOutput)


def create_convnet(last=nn.Linear):
    nn.manualSeed(0)
    layers = nn.SpatialConvolution(1, 3, 3, 3), nn.ReLU(), nn.SpatialMaxPooling(2, 2), nn.View(12)
    return nn.Sequential(*layers, last(12, 4), nn.LogSoftMax())


def draw_batch(size, seed=0):
    random = np.random.default_rng(seed)
    return random.normal(size=(size, 1, 6, 6)), random.integers(0, 4, size)


@pytest.mark.parametrize("size", [1, 5])
@pytest.mark.parametrize("last", [nn.Linear, Unscaled])
@pytest.mark.parametrize(
    "criterion", [nn.ClassNLLCriterion(), nn.ClassNLLCriterion(None, False), Cubic()]
)
def test_it_gives_what_the_per_sample_loop_gives(size, last, criterion):
    model = create_convnet(last).double()
    parameters = model.getParameters()[0]
    for seed in range(3):
        x = parameters * 0.9
        expected_loss, expected = create_sample_closure(model, criterion, *draw_batch(size, seed))(
            x
        )
        expected, feval = expected.copy(), nn.closure(model, criterion, *draw_batch(size, seed))
        parameters[:] = 0
        loss, gradient = feval(x)
        assert type(loss) is float and loss == pytest.approx(expected_loss, rel=1e-12)
        np.testing.assert_allclose(gradient, expected, atol=1e-12)
        assert feval.output.shape == (size, 4)
    traces_before, replays_before = get_counts(model)
    feval(x)
    assert get_counts(model) == (traces_before, replays_before + 1)


def test_backward_still_belongs_to_the_latest_forward():
    model, (x, _) = create_convnet(), draw_batch(2)
    expected = model.backward(x, model.forward(x))
    output = model.forward(x)
    nn.closure(model, nn.ClassNLLCriterion(), *draw_batch(3, 1))(model.getParameters()[0])
    np.testing.assert_array_equal(model.backward(x, output), expected)


@pytest.mark.parametrize("labels", [[0, 4], [-1, 1], [0.5, 1], [np.nan, 1]])
def test_a_bad_label_is_rejected_before_anything_changes(labels):
    model, criterion = create_convnet(), nn.ClassNLLCriterion()
    parameters, (x, good) = model.getParameters()[0], draw_batch(2)
    for _ in ("first", "replayed"):
        before = parameters.copy()
        with pytest.raises(ValueError, match=r"ClassNLLCriterion: got the label .* from 0 to 3"):
            optim.sgd(nn.closure(model, criterion, x, np.array(labels)), parameters, {})
        np.testing.assert_array_equal(parameters, before)
        nn.closure(model, criterion, x, good[:, None].astype("f"))(parameters)


def test_bad_batches_are_explained():
    model, criterion, (x, labels) = create_convnet(), nn.ClassNLLCriterion(), draw_batch(3)
    for inputs, targets, message in [
        (x, labels[:2], r"shape \(3,\), got \(2,\)"),
        (x[:0], labels[:0], "one or more samples"),
        (list(x), labels, r"np\.stack"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            nn.closure(model, criterion, inputs, targets)(model.getParameters()[0])


def test_a_seeded_run_repeats_bit_for_bit_with_any_number_of_threads():
    def run(threads):
        nn.setNumThreads(threads)
        nn.manualSeed(5)
        layers = nn.SpatialConvolution(1, 16, 3, 3), nn.SpatialBatchNormalization(16), nn.Dropout()
        model = nn.Sequential(*layers, nn.View(256), nn.Linear(256, 4))
        parameters, criterion = model.getParameters()[0], nn.CrossEntropyCriterion()
        for seed in range(3):
            optim.sgd(nn.closure(model, criterion, *draw_batch(300, seed)), parameters, {})
        return parameters

    before = nn.getNumThreads()
    try:
        np.testing.assert_array_equal(run(1), run(3))
    finally:
        nn.setNumThreads(before)


def test_replayed_steps_move_the_running_statistics_once_each():
    model, x = nn.BatchNormalization(1), np.array([[1.0], [3.0]])
    for _ in range(3):
        nn.closure(model, nn.MSECriterion(), x, x)(model.getParameters()[0])
    assert get_counts(model) == (1, 2)
    assert model.running_mean[0] == pytest.approx(2 * (1 - 0.9**3))


def create_chain(*layers):
    node = start = nn.Identity()()
    for layer in layers:
        node = layer(node)
    return nn.gModule([start], [node])


@pytest.mark.parametrize("container", [nn.Sequential, create_chain])
def test_passes_change_no_gradient(container):
    """Pooling before activating, dropping activations, and not zeroing large gradients."""
    square, tied = nn.Linear(72, 72), nn.Linear(72, 72)
    tied.weight = square.weight.T
    reused, pool = nn.Linear(72, 72), nn.SpatialMaxPooling(2, 2, 1, 1)
    layers = [nn.SpatialConvolution(1, 18, 3, 3), nn.ReLU(), pool, nn.Tanh(), pool, nn.View(72)]
    layers += [nn.ConcatTable(square, nn.ReLU()), nn.CAddTable(), reused, tied, reused]
    model, criterion = container(*layers, nn.Linear(72, 60)).double(), nn.CrossEntropyCriterion()
    parameters, gradParameters = model.getParameters()
    for seed in range(2):
        expected = create_sample_closure(model, criterion, *draw_batch(3, seed))(parameters)[
            1
        ].copy()
        gradParameters[:] = np.nan
        nn.closure(model, criterion, *draw_batch(3, seed))(parameters)
        np.testing.assert_allclose(gradParameters, expected, atol=1e-12)


def test_a_loss_that_is_nan_by_a_mistake_is_explained():
    model, x = nn.Linear(1, 1), np.ones((2, 1))
    with pytest.raises(ValueError, match="between 0 and 1"):
        nn.closure(model, nn.BCECriterion(), x, x)(np.array([2.0, 2.0]))


def test_errors_suggest_fixes_for_common_mistakes():
    class Forgetful(nn.Module):
        def updateOutput(self, input):
            self.result = input

    model, (x, labels) = create_convnet(), draw_batch(3)
    with pytest.raises(TypeError, match=r"with its \(\)"):
        nn.closure(model, nn.ClassNLLCriterion, x, labels)
    with pytest.raises(ValueError, match="one-hot"):
        nn.closure(model, nn.ClassNLLCriterion(), x, np.eye(4)[labels])(model.getParameters()[0])
    with pytest.raises(TypeError, match=r"Forgetful: updateOutput must return"):
        model.add(Forgetful()).forward(x)


@pytest.mark.parametrize("first", [nn.Identity, lambda: nn.Narrow(-1, 3, 500), nn.Tanh])
def test_a_large_input_is_read_at_each_call_in_any_layout(first):
    model = nn.Sequential(first(), nn.Narrow(-1, 1, 400), nn.Linear(400, 4))
    criterion, parameters = nn.CrossEntropyCriterion(), model.getParameters()[0]
    for seed, order in enumerate("CCFCFC"):
        x = np.random.default_rng(seed).normal(size=(20, 600)).astype("f", order)
        labels, x.flags.writeable = np.arange(20) % 4, False
        expected = create_sample_closure(model, criterion, x, labels)(parameters)[1].copy()
        np.testing.assert_allclose(
            nn.closure(model, criterion, x, labels)(parameters)[1], expected, atol=1e-5
        )
