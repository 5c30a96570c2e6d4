"""A stored field that changes a layer's result is applied or rejected, never ignored."""

import numpy as np
import pytest
from torch7_writer import Function, Lua

import nnmod as nn
from optim.runtime import portable

random = np.random.default_rng(0)
IMAGES = random.uniform(0.5, 2, (2, 2, 4, 4))
SCORES = random.normal(size=(2, 3, 4))
WINDOW = {"kW": 2, "kH": 2, "dW": 2, "dH": 2}


@pytest.fixture(autouse=True)
def reference_backend():
    with portable():
        yield


def assert_computes(module, input, expected):
    np.testing.assert_allclose(module.forward(input), expected, rtol=1e-5, atol=1e-6)


def compute_softmax(x, axis):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def create_lp_pooling(*middle):
    return Lua("nn.SpatialLPPooling", modules=[Lua("nn.Square"), *middle, Lua("nn.Sqrt")], **WINDOW)


MEAN_SUBSAMPLING = Lua(
    "nn.SpatialSubSampling", nInputPlane=2, weight=np.full(2, 0.25), bias=np.zeros(2), **WINDOW
)
MEAN_CONVOLUTION = Lua(
    "nn.SpatialConvolutionMap",
    connTable=np.array([[1.0, 1], [2, 2]]),
    weight=np.full((2, 2, 2), 0.25),
    bias=np.zeros(2),
    **WINDOW,
)
MEAN_POOLING = Lua("nn.SpatialAveragePooling", divide=True, **WINDOW)


@pytest.mark.parametrize(
    ("middle", "scale"),
    [
        ([MEAN_SUBSAMPLING], 0.25),
        ([MEAN_CONVOLUTION], 0.25),
        ([MEAN_POOLING], 0.25),
        ([MEAN_POOLING, Lua("nn.MulConstant", constant_scalar=4)], 1),
        ([Lua("nn.SpatialAveragePooling", **WINDOW)], 1),
    ],
)
def test_lp_pooling_uses_its_stored_layers(load, middle, scale):
    module = load(create_lp_pooling(*middle))
    sums = (IMAGES**2).reshape(2, 2, 2, 2, 2, 2).sum((3, 5))
    assert_computes(module, IMAGES, np.sqrt(scale * sums))
    assert isinstance(module, nn.SpatialLPPooling) == (scale == 1)


def test_lp_pooling_weights_are_frozen(load):
    assert not nn.learningRates(load(create_lp_pooling(MEAN_SUBSAMPLING))).any()


@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        (Lua("nn.ReLU", threshold=0.5, val=-1), np.where(SCORES > 0.5, SCORES, -1)),
        (Lua("nn.SoftPlus", threshold=0), np.where(SCORES > 0, SCORES, np.log1p(np.exp(SCORES)))),
        (Lua("nn.Mean", dimension=2, squeeze=False), SCORES.mean(1, keepdims=True)),
        (Lua("nn.Narrow", dimension=3, index=-1, length=1), SCORES[..., :3]),
        (Lua("nn.Padding", dim=1, pad=1, nInputDim=1), np.pad(SCORES, [(0, 0), (0, 1), (0, 0)])),
        (Lua("cudnn.SoftMax"), compute_softmax(SCORES, None)),
    ],
)
def test_field_changes_the_output(load, stored, expected):
    assert_computes(load(stored), SCORES, expected)


def test_cudnn_softmax_normalizes_each_image_as_one_vector(load):
    module = load(Lua("cudnn.LogSoftMax"))
    probabilities = compute_softmax(IMAGES, (1, 2, 3))
    assert_computes(module, IMAGES, np.log(probabilities))
    gradient = module.backward(IMAGES, np.ones_like(IMAGES))
    np.testing.assert_allclose(gradient, 1 - IMAGES[0].size * probabilities, atol=1e-5)


def test_softmax_keeps_torch7s_axis_after_any_layer(load, tmp_path):
    linear = Lua("nn.Linear", weight=np.eye(4), bias=np.zeros(4))
    bottle = Lua("nn.Bottle", modules=[linear], nInputDim=2, nOutputDim=2)
    nn.save(tmp_path / "a.h5", load(Lua("nn.Sequential", modules=[bottle, Lua("nn.SoftMax")])))
    assert_computes(nn.load(tmp_path / "a.h5"), SCORES, compute_softmax(SCORES, 0))
    classifier = load(Lua("nn.Sequential", modules=[linear, Lua("cudnn.LogSoftMax", name="out")]))
    assert type(classifier[1]) is nn.LogSoftMax and classifier[1].name == "out"


