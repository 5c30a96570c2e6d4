"""Multi-label classification: predict which digits occur in an image of three."""

import argparse
import os
import shutil
from pathlib import Path

import numpy as np

from nnmod import caffe, data

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--results", type=Path, default="results/tags")
options = parser.parse_args()
script_directory = Path(__file__).absolute().parent
options.results.mkdir(parents=True, exist_ok=True)
os.chdir(options.results)  # paths in a prototxt are relative to the working directory
shutil.copy(script_directory / "tags.prototxt", ".")


def create_samples(digits, count):
    """`count` images of shape (1, 8, 24), each with ten labels: 1 if that digit occurs."""
    indices = np.random.default_rng(0).integers(len(digits), size=(3, count))
    images = np.concatenate(digits.inputs[indices], axis=-1)
    return images, np.eye(10)[digits.targets[indices]].max(axis=0)


train, test, _ = data.loadImages("digits")
images, tags = create_samples(test, 1000)
data.store2hdf5("train.h5", *create_samples(train, 10_000))
data.store2hdf5("test.h5", images, tags)
for split in ("train", "test"):
    Path(f"{split}.txt").write_text(f"{split}.h5\n")

solver = caffe.get_solver(script_directory / "tags_solver.prototxt")
solver.solve()

net = caffe.load_net("tags.prototxt", f"tags_iter_{solver.iter}.caffemodel", stages=["deploy"])
correct = (net.forward(images) > 0.5) == tags
print(
    f"{correct.mean():.1%} of labels are correct; all ten in {correct.all(1).mean():.1%} of images"
)
