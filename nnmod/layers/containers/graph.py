"""Networks whose modules form a directed acyclic graph."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from optim.validation import prefix_error, prefix_errors

from ...core.arrays import zeros_like
from ...core.axes import ensure_axis_tracking
from ...core.call import Call
from ...core.checks import expect_table
from ...core.container import Container
from ...core.module import Module
from ...core.node import Node, NodeTree, expect_nodes
from ...trees import ArrayTree, iter_leaves, map_arrays
from ..shape.shape_of import ShapeOf
from ..table.arithmetic import sum_in_groups

__all__ = ["gModule"]

type Operation = int | tuple[int, int]
type Source = int | tuple[Source, ...]

GRAPH_INPUT = -1


class gModule(Container):
    """The module that computes the nodes `outputs` from the nodes `inputs`.

        x = nn.Identity()()
        h = nn.Tanh()(nn.Linear(4, 4)(x))
        block = nn.gModule([x], [nn.CAddTable()([x, h])])

    With one input node it takes that node's input, and with several a list; likewise its output.
    An input that no output depends on gets a gradient of zeros.

    `modules` holds each module once, in the order of first use. `wiring[k]` describes node k as
    (operation, source), and `names[k]` is its name or None. An operation is an index into
    `modules`, or (i, n) for entry i of a table of n. A source is a node's index, -1 for the
    graph's input, or a tuple of sources for a table. `outputs` is a source too.
    """

    replayable = True
    wiring: tuple[tuple[Operation, Source], ...]
    names: tuple[str | None, ...]
    outputs: Source

    def __init__(self, inputs: NodeTree, outputs: NodeTree) -> None:
        with prefix_errors("gModule: "):
            input_nodes = _as_node_list(inputs)
            output_nodes = _as_node_list(outputs)
            input_sources = _create_input_sources(input_nodes)
            nodes = list(_sort_topologically(output_nodes, input_sources))
        modules = {id(node.module): node.module for node in nodes if node.module is not None}
        module_indices = {key: index for index, key in enumerate(modules)}
        node_indices = {node: index for index, node in enumerate(nodes)}

        def encode_source(source: NodeTree | None) -> Source:
            if isinstance(source, list | tuple):
                return tuple(map(encode_source, source))
            return GRAPH_INPUT if source is None else node_indices[source]

        super().__init__(*modules.values())
        self.wiring = tuple(
            (
                node.part or module_indices[id(node.module)],
                encode_source(input_sources.get(node, node.source)),
            )
            for node in nodes
        )
        self.names = tuple(node.name for node in nodes)
        self.outputs = encode_source(output_nodes if len(output_nodes) > 1 else output_nodes[0])
        for node in nodes:
            if node.name and node.module is not None and getattr(node.module, "name", None) is None:
                setattr(node.module, "name", node.name)  # noqa: B010  # `nn.freeze` selects by it

    @ensure_axis_tracking
    def updateOutput(self, input: ArrayTree) -> ArrayTree:
        values = {GRAPH_INPUT: input}
        calls: list[Call | None] = []
        for index, (operation, source) in enumerate(self.wiring):
            value = map_arrays(values.get, source)
            if isinstance(operation, int):
                label = "" if self.names[index] is None else f"{self.names[index]!r} "
                error_prefix = f"{type(self).__name__}[{operation}] {label}"
                call = Call(self.modules[operation], value, error_prefix)
                values[index] = call.output
                calls.append(call)
            else:
                self._validate_split(value, operation[1], source)
                values[index] = value[operation[0]]
                calls.append(None)
        self._saved = calls
        self.output = map_arrays(values.get, self.outputs)
        return self.output

    def _validate_split(self, value: ArrayTree, entry_count: int, source: Source) -> None:
        try:
            expect_table(value, entry_count)
        except ValueError as error:
            if source != GRAPH_INPUT:
                prefix_error(error, f"splitting {self._format_source(source)}: ")
            raise

    def backpropagate(
        self, input: ArrayTree, gradOutput: ArrayTree, scale: float | None, needed: bool
    ) -> ArrayTree | None:
        values = {GRAPH_INPUT: input}
        needs_gradient = {GRAPH_INPUT: needed}  # of the node's output
        propagates = {}  # whether a source of the node needs a gradient
        for index, (operation, source) in enumerate(self.wiring):
            propagates[index] = any(needs_gradient[parent] for parent in iter_leaves(source))
            if isinstance(operation, int):
                call = self._saved[index]
                values[index] = call.output
                propagates[index] &= not isinstance(call.module, ShapeOf)
                needs_gradient[index] = propagates[index] or (
                    scale is not None and _may_have_parameters(call.module)
                )
            else:
                values[index] = map_arrays(values.get, source)[operation[0]]
                needs_gradient[index] = propagates[index]
        accumulator = _GradientAccumulator()
        accumulator.add_terms(self.outputs, gradOutput)
        for index in filter(needs_gradient.get, reversed(range(len(self.wiring)))):
            operation, source = self.wiring[index]
            gradient = accumulator.pop_gradient(index, values[index])
            if not isinstance(operation, int):
                accumulator.add_entry_term(source, operation[0], gradient)
            elif propagates[index]:
                accumulator.add_terms(source, self._saved[index].backward(gradient, scale))
            else:
                self._saved[index].backward(gradient, scale, False)
        return accumulator.pop_gradient(GRAPH_INPUT, input) if needed else None

    def _needs_input_gradient(self) -> bool:
        input_indices = {GRAPH_INPUT}  # the graph's input, and the entries split from it
        for index, (operation, source) in enumerate(self.wiring):
            if not input_indices.isdisjoint(iter_leaves(source)):
                if not isinstance(operation, int):
                    input_indices.add(index)
                elif self.modules[operation]._needs_input_gradient():
                    return super()._needs_input_gradient()
        return False

    def get(self, index: int | str) -> Any:
        """The module at an index of `modules`, or that of the node with this name."""
        if not isinstance(index, str):
            return super().get(index)
        named_operations = [
            (name, operation)
            for name, (operation, _) in zip(self.names, self.wiring, strict=True)
            if name and isinstance(operation, int)
        ]
        matches = {operation for name, operation in named_operations if name == index}
        if len(matches) != 1:
            names = ", ".join(name for name, _ in named_operations) or "none"
            raise LookupError(f"{len(matches)} modules are named {index!r}; the names are: {names}")
        return self.modules[matches.pop()]

    def _count_wired_modules(self) -> int:
        return len({operation for operation, _ in self.wiring if isinstance(operation, int)})

    def _adopt_modules(self, added: list[Module], removed: list[Module]) -> None:
        if hasattr(self, "wiring") and len(self.modules) != self._count_wired_modules():
            raise TypeError(
                f"a gModule's {self._count_wired_modules()} modules can be replaced, "
                "but not added or removed; "
                "build a new graph"
            )
        super()._adopt_modules(added, removed)

    def _format_source(self, source: Source) -> str:
        if not isinstance(source, int):
            return f"[{', '.join(map(self._format_source, source))}]"
        if source == GRAPH_INPUT:
            return "input"
        operation, parent = self.wiring[source]
        if not isinstance(operation, int) and self.names[source] is None:
            return f"{self._format_source(parent)}[{operation[0]}]"
        return self.names[source] or f"node{source}"

    def _format_diagram(self) -> list[str]:
        lines = []
        for index, (operation, source) in enumerate(self.wiring):
            start = self._format_source(source)
            end = self._format_source(index)
            if isinstance(operation, int):
                lines.append(f"({operation}): {start} -> {self.modules[operation]} -> {end}")
            elif self.names[index] is not None:
                lines.append(f"{start}[{operation[0]}] -> {end}")
        return [*lines, f"{self._format_source(self.outputs)} -> output"]


class _GradientAccumulator:
    """Collects the terms of each node's gradient, for its entire output or for single entries."""

    def __init__(self) -> None:
        self._terms: dict[Source, list[Any]] = defaultdict(list)
        self._entry_terms: dict[Source, dict[int, list[ArrayTree]]] = {}

    def add_terms(self, source: Source, gradient: ArrayTree) -> None:
        map_arrays(lambda index, term: self._terms[index].append(term), source, gradient)

    def add_entry_term(self, source: Source, entry_index: int, gradient: ArrayTree) -> None:
        self._entry_terms.setdefault(source, {}).setdefault(entry_index, []).append(gradient)

    def pop_gradient(self, index: int, output: ArrayTree) -> ArrayTree:
        """The sum of a node's terms. An entry of `output` without any term gets zeros."""
        terms = self._terms.pop(index, [])
        entry_terms = self._entry_terms.pop(index, None)
        if entry_terms is None:
            return sum_in_groups(terms) if terms else zeros_like(output)
        gradients = []
        for entry_index, entry in enumerate(output):
            summands = [term[entry_index] for term in terms] + entry_terms.get(entry_index, [])
            gradients.append(sum_in_groups(summands) if summands else zeros_like(entry))
        return gradients


