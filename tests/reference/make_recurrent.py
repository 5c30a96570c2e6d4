"""Computes recurrent.h5 with PyTorch. The tests only read the file."""

import itertools
from pathlib import Path

import h5py
import torch
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

N, T, D, H = 4, 6, 3, 5
LENGTHS = [3, 6, 1, 4]


def compute_case(kind, direction_count, is_padded):
    options = {"nonlinearity": "relu"} if kind == "ReLU" else {}
    layer_class = torch.nn.RNN if options else getattr(torch.nn, kind)
    layer = layer_class(D, H, batch_first=True, bidirectional=direction_count == 2, **options)
    x = torch.randn(N, T, D, requires_grad=True)
    initial = [
        torch.randn(direction_count, N, H).requires_grad_() for _ in range(1 + (kind == "LSTM"))
    ]
    layer_input = pack_padded_sequence(x, LENGTHS, True, enforce_sorted=False) if is_padded else x
    y, final = layer(layer_input, tuple(initial) if kind == "LSTM" else initial[0])
    outputs = [pad_packed_sequence(y, True)[0] if is_padded else y]
    outputs += final if kind == "LSTM" else [final]
    gradOutputs = [torch.randn_like(output) for output in outputs]
    torch.autograd.backward(outputs, gradOutputs)
    case = {"lengths": torch.tensor(LENGTHS)} if is_padded else {}
    for name, parameter in layer.named_parameters():
        case |= {f"parameters/{name}": parameter, f"gradParameters/{name}": parameter.grad}
    gradInputs = [x.grad, *(state.grad for state in initial)]
    groups = zip(
        ("input", "output", "gradOutput", "gradInput"),
        ([x, *initial], outputs, gradOutputs, gradInputs),
        strict=True,
    )
    for group, tensors in groups:
        case |= {f"{group}/{name}": tensor for name, tensor in zip("xhc", tensors, strict=False)}
    return case


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)
    with h5py.File(Path(__file__).with_name("recurrent.h5"), "w") as file:
        for kind, direction_count, is_padded in itertools.product(
            ("LSTM", "GRU", "RNN", "ReLU"), (1, 2), (0, 1)
        ):
            for name, tensor in compute_case(kind, direction_count, is_padded).items():
                file[f"{kind}.{direction_count}.{'padded' if is_padded else 'full'}/{name}"] = (
                    tensor.detach()
                )
