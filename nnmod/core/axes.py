"""Tracks the batch axis and the class axis of the arrays in one forward pass.

The roles are stored in a side table, keyed by array identity, which exists for the duration of
`run_with_axis_roles`. Only identities and shapes are read, never values, and the backward pass does
not use the table. The rules of the built-in layers are in `nnmod.layers.axis_rules`.

The context variables are set only inside `Context.run`, so an interrupt cannot leave them set.
"""

import contextvars
import functools
import math
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from optim.runtime import Array, Shape
from optim.runtime.context import HAS_MODE, run_with

from ..trees import ArrayTree, is_table, iter_leaves

if TYPE_CHECKING:
    from .module import Module


class AxisRoles(NamedTuple):
    """What is known about the axes of one array. None means unknown, or absent.

    A reshape can merge the batch axis with its neighbours, so index i along `batch_axis` belongs to
    sample `(i // batch_stride) % batch_size`.
    """

    batch_size: int | None = None
    batch_axis: int | None = None
    batch_stride: int = 1
    class_axis: int | None = None

    def with_class_axis(self, class_axis: int | None) -> AxisRoles:
        return AxisRoles(self.batch_size, self.batch_axis, self.batch_stride, class_axis)

    def map_axes(self, function: Callable[[int], int | None]) -> AxisRoles:
        """The roles after each axis has moved to `function(axis)`."""
        batch_axis = None if self.batch_axis is None else function(self.batch_axis)
        class_axis = None if self.class_axis is None else function(self.class_axis)
        return AxisRoles(self.batch_size, batch_axis, self.batch_stride, class_axis)

    def insert_axis(self, inserted: int) -> AxisRoles:
        return self.map_axes(lambda axis: axis + (axis >= inserted))

    def remove_axis(self, removed: int) -> AxisRoles:
        return self.map_axes(lambda axis: None if axis == removed else axis - (axis > removed))

    def reshape(self, source: Shape, target: Shape) -> AxisRoles:
        """The roles after a C-order reshape. The class axis survives only if it stays intact."""
        if source == target:
            return self
        if 0 in source:
            return AxisRoles(self.batch_size)
        strides = [math.prod(target[axis + 1 :]) for axis in range(len(target))]
        class_axis = None
        if self.class_axis is not None and source[self.class_axis] > 1:
            extent = source[self.class_axis], math.prod(source[self.class_axis + 1 :])
            extents = list(zip(target, strides, strict=True))
            class_axis = extents.index(extent) if extent in extents else None
        if self.batch_axis is None or self.batch_size is None or not target:
            return AxisRoles(self.batch_size, class_axis=class_axis)
        sample_stride = self.batch_stride * math.prod(source[self.batch_axis + 1 :])
        candidates = [
            axis
            for axis, stride in enumerate(strides)
            if sample_stride % stride == 0
            and target[axis] * stride % (sample_stride * self.batch_size) == 0
        ]
        if not candidates:
            raise ValueError(
                f"reshaping {source} to {target} mixes the {self.batch_size} samples of the batch; "
                "give View the rank of one sample with setNumInputDims, or Reshape batchMode=True"
            )
        # Only a batch of one has several candidates.
        axis = next((a for a in candidates if target[a] == self.batch_size), candidates[0])
        return AxisRoles(self.batch_size, axis, sample_stride // strides[axis], class_axis)

    def reject_batch_axis(self, *axes: int, remedy: str = "") -> None:
        """Raise ValueError if a layer that operates along `axes` would mix the samples."""
        if self.batch_axis in axes:
            remedy = remedy or "count the axis from the end, or give the rank of one sample"
            raise ValueError(
                f"axis {self.batch_axis} of the input is the batch axis, so the layer would "
                f"operate across the {self.batch_size} samples instead of within each; {remedy}"
            )


type AxisSnapshot = tuple[AxisRoles, ...]
"""The roles of a tree's arrays, in depth-first order. It is empty if none of them has any."""

type _RoleTable = dict[int, tuple[weakref.ref[Array], AxisRoles]]

NO_ROLES = AxisRoles()

_BATCHED = contextvars.ContextVar("batched", default=False)
_ROLE_TABLE = contextvars.ContextVar[_RoleTable | None]("axis_roles", default=None)


def is_batched() -> bool:
    """Whether the current pass is over a batch, even one of size 1."""
    return _BATCHED.get()


def run_batched[**Arguments, Result](
    function: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs
) -> Result:
    """Call `function` with `is_batched()` true. The copied context cannot outlive the call."""
    return run_with(_BATCHED, True, functools.partial(function, *args, **kwargs))


def run_unbatched[Result](function: Callable[..., Result], *args: object) -> Result:
    """Call `function`, which takes one sample of a batch, with `is_batched()` false."""
    context = contextvars.copy_context()
    context.run(_BATCHED.set, False)
    return context.run(function, *args)


# The interface for the execution engine


def get_axis_roles(tree: object) -> AxisSnapshot:
    """A hashable snapshot of the roles that the arrays of `tree` have in the current pass."""
    snapshot = tuple(map(get_array_roles, iter_leaves(tree)))
    return snapshot if snapshot.count(NO_ROLES) < len(snapshot) else ()


def set_axis_roles(tree: object, snapshot: AxisSnapshot) -> None:
    """Assign a snapshot to the arrays of `tree`, such as a cached result. Needs no active pass."""
    if _ROLE_TABLE.get() is not None:
        for index, array in enumerate(iter_leaves(tree)):
            set_array_roles(array, snapshot[index] if snapshot else NO_ROLES)


def copy_axis_roles(source_tree: object, destination_tree: object) -> None:
    """Give each array of `destination_tree`, a copy or conversion, the roles of its source."""
    if source_tree is not destination_tree and _ROLE_TABLE.get() is not None:
        set_axis_roles(destination_tree, get_axis_roles(source_tree))


def get_input_roles(tree: object) -> AxisSnapshot:
    """The snapshot that `forward(tree)` starts with. A nested call inherits from its caller."""
    if _ROLE_TABLE.get() is not None:
        return get_axis_roles(tree)
    if not _BATCHED.get():
        return ()
    shapes = (getattr(leaf, "shape", ()) for leaf in iter_leaves(tree))
    return tuple(AxisRoles(shape[0], 0) if shape and shape[0] else NO_ROLES for shape in shapes)


def run_with_axis_roles[Result](
    tree: object, snapshot: AxisSnapshot, function: Callable[..., Result], *args: object
) -> Result:
    """Call `function(*args)` in a new pass, in which the arrays of `tree` have these roles."""
    context = contextvars.copy_context()
    context.run(HAS_MODE.set, True)
    context.run(_ROLE_TABLE.set, {})
    if snapshot:
        context.run(set_axis_roles, tree, snapshot)
    return context.run(function, *args)


def propagate_axis_roles(module: Module, input: ArrayTree, output: ArrayTree) -> None:
    """Assign roles to the `output` of a forward call. Raises ValueError if it mixed the samples."""
    table = _ROLE_TABLE.get()
    if table is None:
        return
    if is_table(output):
        if all(_is_tracked(table, array) for array in iter_leaves(output)):
            return
    elif _is_tracked(table, output):  # passed through, or produced by a child
        return
    # A user's override may compute something else than the built-in class that it derives from.
    if module._builtin or getattr(input, "ndim", -1) == getattr(output, "ndim", -2):
        apply_axis_rule(module, input, output)
    else:
        apply_default_axis_rule(module, input, output)


def validate_output_roles(snapshot: AxisSnapshot, output: ArrayTree) -> None:
    """Require the batch axis to come first in a model's `output`, whose roles are `snapshot`.

    The output of a `forward` that is nested in another pass may have any layout.
    """
    if snapshot and _ROLE_TABLE.get() is None:
        for roles, array in zip(snapshot, iter_leaves(output), strict=True):
            if roles.batch_axis and not roles.batch_size == array.shape[0] == 1:
                raise ValueError(
                    f"the samples lie along axis {roles.batch_axis} of the model's output of shape "
                    f"{array.shape}, but its first axis must be the batch axis; count the axes of "
                    "the layers that move it from the end, or give the rank of one sample"
                )


# The interface for layers and their rules


def get_array_roles(array: object) -> AxisRoles:
    table = _ROLE_TABLE.get()
    entry = None if table is None else table.get(id(array))
    return entry[1] if entry is not None and entry[0]() is array else NO_ROLES


def set_array_roles(array: Array, roles: AxisRoles) -> None:
    table = _ROLE_TABLE.get()
    if table is not None and getattr(array, "shape", None):
        table[id(array)] = weakref.ref(array), roles


def _is_tracked(table: _RoleTable, array: object) -> bool:
    entry = table.get(id(array))
    return entry is not None and entry[0]() is array


def ensure_axis_tracking[Owner](method: Callable[[Owner, Any], Any]) -> Callable[[Owner, Any], Any]:
    """Decorate a container's `updateOutput`, so that a direct call to it starts a pass."""

    @functools.wraps(method)
    def update_output(self: Owner, input: ArrayTree) -> object:
        if _ROLE_TABLE.get() is not None:
            return method(self, input)
        return run_with_axis_roles(input, get_input_roles(input), method, self, input)

    return update_output


def apply_default_axis_rule(module: Module, input: ArrayTree, output: ArrayTree) -> None:
    """Infer the roles from shapes alone, for a module that has no rule of its own."""
    if not is_table(output) and getattr(input, "shape", None) == output.shape:
        set_array_roles(output, get_array_roles(input))
        return
    table = _ROLE_TABLE.get() or {}
    # Without repetitions, so that long tables take linear time.
    sources = dict.fromkeys((array.shape, get_array_roles(array)) for array in iter_leaves(input))
    known_sources = [(shape, roles) for shape, roles in sources if roles != NO_ROLES]
    for array in iter_leaves(output):
        if not _is_tracked(table, array):
            set_array_roles(array, _infer_roles_from_shape(known_sources, array.shape))


def _infer_roles_from_shape(sources: list[tuple[Shape, AxisRoles]], shape: Shape) -> AxisRoles:
    """A source of equal shape passes on all its roles, and one of equal leading axes its batch."""
    result = NO_ROLES
    for source_shape, roles in sources:
        if source_shape == shape:
            return roles
        if result.batch_axis is None and roles.batch_size is not None:
            rank = 0 if roles.batch_axis is None else roles.batch_axis + 1
            is_aligned = source_shape[:rank] == shape[:rank]
            result = roles.with_class_axis(None) if is_aligned else AxisRoles(roles.batch_size)
    return result


apply_axis_rule = functools.singledispatch(apply_default_axis_rule)
"""`rule(module, input, output)` assigns the roles of `output`. Layers register their own."""
