"""Exported models compute in ONNX Runtime what `forward` computes."""

import json
import re
import zipfile
from pathlib import Path

import catalogue
import numpy as np
import onnx
import onnxruntime
import pytest
import torch7_cases

import nnmod as nn
from nnmod.formats.matconvnet import modules, sampling
from nnmod.formats.onnx import exporter, register
from nnmod.formats.torch7 import softmax
from nnmod.trees import get_shapes, iter_leaves, map_arrays
from optim.runtime import portable

CAFFE = Path(__file__).parents[2] / "reference" / "caffe"
CAFFE_CASES = json.loads((CAFFE / "layers.json").read_text())
UNSUPPORTED = {
    *("Convert", "CriterionTable", "FeatureLPPooling", "IndexLinear", "Kmeans", "MaskedSelect"),
    *("PartialLinear", "SparseLinear", "SpatialConvolutionLocal", "TemporalDynamicKMaxPooling"),
    *("SpatialFractionalMaxPooling", "VolumetricFractionalMaxPooling"),
}


@pytest.fixture(autouse=True)
def reference_backend():
    with portable():
        yield


def create_session(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def run_onnx(path, input):
    runtime = create_session(path)
    pairs = zip(runtime.get_inputs(), iter_leaves(input), strict=True)
    return runtime.run(None, {value_info.name: array for value_info, array in pairs})


def assert_export_matches(model, path, input):
    outputs = iter_leaves(model.evaluate().forward(input))
    for actual, expected in zip(run_onnx(path, input), outputs, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=2e-5, atol=1e-5, strict=True)


def draw_input(shape):
    return catalogue.Entry(None, shape).draw(0, np.float32)


def resize_batch(input, count):
    return map_arrays(lambda array: array[np.arange(count) % len(array)], input)


def get_entry_id(entry):
    return type(entry.build()).__name__


@pytest.mark.parametrize("entry", catalogue.entries(), ids=get_entry_id)
def test_catalogued_module_matches_forward(entry, tmp_path):
    model = entry.build()
    input = entry.draw(0, np.float32)
    path = tmp_path / "a.onnx"
    model.forward(input)  # so that running statistics move
    lacks_pooling = isinstance(model, nn.SpatialMaxUnpooling | nn.VolumetricMaxUnpooling)
    if lacks_pooling or UNSUPPORTED & {type(module).__name__ for module in model.listModules()}:
        with pytest.raises(ValueError, match="cannot export these layers"):
            nn.exportONNX(model, path, input)
        return
    nn.exportONNX(model, path, input, dynamicBatch=entry.per_sample)
    assert_export_matches(
        model, path, resize_batch(entry.draw(1, np.float32), 7) if entry.per_sample else input
    )


def collect_torch7_cases():
    """Those whose recorded output is also that of evaluation."""
    skipped = re.compile("|".join([*UNSUPPORTED, "Dropout", "BatchNorm", "RReLU", "WhiteNoise"]))
    cases = torch7_cases.get_case_parameters("modules.h5", "python")
    return [case for case in cases if not skipped.search(case.values[0]["python"])]


@pytest.mark.parametrize("case", collect_torch7_cases())
def test_export_matches_torch7(case, tmp_path):
    model = eval(case["python"], {"nn": nn, "np": np}).float()
    model.getParameters()[0][:] = case.get("parameters", 0)
    input = torch7_cases.copy_as_dtype(case["input"], np.float32)
    nn.exportONNX(model, tmp_path / "a.onnx", input, dynamicBatch=False)
    torch7_cases.assert_close(
        run_onnx(tmp_path / "a.onnx", input), list(iter_leaves(case["output"])), 1e-4
    )


def collect_caffe_cases():
    skipped = re.compile(r'type: "(\w*Loss|Accuracy|LSTM\w*|RNN|Im2col|Filter|\w*Data)"')
    return [
        name
        for name, case in CAFFE_CASES.items()
        if case["inputs"] and not skipped.search("".join(case["prototxt"])) and not case["files"]
    ]


@pytest.mark.parametrize("name", collect_caffe_cases())
def test_caffe_net_matches_forward(name, tmp_path):
    case = CAFFE_CASES[name]
    path = tmp_path / "a.onnx"
    (tmp_path / "net.prototxt").write_text("\n".join(case["prototxt"]), encoding="utf-8")
    with zipfile.ZipFile(CAFFE / "layers.zip") as archive, np.load(CAFFE / "layers.npz") as arrays:
        weights = case["weights"] and archive.extract(case["weights"], tmp_path)
        input = [arrays[f"{name}/input/0/{index}"] for index in range(len(case["inputs"]))]
    net = nn.caffe.load_net(tmp_path / "net.prototxt", weights, case["phase"], partial=True)
    input = input if len(input) > 1 else input[0]
    nn.exportONNX(net, path, input, dynamicBatch=name not in ("batch_reindex", "parameter"))
    assert_export_matches(net, path, input)
    assert [value_info.name for value_info in onnx.load(path).graph.output] == case["outputs"]


IMAGE = (3, 4, 7, 10)


def draw_lengths(random):
    return np.array([5, 2, 4])


def create_bidirectional(layer_class, **options):
    return nn.Bidirectional(layer_class(4, 3, **options), layer_class(4, 2, **options))


OPTIONS = [
    (lambda: nn.SpatialMaxPooling(3, 2, 2, 2, 1, 0).ceil(), IMAGE),
    (lambda: nn.SpatialMaxPooling(1, 1, 3, 4).ceil(), IMAGE),
    (lambda: nn.SpatialDilatedMaxPooling(2, 2, 3, 3, 1, 2, 2, 4).ceil(), IMAGE),
    (lambda: nn.SpatialAveragePooling(3, 2, 2, 2, 1, 0).ceil(), IMAGE),
    (lambda: nn.SpatialAveragePooling(3, 3, 2, 2, 1, 1).ceil().setCountExcludePad(), IMAGE),
    (lambda: nn.SpatialAdaptiveMaxPooling(4, 3), IMAGE),
    (lambda: nn.SpatialAdaptiveAveragePooling(4, 3), IMAGE),
    (lambda: nn.SpatialAdaptiveAveragePooling(1, 1), IMAGE),
    (lambda: nn.SpatialFullConvolution(4, 6, 3, 2, 3, 2, 1, 0, 2, 1, groups=2), IMAGE),
    (lambda: nn.SpatialFullConvolution(4, 2, 3, 3, 2, 2, 1, 1), [IMAGE, (3, 1, 14, 19)]),
    (lambda: nn.SpatialCrossMapLRN(4, 0.5, 0.6, 2), IMAGE),
    (lambda: nn.SpatialCrossMapLRN(5, 0.5), IMAGE),
    (lambda: nn.SpatialReflectionPadding(2, -1, -2, 3), IMAGE),
    (lambda: nn.Padding(1, -2, value=3, index=1), IMAGE),
    (lambda: nn.Padding(-1, 2, index=3), IMAGE),
    (lambda: nn.Narrow(0, 1, -1), IMAGE),
    (lambda: nn.Transpose((0, 2), (1, 2)), IMAGE),
    (lambda: nn.View(-1), IMAGE),
    (softmax.InstanceLogSoftMax, IMAGE),
    (softmax.SoftMin, IMAGE),
    (lambda: nn.Sequential(nn.Transpose((0, 1)), nn.Bottle(nn.Linear(10, 2))), IMAGE),
    (lambda: nn.DepthConcat(1, nn.Identity(), nn.SpatialConvolution(4, 2, 4, 3)), IMAGE),
    (lambda: nn.Dropout(0.3, v1=True), IMAGE),
    (lambda: nn.Linear(4, 2), catalogue.indices(9, 3, 4)),
    (
        lambda: create_bidirectional(nn.LSTM, returnState=True),
        [(3, 5, 4), (3, 5), (3, 5), draw_lengths],
    ),
    (lambda: create_bidirectional(nn.GRU, returnState=True), [(3, 5, 4), (3, 5), draw_lengths]),
    (lambda: create_bidirectional(nn.RNN, nonlinearity="relu"), [(3, 5, 4), draw_lengths]),
    (lambda: modules.UnevenMaxPooling(3, 3, 2, 2, 0, 2, 1, 0), IMAGE),
    (lambda: modules.UnevenAveragePooling(3, 3, 2, 2, 0, 2, 1, 0).setCountExcludePad(), IMAGE),
    (lambda: modules.BatchOnlyNormalization(4), IMAGE),
    (lambda: modules.CropLike(1, 9), [IMAGE, (3, 1, 4, 5)]),
    (modules.BroadcastAdd, [IMAGE, (3, 1, 7, 10)]),
    (modules.BroadcastMultiply, [IMAGE, (3, 4, 1, 1)]),
    (lambda: sampling.AffineGrid(5, 3), (3, 6, 1, 1)),
    (sampling.BilinearSampler, [IMAGE, (3, 5, 2, 6)]),
]


@pytest.mark.parametrize(("build", "shape"), OPTIONS)
def test_layer_options_match_forward(build, shape, tmp_path):
    model = build()
    input = draw_input(shape)
    nn.exportONNX(model, tmp_path / "a.onnx", input)
    assert_export_matches(model, tmp_path / "a.onnx", resize_batch(input, 5))


def create_small_network():
    convolution = nn.SpatialConvolution(4, 2, 3, 3), nn.SpatialBatchNormalization(2)
    return nn.Sequential(*convolution, nn.Dropout(), nn.View(80), nn.Linear(80, 3))


def test_model_is_not_changed(tmp_path):
    model = create_small_network().double()
    output = model.forward(draw_input(IMAGE))
    flat, _ = model.getParameters()
    before = flat.copy(), model[1].running_mean.copy()
    nn.exportONNX(model, tmp_path / "a.onnx", [1, 4, 7, 10])
    assert all(module.train for module in model.listModules())
    assert model.getParameters()[0] is flat
    np.testing.assert_equal((flat, model[1].running_mean, model.output), (*before, output))
    assert_export_matches(model.float(), tmp_path / "a.onnx", draw_input(IMAGE))


def test_batch_axis_is_named_and_may_be_one(tmp_path):
    nn.exportONNX(create_small_network(), tmp_path / "a.onnx", IMAGE)
    runtime = create_session(tmp_path / "a.onnx")
    signature = [
        (value_info.name, value_info.shape)
        for value_info in runtime.get_inputs() + runtime.get_outputs()
    ]
    assert signature == [("input", ["N", 4, 7, 10]), ("output", ["N", 3])]
    assert get_shapes(runtime.run(None, {"input": draw_input((1, 4, 7, 10))})) == [(1, 3)]


def test_shared_weights_are_stored_once(tmp_path):
    layer = nn.Linear(3, 3)
    model = nn.ParallelTable(layer, layer.clone("weight", "bias"))
    model.inputNames = ["a", "b"]
    model.outputNames = ["a", "c"]
    nn.exportONNX(model, tmp_path / "a.onnx", [(1, 3), (1, 3)])
    graph = onnx.load(tmp_path / "a.onnx").graph
    assert len(graph.initializer) == 2
    assert [value_info.name for value_info in (*graph.input, *graph.output)] == [
        "a",
        "b",
        "a:output",
        "c",
    ]
    assert_export_matches(model, tmp_path / "a.onnx", draw_input([(5, 3), (5, 3)]))


class Doubled(nn.Linear):
    def updateOutput(self, input):
        return 2 * super().updateOutput(input)


def test_unsupported_layers_are_listed_and_nothing_is_written(tmp_path):
    (path := tmp_path / "a.onnx").write_text("older")
    noisy = nn.Dropout(stochasticInference=True)
    doubled = Doubled(4, 4)
    doubled.name = "twice"
    model = nn.Sequential(doubled, noisy, nn.LSTM(4, 2, rememberStates=True))
    with pytest.raises(ValueError, match=r"Doubled \(twice\); Dropout, as .*; LSTM, as"):
        nn.exportONNX(model, path, (1, 5, 4))
    assert [file.read_text() for file in tmp_path.iterdir()] == ["older"]


def test_user_converter(tmp_path):
    class Sine(nn.Module):
        def updateOutput(self, input):
            return np.sin(3 * input)

    register(Sine)(lambda graph, module, x: graph.op("Sin", graph.op("Mul", x, 3)))
    model = nn.Sequential(nn.Linear(4, 2), Sine())
    nn.exportONNX(model, tmp_path / "a.onnx", (1, 4))
    assert_export_matches(model, tmp_path / "a.onnx", draw_input((5, 4)))


@pytest.mark.parametrize(
    ("model", "shape", "message"),
    [
        (nn.Linear(4, 2), (4,), "inputShape includes the batch"),
        (nn.Linear(4, 2), (1, 5), r"Linear: expected \(N, 4\)"),
        (nn.Linear(4, 2), (-1, 4), "positive sizes"),
        (nn.Linear(4, 2), (0, 4), "positive sizes"),
        (nn.Linear(4, 2), [], "positive sizes"),
        (nn.SplitTable(0), (3, 4), "as long as a free axis.*dynamicBatch=False"),
    ],
)
def test_invalid_input_shape_is_rejected(model, shape, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        nn.exportONNX(model, tmp_path / "a.onnx", shape)


@pytest.fixture
def two_layer_net(tmp_path):
    (tmp_path / "net.prototxt").write_text("""input: "x" input_shape { dim: 1 dim: 3 }
    layer { name: "a" type: "TanH" bottom: "x" top: "features" }
    layer { name: "b" type: "Softmax" bottom: "features" top: "prob" }""")
    return nn.caffe.load_net(tmp_path / "net.prototxt")


@pytest.mark.parametrize("names", [["features"], ["prob", "features"]])
def test_output_names_select_inner_blobs(two_layer_net, names, tmp_path):
    two_layer_net.outputNames = names
    nn.exportONNX(two_layer_net, tmp_path / "a.onnx", (1, 3))
    x = draw_input((2, 3))
    (features,) = create_session(tmp_path / "a.onnx").run(["features"], {"x": x})
    np.testing.assert_allclose(features, np.tanh(x), rtol=1e-5)
    operators = {node.op_type for node in onnx.load(tmp_path / "a.onnx").graph.node}
    assert ("Softmax" in operators) == ("prob" in names)


@pytest.mark.parametrize(
    ("attribute", "names", "message"),
    [
        ("outputNames", ["a"], "'a', which names a layer that does not produce output 0"),
        ("outputNames", ["prob", "typo"], "2 names for 1 outputs, and 'typo' is not a blob"),
        ("outputNames", "prob", "list of distinct strings"),
        ("inputNames", ["features"], "'features', which is another blob"),
        ("inputNames", ["p", "q"], "2 names for 1 inputs"),
    ],
)
def test_misleading_names_are_rejected(two_layer_net, attribute, names, message, tmp_path):
    setattr(two_layer_net, attribute, names)
    with pytest.raises(ValueError, match=message):
        nn.exportONNX(two_layer_net, tmp_path / "a.onnx", (1, 3))


def test_model_past_the_protobuf_limit_is_not_written(tmp_path, monkeypatch):
    monkeypatch.setattr(exporter, "MAX_BYTES", 1000)
    with pytest.raises(ValueError, match="at most 2 GB"):
        nn.exportONNX(nn.Linear(20, 20), tmp_path / "a.onnx", (1, 20))
    assert not list(tmp_path.iterdir())
