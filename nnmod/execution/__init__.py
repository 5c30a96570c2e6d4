"""The execution engine: trace a call into a graph, optimize the graph, and replay it.

    trace       `Tracer` runs the layers on symbolic arrays and collects a `Graph` of primitives
    passes      functions from graph to graph, and buffer planning
    executors   turn operations into a launch table on the CPU, or a CUDA graph on a GPU

`TracedFunction` connects the three and caches the result. Nothing here knows about modules.
"""
