"""Serialized names and fields of the criterions. See `native.schema`."""

from .... import criterions
from ..schema import Schema, register_schemas

register_schemas(
    Schema(
        "nnmod:ModuleCriterion",
        criterions.ModuleCriterion,
        "criterion inputModule targetModule castTarget",
    ),
    Schema("nnmod:MultiCriterion", criterions.MultiCriterion, "criterions weights"),
    Schema(
        "nnmod:ParallelCriterion", criterions.ParallelCriterion, "criterions weights repeatTarget"
    ),
    Schema(
        "nnmod:ClassNLLCriterion", criterions.ClassNLLCriterion, "sizeAverage weights ignoreIndex"
    ),
    Schema(
        "nnmod:CrossEntropyCriterion",
        criterions.CrossEntropyCriterion,
        "sizeAverage weights ignoreIndex labelSmoothing classAxis",
    ),
    Schema(
        "nnmod:SpatialClassNLLCriterion",
        criterions.SpatialClassNLLCriterion,
        "sizeAverage weights ignoreIndex",
    ),
    Schema(
        "nnmod:HingeEmbeddingCriterion", criterions.HingeEmbeddingCriterion, "sizeAverage margin"
    ),
    Schema("nnmod:MarginCriterion", criterions.MarginCriterion, "sizeAverage margin"),
    Schema("nnmod:MultiLabelMarginCriterion", criterions.MultiLabelMarginCriterion, "sizeAverage"),
    Schema(
        "nnmod:MultiMarginCriterion",
        criterions.MultiMarginCriterion,
        "sizeAverage p margin weights",
    ),
    Schema("nnmod:SoftMarginCriterion", criterions.SoftMarginCriterion, "sizeAverage"),
    Schema(
        "nnmod:CosineEmbeddingCriterion", criterions.CosineEmbeddingCriterion, "sizeAverage margin"
    ),
    Schema("nnmod:DistanceRatioCriterion", criterions.DistanceRatioCriterion, "sizeAverage"),
    Schema(
        "nnmod:L1HingeEmbeddingCriterion",
        criterions.L1HingeEmbeddingCriterion,
        "sizeAverage margin",
    ),
    Schema("nnmod:MarginRankingCriterion", criterions.MarginRankingCriterion, "sizeAverage margin"),
    Schema("nnmod:BCECriterion", criterions.BCECriterion, "sizeAverage weights"),
    Schema(
        "nnmod:BCEWithLogitsCriterion",
        criterions.BCEWithLogitsCriterion,
        "sizeAverage weights posWeight",
    ),
    Schema("nnmod:DistKLDivCriterion", criterions.DistKLDivCriterion, "sizeAverage"),
    Schema(
        "nnmod:MultiLabelSoftMarginCriterion",
        criterions.MultiLabelSoftMarginCriterion,
        "sizeAverage weights",
    ),
    Schema("nnmod:AbsCriterion", criterions.AbsCriterion, "sizeAverage"),
    Schema(
        "nnmod:ClassSimplexCriterion",
        criterions.ClassSimplexCriterion,
        "sizeAverage nClasses simplex",
    ),
    Schema("nnmod:L1Cost", criterions.L1Cost, "sizeAverage"),
    Schema("nnmod:MSECriterion", criterions.MSECriterion, "sizeAverage"),
    Schema("nnmod:SmoothL1Criterion", criterions.SmoothL1Criterion, "sizeAverage"),
    Schema(
        "nnmod:SpatialAutoCropMSECriterion", criterions.SpatialAutoCropMSECriterion, "sizeAverage"
    ),
    Schema("nnmod:WeightedMSECriterion", criterions.WeightedMSECriterion, "sizeAverage weight"),
    Schema(
        "nnmod:SequencerCriterion",
        criterions.SequencerCriterion,
        "criterion sizeAverage paddingValue numInputDims",
    ),
)
