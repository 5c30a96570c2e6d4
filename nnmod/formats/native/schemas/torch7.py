"""Serialized names of the classes that only Torch7 files produce. See `native.schema`."""

from ...torch7 import recurrent, softmax, waifu2x
from ..schema import Schema, register_schemas

register_schemas(
    Schema("nnmod.torch7:SoftMax", softmax.SoftMax),
    Schema("nnmod.torch7:LogSoftMax", softmax.LogSoftMax),
    Schema("nnmod.torch7:SoftMin", softmax.SoftMin),
    Schema("nnmod.torch7:SpatialSoftMax", softmax.SpatialSoftMax),
    Schema("nnmod.torch7:SpatialLogSoftMax", softmax.SpatialLogSoftMax),
    Schema("nnmod.torch7:InstanceSoftMax", softmax.InstanceSoftMax),
    Schema("nnmod.torch7:InstanceLogSoftMax", softmax.InstanceLogSoftMax),
    Schema("nnmod.torch7:LSTM", recurrent.LSTM),
    Schema("nnmod.torch7:VanillaRNN", recurrent.VanillaRNN),
    Schema("nnmod.torch7:LanguageModel", recurrent.LanguageModel, "idx_to_token token_to_idx"),
    Schema("nnmod.torch7:AuxiliaryLossTable", waifu2x.AuxiliaryLossTable, "index"),
    Schema("nnmod.torch7:DepthExpand2x", waifu2x.DepthExpand2x),
    Schema("nnmod.torch7:InplaceClip01", waifu2x.InplaceClip01),
    Schema("nnmod.torch7:ShakeShakeTable", waifu2x.ShakeShakeTable),
)
