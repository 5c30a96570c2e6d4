"""The training loop: its update rule, stopping, randomness and memory."""

import tracemalloc

import numpy as np
import pytest

import nnmod as nn
from nnmod.data import asDataset, epochOrder

NLL = nn.ClassNLLCriterion


def get_weights(model):
    return model.getParameters()[0]


def create_regression(samples):
    """A Linear(4, 1), its data, and the mean gradient of (x w + b - t)^2 by hand."""
    x, t = samples[0], samples[0] @ [[1], [2], [-1], [0]] + 3
    design = np.c_[x, np.ones(len(x))]

    def compute_gradient(w, rows):
        return 2 * design[rows].T @ (design[rows] @ w - t[rows, 0]) / len(rows)

    return nn.Linear(4, 1).double(), (x, t), compute_gradient


@pytest.mark.parametrize("nesterov", [False, True])
@pytest.mark.parametrize("saveMomentum", [False, True])
def test_update_matches_cnn_train(fit, samples, nesterov, saveMomentum):
    model, data, compute_gradient = create_regression(samples)
    nn.setMultipliers(model, parameters="bias", learningRate=2, weightDecay=0.5)
    r, d = np.array([1, 1, 1, 1, 2]), np.array([1, 1, 1, 1, 0.5])
    w = get_weights(model).copy()
    m = 0
    for epoch, rate in enumerate([0.05, 0.02, 0.02]):
        m = m if saveMomentum else 0
        for rows in np.split(epochOrder(23, 7, epoch)[:21], [10, 20]):
            g = compute_gradient(w, rows) + 0.01 * d * w
            m = 0.8 * m - g
            w = w + rate * r * (0.8 * m - g if nesterov else m)
    stats = fit(
        *(model, nn.MSECriterion(sizeAverage=False), data),
        learningRate=[0.05, 0.02],
        momentum=0.8,
        weightDecay=0.01,
        nesterovUpdate=nesterov,
        saveMomentum=saveMomentum,
        randomSeed=7,
        epochSize=21,
    )
    np.testing.assert_allclose(get_weights(model), w, rtol=1e-12)
    assert [(r["epoch"], r["num"]) for r in stats["train"]] == [(1, 21), (2, 21), (3, 21)]


def create_weighted_loss():
    return NLL(weights=[1, 5, 0.25], ignoreIndex=2)


@pytest.mark.parametrize("batchSize", [1, 11, 100])
def test_evaluation_counts_each_sample_once_and_changes_nothing(
    fit, samples, build_network, batchSize
):
    model = build_network(nn.BatchNormalization(5), nn.Dropout(), nn.View(5))
    x, labels = samples
    scores = model.clone().evaluate().forward(x)
    label_weights = np.array([1, 5, 0])[labels]
    [record] = fit(model, create_weighted_loss(), None, samples, batchSize=batchSize)["val"]
    assert record["num"] == 23
    assert record["objective"] == pytest.approx(
        np.average(-scores[range(23), labels], weights=label_weights)
    )
    assert record["top1err"] == pytest.approx((scores.argmax(1) != labels)[labels != 2].mean())
    np.testing.assert_allclose(nn.train.predict(model, x, batchSize), scores)
    assert all(m.train for m in model.listModules()) and not model[1].running_mean.any()


def test_explicit_seed_preserves_the_global_random_state(fit, samples, build_network):
    model = build_network(nn.Dropout())
    layer_state = nn.getRNGState()
    numpy_state = np.random.get_state()[1].copy()
    fit(model, NLL(), samples)
    np.testing.assert_equal(
        (nn.getRNGState(), np.random.get_state()[1]), (layer_state, numpy_state)
    )


def test_post_epoch_function_sets_the_rate_and_stops(fit, samples, build_network):
    def halve_rate(model, params, state):
        assert len(state["stats"]["train"]) == params["epoch"]
        return [None, params["learningRate"] / 2, None, 0][params["epoch"] - 1]

    stats = fit(build_network(), NLL(), samples, postEpochFn=halve_rate, numEpochs=9)
    assert [record["learningRate"] for record in stats["train"]] == [0.1, 0.1, 0.05, 0.05]
    assert stats["stopReason"] == "postEpochFn"


def test_early_stopping_restores_the_best_epoch(fit, samples, build_network):
    model = build_network()
    mislabelled = (samples[0], (samples[1] + 1) % 3)
    stats = fit(model, NLL(), samples, mislabelled, numEpochs=50, patience=2, restoreBest=True)
    losses = [record["objective"] for record in stats["val"]]
    assert stats["stopReason"] == "patience"
    assert stats["bestEpoch"] == np.argmin(losses) + 1 == len(losses) - 2
    assert NLL().forward(model.forward(mislabelled[0]), mislabelled[1]) == pytest.approx(
        min(losses)
    )


