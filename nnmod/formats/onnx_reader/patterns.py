"""Replaces the groups of nodes that exporters write for one layer by a single node."""

import collections
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .parser import OnnxGraph, OnnxNode

type Pattern = str | float | tuple[Any, ...]
"""A variable's name, a scalar constant, or an operator followed by patterns for its inputs."""
type Rewrite = Callable[[Match], OnnxNode | None]

LINEAR = "MatMulAdd"  # MatMul with a third input that is added; no operator of ONNX

_COMMUTATIVE_KINDS = ("Add", "Mul")


class Match:
    """The nodes that match a pattern, and the value of each of its variables."""

    def __init__(self, graph: OnnxGraph, producers: dict[str, OnnxNode]) -> None:
        self.graph = graph
        self.nodes: list[OnnxNode] = []
        self.names: dict[str, str] = {}
        self._producers = producers

    def get_array(self, name: str) -> Any:
        """The constant or initializer `name`, or None."""
        while name in self._producers and self._producers[name].kind == "Identity":
            name = self._producers[name].inputs[0]
        return self.graph.constants.get(name, self.graph.initializers.get(name))

    def get_node(self, kind: str) -> OnnxNode:
        return next(node for node in self.nodes if node.kind == kind)

    def match_value(self, pattern: Pattern, name: str) -> bool:
        if isinstance(pattern, str):
            return self.names.setdefault(pattern, name) == name
        if isinstance(pattern, float):
            array = self.get_array(name)
            return (
                array is not None and not array.ndim and math.isclose(array, pattern, rel_tol=1e-7)
            )
        node = self._producers.get(name)
        if node is None or node.kind != pattern[0] or len(node.inputs) < len(pattern) - 1:
            return False
        node_count = len(self.nodes)
        names = dict(self.names)
        for inputs in [node.inputs, node.inputs[::-1]][: 1 + (node.kind in _COMMUTATIVE_KINDS)]:
            self.nodes[node_count:] = [node]
            self.names = dict(names)
            if all(map(self.match_value, pattern[1:], inputs)):
                return True
        return False

    def create_node(
        self, kind: str, name_source: str, variables: str, **attributes: Any
    ) -> OnnxNode:
        """The replacement, named like the first matched node of the kind `name_source`."""
        inputs = [self.names[variable] for variable in variables.split()]
        name = self.get_node(name_source).name
        return OnnxNode(kind, name, inputs, self.nodes[0].outputs, attributes)


def _rewrite_linear(match: Match) -> OnnxNode | None:
    bias = match.get_array(match.names["bias"])
    if bias is None or bias.ndim != 1:
        return None
    return match.create_node(LINEAR, "MatMul", "x weight bias")


def _rewrite_gelu(match: Match) -> OnnxNode:
    return match.create_node("Gelu", "Erf", "x")


def _rewrite_layer_normalization(match: Match) -> OnnxNode | None:
    eps, weight, bias = (match.get_array(match.names[name]) for name in ("eps", "weight", "bias"))
    if eps is None or weight is None or bias is None or eps.ndim or weight.shape != bias.shape:
        return None
    for node in match.nodes:
        if node.kind == "ReduceMean":
            axes = (
                match.get_array(node.inputs[1])
                if node.inputs[1:]
                else node.attributes.get("axes", ())
            )
            if np.ravel(axes).tolist() != [-1] or not node.attributes.get("keepdims", 1):
                return None
    if weight.ndim != 1 or weight.size == 1:
        return None
    return match.create_node("LayerNormalization", "Div", "x weight bias", epsilon=float(eps))


def _rewrite_group_normalization(match: Match) -> OnnxNode | None:
    names = "shape", "ones", "zeros"
    shape, ones, zeros = (match.get_array(match.names[name]) for name in names)
    weight, bias = (match.get_array(match.names[name]) for name in ("weight", "bias"))
    if any(array is None for array in (shape, ones, zeros, weight, bias)):
        return None
    rank = match.graph.ranks.get(match.names["x"], 0)
    parameter_shape = weight.size, *[1] * (rank - 2)
    if (
        shape.tolist() != [0, ones.size, -1]
        or (ones != 1).any()
        or zeros.any()
        or not parameter_shape == weight.shape == bias.shape
        or weight.size % ones.size
        or rank < 2
        or match.get_node("Shape").attributes.keys() - {"start"}
        or match.get_node("Shape").attributes.get("start", 0)
    ):
        return None
    attributes = match.get_node("InstanceNormalization").attributes
    return match.create_node(
        "GroupNormalization",
        "InstanceNormalization",
        "x weight bias",
        num_groups=ones.size,
        **attributes,
    )


_CENTERED = "Sub", "x", ("ReduceMean", "x")
_DEVIATION = "Sqrt", ("Add", ("ReduceMean", ("Pow", _CENTERED, 2.0)), "eps")
_GROUPS = "InstanceNormalization", ("Reshape", "x", "shape"), "ones", "zeros"
_ERF_PLUS_ONE = "Add", ("Erf", ("Div", "x", math.sqrt(2))), 1.0

_RULES: list[tuple[Pattern, Rewrite]] = [
    (("Add", ("MatMul", "x", "weight"), "bias"), _rewrite_linear),
    (("Mul", ("Mul", _ERF_PLUS_ONE, "x"), 0.5), _rewrite_gelu),
    (("Mul", ("Mul", _ERF_PLUS_ONE, 0.5), "x"), _rewrite_gelu),
    (("Mul", _ERF_PLUS_ONE, ("Mul", "x", 0.5)), _rewrite_gelu),
    (
        ("Add", ("Mul", ("Div", _CENTERED, _DEVIATION), "weight"), "bias"),
        _rewrite_layer_normalization,
    ),
    (
        ("Add", ("Mul", ("Reshape", _GROUPS, ("Shape", "x")), "weight"), "bias"),
        _rewrite_group_normalization,
    ),
]


def fuse_layers(graph: OnnxGraph) -> None:
    """Rewrite `graph.nodes`, and remove the nodes that no output depends on."""
    producers = {name: node for node in graph.nodes for name in node.outputs}
    use_counts = collections.Counter(name for node in graph.nodes for name in node.inputs)
    use_counts.update(graph.outputs)

    def find_replacement(node: OnnxNode) -> OnnxNode:
        for pattern, rewrite in _RULES:
            match = Match(graph, producers)
            # A product that is also used without the bias would be computed twice.
            if match.match_value(pattern, node.outputs[0]) and all(
                use_counts[inner.outputs[0]] == 1 for inner in match.nodes if inner.kind == "MatMul"
            ):
                return rewrite(match) or node
        return node

    used_names = set(graph.outputs)
    nodes = []
    for node in reversed(graph.nodes):
        if used_names.intersection(node.outputs):
            nodes.append(replacement := find_replacement(node))
            used_names.update(filter(None, replacement.inputs))
    graph.nodes = nodes[::-1]
