"""An epoch of `fit` and of `Model.train` on LeNet, against the bare closure loop.

    python benchmarks/trainer.py --folder /usr/share/datasets/fashion-mnist

Without `--folder` the images are random, in Fashion-MNIST's shape. The trainers are interleaved
after one warm-up round, and each time includes the call's setup. The HDF5 shards are freshly
written, so they are read from the page cache.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from engines import LEARNING_RATE, MOMENTUM, WEIGHT_DECAY
from timing import measure_interleaved, time_call

import nnmod as nn
import optim
from nnmod import data, train


def build_lenet():
    nn.manualSeed(0)
    return nn.Sequential(
        nn.SpatialConvolution(1, 20, 5, 5),
        nn.SpatialMaxPooling(2, 2),
        nn.SpatialConvolution(20, 50, 5, 5),
        nn.SpatialMaxPooling(2, 2),
        nn.View(800),
        nn.Linear(800, 500),
        nn.ReLU(),
        nn.Linear(500, 10),
    )


def run_closure_loop(model, criterion, inputs, labels, batch_size):
    parameters = model.getParameters()[0]
    order = data.epochOrder(len(inputs))
    config = {
        "learningRate": LEARNING_RATE,
        "momentum": MOMENTUM,
        "dampening": 0,
        "weightDecay": WEIGHT_DECAY,
    }
    for start in range(0, len(order), batch_size):
        rows = order[start : start + batch_size]
        optim.sgd(nn.closure(model, criterion, inputs[rows], labels[rows]), parameters, config)


def load_images(directory, count):
    if directory:
        dataset = data.loadImages("fashion-mnist", directory)[0]
        return dataset.inputs[:count], dataset.targets[:count]
    random = np.random.default_rng(0)
    return random.random((count, 1, 28, 28), np.float32), random.integers(0, 10, count)


def time_epoch(train_model):
    model = build_lenet()
    return time_call(lambda: train_model(model))


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--folder", help="where Fashion-MNIST's IDX files are")
    parser.add_argument("--samples", type=int, default=60_000)
    parser.add_argument("--batch", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    dataset = load_images(arguments.folder, arguments.samples)
    criterion = nn.CrossEntropyCriterion()
    options = {"numEpochs": 1, "batchSize": arguments.batch, "learningRate": LEARNING_RATE}
    options |= {"momentum": MOMENTUM, "weightDecay": WEIGHT_DECAY}
    with tempfile.TemporaryDirectory() as directory:
        shards = Path(directory, "train.txt")
        data.storeShards(shards, data.ArrayDataset(*dataset), max(1, len(dataset[0]) // 6))
        trainers = {
            "closure loop": lambda model: run_closure_loop(
                model, criterion, *dataset, arguments.batch
            ),
            "fit, from memory": lambda model: train.fit(model, criterion, dataset, **options),
            "fit, from HDF5": lambda model: train.fit(model, criterion, shards, **options),
            "Model.train": lambda model: train.Model(model, criterion, **options).train(*dataset),
        }
        measure_interleaved(time_epoch, trainers.values(), 1)  # warms up
        seconds = measure_interleaved(time_epoch, trainers.values(), arguments.rounds)
    medians = dict(zip(trainers, seconds, strict=True))
    print(f"{len(dataset[0])} samples, batches of {arguments.batch}, {nn.getNumThreads()} threads")
    for name, median in medians.items():
        print(f"{name:18}{median:8.3f} s{median / medians['closure loop']:7.2f} x")


if __name__ == "__main__":
    main()
