"""ONNX Runtime with all graph optimizations, on nnmod's export of the model. Inference only."""

import os
import tempfile
from pathlib import Path

import nnmod as nn

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # must be set before the import

import onnxruntime


def create_inference_step(model, variant, input_shape):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = nn.getNumThreads()
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "model.onnx")
        # A static batch size lets ONNX Runtime fold the shape computations.
        nn.exportONNX(model, path, input_shape, dynamicBatch=False)
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda inputs, _: session.run(None, {"input": inputs})[0]
