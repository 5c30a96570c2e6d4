"""Data layers, and the decoding and transformation of images."""

import io
import os
from pathlib import Path

import h5py
import lmdb
import numpy as np
import pytest
from PIL import Image
from prototxt_writer import format_layer

from nnmod import caffe, data
from nnmod.caffe import schema

IMAGES = np.arange(5 * 3 * 4 * 6).reshape(5, 3, 4, 6).astype(np.uint8)


def format_data_layer(layer_type, options):
    return f'layer {{ name: "in" type: "{layer_type}" top: "data" top: "label" {options} }}'


def encode_png(image):
    """The PNG file of a (C, H, W) image in BGR order."""
    Image.fromarray(image[::-1].transpose(1, 2, 0)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def create_lmdb(encoding="bytes", transform=""):
    with lmdb.open("db") as environment, environment.begin(write=True) as records:
        for label, image in enumerate(IMAGES):
            fields = {
                "bytes": {"data": image.tobytes()},
                "floats": {"float_data": image.ravel().tolist()},
                "encoded": {"data": encode_png(image), "encoded": True},
            }[encoding]
            datum = schema.create_message(
                "Datum", channels=3, height=4, width=6, label=label, **fields
            )
            records.put(b"%08d" % label, datum.SerializeToString())
    options = 'data_param { source: "db" batch_size: 3 backend: LMDB }'
    return format_data_layer("Data", f"{options} transform_param {{ {transform} }}")


@pytest.mark.parametrize("encoding", ["bytes", "floats", "encoded"])
def test_each_net_cycles_through_lmdb_independently(load_text, encoding):
    net = load_text(create_lmdb(encoding))
    for rows in ([0, 1, 2], [3, 4, 0]):
        np.testing.assert_equal(net.forward(), [IMAGES[rows], rows])
    assert net.clone().forward()[1].tolist() == [0, 1, 2]


def test_test_phase_crops_the_center_and_subtracts_the_mean(load_text):
    caffe.write_blob("mean.binaryproto", mean := IMAGES[:1] / 2)
    net = load_text(create_lmdb(transform='crop_size: 2 scale: 0.5 mean_file: "mean.binaryproto"'))
    np.testing.assert_allclose(net.forward()[0], (IMAGES[:3] - mean)[..., 1:3, 2:4] / 2)


def test_train_phase_draws_every_crop_and_mirror(load_text):
    net = load_text(
        create_lmdb(transform="crop_size: 4 mirror: true mean_value: [1, 2, 3]"), phase="TRAIN"
    )
    seen = set()
    for _ in range(30):
        for image, label in zip(*net.forward(), strict=True):
            centered = IMAGES[int(label)] - np.array([1, 2, 3])[:, None, None]
            variants = [(x, d) for x in range(3) for d in (1, -1)]
            (variant,) = [
                (x, d) for x, d in variants if (centered[..., x : x + 4][..., ::d] == image).all()
            ]
            seen.add(variant)
    assert len(seen) == 6


def test_truncated_lmdb_is_rejected(load_text):
    text = create_lmdb()
    os.truncate("db/data.mdb", os.path.getsize("db/data.mdb") - 100)
    with pytest.raises(ValueError, match=r"line 1: layer 'in'.*truncated"):
        load_text(text)


@pytest.mark.parametrize(
    ("transform", "message"),
    [("crop_size: 5", "larger than"), ("mean_value: [1, 2]", "2 mean values for 3")],
)
def test_incompatible_transform_is_rejected(load_text, transform, message):
    with pytest.raises(ValueError, match=message):
        load_text(create_lmdb(transform=transform))


def test_image_data_reads_resizes_and_converts(load_text):
    Path("my images").mkdir()
    for index in range(2):
        Path(f"my images/no {index}.png").write_bytes(encode_png(IMAGES[index]))
    Path("list.txt").write_bytes(b"no 0.png 7\r\nno 1.png 9\r\n")

    def load_image_net(extra_options=""):
        options = f'source: "list.txt" root_folder: "my images/" batch_size: 2 {extra_options}'
        return load_text(format_data_layer("ImageData", f"image_data_param {{ {options} }}"))

    np.testing.assert_equal(load_image_net().forward(), [IMAGES[:2], [7, 9]])
    halved = IMAGES[:2].reshape(2, 3, 2, 2, 3, 2).mean((3, 5))
    np.testing.assert_allclose(
        load_image_net("new_height: 2 new_width: 3").forward()[0], halved, atol=0.5
    )
    gray = np.tensordot([0.114, 0.587, 0.299], IMAGES[:2], (0, 1))[:, None]
    np.testing.assert_allclose(load_image_net("is_color: false").forward()[0], gray, atol=0.51)
    Path("my images/no 1.png").write_text("not an image")
    net = load_image_net()
    for _ in range(2):
        with pytest.raises(OSError, match=r"no 1\.png"):
            net.forward()


def test_hdf5_shuffles_across_files_and_rejects_transform(load_text):
    for part in range(2):
        data.store2hdf5(f"{part} part.h5", np.ones((10, 2)), np.arange(10) + 10 * part)
    Path("list.txt").write_bytes(b"0 part.h5\r\n1 part.h5\r\n")
    options = 'hdf5_data_param { source: "list.txt" batch_size: 10 shuffle: true }'
    net = load_text(format_data_layer("HDF5Data", options))
    epochs = [np.concatenate([net.forward()[1] for _ in range(2)]).tolist() for _ in range(2)]
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(20))
    assert epochs[0] != epochs[1] and min(epochs[0][:10]) < 10 <= max(epochs[0][:10])
    with pytest.raises(ValueError, match="does not apply transform_param"):
        load_text(format_data_layer("HDF5Data", options + " transform_param { scale: 2 }"))


