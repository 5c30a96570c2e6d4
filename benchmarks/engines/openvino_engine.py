"""OpenVINO in float32, tuned for latency, on nnmod's export of the model. Inference only."""

import tempfile
from pathlib import Path

import openvino

import nnmod as nn


def create_inference_step(model, variant, input_shape):
    core = openvino.Core()
    config = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": "f32"}
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "model.onnx")
        nn.exportONNX(model, path, input_shape, dynamicBatch=False)
        request = core.compile_model(core.read_model(path), "CPU", config).create_infer_request()
    return lambda inputs, _: request.infer(inputs, share_inputs=True)[0]
