"""Validation of the other files that store an HDF5 dataset's values.

HDF5 reports no error for a virtual dataset whose source is missing, or for external storage that is
too short: it returns the fill value. So these files are located and checked before any read.
"""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from optim.runtime import Shape

from .hdf5_files import get_dataset, open_hdf5

if TYPE_CHECKING:
    import h5py

_MAX_DEPTH = 16


def collect_dependencies(dataset: h5py.Dataset, depth: int = 0) -> set[Path]:
    """All files that a read of `dataset` accesses. Raises if one is missing or incomplete.

    A path that HDF5 resolves against the working directory stays relative.
    """
    path = Path(dataset.file.filename)
    label = f"{dataset.name!r} in {path}"
    if depth > _MAX_DEPTH:
        raise ValueError(f"the virtual dataset {label} is cyclic, or nested over {_MAX_DEPTH} deep")
    paths = {path, *_iter_external_files(dataset, label)}
    if not dataset.is_virtual:
        return paths
    properties = dataset.id.get_create_plist()  # a copy of all mappings, so it is fetched once
    for file_name, dataset_name, mapping_index in _iter_virtual_sources(properties, dataset.shape):
        source_path = _locate_virtual_source(dataset, file_name, label)
        with open_hdf5(source_path) as file:
            source = get_dataset(file, dataset_name, f"{source_path} (the source of {label})")
            if mapping_index is not None and not _covers_mapping(source, properties, mapping_index):
                raise ValueError(
                    f"the virtual dataset {label} does not match the shape {source.shape} "
                    f"of its source {dataset_name!r} in {source_path}"
                )
            paths |= collect_dependencies(source, depth + 1)
    return paths


def _iter_external_files(dataset: h5py.Dataset, label: str) -> Iterator[Path]:
    """The raw files of a dataset with external storage."""
    remaining_bytes = dataset.nbytes
    for file_name, offset, reserved_bytes in dataset.external or ():
        if not (used_bytes := min(reserved_bytes, remaining_bytes)):
            continue
        remaining_bytes -= used_bytes
        path = Path(os.fsdecode(dataset.id.get_access_plist().get_efile_prefix()), file_name)
        if not path.is_file():
            raise FileNotFoundError(f"{label} is stored in {path.absolute()}, which is missing")
        if (file_size := path.stat().st_size) < offset + used_bytes:
            raise OSError(
                f"{label} is stored in {path}, which is truncated: "
                f"expected {offset + used_bytes} bytes, got {file_size}"
            )
        yield path


def _iter_virtual_sources(
    properties: h5py.h5p.PropDCID, shape: Shape
) -> Iterator[tuple[str, str, int | None]]:
    """The file name, dataset name and mapping index of each source.

    The index is None for an unlimited mapping, whose extent follows from its sources.
    """
    for index in range(properties.get_virtual_count()):
        patterns = properties.get_virtual_filename(index), properties.get_virtual_dsetname(index)
        selection = properties.get_virtual_vspace(index)
        block_count = _count_unlimited_blocks(selection, shape)
        if block_count is None and not selection.get_select_npoints():
            continue
        names = (
            tuple(_expand_pattern(pattern, block_index) for pattern in patterns)
            for block_index in range(block_count or 1)
        )
        for file_name, dataset_name in dict.fromkeys(names):
            yield file_name, dataset_name, index if block_count is None else None


def _count_unlimited_blocks(selection: h5py.h5s.SpaceID, shape: Shape) -> int | None:
    """How many blocks of an unlimited selection start within `shape`; None if it is bounded."""
    from h5py import h5s

    if selection.get_select_type() != h5s.SEL_HYPERSLABS or not selection.is_regular_hyperslab():
        return None
    for start, stride, count, block, size in zip(
        *selection.get_regular_hyperslab(), shape, strict=True
    ):
        if count == h5s.UNLIMITED:
            return len(range(start, size, stride))
        if block == h5s.UNLIMITED:
            return 1
    return None


def _expand_pattern(pattern: str, block_index: int) -> str:
    """In a source name, "%b" is the block index and "%%" a percent sign."""
    return re.sub("%[b%]", lambda match: "%" if match[0] == "%%" else str(block_index), pattern)


def _locate_virtual_source(dataset: h5py.Dataset, file_name: str, label: str) -> Path:
    """Search for a source file in the same order as HDF5."""
    virtual_path = Path(dataset.file.filename)
    if file_name == ".":
        return virtual_path
    source_path = Path(file_name)
    if source_path.is_absolute():
        if source_path.is_file():
            return source_path
        source_path = Path(source_path.name)
    prefixes = os.environ.get("HDF5_VDS_PREFIX", "").split(os.pathsep)
    prefixes.append(os.fsdecode(dataset.id.get_access_plist().get_virtual_prefix()))
    directories = [Path(prefix) for prefix in prefixes if prefix]
    directories += [virtual_path.parent, Path(), virtual_path.resolve().parent]
    for directory in directories:
        if (candidate := directory / source_path).is_file():
            return candidate
    raise FileNotFoundError(
        f"the source file {file_name} of the virtual dataset {label} is missing"
    )


def _covers_mapping(
    source: h5py.Dataset, properties: h5py.h5p.PropDCID, mapping_index: int
) -> bool:
    """Whether `source` has every element that a mapping of a virtual dataset selects."""
    from h5py import h5s

    selection = properties.get_virtual_srcspace(mapping_index)
    if selection.get_select_type() == h5s.SEL_ALL:
        return source.size == properties.get_virtual_vspace(mapping_index).get_select_npoints()
    _, last_indices = selection.get_select_bounds()
    return len(last_indices) == source.ndim and all(
        index < size for index, size in zip(last_indices, source.shape, strict=True)
    )
