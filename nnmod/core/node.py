"""The nodes from which a `gModule` is built."""

from typing import TYPE_CHECKING, Self

from ..trees import is_table, iter_leaves, map_arrays
from .checks import validate_integer

if TYPE_CHECKING:
    from .module import Module

type NodeTree = Node | list[NodeTree] | tuple[NodeTree, ...]


class Node:
    """A vertex of a graph: `module` applied to `source`, which is a node or a list of nodes.

    Calling a module on nodes creates a node. Calling it without arguments creates an input node.
    """

    def __init__(self, module: Module | None, source: NodeTree | None = None) -> None:
        self.module = module
        # Copied, so that the caller can modify its list afterwards.
        self.source: NodeTree | None = map_arrays(lambda node: node, source)
        self.name: str | None = None
        self.part: tuple[int, int] | None = None  # (entry index, entry count), set by `split`

    def annotate(self, name: str) -> Self:
        """Name the node, for error messages, the printed form and `gModule.get`."""
        if not isinstance(name, str):
            raise TypeError(f"annotate: name must be a string, got {name!r}")
        self.name = name
        return self

    def split(self, count: int) -> list[Node]:
        """One node for each entry of this node's output, which is a table of `count` entries."""
        entries = [Node(None, self) for _ in range(validate_integer(self, "count", count))]
        for index, node in enumerate(entries):
            node.part = index, len(entries)
        return entries

    def __repr__(self) -> str:
        operation = f"entry {self.part[0]}" if self.part else type(self.module).__name__
        return f"<node {operation}" + (">" if self.name is None else f" {self.name!r}>")


def holds_nodes(value: object) -> bool:
    """Whether `value` is a node, or a table that contains one."""
    return any(isinstance(leaf, Node) for leaf in iter_leaves(value))


def expect_nodes(value: object) -> None:
    """Require a node, or a non-empty list of nodes and such lists."""
    if is_table(value) and value:
        for item in value:
            expect_nodes(item)
    elif not isinstance(value, Node):
        actual = "an empty list" if is_table(value) else type(value).__name__
        raise TypeError(
            f"expected nodes, got {actual}; "
            "nn.Identity()() creates an input node, and module(node) any other node"
        )
