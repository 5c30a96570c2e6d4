"""Classes from other projects compute their Lua source's formulas, written here in NumPy."""

import struct

import numpy as np
import onnxruntime
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch7_writer import Lua, Sizes, serialize

import nnmod as nn
from nnmod.formats import torch7
from nnmod.formats.torch7.registry import USER_CONVERTERS
from optim.runtime import portable

random = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def reference_backend():
    with portable():
        yield


def draw_normal(*shape):
    return random.normal(size=shape).astype(np.float32)


def create_sequential(*modules, **fields):
    return Lua("nn.Sequential", modules=list(modules), **fields)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)


def assert_saves_and_exports(model, x, tmp_path):
    expected = model.evaluate().forward(x)
    nn.save(tmp_path / "a.h5", model)
    assert_close(nn.load(tmp_path / "a.h5").forward(x), expected)
    nn.exportONNX(model, tmp_path / "a.onnx", x)
    session = onnxruntime.InferenceSession(tmp_path / "a.onnx")
    assert_close(session.run(None, {"input": x})[0], expected)


@pytest.mark.parametrize("affine", [True, False])
def test_instance_normalization_ignores_running_statistics(load, affine):
    x = draw_normal(2, 3, 4, 5)
    parameters = {"weight": draw_normal(3), "bias": draw_normal(3)} if affine else {}
    statistics = {"running_mean": draw_normal(3), "running_var": np.ones(3, "f")}
    stored = Lua("nn.InstanceNormalization", nOutput=3, eps=0.1, **parameters, **statistics)
    expected = (x - x.mean((2, 3), keepdims=True)) / np.sqrt(x.var((2, 3), keepdims=True) + 0.1)
    if affine:
        expected = (
            expected * parameters["weight"][:, None, None] + parameters["bias"][:, None, None]
        )
    assert_close(load(stored).evaluate().forward(x), expected)


def test_total_variation_adds_the_gradient_of_its_penalty(load):
    def compute_penalty(x):
        center = x[..., :-1, :-1]
        return 0.15 * ((center - x[..., :-1, 1:]) ** 2 + (center - x[..., 1:, :-1]) ** 2).sum()

    layers = Lua("nn.TotalVariation", strength=0.3), Lua("nn.ShaveImage", size=1)
    model = load(create_sequential(*layers)).double()
    x, direction = random.normal(size=(2, 2, 3, 4, 5))
    assert_close(output := model.forward(x), x[..., 1:-1, 1:-1])
    slope = (compute_penalty(x + direction) - compute_penalty(x - direction)) / 2
    assert_close((model.backward(x, np.zeros_like(output)) * direction).sum(), slope)


def test_inception_joins_channels_of_an_image_or_a_batch(load):
    pooling = Lua("nn.SpatialMaxPooling", kW=3, kH=3, dW=1, dH=1)
    columns = Lua("nn.DepthConcat", dimension=2, modules=[Lua("nn.Abs"), pooling])
    model = load(Lua("nn.Inception", modules=[columns], module=columns, transfer=Lua("nn.ReLU")))
    x = draw_normal(2, 3, 3)
    expected = np.concatenate([abs(x), np.pad(x.max((1, 2), keepdims=True), [(0,), (1,), (1,)])])
    assert_close(model.forward(x), expected)
    assert_close(model.forward(x[None]), expected[None])


def run_lstm(fields, x, h, c):
    outputs = []
    for step in x.swapaxes(0, 1):
        i, f, o, g = np.split(np.hstack([step, h]) @ fields["weight"] + fields["bias"], 4, 1)
        c = c / (1 + np.exp(-f)) + np.tanh(g) / (1 + np.exp(-i))
        h = np.tanh(c) / (1 + np.exp(-o))
        outputs.append(h)
    return np.stack(outputs, 1)


def create_lstm(**fields):
    parameters = {"weight": draw_normal(5, 8), "bias": draw_normal(8)}
    return Lua("nn.LSTM", input_dim=3, hidden_dim=2, **parameters, **fields)


