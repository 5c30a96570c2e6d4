import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from nnmod import data
from nnmod.data import (
    ArrayDataset,
    Augmented,
    Normalized,
    Subset,
    asDataset,
    batches,
    meanStd,
    readBatches,
    storeShards,
)

IMAGES = np.arange(1, 1 + 40 * 2 * 5 * 6).reshape(40, 2, 5, 6)
NUMBERS = np.arange(40)


def test_import_does_not_load_large_dependencies():
    code = "import sys, nnmod.data; print({'h5py', 'scipy', 'tqdm', 'matplotlib'} & {*sys.modules})"
    code = f"import sys; sys.path[:] = {sys.path}; {code}"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_subset_selects_rows_of_a_table():
    dataset = asDataset(([IMAGES, NUMBERS], list(range(40))))
    (images, numbers), targets = Subset(dataset, [9, 3, 5]).getBatch([2, 0])
    assert_array_equal(images, IMAGES[[5, 9]])
    assert numbers.tolist() == targets.tolist() == [5, 9]
    assert asDataset(dataset) is dataset


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ArrayDataset(IMAGES, NUMBERS[1:]), r"differ.*\(40, 2, 5, 6\).*\(39,\)"),
        (lambda: ArrayDataset(list(IMAGES), NUMBERS), "np.stack"),
        (lambda: ArrayDataset(NUMBERS, ["cat"] * 40), "real numbers"),
        (lambda: ArrayDataset([[1], [1, 2]]), "one shape"),
        (lambda: ArrayDataset(NUMBERS).getBatch([40]), "index 40 is outside"),
        (lambda: ArrayDataset(NUMBERS).getBatch([-1]), "index -1 is outside"),
        (lambda: ArrayDataset(NUMBERS).getBatch(NUMBERS > 3), "flatnonzero"),
        (lambda: asDataset(len), "number of samples"),
        (lambda: asDataset((NUMBERS, NUMBERS), 3), "applies to a function only"),
        (lambda: asDataset(IMAGES), "expected a dataset"),
        (lambda: batches(ArrayDataset(NUMBERS), 0), "batchSize"),
        (lambda: batches(ArrayDataset(NUMBERS[:0]), 1), "no samples"),
        (lambda: batches(ArrayDataset(NUMBERS), 1, shuffle=True), "needs epoch"),
        (lambda: next(batches(asDataset(lambda i: i, 4), 2)), r"must return \(inputs, targets\)"),
        (lambda: next(batches(asDataset(lambda i: (IMAGES, None), 4), 2)), "40 samples for 2"),
        (lambda: Normalized(ArrayDataset(IMAGES), np.ones(6)), "does not fit"),
        (lambda: Normalized(ArrayDataset(IMAGES), np.nan), "NaN"),
        (lambda: Normalized(ArrayDataset([IMAGES, IMAGES]), [1]), "each of 2"),
        (lambda: meanStd(ArrayDataset(np.array([[1], [np.inf]]))), "infinity"),
        (lambda: Augmented(ArrayDataset(IMAGES), 6).getBatch([0]), "does not fit"),
        (lambda: Augmented(ArrayDataset(NUMBERS), flip=True).getBatch([0]), "needs images"),
        (lambda: Augmented(ArrayDataset(IMAGES, NUMBERS), targets=True).getBatch([0]), "images"),
    ],
)
def test_invalid_arguments_raise(call, message):
    with pytest.raises((IndexError, TypeError, ValueError), match=message):
        call()


def test_pair_and_path_are_accepted_as_datasets(tmp_path):
    images = np.arange(24.0).reshape(6, 1, 2, 2)
    labels = np.arange(6)
    storeShards(tmp_path / "list.txt", (images, labels), 4)
    for source in ((images, labels), tmp_path / "list.txt"):
        assert [targets.tolist() for _, targets in batches(source, 4)] == [[0, 1, 2, 3], [4, 5]]
        assert next(readBatches(source, [[5, 1]]))[1].tolist() == [5, 1]
        assert meanStd(source)[0].item() == 11.5
        assert Subset(source, [4]).getBatch([0])[1].tolist() == [4]
        assert Normalized(source, 20, 2).getBatch([5])[0].ravel().tolist() == [0, 0.5, 1, 1.5]
        assert Augmented(source, crop=1).getBatch([0, 1, 2])[0].shape == (3, 1, 1, 1)
    with pytest.raises(TypeError, match=r"write \(inputs, None\)"):
        meanStd(images)
    assert meanStd((images, None))[0].item() == 11.5


def test_repr_shows_length_dtypes_and_shapes(tmp_path):
    arrays = ArrayDataset(IMAGES.astype(np.uint8))
    expected = "<ArrayDataset of 40 samples with inputs uint8 (40, 2, 5, 6) and targets none>"
    assert repr(arrays) == expected
    assert repr(Subset(arrays, [1, 2])) == f"<Subset of 2 samples from {expected}>"
    assert repr(asDataset(arrays.getBatch, 7)) == "<FunctionDataset of 7 samples from getBatch>"
    storeShards(tmp_path / "list.txt", (IMAGES, NUMBERS), 25)
    assert repr(asDataset(tmp_path / "list.txt")) == (
        "<HDF5Dataset of 40 samples in 2 files: data float32 (40, 2, 5, 6), label float32 (40,)>"
    )


def create_frame():
    columns = {
        "float": [0.5, 1.5, 2.5],
        "bool": [True, False, True],
        "nullable": pd.array([1, None, 3], "Int64"),
        "flag": pd.array([None, True, False], "boolean"),
        "category": pd.Categorical([7, 8, 7]),
    }
    expected = [[0.5, 1, 1, np.nan, 7], [1.5, 0, np.nan, 1, 8], [2.5, 1, 3, 0, 7]]
    return pd.DataFrame(columns, index=[2, 0, 1]), np.array(expected)


def test_dataframe_rows_are_selected_by_position():
    frame, expected = create_frame()
    function_dataset = asDataset(lambda i: (frame.iloc[i], frame["float"].iloc[i]), 3)
    for dataset in (asDataset((frame, frame["float"])), function_dataset):
        inputs, targets = next(readBatches(dataset, [[2, 0]]))
        assert_array_equal(inputs, expected[[2, 0]], strict=True)
        assert targets.tolist() == [2.5, 0.5]


def test_list_of_dataframes_is_a_table():
    frame = pd.DataFrame(np.arange(4.0).reshape(2, 2))
    (left, right), _ = ArrayDataset([frame, -frame]).getBatch([1])
    assert left.tolist() == [[2, 3]]
    assert right.tolist() == [[-2, -3]]


def test_dataframe_is_stored_and_normalized(tmp_path):
    frame, expected = create_frame()
    assert data.store2hdf5(tmp_path / "a.h5", frame, frame["category"]) == ((3, 5), (3,))
    inputs, _ = Normalized(tmp_path / "a.h5", pd.Series(np.arange(5))).getBatch([0, 1, 2])
    assert_array_equal(inputs, expected - np.arange(5))


def test_error_names_non_numeric_column():
    with pytest.raises(TypeError, match="column 'species'"):
        ArrayDataset(pd.DataFrame({"length": [1.0], "species": ["1.5"]}))
