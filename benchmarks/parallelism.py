"""How well a training step divides among more threads than this machine has.

Each launch of the graph for `--threads` is timed on one thread. A launch of t seconds with n tasks
is then modelled as t * ceil(n / threads) / n, plus a barrier. Memory bandwidth is not modelled, so
the speedup is an upper bound.
"""

import argparse
import math
from collections.abc import Iterator

import numpy as np
from networks import NETWORKS
from run import print_header, print_row
from timing import time_call

import nnmod as nn
from nnmod.core.cache import get_cache
from optim.runtime.cpu import scheduler
from optim.runtime.cpu.threads import pool

BARRIER_SECONDS = 2e-6
ROUND_COUNT = 5


def iter_launches(table: np.ndarray) -> Iterator[np.ndarray]:
    """The launches that normally run. Conditional ones handle NaN and infinity."""
    position = 0
    while position < len(table):
        launch = table[position : position + table[position + scheduler.WORD_COUNT]]
        position += len(launch)
        if launch[scheduler.KERNEL] != scheduler.SKIP:
            yield launch
        elif position + launch[scheduler.SKIPPED_WORDS] <= len(table):
            position += launch[scheduler.SKIPPED_WORDS]


def measure_launches(name):
    """The seconds and the number of parallel tasks of each launch of a step's closure."""
    model = NETWORKS[name].build()
    inputs, targets = NETWORKS[name].create_batches()[0]
    nn.closure(model, nn.ClassNLLCriterion(), inputs, targets)(model.getParameters()[0])
    (function,) = get_cache(model).functions.values()
    (compiled,) = function.get_compiled_graphs()
    launches = [launch for table in compiled._executor._tables for launch in iter_launches(table)]

    def time_launch(words):
        return time_call(lambda: pool.run(words, False))

    overhead = min(time_launch(b"") for _ in range(100))
    rounds = [[time_launch(launch.tobytes()) for launch in launches] for _ in range(ROUND_COUNT)]
    task_counts = [
        launch[scheduler.TASK_COUNT] if launch[scheduler.IS_PARALLEL] else 1 for launch in launches
    ]
    return np.maximum(np.min(rounds, 0) - overhead, 0), np.array(task_counts)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("networks", nargs="*", default=list(NETWORKS))
    parser.add_argument("--threads", type=int, default=16)
    options = parser.parse_args()
    threads = options.threads
    nn.setNumThreads(threads)
    columns = "serial, %", f"in 2 to {threads - 1} tasks, %", "modelled speedup"
    print_header(f"Division among {threads} threads", "", *columns)
    for name in options.networks:
        seconds, task_counts = measure_launches(name)
        total = seconds.sum()
        modelled = sum(
            time * math.ceil(count / threads) / count + BARRIER_SECONDS * (count > 1)
            for time, count in zip(seconds, task_counts, strict=True)
        )
        serial = seconds[task_counts == 1].sum()
        coarse = seconds[task_counts < threads].sum() - serial
        print_row(name, *(f"{100 * t / total:.1f}" for t in (serial, coarse)), total / modelled)


if __name__ == "__main__":
    main()
