"""Parameters, errors and hostile files."""

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest
from graphs import count_callbacks, get_latest_graph
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import nnmod as nn


def create_model(text, opset=17, producer="", **initializers):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": {opset}]> graph {text}')
    model.producer_name = producer
    for name, array in initializers.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.bin"  # the format is detected from the content


def load_model(path, model):
    path.write_bytes(model.SerializeToString())
    return nn.load(path)


def draw_array(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def test_a_shared_initializer_is_tied_through_a_transpose(path):
    text = """(int64[N] x) => (float[N, 5] y) {
        rows = Gather(table, x)
        columns = Transpose(table)
        y = MatMul(rows, columns)
    }"""
    table = draw_array(5, 3)
    model = load_model(path, create_model(text, table=table))
    parameters, gradient = model.getParameters()
    assert parameters.size == table.size
    tokens = np.array([4, 0])
    np.testing.assert_allclose(model.forward(tokens), table[tokens] @ table.T, rtol=1e-5)
    model.backward(tokens, np.ones((2, 5)))
    expected = np.tile(table[tokens].sum(0), (5, 1))
    expected[tokens] += table.sum(0)
    np.testing.assert_allclose(model.get("Gather_0").gradWeight, expected, rtol=1e-5)
    assert np.shares_memory(model.get("MatMul_2").gradWeight, gradient)


def test_scalars_masks_settings_and_constant_nodes_are_not_trained(path):
    text = """(float[N, 1, 2] x) => (float[N, 1, 4] y) {
        fixed = Constant<value = float[2] {1, 2}>()
        a = Mul(x, fixed)
        b = Mul(a, scalar)
        c = Add(b, mask)
        d = Add(c, offset)
        y = Resize(d, , scales)
    }"""
    arrays = {"scalar": 0.5, "mask": [0, -1e9], "offset": [3, 4], "scales": [1, 1, 2]}
    model = load_model(path, create_model(text, **{k: np.float32(v) for k, v in arrays.items()}))
    assert model.getParameters()[0].tolist() == [3, 4]
    assert model.get("offset").weight.shape == (2,)


@pytest.mark.parametrize(("producer", "parameter_count"), [("pytorch", 16), ("other", 8)])
def test_initial_values_that_pytorch_deduplicated_are_not_tied(path, producer, parameter_count):
    text = """(float[N, 4] x) => (float[N, 4] y) {
        a = LayerNormalization(x, ones, zeros)
        y = LayerNormalization(a, ones, zeros)
    }"""
    model = create_model(text, producer=producer, ones=np.ones(4, "f"), zeros=np.zeros(4, "f"))
    assert load_model(path, model).getParameters()[0].size == parameter_count


def test_a_decomposed_layer_normalization_becomes_the_layer(path):
    text = """(float[N, 4] x) => (float[N, 4] y) {
        two = Constant<value = float {2}>()
        eps = Constant<value = float {0.01}>()
        mean = ReduceMean<axes = [-1]>(x)
        centered = Sub(x, mean)
        squares = Pow(centered, two)
        variance = ReduceMean<axes = [-1]>(squares)
        shifted = Add(variance, eps)
        deviation = Sqrt(shifted)
        standardized = Div(centered, deviation)
        scaled = Mul(weight, standardized)
        y = Add(scaled, bias)
    }"""
    model = load_model(path, create_model(text, 11, weight=draw_array(4), bias=draw_array(4) + 1))
    assert isinstance(model[1], nn.LayerNorm)
    (expected,) = onnxruntime.InferenceSession(path).run(None, {"x": (x := draw_array(3, 4))})
    np.testing.assert_allclose(model.forward(x), expected, atol=1e-5)


def test_shape_arithmetic_follows_the_input_size_without_callbacks(path):
    text = """(float[N, T] x) => (float[T, N] y) {
        zero = Constant<value = int64 {0}>()
        one = Constant<value = int64 {1}>()
        shape = Shape(x)
        length = Gather(shape, one)
        steps = Range(zero, length, one)
        offsets = Cast<to = 1>(steps)
        sum = Add(x, offsets)
        order = Constant<value = int64[2] {1, 0}>()
        swapped = Gather(shape, order)
        y = Reshape(sum, swapped)
    }"""
    model = load_model(path, create_model(text))
    for rows, columns in [(2, 3), (1, 5), (2, 3), (2, 3)]:
        x = draw_array(rows, columns)
        expected = (x + np.arange(columns)).reshape(columns, rows)
        np.testing.assert_allclose(model.forward(x), expected, rtol=1e-6)
    assert count_callbacks(get_latest_graph(model)) == 0
    with pytest.raises(ValueError, match=r"'x' .*2 axes.*\(3,\)"):
        model.forward(np.ones(3))


def test_a_shape_that_is_an_input_is_read_at_every_call(path):
    model = load_model(
        path,
        create_model("(float[6] x, int64[2] shape) => (float[A, B] y) { y = Reshape(x, shape) }"),
    )
    for shape in [(2, 3), (2, 3), (2, 3), (6, 1)]:
        assert model.forward([np.ones(6), np.array(shape)]).shape == shape


@pytest.mark.parametrize("layer_class", [nn.LSTM, nn.GRU, nn.RNN])
def test_an_exported_bidirectional_layer_loads_with_its_lengths(path, layer_class):
    original = nn.Bidirectional(layer_class(3, 2))
    input = [draw_array(2, 4, 3), np.array([4, 2])]
    nn.exportONNX(original, path, input)
    model = nn.load(path)
    assert len(model.findModules(layer_class)[0]) == 2
    np.testing.assert_allclose(model.forward(input), original.forward(input), atol=1e-5)


def test_exported_unpooling_loads(path):
    pooling = nn.SpatialMaxPooling(2, 2)
    original = nn.Sequential(pooling, nn.SpatialMaxUnpooling(pooling))
    nn.exportONNX(original, path, (1, 2, 4, 6))
    images = draw_array(3, 2, 4, 6)
    np.testing.assert_array_equal(nn.load(path).forward(images), original.forward(images))


def test_an_exported_model_keeps_its_parameters_and_fits(path):
    original = nn.Sequential(
        nn.SpatialConvolution(1, 2, 3, 3),
        nn.SpatialBatchNormalization(2, affine=False),
        nn.CMul(2, 1, 1),
        nn.SpatialAdaptiveAveragePooling(3, 3),  # exported as products with constant matrices
        nn.Flatten(),
        nn.Linear(18, 2),
    )
    nn.exportONNX(original, path, (1, 1, 7, 7))
    random_state = repr(nn.getRNGState())
    model = nn.load(path)
    assert repr(nn.getRNGState()) == random_state
    assert sorted(model.getParameters()[0]) == sorted(original.getParameters()[0])
    images = draw_array(16, 1, 7, 7)
    labels = (images.mean((1, 2, 3)) > 0).astype(int)
    criterion = nn.CrossEntropyCriterion()
    loss = criterion.forward(model.forward(images), labels)
    nn.train.fit(model, criterion, (images, labels), numEpochs=20, batchSize=16, learningRate=0.1)
    assert criterion.forward(model.forward(images), labels) < loss


def test_unsupported_operators_are_listed_together(path):
    text = "(float[2, 2] x) => (float y) { a = Det(x) b = my.Custom(a) y = NonZero(b) }"
    with pytest.raises(ValueError, match=r"model.bin.*not supported: Det, NonZero, my.Custom"):
        load_model(path, create_model(text))


@pytest.mark.parametrize(
    ("node", "opset", "message"),
    [
        ("Relu<slope = 2.0>(x)", 17, "slope"),
        ("Add<broadcast = 1>(x, x)", 6, "attributes are not supported: broadcast"),
        ('Pad<mode = "mirror", pads = [1, 1]>(x)', 9, "mode is 'mirror'"),
        ("Cast<to = 10>(x)", 17, "element type 10"),
        ("Relu(missing)", 17, "invalid.*missing"),
    ],
)
def test_unsupported_attributes_and_invalid_nodes_are_errors(path, node, opset, message):
    with pytest.raises(ValueError, match=message):
        load_model(path, create_model(f"(float[2] x) => (float[2] y) {{ y = {node} }}", opset))


def create_external_model(location, size=2):
    model = create_model("(float[2] x) => (float[2] y) { y = Add(x, bias) }")
    tensor = model.graph.initializer.add(name="bias", data_type=1, dims=[size], data_location=1)
    tensor.external_data.add(key="location", value=str(location))
    return model


def test_external_data_is_read_only_from_beside_the_model(tmp_path):
    (directory := tmp_path / "model").mkdir()
    for data_path in (directory / "inside", tmp_path / "outside"):
        np.float32([1, 2]).tofile(data_path)
    (directory / "link").symlink_to(tmp_path / "outside")
    path = directory / "model.onnx"
    assert load_model(path, create_external_model("inside")).forward(np.ones(2)).tolist() == [2, 3]
    for location in ("../outside", "link", tmp_path / "outside", directory / "inside"):
        with pytest.raises(ValueError, match="outside the model's directory"):
            load_model(path, create_external_model(location))
    with pytest.raises(ValueError, match="'missing' is not a file"):
        load_model(path, create_external_model("missing"))
    with pytest.raises(ValueError, match="in a file of 8 bytes"):
        load_model(path, create_external_model("inside", 2**30))


def test_huge_sizes_are_rejected(path):
    text = "(float[1] x) => (float[A, B] y) { y = Tile(x, repeats) }"
    with pytest.raises(ValueError, match="exceeds the limit"):
        load_model(path, create_model(text, repeats=np.array([2**40])))
    model = create_model("(float[2] x) => (float[2] y) { y = Add(x, bias) }", bias=np.ones(2, "f"))
    model.graph.initializer[0].dims[0] = 2**30
    with pytest.raises(ValueError, match="the initializer 'bias'"):
        load_model(path, model)
    model = load_model(path, create_model(text.replace("[1]", "[N]"), repeats=np.array([2**40])))
    with pytest.raises(ValueError, match="exceeds the limit"):
        model.forward(np.ones(1))


@settings(
    max_examples=60,
    derandomize=True,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(data=st.data())
def test_a_damaged_file_loads_or_raises_value_error(path, data):
    text = """(float[N, 1, 3, 3] x) => (float[N, 2] y) {
        a = Conv<pads = [1, 1, 1, 1], strides = [2, 2]>(x, filters)
        b = MaxPool<kernel_shape = [2, 2]>(a)
        c = Flatten(b)
        y = Gemm<transB = 1>(c, weight)
    }"""
    model = create_model(text, filters=draw_array(1, 1, 2, 2), weight=draw_array(2, 1))
    content = bytearray(model.SerializeToString())
    content[data.draw(st.integers(0, len(content) - 1))] = data.draw(st.integers(0, 255))
    path.write_bytes(content)
    try:
        assert isinstance(nn.load(path), nn.gModule)
    except ValueError as error:
        assert "cannot load" in str(error)
