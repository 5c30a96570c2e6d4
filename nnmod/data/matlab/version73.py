"""Version 7.3 of the .mat format: HDF5 with reversed axes, and references in cells and structs."""

import math
from typing import TYPE_CHECKING

import numpy as np

from optim.files import PathLike

from .values import MAX_COMPRESSION_RATIO, Opaque, check_depth, decode_utf16_rows, unwrap_single

if TYPE_CHECKING:
    import h5py

_CLASS_DTYPES = {
    "canonical empty": "float64",
    "double": "float64",
    "single": "float32",
    "logical": "bool",
    **{f"{sign}int{bits}": f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)},
}


def read_version73(path: PathLike) -> dict[str, object]:
    import h5py

    with h5py.File(path, "r") as file:
        reader = _NodeReader(file)
        names = [name for name in file if not name.startswith("#")]
        return {name: reader.read_node(_get_member(file, name)) for name in names}


def _get_member(group: h5py.Group, name: str) -> h5py.HLObject:
    import h5py

    if not isinstance(group.get(name, getlink=True), h5py.HardLink):
        raise ValueError(f"{name!r} is a soft or external link, which MATLAB never writes")
    return group[name]


def _read_array(dataset: h5py.Dataset) -> np.ndarray:
    """The values of `dataset` with MATLAB's axes, of which there are at least two."""
    if dataset.external or dataset.is_virtual:
        raise ValueError(f"{dataset.name!r} is stored in another file, which MATLAB never does")
    if dataset.nbytes > MAX_COMPRESSION_RATIO * (dataset.id.get_storage_size() + 1024):
        raise ValueError(f"an array of shape {dataset.shape[::-1]} is not stored in the file")
    array = np.asarray(dataset[()]).T
    return array.reshape(array.shape + (1,) * (2 - array.ndim))


def _create_empty_value(matlab_class: str, shape: list[int]) -> object:
    if matlab_class == "struct" and math.prod(shape) == 1:
        return {}
    if matlab_class not in _CLASS_DTYPES:
        return "" if matlab_class == "char" else []
    return np.empty(0, _CLASS_DTYPES[matlab_class]).reshape(shape)


class _NodeReader:
    """Converts HDF5 objects to values, each once: shared references could take exponential time."""

    def __init__(self, file: h5py.File) -> None:
        self.file = file
        self.values_by_id: dict[object, object] = {}
        self.ancestor_ids: set[object] = set()

    def read_node(self, node: h5py.HLObject) -> object:
        if node.id not in self.values_by_id:
            if node.id in self.ancestor_ids:
                raise ValueError(f"the cell or struct {node.name!r} contains itself")
            check_depth(len(self.ancestor_ids))
            self.ancestor_ids.add(node.id)
            self.values_by_id[node.id] = self._convert_node(node)
            self.ancestor_ids.remove(node.id)
        return self.values_by_id[node.id]

    def _convert_node(self, node: h5py.HLObject) -> object:
        matlab_class = np.bytes_(node.attrs["MATLAB_class"]).decode()
        if "MATLAB_sparse" in node.attrs:
            return Opaque("sparse")
        if matlab_class not in ("struct", "cell", "char", *_CLASS_DTYPES):
            return Opaque(matlab_class)
        if node.attrs.get("MATLAB_empty"):
            return _create_empty_value(matlab_class, _read_array(node).ravel().tolist())
        if matlab_class == "struct":
            return self._read_struct(node)
        if matlab_class == "cell":
            return self._read_references(node)
        array = _read_array(node)
        if matlab_class == "char":
            return decode_utf16_rows(array)
        if array.dtype.names:
            return array["real"] + 1j * array["imag"]
        return array.astype(_CLASS_DTYPES[matlab_class], copy=False)

    def _read_references(self, dataset: h5py.Dataset) -> list[object]:
        references = _read_array(dataset).ravel(order="F")
        return [self.read_node(self.file[reference]) for reference in references]

    def _read_struct(self, group: h5py.Group) -> object:
        names = [letters.tobytes().decode() for letters in group.attrs.get("MATLAB_fields", [])]
        fields = {name: _get_member(group, name) for name in names or group}
        if all("MATLAB_class" in field.attrs for field in fields.values()):
            return {name: self.read_node(field) for name, field in fields.items()}
        # Each field of a struct array is an array of references without a class.
        records = zip(*[self._read_references(field) for field in fields.values()], strict=True)
        return unwrap_single([dict(zip(fields, record, strict=True)) for record in records])
