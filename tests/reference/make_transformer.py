"""Writes transformer.npz: PyTorch's results for the cases of tests/transformer_cases.py.

From the repository's root: PYTHONPATH=.:tests python tests/reference/make_transformer.py
"""

import numpy as np
import torch
from transformer_cases import CASES, REFERENCE_PATH, create_values, draw_inputs


def run_attention(module, inputs, causal):
    padding = inputs.pop() if inputs[-1].dtype == torch.bool else None
    query, key, value = (inputs + inputs[-1:] * 2)[:3]
    future = create_future_mask(query, key) if causal else None
    return module(query, key, value, padding, need_weights=False, attn_mask=future)[0]


def create_future_mask(query, key):
    return torch.ones(query.shape[1], key.shape[1], dtype=torch.bool).triu(1)


def create_layer(layer_class, **options):
    return layer_class(4, 2, 6, dropout=0.0, batch_first=True, **options)


ATTENTION = torch.nn.MultiheadAttention(4, 2, batch_first=True)
COUNTERPARTS = {
    "layer_norm": (torch.nn.LayerNorm((3, 4)), lambda m, x: m(*x)),
    "rms_norm": (torch.nn.RMSNorm(4, 1e-6), lambda m, x: m(*x)),
    "group_norm": (torch.nn.GroupNorm(2, 4), lambda m, x: m(*x)),
    "instance_norm": (torch.nn.InstanceNorm2d(4, affine=True), lambda m, x: m(*x)),
    "self_attention": (ATTENTION, lambda m, x: run_attention(m, x, False)),
    "causal_padded_attention": (ATTENTION, lambda m, x: run_attention(m, x, True)),
    "cross_attention": (ATTENTION, lambda m, x: run_attention(m, x, False)),
    "causal_cross_attention": (ATTENTION, lambda m, x: run_attention(m, x, True)),
    "pre_norm_block": (
        create_layer(torch.nn.TransformerEncoderLayer, activation="gelu", norm_first=True),
        lambda m, x: m(x[0], create_future_mask(x[0], x[0])),
    ),
    "post_norm_block": (
        create_layer(torch.nn.TransformerEncoderLayer, bias=False),
        lambda m, x: m(x[0], src_key_padding_mask=x[1]),
    ),
    "decoder_block": (
        create_layer(torch.nn.TransformerDecoderLayer, activation="gelu", norm_first=True),
        lambda m, x: m(*x[:2], create_future_mask(x[0], x[0]), memory_key_padding_mask=x[2]),
    ),
}


def compute_results(name):
    module, run_module = COUNTERPARTS[name]
    parameters = list(module.double().parameters())
    flat = torch.tensor(create_values(sum(p.numel() for p in parameters), 1))
    torch.nn.utils.vector_to_parameters(flat, parameters)
    inputs = [torch.tensor(x, requires_grad=x.dtype != bool) for x in draw_inputs(name)]
    output = run_module(module, list(inputs))
    sequences = [x for x in inputs if x.requires_grad]
    grad_output = torch.tensor(create_values(output.shape, 2))
    gradients = torch.autograd.grad(output, sequences + parameters, grad_output)
    return np.concatenate([x.detach().numpy().ravel() for x in (output, *gradients)])


if __name__ == "__main__":
    np.savez(REFERENCE_PATH, **{name: compute_results(name) for name in CASES})
