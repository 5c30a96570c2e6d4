"""One module per library. Each `create_*_step` function returns the function to time."""

import importlib

LEARNING_RATE = 0.01
MOMENTUM = 0.9
WEIGHT_DECAY = 5e-4


def import_engine(engine):
    """The module and the variant for a name of the form LIBRARY[:VARIANT]."""
    library, _, variant = engine.partition(":")
    return importlib.import_module(f"{__name__}.{library}_engine"), variant
