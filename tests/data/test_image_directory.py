"""Images in a directory for each class."""

import numpy as np
import pytest
from PIL import Image

from nnmod import data


def write_image(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, **options)


def fill_color(color, height=4, width=6):
    return np.full((height, width, 3), color, np.uint8)


def test_subdirectories_become_sorted_labels(tmp_path):
    write_image(tmp_path / "red/nested/a.PNG", fill_color((255, 0, 0), 9, 5))
    write_image(tmp_path / "blue/b.png", fill_color((0, 0, 255)))
    write_image(tmp_path / ".cache/c.png", fill_color(0))
    (tmp_path / "blue/._b.png").write_text("metadata")
    (tmp_path / "blue/notes.txt").write_text("notes")
    (tmp_path / "blue/cycle").symlink_to(tmp_path / "blue")
    dataset = data.ImageDirectory(tmp_path, (2, 3))
    inputs, labels = dataset.getBatch([1, 0])
    assert (dataset.classes, len(dataset), labels.tolist()) == (["blue", "red"], 2, [1, 0])
    assert (inputs.shape, inputs.dtype) == ((2, 3, 2, 3), np.float32)
    assert inputs.mean((2, 3)).tolist() == [[1, 0, 0], [0, 0, 1]]
    assert dataset.getBatch([])[0].shape == (0, 3, 2, 3)
    relabelled = data.ImageDirectory(tmp_path, 2, classes=["red", "green", "blue"])
    assert relabelled.targets.tolist() == [0, 2]
    with pytest.raises(ValueError, match=r"\['blue'\], not in classes"):
        data.ImageDirectory(tmp_path, classes=["red"])
    with pytest.raises(ValueError, match=r"a\.PNG has the shape \(3, 9, 5\).*pass size"):
        data.ImageDirectory(tmp_path).getBatch([0, 1])


def test_crop_takes_center_and_stretch_takes_all(tmp_path):
    write_image(tmp_path / "a.png", np.uint8([[0, 0, 255, 255, 0, 0]] * 2))
    cropped, targets = data.ImageDirectory(tmp_path, 2, channels=1).getBatch([0])
    stretched, _ = data.ImageDirectory(tmp_path, 1, "stretch", 1).getBatch([0])
    assert targets is None and (cropped == 1).all()
    assert stretched.item() == pytest.approx(22 / 54, abs=0.01)  # triangle weights 7, 9, 11, ...


def test_16_bit_pixels_and_exif_rotation(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # display rotated clockwise
    write_image(tmp_path / "a.png", np.uint16([[0, 0x8000, 0xFFFF]]), exif=exif)
    inputs, _ = data.ImageDirectory(tmp_path, channels=1).getBatch([0])
    np.testing.assert_allclose(inputs[0, 0], [[0], [128 / 255], [1]], 1e-6)


def test_errors_name_the_file_or_directory(tmp_path):
    with pytest.raises(ValueError, match="has no files ending in"):
        data.ImageDirectory(tmp_path)
    (tmp_path / "cat").mkdir()
    (tmp_path / "cat/damaged.jpg").write_text("text")
    write_image(tmp_path / "preview.png", fill_color(0))
    with pytest.warns(UserWarning, match="skipping 1 images"):
        dataset = data.ImageDirectory(tmp_path)
    with pytest.raises(ValueError, match=r"cannot decode .*damaged\.jpg"):
        dataset.getBatch([0])
    (tmp_path / "dog").mkdir()
    with pytest.raises(ValueError, match=r"\['dog'\] of .* have no images"):
        data.ImageDirectory(tmp_path)
