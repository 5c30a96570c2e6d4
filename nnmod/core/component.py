"""What modules and criterions share: dtype and device, copying, and announcing changes."""

import copy
import functools
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, ClassVar, Self, overload

import numpy as np

from optim.runtime import Array, invalidate_trace
from optim.runtime.arrays import SymbolicArray

from .attributes import (
    add_tied_components,
    collect_arrays,
    is_numeric_array,
    iter_attribute_leaves,
    rebind_arrays,
)
from .devices import get_device, to_device, use_device
from .lua import with_none_as_default
from .pickling import PickledView, create_flat_blocks, encode_view
from .storage import Storage
from .views import find_regions

if TYPE_CHECKING:
    from .cache import ModelCache

# An alias is evaluated lazily, so `inspect.signature` works although ModelCache is not imported.
type _CacheIterator = Iterator[ModelCache]

EMPTY_ARRAY = np.broadcast_to(np.float32(0), (0,))  # `output` and `gradInput` before any call

CALL_STATE_NAMES = frozenset({"output", "gradInput", "_saved"})
TRANSIENT_NAMES = CALL_STATE_NAMES | {
    "_cache",
    "_call_count",
    "_flat_storages",
    "_is_in_backward",
    "_is_running",
    "_observers",
    "_replay_verdict",
    "_storages",
}
"""The attributes that are never saved or copied."""

_TENSOR_TYPES = {
    "torch.FloatTensor": ("float32", False),
    "torch.DoubleTensor": ("float64", False),
    "torch.CudaTensor": ("float32", True),
    "torch.CudaDoubleTensor": ("float64", True),
}
_NON_COMPUTING_METHODS = frozenset(
    {"reset", "training", "evaluate", "clearState", "eval", "zero_grad"}
)
_FORMULA_NAMES = frozenset({"function", "gradient"})  # which Pointwise only annotates
_MISSING = object()
_CLONING = object()  # a marker in deepcopy's memo
_PICKLED_BLOCKS = "_pickled_blocks"


def is_user_defined(definition: object) -> bool:
    """Whether a class or a function was written outside this package."""
    return str(getattr(definition, "__module__", "")).partition(".")[0] != "nnmod"


