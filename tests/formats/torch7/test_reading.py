"""Files that Torch7 wrote, and synthetic ones for GPUs, other machines and earlier versions."""

import numpy as np
import pytest
from torch7_cases import (
    REFERENCE_DIRECTORY,
    STEP_TOLERANCE,
    assert_close,
    copy_as_dtype,
    get_case_parameters,
    load_cases,
)
from torch7_writer import Function, Lua, Sizes, serialize

import nnmod as nn

FILES = load_cases("t7.h5")
random = np.random.default_rng(0)


def assert_module_matches_reference(module, case, dtype):
    tolerance = max(STEP_TOLERANCE[dtype], case.get("tolerance", 0))
    parameters, gradParameters = module.getParameters()
    assert_close(parameters, case.get("parameters"), tolerance, dtype)
    input = copy_as_dtype(case["input"], dtype)
    assert_close(module.forward(input), case["output"], tolerance, dtype)
    if "gradOutput" in case:
        gradInput = module.backward(input, copy_as_dtype(case["gradOutput"], dtype))
        assert_close(gradInput, case.get("gradInput"), tolerance, dtype)
        assert_close(gradParameters, case.get("gradParameters"), tolerance)


def assert_matches_reference(actual, expected):
    if isinstance(expected, dict) and "module" in expected:
        assert f"nn.{type(actual).__name__}" == expected["module"]
        assert_module_matches_reference(actual, expected, expected["parameters"].dtype.name)
    elif isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for key in expected:
            assert_matches_reference(actual[key], expected[key])
    elif isinstance(expected, list):
        for pair in zip(actual, expected, strict=True):
            assert_matches_reference(*pair)
    elif isinstance(expected, np.ndarray):
        np.testing.assert_array_equal(actual, expected, strict=True)
    else:
        assert (actual, isinstance(actual, bool)) == (expected, isinstance(expected, bool))


@pytest.mark.parametrize("case", get_case_parameters("modules.h5", "t7"))
def test_reference_module_matches_after_load_and_save(case, load, tmp_path):
    before = nn.getRNGState()["host"]
    module = load(case["t7"].tobytes())
    assert nn.getRNGState()["host"] == before
    nn.save(tmp_path / "converted.h5", module)
    assert_module_matches_reference(nn.load(tmp_path / "converted.h5"), case, "float64")


@pytest.mark.parametrize("case", FILES.values(), ids=FILES)
def test_reference_file_loads(case):
    assert_matches_reference(nn.load(REFERENCE_DIRECTORY / "t7" / case["file"]), case["expected"])


def test_writer_matches_torch7():
    assert (
        serialize(FILES["file.tensor"]["expected"])
        == (REFERENCE_DIRECTORY / "t7/tensor.t7").read_bytes()
    )


def test_tensors_share_their_storage():
    loaded = nn.load(REFERENCE_DIRECTORY / "t7/non_contiguous.t7")
    loaded["base"][...] = 7
    assert loaded["again"] is loaded["base"]
    assert (loaded["transposed"] == 7).all() and (loaded["window"] == 7).all()


@pytest.mark.parametrize("name", ["nested_table_ascii", "convnet_float_ascii"])
@pytest.mark.parametrize("start", [b"", b"\xef\xbb\xbf"])
def test_ascii_with_crlf_line_endings(name, start, load):
    content = (REFERENCE_DIRECTORY / f"t7/{name}.t7").read_bytes()
    assert_matches_reference(
        load(start + content.replace(b"\n", b"\r\n") + b"\r\n"), FILES[f"file.{name}"]["expected"]
    )


@pytest.mark.parametrize(
    "options", [{"long": "i"}, {"cuda": True}, {"versioned": False}, {"ascii": True}], ids=str
)
def test_encoding_variants_load(options, load):
    value = {"labels": np.array([[3, -4]]), "size": Sizes([2, 3]), "half": np.ones(2, np.float16)}
    value |= {"odd": np.array([np.inf, np.nan], np.float32), "name": "é"}
    assert_matches_reference(load(value, **options), value)


def test_long_line_of_ascii_numbers(load):
    values = random.normal(size=100_000)
    assert_matches_reference(load(values, ascii=True), values)


def test_tables_become_lists_or_dicts(load):
    cyclic = {"n": 1}
    cyclic["next"] = cyclic
    loaded = load([{2: "a", 3: "b"}, {}, cyclic, Lua("optim.Logger", name="log"), b"\xff"])
    assert loaded[:2] == [{2: "a", 3: "b"}, {}] and loaded[2]["next"] is loaded[2]
    assert loaded[3:] == [{"name": "log"}, "\udcff"]


@pytest.mark.parametrize("kind", [6, 7, 8])
def test_functions_are_skipped_but_shared_upvalues_load(kind, load):
    data = np.ones(2)
    function = Function(kind, data, Lua("nn.Unknown"))
    loaded = load({"size": function, 1: data, 2: function, 3: "x"})
    assert_matches_reference(loaded, [data, None, "x"])


