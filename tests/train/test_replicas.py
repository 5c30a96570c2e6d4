"""Splitting a batch into micro-batches."""

import numpy as np
import pytest

import nnmod as nn

NLL = nn.ClassNLLCriterion


def get_weights(model):
    return model.getParameters()[0]


def create_weighted_loss():
    return NLL(weights=[1, 5, 0.25], ignoreIndex=2)


def create_mixed_loss():
    return (
        nn.MultiCriterion().add(create_weighted_loss(), 2).add(NLL(ignoreIndex=0)).add(NLL(), 0.5)
    )


@pytest.mark.parametrize(
    "criterion", [NLL, lambda: NLL(sizeAverage=False), create_weighted_loss, create_mixed_loss]
)
@pytest.mark.parametrize(
    "options", [{"numSubBatches": 4}, {"conserveMemory": False}, {"prefetch": True}]
)
def test_split_batch_gives_the_same_result(fit, samples, build_network, criterion, options):
    unsplit, split = build_network(), build_network()
    expected = fit(unsplit, criterion(), samples, samples)
    actual = fit(split, criterion(), samples, samples, **options)
    np.testing.assert_allclose(get_weights(split), get_weights(unsplit), atol=1e-12)
    for phase in ("train", "val"):
        assert actual[phase][-1] | {"time": 0} == pytest.approx(expected[phase][-1] | {"time": 0})


def test_split_sequences_with_ignored_labels_give_the_same_result(fit):
    generator = np.random.default_rng(0)
    results = []
    data = generator.normal(size=(13, 3, 2)), generator.integers(-1, 3, (13, 3))
    inner = nn.CrossEntropyCriterion(ignoreIndex=-1)
    for sub_batch_count in (1, 3):
        nn.manualSeed(0)
        model = nn.Linear(2, 3).double()
        stats = fit(model, nn.SequencerCriterion(inner), data, data, numSubBatches=sub_batch_count)
        results.append([*get_weights(model), stats["val"][-1]["objective"]])
    np.testing.assert_allclose(*results, atol=1e-12)
    wrong = (model.forward(data[0]).argmax(2) != data[1])[data[1] >= 0]
    assert stats["val"][-1]["top1err"] == pytest.approx(wrong.mean())
    with pytest.raises(ValueError, match="cannot be split"):
        fit(model, nn.SequencerCriterion(inner, paddingValue=-1), data, numSubBatches=2)


def test_sub_batches_do_not_mix_remembered_states(fit):
    inputs = np.random.default_rng(0).normal(size=(20, 3, 2))
    unsplit = nn.RNN(2, 2, rememberStates=True)
    split = unsplit.clone()
    fit(unsplit, nn.MSECriterion(), (inputs, inputs))
    with pytest.warns(UserWarning, match="numSubBatches=1 instead of 2"):
        fit(split, nn.MSECriterion(), (inputs, inputs), numSubBatches=2)
    np.testing.assert_array_equal(get_weights(split), get_weights(unsplit))