class Component:
    """The base of Module and Criterion."""

    replayable: Any = False
    """Whether a call only uses formulas, `nnmod.kernels` and views, so that it can be traced.

    A user's subclass that overrides any of the computation does not inherit it. If the subclass
    declares it, each graph is first compared with an eager run.
    """

    output: Any = EMPTY_ARRAY
    gradInput: Any = EMPTY_ARRAY

    _computation: ClassVar[frozenset[str]] = frozenset()  # the methods that a subclass must write
    _structural_names: ClassVar[frozenset[str]] = frozenset({"_dtype", "_device", "replayable"})
    _has_pure_forward = False  # whether a callback's forward pass has no state and no randomness
    _has_user_computation = False  # whether a user's class overrides any part of a call
    _needs_verification = False  # whether `replayable` is a user's claim
    _builtin = True  # False if one of the `_computation` methods is the user's
    _dtype: str | None = None  # set by float() and double()
    _device: int | None = None
    _saved: Any = None  # what backward needs from forward

    _cache: ModelCache | None = None  # of the model whose root it is
    _observers: weakref.WeakValueDictionary[int, ModelCache] | None = None  # of those it is in
    _flat_storages: tuple[weakref.ref[Storage], ...] = ()  # the flat vectors of those models
    _replay_verdict: bool | None = None  # False once a graph has differed from an eager run
    _is_running = False  # within a call that Python executes

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        own_classes = [
            base for base in cls.__mro__ if base is cls or not issubclass(base, Component)
        ]
        overriding = [base for base in own_classes if cls._computation & vars(base).keys()]
        if any(map(is_user_defined, overriding)):
            cls._builtin = False
        if is_overridden := is_user_defined(cls) and _overrides_behaviour(cls, own_classes):
            cls._has_user_computation = True
        if overriding or is_overridden:
            cls.replayable = vars(cls).get("replayable", False)
        if is_user_defined(cls) and "replayable" in vars(cls):
            cls._needs_verification = True
        if "__init__" in vars(cls):
            wrap = _finish_after if is_user_defined(cls) else with_none_as_default
            # Editors would take an assignment to `cls.__init__` for its definition.
            setattr(cls, "__init__", wrap(cls.__init__))  # noqa: B010

    def _finish_construction(self) -> None:
        """Runs after a user's `__init__`, which may have appended tied arrays to its lists."""
        for name, value in self._get_settings().items():
            self._register_arrays(name, value)

    # Changes

    if not TYPE_CHECKING:  # a type checker would otherwise accept any misspelt attribute

        def __setattr__(self, name: str, value: object) -> None:
            if name in TRANSIENT_NAMES and name != "gradInput":
                self.__dict__[name] = value
            else:
                self._set_attribute(name, value)

    def _set_attribute(self, name: str, value: object) -> None:
        attributes = self.__dict__
        if name in TRANSIENT_NAMES:
            attributes[name] = value
            return
        old_value = attributes.get(name, _MISSING)
        if old_value is value:
            return
        if type(value) is float and type(old_value) is float:
            attributes[name] = value
            for cache in self._iter_observers():
                cache.invalidate_scalars()
            return
        if self._is_running and not self._affects_structure(name, old_value, value):
            object.__setattr__(self, name, value)  # state that a module keeps for its backward pass
            return
        self._register_arrays(name, value)
        object.__setattr__(self, name, value)
        if name in self._computation:
            attributes.update(_builtin=False, replayable=False)
        elif callable(value) and callable(getattr(type(self), name, None)):
            attributes.update(replayable=False)
        elif name == "replayable" and value and not type(self).replayable:
            attributes.update(_needs_verification=True)
        if self._observers and (
            callable(value)
            or not is_user_defined(type(self))
            or self._is_traceable()
            or self._affects_structure(name, old_value, value)
        ):
            self._invalidate_caches()

    def __delattr__(self, name: str) -> None:
        object.__delattr__(self, name)
        self._register_arrays(name, None)
        self._invalidate_caches()

    def _affects_structure(self, name: str, old_value: object, value: object) -> bool:
        """Whether an assignment matters to the models around a component that is not traced."""
        if name in self._structural_names or self._is_parameter(name):
            return True
        if type(value) is np.ndarray and type(old_value) is np.ndarray:
            return old_value.base is not None and Storage.holding(old_value) is not None
        leaves = (*iter_attribute_leaves(old_value), *iter_attribute_leaves(value))
        return any(isinstance(leaf, Component) for leaf in leaves)

    def _is_parameter(self, attribute: str) -> bool:
        """Whether `attribute` names a parameter or a parameter's gradient."""
        return False

    def _is_traceable(self) -> bool:
        return bool(self.replayable) and self._replay_verdict is not False

    def _create_state_reader(self) -> Callable[[], Hashable] | None:
        """A function that describes what a trace reads besides attributes, such as globals."""
        return None

    def _iter_observers(self) -> _CacheIterator:
        for reference in self._observers.valuerefs() if self._observers else ():
            if (cache := reference()) is not None:
                yield cache

    def _invalidate_caches(self) -> None:
        """Make the models that contain this component check their structure at the next call."""
        for cache in self._iter_observers():
            cache.invalidate_structure()

    def _register_arrays(self, name: str, value: object) -> None:
        """Become an owner of the storages of the arrays in the attribute `name`."""
        is_scalar = value is None or type(value) in (bool, int, float, str)
        arrays = [] if is_scalar else list(filter(is_numeric_array, iter_attribute_leaves(value)))
        if arrays and any(isinstance(array, SymbolicArray) for array in arrays):
            invalidate_trace()  # a replay would not assign it
        elif arrays:
            storages = {Storage.get_or_create(array) for array in arrays}
            self.__dict__.setdefault("_storages", {})[name] = storages
            for storage in storages:
                storage.owners[id(self)] = self
        elif "_storages" in self.__dict__:
            self.__dict__["_storages"].pop(name, None)

    def _join_flat_vectors(self, references: Iterable[weakref.ref[Storage]]) -> None:
        candidates = dict.fromkeys(
            (*self._flat_storages, *filter(weakref.ref.__call__, references))
        )
        self._flat_storages = tuple(r for r in candidates if (s := r()) is not None and s.is_flat)

    def _retire_flat_vectors(self, reason: str) -> None:
        for reference in self.__dict__.pop("_flat_storages", ()):
            if (storage := reference()) is not None:
                storage.retire(reason)

    # Inspection

    def __repr__(self) -> str:
        prefix = "" if is_user_defined(type(self)) else "nn."
        return f"{prefix}{type(self).__name__}{self._format_details()}"

    def _format_details(self) -> str:
        """What the printed form has after the class name."""
        return ""

    def _get_settings(self) -> dict[str, Any]:
        """The attributes that define it: all except the transient ones."""
        return {name: value for name, value in vars(self).items() if name not in TRANSIENT_NAMES}

    def _iter_attribute_values(self) -> Iterator[Any]:
        for value in self._get_settings().values():
            yield from iter_attribute_leaves(value)

    def _collect_descendants(self, casting: bool = False) -> list[Component]:
        """Itself and every component that it refers to, directly or not, once each."""
        descendants: dict[int, Component] = {}
        stack: list[Component] = [self]
        while stack:
            if id(component := stack.pop()) not in descendants:
                descendants[id(component)] = component
                excluded_ids = set(map(id, component._get_cast_exclusions())) if casting else ()
                stack += [
                    value
                    for value in component._iter_attribute_values()
                    if isinstance(value, Component) and id(value) not in excluded_ids
                ][::-1]
        return list(descendants.values())

    def _clear_call_state(self) -> None:
        for name in CALL_STATE_NAMES:
            vars(self).pop(name, None)
        if self._cache is not None:
            self._cache.clear_graphs()

    # Dtype and device

    def float(self) -> Self:
        """Compute in float32, the default. Flat vectors of another dtype are retired."""
        return self._cast(_dtype="float32")

    def double(self) -> Self:
        """Compute in float64. Flat vectors of another dtype are retired."""
        return self._cast(_dtype="float64")

    @overload
    def type(self, kind: None = None) -> str: ...
    @overload
    def type(self, kind: str) -> Self: ...
    def type(self, kind: str | None = None) -> str | Self:
        """Torch7's name for its dtype and device, such as "torch.FloatTensor"; or a cast to one."""
        if kind is None:
            current = self._dtype or "float32", self._device is not None
            return next(name for name in _TENSOR_TYPES if _TENSOR_TYPES[name] == current)
        if kind not in _TENSOR_TYPES:
            raise ValueError(f"a type is one of {', '.join(_TENSOR_TYPES)}, got {kind!r}")
        dtype, is_gpu_type = _TENSOR_TYPES[kind]
        return (self.cuda(self._device or 0) if is_gpu_type else self.cpu())._cast(_dtype=dtype)

    def cuda(self, device: int = 0) -> Self:
        """Move to a GPU, which becomes CuPy's current one. Earlier flat vectors are retired."""
        use_device(device)
        return self._cast(_device=device)

    def cpu(self) -> Self:
        """Move to the CPU. Flat vectors on a GPU are retired."""
        return self._cast(_device=None)

    def _cast_like(self, model: Component) -> Self:
        """Take the dtype and the device that `model` was cast to, if any."""
        target = {name: vars(model)[name] for name in ("_dtype", "_device") if name in vars(model)}
        return self._cast(**target) if target else self

    def _get_cast_exclusions(self) -> Iterable[object]:
        """The components that it holds, but that a cast does not reach through it."""
        return ()

    def _collect_castable(self) -> list[Component]:
        return self._collect_descendants(casting=True)

    def _cast(self, **target: Any) -> Self:
        """Convert to the `_dtype` or move to the `_device` in `target`."""
        components = self._collect_castable()

        def get_target(array: Array) -> tuple[np.dtype, int | None]:
            dtype = target.get("_dtype", array.dtype) if array.dtype.kind == "f" else array.dtype
            return np.dtype(dtype), target.get("_device", get_device(array))

        arrays = [
            a for a in collect_arrays(components) if get_target(a) != (a.dtype, get_device(a))
        ]
        owners = add_tied_components(components, arrays)
        moved: dict[int, Array] = {}
        regions = find_regions(arrays, collect_arrays(owners) if arrays else ())
        for region in regions:
            dtype, device = get_target(region.arrays[0])
            moved |= region.copy_to(to_device(np.zeros(region.size, dtype), device))
        rebind_arrays(owners, moved, "its model was cast or moved to another device")
        for component in components:
            for name, value in target.items():
                if getattr(component, name) != value:
                    setattr(component, name, value)
                    component._clear_call_state()
        return self

    # Copying

    def clone(self) -> Self:
        """A deep copy. Arrays that are tied within it stay tied within the copy."""
        return self._clone({})

    def _clone(self, shared: dict[int, Array]) -> Self:
        """A deep copy that shares the arrays in `shared`, which are keyed by id."""
        copies: dict[int, object] = {}
        arrays = collect_arrays(self._collect_descendants())
        for region in find_regions(array for array in arrays if id(array) not in shared):
            first = region.arrays[0]
            copies |= region.copy_to(
                to_device(np.zeros(region.size, first.dtype), get_device(first))
            )
        return copy.deepcopy(self, copies | shared | {id(_CLONING): _CLONING})

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        duplicate = memo[id(self)] = object.__new__(type(self))
        is_cloning = id(_CLONING) in memo  # then `memo` already holds every array's copy
        state = self._get_settings() if is_cloning else Component.__getstate__(self)
        duplicate.__setstate__(copy.deepcopy(state, memo))
        if is_cloning:  # sharing a model's weights does not make it part of that model
            duplicate._flat_storages = ()
        return duplicate

    def __getstate__(self) -> dict[str, Any]:
        blocks = create_flat_blocks(self._collect_descendants())
        state = {name: encode_view(value) for name, value in self._get_settings().items()}
        return {_PICKLED_BLOCKS: blocks, **state} if blocks else state

    def __setstate__(self, state: dict[str, Any]) -> None:
        for name, value in state.items():
            if name == _PICKLED_BLOCKS:
                continue
            if isinstance(value, PickledView):
                value, _storage = value.restore_array()
            vars(self)[name] = value
            self._register_arrays(name, value)
        for storages in vars(self).get("_storages", {}).values():
            self._join_flat_vectors(map(weakref.ref, storages))


def _overrides_behaviour(cls: type, own_classes: list[type]) -> bool:
    """Whether `own_classes` redefine a method, property or formula that a call of `cls` may use."""
    parents = [base for base in cls.__mro__[1:] if issubclass(base, Component)]
    inherited_names = {name for parent in parents for name in vars(parent)}
    inherited_names |= _FORMULA_NAMES
    return any(
        name in inherited_names and (callable(value) or isinstance(value, property | staticmethod))
        for base in own_classes
        if is_user_defined(base) and base is not object
        for name, value in vars(base).items()
        if not name.startswith("__") and name not in _NON_COMPUTING_METHODS
    )


def _finish_after(constructor: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(constructor)
    def construct(self: Component, *args: object, **kwargs: object) -> None:
        constructor(self, *args, **kwargs)
        self._finish_construction()

    return construct
