"""Errors for the names that other libraries give to optimizers."""

from collections.abc import Iterable

# By lowercase name without underscores. Names that differ only in that way need no entry.
_EQUIVALENT_NAMES = {
    "lrscheduler": "schedules",
    "fista": "FistaLS",
    "nesterov": "nag",
    "minimize": "scipy",
    "clipgradnorm": "clipped",
    "clipgradvalue": "clipped",
}


def create_attribute_error(name: str, public_names: Iterable[str]) -> AttributeError:
    """The error for `optim.<name>`, with the correct spelling if there is one."""
    spellings = _EQUIVALENT_NAMES | {public.lower(): public for public in public_names}
    message = f"module 'optim' has no attribute {name!r}"
    spelling = spellings.get(name.lower().replace("_", ""))
    if spelling is not None and not name.startswith("_"):
        message += (
            f"; use optim.{spelling}. Optimizers are functions that are called at each step: "
            "optim.method(feval, x, config)"
        )
    return AttributeError(message)
