"""MatConvNet files compute what the reference formulas give."""

import h5py
import matconvnet_reference as vl
import numpy as np
import onnx
import pytest
from mat_files import save_mat, save_version73  # noqa: F401

import nnmod as nn
import optim
from optim.runtime import portable

random = np.random.default_rng(0)
X = random.normal(size=(2, 4, 7, 9)).astype(np.float32)
EMPTY = np.zeros((0, 0))


def create_row(*numbers):
    return np.array([numbers], float)


def draw_single(*shape):
    return random.normal(size=shape).astype(np.float32)


def create_layer(kind, **fields):
    return {"type": kind} | {
        k: create_row(*v) if type(v) is tuple else v for k, v in fields.items()
    }


def create_node(name, kind, inputs, output, params="", **block):
    fields = create_layer(kind, **block)
    connections = {"inputs": inputs.split(), "outputs": [output], "params": params.split()}
    return {"name": name, "type": f"dagnn.{fields.pop('type')}", **connections, "block": fields}


def create_dag(*layers, **values):
    factors = {"learningRate": create_row(0.5), "weightDecay": create_row(3)}
    params = tuple({"name": name, "value": value, **factors} for name, value in values.items())
    return {"layers": layers, "params": params or EMPTY, "meta": EMPTY}


@pytest.fixture
def load(tmp_path):
    def load(variables):
        save_version73(tmp_path / "net.mat", variables)
        return nn.load(tmp_path / "net.mat")

    return load


@pytest.fixture(autouse=True)
def reference_backend(request):
    if "compiled" in request.node.name:
        yield
    else:
        with portable():
            yield


def assert_matches_matlab(actual, expected):
    expected = vl.from_matlab(expected)
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-5 * abs(expected).max())


def check_gradient(model, inputs, fixed=()):
    """Along one random direction, against central differences."""
    model.double()
    inputs = [x.astype(float) for x in inputs]
    steps = [random.normal(size=x.shape) * (i not in fixed) for i, x in enumerate(inputs)]
    pack = (lambda table: table) if len(inputs) > 1 else (lambda table: table[0])
    pairs = list(zip(inputs, steps, strict=True))
    upper, lower = (model.forward(pack([x + h * s for x, s in pairs])) for h in (1e-6, -1e-6))
    weights = random.normal(size=model.forward(pack(inputs)).shape)
    gradients = model.backward(pack(inputs), weights)
    pairs = zip(gradients if len(inputs) > 1 else [gradients], steps, strict=True)
    slope = sum((gradient * step).sum() for gradient, step in pairs)
    assert slope == pytest.approx(((upper - lower) * weights).sum() / 2e-6, rel=1e-5)


F = draw_single(3, 2, 4, 6)
G = draw_single(3, 2, 2, 6)
T = draw_single(4, 3, 3, 4)
B = draw_single(6, 1)
GAIN = draw_single(4, 1)
BIAS = draw_single(1, 4)
MOMENTS = np.float32([[0.5, 2], [-1, 0.004], [0, 1], [2, 0.5]])
TINY = np.float32([[0.5, 2], [-1, 1e-5], [0, 1], [2, 0.5]])

