"""Tracing and compiling plain functions, and counting a model's traces."""

from nnmod.core.cache import get_cache
from nnmod.core.tracing import StateTemplate
from nnmod.execution.arena import Arena
from nnmod.execution.compiled import CompiledGraph
from nnmod.execution.tracer import Tracer, TraceSettings
from nnmod.trees import iter_leaves
from optim.runtime.context import TRACER, run_with


def trace_graph(function, *inputs):
    """The unoptimized graph of `function(*inputs)`. Other arrays that it uses are external."""
    tracer = Tracer(TraceSettings(None, None))
    results = run_with(TRACER, tracer, function, *tracer.add_inputs(list(inputs)))
    return tracer.build_graph([tracer.to_view(result) for result in iter_leaves(results)])


def run_graph(graph, *inputs):
    compiled = CompiledGraph(graph, Arena(None))
    for view, array in zip(graph.inputs, inputs, strict=True):
        compiled.get_array(view)[...] = array
    compiled.run(None)
    return [compiled.get_array(view) for view in graph.outputs]


def compile_function(function):
    """Trace `function()`, run it once, and return a function that replays it, and its results."""
    tracer = Tracer(TraceSettings(None, None))
    template = StateTemplate(run_with(TRACER, tracer, function))
    compiled = CompiledGraph(tracer.build_graph(template.views), Arena(None))
    compiled.run(None)
    return lambda: compiled.run(None), template.bind(compiled)


def get_names(graph):
    return [operation.primitive.name for operation in graph.operations]


def get_counts(model):
    """How often the model has been traced, and how often replayed."""
    counts = get_cache(model).counts
    return counts.trace_count, counts.replay_count


def get_latest_graph(model):
    return get_cache(model).get_graphs()[-1]


def count_callbacks(graph):
    return sum(name.startswith("callback") for name in get_names(graph))
