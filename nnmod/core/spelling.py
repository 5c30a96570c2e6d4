"""Error messages for PyTorch's names, which name the equivalent here."""

import difflib
from collections.abc import Iterable
from typing import NoReturn

_CLASS_NAMES = {
    "AdaptiveAvgPool2d": "SpatialAdaptiveAveragePooling",
    "AdaptiveMaxPool2d": "SpatialAdaptiveMaxPooling",
    "AvgPool2d": "SpatialAveragePooling",
    "AvgPool3d": "VolumetricAveragePooling",
    "BatchNorm1d": "BatchNormalization",
    "BatchNorm2d": "SpatialBatchNormalization",
    "BatchNorm3d": "VolumetricBatchNormalization",
    "Conv1d": "TemporalConvolution",
    "Conv2d": "SpatialConvolution",
    "Conv3d": "VolumetricConvolution",
    "ConvTranspose2d": "SpatialFullConvolution",
    "ConvTranspose3d": "VolumetricFullConvolution",
    "Dropout2d": "SpatialDropout",
    "Dropout3d": "VolumetricDropout",
    "Embedding": "LookupTable",
    "KLDivLoss": "DistKLDivCriterion",
    "L1Loss": "AbsCriterion",
    "LocalResponseNorm": "SpatialCrossMapLRN",
    "MaxPool1d": "TemporalMaxPooling",
    "MaxPool2d": "SpatialMaxPooling",
    "MaxPool3d": "VolumetricMaxPooling",
    "MaxUnpool2d": "SpatialMaxUnpooling",
    "NLLLoss": "ClassNLLCriterion",
    "ReflectionPad2d": "SpatialReflectionPadding",
    "ReplicationPad2d": "SpatialReplicationPadding",
    "Upsample": "UpSampling",
    "ZeroPad2d": "SpatialZeroPadding",
}


class PyTorchMethod:
    """An attribute that does not exist. Unlike `__getattr__`, it slows no other failed lookup."""

    def __init__(self, equivalent: str) -> None:
        self._equivalent = equivalent

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, instance: object, owner: type) -> NoReturn:
        raise AttributeError(
            f"{owner.__name__!r} object has no attribute {self._name!r}; use {self._equivalent}"
        )


def describe_missing_class(name: str, public_names: Iterable[str]) -> str:
    by_lower_case = {known.lower(): known for known in public_names}
    expected = _CLASS_NAMES.get(name, name.replace("Loss", "Criterion")).lower()
    matches = difflib.get_close_matches(expected, by_lower_case, 1, 0.85)
    hint = f"; use nn.{by_lower_case[matches[0]]}" if matches else ""
    return f"module 'nnmod' has no attribute {name!r}{hint}"