def test_old_volumetric_full_convolution_has_transposed_weights(load):
    weight = random.normal(size=(2, 2, 1, 1, 1))
    sizes = dict.fromkeys(("kT", "kW", "kH", "dT", "dW", "dH"), 1)
    sizes |= {"nInputPlane": 2, "nOutputPlane": 2, "pT": 0, "pW": 1, "pH": 0}
    module = load(Lua("nn.VolumetricFullConvolution", weight=weight, bias=np.zeros(2), **sizes))
    expected = np.einsum("oi,ithw->othw", weight[:, :, 0, 0, 0], IMAGES)[..., 1:-1]
    assert_computes(module, IMAGES, expected)


def test_fixed_pooling_regions_are_kept(load):
    sizes = {"poolSizeW": 2, "poolSizeH": 2, "outW": 3, "outH": 3}
    samples = random.random((2, 2, 2))
    stored = Lua(
        "nn.SpatialFractionalMaxPooling", newRandomPool=True, randomSamples=samples, **sizes
    )
    module = load(stored).double()
    module.forward(IMAGES)
    np.testing.assert_allclose(module.randomSamples, samples, rtol=1e-6)


def test_inplace_layer_is_visible_to_the_other_branches(load):
    relu = Lua("nn.ReLU", inplace=True)
    first = Lua("nn.Sequential", modules=[relu, Lua("nn.MulConstant", constant_scalar=2)])
    branches = Lua("nn.ConcatTable", modules=[first, Lua("nn.Identity")])
    model = load(Lua("nn.Sequential", modules=[branches, Lua("nn.CAddTable")]))
    assert_computes(model, SCORES, 3 * np.maximum(SCORES, 0))


def test_inplace_layer_is_visible_to_later_graph_nodes(load):
    nodes = [{"mapindex": []}]
    nodes.append({"mapindex": [nodes[0]], "module": Lua("nn.Identity")})
    nodes.append({"mapindex": [nodes[1]], "module": Lua("nn.ReLU", inplace=True)})
    nodes.append({"mapindex": [nodes[2], nodes[1]], "module": Lua("nn.CAddTable")})
    nodes.append({"mapindex": [nodes[3]]})
    stored = [Lua("nngraph.Node", data=data) for data in nodes]
    model = load(Lua("nn.gModule", innode=stored[0], outnode=stored[-1], forwardnodes=stored))
    assert_computes(model, SCORES, 2 * np.maximum(SCORES, 0))


def test_early_pair_criterion_sums(load):
    assert load(Lua("nn.MarginRankingCriterion", margin=1)).sizeAverage is False


def test_overridden_training_method_is_reported(load):
    with pytest.warns(UserWarning, match="accGradParameters.*nn.freeze"):
        load(Lua("nn.Tanh", accGradParameters=Function(8)))


TRANSPOSED = {"nInputPlane": 2, "nOutputPlane": 3, "kW": 1, "kH": 1, "weight": np.ones((2, 3))}
EDITED_ESTIMATOR = Lua("nn.Sequential", modules=[Lua("nn.SpatialConvolution", weight=np.eye(3))])
EDITED = {"kernel": np.ones((3, 3)), "meanestimator": EDITED_ESTIMATOR}


@pytest.mark.parametrize(
    ("stored", "cause"),
    [
        (Lua("nn.Tanh", updateOutput=Function(8)), "replaces its method updateOutput"),
        (Lua("nn.SparseLinear", weight=np.ones((2, 2)), weightDecay=0.5), "weightDecay is 0.5"),
        (Lua("nn.SpatialConvolution", **TRANSPOSED), r"shape \(2, 3\), but the sizes imply"),
        (Lua("nn.SpatialSubtractiveNormalization", **EDITED), "meanestimator differ"),
        (Lua("nn.CReLU", nInputDims=1, modules=[Lua("nn.Tanh")] * 4), "4 modules instead of"),
    ],
)
def test_unsupported_field_is_rejected(load, stored, cause):
    with pytest.raises(ValueError, match=cause):
        load(stored)
