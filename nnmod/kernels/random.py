"""Random numbers: a NumPy generator for the host, and a counter-based one for kernels.

The kernels' state is an array that they advance themselves, so a replayed step draws new numbers.
"""

import json
import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from optim.runtime import Array, empty_like, namespace, to_host
from optim.runtime.arrays import get_device
from optim.runtime.cuda.driver import device_scope, get_cupy

from .arrays import as_strided
from .primitive import Primitive

generator = np.random.default_rng()
"""Initializes weights, and serves the layers that draw on the host."""

# Two 32-bit keys and the number of draws so far, for the CPU (None) and each GPU in use.
_states: dict[int | None, Array] = {None: np.array([*generator.integers(0, 2**32, 2), 0])}


def manualSeed(seed: int) -> None:
    """Seed initialization, dropout and every other layer's noise, so that a CPU run repeats."""
    if operator.index(seed) < 0:
        raise ValueError(f"a seed cannot be negative, got {seed}")
    generator.bit_generator.state = np.random.default_rng(seed).bit_generator.state
    _set_counters([*generator.integers(0, 2**32, 2), 0])


def getRNGState() -> dict[str, Any]:
    """All random state, in a form that `nn.save` takes."""
    latest = max((to_host(state) for state in _states.values()), key=lambda state: state[2])
    return {"host": json.dumps(generator.bit_generator.state), "kernels": latest.copy()}


def setRNGState(state: dict[str, Any]) -> None:
    """Restore a state that `getRNGState` returned."""
    generator.bit_generator.state = json.loads(state["host"])
    _set_counters(state["kernels"])


def has_drawn_numbers(before: dict[str, Any], after: dict[str, Any]) -> bool:
    """Whether two results of `getRNGState` differ."""
    return before["host"] != after["host"] or before["kernels"][2] != after["kernels"][2]


@contextmanager
def preserve_rng_state() -> Iterator[None]:
    """Restore the random state after the block."""
    state = getRNGState()
    try:
        yield
    finally:
        setRNGState(state)


def _set_counters(values: Any) -> None:
    values = np.asarray(values, np.int64)
    for device, state in _states.items():
        with device_scope(device):
            state[...] = namespace(state).asarray(values)


def get_kernel_state(device: int | None) -> Array:
    """The live state of a device's generator. A GPU starts from that of the CPU."""
    if device not in _states:
        with device_scope(device):
            _states[device] = get_cupy().asarray(_states[None])
    return _states[device]


class _Uniform(Primitive):
    def run(self, outputs: Sequence[Array], inputs: Sequence[object]) -> None:
        out, state = outputs
        vector = as_strided(out, (out.size,), (out.itemsize,))  # a view, as `out` is dense
        super().run([vector, state], inputs)


UNIFORM = _Uniform("uniform")


def uniform(like: Array) -> Array:
    """Uniform multiples of 2^-24 in [0, 1), in the shape, dtype and memory order of `like`."""
    out = empty_like(like)
    UNIFORM([out, get_kernel_state(get_device(like))], [], accumulates=True)
    return out


def reseed_device(like: Array, stream: int) -> None:
    """Change the key of the generator on `like`'s GPU: seeding gives every device the same."""
    get_kernel_state(get_device(like))[:1] ^= stream
