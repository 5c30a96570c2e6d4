"""Print the tables of docs/performance.md. Needs the peer libraries and an idle machine."""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from networks import LARGE_NETWORKS, NETWORKS, STANDARD_NETWORKS
from timing import measure_interleaved, measure_median_seconds

BENCHMARK_DIRECTORY = Path(__file__).parent
NNMOD_ENGINES = ["nnmod:closure", "nnmod:by-hand"]
TORCH_ENGINES = ["torch:eager", "torch:channels-last"]
FIRST_STEP_CODE = "import probe; probe.create_workload('nnmod:closure', 'batch', 'lenet')()"
CHART_TITLES = {"batch": "nn.closure", "sample": "Per-sample loop"}
ROUND_COUNT = 5
IDLE_SECONDS = 0.1  # lets the previous engine's threads stop spinning


def run_python(*arguments, **environment):
    """The standard output of a Python subprocess."""
    return subprocess.check_output(
        [sys.executable, *map(str, arguments)],
        cwd=BENCHMARK_DIRECTORY,
        env=os.environ | environment,
        text=True,
    )


@contextlib.contextmanager
def start_probe(engine, *case, **environment):
    """A function that times one round in a new process: milliseconds and peak megabytes."""
    if engine.startswith("torch"):
        environment["OMP_PROC_BIND"] = "true"  # PyTorch's fastest setting
    command = [sys.executable, "probe.py", engine, *map(str, case)]
    options = {"cwd": BENCHMARK_DIRECTORY, "env": os.environ | environment, "text": True}
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, **options
    ) as probe:

        def measure_round():
            time.sleep(IDLE_SECONDS)
            print(file=probe.stdin, flush=True)
            return json.loads(probe.stdout.readline())

        yield measure_round


def run_probe(engine, *case, **environment):
    """The median milliseconds per call and the peak megabytes of one engine alone."""
    with start_probe(engine, *case, **environment) as measure_round:
        return statistics.median_low(tuple(measure_round()) for _ in range(ROUND_COUNT))


def measure_engines(engines, case, round_count):
    """Each engine's median milliseconds, over rounds in which the engines take turns."""
    with contextlib.ExitStack() as stack:
        probes = [stack.enter_context(start_probe(engine, *case)) for engine in engines]
        for measure_round in probes:  # waits until all have compiled
            measure_round()
        return measure_interleaved(lambda measure_round: measure_round()[0], probes, round_count)


def print_row(*cells):
    texts = (f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in cells)
    print("|", " | ".join(texts), "|", flush=True)


def print_header(title, *columns):
    print(f"\n### {title}\n")
    print_row(*columns)
    print_row(*["---"] * len(columns))


def compare_engines(title, engines, peers, cases, round_count):
    """Print a table of milliseconds. Returns the first engine's speedup over the fastest peer."""
    print_header(title, "", *engines, *peers, *(f"ratio, {engine}" for engine in engines))
    ratios = {}
    for case in cases:
        times = measure_engines(engines + peers, case, round_count)
        best_peer_time = min(times[len(engines) :])
        ratios[case] = [best_peer_time / milliseconds for milliseconds in times[: len(engines)]]
        print_row(" ".join(map(str, filter(None, case[1:]))), *times, *ratios[case])
    means = map(statistics.geometric_mean, zip(*ratios.values(), strict=True))
    print_row("geometric mean", *[""] * len(engines + peers), *means)
    return {case[1]: ratios[case][0] for case in cases}


def select_standard_networks(names):
    return [name for name in STANDARD_NETWORKS if name in names]


def benchmark_batch_step(names, round_count):
    peers = [*TORCH_ENGINES, "torch:compiled", "jax"]
    cases = [("batch", name) for name in select_standard_networks(names)]
    return compare_engines("A step on a batch", NNMOD_ENGINES, peers, cases, round_count)


def benchmark_sample_loop(names, round_count):
    names = set(names) - {"resnet", "mobilenet"}  # batch normalization needs a batch
    cases = [("sample", name) for name in select_standard_networks(names)]
    return compare_engines(
        "The per-sample loop", ["nnmod:by-hand"], ["torch:eager", "jax"], cases, round_count
    )