SIMPLE = {
    "conv": (create_layer("conv", weights=[F, B]), lambda x: vl.convolve(x, F, B)),
    "old conv": (
        create_layer("conv", filters=F, biases=B.T, stride=(2,), pad=(1,)),
        lambda x: vl.convolve(x, F, B, (2, 2), (1, 1, 1, 1)),
    ),
    "uneven conv": (
        create_layer("conv", weights=[F, EMPTY], stride=(2, 1), pad=(0, 1, 2, 3), dilate=(1, 2)),
        lambda x: vl.convolve(x, F, 0, (2, 1), (0, 1, 2, 3), (1, 2)),
    ),
    "pair of pads": (
        create_layer("conv", weights=[F], pad=np.uint8([[2, 1]])),
        lambda x: vl.convolve(x, F, pad=(2, 2, 1, 1)),
    ),
    "one filter": (
        create_layer("conv", weights=[F[..., 0], B[:1]]),
        lambda x: vl.convolve(x, F[..., :1], B[0]),
    ),
    "convt": (
        create_layer("convt", weights=[T, B[:3]], upsample=(2, 3), crop=(1, 1, 0, 0)),
        lambda x: vl.convolve_transposed(x, T, B[:3], (2, 3), (1, 1, 0, 0), 1),
    ),
    "uneven grouped convt": (
        create_layer("convt", weights=[T, B], upsample=(2,), crop=(0, 1, 2, 1), numGroups=(2,)),
        lambda x: vl.convolve_transposed(x, T, B, (2, 2), (0, 1, 2, 1), 2),
    ),
    **{
        f"{method} pool {pad}": (
            create_layer("pool", method=method, pool=(3, 4), stride=(2, 3), pad=pad),
            lambda x, method=method, pad=pad: vl.apply_pooling(x, (3, 4), (2, 3), pad, method),
        )
        for method in ("max", "avg")
        for pad in [(0, 0, 0, 0), (1, 1, 2, 2), (0, 1, 3, 1), (2, 2, 3, 3)]
    },
    "bnorm": (
        create_layer("bnorm", weights=[GAIN, BIAS, MOMENTS]),
        lambda x: vl.apply_batch_norm(x, GAIN, BIAS, MOMENTS),
    ),
    "sigma below epsilon": (
        create_layer("bnorm", weights=[GAIN, BIAS, TINY]),
        lambda x: vl.apply_batch_norm(x, GAIN, BIAS, TINY),
    ),
    "no moments": (
        create_layer("bnorm", filters=GAIN, biases=BIAS, epsilon=(0.1,)),
        lambda x: vl.apply_batch_norm(x, GAIN, BIAS, epsilon=0.1),
    ),
    "zero moments": (
        create_layer("bnorm", weights=[GAIN, BIAS, 0 * MOMENTS]),
        lambda x: vl.apply_batch_norm(x, GAIN, BIAS),
    ),
    "lrn": (
        create_layer("lrn", param=(3, 2, 0.3, 0.75)),
        lambda x: vl.apply_lrn(x, 3, 2, 0.3, 0.75),
    ),
    "even lrn": (
        create_layer("normalize", param=(4, 1, 0.5, 0.5)),
        lambda x: vl.apply_lrn(x, 4, 1, 0.5, 0.5),
    ),
    "relu": (create_layer("relu"), lambda x: np.maximum(x, 0)),
    "leak": (create_layer("relu", leak=(0.2,)), lambda x: np.maximum(x, 0.2 * x)),
    "sigmoid": (create_layer("sigmoid"), lambda x: 1 / (1 + np.exp(-x))),
    "softmax": (create_layer("softmax"), lambda x: np.exp(x) / np.exp(x).sum(2, keepdims=True)),
    "dropout": (create_layer("dropout", rate=(0.3,)), lambda x: x),
    "noffset": (
        create_layer("noffset", param=(0.5, 0.7)),
        lambda x: x - 0.5 * (x**2).sum(2, keepdims=True) ** 0.7,
    ),
    "spnorm": (
        create_layer("spnorm", param=(2, 3, 0.4, 0.6)),
        lambda x: (
            x / (1 + 0.4 * vl.apply_pooling(x**2, (2, 3), (1, 1), (0, 1, 1, 1), "avg")) ** 0.6
        ),
    ),
}


@pytest.mark.parametrize("case", SIMPLE)
def test_simplenn_layer(load, case):
    fields, reference = SIMPLE[case]
    model = load({"layers": [fields]}).evaluate()
    for x in (X, X[:1]):
        assert_matches_matlab(model.forward(x), reference(vl.to_matlab(x)))
    check_gradient(model, [X])


