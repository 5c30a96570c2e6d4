"""The timing loop and the memory measurement that all benchmarks share."""

import resource
import statistics
import sys
import time


def time_call(function):
    """The wall-clock seconds of one call."""
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def time_calls(function, min_count, min_seconds=0.0):
    """The seconds of each call. Repeats until both `min_count` and `min_seconds` are reached."""
    durations = []
    deadline = time.perf_counter() + min_seconds
    while len(durations) < min_count or time.perf_counter() < deadline:
        durations.append(time_call(function))
    return durations


def measure_median_seconds(function, min_seconds=0.0, min_count=3):
    return statistics.median(time_calls(function, min_count, min_seconds))


def measure_interleaved(measure, subjects, round_count):
    """The median of `measure(subject)` per subject. Interleaving cancels the machine's drift."""
    rounds = [[measure(subject) for subject in subjects] for _ in range(round_count)]
    return [statistics.median(values) for values in zip(*rounds, strict=True)]


def get_peak_megabytes():
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / (2**20 if sys.platform == "darwin" else 2**10)
