"""A file exported with None in `inputShape` matches `forward` at other sizes."""

import numpy as np
import onnxruntime
import pytest

import nnmod as nn
from nnmod.caffe.layers.pooling import MaskedMaxPooling
from nnmod.formats.matconvnet import modules
from nnmod.formats.torch7 import softmax
from nnmod.trees import iter_leaves
from optim.runtime import portable

FREE_IMAGE = (1, 2, None, None)


@pytest.fixture(autouse=True)
def reference_backend():
    with portable():
        yield


@pytest.fixture
def assert_matches(tmp_path):
    def export_and_compare(model, shape, actual_shapes, **options):
        nn.exportONNX(model, tmp_path / "a.onnx", shape, **options)
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads = 1
        session = onnxruntime.InferenceSession(tmp_path / "a.onnx", settings)
        random = np.random.default_rng(0)
        for shapes in actual_shapes:
            arrays = [random.normal(size=size).astype("f") for size in shapes]
            feeds = {node.name: x for node, x in zip(session.get_inputs(), arrays, strict=True)}
            outputs = model.evaluate().forward(arrays if len(arrays) > 1 else arrays[0])
            for actual, expected in zip(
                session.run(None, feeds), iter_leaves(outputs), strict=True
            ):
                np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5, strict=True)
        return session

    return export_and_compare


def create_unpooling_model():
    outer = nn.SpatialMaxPooling(2, 2).ceil()
    inner = nn.SpatialMaxPooling(3, 2, 3, 2, 1, 0)
    decoder = nn.Bottle(nn.SpatialMaxUnpooling(inner), 4), nn.SpatialMaxUnpooling(outer)
    return nn.Sequential(nn.ReLU(), outer, inner, nn.AddConstant(1), *decoder)


def create_summing_pooling():
    pooling = nn.SpatialAveragePooling(3, 2, 2, 2, 1, 0).ceil()
    pooling.divide = False
    return pooling


class GramMatrix(nn.AutoModule):
    def computeOutput(self, input):
        count, channels, height, width = input.shape
        rows = input.reshape(count, channels, height * width)
        return (rows @ rows.transpose(0, 2, 1) @ rows).reshape(input.shape)


IMAGE_MODELS = [
    GramMatrix,
    lambda: nn.InstanceNorm(2),
    lambda: nn.SpatialConvolution(2, 3, 3, 2, 2, 1, 1, 0),
    lambda: nn.SpatialFullConvolution(2, 3, 3, 3, 2, 2, 1, 1, 1, 0),
    lambda: nn.SpatialMaxPooling(3, 2, 2, 2, 1, 0),
    lambda: nn.SpatialMaxPooling(3, 2, 2, 2, 1, 1).ceil(),
    lambda: nn.SpatialMaxPooling(1, 2, 3, 4).ceil(),
    lambda: nn.SpatialDilatedMaxPooling(2, 2, 3, 3, 1, 0, 2, 3).ceil(),
    lambda: nn.SpatialAveragePooling(3, 4, 2, 3, 1, 1).ceil(),
    lambda: nn.SpatialAveragePooling(3, 3, 2, 2, 1, 1).ceil().setCountExcludePad(),
    create_summing_pooling,
    lambda: modules.UnevenAveragePooling(3, 3, 2, 2, 0, 2, 1, 0).setCountExcludePad(),
    lambda: nn.SpatialLPPooling(2, 2, 3, 2, 2, 2),
    lambda: nn.SpatialSubSampling(2, 3, 2, 2, 2),
    create_unpooling_model,
    lambda: MaskedMaxPooling(3, 2, 2, 2, 1, 0).ceil(),
    lambda: nn.SpatialUpSamplingNearest(3),
    lambda: nn.SpatialUpSamplingBilinear(2),
    lambda: nn.SpatialUpSamplingBilinear({"oheight": 5, "owidth": 20}),
    lambda: nn.SpatialCrossMapLRN(2, 0.5),
    lambda: nn.SpatialContrastiveNormalization(2, np.array([1.0, 2, 1])),
    lambda: nn.SpatialReflectionPadding(2, -1, -2, 3),
    lambda: nn.Narrow(2, 1, -2),
    lambda: nn.DepthConcat(1, nn.SpatialMaxPooling(2, 2), nn.SpatialConvolution(2, 1, 1, 1, 2, 2)),
    lambda: nn.Sequential(nn.Unsqueeze(2), nn.Transpose((1, 2)), nn.Squeeze(1)),
    lambda: nn.Flatten(2),
    lambda: nn.View(-1).setNumInputDims(3),
    lambda: nn.Sequential(nn.Transpose((1, 3)), nn.View(2)),
    softmax.InstanceSoftMax,
]


