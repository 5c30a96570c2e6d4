"""Helpers for criterions that contain other criterions."""

from collections.abc import Callable

from optim.validation import prefix_error

from ..core.criterion import Criterion


def validate_criterion(owner: object, criterion: object) -> Criterion:
    """`criterion`, which must be a Criterion instance that does not contain `owner`."""
    owner_name = type(owner).__name__
    if not isinstance(criterion, Criterion):
        actual = (
            f"the class {criterion.__name__}" if isinstance(criterion, type) else repr(criterion)
        )
        raise TypeError(f"{owner_name} takes a criterion such as nn.MSECriterion(), got {actual}")
    if any(member is owner for member in criterion._collect_descendants()):
        raise ValueError(f"a {owner_name} cannot contain itself")
    return criterion


def call_with_error_prefix[Result](
    prefix: str, function: Callable[..., Result], *arguments: object
) -> Result:
    """`function(*arguments)` under `prefix_errors`, without the overhead of a context manager."""
    try:
        return function(*arguments)
    except (TypeError, ValueError) as error:
        prefix_error(error, prefix)
        raise
