"""Heuristics that detect images with a wrong axis order or a wrong reshape."""

import numpy as np

_MIN_SIDE = 6  # smaller images have too few adjacent pixels to estimate a correlation
_MIN_CHANNELS_LAST_SIDE = 24
_NOISE_CORRELATION_THRESHOLD = 0.15
_WEAK_CORRELATION_THRESHOLD = 0.5
_CORRELATION_MARGIN = 0.01
_DISSIMILARITY_RATIO = 0.7


def is_image_batch(array: np.ndarray) -> bool:
    """Whether it is (N, C, H, W) or (N, H, H). Other 3-D arrays are more likely sequences."""
    return array.ndim == 4 or (array.ndim == 3 and array.shape[1] == array.shape[2])


def diagnose_layout(images: np.ndarray) -> str | None:
    """A description of the suspected layout error of finite `images`, or None.

    In a natural image in row-major order, the autocorrelation peaks at lags of 1 and of the width.
    """
    height, width = images.shape[-2:]
    if (
        images.ndim == 4
        and width in (1, 3, 4)
        and min(images.shape[1:3]) >= _MIN_CHANNELS_LAST_SIDE
    ):
        return (
            f"have samples of shape {images.shape[1:]}, which looks like (H, W, C); "
            "layers take (C, H, W), so use transpose(0, 3, 1, 2)"
        )
    if min(height, width) < _MIN_SIDE:
        return None
    correlation = _compute_autocorrelation(images.reshape(-1, height * width))
    if correlation is None:
        return None
    horizontal = correlation[1]
    vertical = correlation[width]
    # Scrambled samples that were sorted by class keep a weak correlation, without a row period.
    has_no_row_period = (
        0 < vertical <= horizontal < _WEAK_CORRELATION_THRESHOLD
        and vertical < correlation[width // 2] + _CORRELATION_MARGIN
    )
    if has_no_row_period or max(abs(horizontal), abs(vertical)) < _NOISE_CORRELATION_THRESHOLD:
        return (
            "look scrambled, or are noise: the correlation of adjacent pixels is only "
            f"{horizontal:.2f} horizontally and {vertical:.2f} vertically. A reshape that mixes "
            "samples causes this, as when pixels x samples is read as samples x pixels; "
            "plot them with picture=True"
        )
    # The true row length divides the sample size and is a local maximum of the correlation.
    candidate_lags = [
        lag
        for lag in range(_MIN_SIDE, height * width // 2)
        if images[0].size % lag == 0
        and correlation[lag] > max(correlation[lag - 1], correlation[lag + 1])
    ]
    best_lag = max(candidate_lags, key=lambda lag: correlation[lag], default=width)
    if 1 - correlation[best_lag] < _DISSIMILARITY_RATIO * (1 - vertical) - _CORRELATION_MARGIN:
        return (
            f"look scrambled: pixels correlate more at an offset of {best_lag} than at the width "
            f"{width}. A reshape instead of a transpose causes this, as when (H, W, C) is read as "
            "(C, H, W) or height and width are swapped; plot them with picture=True"
        )
    return None


def _compute_autocorrelation(channels: np.ndarray) -> np.ndarray | None:
    """The mean circular autocorrelation of the rows, by lag; None if every row is constant."""
    values = channels[channels.min(axis=1) < channels.max(axis=1)].astype(np.float64)
    if not len(values):
        return None
    values -= values.mean(axis=1, keepdims=True)
    values /= np.abs(values).max(axis=1, keepdims=True)
    power_spectrum = np.square(np.abs(np.fft.rfft(values))).sum(axis=0)
    covariance = np.fft.irfft(power_spectrum, channels.shape[1])
    return covariance / covariance[0]
