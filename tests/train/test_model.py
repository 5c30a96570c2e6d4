"""nnmod.train.Model and its layer configs."""

import numpy as np
import pytest

import nnmod as nn
from nnmod.train import Model
from nnmod.train.configs import CategoricalCrossEntropy

SOFTMAX = {"type": "activation", "act_fun": "softmax", "loss": "categorical_cross_entropy"}


def create_dense_config(size, **options):
    return {"type": "dense", "hiddensize": size, **options}


@pytest.fixture(autouse=True)
def set_seed():
    nn.manualSeed(0)


def test_update_matches_matdl(samples):
    x, t = samples[0], samples[0][:, :1]
    model = Model(4, [create_dense_config(1, loss="mse")], momentum=0.5, shuffle=False, verbose=0)
    design = np.c_[x, np.ones(23)]
    w = model.net.getParameters()[0].copy()
    v = 0
    for _ in range(3):
        v = 0.5 * v + 0.01 * 2 * design.T @ (design @ w - t[:, 0]) / 23
        w = w - v
    model.train(x, t, 3)
    np.testing.assert_allclose(model.net.getParameters()[0], w, atol=1e-6)
    residuals = design @ w - t[:, 0]
    expected = {"loss": np.mean(residuals**2), "mae": np.mean(abs(residuals))}
    assert model.evaluate(x, t, ["mae"]) == pytest.approx(expected, rel=1e-4)


def test_trained_model_survives_save_and_load(samples, tmp_path, capsys):
    x, labels = samples
    relu = {"type": "activation", "act_fun": "Relu"}
    dropout = {"type": "dropout", "drop_rate": 0.1}
    configs = [
        create_dense_config(16, name="first"),
        relu,
        dropout,
        create_dense_config(3),
        SOFTMAX,
    ]
    model = Model((4,), configs, learningRate=0.1, batchSize=11)
    assert "first: Linear(4 -> 16)" in capsys.readouterr().out
    model.train(x, np.eye(3)[labels], 15, 0, tmp_path / "model.h5")
    assert capsys.readouterr() == ("", "")
    loaded = Model.load(tmp_path / "model.h5")
    assert (len(loaded.epoch_loss), len(loaded.batch_loss)) == (15, 45)
    np.testing.assert_array_equal(probabilities := loaded.predict(x), model.predict(x))
    accuracy = (probabilities.argmax(1) == labels).mean()
    loss = -np.log(probabilities[range(23), labels]).mean()
    assert accuracy > 0.8 and loaded.evaluate(x, labels) == pytest.approx(loss, rel=1e-5)
    assert loaded.evaluate(x, labels, "accuracy")["accuracy"] == pytest.approx(accuracy)
    assert loaded.options["batchSize"] == 11


@pytest.mark.parametrize(
    "shape, configs, output",
    [
        ((3, 2), [{"type": "lstm", "hiddensize": 4}, create_dense_config(3)], (3, 3)),
        ((3, 2), [{"type": "lstm", "hiddensize": 3, "return_sequence": 0}], (3,)),
        (
            (1, 6, 8),
            [
                {"type": "convolution", "filters": 2, "kernel_size": (3, 1)},
                {"type": "pooling"},
                create_dense_config(3),
            ],
            (3,),
        ),
    ],
)
def test_sequence_and_image_configs_train(shape, configs, output):
    generator = np.random.default_rng(0)
    x, labels = generator.normal(size=(9, *shape)), generator.integers(0, 3, (9, *output[:-1]))
    model = Model(shape, [*configs, SOFTMAX], verbose=0, solver="adam", batchSize=8)
    before = model.evaluate(x, labels)
    model.train(x, labels, 5)
    probabilities = model.predict(x)
    assert probabilities.shape == (9, *output) and model.evaluate(x, labels) < before
    np.testing.assert_allclose(probabilities.sum(-1), 1, rtol=1e-5)
    actual = model.evaluate(x, labels, ["accuracy"])["accuracy"]
    assert actual == pytest.approx((probabilities.argmax(-1) == labels).mean())