def _may_have_parameters(module: Module) -> bool:
    """A user's module may update state in `accGradParameters` without declaring parameters."""
    return bool(module.parameters()[0]) or not all(
        member._builtin for member in module._iter_modules()
    )


def _as_node_list(nodes: NodeTree) -> list[NodeTree]:
    expect_nodes(nodes)
    return [nodes] if isinstance(nodes, Node) else list(nodes)


def _create_input_sources(inputs: list[NodeTree]) -> dict[Node, Node | None]:
    """The source of each input node: None for the graph's input, or a node for one entry of it."""
    sources: dict[Node, Node | None] = {}
    for index, node in enumerate(inputs):
        if not isinstance(node, Node) or node.source is not None:
            raise ValueError(
                f"input {index} is {node!r}, but an input is a module called without arguments, "
                "such as nn.Identity()()"
            )
        if node in sources:
            raise ValueError(f"{node!r} is listed twice among the inputs")
        entry = Node(None)
        entry.part = index, len(inputs)
        sources[node] = entry if len(inputs) > 1 else None
    return sources


def _sort_topologically(
    outputs: list[NodeTree], input_sources: dict[Node, Node | None]
) -> Iterator[Node]:
    """The nodes that the outputs depend on, in depth-first post-order, without recursion."""
    is_finished: dict[Node, bool] = {}
    stack: list[tuple[Node | None, Iterator[Node]]] = [(None, iter_leaves(outputs))]
    while stack:
        node = next(stack[-1][1], None)
        if node is None:
            if (finished := stack.pop()[0]) is not None:
                is_finished[finished] = True
                yield finished
        elif node not in is_finished:
            if node.source is None and node.part is None and node not in input_sources:
                raise ValueError(f"the outputs depend on {node!r}, which is not among the inputs")
            is_finished[node] = False
            stack.append((node, iter_leaves(input_sources.get(node, node.source))))
        elif not is_finished[node]:
            raise ValueError(f"{node!r} depends on itself, but a graph cannot have a cycle")
