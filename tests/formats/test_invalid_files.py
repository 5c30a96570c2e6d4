"""An invalid file raises ValueError with its name and the cause, in bounded time and memory."""

import functools
import json
import pickle
import struct
import sys
import tracemalloc
import zlib

import h5py
import numpy as np
import pytest
from torch7_cases import REFERENCE_DIRECTORY, load_cases
from torch7_writer import Lua, Sizes, serialize

import nnmod as nn
from nnmod.formats.torch7.parser import LuaObject, LuaTable, Parser
from nnmod.formats.torch7.streams import BinaryStream


@pytest.fixture
def path(tmp_path):
    return tmp_path / "invalid.bin"


def assert_rejected(path, cause, content=None):
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(ValueError, match=f"(?s)invalid.bin.*{cause}"):
        nn.load(path)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (pickle.dumps([1]), "pickle"),
        (b"PK\x03\x04....", "zip archive"),
        (zlib.compress(b"x", wbits=31), "unpack it first"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"\n<!DOCTYPE html>", "web page"),
        (b'# LeNet\r\nname: "LeNet"\r\n', "Caffe prototxt"),
        (b"\n\x05LeNet\xa2\x06\x10", "Caffe model"),
        (b"\x00\x00\x00\x04\x00\x00\x00\x01", "big-endian"),
        (b"hello", "at byte 0 it has b'hello'"),
        (bytes(100), "at byte 4.*another kind of file"),
        (b"1\n2\n3\n", "another kind of file"),
    ],
)
def test_error_names_the_likely_format(path, content, cause):
    assert_rejected(path, cause, content)


def test_matlab_file_without_a_network_loads_as_data(path):
    pytest.importorskip("scipy.io").savemat(path, {"x": 3.0})
    assert nn.load(path)["x"] == 3


# nnmod's own format


def save_model(path):
    nn.save(path, nn.Sequential(nn.Linear(3, 2), nn.Tanh()))


def edit_description(path, change):
    with h5py.File(path, "r+") as file:
        description = json.loads(file["description"][()].tobytes())
        text = change(description)
        text = text if isinstance(text, bytes) else json.dumps(description).encode()
        del file["description"]
        file["description"] = np.frombuffer(text, np.uint8)
        file["description"].attrs["crc32"] = zlib.crc32(text)


def test_foreign_hdf5_file_and_newer_version_are_rejected(path):
    save_model(path)
    with h5py.File(path, "r+") as file:
        file.attrs["nnmod_version"] = 2
    assert_rejected(path, "version 2.*newer nnmod")
    nn.data.store2hdf5(path, np.ones((2, 2)), np.ones(2))
    assert_rejected(path, r"nn.save did not write \(it holds \['data', 'label'\]")


def test_truncation_or_bit_flip_is_detected_or_harmless(path):
    save_model(path)
    content = path.read_bytes()
    expected = nn.load(path).getParameters()[0]
    for length in range(8, len(content), 97):
        assert_rejected(path, "truncated", content[:length])
    for position in [*range(0, len(content), 23), len(content) - 1]:
        damaged = bytearray(content)
        damaged[position] ^= 0x10
        path.write_bytes(damaged)
        try:
            assert (nn.load(path).getParameters()[0] == expected).all()
        except ValueError as error:
            assert "invalid.bin" in str(error)


@pytest.mark.parametrize("kind", ["link", "external", "virtual", "unwritten"])
def test_dataset_outside_the_file_is_rejected(path, kind):
    other = str(path.with_name("other.h5"))
    save_model(path)
    save_model(other)
    with h5py.File(path, "r+") as file:
        del file["float32"]
        if kind == "link":
            file["float32"] = h5py.ExternalLink(other, "float32")
        elif kind == "virtual":
            layout = h5py.VirtualLayout((8,), "f4")
            layout[:] = h5py.VirtualSource(other, "float32", (8,))
            file.create_virtual_dataset("float32", layout)
        else:
            external = [(other, 0, 32)] if kind == "external" else None
            file.create_dataset("float32", (8,), "f4", external=external)
    assert_rejected(path, "'float32' is (a link|not plain)")


@pytest.mark.parametrize("name", ["forward", "updateOutput", "__class__", "_cache", "_builtin"])
def test_file_cannot_replace_methods(path, name):
    save_model(path)
    edit_description(path, lambda d: d["components"][1]["attributes"].update({name: None}))
    assert_rejected(path, f"would replace Tanh.{name}")


