"""NumPy's functions on symbols. Each module registers its own on import."""

from . import elementwise, indexing, products, reductions, shapes  # noqa: F401
