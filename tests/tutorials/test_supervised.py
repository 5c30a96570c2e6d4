"""tutorials/supervised.py, run as a script."""

import csv
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

SCRIPT = str(Path(__file__).parents[2] / "tutorials" / "supervised.py")


@pytest.fixture
def run_tutorial(tmp_path, monkeypatch, capsys):
    """Runs the script in an empty directory, and returns the accuracy in its last line."""
    monkeypatch.chdir(tmp_path)

    def run_tutorial(arguments=""):
        monkeypatch.setattr(sys, "argv", [SCRIPT, *arguments.split()])
        runpy.run_path(SCRIPT, run_name="__main__")
        last_line = capsys.readouterr().out.splitlines()[-1]
        assert last_line.startswith("Test accuracy")
        return float(last_line.split()[-1].rstrip("%"))

    return run_tutorial


def read_losses(directory):
    with open(Path(directory) / "train.log") as file:
        return [float(row["training loss"]) for row in csv.DictReader(file, delimiter="\t")]


def test_defaults_reach_97_percent_and_write_a_log_and_a_plot(run_tutorial):
    assert run_tutorial() >= 97
    assert len(read_losses("results")) == 15
    assert Path("results/train.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    "arguments",
    [
        "--model convnet-tanh --loss margin --optimizer CG",
        "--model convnet --loss mse",
        "--model mlp --loss mse --optimizer LBFGS --type double",
        "--model linear --optimizer ASGD --batchSize 4",  # the last batch has one sample
    ],
)
def test_other_options_exceed_80_percent(run_tutorial, arguments):
    assert run_tutorial(f"{arguments} --epochs 6") > 80


@pytest.mark.gpu
@pytest.mark.parametrize("loop", ["closure", "sample"])
def test_gpu_training_exceeds_80_percent(run_tutorial, loop):
    assert run_tutorial(f"--type cuda --model convnet-tanh --epochs 2 --loop {loop}") > 80


def test_sample_loop_matches_closure(run_tutorial):
    for loop in ("closure", "sample"):
        run_tutorial(f"--model convnet-tanh --epochs 1 --type double --loop {loop} --save {loop}")
    assert read_losses("sample") == pytest.approx(read_losses("closure"), rel=1e-9)


@pytest.mark.parametrize("model", ["convnet", "convnet-tanh"])
def test_colour_images_from_a_directory(run_tutorial, model):
    """Eight classes of CIFAR's size, each with its own colour."""
    labels = np.arange(16, dtype=np.uint8) % 8
    colours = (labels[:, None] >> np.arange(3) & 1) * 255
    records = np.hstack([labels[:, None], colours.repeat(32 * 32, axis=1)]).astype(np.uint8)
    for name in (*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"):
        records.tofile(f"{name}.bin")
    assert (
        run_tutorial(f"--data cifar10 --folder . --model {model} --epochs 3 --batchSize 8") == 100
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--optimizer cg --momentum 0.5", "cg has no --momentum"),
        ("--batchSize 0", "at least 1"),
        ("--data mnist --folder missing", "missing is not a directory"),
        ("--model linear --learningRate 1e38", "lower --learningRate"),
    ],
)
def test_invalid_options_are_rejected(run_tutorial, capsys, arguments, message):
    with pytest.raises(SystemExit) as exit_info:
        run_tutorial(arguments)
    assert message in str(exit_info.value) + capsys.readouterr().err
