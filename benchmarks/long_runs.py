"""Step time and peak memory in each quarter of a long run."""

import functools

import numpy as np
from engines.nnmod_engine import create_training_step
from networks import NETWORKS
from timing import get_peak_megabytes, time_call


def measure_quarters(run_step, batches):
    """Yield milliseconds per step and peak megabytes after each quarter of `batches`."""

    def run_steps(indices):
        for index in indices:
            run_step(*batches[index])

    for indices in np.array_split(np.arange(len(batches)), 4):
        seconds = time_call(functools.partial(run_steps, indices))
        yield f"{1e3 * seconds / len(indices):.3f} ms, {get_peak_megabytes():.0f} MB"


def main():
    sizes = np.random.default_rng(0).permutation(1000) + 1
    images, labels = NETWORKS["lenet"].create_batches(1000)[0]
    sequences = np.random.default_rng(1).standard_normal((4, 1000, 32), np.float32)
    runs = {
        "100,000 steps": ("tiny-mlp", NETWORKS["tiny-mlp"].create_batches() * 25_000),
        "1,000 sequence lengths": ("lstm", [(sequences[:, :size], labels[:4]) for size in sizes]),
        "1,000 batch sizes": ("lenet", [(images[:size], labels[:size]) for size in sizes]),
    }
    for title, (name, batches) in runs.items():
        run_step = create_training_step(NETWORKS[name].build(), "closure", per_sample=False)
        run_step(*batches[0])
        cells = " | ".join(measure_quarters(run_step, batches))
        print(f"| {title} ({name}) | {cells} |", flush=True)


if __name__ == "__main__":
    main()
