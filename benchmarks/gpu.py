"""Time a training step on the GPU. Needs CuPy and the CUDA builds of torch and jax."""

import argparse
import json
import statistics

from engines import import_engine
from networks import NETWORKS, STANDARD_NETWORKS
from run import NNMOD_ENGINES, print_header, print_row, run_python
from timing import measure_median_seconds, time_call

PEER_ENGINES = ["torch:eager", "torch:compiled", "torch:graph", "jax"]
MIN_STEP_COUNT = 8
ROUND_COUNT = 5
ROUND_SECONDS = 0.05


def measure_step_microseconds(engine, network_name):
    """The median over ROUND_COUNT rounds, with the batches already on the device."""
    module, variant = import_engine(engine)
    network = NETWORKS[network_name]
    run_step, batches, synchronize = module.create_gpu_training_step(
        network.build(), variant, network.create_batches()
    )

    def run_round(step_count=MIN_STEP_COUNT):
        for index in range(step_count):
            run_step(*batches[index % len(batches)])
        synchronize()

    run_round()  # compiles and captures
    step_seconds = time_call(run_round) / MIN_STEP_COUNT
    step_count = max(MIN_STEP_COUNT, round(ROUND_SECONDS / step_seconds))
    seconds = measure_median_seconds(lambda: run_round(step_count), min_count=ROUND_COUNT)
    return 1e6 * seconds / step_count


def measure_in_subprocess(engine, network_names):
    output = run_python("gpu.py", "--engine", engine, "--networks", *network_names)
    return json.loads(output.splitlines()[-1])


def print_comparison(peers, network_names):
    """Print the step times, and the fastest peer's time divided by that of `nn.closure`."""
    engines = NNMOD_ENGINES + peers
    times_by_engine = [measure_in_subprocess(engine, network_names) for engine in engines]
    print_header("Microseconds for a step on the GPU", "", *engines, "ratio")
    ratios = []
    for name, *times in zip(network_names, *times_by_engine, strict=True):
        ratios.append(min(times[len(NNMOD_ENGINES) :]) / times[0])
        print_row(name, *map(round, times), ratios[-1])
    print_row("geometric mean", *[""] * len(engines), statistics.geometric_mean(ratios))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--networks", nargs="+", choices=NETWORKS, default=[*STANDARD_NETWORKS, "resnet-18"]
    )
    parser.add_argument("--peers", nargs="+", choices=PEER_ENGINES, default=PEER_ENGINES)
    parser.add_argument("--engine", help="time only this engine, and print JSON")
    options = parser.parse_args()
    if options.engine:
        times = [measure_step_microseconds(options.engine, name) for name in options.networks]
        print(json.dumps(times))
    else:
        print_comparison(options.peers, options.networks)


if __name__ == "__main__":
    main()