def test_graph_with_two_inputs_and_outputs_trains(samples, tmp_path):
    left, right = nn.Identity()(), nn.Identity()()
    joined = nn.CAddTable()([nn.Linear(4, 5)(left), nn.Linear(2, 5)(right)])
    graph = nn.gModule([left, right], [nn.Linear(5, 3)(joined), nn.Linear(5, 1)(joined)])
    criterion = nn.ParallelCriterion().add(nn.CrossEntropyCriterion()).add(nn.MSECriterion())
    model = Model(graph, criterion, [(4,), (2,)], verbose=0, learningRate=lambda step: 0.02)
    x, y = [samples[0], samples[0][:, :2]], [samples[1], samples[0][:, 3]]
    model.train(x, y, 5)
    with pytest.warns(UserWarning, match="learningRate"):
        model.save(tmp_path / "graph.h5")
    loaded = Model.load(tmp_path / "graph.h5")
    assert loaded.evaluate(x, y) < model.epoch_loss[0]
    assert [part.shape for part in loaded.predict(x)] == [(23, 3), (23, 1)]
    assert loaded.summary().parameters == 25 + 15 + 18 + 6


def test_categorical_cross_entropy_matches_hand_calculation():
    probabilities = np.array([[0.5, 0.5], [0.75, 0.25]])
    loss, gradient = CategoricalCrossEntropy()(probabilities, np.array([0, 1]))
    assert loss == pytest.approx(np.log(8) / 2)
    np.testing.assert_allclose(gradient, [[-1, 0], [0, -2]])


@pytest.mark.parametrize(
    "configs, message",
    [
        ([create_dense_config(2)], "must name the loss"),
        ([create_dense_config(2, loss="categorical_cross_entropy")], "takes probabilities"),
        ([{"type": "dens"}, SOFTMAX], r"configs\[0\].*Did you mean 'dense'"),
        ([create_dense_config(2, hidden_size=3), SOFTMAX], "Did you mean 'hiddensize'"),
        ([{"type": "dense"}, SOFTMAX], "needs 'hiddensize'"),
        ([{"type": "lstm", "hiddensize": 2}, SOFTMAX], "time, features"),
    ],
)
def test_invalid_configs_are_rejected(configs, message):
    with pytest.raises(ValueError, match=message):
        Model((4,), configs)


def test_unwritable_filename_fails_before_training(samples, tmp_path):
    model = Model(4, [create_dense_config(3), SOFTMAX], verbose=0)
    with pytest.raises(FileNotFoundError, match="cannot write"):
        model.train(*samples, filename=tmp_path / "missing" / "model.h5")
    assert not model.epoch_loss


def build_classifier(activation="softmax", loss="categorical_cross_entropy", shape=(4,), **options):
    nn.manualSeed(0)
    last = {"type": "activation", "act_fun": activation, "loss": loss}
    quiet = {"verbose": 0, "plotStatistics": False}
    return Model(shape, [{"type": "dense", "hiddensize": 3}, last], **quiet, **options)


def test_each_call_continues_the_run_in_exp_dir(samples, tmp_path):
    uninterrupted = build_classifier(expDir=tmp_path / "uninterrupted")
    uninterrupted.train(*samples, 5)
    build_classifier(expDir=tmp_path / "run").train(
        *samples, 3
    )  # as if the script below was killed
    model = build_classifier(expDir=tmp_path / "run")
    model.train(*samples, 2)
    model.train(*samples, 2, filename=tmp_path / "model.h5")
    model = Model.load(tmp_path / "model.h5", expDir=tmp_path / "run")
    model.train(*samples)
    assert (model.epoch_loss, model.batch_loss) == (
        uninterrupted.epoch_loss,
        uninterrupted.batch_loss,
    )
    model.train(*samples, 2, expDir=tmp_path / "other")
    assert len(model.epoch_loss) == 7


def test_none_selects_the_model_default(samples):
    model, plain = (
        build_classifier(batchSize=None, weightDecay=None, learningRate=None),
        build_classifier(),
    )
    for trained in (model, plain):
        nn.manualSeed(1)
        trained.train(*samples, 2)
    np.testing.assert_array_equal(model.predict(samples[0]), plain.predict(samples[0]))


@pytest.mark.parametrize("shape", [(4,), (5, 4)])
def test_accuracy_after_softmax_uses_the_top_class(shape):
    model = build_classifier(loss="cross_entropy", shape=shape)
    inputs = np.random.default_rng(0).normal(size=(20, *shape))
    labels = inputs[..., :3].argmax(-1)
    actual = model.evaluate(inputs, np.eye(3)[labels], "accuracy")["accuracy"]
    assert actual == pytest.approx(np.mean(model.predict(inputs).argmax(-1) == labels))


def test_wrong_final_activation_and_directory_filename_are_rejected(samples, tmp_path):
    with pytest.raises(ValueError, match="must be a softmax"):
        build_classifier("sigmoid")
    with pytest.raises(IsADirectoryError):
        (model := build_classifier()).train(*samples, filename=tmp_path)
    assert not model.epoch_loss