def create_classifier():
    first = draw_single(3, 3, 4, 4)
    last = draw_single(2, 3, 6, 5)
    layers = [
        create_layer(
            "conv", name="c1", weights=[first, BIAS], learningRate=(1, 2), weightDecay=(1, 0)
        ),
        create_layer("bnorm", weights=[GAIN, BIAS, MOMENTS], learningRate=(2, 1, 0.05)),
        create_layer(
            "conv", name="c2", filters=G, biases=B, pad=(0, 1, 0, 0), biasesLearningRate=(7,)
        ),
        create_layer("pool", method="max", pool=(3, 2), stride=(2,), pad=(0, 1, 0, 1)),
        create_layer("conv", name="fc", weights=[last, B[:5]]),
        create_layer("softmaxloss", **{"class": create_row(1, 2)}),
    ]
    x = vl.apply_batch_norm(vl.convolve(vl.to_matlab(X), first, BIAS), GAIN, BIAS, MOMENTS)
    x = vl.apply_pooling(
        vl.convolve(x, G, B, pad=(0, 1, 0, 0)), (3, 2), (2, 2), (0, 1, 0, 1), "max"
    )
    return layers, vl.convolve(x, last, B[:5])


def test_checkpoint_in_each_version_compiled(save_mat, tmp_path):  # noqa: F811
    layers, expected = create_classifier()
    mean = draw_single(7, 9, 4)
    normalization = {"averageImage": mean, "imageSize": create_row(7, 9, 4)}
    meta = {"normalization": normalization, "classes": {"name": ["cat", "bär"]}}
    stats = {"val": ({"objective": create_row(2.5)}, {"objective": create_row(1.5)})}
    file = save_mat({"net": {"layers": layers, "meta": meta}, "stats": stats, "state": [F]})
    nn.save(tmp_path / "net.h5", nn.load(file))
    model = nn.load(tmp_path / "net.h5").evaluate()
    assert expected.shape == (1, 1, 5, 2)
    assert_matches_matlab(model.forward(X), expected)
    assert model.meta["classes"] == {"name": ["cat", "bär"]}
    assert model.meta["normalization"]["imageSize"] == [7, 9, 4]
    np.testing.assert_array_equal(model.meanImage, mean.transpose(2, 0, 1))
    assert model.variables == {"stats": {"val": [{"objective": 2.5}, {"objective": 1.5}]}}


def test_names_multipliers_and_fine_tuning(load):
    model = load({"net": {"layers": create_classifier()[0]}})
    first, norm, grouped = nn.selectLayers(model, ["c1", "layer2", "c2"])
    assert first.learningRateMultipliers == {"weight": 1, "bias": 2}
    assert first.weightDecayMultipliers == {"weight": 1, "bias": 0}
    assert (grouped.groups, grouped.learningRateMultipliers["bias"]) == (2, 7)
    assert (norm.momentum, norm.eps) == (0.05, 1e-5)
    feval = nn.closure(model, nn.MSECriterion(), X, np.zeros((2, 5, 1, 1)))
    config = {"learningRate": 1e-5, "learningRates": nn.learningRates(model)}
    losses = [optim.sgd(feval, model.getParameters()[0], config)[1][0] for _ in range(3)]
    assert losses[2] < losses[1] < losses[0]


def test_old_metadata_and_a_grouped_first_layer(load):
    normalization = {"imageSize": create_row(7, 9, 4), "averageImage": create_row(1, 2, 3, 4)}
    extra = {"normalization": normalization, "table": random.normal(size=(5, 5))}
    model = load({"layers": [create_layer("conv", filters=G, biases=B)], **extra})
    assert model.forward(X).dtype == np.float32
    assert_matches_matlab(model.forward(X), vl.convolve(vl.to_matlab(X), G, B))
    assert model.meanImage.tolist() == [[[1]], [[2]], [[3]], [[4]]]


def test_double_weights_stay_double(load):
    model = load({"layers": [create_layer("conv", weights=[np.full((2, 3), 0.1)])]})
    assert model.forward(np.ones((1, 1, 2, 3))).item() == pytest.approx(0.6, rel=1e-15)


