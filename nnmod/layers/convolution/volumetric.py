"""Convolution over three spatial axes."""

from .standard import Convolution

__all__ = ["VolumetricConvolution"]


class VolumetricConvolution(Convolution):
    """3-D convolution of (nInputPlane, T, H, W) or a batch of such, to (nOutputPlane, T', H', W').

    Each axis follows the formulas of SpatialConvolution. Arguments are in the order time, width,
    height, and `weight` is (nOutputPlane, nInputPlane / groups, kT, kH, kW). `padW` defaults to
    `padT`, and `padH` to `padW`.
    """

    axes = "THW"

    def __init__(
        self,
        nInputPlane: int,
        nOutputPlane: int,
        kT: int,
        kW: int,
        kH: int,
        dT: int = 1,
        dW: int = 1,
        dH: int = 1,
        padT: int = 0,
        padW: int | None = None,
        padH: int | None = None,
        groups: int = 1,
    ) -> None:
        padW = padT if padW is None else padW
        padH = padW if padH is None else padH
        padding = {"padT": padT, "padW": padW, "padH": padH}
        self._configure_convolution(
            nInputPlane, nOutputPlane, groups, kT=kT, kW=kW, kH=kH, dT=dT, dW=dW, dH=dH, **padding
        )
