"""Serialized names and fields of the modules in an imported ONNX graph. See `native.schema`."""

from ....layers.shape.shape_of import ShapeOf
from ...onnx_reader import modules
from ..schema import Schema, register_schemas

register_schemas(
    Schema("nnmod.formats:OnnxInput", modules.OnnxInput, "rank"),
    Schema("nnmod.formats:OnnxLogSoftMax", modules.OnnxLogSoftMax, "dimension"),
    Schema("nnmod.formats:OnnxOperator", modules.OnnxOperator, "program constants"),
    Schema("nnmod.formats:OnnxParameter", modules.OnnxParameter, "weight gradWeight"),
    Schema("nnmod.formats:ShapeOf", ShapeOf),
)