@pytest.mark.parametrize(
    "loss",
    [
        create_layer("loss"),
        create_layer("pdist"),
        create_layer("EuclideanLoss"),
        create_layer("custom", name="l2_loss"),
    ],
)
def test_simplenn_losses_are_removed(load, loss):
    assert len(load({"layers": [create_layer("relu"), loss]})) == 1


def test_dag_in_each_version(save_mat):  # noqa: F811
    square_filters = draw_single(3, 3, 4, 4)
    gain = draw_single(1, 1, 4)
    last = draw_single(1, 1, 4, 6)
    net = create_dag(
        create_node("join", "Concat", "sum data", "joined"),
        create_node("a", "Conv", "data", "a", "f", pad=(1,), hasBias=(0,)),
        create_node("b", "Conv", "a", "b", "f", pad=(0, 2, 2, 0), hasBias=(0,)),
        create_node("norm", "BatchNorm", "b", "n", "g h m"),
        create_node("scale", "Scale", "n", "s", "gain gain2"),
        create_node("sum", "Sum", "s data", "sum"),
        create_node("last", "Conv", "joined", "scores", "last"),
        create_node("soften", "Blur", "label", "soft"),
        create_node("loss", "Loss", "scores soft", "objective"),
        create_node("top1", "SegmentationAccuracy", "scores label", "top1"),
        create_node("total", "Sum", "objective top1", "total"),
        create_node("pool", "Pooling", "a", "pooled", poolSize=(2, 3), method="avg"),
        **{"f": square_filters, "g": GAIN, "h": BIAS, "m": MOMENTS},
        **{"gain": gain, "gain2": -gain, "last": last},
    )
    model = nn.load(save_mat(net)).evaluate()
    x = vl.to_matlab(X)
    a = vl.convolve(x, square_filters, pad=(1, 1, 1, 1))
    scaled = (
        vl.apply_batch_norm(vl.convolve(a, square_filters, pad=(0, 2, 2, 0)), GAIN, BIAS, MOMENTS)
        - 1
    ) * gain[..., None]
    scores, pooled = model.forward(X)
    assert_matches_matlab(scores, vl.convolve(np.concatenate([scaled + x, x], 2), last))
    assert_matches_matlab(pooled, vl.apply_pooling(a, (2, 3), (1, 1), (0, 0, 0, 0), "avg"))
    assert (model.inputNames, model.outputNames) == (["data"], ["scores", "pooled"])
    assert model.getParameters()[0].size == square_filters.size + 4 * 4 + last.size
    assert model.get("b").weightDecayMultipliers == {"weight": 3}
    assert set(nn.learningRates(model)) == {0.5}


SMALL = draw_single(2, 1, 4, 5)
GATE = draw_single(2, 4, 1, 1)
AFFINE = draw_single(4, 6, 1, 1) * 0.7
PAIRS = {
    "crop": (create_node("l", "Crop", "x z", "y", crop=(1, 9)), SMALL, lambda x, z: x[1:5, 4:]),
    "rows": (
        create_node("l", "Concat", "x z", "y", dim=(1,)),
        X[:, :, :2],
        lambda *x: np.vstack(x),
    ),
    "columns": (
        create_node("l", "Concat", "x z", "y", dim=(2,)),
        X[..., :2],
        lambda *x: np.hstack(x),
    ),
    "scale": (create_node("l", "Scale", "x z", "y", hasBias=(0,)), GATE, lambda x, z: x * z),
    "scale and bias": (create_node("l", "Scale", "x z z", "y"), GATE, lambda x, z: x * z + z),
    "pdist": (
        create_node("l", "PDist", "x z", "y", p=(3,)),
        GATE,
        lambda x, z: np.linalg.norm(x - z, 3, 2, keepdims=True),
    ),
    "aggregate": (
        create_node("l", "PDist", "x z", "y", noRoot=(1,), aggregate=(1,)),
        GATE,
        lambda x, z: ((x - z) ** 2).sum((0, 1, 2), keepdims=True),
    ),
}


