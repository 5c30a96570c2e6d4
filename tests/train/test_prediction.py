"""nnmod.train.predict."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import nnmod as nn
from nnmod.train import prediction


def test_predict_reads_a_file_without_labels(samples, build_network, tmp_path):
    model = build_network()
    inputs = samples[0].astype(np.float32)
    nn.data.store2hdf5(tmp_path / "new.h5", inputs, None)
    np.testing.assert_allclose(nn.train.predict(model, tmp_path / "new.h5"), model.forward(inputs))


def test_predict_accepts_a_data_frame(samples, build_network):
    pandas = pytest.importorskip("pandas")
    model = build_network()
    actual = nn.train.predict(model, pandas.DataFrame(samples[0]), batchSize=10)
    np.testing.assert_allclose(actual, model.forward(samples[0]))


def test_concurrent_calls_are_correct_and_change_nothing(samples, build_network):
    model = build_network(nn.BatchNormalization(5), nn.Dropout())
    expected = model.clone().evaluate().forward(samples[0])
    with ThreadPoolExecutor(2) as pool:
        for actual in pool.map(lambda _: nn.train.predict(model, samples[0], 10), range(20)):
            np.testing.assert_allclose(actual, expected)
    assert all(module.train for module in model.listModules())
    assert not model[1].running_mean.any()


def test_predict_and_evaluation_keep_the_recurrent_state(fit):
    model = nn.RNN(2, 2, rememberStates=True)
    reference = model.clone()
    inputs = np.ones((10, 3, 2))
    for network in (model, reference):
        network.forward(inputs)
    nn.train.predict(model, -inputs)
    fit(model, nn.MSECriterion(), None, (-inputs, inputs))
    np.testing.assert_array_equal(model.forward(inputs), reference.forward(inputs))


@pytest.mark.parametrize("is_recurrent", [False, True])
def test_many_batches_use_a_session_that_computes_the_same(is_recurrent, monkeypatch):
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNormalization(4), nn.Dropout(), nn.SoftMax())
    inputs = np.random.default_rng(0).normal(size=(201, 3))
    if is_recurrent:
        model = nn.RNN(3, 2, rememberStates=True)
        inputs = inputs[:200, None]
    model.forward(inputs[:2])
    state = model.stateDict()
    reference = model.clone().evaluate()
    expected = np.concatenate(
        [reference.forward(inputs[i : i + 2]) for i in range(0, len(inputs), 2)]
    )
    monkeypatch.delattr(prediction, "open_evaluator")
    for _ in range(2):
        np.testing.assert_allclose(nn.train.predict(model, inputs, 2), expected, atol=1e-6)
    np.testing.assert_equal(model.stateDict(), state)
    assert model.train