def create_linear(inputs, outputs, dtype=np.float64):
    weight = random.normal(size=(outputs, inputs))
    bias = random.normal(size=outputs)
    return Lua("nn.Linear", weight=weight.astype(dtype), bias=bias.astype(dtype))


def test_data_parallel_cudnn_network(load):
    weight = random.normal(size=(4, 1, 1, 1)).astype("f")
    x = random.normal(size=(2, 2, 2, 2))
    window = {"kW": 2, "kH": 2, "dW": 2, "dH": 2, "padW": 1, "padH": 1}
    sizes = {"nInputPlane": 2, "nOutputPlane": 4, "kW": 1, "kH": 1, "dW": 1, "dH": 1}
    layers = [
        Lua("cudnn.SpatialConvolution", weight=weight, groups=2, iSize=Sizes([0] * 4), **sizes),
        Lua("cudnn.ClippedReLU", ceiling=0.5, inplace=True, mode="CUDNN_ACTIVATION_CLIPPED_RELU"),
        Lua("cudnn.SpatialAveragePooling", mode="CUDNN_POOLING_AVERAGE", **window),
        Lua("cudnn.SpatialMaxPooling", **window | {"padW": 0, "padH": 0}),
    ]
    replicas = [Lua("nn.Sequential", modules=layers), Lua("nn.Sequential", modules=[])]
    expected = np.clip(x.repeat(2, axis=1) * weight[:, 0], 0, 0.5).max((2, 3), keepdims=True) / 4
    for header in (None, [1, 2]):
        model = load(Lua("nn.DataParallelTable", header, modules=replicas, dimension=1), cuda=True)
        assert_close(model.forward(x), expected, 1e-6, "float32")


def test_cudnn_classes_and_fields_that_nn_lacks(load):
    x = random.normal(size=(2, 3, 2, 2))
    probabilities = np.exp(x) / np.exp(x).sum(0)
    window = dict.fromkeys(("kW", "kH", "dW", "dH"), 2)
    for stored, expected in [
        (Lua("cudnn.SpatialCrossMapLRN", size=1, alpha=1, beta=1, K=3), x / (3 + x**2)),
        (Lua("cudnn.VolumetricSoftMax"), probabilities),
        (Lua("cudnn.VolumetricLogSoftMax"), np.log(probabilities)),
        (Lua("cudnn.SpatialAveragePooling", count_include_pad=False, padW=1, padH=1, **window), x),
    ]:
        assert_close(load(stored).forward(x), expected, 1e-6, "float32")


def test_cudnn_spatial_cross_entropy(load):
    x = random.normal(size=(2, 3, 2, 2)).astype("f")
    inner = {"nll": Lua("nn.SpatialClassNLLCriterion"), "slsm": Lua("cudnn.SpatialLogSoftMax")}
    loaded = load(Lua("cudnn.SpatialCrossEntropyCriterion", sizeAverage=False, **inner))
    expected = (np.log(np.exp(x).sum(1)) - x[:, 1]).sum()
    assert loaded.forward(x, np.ones((2, 2, 2), int)) == pytest.approx(expected, 1e-5)


def test_half_and_mixed_precision(load):
    half = create_linear(2, 2, np.float16)
    double = create_linear(2, 2)
    assert load(half, cuda=True).getParameters()[0].dtype == np.float32
    assert load(Lua("nn.Sequential", modules=[half, double])).getParameters()[0].dtype == np.float64


def test_layers_from_2014_and_2015(load):
    x = random.normal(size=(2, 1, 2, 2))
    sizes = {"nInputPlane": 1, "nOutputPlane": 1, "kW": 1, "kH": 1, "dW": 1, "dH": 1}
    parameters = {"weight": np.full((1, 1), 2.0), "bias": np.zeros(1)}
    statistics = {"running_mean": np.ones(1), "running_std": np.full(1, 0.25), "eps": 0.5}
    double = {"output": np.empty(0)}
    for stored, expected in [
        (
            Lua("nn.SpatialConvolutionMM", padding=1, **sizes, **parameters),
            np.pad(2 * x, [(0, 0), (0, 0), (1, 1), (1, 1)]),
        ),
        (Lua("nn.SpatialConvolution", **sizes, **parameters), 2 * x),
        (Lua("nn.SpatialBatchNormalization", train=False, **statistics, **double), (x - 1) / 4),
        (Lua("nn.Dropout", p=0.25, train=False, **double), 0.75 * x),
        (Lua("nn.HardTanh", **double), np.clip(x, -1, 1)),
        (Lua("nn.Sum", dimension=2, **double), x[:, 0]),
        (Lua("nn.SpatialMaxPooling", kW=2, kH=1, dW=2, dH=1, **double), x.max(3, keepdims=True)),
        (Lua("nn.SpatialAveragePooling", kW=2, kH=1, dW=2, dH=1, **double), x.sum(3)[..., None]),
    ]:
        assert_close(load(stored).forward(x), expected, 1e-12, "float64")