def benchmark_inference(names, round_count):
    peers = ["onnxruntime", "openvino"]
    engines = ["nnmod:session", "nnmod:forward"]
    for title, batch_size in ("one sample", 1), ("a batch", 0):
        cases = [("inference", name, batch_size) for name in select_standard_networks(names)]
        compare_engines(f"Inference on {title}", engines, peers, cases, round_count)


def benchmark_optimizers(names, round_count):
    methods = "sgd", "adam", "lbfgs"
    cases = [("optimizer", method, size) for method in methods for size in (1000, 10_000_000)]
    compare_engines("Optimizers alone", ["nnmod"], ["torch"], cases, round_count)


def benchmark_large_networks(names, round_count):
    engines = NNMOD_ENGINES + TORCH_ENGINES
    print_header("Larger networks", "", *engines)
    for name in (name for name in LARGE_NETWORKS if name in names):
        results = (run_probe(engine, "batch", name) for engine in engines)
        print_row(name, *("{:.0f} ms, {:.0f} MB".format(*result) for result in results))


def benchmark_conditions(names, round_count):
    columns = "idle", "one thread", "beside a busy process", "gModule / Sequential"
    print_header("Under other conditions", "", *columns)
    for name in select_standard_networks(names):
        times = measure_engines(["nnmod:closure"], ("batch", name), round_count)
        times.append(run_probe("nnmod:closure", "batch", name, OMP_NUM_THREADS="1")[0])
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy_process:
            try:
                times.append(run_probe("nnmod:closure", "batch", name)[0])
            finally:
                busy_process.kill()
        ratio = run_python("-c", f"import probe; print(probe.measure_gmodule_ratio({name!r}))")
        print_row(name, *times, float(ratio))


def benchmark_startup(names, round_count):
    def time_script(code, count, **environment):
        return measure_median_seconds(lambda: run_python("-c", code, **environment), 0, count)

    print_header("Starting", "", "seconds")
    print_row("import nnmod", time_script("import nnmod", 9))
    with tempfile.TemporaryDirectory() as cache_directory:
        for label, count in ("compiling", 1), ("cached", 9):
            seconds = time_script(FIRST_STEP_CODE, count, NUMBA_CACHE_DIR=cache_directory)
            print_row(f"and one LeNet step, {label}", seconds)


def benchmark_long_runs(names, round_count):
    print_header("Long runs", "", "first quarter", "second", "third", "last")
    print(run_python("long_runs.py"), end="")


SECTIONS = {
    "batch": benchmark_batch_step,
    "sample": benchmark_sample_loop,
    "inference": benchmark_inference,
    "optimizers": benchmark_optimizers,
    "large": benchmark_large_networks,
    "conditions": benchmark_conditions,
    "startup": benchmark_startup,
    "long-runs": benchmark_long_runs,
}


def save_chart(ratios_by_title, path):
    from matplotlib.figure import Figure

    figure = Figure((7, 3), layout="constrained")
    panels = figure.subplots(1, len(ratios_by_title), squeeze=False)[0]
    for axes, (title, ratios) in zip(panels, ratios_by_title.items(), strict=True):
        axes.bar_label(axes.barh(list(ratios), list(ratios.values())), fmt="%.1f", padding=2)
        axes.axvline(1, color="black", linewidth=1)
        axes.set(title=title, xlabel="speedup over the fastest peer", xmargin=0.15)
        axes.invert_yaxis()
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=list(NETWORKS))
    parser.add_argument("--chart", type=Path, help="save a chart of the training ratios here")
    parser.add_argument("--rounds", type=int, default=ROUND_COUNT, help="rounds of each engine")
    options = parser.parse_args()
    results = {name: SECTIONS[name](options.networks, options.rounds) for name in options.only}
    ratios = {title: results[name] for name, title in CHART_TITLES.items() if name in results}
    if options.chart and ratios:
        save_chart(ratios, options.chart)


if __name__ == "__main__":
    main()