@pytest.mark.parametrize("case", PAIRS)
def test_layer_with_two_inputs(load, case):
    fields, other, reference = PAIRS[case]
    model = load(create_dag(fields))
    assert_matches_matlab(
        model.forward([X, other]), reference(vl.to_matlab(X), vl.to_matlab(other))
    )
    check_gradient(model, [X, other])


@pytest.mark.parametrize("transform", [(0.5,), (0.5, 0, 0, 0.5, 0.5, 0.5)])
@pytest.mark.parametrize("method", ["max", "avg"])
def test_regions_flatten_in_matlabs_order_compiled(load, method, transform):
    weights = draw_single(1, 1, 24, 3)
    options = {"transform": transform, "method": method}
    pooling = create_node(
        "roi", "ROIPooling", "x r", "p", subdivisions=(2, 3), flatten=(1,), **options
    )
    model = load(create_dag(pooling, create_node("fc", "Conv", "p", "y", "f"), f=weights))
    regions = np.float32([[1, 0, 2, 13, 9], [0, 4, 4, 4, 4], [0, 10, 8, 40, 30]])
    pooled = vl.pool_rois(vl.to_matlab(X), regions.T + 1, (2, 3), 0.5, method)
    assert_matches_matlab(
        model.forward([X, regions]), vl.convolve(pooled.reshape(1, 1, 24, 3, order="F"), weights)
    )
    with portable():
        check_gradient(model, [X, regions], fixed=[1])
    with pytest.raises(ValueError, match="image index from 0 to 1"):
        model.forward([X, regions + 1])


@pytest.mark.parametrize("kind", ["Affine", "UniformScaling"])
def test_spatial_transformer_compiled(load, kind):
    grid = create_node("grid", f"{kind}GridGenerator", "a", "g", Ho=(3,), Wo=(5,))
    model = load(create_dag(create_node("sampler", "BilinearSampler", "x g", "y"), grid))
    coefficients = AFFINE if kind == "Affine" else AFFINE[:, :3]
    c = coefficients[:, :, 0, 0].T.astype(float)
    full = c if kind == "Affine" else np.stack([c[0], 0 * c[0], 0 * c[0], *c])
    assert_matches_matlab(
        model.forward([X, coefficients]), vl.warp_affine(vl.to_matlab(X), full, 3, 5)
    )
    with portable():
        check_gradient(model, [X, coefficients])


def test_inner_layer_with_a_loss_name_is_not_removed(load):
    layers = create_node("a", "Conv", "x", "y", "f"), create_node("b", "Minus", "y x", "error")
    with pytest.raises(ValueError, match=r"dagnn.Minus \(b\)"):
        load(create_dag(*layers, create_node("c", "Conv", "error", "z", "f"), f=F))
    assert load(create_dag(*layers, f=F)).outputNames == ["y"]


def test_scale_broadcasts_a_single_channel(load):
    mask = F[..., :1]
    features = F[..., :4]
    layers = create_node("a", "Conv", "x", "a", "m"), create_node("b", "Conv", "x", "b", "f")
    gate = create_node("s", "Scale", "a b", "s", hasBias=(0,))
    last = create_node("c", "Conv", "s", "y", "g")
    model = load(create_dag(*layers, gate, last, m=mask, f=features, g=G))
    x = vl.to_matlab(X)
    assert_matches_matlab(
        model.forward(X), vl.convolve(vl.convolve(x, mask) * vl.convolve(x, features), G)
    )


def test_file_without_a_network_loads_as_data(save_mat):  # noqa: F811
    assert nn.load(save_mat({"layers": create_row(3), "net": "tennis"})) == {
        "layers": 3,
        "net": "tennis",
    }


