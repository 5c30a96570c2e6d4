"""One measurement, in a separate process so that the libraries' thread pools do not interfere.

probe.py ENGINE[:VARIANT] TASK NAME [SIZE] prints milliseconds per call and peak megabytes, for
one round of calls per line of its standard input.
"""

import itertools
import json
import statistics
import sys

import numpy as np
from engines import import_engine
from networks import BATCH_COUNT, NETWORKS
from timing import get_peak_megabytes, measure_median_seconds, time_calls

ROUND_SECONDS = 0.2


def create_workload(engine, task, name, size=0):
    """The function to time. `size` is the batch size, or an optimizer's parameter count."""
    module, variant = import_engine(engine)
    size = int(size)
    if task == "optimizer":
        curvatures = np.geomspace(1e-3, 1, size, dtype=np.float32)
        return module.create_optimizer_step(name, np.ones(size, np.float32), curvatures)
    model = NETWORKS[name].build()
    batches = NETWORKS[name].create_batches(size)
    if task == "inference":
        run_step = module.create_inference_step(model, variant, batches[0][0].shape)
    else:
        run_step = module.create_training_step(model, variant, task == "sample")
    batch_cycle = itertools.cycle(batches)
    return lambda: run_step(*next(batch_cycle))


def measure_gmodule_ratio(name):
    """A gModule's step time divided by the equivalent Sequential's, over interleaved rounds."""
    graph = create_workload("nnmod:graph", "batch", name)
    sequential = create_workload("nnmod:closure", "batch", name)
    return statistics.median(
        measure_median_seconds(graph, 0.05) / measure_median_seconds(sequential, 0.05)
        for _ in range(21)
    )


if __name__ == "__main__":
    workload = create_workload(*sys.argv[1:])
    time_calls(workload, BATCH_COUNT)  # compiles
    for _ in sys.stdin:
        seconds = measure_median_seconds(workload, ROUND_SECONDS)
        print(json.dumps([1e3 * seconds, get_peak_megabytes()]), flush=True)
