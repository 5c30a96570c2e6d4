"""Serialized names and fields of MatConvNet's modules. See `native.schema`."""

from ...matconvnet import ffdnet, modules, sampling
from ..schema import Schema, register_schemas
from .fields import AFFINE, WINDOW

register_schemas(
    Schema(
        "nnmod.formats:BatchOnlyNormalization",
        modules.BatchOnlyNormalization,
        f"{AFFINE} affine running_mean running_var eps momentum",
    ),
    Schema("nnmod.formats:BroadcastAdd", modules.BroadcastAdd),
    Schema("nnmod.formats:BroadcastMultiply", modules.BroadcastMultiply),
    Schema("nnmod.formats:CropLike", modules.CropLike, "top left"),
    Schema(
        "nnmod.formats:UnevenAveragePooling",
        modules.UnevenAveragePooling,
        f"{WINDOW} padRight padBottom count_include_pad ceil_mode",
    ),
    Schema(
        "nnmod.formats:UnevenMaxPooling",
        modules.UnevenMaxPooling,
        f"{WINDOW} padRight padBottom ceil_mode",
    ),
    Schema("nnmod.formats:AppendChannels", ffdnet.AppendChannels),
    Schema("nnmod.formats:SubPixel", ffdnet.SubPixel, "factor inverse"),
    Schema("nnmod.formats:AffineGrid", sampling.AffineGrid, "W H uniform"),
    Schema("nnmod.formats:BilinearSampler", sampling.BilinearSampler),
    Schema("nnmod.formats:ROIPooling", sampling.ROIPooling, "W H transform average"),
)
