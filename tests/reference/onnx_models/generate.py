"""Exports five tiny architectures with both of PyTorch's exporters, and stores PyTorch's results.

Run with torch 2.16 and onnxscript. For each model, `expected.npz` has an input of other sizes than
the exported example, the output, and the gradient of the first parameter for the loss sum(y^2) / 2.
"""

import math
from pathlib import Path

import numpy as np
import onnx
import torch
from torch import nn
from torch.nn import functional

WIDTH = 8


def create_block(input_count, output_count, kernel, stride=1, groups=1, activation=nn.ReLU):
    convolution = nn.Conv2d(
        input_count, output_count, kernel, stride, kernel // 2, groups=groups, bias=False
    )
    return nn.Sequential(convolution, nn.BatchNorm2d(output_count), activation())


class ResNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 4, 3, 2, 1), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
        self.norm = nn.BatchNorm2d(4)
        self.body = nn.Sequential(
            create_block(4, 6, 3, 2), create_block(6, 6, 3, activation=nn.Identity)
        )
        self.shortcut = create_block(4, 6, 1, 2, activation=nn.Identity)
        self.head = nn.Linear(6, 5)

    def forward(self, x):
        x = self.norm(self.stem(x))
        x = functional.relu(self.body(x) + self.shortcut(x))
        return self.head(functional.adaptive_avg_pool2d(x, 1).flatten(1))


class MobileNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 4, 3, 2, 1), nn.Hardswish())
        self.expand = create_block(4, 8, 1, activation=nn.ReLU6)
        self.depthwise = create_block(8, 8, 3, groups=8, activation=nn.SiLU)
        self.gate = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(8, 8, 1), nn.Hardsigmoid())
        self.project = create_block(8, 4, 1, activation=nn.Identity)
        self.head = nn.Sequential(nn.Dropout(0.2), nn.Linear(4, 5))

    def forward(self, x):
        x = self.stem(x)
        y = self.depthwise(self.expand(x))
        x = x + self.project(y * self.gate(y))
        return self.head(x.mean((2, 3)).view(x.size(0), -1))


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.GroupNorm(2, 4), nn.SiLU())
        self.second = nn.Sequential(
            nn.MaxPool2d(2),
            nn.Conv2d(4, 4, 3, padding=1, padding_mode="reflect"),
            nn.InstanceNorm2d(4, affine=True),
            nn.LeakyReLU(0.1),
        )
        self.third = nn.Sequential(nn.AvgPool2d(2), nn.Conv2d(4, 4, 1), nn.Upsample(scale_factor=2))
        self.up = nn.ConvTranspose2d(8, 4, 2, 2)
        self.head = nn.Conv2d(8, 2, 1)

    def forward(self, x):
        first = self.first(x)
        second = self.second(first)
        third = functional.interpolate(self.third(second), second.shape[2:], mode="bilinear")
        y = self.up(torch.cat([second, third], 1))
        y = functional.pad(y, [0, first.size(3) - y.size(3), 0, first.size(2) - y.size(2)])
        return self.head(torch.cat([first, y], 1))


class ViT(nn.Module):
    def __init__(self):
        super().__init__()
        self.token = nn.Parameter(torch.zeros(1, 1, WIDTH))
        self.positions = nn.Parameter(torch.zeros(1, 5, WIDTH))
        self.patches = nn.Conv2d(3, WIDTH, 4, 4)
        self.block = nn.TransformerEncoderLayer(
            WIDTH, 2, 12, activation="gelu", batch_first=True, norm_first=True
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 5))

    def forward(self, x):
        x = self.patches(x).flatten(2).transpose(1, 2)
        x = torch.cat([self.token.expand(x.size(0), -1, -1), x], 1) + self.positions
        return self.head(self.block(x)[:, 0])


class Bert(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(20, WIDTH)
        self.positions = nn.Embedding(16, WIDTH)
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH) for _ in range(3))
        self.projections = nn.ModuleList(nn.Linear(WIDTH, 3 * WIDTH) for _ in range(2))
        self.feedforward = nn.Sequential(nn.Linear(WIDTH, 12), nn.GELU(), nn.Linear(12, WIDTH))
        self.head = nn.Linear(WIDTH, 3)

    def split_heads(self, x, index):
        parts = self.projections[index](x).chunk(3, -1)
        return [part.view(*x.shape[:2], 2, -1).transpose(1, 2) for part in parts]

    def forward(self, tokens, mask):
        x = self.norms[0](self.words(tokens) + self.positions(torch.arange(tokens.size(1))))
        mask = mask[:, None, None, :]
        query, key, value = self.split_heads(x, 0)
        scores = query @ key.transpose(-1, -2) / math.sqrt(WIDTH / 2)
        scores = scores + (1.0 - mask.float()) * torch.finfo(torch.float32).min
        x = self.norms[1](x + (scores.softmax(-1) @ value).transpose(1, 2).flatten(2))
        y = functional.scaled_dot_product_attention(*self.split_heads(x, 1), mask.bool())
        x = self.norms[2](x + self.feedforward(y.transpose(1, 2).flatten(2)))
        return self.head(x[:, 0].tanh())


def create_inputs(model, batch_size, size):
    """The arguments of `model`, and the dynamic axes of each."""
    if isinstance(model, Bert):
        mask = torch.arange(size) < size - torch.arange(batch_size)[:, None]
        return (torch.randint(20, (batch_size, size)), mask.long()), (0, 1)
    if isinstance(model, ViT):
        return (torch.randn(batch_size, 3, 8, 8),), (0,)
    return (torch.randn(batch_size, 3, 2 * size + 1, 2 * size + 3),), (0, 2, 3)


def export_model(model, directory, name):
    inputs, axes = create_inputs(model, 2, 9)
    names = [f"input{index}" for index in range(len(inputs))]
    dynamic_axes = {x: {axis: f"axis{axis}" for axis in axes} for x in names}
    dynamic_shapes = tuple(dict.fromkeys(axes, torch.export.Dim.AUTO) for _ in names)
    for exporter, options in {
        "torchscript": {"dynamo": False, "dynamic_axes": dynamic_axes},
        "dynamo": {"dynamo": True, "dynamic_shapes": dynamic_shapes, "external_data": False},
    }.items():
        path = directory / f"{name}_{exporter}.onnx"
        torch.onnx.export(model, inputs, path, input_names=names, **options)
        exported = onnx.load(path)
        for node in exported.graph.node:
            node.ClearField("metadata_props")  # stack traces, with local paths
        onnx.save(exported, path)


def generate_files():
    torch.manual_seed(0)
    directory = Path(__file__).parent
    expected = {}
    for model_class in (ResNet, MobileNet, UNet, ViT, Bert):
        name = model_class.__name__.lower()
        model = model_class().eval()
        for array in model.state_dict().values():
            if array.is_floating_point():
                array += 0.2 * torch.randn_like(array)
        export_model(model, directory, name)
        inputs, _ = create_inputs(model, 3, 7)
        output = model(*inputs)
        (output.square().sum() / 2).backward()
        parameter = next(model.parameters())
        arrays = {"output": output, "parameter": parameter, "gradient": parameter.grad}
        arrays |= {f"input{index}": x for index, x in enumerate(inputs)}
        expected |= {f"{name}_{key}": array.detach().numpy() for key, array in arrays.items()}
    np.savez(directory / "expected.npz", **expected)


if __name__ == "__main__":
    generate_files()