@pytest.mark.parametrize("build", IMAGE_MODELS)
def test_image_model_accepts_any_size(build, assert_matches):
    sizes = [[(1 + extra % 2, 2, 7 + extra, 13 - extra)] for extra in range(5)]
    assert_matches(build(), FREE_IMAGE, sizes)


@pytest.mark.parametrize("size", [(1, 1), (2, 5)])
@pytest.mark.parametrize("cls", [nn.SpatialAdaptiveMaxPooling, nn.SpatialAdaptiveAveragePooling])
def test_adaptive_pooling_accepts_any_size(cls, size, assert_matches):
    assert_matches(cls(*size), (1, 2, None, 3), [[(1, 2, height, 3)] for height in (3, 7, 10)])


def test_sequence_model_accepts_any_length(assert_matches):
    layers = nn.TemporalConvolution(3, 4, 2), nn.TemporalMaxPooling(2), nn.LSTM(4, 2)
    model = nn.Sequential(*layers, nn.Bottle(nn.Linear(2, 3)), nn.SoftMax(), nn.Select(1, -1))
    session = assert_matches(model, (None, None, 3), [[(1, 3, 3)], [(5, 12, 3)]])
    assert session.get_inputs()[0].shape == ["N", "input_1", 3]
    assert session.get_outputs()[0].shape == ["N", 3]


def test_transformer_accepts_any_length_up_to_its_maximum(assert_matches):
    model = nn.Sequential(nn.PositionalEmbedding(4, 12), nn.MultiHeadAttention(4, 2, causal=True))
    assert_matches(model, (1, None, 4), [[(1, 1, 4)], [(3, 12, 4)]])


def test_free_axes_without_a_batch_axis(assert_matches):
    model = nn.Sequential(nn.SpatialConvolution(2, 3, 3, 3), softmax.SoftMax())
    assert_matches(model, (2, None, None), [[(2, 5, 9)]], dynamicBatch=False)


def test_free_axes_of_two_inputs_may_differ(assert_matches):
    sizes = [[(2, 2, 9, 8), (2, 2, 4, 7)]]
    assert_matches(modules.CropLike(2, 3), [FREE_IMAGE, FREE_IMAGE], sizes)


def test_larger_examples_are_tried(assert_matches):
    assert_matches(nn.SpatialZeroPadding(-50), FREE_IMAGE, [[(1, 2, 103, 102)]])


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        (lambda: [nn.Flatten(), nn.Linear(8, 2)], "'last' Linear: expected.*in place of None"),
        (lambda: [nn.View(2)], r"View, as it needs a fixed size .* \(last\)"),
        (lambda: [nn.SplitTable(2)], "SplitTable returns a table as long as a free axis"),
    ],
)
def test_axis_that_cannot_be_freed_names_the_layer(layers, message, tmp_path):
    model = nn.Sequential(*layers())
    model[-1].name = "last"
    with pytest.raises(ValueError, match=message):
        nn.exportONNX(model, tmp_path / "a.onnx", FREE_IMAGE)
    assert not list(tmp_path.iterdir())