def test_recurrent_layers_take_their_states_first(load):
    x = draw_normal(2, 4, 3)
    h, c = draw_normal(2, 2, 2)
    lstm = load(stored := create_lstm())
    assert_close(lstm.forward([c, h, x]), run_lstm(stored.fields, x, h, c))
    assert_close(lstm.forward([h, x]), run_lstm(stored.fields, x, h, 0))
    weight = draw_normal(5, 2)
    rnn = load(Lua("nn.VanillaRNN", input_dim=3, hidden_dim=2, weight=weight, bias=c[0]))
    assert_close(rnn.forward([h, x])[:, 0], np.tanh(np.hstack([x[:, 0], h]) @ weight + c[0]))


def wrap_in_views(module):
    first = Lua("nn.View", size=Sizes([50, -1]), numInputDims=3)
    return first, module, Lua("nn.View", size=Sizes([5, 10, -1]), numInputDims=2)


def test_language_model_continues_sequences_until_reset(load, tmp_path):
    table, weight, bias = draw_normal(4, 3), draw_normal(4, 2), draw_normal(4)
    lstm = create_lstm(remember_states=True)
    decoder = wrap_in_views(Lua("nn.Linear", weight=weight, bias=bias))
    net = create_sequential(Lua("nn.LookupTable", weight=table), lstm, *decoder)
    stored = Lua("nn.LanguageModel", net=net, rnns=[lstm], idx_to_token=list("abcd"))
    nn.save(tmp_path / "a.h5", load({"model": stored})["model"])
    model = nn.load(tmp_path / "a.h5")
    tokens = np.array([[model.token_to_idx[token] for token in "badcab"]])
    expected = run_lstm(lstm.fields, table[[[1, 0, 3, 2, 0, 1]]], np.zeros((1, 2)), 0)
    expected = expected @ weight.T + bias
    assert_close(model.forward(tokens[:, :2]), expected[:, :2])
    assert_close(model.forward(tokens[:, 2:]), expected[:, 2:])
    assert_close(model.resetStates().forward(tokens), expected)


def test_temporal_adapter_ignores_the_stored_view_sizes(load):
    weight = draw_normal(4, 2)
    net = create_sequential(*wrap_in_views(Lua("nn.Linear", weight=weight)))
    x = draw_normal(3, 7, 2)
    assert_close(load(Lua("nn.TemporalAdapter", net=net)).forward(x), x @ weight.T)


def test_char_rnn_one_hot_counts_from_zero(load):
    checkpoint = load({"protos": {"rnn": Lua("OneHot", outputSize=3, _eye=np.eye(3))}})
    assert_close(checkpoint["protos"]["rnn"].forward(np.array([2.0, 0.0])), np.eye(3)[[2, 0]])