def test_unknown_classes_are_listed_and_never_imported(path):
    def rename(description):
        description["components"][0]["class"] = "tabnanny:NannyNag"
        description["components"][1]["class"] = "builtins:dict"

    save_model(path)
    edit_description(path, rename)
    assert_rejected(path, "not defined: tabnanny.NannyNag, builtins.dict")
    assert "tabnanny" not in sys.modules


def append_nested_containers(description, levels, width):
    for number in range(2, 2 + levels):
        modules = [{"component": number}] * width
        description["components"].append(
            {"class": "nnmod:Sequential", "attributes": {"modules": modules}}
        )


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda d: d["blocks"][0].update(size=10**12), "describes 1000000000002 float32"),
        (lambda d: d["blocks"][-1].update(size=10**12), "bytes of gradients"),
        (lambda d: d["blocks"][0].update(dtype="object"), "damaged"),
        (lambda d: d["arrays"].append([0, 5, [2]]), "does not fit"),
        (lambda d: d["arrays"].append([0, 0, [2], [-1]]), "does not fit"),
        (lambda d: d["arrays"].append([0, 0, [10**9], [0]]), "larger than its block"),
        (lambda d: d.update(value={"eval": "1"}), "damaged"),
        (lambda d: b"[" * 100_000, "nested more than"),
        (lambda d: append_nested_containers(d, 150, 1), "nested more than"),
        (lambda d: append_nested_containers(d, 60, 2), "unfolds to more than"),
    ],
)
def test_malformed_description_is_rejected(path, change, cause):
    save_model(path)
    edit_description(path, change)
    assert_rejected(path, cause)


# Torch7


@pytest.mark.parametrize("name", ["mlp_float", "mlp_ascii", "function_field"])
def test_truncated_torch7_file_error_has_the_offset(path, name):
    content = (REFERENCE_DIRECTORY / f"t7/{name}.t7").read_bytes()
    for length in range(4, len(content) - 2, 13):
        assert_rejected(path, r"Torch7 file \((binary|ASCII)\): at byte \d+", content[:length])


EMPTY_TENSOR = np.empty(0, np.float32)


@pytest.mark.parametrize("options", [{}, {"long": "i"}, {"ascii": True}], ids=str)
@pytest.mark.parametrize(
    "value",
    [
        Lua("nn.Sequential", output=EMPTY_TENSOR, modules=[Lua("nn.Tanh")]),
        Lua("nn.Sequential", modules=[Lua("nn.Tanh")], output=EMPTY_TENSOR),
        {"size": Sizes([2, 3]), "rate": 0.125},
        {"size": Sizes([0, 0]), "name": "net"},
        Sizes([2, 3]),
        np.float32([1.5, 2.25]),
    ],
)
def test_torch7_file_truncated_at_any_byte_is_rejected(path, value, options):
    content = serialize(value, **options)
    for length in range(len(content)):
        assert_rejected(path, "", content[:length])
    # With 4-byte longs and no tensor data, a complete file can equal a truncated 8-byte one.
    if "long" not in options:
        path.write_bytes(content)
        nn.load(path)


def test_file_with_4_byte_longs_and_only_empty_tensors_loads(path):
    model = Lua("nn.Sequential", output=EMPTY_TENSOR, modules=[Lua("nn.Tanh")])
    path.write_bytes(serialize(model, long="i"))
    assert len(nn.load(path)) == 1


def test_control_characters_in_names_are_escaped(path):
    save_model(path)
    edit_description(path, lambda d: d["components"][0].update({"class": "red\x1b[31m:A\nB"}))
    assert_rejected(path, r"red\\x1b\[31m\.A\\nB")


def test_all_unsupported_layers_are_listed(path):
    inner = Lua("nn.Sequencer", modules=[Lua("nn.LSTM"), Lua("nn.Tanh"), Lua("nn.LSTM")])
    model = Lua("nn.Sequential", modules=[inner, Lua("my.Layer", gradInput=np.ones(1))])
    listing = (
        r"nn.Sequencer \(at byte \d+\), nn.LSTM \(at byte \d+\), my.Layer \(at byte \d+\)\. Add"
    )
    assert_rejected(path, f"unsupported layers: {listing}", serialize(model))


