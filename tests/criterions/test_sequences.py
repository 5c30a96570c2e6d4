"""SequencerCriterion against plain loops over time."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import nnmod as nn

RNG = np.random.default_rng(0)
SCORES = RNG.normal(size=(3, 4, 5))
LABELS = RNG.integers(0, 5, (3, 4))


@pytest.mark.parametrize("sizeAverage", [False, True])
@pytest.mark.parametrize("weights", [None, np.arange(1.0, 6)])
@pytest.mark.parametrize("options", [(True,), (False,), (True, 2)])
@pytest.mark.parametrize("rows", [slice(None), slice(1), 0], ids=["batch", "batch of one", "one"])
def test_equals_loop_over_steps(sizeAverage, weights, options, rows):
    inner = nn.CrossEntropyCriterion(weights, *options)
    x = SCORES[rows]
    y = LABELS[rows]
    losses, gradients = zip(*(inner(x[..., t, :], y[..., t]) for t in range(4)), strict=True)
    loss, gradient = nn.SequencerCriterion(inner, sizeAverage)(x, y)
    divisor = 4 if sizeAverage else 1
    assert loss == pytest.approx(sum(losses) / divisor)
    assert_allclose(gradient, np.stack(gradients, -2) / divisor, atol=1e-12)


@pytest.mark.parametrize("sizeAverage", [False, True])
@pytest.mark.parametrize("lengths", [(4, 1, 2), (2, 0, 2), (0, 0, 0)])
def test_padded_steps_have_no_loss_or_gradient(sizeAverage, lengths):
    inner = nn.CrossEntropyCriterion()
    x = SCORES.copy()
    y = LABELS.copy()
    expected_loss = 0
    expected_gradient = np.zeros_like(x)
    for n, length in enumerate(lengths):
        x[n, length:] = np.nan
        y[n, length:] = -1
        scale = 1 / 3 / (max(length, 1) if sizeAverage else 1)
        for t in range(length):
            expected_loss += scale * inner.forward(x[n, t], y[n, t])
            expected_gradient[n, t] = scale * inner.backward(x[n, t], y[n, t])
    loss, gradient = nn.SequencerCriterion(inner, sizeAverage, paddingValue=-1)(x, y)
    assert loss == pytest.approx(expected_loss)
    assert_allclose(gradient, expected_gradient, atol=1e-12)


def test_padding_is_disabled_by_default():
    with pytest.raises(ValueError, match="SequencerCriterion: ClassNLLCriterion: got the label -1"):
        nn.SequencerCriterion(nn.ClassNLLCriterion()).forward(SCORES, 0 * LABELS - 1)


def test_rank_distinguishes_batch_from_sequence():
    criterion = nn.SequencerCriterion(nn.MSECriterion())
    ones = np.ones((2, 5))
    assert criterion.forward(ones, 0 * ones) == pytest.approx(2)
    with pytest.raises(ValueError, match="setNumInputDims"):
        criterion.forward(np.ones((2, 3, 4, 5)), np.ones((2, 3, 4, 5)))
    assert criterion.setNumInputDims(1).forward(ones, 0 * ones) == pytest.approx(5)


def test_time_major_targets_raise():
    with pytest.raises(ValueError, match=r"starts with \(3, 4\), got \(4, 3\)"):
        nn.SequencerCriterion(nn.ClassNLLCriterion()).forward(SCORES, LABELS.T)


def test_criterion_with_batch_reduction_receives_all_steps_in_one_call():
    input_shapes = []

    class SumCriterion(nn.Criterion):
        batchReduction = "sum"

        def updateOutput(self, input, target):
            input_shapes.append(input.shape)
            return input.sum()

    assert nn.SequencerCriterion(SumCriterion()).forward(SCORES) == pytest.approx(SCORES.sum())
    assert input_shapes == [(12, 5)]
