import zipfile
from pathlib import Path

import onnxruntime
import pytest

import nnmod as nn
from nnmod.caffe.graph import pack_blobs

REFERENCE = Path(__file__).parents[1] / "reference" / "caffe"


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    """Paths in a prototxt are relative to the working directory, so each test has its own."""
    monkeypatch.chdir(tmp_path)
    nn.manualSeed(0)


@pytest.fixture
def solver_files(tmp_path):
    with zipfile.ZipFile(REFERENCE / "solvers.zip") as archive:
        archive.extractall(tmp_path)


@pytest.fixture
def load_text(tmp_path):
    """A function that builds a net from its layers' text, preceded by one line per input."""

    def build(text, inputs=(), **options):
        header = "".join(
            f'input: "{name}" input_shape {{ dim: {list(shape)} }}\n'
            for name, shape in dict(inputs).items()
        )
        (tmp_path / "net.prototxt").write_text(header + text, encoding="utf-8")
        return nn.caffe.load_net("net.prototxt", **options)

    return build


@pytest.fixture
def run_exported(tmp_path):
    """A function that exports a net, and returns ONNX Runtime's outputs for a list of inputs."""

    def run_model(net, inputs, shapes=None, **options):
        shapes = shapes or [array.shape for array in inputs]
        nn.exportONNX(net, path := tmp_path / "net.onnx", pack_blobs(shapes), **options)
        session = onnxruntime.InferenceSession(path)
        names = [value.name for value in session.get_inputs()]
        return session.run(None, dict(zip(names, inputs, strict=True)))

    return run_model
