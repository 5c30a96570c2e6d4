"""Per-layer diagnostics and profiles of an epoch."""

import cProfile
import io
import pstats
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from optim.runtime import to_host
from optim.tables import Table

from ..core.axes import run_batched
from ..core.module import Module
from ..core.multipliers import get_layer_name, get_named_parameters, get_parameter_view
from ..trees import ArrayTree, iter_leaves

_MAX_PROFILED_FUNCTIONS = 40


def compute_layer_diagnostics(
    model: Module, initial_parameters: np.ndarray, inputs: ArrayTree
) -> list[Table]:
    """Root mean squares for each parameter array, after an epoch.

    They are of its values, its last gradient, its change since `initial_parameters`, and its
    layer's output for `inputs`.
    """
    flat, gradient = model.getParameters()
    vectors = {"value": to_host(flat), "gradient": to_host(gradient)}
    vectors["change"] = vectors["value"] - initial_parameters
    run_batched(model.evaluate().forward, inputs)
    layers = [module for module in model.listModules() if get_named_parameters(module)]
    return [
        {
            "name": f"{get_layer_name(layer) or f'{type(layer).__name__} {index}'}.{name}",
            **{
                key: _compute_rms(get_parameter_view(vector, array, flat))
                for key, vector in vectors.items()
            },
            "output": _compute_rms(layer.output),
        }
        for index, layer in enumerate(layers)
        for name, array in get_named_parameters(layer).items()
    ]


def _compute_rms(value: ArrayTree) -> float:
    arrays = [to_host(leaf).astype(np.float64) for leaf in iter_leaves(value)]
    return float(np.sqrt(sum((a**2).sum() for a in arrays) / max(1, sum(a.size for a in arrays))))


@contextmanager
def record_profile(reports: list[str]) -> Iterator[None]:
    """Append cProfile's report on the block to `reports`."""
    with cProfile.Profile() as profile:
        yield
    text = io.StringIO()
    pstats.Stats(profile, stream=text).sort_stats("cumulative").print_stats(_MAX_PROFILED_FUNCTIONS)
    reports.append(text.getvalue())
