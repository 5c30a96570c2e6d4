"""The random numbers of a run. They depend only on its seed, the epoch and the rank."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from ..data import Augmented
from ..kernels.random import generator, manualSeed, preserve_rng_state


def draw_seed() -> int:
    """A new seed from the generator that `nn.manualSeed` controls."""
    return int(generator.integers(2**32))


def seed_generators(*entropy: int) -> None:
    """Seed the layers, and the global generators that a user's layer or dataset may draw from."""
    layer_seed, numpy_seed, python_seed = np.random.SeedSequence(entropy).generate_state(3).tolist()
    manualSeed(layer_seed)
    np.random.seed(numpy_seed)
    random.seed(python_seed)


@contextmanager
def preserve_generators() -> Iterator[None]:
    """Undo `seed_generators` on exit, so that the caller's later draws do not depend on it."""
    numpy_state = np.random.get_state()
    python_state = random.getstate()
    try:
        with preserve_rng_state():
            yield
    finally:
        np.random.set_state(numpy_state)
        random.setstate(python_state)


@contextmanager
def offset_augmentation_seeds(dataset: object, offset: int) -> Iterator[None]:
    """Add `offset` to the seed of each `Augmented` in a chain of views, inside the block.

    Otherwise epoch 1 of every run would apply the same crops and flips.
    """
    augmentations = []
    view: object = dataset
    while view is not None:
        if isinstance(view, Augmented):
            augmentations.append((view, view.seed))
        view = getattr(view, "__dict__", {}).get("dataset")
    try:
        for augmentation, seed in augmentations:
            augmentation.seed = seed + offset
        yield
    finally:
        for augmentation, seed in augmentations:
            augmentation.seed = seed
