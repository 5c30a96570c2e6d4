import gzip
import hashlib
import struct
import tarfile
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest
import scipy.io
from numpy.testing import assert_array_equal

from nnmod.data import download, image_sets, loadImages


def encode_idx(array, code=8):
    sizes = struct.pack(f">{array.ndim}I", *array.shape)
    return bytes([0, 0, code, array.ndim]) + sizes + array.tobytes()


def generate_pixels(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


def write_mnist(directory):
    for part in ("train", "t10k"):
        (directory / f"{part}-images-idx3-ubyte.gz").write_bytes(
            gzip.compress(encode_idx(generate_pixels(2, 4, 5)))
        )
        (directory / f"{part}-labels-idx1-ubyte.gz").write_bytes(
            gzip.compress(encode_idx(np.uint8([7, 0])))
        )


def test_digits_split_is_fixed_and_disjoint():
    train, test, classes = loadImages("digits")
    assert (train.inputs.shape, test.inputs.shape) == ((1437, 1, 8, 8), (360, 1, 8, 8))
    assert (train.inputs.dtype, train.targets.dtype) == (np.float32, np.int64)
    assert (train.inputs.min(), train.inputs.max(), len(classes)) == (0, 1, 10)
    assert not {x.tobytes() for x in train.inputs} & {x.tobytes() for x in test.inputs}
    assert_array_equal(loadImages("digits")[1].inputs, test.inputs)


def test_image_sets_load_from_directory(tmp_path):
    write_mnist(tmp_path)
    train, _, classes = loadImages("fashion-mnist", tmp_path)
    np.testing.assert_allclose(train.inputs[:, 0], generate_pixels(2, 4, 5) / 255, rtol=1e-7)
    assert classes[train.targets[0]] == "Sneaker"
    for part, label in (("train", 10), ("test", 4)):
        scipy.io.savemat(
            tmp_path / f"{part}_32x32.mat", {"X": generate_pixels(32, 32, 3), "y": label}
        )
    assert [part.targets[0] for part in loadImages("svhn", tmp_path)[:2]] == [0, 4]


def test_cifar10_from_files_or_archive(tmp_path):
    files = tmp_path / "cifar-10-batches-bin"
    archive_directory = tmp_path / "archive_directory"
    files.mkdir()
    archive_directory.mkdir()
    for label, name in enumerate([*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"]):
        (files / f"{name}.bin").write_bytes(bytes([label]) + b"\xff" * 3072)
    with tarfile.open(archive_directory / "cifar-10-binary.tar.gz", "w:gz") as archive:
        archive.add(files, files.name)
    for directory in (tmp_path, files, archive_directory):
        train, test, _ = loadImages("cifar10", directory)
        assert (train.targets.tolist(), test.targets.tolist()) == ([0, 1, 2, 3, 4], [5])
        assert (test.inputs == 1).all()


def test_invalid_name_or_directory_raises(tmp_path):
    with pytest.raises(ValueError, match="choose from digits, mnist"):
        loadImages("imagenet")
    with pytest.raises(ValueError, match="folder must be None"):
        loadImages("digits", tmp_path)
    with pytest.raises(FileNotFoundError, match="contains no train-images-idx3-ubyte"):
        loadImages("mnist", tmp_path)


@pytest.fixture
def server_directory(tmp_path, monkeypatch):
    """The directory from which a loopback server serves "mnist"."""
    directory = tmp_path / "public"
    directory.mkdir()
    write_mnist(directory)
    server = HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=directory))
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    image_set = image_sets.IMAGE_SETS["mnist"]._replace(
        base_url=f"http://127.0.0.1:{server.server_port}/",
        checksums={p.name: hashlib.md5(p.read_bytes()).hexdigest() for p in directory.iterdir()},
    )
    monkeypatch.setitem(image_sets.IMAGE_SETS, "mnist", image_set)
    monkeypatch.setenv("NNMOD_DATA", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    yield directory
    server.shutdown()
    server.server_close()


def test_download_is_cached_and_damaged_copy_is_replaced(server_directory, tmp_path):
    assert loadImages("mnist")[0].targets.tolist() == [7, 0]
    (tmp_path / "cache/mnist/train-labels-idx1-ubyte.gz").write_bytes(b"damaged")
    for path in server_directory.glob("*images*"):
        path.unlink()
    assert loadImages("mnist")[0].targets.tolist() == [7, 0]


@pytest.mark.parametrize("fault", ["checksum", "404", "more than"])
def test_failed_download_leaves_no_file(server_directory, tmp_path, monkeypatch, fault):
    for path in server_directory.iterdir():
        if fault == "404":
            path.unlink()
        else:
            path.write_bytes(b"other content")
    if fault == "more than":
        monkeypatch.setattr(download, "MAX_BYTES", 5)
    with pytest.raises(OSError, match=f"could not download.*{fault}"):
        loadImages("mnist")
    assert not list((tmp_path / "cache/mnist").iterdir())
