"""Writers of .mat files for tests. A dict is a struct, a list a cell, a tuple a struct array."""

import h5py
import numpy as np
import pytest
import scipy.io

MATLAB_CLASSES = {"float64": "double", "float32": "single", "bool": "logical"}


def write_references(file, items):
    """Store each item in the file's reference group, and return a column of references to them."""
    group = file.require_group("#refs#")
    nodes = [write_node(group.create_group(str(len(group))), "x", item) for item in items]
    return np.array([[node.ref] for node in nodes], h5py.ref_dtype)


def write_node(group, name, value):
    """Store `value` in the layout of version 7.3."""
    if isinstance(value, dict):
        node = group.create_group(name)
        matlab_class = "struct"
        for key, item in value.items():
            write_node(node, key, item)
    elif isinstance(value, tuple):
        node = group.create_group(name)
        matlab_class = "struct"
        for key in value[0]:
            node[key] = write_references(group.file, [item[key] for item in value])
    else:
        if isinstance(value, list):
            array = write_references(group.file, value).T
            matlab_class = "cell"
        elif isinstance(value, str):
            array = np.frombuffer(value.encode("utf-16-le"), "<u2")[None]
            matlab_class = "char"
        else:
            matlab_class = MATLAB_CLASSES.get(value.dtype.name, value.dtype.name)
            array = value.astype(np.uint8) if matlab_class == "logical" else value
        node = group.create_dataset(name, data=array.T if array.size else np.uint64(array.shape))
        if not array.size:
            node.attrs["MATLAB_empty"] = np.uint8(1)
    node.attrs["MATLAB_class"] = np.bytes_(matlab_class)
    return node


def convert_for_scipy(value):
    """`value` in the representation that `scipy.io.savemat` expects."""
    if isinstance(value, dict):
        return {key: convert_for_scipy(item) for key, item in value.items()}
    if isinstance(value, tuple):
        records = np.empty((1, len(value)), [(key, object) for key in value[0]])
        for index, item in enumerate(value):
            records[0, index] = tuple(convert_for_scipy(field) for field in item.values())
        return records
    if isinstance(value, list):
        cell = np.empty((1, len(value)), object)
        for index, item in enumerate(value):
            cell[0, index] = convert_for_scipy(item)
        return cell
    return value


def save_version73(path, variables):
    with h5py.File(path, "w", userblock_size=512) as file:
        for name, value in variables.items():
            write_node(file, name, value)
    with open(path, "r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM")


@pytest.fixture(params=["6", "7", "7.3"])
def save_mat(request, tmp_path):
    """A function that saves variables and returns the path, for each of MATLAB's formats."""

    def save_variables(variables, name="file.mat"):
        path = tmp_path / name
        if request.param == "7.3":
            save_version73(path, variables)
        else:
            is_compressed = request.param == "7"
            scipy.io.savemat(path, convert_for_scipy(variables), do_compression=is_compressed)
        return path

    return save_variables