@pytest.mark.parametrize("error_type", [FloatingPointError, KeyboardInterrupt])
def test_interruption_keeps_the_last_checkpoint(fit, samples, build_network, tmp_path, error_type):
    def read_batch(rows):
        if (tmp_path / "net-epoch-2.h5").exists() and len(rows) == 3:
            if error_type is KeyboardInterrupt:
                raise error_type
            return np.full((3, 4), np.nan), samples[1][rows]
        return samples[0][rows], samples[1][rows]

    model = build_network(nn.BatchNormalization(5))
    with pytest.raises(error_type) as caught:
        fit(model, NLL(), asDataset(read_batch, 23), expDir=tmp_path)
    assert len(caught.value.stats["train"]) == 2
    assert "net-epoch-2.h5" in caught.value.__notes__[-1]
    assert not (tmp_path / "net-epoch-3.h5").exists()
    saved = nn.load(tmp_path / "net-epoch-2.h5")["net"]
    if error_type is FloatingPointError:
        np.testing.assert_array_equal(get_weights(model), get_weights(saved))
        np.testing.assert_array_equal(model[1].running_var, saved[1].running_var)


def test_recurrent_states_are_reset_before_each_pass(fit):
    model = nn.RNN(2, 2, rememberStates=True)
    data = np.ones((20, 3, 2)), np.zeros((20, 3, 2))
    stats = fit(model, nn.MSECriterion(), data, [part[:7] for part in data], shuffle=False)
    assert stats["val"][-1]["objective"] < stats["val"][0]["objective"]


def test_sorted_one_based_labels_fail_before_the_first_step(fit, samples, build_network):
    model = build_network()
    inputs, labels = samples
    before = model.getParameters()[0].copy()
    with pytest.raises(ValueError, match="subtract 1"):
        fit(model, nn.ClassNLLCriterion(), samples, (inputs, np.sort(labels) + 1))
    with pytest.raises(TypeError, match="one pair"):
        fit(model, nn.ClassNLLCriterion(), inputs, labels)
    np.testing.assert_array_equal(model.getParameters()[0], before)


def test_validation_and_probing_do_not_affect_training(fit, samples, build_network):
    models = [build_network(nn.BatchNormalization(5, momentum=0.5)) for _ in range(2)]
    inputs, labels = samples
    first = models[0][0].forward(inputs).mean(axis=0)
    for model, val in zip(models, [None, (inputs + 100, labels)], strict=True):
        fit(model, NLL(), samples, val, numEpochs=1, batchSize=23)
        np.testing.assert_allclose(model[1].running_mean, first / 2)


def record_orders(train, manual_seed):
    """The sample order of each of two calls of `train(model, dataset)`."""
    orders = []

    def read_batch(rows):
        if len(rows) == 10:
            orders.append(rows.tolist())
        return np.ones((len(rows), 1)), np.ones((len(rows), 1))

    model = nn.Linear(1, 1)
    nn.manualSeed(manual_seed)
    for _ in range(2):
        train(model, asDataset(read_batch, 10))
    return orders


@pytest.mark.parametrize("interface", ["fit", "Model"])
def test_repeated_calls_draw_new_orders_from_the_manual_seed(fit, interface):
    def train(model, dataset):
        if interface == "fit":
            fit(model, nn.MSECriterion(), dataset, numEpochs=1, randomSeed=None)
        else:
            nn.train.Model(model, "mse", verbose=0).train(dataset)

    first, second = record_orders(train, manual_seed=1)
    assert first != second
    assert record_orders(train, manual_seed=1) == [first, second]
    assert record_orders(train, manual_seed=2)[0] != first


def test_explicit_seed_repeats_the_order(fit):
    def train(model, dataset):
        fit(model, nn.MSECriterion(), dataset, numEpochs=1, randomSeed=7)

    assert record_orders(train, manual_seed=1) == [epochOrder(10, 7, 0).tolist()] * 2


@pytest.mark.parametrize(("seed", "distinct_count"), [(None, 2), (0, 1)])
def test_repeated_calls_draw_new_augmentations(fit, seed, distinct_count):
    images = np.random.default_rng(0).normal(size=(10, 1, 2, 2))
    dataset = nn.data.Augmented((images, np.zeros(10)), pad=1, flip=True)
    model = nn.Sequential(nn.View(4), nn.Linear(4, 1))
    options = {"numEpochs": 1, "learningRate": 0, "shuffle": False, "randomSeed": seed}
    losses = {fit(model, nn.MSECriterion(), dataset, **options)["batchLoss"][0] for _ in range(2)}
    assert (len(losses), dataset.seed) == (distinct_count, 0)


def test_peak_memory_is_a_few_copies_of_the_weights(fit):
    inputs = np.ones((4, 1500), np.float32)
    peaks = []
    for _ in range(2):  # the first run compiles
        model = nn.Linear(1500, 1500)
        model.getParameters()
        tracemalloc.start()
        try:
            fit(model, nn.MSECriterion(), (inputs, inputs), numEpochs=2)
            peaks.append(tracemalloc.get_traced_memory()[1])
        finally:
            tracemalloc.stop()
    assert peaks[1] < 3.5 * model.weight.nbytes  # besides the weights and their gradient
