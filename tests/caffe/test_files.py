"""Reading and writing weights, solver states and blobs, including damaged files."""

import struct
from pathlib import Path

import h5py
import numpy as np
import pytest
from prototxt_writer import format_layer

from nnmod import caffe
from nnmod.caffe import files
from nnmod.caffe.files import binary
from nnmod.caffe.weights import export_layers

NET = """
layer {{ name: "{first}" type: "InnerProduct" bottom: "x" top: "h" param {{ name: "tied" }}
  inner_product_param {{ num_output: {size} weight_filler {{ type: "gaussian" }} }} }}
layer {{ name: "b" type: "InnerProduct" bottom: "h" top: "y" param {{ name: "tied" }}
  inner_product_param {{ num_output: 3 transpose: true bias_filler {{ type: "gaussian" }} }} }}
"""


@pytest.fixture
def load_tied_net(load_text):
    def build(first="a/1", size=2, **options):
        return load_text(NET.format(first=first, size=size), {"x": (1, 3)}, **options)

    return build


@pytest.mark.parametrize("name", ["w.caffemodel", "w.caffemodel.h5"])
def test_weights_round_trip(load_tied_net, name):
    net = load_tied_net()
    net.getParameters()
    net.save(name, diff=True)
    np.testing.assert_equal(load_tied_net(weights=name).params, net.params)


def test_missing_and_mismatched_weights_are_reported(load_tied_net):
    load_tied_net().save("w.caffemodel")
    with pytest.raises(ValueError, match=r"no weights for \['c'\].*\['a/1'\] are unused.*partial"):
        load_tied_net("c", weights="w.caffemodel")
    assert load_tied_net("c").copy_from("w.caffemodel", partial=True) == ["c"]
    net = load_tied_net(size=4)
    before = net.getParameters()[0].copy()
    with pytest.raises(ValueError, match=r"'a/1': the file has the shape \(2, 3\).*\(4, 3\).*'b'"):
        net.copy_from("w.caffemodel", partial=True)
    np.testing.assert_equal(net.getParameters()[0], before)


def test_blob_wire_format():
    shape = b"\x3a\x03\x0a\x01\x02"
    numbers = [struct.pack("<f", value) for value in (1.5, -2)]
    caffe.write_blob("b", np.array([1.5, -2]))
    assert Path("b").read_bytes() == b"\x2a\x08" + b"".join(numbers) + shape
    for keys in ([b"\x2d", b"\x2d"], [b"\x2a\x04", b"\x2a\x04"]):
        Path("b").write_bytes(shape + b"".join(map(bytes.__add__, keys, numbers)))
        assert caffe.read_blob("b").tolist() == [1.5, -2]


def test_oversized_declared_shape_is_rejected_without_allocation():
    Path("b").write_bytes(b"\x3a\x0a\x0a\x08" + b"\xff" * 7 + b"\x7f")
    with pytest.raises(ValueError, match="holds 0 numbers"):
        caffe.read_blob("b")
    with h5py.File("w.h5", "w") as file:
        file.create_dataset("data/a/0", (2**20, 2**20), "f4", chunks=(16, 16))
    with pytest.raises(ValueError, match="far beyond the file's"):
        files.read_weights("w.h5")


def test_hdf5_external_storage_is_rejected():
    Path("secret").write_bytes(bytes(8))
    with h5py.File("w.h5", "w") as file:
        file.create_dataset("data/a/0", (2,), "f4", external=[("secret", 0, 8)])
    with pytest.raises(ValueError, match="expected a dataset of numbers"):
        files.read_weights("w.h5")


def test_damaged_weights_load_or_raise_value_error(load_tied_net):
    net = load_tied_net()
    net.save("w.caffemodel")
    content = Path("w.caffemodel").read_bytes()
    random = np.random.default_rng(0)
    error_count = 0
    for length in range(len(content)):
        Path("truncated").write_bytes(content[:length])
        with pytest.raises(ValueError, match=r"^truncated: "):
            net.copy_from("truncated")
        changed = bytearray(content)
        changed[length] = random.integers(256)
        Path("changed").write_bytes(changed)
        try:
            net.copy_from("changed")
        except ValueError as error:
            error_count += str(error).startswith("changed: ")
    assert error_count > 10


