"""Models from both of PyTorch's exporters; see tests/reference/onnx_models/generate.py."""

from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from graphs import count_callbacks, get_counts, get_latest_graph

import nnmod as nn
import optim

DIRECTORY = Path(__file__).parents[2] / "reference" / "onnx_models"
# How many layers of each built-in class the architecture has.
LAYER_COUNTS = {
    "resnet": {nn.SpatialConvolution: 4, nn.SpatialBatchNormalization: 1, nn.Linear: 1},
    "mobilenet": {nn.SpatialConvolution: 5, nn.Linear: 1},
    "unet": {nn.SpatialConvolution: 4, nn.SpatialFullConvolution: 1, nn.GroupNorm: 2},
    "vit": {nn.SpatialConvolution: 1, nn.LayerNorm: 3, nn.Linear: 5, nn.GELU: 1},
    "bert": {nn.LookupTable: 2, nn.LayerNorm: 3, nn.Linear: 5, nn.GELU: 1},
}
TOLERANCE = {"rtol": 1e-4, "atol": 1e-5}


def load_reference(architecture, exporter):
    """The model, its input, and PyTorch's results."""
    prefix = f"{architecture}_"
    with np.load(DIRECTORY / "expected.npz") as file:
        arrays = {key.removeprefix(prefix): file[key] for key in file if key.startswith(prefix)}
    input = [arrays["input0"], arrays["input1"]] if "input1" in arrays else arrays["input0"]
    return nn.load(DIRECTORY / f"{prefix}{exporter}.onnx"), input, arrays


@pytest.fixture(params=["torchscript", "dynamo"])
def exporter(request):
    return request.param


@pytest.fixture(params=LAYER_COUNTS)
def architecture(request):
    return request.param


def test_output_and_gradient_match_pytorch_at_a_new_size(architecture, exporter):
    model, input, expected = load_reference(architecture, exporter)
    for layer_class, count in LAYER_COUNTS[architecture].items():
        assert len(model.findModules(layer_class)[0]) == count
    np.testing.assert_allclose(model.forward(input), expected["output"], **TOLERANCE)
    criterion = nn.MSECriterion()
    feval = nn.closure(model, criterion, input, np.zeros_like(expected["output"]))
    for _ in range(3):
        feval(model.getParameters()[0])
    assert get_counts(model)[1] > 0
    assert count_callbacks(get_latest_graph(model)) == 0
    (gradient,) = (
        gradient
        for weight, gradient in zip(*model.parameters(), strict=True)
        if np.array_equal(weight, expected["parameter"])
    )
    np.testing.assert_allclose(
        gradient * expected["output"].size / 2, expected["gradient"], rtol=1e-3, atol=1e-4
    )


def test_a_model_saves_and_exports_again(architecture, tmp_path):
    model, input, expected = load_reference(architecture, "dynamo")
    nn.save(tmp_path / "model.h5", model)
    np.testing.assert_allclose(
        nn.load(tmp_path / "model.h5").forward(input), expected["output"], **TOLERANCE
    )
    nn.exportONNX(model, tmp_path / "model.onnx", input)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    (output,) = session.run(None, {name: expected[name] for name in model.inputNames})
    np.testing.assert_allclose(output, expected["output"], **TOLERANCE)
    reloaded = nn.load(tmp_path / "model.onnx")
    assert reloaded.getParameters()[0].size == model.getParameters()[0].size


def test_a_new_head_trains_on_a_frozen_trunk():
    model, input, _ = load_reference("bert", "torchscript")
    nn.freeze(model)
    old_head, head = model.get("/head/Gemm"), nn.Linear(8, 2)
    model.replace(lambda module: head if module is old_head else module)
    parameters, _ = model.training().getParameters()
    before = parameters.copy()
    feval = nn.closure(model, nn.CrossEntropyCriterion(), input, np.array([0, 1, 1]))
    state = {"learningRate": 0.1}
    losses = [optim.sgd(feval, parameters, state)[1][0] for _ in range(20)]
    assert losses[-1] < losses[0]
    assert np.count_nonzero(parameters != before) == head.getParameters()[0].size
