"""Checkpoints, resuming, and the lock on expDir."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import nnmod as nn

NLL = nn.ClassNLLCriterion


def get_model_bytes(model):
    return model.getParameters()[0].tobytes(), model[1].running_var.tobytes()


def list_checkpoint_epochs(directory):
    return sorted(int(path.stem.split("-")[2]) for path in directory.glob("net-epoch-*"))


@pytest.mark.parametrize(
    "options", [{}, {"solver": "adam", "numSubBatches": 2}, {"saveMomentum": False}]
)
def test_resuming_is_exact(fit, samples, build_network, tmp_path, options):
    def read_noisy_batch(rows):
        return samples[0][rows] + np.random.normal(size=(len(rows), 4)), samples[1][rows]

    def modify_model(model, params, state):
        if params["epoch"] == 1:
            nn.freeze(model, model[0])
            model[2].setp(0.25)
            return 0.03

    def run_training(**overrides):
        model = build_network(nn.BatchNormalization(5), nn.Dropout())
        data = nn.data.asDataset(read_noisy_batch, 23)
        return model, fit(
            model, NLL(), data, samples, postEpochFn=modify_model, **options, **overrides
        )

    uninterrupted, expected = run_training(numEpochs=4)
    for last_epoch in (2, 3, 4, 4):
        resumed, stats = run_training(numEpochs=last_epoch, expDir=tmp_path)
    assert get_model_bytes(resumed) == get_model_bytes(uninterrupted)
    np.testing.assert_array_equal(stats["batchLoss"], expected["batchLoss"])
    assert list_checkpoint_epochs(tmp_path) == [1, 2, 3, 4]
    evaluated = build_network(nn.BatchNormalization(5), nn.Dropout())
    [record] = fit(evaluated, NLL(), None, samples, expDir=tmp_path)["val"]
    assert record["objective"] == pytest.approx(expected["val"][-1]["objective"])


KILLED_SCRIPT = """
import os, signal, sys
import numpy as np
import nnmod as nn

def replace(source, target, real=os.replace):
    if os.path.basename(target) == sys.argv[2]:
        os.kill(os.getpid(), signal.SIGKILL)
    real(source, target)

os.replace = replace
x = np.random.default_rng(0).normal(size=(23, 4))
nn.manualSeed(0)
model = nn.Sequential(nn.Linear(4, 3), nn.BatchNormalization(3), nn.Dropout())
nn.train.fit(model, nn.MSECriterion(), (x, x[:, :3]), numEpochs=4, batchSize=10, keepLast=1,
             plotStatistics=False, expDir=sys.argv[1])
