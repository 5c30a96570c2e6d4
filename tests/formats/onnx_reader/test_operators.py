"""The onnx package's node tests. They run on the reference kernels, which need no compilation."""

import re
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from onnx_node_cases import collect_cases, write_case

import nnmod as nn
from nnmod.formats.onnx_reader.lowering import get_supported_kinds
from nnmod.trees import iter_leaves
from optim.runtime.context import USE_REFERENCE, run_with

KINDS = sorted(get_supported_kinds())
RECURRENT_KINDS = ("GRU", "LSTM", "RNN")
# The restrictions that docs/onnx-import.md lists: a pattern for the cases, and their error message.
REJECTED_CASES = {
    "test_gridsample.*(border|reflection|nearest|cubic|volumetric)": "only bilinear",
    "test_scatter.*(_max|_mean|_min|_mul)": "reduction",
    "test_gru_": "linear_before_reset=0",
    "test_lstm_with_peepholes": "peephole",
    "test_training_dropout": "training",
}
# Unlike the package's other cases and ONNX Runtime, it counts the overhang of ceil_mode as padding.
OVERHANG_CASE = "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"


def iter_cases(kind, path):
    """Each case, with its arguments as initializers and as inputs, after saving it to `path`."""
    for case in collect_cases():
        if case.model.graph.node[0].op_type != kind:
            continue
        message = next((m for name, m in REJECTED_CASES.items() if re.match(name, case.name)), None)
        for input_count in {1, 1 if kind in RECURRENT_KINDS else len(case.model.graph.input)}:
            inputs, outputs = write_case(case, path, input_count)
            if message is None or ("zero_ratio" in case.name and input_count == 1):
                yield case, inputs if len(inputs) > 1 else inputs[0], outputs
            else:
                with pytest.raises(ValueError, match=message):
                    nn.load(path)


def run_session(path, input):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    names = [value.name for value in session.get_inputs()]
    return session.run(None, dict(zip(names, iter_leaves(input), strict=True)))


def assert_outputs_match(case, outputs, expected_outputs):
    for output, expected in zip(iter_leaves(outputs), expected_outputs, strict=True):
        assert output.shape == expected.shape, case.name
        assert output.dtype == expected.dtype or "DOUBLE_to_FLOAT" in case.name, case.name
        np.testing.assert_allclose(output, expected, case.rtol, case.atol, err_msg=case.name)


def assert_gradient_matches(case, model, input):
    """Compare with a central difference in a random direction, at a point away from any kink."""
    generator = np.random.default_rng(0)
    inputs = [x.astype(np.float64) if x.dtype.kind == "f" else x for x in iter_leaves(input)]
    arrays = [inputs[0], *model.double().parameters()[0]]
    if case.model.graph.node[0].op_type not in ("Clip", "Dropout", "Pad", "Resize", "Upsample"):
        arrays += inputs[1:]  # those operators read their other inputs as settings
    arrays = [x for x in arrays if x.dtype.kind == "f"]
    if not all(np.isfinite(x).all() and (abs(x) < 1e3).all() and x.size < 500 for x in arrays):
        return
    for x in arrays:
        x += generator.uniform(0.01, 0.02, x.shape)
    input = inputs if len(inputs) > 1 else inputs[0]
    outputs = list(iter_leaves(model.forward(input)))
    weights = [generator.normal(size=y.shape) * (y.dtype.kind == "f") for y in outputs]
    weights = list(map(np.asarray, weights))
    grad_inputs = model.backward(input, weights if len(weights) > 1 else weights[0])
    pairs = [
        *zip(inputs, iter_leaves(grad_inputs), strict=True),
        *zip(*model.parameters(), strict=True),
    ]
    gradients = {id(x): gradient for x, gradient in pairs}
    directions = [generator.normal(size=x.shape) for x in arrays]
    losses = []
    for step in (1e-7, -2e-7):
        for x, direction in zip(arrays, directions, strict=True):
            x += step * direction
        losses.append(list(map(np.multiply, iter_leaves(model.forward(input)), weights)))
    difference = sum(np.sum(a - b) for a, b in zip(*losses, strict=True)) / 2e-7
    slope = sum(np.sum(gradients[id(x)] * d) for x, d in zip(arrays, directions, strict=True))
    if np.isfinite(difference):
        assert slope == pytest.approx(difference, rel=1e-4, abs=1e-5), case.name


@pytest.mark.parametrize("kind", KINDS)
def test_outputs_match_the_node_tests_and_gradients_match_differences(kind, tmp_path):
    def run_cases():
        for case, input, expected in iter_cases(kind, path := tmp_path / "case.onnx"):
            model = nn.load(path)
            if case.name == OVERHANG_CASE:
                case.atol = 1e-6
                expected = run_session(path, input)
            assert_outputs_match(case, model.forward(input), expected)
            if kind not in ("OneHot", "Range"):  # whose float inputs are settings
                assert_gradient_matches(case, model, input)

    with np.errstate(all="ignore"):
        run_with(USE_REFERENCE, True, run_cases)


def test_the_documentation_lists_exactly_the_supported_operators():
    text = (Path(__file__).parents[3] / "docs" / "onnx-import.md").read_text()
    rows = [
        line
        for line in text.split("## Operators")[1].split("\n## ")[0].splitlines()
        if line.startswith("| ")
    ]
    assert set(re.findall(r"`([A-Z]\w+)`", " ".join(rows))) == {*KINDS, "Constant"}
