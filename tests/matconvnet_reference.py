"""MatConvNet's layers from their documented formulas, in float64 and its own H x W x C x N axes."""

import numpy as np


def to_matlab(x):
    return x.transpose(2, 3, 1, 0).astype(np.float64)


def from_matlab(x):
    return x.transpose(3, 2, 0, 1)


def extract_windows(x, size, stride, pad, fill, dilate=(1, 1)):
    x = np.pad(x, [pad[:2], pad[2:], (0, 0), (0, 0)], constant_values=fill)
    h, w = ((k - 1) * d + 1 for k, d in zip(size, dilate, strict=True))
    return np.array(
        [
            [
                x[i : i + h : dilate[0], j : j + w : dilate[1]]
                for j in range(0, x.shape[1] - w + 1, stride[1])
            ]
            for i in range(0, x.shape[0] - h + 1, stride[0])
        ]
    )


def convolve(x, f, b=0, stride=(1, 1), pad=(0, 0, 0, 0), dilate=(1, 1)):
    groups = x.shape[2] // f.shape[2]
    patches = np.split(extract_windows(x, f.shape[:2], stride, pad, 0, dilate), groups, 4)
    pairs = zip(patches, np.split(f, groups, 3), strict=True)
    y = np.concatenate([np.einsum("ijuvcn,uvck->ijkn", *pair) for pair in pairs], 2)
    return y + np.reshape(b, (-1, 1))


def convolve_transposed(x, f, b, upsample, crop, groups):
    h, w, depth, inputs = f.shape
    a, c = upsample
    size = (x.shape[0] - 1) * a + h, (x.shape[1] - 1) * c + w
    y = np.zeros((*size, depth * groups, x.shape[3]))
    for i, j, channel in np.ndindex(x.shape[:3]):
        first = channel // (inputs // groups) * depth
        patch = y[i * a : i * a + h, j * c : j * c + w, first : first + depth]
        patch += f[..., channel, None] * x[i, j, channel]
    return y[crop[0] : size[0] - crop[1], crop[2] : size[1] - crop[3]] + np.reshape(b, (-1, 1))


def apply_pooling(x, size, stride, pad, method):
    reduce = np.nanmax if method == "max" else np.nanmean
    return reduce(extract_windows(x, size, stride, pad, np.nan), axis=(2, 3))


def apply_batch_norm(x, gain, bias, moments=None, epsilon=1e-5):
    if moments is None:
        moments = np.stack([x.mean((0, 1, 3)), np.sqrt(x.var((0, 1, 3)) + epsilon)], 1)
    return gain.reshape(-1, 1) * (x - moments[:, :1]) / moments[:, 1:] + bias.reshape(-1, 1)


def apply_lrn(x, size, kappa, alpha, beta):
    neighbours = [
        x[:, :, max(k - (size - 1) // 2, 0) : k + size // 2 + 1] for k in range(x.shape[2])
    ]
    return x / (kappa + alpha * np.stack([(part**2).sum(2) for part in neighbours], 2)) ** beta


def pool_rois(x, rois, bin_counts, scale, method):
    """`rois` is 5 x K, counted from 1."""
    y = np.zeros((*bin_counts, x.shape[2], rois.shape[1]))
    for i, j, k in np.ndindex(*bin_counts, rois.shape[1]):
        u0, v0, u1, v1 = np.floor(scale * (rois[1:, k] - 1) + 0.5).astype(int)
        h = v1 - v0 + 1
        w = u1 - u0 + 1
        rows = slice(v0 + i * h // bin_counts[0], v0 - (-(i + 1) * h // bin_counts[0]))
        columns = slice(u0 + j * w // bin_counts[1], u0 - (-(j + 1) * w // bin_counts[1]))
        if (values := x[rows, columns, :, int(rois[0, k]) - 1]).size:
            y[i, j, :, k] = values.max((0, 1)) if method == "max" else values.mean((0, 1))
    return y


def warp_affine(x, coefficients, height, width):
    """An affine grid, and bilinear sampling on it. `coefficients` is 6 x M N."""
    count = coefficients.shape[1]
    y = np.zeros((height, width, x.shape[2], count))
    for i, j, n in np.ndindex(height, width, count):
        v = 2 * i / (height - 1) - 1
        u = 2 * j / (width - 1) - 1
        c = coefficients[:, n]
        coordinates = c[0] * v + c[1] * u + c[4], c[2] * v + c[3] * u + c[5]
        weights = [
            np.maximum(0, 1 - abs(np.arange(size) - (coordinate + 1) * (size - 1) / 2))
            for coordinate, size in zip(coordinates, x.shape[:2], strict=True)
        ]
        y[i, j, :, n] = np.einsum("h,w,hwc->c", *weights, x[..., n * x.shape[3] // count])
    return y
