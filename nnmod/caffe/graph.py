"""Assembling the modules of a net's layers into a gModule."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from optim.runtime import Shape

from ..core.module import Module
from ..core.node import Node
from ..layers import NarrowTable, SelectTable, gModule
from .registry import chain_modules


@dataclass(eq=False)
class Top:
    """One value of a blob. An in-place layer produces a new value under the same name."""

    shape: Shape
    loss_weight: float
    consumer_count: int = 0
    silenced: bool = False


@dataclass
class Segment:
    """Consecutive layers without a branch between them. A source is an Input or data layer."""

    modules: list[Module]
    bottoms: list[Top]
    tops: list[Top]
    is_source: bool = False


def pack_blobs(values: Sequence[object]) -> Any:
    """The input or output of a module: a single value as it is, and several as a list."""
    return values[0] if len(values) == 1 else list(values)


def assemble_modules(segments: list[Segment], outputs: list[Top]) -> tuple[list[Module], list[Top]]:
    """The modules that compute `outputs` in sequence, and the outputs of the first, a gModule.

    The gModule also returns the weighted and the unconsumed tops, so that every layer runs.
    """
    extra_outputs = [
        top
        for segment in segments
        for top in segment.tops
        if (top.loss_weight or not top.consumer_count) and top not in outputs
    ]
    graph_outputs = outputs + extra_outputs
    modules = [build_graph(segments, graph_outputs)]
    if extra_outputs:
        modules.append(NarrowTable(0, len(outputs)) if len(outputs) > 1 else SelectTable(0))
    return modules, graph_outputs


def build_graph(segments: list[Segment], outputs: Collection[Top]) -> Module:
    """The gModule from the tops of the source segments to `outputs`."""
    inputs = [segment.tops[0] for segment in segments if segment.is_source]
    nodes: dict[Top, Node] = {}
    for segment in _merge_segments(segments, outputs):
        # A layer without bottoms, such as Parameter, is attached to the first input and ignores it.
        bottoms = [] if segment.is_source else segment.bottoms or inputs[:1]
        parents = pack_blobs([nodes[bottom] for bottom in bottoms]) if bottoms else None
        node = Node(chain_modules(*segment.modules), parents)
        top_nodes = node.split(len(segment.tops)) if len(segment.tops) > 1 else [node]
        nodes.update(zip(segment.tops, top_nodes, strict=True))
    return gModule([nodes[top] for top in inputs], [nodes[top] for top in outputs])


def _merge_segments(segments: list[Segment], outputs: Collection[Top]) -> list[Segment]:
    """Join each run of layers without branches into one segment. The sources come first."""
    merged = [segment for segment in segments if segment.is_source]
    extendable: dict[Top, Segment] = {}
    for segment in segments:
        if segment.is_source:
            continue
        if len(segment.bottoms) == 1 and segment.bottoms[0] in extendable:
            run = extendable.pop(segment.bottoms[0])
            run.modules += segment.modules
            run.tops = segment.tops
        else:
            run = Segment(list(segment.modules), segment.bottoms, segment.tops)
            merged.append(run)
        top = run.tops[0]
        if len(run.tops) == 1 and top.consumer_count == 1 and top not in outputs:
            extendable[top] = run
    return merged
