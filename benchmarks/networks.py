"""The benchmarked networks. Each peer's engine translates these same modules."""

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import numpy as np

import nnmod as nn

BATCH_COUNT = 4


class Network(NamedTuple):
    batch_size: int
    sample_shape: tuple[int, ...]
    create_layers: Callable[[], list[nn.Module]]

    def build(self) -> nn.Sequential:
        nn.manualSeed(0)
        return nn.Sequential(*self.create_layers(), nn.LogSoftMax())

    def create_batches(self, size: int | None = None) -> list[tuple[np.ndarray, np.ndarray]]:
        random = np.random.default_rng(0)
        size = size or self.batch_size
        inputs = random.standard_normal((BATCH_COUNT, size, *self.sample_shape), np.float32)
        return list(zip(inputs, random.integers(0, 10, (BATCH_COUNT, size)), strict=True))


def create_mlp(widths: list[int], *hidden_factories: Callable[[], nn.Module]) -> list[nn.Module]:
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(widths):
        layers += [create_layer() for create_layer in hidden_factories if layers] + [
            nn.Linear(inputs, outputs)
        ]
    return layers


def create_convolution(
    inputs: int, outputs: int, size: int, stride: int = 1, padding: int = 0
) -> nn.Module:
    return nn.SpatialConvolution(inputs, outputs, size, size, stride, stride, padding)


def create_pooling(size: int = 2, stride: int = 2, padding: int = 0) -> nn.Module:
    return nn.SpatialMaxPooling(size, size, stride, stride, padding, padding)


def create_flatten() -> nn.Module:
    return nn.View(-1).setNumInputDims(3)


def create_normalized_convolution(
    inputs: int, outputs: int, size: int = 3, stride: int = 1
) -> list[nn.Module]:
    return [
        create_convolution(inputs, outputs, size, stride, size // 2),
        nn.SpatialBatchNormalization(outputs),
    ]


def create_residual_block(inputs: int, outputs: int) -> list[nn.Module]:
    stride = outputs // inputs
    body = [
        *create_normalized_convolution(inputs, outputs, 3, stride),
        nn.ReLU(),
        *create_normalized_convolution(outputs, outputs),
    ]
    shortcut = create_normalized_convolution(inputs, outputs, 1, stride) if stride > 1 else []
    branches = nn.ConcatTable(nn.Sequential(*body), nn.Sequential(*shortcut))
    return [branches, nn.CAddTable(), nn.ReLU()]


def create_small_resnet() -> list[nn.Module]:
    layers: list[nn.Module] = []
    for inputs, outputs, stride in (3, 16, 1), (16, 32, 2), (32, 64, 2):
        layers += [
            *create_normalized_convolution(inputs, outputs, 3, stride),
            nn.ReLU(),
            *create_residual_block(outputs, outputs),
        ]
    return [*layers, nn.SpatialAveragePooling(8, 8), create_flatten(), nn.Linear(64, 10)]


def create_resnet18() -> list[nn.Module]:
    layers = [*create_normalized_convolution(3, 64, 7, 2), nn.ReLU(), create_pooling(3, 2, 1)]
    for inputs, outputs in (64, 64), (64, 128), (128, 256), (256, 512):
        layers += create_residual_block(inputs, outputs) + create_residual_block(outputs, outputs)
    return [*layers, nn.SpatialAveragePooling(7, 7), create_flatten(), nn.Linear(512, 1000)]


def create_mobilenet() -> list[nn.Module]:
    layers = [*create_normalized_convolution(3, 32, 3, 2), nn.ReLU()]
    for inputs, outputs, stride in (32, 64, 1), (64, 128, 2), (128, 128, 1), (128, 256, 2):
        layers += [
            nn.SpatialConvolution(inputs, inputs, 3, 3, stride, stride, 1, 1, groups=inputs),
            nn.SpatialBatchNormalization(inputs),
            nn.ReLU(),
            *create_normalized_convolution(inputs, outputs, 1),
            nn.ReLU(),
        ]
    return [*layers, nn.SpatialAveragePooling(8, 8), create_flatten(), nn.Linear(256, 10)]


def create_transformer() -> list[nn.Module]:
    blocks = [nn.TransformerBlock(64, 4, causal=True) for _ in range(2)]
    return [*blocks, nn.LayerNorm(64), nn.Mean(-2), nn.Linear(64, 10)]


def create_lenet() -> list[nn.Module]:
    return [
        create_convolution(1, 20, 5),
        create_pooling(),
        create_convolution(20, 50, 5),
        create_pooling(),
        create_flatten(),
        *create_mlp([800, 500, 10], nn.ReLU),
    ]


def create_tutorial_convnet() -> list[nn.Module]:
    features = [
        create_convolution(3, 64, 5),
        nn.ReLU(),
        create_pooling(),
        create_convolution(64, 64, 5),
        nn.ReLU(),
        create_pooling(),
    ]
    return [*features, create_flatten(), nn.Dropout(), *create_mlp([1600, 128, 10], nn.ReLU)]


def create_l2_tutorial_convnet() -> list[nn.Module]:
    layers: list[nn.Module] = []
    for inputs in (3, 64):
        layers += [
            create_convolution(inputs, 64, 5),
            nn.Tanh(),
            nn.SpatialLPPooling(64, 2, 2, 2, 2, 2),
        ]
        layers += [nn.SpatialSubtractiveNormalization(64, np.exp(-(np.linspace(-2, 2, 7) ** 2)))]
    return [*layers, create_flatten(), *create_mlp([1600, 128, 10], nn.Tanh)]


def create_odd_convnet() -> list[nn.Module]:
    layers = [
        create_convolution(3, 27, 3, 1, 1),
        nn.Tanh(),
        create_pooling(3, 2),
        create_convolution(27, 43, 5, 1, 2),
        nn.ReLU(),
    ]
    layers += [nn.SpatialAveragePooling(3, 3, 2, 2), create_convolution(43, 70, 3), nn.ReLU()]
    return [*layers, create_flatten(), nn.Linear(70 * 16, 10)]


STANDARD_NETWORKS = {
    "tiny-mlp": Network(32, (32,), lambda: create_mlp([32, 64, 64, 10], nn.ReLU)),
    "mlp": Network(64, (784,), lambda: create_mlp([784, 256, 10], nn.Tanh)),
    "deep-mlp": Network(256, (512,), lambda: create_mlp([512] * 5, nn.ReLU, nn.Dropout)),
    "lenet": Network(64, (1, 28, 28), create_lenet),
    "tutorial": Network(64, (3, 32, 32), create_tutorial_convnet),
    "odd-convnet": Network(50, (3, 30, 30), create_odd_convnet),
    "lstm": Network(
        32, (50, 32), lambda: [nn.LSTM(32, 128), nn.Select(-2, -1), nn.Linear(128, 10)]
    ),
    "resnet": Network(64, (3, 32, 32), create_small_resnet),
    "mobilenet": Network(32, (3, 64, 64), create_mobilenet),
    "transformer": Network(16, (128, 64), create_transformer),
}
LARGE_NETWORKS = {
    "resnet-18": Network(16, (3, 224, 224), create_resnet18),
    "l2-tutorial": Network(64, (3, 32, 32), create_l2_tutorial_convnet),
}
NETWORKS = STANDARD_NETWORKS | LARGE_NETWORKS