def test_waifu2x_attention_and_auxiliary_output(load, tmp_path):
    means = [Lua("nn.Mean", dimension=-1, nInputDims=-1) for _ in range(2)]
    gate = create_sequential(*means, Lua("nn.View", size=Sizes([-1, 4, 1, 1])))
    heads = [Lua("w2nn.DepthExpand2x"), Lua("nn.Abs")]
    stored = create_sequential(
        Lua("nn.LeakyReLU", negative_scale=0.1),
        Lua("nn.ConcatTable", modules=[Lua("nn.Identity"), gate]),
        Lua("w2nn.ScaleTable"),
        Lua("w2nn.InplaceClip01"),
        Lua("nn.ConcatTable", modules=heads),
        Lua("w2nn.AuxiliaryLossTable", i=1),
        w2nn_offset=7,
    )
    model = load(stored, ascii=True)
    x = 3 * draw_normal(2, 4, 2, 3)
    activated = np.maximum(x, 0.1 * x)
    clipped = np.clip(activated * activated.mean((2, 3), keepdims=True), 0, 1)
    assert model.w2nn_offset == 7
    assert_close(model.forward(x)[1], clipped)
    output = model.evaluate().forward(x)
    for channel in range(4):
        assert_close(output[:, 0, channel // 2 :: 2, channel % 2 :: 2], clipped[:, channel])
    assert model.backward(x, output).shape == x.shape
    assert_saves_and_exports(model, x, tmp_path)


def test_waifu2x_gradients_pass_the_clip(load):
    layers = Lua("w2nn.GradWeight", constant_scalar=0.5), Lua("w2nn.InplaceClip01")
    model = load(create_sequential(*layers))
    x = np.array([-1, 0.5, 2])
    assert_close(model.forward(x), [0, 0.5, 1])
    assert_close(model.backward(x, np.ones(3)), [0.5] * 3)


def test_shake_shake_mixes_each_sample_only_in_training(load):
    model = load(Lua("w2nn.ShakeShakeTable"))
    branches = [np.zeros((5, 3)), np.ones((5, 3))]
    output = model.forward(branches)
    assert (output == output[:, :1]).all() and len(set(output[:, 0])) == 5 and output.max() < 2
    assert_close(sum(model.backward(branches, branches[1])), branches[1])
    assert_close(model.evaluate().forward(branches), branches[1])


def test_spatial_transformer_rotates_and_shifts(load):
    matrices = Lua("nn.AffineTransformMatrixGenerator", useRotation=True, useTranslation=True)
    grids = create_sequential(matrices, Lua("nn.AffineGridGeneratorBHWD", height=3, width=3))
    branches = Lua("nn.ParallelTable", modules=[Lua("nn.Identity"), grids])
    model = load(create_sequential(branches, Lua("nn.BilinearSamplerBHWD")))
    images = draw_normal(2, 3, 3, 2)
    output = model.forward([images, np.array([[np.pi / 2, 0, 0], [0, 1, 0]])])
    assert_close(output[0], np.rot90(images[0], -1))  # it samples at (y, x) = (-v, u)
    assert_close(output[1], np.pad(images[1, 1:], [(0, 1), (0, 0), (0, 0)]))


def encode_tds(class_name, count, values):
    header = struct.pack(f"<iii3si{len(class_name)}s", 4, 1, 3, b"V 0", len(class_name), class_name)
    return header + struct.pack("<q", count) + b"".join(map(serialize, values))


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.lists(st.none() | st.booleans() | st.integers(-9, 9) | st.text("ab"), max_size=4))
def test_tds_containers_load_as_lists_and_dicts(tmp_path_factory, values):
    path = tmp_path_factory.getbasetemp() / "tds.t7"
    path.write_bytes(encode_tds(b"tds.Vec", len(values), values))
    assert nn.load(path) == nn.load(path, raw=True) == values
    entries = {f"key{index}": value for index, value in enumerate(values) if value is not None}
    path.write_bytes(encode_tds(b"tds.Hash", len(entries), sum(entries.items(), ())))
    assert nn.load(path) == entries


def test_tds_count_is_checked_against_the_file(load):
    with pytest.raises(ValueError, match="damaged"):
        load(encode_tds(b"tds.Vec", 2**40 + 2**30, [1]))


def test_registered_converter_gets_converted_fields(load, monkeypatch):
    monkeypatch.setitem(USER_CONVERTERS, "Scaled", None)  # so that it is removed afterwards

    @torch7.register("Scaled")
    def convert_scaled(fields):
        return nn.Sequential(*fields["modules"], nn.MulConstant(fields["options"]["scales"][1]))

    options = {"scales": [2, 3]}
    stored = Lua("Scaled", modules=[Lua("nn.Abs")], options=options, train=False, name="top")
    (model,) = load(create_sequential(stored))
    assert (model.name, model.train) == ("top", False)
    assert_close(model.forward(np.array([-2.0])), [6])
    torch7.register("Scaled")(lambda fields: None)
    with pytest.raises(ValueError, match=r"Scaled at byte \d+: .* must return a module"):
        load(stored)


def test_raw_reads_unknown_classes_cycles_and_deep_nesting(tmp_path):
    layer = Lua("my.Layer", weight=np.arange(3.0), size=Sizes([3]))
    layer.fields["owner"] = root = Lua("nn.Sequencer", modules={1: layer, layer: 1})
    for _ in range(2000):
        root = [root]
    (tmp_path / "a.t7").write_bytes(serialize(root))
    value = nn.load(tmp_path / "a.t7", raw=True)
    for _ in range(2000):
        (value,) = value
    (inner,) = value["modules"]
    assert (inner["__typename"], inner["size"]) == ("my.Layer", [3]) and inner["owner"] is value
    assert_close(inner["weight"], [0, 1, 2])
