"""Datasets, their file formats, and batching."""

from .batching import batches, epochOrder, readBatches
from .datasets import ArrayDataset, Dataset
from .hdf5 import HDF5Dataset
from .image_directory import ImageDirectory
from .image_sets import loadImages
from .inspection import Inspection, inspect
from .lists import readLabelledList, readList
from .matlab import readMat
from .readers import Imdb, readCIFAR, readIDX, readImdb, readSVHN
from .samples import SampleDataset
from .shards import storeShards
from .sources import Subset, asDataset
from .store import store2hdf5
from .streams import BatchStream
from .transforms import Augmented, CenterCropped, Normalized, meanStd

__all__ = [
    "ArrayDataset",
    "Augmented",
    "BatchStream",
    "CenterCropped",
    "Dataset",
    "HDF5Dataset",
    "ImageDirectory",
    "Imdb",
    "Inspection",
    "Normalized",
    "SampleDataset",
    "Subset",
    "asDataset",
    "batches",
    "epochOrder",
    "inspect",
    "loadImages",
    "meanStd",
    "readBatches",
    "readCIFAR",
    "readIDX",
    "readImdb",
    "readLabelledList",
    "readList",
    "readMat",
    "readSVHN",
    "store2hdf5",
    "storeShards",
]