HUGE_CONVOLUTION = {
    "nInputPlane": 10**5,
    "nOutputPlane": 10**5,
    "kW": 1,
    "kH": 1,
    "weight": np.ones(4),
}


def wrap_in_containers(inner, levels, width=1):
    return functools.reduce(
        lambda module, _: Lua("nn.Sequential", modules=[module] * width), range(levels), inner
    )


def create_circular_model():
    model = Lua("nn.Sequential", modules=[])
    model.fields["modules"].append(model)
    return model


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (wrap_in_containers(Lua("nn.Dropout", p=2), 2), r"nn.Dropout at byte \d+: Dropout: p must"),
        (
            Lua("nn.SpatialConvolution", **HUGE_CONVOLUTION),
            r"shape \(4,\), but the sizes imply \(100000",
        ),
        (Lua("nn.Linear", bias=np.ones(2)), "'weight' is missing"),
        (Lua("nn.Select", dimension=0, index=1), "0 is not an index"),
        (Lua("nn.ReLU", inplace=[[1]]), "tables within a table"),
        (Lua("nn.Sequential", modules=[3]), "not a list of modules"),
        (wrap_in_containers(Lua("nn.Tanh"), 500), "nested more than 200"),
        (wrap_in_containers(Lua("nn.Tanh"), 40, 2), "unfolds to more than"),
        (create_circular_model(), "contains itself"),
    ],
)
def test_malformed_torch7_module_is_rejected(path, value, cause):
    assert_rejected(path, cause, serialize(value))


def test_oversized_torch7_lengths_and_nesting_are_rejected(path):
    content = serialize(np.ones(3))
    assert_rejected(path, "8000000000000 more bytes", content[:-32] + struct.pack("<q", 10**12))
    assert_rejected(
        path, "does not fit", content.replace(struct.pack("<q", 3), struct.pack("<q", 4), 1)
    )
    endless = b"".join(struct.pack("<iii", 3, index, 1) for index in range(100_010))
    assert_rejected(path, "nested more than", endless)


def assert_loads_or_names_the_file(path, content):
    path.write_bytes(content)
    try:
        nn.load(path)
    except ValueError as error:
        assert "invalid.bin" in str(error)


@pytest.fixture
def bounded_memory():
    tracemalloc.start()
    yield
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50e6


def test_mutated_bytes_load_or_raise_value_error(path, bounded_memory):
    random = np.random.default_rng(0)
    for original in sorted((REFERENCE_DIRECTORY / "t7").iterdir()):
        for _ in range(15):
            content = bytearray(original.read_bytes())
            start = random.integers(len(content))
            length = random.integers(1, 5)
            noise = random.choice([*b"\x00\x01\x03\x04\x7f\xff 9-\n"], random.choice([0, length]))
            content[start : start + length] = bytes(noise.tolist())
            assert_loads_or_names_the_file(path, content)


def convert_for_writer(value):
    """Convert a parsed value to the input of the tests' writer."""
    if isinstance(value, LuaObject):
        return Lua(value.class_name, **convert_for_writer(value.fields)) if value.fields else None
    if isinstance(value, LuaTable):
        return {key: convert_for_writer(item) for key, item in value.items()}
    return Sizes(value.vector) if hasattr(value, "vector") else value


def test_mutated_fields_load_or_raise_value_error(path, bounded_memory):
    """Random bytes seldom get past the parser, so these files are well formed."""
    random = np.random.default_rng(0)
    invalid_values = [
        None,
        -1,
        0,
        10**9,
        1e300,
        np.nan,
        "x",
        True,
        [],
        [10**9] * 2,
        np.ones((2, 3)),
    ]
    invalid_values += [Lua("nn.Tanh"), Sizes([10**5] * 2)]
    for name, case in load_cases("modules.h5").items():
        if name.endswith(".0") and "t7" in case:
            path.write_bytes(case["t7"].tobytes())
            with open(path, "rb") as file:
                stored = convert_for_writer(Parser(BinaryStream(file, "<i8")).parse_value())
            for key in random.choice(sorted(stored.fields), 4):
                fields = stored.fields | {
                    str(key): invalid_values[random.integers(len(invalid_values))]
                }
                assert_loads_or_names_the_file(path, serialize(Lua(stored.name, **fields)))