def test_tied_weights_are_updated_once_by_the_sum(load):
    first = create_linear(2, 2)
    model = load(Lua("nn.Sequential", modules=[first, Lua("nn.Linear", **first.fields)]))
    assert model[0].weight is model[1].weight and model[0].gradWeight is model[1].gradWeight
    assert model.getParameters()[0].size == 6


def test_partial_linear_keeps_its_partition_and_name(load):
    weight = random.normal(size=(3, 2))
    x = random.normal(size=(1, 2))
    tables = Lua(
        "nn.ParallelTable", modules=[Lua("nn.Identity"), Lua("nn.LookupTable", weight=weight)]
    )
    fields = {"inputsize": 2, "outputsize": 3, "allcolumns": np.arange(1.0, 4), "name": "head"}
    network = Lua("nn.Sequential", modules=[tables])
    model = load(Lua("nn.PartialLinear", network=network, partition=np.array([3.0, 1]), **fields))
    assert_close(model.forward(x), x @ weight[[2, 0]].T, 1e-12)
    assert model.name == "head"


def create_node(*sources, **data):
    return Lua("nngraph.Node", data={"mapindex": [s.fields["data"] for s in sources], **data})


def create_graph(nodes):
    """The last node comes first in the file, so that all the others nest within it."""
    return Lua("nn.gModule", outnode=nodes[-1], innode=nodes[0], forwardnodes=nodes)


def test_graph_with_thousands_of_nodes(load):
    nodes = [create_node()]
    for _ in range(2000):
        nodes.append(create_node(nodes[-1], module=Lua("nn.AddConstant", constant_scalar=1)))
    model = load(create_graph([*nodes, create_node(nodes[-1])]))
    assert len(model) == 2000 and model.wiring[-1] == (1999, 1998)


@pytest.mark.parametrize("count", [{"nSplitOutputs": 2}, {}])
def test_graph_with_splits_keeps_the_module_order(count, load):
    layers = [create_linear(3, 2), create_linear(3, 2)]
    x = random.normal(size=(2, 3))
    nodes = [create_node()]
    nodes.append(create_node(nodes[0], module=Lua("nn.SplitTable", dimension=1)))
    nodes.append(create_node(nodes[1], **count))
    nodes += [create_node(nodes[2], selectindex=1), create_node(nodes[2], selectindex=2)]
    nodes.append(create_node(nodes[3], module=layers[0], annotations={"name": "left"}))
    nodes.append(create_node(nodes[4], module=layers[1]))
    model = load(create_graph([*nodes, create_node(nodes[6], nodes[5])]))
    expected = [
        m.fields["weight"] @ row + m.fields["bias"] for m, row in zip(layers, x, strict=True)
    ]
    assert_close(model.forward(x), expected[::-1], 1e-12)
    assert_close(model.getParameters()[0][:6], layers[0].fields["weight"].ravel(), 0)
    assert model.get("left") is model[1]


def convert_criterion(criterion):
    """The criterion as Torch7 would store it."""
    name = type(criterion).__name__
    field_names = ("sizeAverage", "margin", "p", "weights", "weight", "simplex", "repeatTarget")
    fields = {key: value for key in field_names if (value := vars(criterion).get(key)) is not None}
    if hasattr(criterion, "ignoreIndex"):
        fields["ignoreIndex"] = -100 if criterion.ignoreIndex is None else criterion.ignoreIndex + 1
    if name == "CrossEntropyCriterion":
        fields = {"nll": Lua("nn.ClassNLLCriterion", **fields), "lsm": Lua("nn.LogSoftMax")}
    if name == "MultiLabelSoftMarginCriterion":
        fields = {"bce": Lua("nn.BCECriterion", **fields), "sigmoid": Lua("nn.Sigmoid")}
    if hasattr(criterion, "criterions"):
        fields["criterions"] = [convert_criterion(term) for term in criterion.criterions]
    return Lua(f"nn.{name}", **fields)


CRITERIONS = {k: v for k, v in load_cases("criterions.h5").items() if "ModuleCriterion" not in k}


@pytest.mark.parametrize("case", CRITERIONS.values(), ids=CRITERIONS)
def test_criterion_matches_reference(case, load):
    criterion = eval(case["python"], {"nn": nn, "np": np})
    for name, value in case.get("attributes", {}).items():
        setattr(criterion, name, value)
    loaded = load(convert_criterion(criterion))
    loss = loaded.forward(
        copy_as_dtype(case["input"], float), copy_as_dtype(case.get("target"), float)
    )
    assert_close(loss, case["output"], max(1e-9, case.get("tolerance", 0)))


def test_module_criterion(load):
    layer = create_linear(3, 1)
    x = random.normal(size=3)
    loaded = load(Lua("nn.ModuleCriterion", criterion=Lua("nn.AbsCriterion"), inputModule=layer))
    expected = abs(layer.fields["weight"] @ x + layer.fields["bias"])[0]
    assert_close(loaded.forward(x, np.zeros(1)), expected, 1e-12)
