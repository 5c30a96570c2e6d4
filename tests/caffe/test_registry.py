"""Registering layer types."""

import enum

import numpy as np
import pytest
from prototxt_writer import draw_normal, format_layer

import nnmod as nn
from nnmod import caffe
from nnmod.caffe import registry, schema


@pytest.fixture
def restore_registry():
    original_types = dict(registry.LAYER_TYPES)
    yield
    registry.LAYER_TYPES.clear()
    registry.LAYER_TYPES.update(original_types)
    schema.layer_extensions.clear()


def test_registered_layer_has_fields_and_weights(load_text, restore_registry):
    @caffe.register("Project", fields={"project_param": {"size": 2, "gain": float}})
    def build_projection(layer):
        options = layer.spec.project_param
        return nn.Sequential(
            nn.Linear(layer.shape[1], options.size), *map(nn.MulConstant, options.gain)
        )

    text = format_layer("Project", "project_param { gain: 2 gain: 3 }")
    text += format_layer("Python", 'python_param { module: "os" layer: "Project" }', "y", "z")
    net = load_text(text, {"x": (4, 3)})
    x = draw_normal(4, 3)
    net.save("net.caffemodel")
    net = caffe.load_net("net.prototxt", "net.caffemodel")
    net.forward(x)
    weight, bias = net.params["y"]
    np.testing.assert_allclose(net.blobs["y"], 6 * (x @ weight.T + bias), atol=1e-5)


def test_fields_may_be_nested_messages_enums_and_fillers(load_text, restore_registry):
    mode = enum.Enum("Mode", "ADD SUBTRACT")
    members = {
        "range": {"low": 1.5},
        "term": [{"value": 0, "mode": mode.ADD}],
        "filler": caffe.Filler,
    }
    specs = []

    @caffe.register("Terms", fields={"terms_param": members, "precision": "single"})
    def build_terms(layer):
        specs.append(layer.spec)
        module = nn.CAdd(1)
        layer.blob(module, "bias", layer.spec.terms_param.filler)
        return module

    options = "terms_param { term { value: 2 } term { mode: SUBTRACT } filler { value: 7 } }"
    net = load_text(format_layer("Terms", options + ' precision: "half"'), {"x": (1,)})
    assert net.forward(np.ones(1)) == 8
    (spec,) = specs
    assert (spec.precision, spec.terms_param.range.low) == ("half", 1.5)
    assert [(term.value, term.mode) for term in spec.terms_param.term] == [(2, 0), (0, 1)]


def test_existing_type_gains_a_field(load_text, restore_registry):
    build_original = caffe.get_builder("Eltwise")

    @caffe.register("Eltwise", fields={"eltwise_param": {"gain": 1.0}})
    def build_scaled_eltwise(layer):
        module, shapes = build_original(layer)
        return nn.Sequential(module, nn.MulConstant(layer.spec.eltwise_param.gain)), shapes

    text = format_layer("Eltwise", "eltwise_param { operation: PROD gain: 2 }", "x x")
    assert load_text(text, {"x": (1,)}).forward(np.full(1, 3)) == 18


def test_fork_type_can_be_redefined(load_text, restore_registry):
    @caffe.register("Normalize", fields={"norm_param": {"eps": 2, "gain": 1.0}})
    def build_normalize(layer):
        return nn.MulConstant(layer.spec.norm_param.eps * layer.spec.norm_param.gain)

    net = load_text(format_layer("Normalize", "norm_param { gain: 3 }"), {"x": (1,)})
    assert net.forward(np.ones(1)) == 6


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"relu_param": {"negative_slope": 1}}, "already has a field negative_slope"),
        ({"name": {"a": 1}}, "already has a field name"),
        ({"a_param": {"b": {"c": None}}}, "a_param.b.c must be"),
        ({"a b": 1}, "not a valid field name"),
    ],
)
def test_invalid_fields_change_nothing(restore_registry, fields, message):
    with pytest.raises((TypeError, ValueError), match=message):
        caffe.register("Mine", fields=fields)(lambda layer: nn.Identity())
    assert "Mine" not in registry.LAYER_TYPES
    assert not schema.layer_extensions
