"""Converts nngraph's gModule."""

from typing import Any

from ...core.checks import validate_integer
from ...core.node import Node
from ...layers import gModule
from ...trees import is_table
from .fields import Fields
from .inplace import overwrites_input
from .parser import LuaTable


def build_graph(fields: Fields) -> gModule:
    """Each stored node has a table `data`, whose `mapindex` lists the tables of its parents."""
    stored_nodes = [
        Fields(node, fields.convert).raw["data"] for node in fields.get_raw_list("forwardnodes")
    ]
    input_data = fields.get_nested("innode").raw["data"]
    output_data = fields.get_nested("outnode").raw["data"]
    stored_nodes = stored_nodes[stored_nodes.index(input_data) + 1 :]  # a dummy root may be first
    split_counts = _count_split_outputs(stored_nodes)
    input_nodes: dict[int, Node] = {}
    # A source is a Node, a list of sources, or the index of one of the graph's inputs.
    sources: dict[LuaTable, Any] = {input_data: 0}
    module_ids = []
    for data in stored_nodes:
        parents = data["mapindex"].get_sequence()
        source = sources[parents[0]] if len(parents) == 1 else [sources[p] for p in parents]
        if "selectindex" in data:
            index = validate_integer(fields, "selectindex", data["selectindex"]) - 1
            if isinstance(source, int):
                source = index
            else:
                source = Node(None, source)
                source.part = index, split_counts[parents[0]]
        elif "module" in data:
            module = fields.convert(data["module"])
            module_ids.append(id(module))
            if isinstance(source, int):
                source = input_nodes.setdefault(source, Node(module))
            else:
                source = Node(module, source)
                if overwrites_input(module):  # the parent's later readers see this node's output
                    sources[parents[0]] = source
        if isinstance(source, Node) and "name" in data.get("annotations", ()):
            source.annotate(str(data["annotations"]["name"]))
        sources[data] = source
    graph = gModule([input_nodes[index] for index in range(len(input_nodes))], sources[output_data])
    _sort_modules(graph, list(dict.fromkeys(module_ids)))
    return graph


def _count_split_outputs(stored_nodes: list[LuaTable]) -> dict[LuaTable, int]:
    """The number of entries that each split node has. Early versions did not store it."""
    counts: dict[LuaTable, int] = {}
    for data in stored_nodes:
        if "selectindex" in data:
            split = data["mapindex"][1]
            count = counts.get(split, split.get("nSplitOutputs", 0))
            counts[split] = max(count, data["selectindex"])
    return counts


def _sort_modules(graph: gModule, module_ids: list[int]) -> None:
    """Order the modules as Torch7 does, so that the flat vector has the same layout."""
    ranks = {module_id: rank for rank, module_id in enumerate(module_ids)}
    unsorted = list(graph.modules)
    graph.modules.sort(key=lambda module: ranks[id(module)])
    indices = {id(module): index for index, module in enumerate(graph.modules)}
    graph.wiring = tuple(
        (operation if is_table(operation) else indices[id(unsorted[operation])], source)
        for operation, source in graph.wiring
    )
