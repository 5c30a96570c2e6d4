"""The import path that docs/matconvnet.md gives for the sampling layers of `layers.vision`."""

from ...layers.vision.grid_sampling import AffineGrid, BilinearSampler
from ...layers.vision.roi_pooling import ROIPooling

__all__ = ["AffineGrid", "BilinearSampler", "ROIPooling"]
