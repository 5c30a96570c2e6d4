"""Dilated convolutions, whose kernel elements are spaced apart."""

from .standard import SpatialConvolution
from .volumetric import VolumetricConvolution

__all__ = ["SpatialDilatedConvolution", "VolumetricDilatedConvolution"]


class SpatialDilatedConvolution(SpatialConvolution):
    """2-D convolution whose kernel reads every dilationH-th row and dilationW-th column.

    Shapes are as for SpatialConvolution, with H' = (H + 2 padH - (kH - 1) dilationH - 1) // dH + 1.
    """

    def __init__(
        self,
        nInputPlane: int,
        nOutputPlane: int,
        kW: int,
        kH: int,
        dW: int = 1,
        dH: int = 1,
        padW: int = 0,
        padH: int | None = None,
        dilationW: int = 1,
        dilationH: int = 1,
        groups: int = 1,
    ) -> None:
        super().__init__(nInputPlane, nOutputPlane, kW, kH, dW, dH, padW, padH, groups)
        self._set_geometry({"dilationW": dilationW, "dilationH": dilationH})

    def _format_arguments(self) -> list[str]:
        return [*super()._format_arguments(), self._format_per_axis("dilation")]


class VolumetricDilatedConvolution(VolumetricConvolution):
    """3-D convolution of (nInputPlane, T, H, W) or a batch of such, with a dilated kernel.

    Each axis follows the formula of SpatialDilatedConvolution.
    """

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
        dilationT: int = 1,
        dilationW: int = 1,
        dilationH: int = 1,
        groups: int = 1,
    ) -> None:
        super().__init__(
            nInputPlane, nOutputPlane, kT, kW, kH, dT, dW, dH, padT, padW, padH, groups
        )
        self._set_geometry({"dilationT": dilationT, "dilationW": dilationW, "dilationH": dilationH})

    def _format_arguments(self) -> list[str]:
        return [*super()._format_arguments(), self._format_per_axis("dilation")]
