"""Reproduces the effect that Torch7's in-place layers have on other readers of their input.

In nnmod `inplace` is only a hint, and no layer changes its input.
"""

from ... import layers
from ...core.module import Module

_DETERMINISTIC_CLASSES = (
    layers.AddConstant,
    layers.ELU,
    layers.HardTanh,
    layers.LeakyReLU,
    layers.MulConstant,
    layers.ReLU,
    layers.Sigmoid,
    layers.Tanh,
    layers.Threshold,
)


def overwrites_input(module: Module) -> bool:
    """Whether Torch7 writes the module's output into its input tensor."""
    is_elementwise = isinstance(module, (*_DETERMINISTIC_CLASSES, layers.Dropout, layers.RReLU))
    return is_elementwise and bool(getattr(module, "inplace", False))


def propagate_inplace_layers(branches: list[Module]) -> list[Module]:
    """Apply the in-place layers that start a branch to the other branches that see their result.

    Those are the later branches and an earlier Identity, whose output is the input tensor itself.
    """
    leading = [_find_leading_inplace_layers(branch) for branch in branches]
    result = []
    for index, branch in enumerate(branches):
        visible = leading if isinstance(branch, layers.Identity) else leading[:index]
        prefix = [layer.clone() for group in visible for layer in group]
        result.append(layers.Sequential(*prefix, branch) if prefix else branch)
    return result


def _find_leading_inplace_layers(branch: Module) -> list[Module]:
    """The deterministic in-place layers that run before any layer that allocates its output."""
    leading: list[Module] = []
    pending = [branch]
    while pending:
        module = pending.pop()
        if isinstance(module, layers.Sequential):
            pending += reversed(module.modules)
        elif overwrites_input(module):
            if isinstance(module, _DETERMINISTIC_CLASSES):
                leading.append(module)
        elif not isinstance(module, layers.Identity):
            break
    return leading