def test_unsupported_layers_are_listed_together(load):
    layers = [
        create_layer("warp"),
        create_layer("relu"),
        create_layer("concat", name="c"),
        create_layer("warp"),
    ]
    with pytest.raises(ValueError, match=r"net\.mat.*warp \(layer1, layer4\); concat \(c\)"):
        load({"layers": layers})
    with pytest.raises(ValueError, match=r"dagnn.Warp \(a\); dagnn.Flip \(b\)"):
        load(create_dag(create_node("a", "Warp", "x", "y"), create_node("b", "Flip", "y", "z")))


@pytest.mark.parametrize(
    ("net", "message"),
    [
        ({"layers": [create_layer("conv", weights=[F, GAIN])]}, "'layer1'.*bias has 4 elements"),
        ({"layers": [create_layer("conv", weights=[F], pad=(1, 2, 3))]}, "pad must be 1 or 2 or 4"),
        ({"layers": [create_layer("conv", weights=[F], stride=(0,))]}, "stride must be integers"),
        ({"layers": [create_layer("conv", weights=[F])] * 2}, "depth 4 do not fit 6 channels"),
        ({"layers": [create_layer("conv", weights=["text"])]}, "not an array"),
        ({"layers": [create_layer("pool", pool=(2,), dilate=(2,))]}, "dilate is not supported"),
        ({"layers": [create_layer("softmax", dim=(1,))]}, "dim is not supported"),
        (create_dag(create_node("a", "PDist", "x z", "y", hinge=(1,))), "hinge is not supported"),
        ({"layers": [create_layer("red\x1b[31m")]}, r"red\\x1b\[31m"),
        ({"layers": [create_layer("conv")]}, "missing or empty"),
        ({"layers": [create_layer("pool")]}, "no field 'pool'"),
        ({"layers": [create_layer("pool", pool=(2,), method="min")]}, "'max' or 'avg'"),
        ({"layers": [create_layer("pool", pool=(2,), pad=(2,))]}, "smaller than the window"),
        ({"layers": [create_layer("relu"), EMPTY]}, r"layers\(2\) is not a struct"),
        (
            create_dag(create_node("a", "ReLU", "y", "x"), create_node("b", "ReLU", "x", "y")),
            "cycle",
        ),
        (
            create_dag(create_node("a", "ReLU", "x", "y"), create_node("b", "ReLU", "x", "y")),
            "several layers",
        ),
        (create_dag(create_node("a", "Conv", "x", "y", "f")), "not in params"),
        (create_dag(create_node("a", "Crop", "x", "y")), "cannot have inputs"),
        (create_dag(create_node("a", "Loss", "x label", "y")), "no layers but losses"),
    ],
)
def test_malformed_network_is_rejected(load, net, message):
    with pytest.raises(ValueError, match=f"cannot load .*net.mat.*{message}"):
        load(net)


@pytest.mark.parametrize(
    ("member", "kind", "advice"),
    [("net", "dagnn.DagNN", "saveobj"), ("net/layers/filters", "gpuArray", "vl_simplenn_move")],
)
def test_error_explains_how_to_save_matlab_objects(tmp_path, member, kind, advice):
    save_version73(tmp_path / "a.mat", {"net": {"layers": create_layer("conv", filters=F)}})
    with h5py.File(tmp_path / "a.mat", "r+") as file:
        file[member].attrs["MATLAB_class"] = np.bytes_(kind)
    with pytest.raises(ValueError, match=advice):
        nn.load(tmp_path / "a.mat")


def test_onnx_output_names_select_a_dag_variable(load, tmp_path):
    layers = create_node("a", "ReLU", "x", "hidden"), create_node("b", "Sigmoid", "hidden", "y")
    model = load(create_dag(*layers))
    model.outputNames = ["hidden"]
    nn.exportONNX(model, tmp_path / "a.onnx", X.shape)
    nodes = onnx.load(tmp_path / "a.onnx").graph.node
    assert [node.op_type for node in nodes] == ["Relu", "Identity"]
