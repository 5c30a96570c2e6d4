"""The scripts in tutorials/caffe."""

import gzip
import subprocess
import sys
from pathlib import Path

import numpy as np

from nnmod import caffe

TUTORIALS = Path(__file__).parents[2] / "tutorials" / "caffe"


def run_tutorial(name, monkeypatch, *arguments):
    monkeypatch.setenv("PYTHONPATH", str(TUTORIALS.parents[1]))
    command = [sys.executable, TUTORIALS / name, *arguments]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result


def test_multilabel_tutorial_reaches_its_accuracy(monkeypatch):
    assert float(run_tutorial("tags.py", monkeypatch).stdout.partition("%")[0]) > 95


def test_lenet_tutorial_learns_synthetic_images(monkeypatch):
    labels = np.arange(100, dtype=np.uint8) % 10
    images = np.zeros((100, 28, 28), np.uint8)
    images[np.arange(100), 4 + 2 * labels] = 255
    for part in ("train", "t10k"):
        for name, array in (("images-idx3", images), ("labels-idx1", labels)):
            header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
            Path(f"{part}-{name}-ubyte.gz").write_bytes(gzip.compress(header + array.tobytes()))
    text = (
        (TUTORIALS / "lenet_solver.prototxt").read_text().replace("max_iter: 6000", "max_iter: 50")
    )
    Path("short").write_text(text.replace("1000", "50").replace("test_iter: 100", "test_iter: 1"))
    log = run_tutorial("lenet.py", monkeypatch, "--images", ".", "--solver", "short").stderr
    assert "Test net output #0: accuracy = 1\n" in log
    net = caffe.load_net(
        TUTORIALS / "lenet.prototxt", "results/lenet/lenet_iter_50.caffemodel", stages=["deploy"]
    )
    assert (net.forward(images[:, None] / 255).argmax(1) == labels).all()