"""


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
def test_run_killed_while_saving_resumes_exactly(tmp_path):
    def run_training(directory, kill_at=""):
        command = [sys.executable, "-c", KILLED_SCRIPT, tmp_path / directory, kill_at]
        return subprocess.run(command, cwd=Path(nn.__file__).parents[1], timeout=300).returncode

    assert [
        run_training("uninterrupted"),
        run_training("killed", "net-epoch-3.h5"),
        run_training("killed"),
    ] == [0, -9, 0]
    uninterrupted, killed = (
        nn.load(tmp_path / name / "net-epoch-4.h5") for name in ("uninterrupted", "killed")
    )
    assert get_model_bytes(uninterrupted["net"]) == get_model_bytes(killed["net"])
    assert sorted(os.listdir(tmp_path / "killed")) == ["net-epoch-4.h5", "net-train.csv"]


def test_pruning_keeps_the_last_and_best_checkpoints(fit, samples, build_network, tmp_path):
    mislabelled = samples[0], (samples[1] + 1) % 3
    options = {"expDir": tmp_path, "keepLast": 2, "restoreBest": True}
    for last_epoch in (4, 7):
        stats = fit(
            model := build_network(), NLL(), samples, mislabelled, numEpochs=last_epoch, **options
        )
    assert list_checkpoint_epochs(tmp_path) == [stats["bestEpoch"], 6, 7]
    best = nn.load(tmp_path / f"net-epoch-{stats['bestEpoch']}.h5")["net"]
    np.testing.assert_array_equal(model.getParameters()[0], best.getParameters()[0])


def test_incompatible_run_is_rejected_and_kept(fit, samples, build_network, tmp_path):
    fit(build_network(), NLL(), samples, expDir=tmp_path)
    other = build_network()
    other[1] = nn.ReLU()
    with pytest.raises(ValueError, match=r"another model.*Tanh.*ReLU"):
        fit(other, NLL(), samples, expDir=tmp_path)
    with pytest.raises(ValueError, match="used sgd"):
        fit(build_network(), NLL(), samples, expDir=tmp_path, solver="adam")
    fit(other, NLL(), samples, expDir=tmp_path, resume=False, numEpochs=1)
    assert (list_checkpoint_epochs(tmp_path), list_checkpoint_epochs(tmp_path / "previous-1")) == (
        [1],
        [1, 2, 3],
    )
    nn.save(tmp_path / "net-epoch-2.h5", other)
    with pytest.raises(ValueError, match="not a checkpoint"):
        fit(other, NLL(), samples, expDir=tmp_path)


def test_truncated_checkpoint_is_skipped(fit, samples, build_network, tmp_path):
    expected = fit(build_network(), NLL(), samples, expDir=tmp_path)
    os.truncate(tmp_path / "net-epoch-3.h5", 500)
    with pytest.warns(UserWarning, match="damaged"):
        stats = fit(build_network(), NLL(), samples, expDir=tmp_path)
    np.testing.assert_array_equal(stats["batchLoss"], expected["batchLoss"])


def test_unwritable_checkpoint_fails_before_the_first_step(fit, samples, build_network, tmp_path):
    model = build_network()
    before = model.getParameters()[0].copy()
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match="expDir"):
        fit(model, NLL(), samples, expDir=tmp_path / "file" / "run")
    model.hook = print
    with pytest.raises(TypeError, match="hook"):
        fit(model, NLL(), samples, expDir=tmp_path / "run")
    np.testing.assert_array_equal(model.getParameters()[0], before)


def test_keep_best_false_deletes_nothing(fit, samples, build_network, tmp_path):
    fit(build_network(), NLL(), samples, expDir=tmp_path, keepBest=False)
    assert list_checkpoint_epochs(tmp_path) == [1, 2, 3]


def test_evaluation_loads_the_best_checkpoint(fit, samples, build_network, tmp_path):
    mislabelled = samples[0], (samples[1] + 1) % 3
    trained = fit(build_network(), NLL(), samples, mislabelled, expDir=tmp_path, numEpochs=5)
    assert trained["bestEpoch"] < 5
    stats = fit(
        build_network(), NLL(), None, mislabelled, expDir=tmp_path, restoreBest=True, profile=True
    )
    best = trained["val"][trained["bestEpoch"] - 1]
    assert stats["val"][0] | {"time": 0} == pytest.approx(best | {"time": 0})
    assert "_validate" in stats["profile"][0]
    with pytest.raises(NotADirectoryError, match="is a file"):
        fit(build_network(), NLL(), None, mislabelled, expDir=tmp_path / "net-epoch-1.h5")


def test_checkpoint_holds_no_activations(fit, tmp_path):
    model = nn.Sequential(nn.Linear(2, 100), nn.Tanh(), nn.Dropout(), nn.Linear(100, 2))
    inputs = np.ones((4000, 2))
    options = {"batchSize": 4000, "numEpochs": 1, "conserveMemory": False}
    fit(model, nn.MSECriterion(), (inputs, inputs), expDir=tmp_path, **options)
    assert (tmp_path / "net-epoch-1.h5").stat().st_size < model[1].output.nbytes / 10


def test_resumed_run_uses_the_seed_of_its_checkpoint(fit, samples, build_network, tmp_path):
    options = {"randomSeed": None, "numEpochs": 4}
    expected = fit(build_network(nn.Dropout()), NLL(), samples, **options)
    fit(build_network(nn.Dropout()), NLL(), samples, expDir=tmp_path, randomSeed=None)
    model = build_network(nn.Dropout())
    nn.manualSeed(99)
    actual = fit(model, NLL(), samples, expDir=tmp_path, **options)
    np.testing.assert_array_equal(actual["batchLoss"], expected["batchLoss"])


def test_checkpoint_without_a_seed_resumes_with_seed_0(fit, samples, build_network, tmp_path):
    expected = fit(build_network(), NLL(), samples, numEpochs=4)
    fit(build_network(), NLL(), samples, expDir=tmp_path)
    checkpoint = nn.load(tmp_path / "net-epoch-3.h5")
    for key in ("seed", "augmentationOffset", "datasets"):
        del checkpoint["run"][key]
    nn.save(tmp_path / "net-epoch-3.h5", checkpoint)
    options = {"expDir": tmp_path, "numEpochs": 4, "randomSeed": None}
    with pytest.raises(ValueError, match="has 20 samples instead of 23"):
        fit(build_network(), NLL(), [array[:20] for array in samples], **options)
    actual = fit(build_network(), NLL(), samples, **options)
    np.testing.assert_array_equal(actual["batchLoss"], expected["batchLoss"])


@pytest.mark.parametrize("is_in_memory", [True, False])
def test_resuming_with_other_data_is_rejected(fit, samples, build_network, tmp_path, is_in_memory):
    def train(inputs, labels, val=samples):
        dataset = nn.data.asDataset((inputs, labels))
        if not is_in_memory:
            dataset = nn.data.asDataset(dataset.getBatch, len(dataset))
        return fit(build_network(), NLL(), dataset, val, expDir=tmp_path)

    inputs, labels = samples
    train(inputs, labels)
    relabelled = labels.copy()
    relabelled[5] = (labels[5] + 1) % 3
    variants = [
        (inputs[:20], labels[:20]),
        (-inputs, labels),
        (inputs, relabelled),
        (inputs[::-1], labels[::-1]),
    ]
    for variant in variants:
        with pytest.raises(ValueError, match="another data set: this train set"):
            train(*variant)
    with pytest.raises(ValueError, match="this val set"):
        train(inputs, labels, (inputs, relabelled))
    assert len(train(inputs.astype(np.float32), labels, None)["train"]) == 3


def test_dataset_with_its_own_generator_can_be_resumed(fit, samples, build_network, tmp_path):
    generator = np.random.default_rng(0)

    def read_batch(rows):
        return generator.normal(size=(len(rows), 4)), samples[1][rows]

    for last_epoch in (1, 2):
        dataset = nn.data.asDataset(read_batch, 23)
        fit(build_network(), NLL(), dataset, expDir=tmp_path, numEpochs=last_epoch)
    assert list_checkpoint_epochs(tmp_path) == [1, 2]


def test_live_run_locks_its_directory(fit, samples, build_network, tmp_path):
    def start_second_run(model, params, state):
        with pytest.raises(RuntimeError, match="locked by another run"):
            fit(build_network(), NLL(), samples, expDir=tmp_path, resume=False)

    fit(build_network(), NLL(), samples, expDir=tmp_path, postEpochFn=start_second_run)
    fit(build_network(), NLL(), samples, expDir=tmp_path, numEpochs=4)
    assert list_checkpoint_epochs(tmp_path) == [1, 2, 3, 4]
