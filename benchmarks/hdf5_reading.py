"""Shuffled HDF5 reading against a PyTorch DataLoader over h5py, and peak memory by dataset size.

    python benchmarks/hdf5_reading.py speed
    python benchmarks/hdf5_reading.py memory --megabytes 400 4000

The files are newly written to a temporary directory, so they are read from the page cache.
`memory` needs Linux.
"""

import argparse
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import h5py
import numpy as np
from timing import time_calls

from nnmod.data import HDF5Dataset, batches

SAMPLE_SHAPE = (1, 28, 28)
SAMPLE_BYTES = 4 * 28 * 28
SHARD_SIZE = 10_000
BATCH_SIZE = 64
LAYOUTS = {
    "contiguous": {},
    "chunked": {"chunks": (1000, *SAMPLE_SHAPE)},
    "gzip": {"chunks": (100, *SAMPLE_SHAPE), "compression": "gzip", "compression_opts": 1},
}


def write_shards(directory, count, layout):
    rng = np.random.default_rng(0)
    paths = []
    for start in range(0, count, SHARD_SIZE):
        size = min(SHARD_SIZE, count - start)
        # Half of the pixels are background, as in MNIST.
        pixels = rng.integers(-255, 256, (size, *SAMPLE_SHAPE), np.int16).clip(0)
        paths.append(Path(directory, f"{start}.h5"))
        with h5py.File(paths[-1], "w") as file:
            for name, values, options in [
                ("data", pixels.astype(np.float32) / 255, LAYOUTS[layout]),
                ("label", rng.integers(0, 10, size).astype(np.float32), {}),
            ]:
                extensible = {"maxshape": (None, *SAMPLE_SHAPE)} if options else {}
                file.create_dataset(name, data=values, **options, **extensible)
    return paths


class TorchDataset:
    """A map-style dataset that keeps its files and h5py datasets open in each worker."""

    def __init__(self, paths, count):
        self.paths = paths
        self.count = count
        self.shards = None

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        if self.shards is None:
            files = [h5py.File(path, "r") for path in self.paths]
            self.shards = [(file["data"], file["label"]) for file in files]
        shard, row = divmod(index, SHARD_SIZE)
        data, label = self.shards[shard]
        return data[row], label[row]


def run_nnmod_epoch(paths, prefetch=False):
    epoch = batches(HDF5Dataset(paths), BATCH_SIZE, shuffle=True, epoch=0, prefetch=prefetch)
    return sum(len(inputs) for inputs, _ in epoch)


def run_torch_epoch(paths, count, workers):
    from torch.utils.data import DataLoader

    loader = DataLoader(TorchDataset(paths, count), BATCH_SIZE, shuffle=True, num_workers=workers)
    return sum(len(inputs) for inputs, _ in loader)


def measure_best_rate(options, run_epoch, *arguments):
    """Samples per second in the fastest epoch. Each epoch reopens the files."""
    return options.samples / min(time_calls(lambda: run_epoch(*arguments), options.repeats))


def benchmark_speed(options):
    import torch.utils.data  # noqa: F401  (imported before timing starts)

    print("| Layout | nnmod, samples/s | PyTorch, 0 workers | PyTorch, 2 workers | Ratio |")
    print("|---|---|---|---|---|")
    for layout in options.layouts:
        with tempfile.TemporaryDirectory(dir=options.directory) as directory:
            paths = write_shards(directory, options.samples, layout)
            nnmod_rate = measure_best_rate(options, run_nnmod_epoch, paths)
            torch_rates = [
                measure_best_rate(options, run_torch_epoch, paths, options.samples, workers)
                for workers in (0, 2)
            ]
        rates = " | ".join(f"{rate:,.0f}" for rate in (nnmod_rate, *torch_rates))
        print(f"| {layout} | {rates} | {nnmod_rate / max(torch_rates):.1f} |")


def measure_peak_megabytes(paths):
    run_nnmod_epoch(paths, prefetch=True)
    # Unlike ru_maxrss, VmHWM is not inherited from the parent process.
    status = Path("/proc/self/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) * 1024 / 1e6


def benchmark_memory(options):
    print("| Layout | Dataset, MB | Peak memory, MB |")
    print("|---|---|---|")
    for layout in options.layouts:
        for megabytes in options.megabytes:
            with (
                tempfile.TemporaryDirectory(dir=options.directory) as directory,
                ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process,
            ):
                paths = write_shards(directory, megabytes * 10**6 // SAMPLE_BYTES, layout)
                peak = process.submit(measure_peak_megabytes, paths).result()
            print(f"| {layout} | {megabytes} | {peak:.0f} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(required=True)
    for name, run in (("speed", benchmark_speed), ("memory", benchmark_memory)):
        command = commands.add_parser(name)
        command.set_defaults(run=run)
        command.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=list(LAYOUTS))
        command.add_argument("--directory", help="parent of the temporary files")
    commands.choices["speed"].add_argument("--samples", type=int, default=60_000)
    commands.choices["speed"].add_argument("--repeats", type=int, default=3)
    commands.choices["memory"].add_argument("--megabytes", type=int, nargs="+", default=[400, 4000])
    options = parser.parse_args()
    options.run(options)