def test_memory_data_cycles_through_its_arrays(load_text):
    net = load_text(
        format_data_layer(
            "MemoryData", "memory_data_param { batch_size: 3 channels: 3 height: 4 width: 6 }"
        )
    )
    with pytest.raises(ValueError, match="set_input_arrays"):
        net.forward()
    with pytest.raises(ValueError, match="a label for each"):
        net.set_input_arrays(IMAGES, np.arange(4))
    net.set_input_arrays(IMAGES, np.arange(5))
    net.forward()
    np.testing.assert_equal(net.forward(), [IMAGES[[3, 4, 0]], [3, 4, 0]])


def test_dummy_data_combines_with_an_input(load_text):
    options = 'shape { dim: 2 } data_filler { type: "gaussian" } data_filler { value: 3 }'
    net = load_text(
        format_data_layer("DummyData", f"dummy_data_param {{ {options} }}"), {"x": (1,)}
    )
    first, second = net.forward(np.ones(1)), net.forward(np.ones(1))
    assert net.inputs == ["x"] and net.sources == net.outputs == ["x", "data", "label"]
    assert (first[1] != second[1]).all() and first[2].tolist() == [3, 3]
    with pytest.raises(ValueError, match=r"an array for each of \['x'\]"):
        net.forward()


def read_gray_image(load_text, entry, options=""):
    Path("list.txt").write_text(f"{entry} 0\n")
    options = f'image_data_param {{ source: "list.txt" batch_size: 1 is_color: false {options} }}'
    return load_text(format_data_layer("ImageData", options)).forward()[0][0, 0].tolist()


def test_root_folder_is_prepended_to_each_path(load_text):
    Path("root/images").mkdir(parents=True)
    for path, value in (("root/images/a.png", 10), ("root/frame_1.png", 20), ("b.png", 30)):
        Image.new("L", (1, 1), value).save(path)
    assert read_gray_image(load_text, "/images/a.png", 'root_folder: "root/"') == [[10]]
    assert read_gray_image(load_text, "1.png", 'root_folder: "root/frame_"') == [[20]]
    with pytest.raises(FileNotFoundError, match=r"b\.png"):
        read_gray_image(load_text, "b.png", 'root_folder: "root/"')


@pytest.mark.parametrize(
    ("name", "dtype"), [("a.png", "<u2"), ("a.pgm", "<u2"), ("a.tif", "<u2"), ("a.tif", ">u2")]
)
def test_16_bit_image_is_reduced_to_its_high_byte(load_text, name, dtype):
    Image.fromarray(np.array([[255, 0x1234, 0xFFFF]], dtype)).save(name)
    assert read_gray_image(load_text, name) == [[0, 0x12, 0xFF]]


@pytest.mark.parametrize("dtype", [np.int32, np.float32])
def test_32_bit_image_is_rejected_instead_of_clipped(load_text, dtype):
    Image.fromarray(np.array([[1000]], dtype)).save("a.tif")
    with pytest.raises(ValueError, match=r"a\.tif: expected unsigned pixels of at most 16 bits"):
        read_gray_image(load_text, "a.tif")


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.tif"])
def test_exif_orientation_is_applied(load_text, name):
    pixels = np.repeat(np.uint8([[0] * 8 + [200] * 8]), 8, axis=0)
    exif = Image.Exif()
    exif[0x0112] = 6  # Orientation: rotate 90 degrees clockwise
    Image.fromarray(pixels).save(name, exif=exif)
    np.testing.assert_allclose(read_gray_image(load_text, name), np.rot90(pixels, -1), atol=2)


def test_hdf5_samples_may_differ_in_size_at_batch_size_one(load_text):
    volumes = [np.full((2, 1, 3, 4), 1), np.zeros((0, 1, 9, 9)), np.full((1, 1, 5, 2), 2)]
    for index, volume in enumerate(volumes):
        with h5py.File(f"{index}.h5", "w") as file:
            file["x"] = volume
    Path("list.txt").write_text("0.h5\n1.h5\n2.h5\n")
    text = format_layer("HDF5Data", 'hdf5_data_param { source: "list.txt" batch_size: 1 }', "", "x")
    net = load_text(text + format_layer("ReLU"))
    for expected in (volumes[0][:1], volumes[0][1:], volumes[2], volumes[0][:1]):
        np.testing.assert_array_equal(net.forward(), expected, strict=False)
    with pytest.raises(ValueError, match=r"\(1, 3, 4\) in .* but \(1, 5, 2\)"):
        load_text(text.replace("batch_size: 1", "batch_size: 2"))
