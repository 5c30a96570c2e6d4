"""Pooling over three spatial axes. Arguments are in the order time, width, height."""

from .standard import AveragePooling, MaxPooling, Pooling

__all__ = ["VolumetricAveragePooling", "VolumetricDilatedMaxPooling", "VolumetricMaxPooling"]


class VolumetricPooling(Pooling):
    """The base of pooling over (C, T, H, W)."""

    axes = "THW"

    def __init__(
        self,
        kT: int,
        kW: int,
        kH: int,
        dT: int | None = None,
        dW: int | None = None,
        dH: int | None = None,
        padT: int = 0,
        padW: int = 0,
        padH: int = 0,
    ) -> None:
        dT = kT if dT is None else dT
        dW = kW if dW is None else dW
        dH = kH if dH is None else dH
        self._configure_windows(
            kT=kT, kW=kW, kH=kH, dT=dT, dW=dW, dH=dH, padT=padT, padW=padW, padH=padH
        )


class VolumetricMaxPooling(VolumetricPooling, MaxPooling):
    """3-D max pooling of (C, T, H, W) or a batch of such.

    Each axis follows the formulas of SpatialMaxPooling. Arguments are in the order time, width,
    height. The stride defaults to the window size.
    """


class VolumetricAveragePooling(VolumetricPooling, AveragePooling):
    """3-D average pooling of (C, T, H, W) or a batch of such.

    Each axis follows the formulas of SpatialAveragePooling, but the stride defaults to the window
    size. Arguments are in the order time, width, height.
    """


class VolumetricDilatedMaxPooling(VolumetricMaxPooling):
    """3-D max pooling of (C, T, H, W) or a batch of such, with a dilated window.

    Each axis follows the formula of SpatialDilatedMaxPooling.
    """

    def __init__(
        self,
        kT: int,
        kW: int,
        kH: int,
        dT: int | None = None,
        dW: int | None = None,
        dH: int | None = None,
        padT: int = 0,
        padW: int = 0,
        padH: int = 0,
        dilationT: int = 1,
        dilationW: int = 1,
        dilationH: int = 1,
    ) -> None:
        # The dilation is set first, because it determines how much padding is valid.
        self._set_geometry({"dilationT": dilationT, "dilationW": dilationW, "dilationH": dilationH})
        super().__init__(kT, kW, kH, dT, dW, dH, padT, padW, padH)

    def _format_details(self) -> str:
        return f"({self._format_geometry()}, {self._format_per_axis('dilation')})"
