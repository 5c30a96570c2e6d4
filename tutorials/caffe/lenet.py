"""Convert Fashion-MNIST from IDX to HDF5 with a list file, and run `nnmod train` on it."""

import argparse
import shutil
import subprocess
import sys
from pathlib import Path

from nnmod import data

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--images", type=Path, default="/usr/share/datasets/fashion-mnist")
parser.add_argument("--results", type=Path, default="results/lenet")
parser.add_argument(
    "--solver", type=Path, default=Path(__file__).with_name("lenet_solver.prototxt")
)
options = parser.parse_args()
if not options.images.is_dir():
    parser.error(
        f"{options.images} does not exist; pass the directory of the IDX files as --images"
    )
options.results.mkdir(parents=True, exist_ok=True)

for split, prefix in (("train", "train"), ("test", "t10k")):
    images = data.readIDX(options.images / f"{prefix}-images-idx3-ubyte.gz")
    labels = data.readIDX(options.images / f"{prefix}-labels-idx1-ubyte.gz")
    # HDF5Data applies no transform, so the images are stored scaled and as (N, C, H, W).
    data.store2hdf5(options.results / f"{split}.h5", images[:, None] / 255, labels)
    (options.results / f"{split}.txt").write_text(f"{split}.h5\n")

# Paths in a prototxt are relative to the working directory.
shutil.copy(Path(__file__).with_name("lenet.prototxt"), options.results)
command = [sys.executable, "-m", "nnmod", "train", "--solver", options.solver.absolute()]
sys.exit(subprocess.run(command, cwd=options.results, check=False).returncode)