def test_wrong_file_type_is_explained(solver_files):
    solver = caffe.get_solver("adam.prototxt")
    stem = "snapshots/resume_sgd_multistep_iter_8"
    for call, path, message in [
        (solver.restore, f"{stem}.caffemodel", "not a solver's state.*--weights"),
        (solver.restore, f"{stem}.solverstate", "another net or type of solver"),
        (solver.copy_from, f"{stem}.solverstate", "solver's state.*--snapshot"),
        (solver.copy_from, "data/test_0.h5", "holds no Caffe layers"),
        (solver.copy_from, "adam.prototxt", "not a binary Caffe"),
        (caffe.load_net, f"{stem}.caffemodel", "not a prototxt"),
        (caffe.load_net, "adam.prototxt", "read as a net's definition"),
    ]:
        with pytest.raises(ValueError, match=f"{path}.*{message}"):
            call(path)


def test_binary_file_over_2_gb_is_not_written():
    array = np.broadcast_to(np.float32(0), (2**29,))
    layer = files.StoredLayer("a", "InnerProduct", ["a"], [array], [], [True])
    for write in (
        lambda: caffe.write_blob("output", array),
        lambda: files.write_weights("output", "net", [layer]),
        lambda: files.write_state("output", files.SolverState(0, "", [array], 0)),
    ):
        with pytest.raises(ValueError, match=r"cannot write output: .* limited to 2 GB"):
            write()
    assert not list(Path().iterdir())


def test_size_estimate_is_an_upper_bound(load_tied_net):
    net = load_tied_net()
    net.save("w.caffemodel", diff=True)
    estimate = binary.estimate_weights_size(net.name, export_layers(net, True))
    assert Path("w.caffemodel").stat().st_size <= estimate


@pytest.mark.parametrize("name", ["/a", "a/", "a//c", "./a", "b/1"])
def test_hdf5_rejects_layer_names_that_would_not_round_trip(load_tied_net, name):
    with pytest.raises(ValueError, match="cannot be stored as HDF5"):
        load_tied_net(name).save("w.caffemodel.h5")
    assert not Path("w.caffemodel.h5").exists()


def test_damaged_hdf5_error_names_the_file(load_tied_net):
    net = load_tied_net()
    path = Path("w.caffemodel.h5")
    net.save(path)
    before, _, after = path.read_bytes().rpartition(b"TREE")  # the signature of a B-tree node
    path.write_bytes(before + bytes(4) + after)
    with pytest.raises((OSError, ValueError), match=r"w\.caffemodel\.h5"):
        net.copy_from(path)


def encode_field(number, payload):
    """A length-delimited protobuf field, for a number below 2048 and fewer than 128 bytes."""
    key = number << 3 | 2
    return (
        bytes([key & 127 | 128, key >> 7, len(payload)] if key > 127 else [key, len(payload)])
        + payload
    )


@pytest.mark.parametrize(("type_number", "dtype"), [(0, "<f8"), (1, "<f4"), (2, "<f2")])
def test_raw_data_is_read_and_fork_options_are_skipped(load_text, type_number, dtype):
    values = np.array([0.5, -2, 3], dtype)
    blob = encode_field(7, encode_field(1, b"\3")) + bytes([10 << 3, type_number])
    layer = encode_field(1, b"y") + encode_field(7, blob + encode_field(12, values.tobytes()))
    layer += encode_field(144, b"\xff")  # a fork's field with the number of crop_param
    Path("raw.caffemodel").write_bytes(encode_field(100, layer))
    net = load_text(format_layer("Scale"), {"x": (1, 3)}, weights="raw.caffemodel")
    assert net.params["y"][0].tolist() == [0.5, -2, 3]
