"""The base class of every layer and network."""

import functools
import math
import weakref
from collections.abc import Callable, Iterator, Mapping
from types import EllipsisType
from typing import TYPE_CHECKING, Any, Literal, Self, overload

import numpy as np
from numpy.typing import ArrayLike

from optim.runtime import Array, Shape, is_array, namespace
from optim.runtime.registry import (
    NO_MULTIPLIERS,
    Multipliers,
    register_multipliers,
    register_weight_matrices,
)

from ..kernels.random import generator
from ..trees import ArrayTree
from .attributes import substitute_objects
from .cache import get_cache
from .component import EMPTY_ARRAY, Component, is_user_defined
from .devices import copy_into, to_device
from .flat import flatten_parameters
from .forward import run_backward, run_forward, run_locked
from .multipliers import (
    LEARNING_RATE_ATTRIBUTE,
    WEIGHT_DECAY_ATTRIBUTE,
    compute_multipliers,
)
from .node import Node, expect_nodes, holds_nodes
from .placeholders import skip_for_placeholders, uses_placeholders
from .spelling import PyTorchMethod
from .state_dict import UnmatchedKeys, create_state_dict, load_state_dict
from .storage import Storage
from .updates import run_backward_update, update_parameters
from .weight_matrices import find_weight_matrices


def get_gradient_name(name: str) -> str:
    return f"grad{name[0].upper()}{name[1:]}"


@functools.lru_cache(256)
def _get_parameter_attributes(names: tuple[str, ...]) -> frozenset[str]:
    return frozenset({*names, *map(get_gradient_name, names)})


class Module(Component):
    """A function with parameters, and its gradients.

    A subclass writes `updateOutput`, `updateGradInput` and, if it has parameters,
    `accGradParameters`. Users call `forward` and `backward`.
    """

    parameterNames: tuple[str, ...] = ("weight", "bias")
    """The attributes that are learnt, in the flat vector's order. `weight` has `gradWeight`."""

    bufferNames: tuple[str, ...] = ()
    """The array attributes that `forward` updates in training, such as running statistics."""

    takes: Literal["array", "table", "either"] = "either"
    """What the input must be. A table is a list."""

    integers: Literal["convert", "pass", "index"] = "convert"
    """Whether integer input is data to convert, is only passed on, or holds indices."""

    train = True

    if TYPE_CHECKING:  # what most layers have, so that `model[0].weight` passes a type checker
        name: Any
        weight: Any
        bias: Any
        gradWeight: Any
        gradBias: Any
    else:
        eval = PyTorchMethod("evaluate()")
        load_state_dict = PyTorchMethod("loadStateDict(arrays)")
        named_parameters = PyTorchMethod("parameters()")
        state_dict = PyTorchMethod("stateDict()")
        zero_grad = PyTorchMethod("zeroGradParameters()")

    _computation = frozenset({"updateOutput", "updateGradInput", "accGradParameters"})
    _structural_names = Component._structural_names | {
        "integers",
        "parameterNames",
        "_skips_gradInput",
        LEARNING_RATE_ATTRIBUTE,
        WEIGHT_DECAY_ATTRIBUTE,
    }
    _skips_gradInput = False
    _has_row_gradient = False  # whether only `accumulate_rows` adds to `gradWeight`
    _overrides_passes = False  # whether `forward` or `backward` is the user's
    _is_in_backward = False  # maintained for a user's module only, as is the next
    _call_count = 0

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if is_user_defined(cls.forward) or is_user_defined(cls.backward):
            cls._overrides_passes = True
            cls._builtin = False
            cls.replayable = False
        if "reset" in vars(cls) and not is_user_defined(cls):
            setattr(cls, "reset", skip_for_placeholders(cls.reset))  # noqa: B010

    def _finish_construction(self) -> None:
        super()._finish_construction()
        if self._skips_gradInput:  # in a constructor, `self.gradInput = None` is a placeholder
            self.gradInput = EMPTY_ARRAY

    def _set_attribute(self, name: str, value: object) -> None:
        if name == "gradInput":
            if (value is None) != self._skips_gradInput:
                self._skips_gradInput = value is None
        elif self._is_in_backward and self._matches_gradient(name, value):
            # After `self.gradWeight = self.gradWeight + ...`, the flat vector must hold the sum.
            getattr(self, name)[...] = value
            return
        elif (
            self._flat_storages
            and self._is_parameter(name)
            and getattr(self, name, None) is not value
        ):
            self._retire_flat_vectors(
                f"{type(self).__name__}.{name} was replaced by another array "
                f"(to change its values, write {name}[...] = ...)"
            )
        super()._set_attribute(name, value)
        if name in ("forward", "backward"):
            vars(self).update(_overrides_passes=True, _builtin=False, replayable=False)

    def _affects_structure(self, name: str, old_value: object, value: object) -> bool:
        # An overridden `parameters` may depend on any attribute that is set between calls.
        may_select_parameters = not self._is_running and self._overrides_parameters()
        return may_select_parameters or super()._affects_structure(name, old_value, value)

    # The three methods of a module

    def updateOutput(self, input: Any) -> Any:
        """Compute the output, keep it in `self.output`, and return it."""
        raise NotImplementedError("a module must define updateOutput(input)")

    def updateGradInput(self, input: Any, gradOutput: Any) -> Any:
        """Compute the input's gradient, keep it in `self.gradInput`, and return it."""
        raise NotImplementedError("a module must define updateGradInput(input, gradOutput)")

    def accGradParameters(self, input: Any, gradOutput: Any, scale: float = 1.0) -> None:
        """Add `scale` times the gradient with respect to each parameter to its gradient array."""

    def _accumulates_gradients(self) -> bool:
        """Whether `accGradParameters` is more than the empty default."""
        return getattr(self.accGradParameters, "__func__", None) is not Module.accGradParameters

    def _overrides_backward(self) -> bool:
        return is_user_defined(self.backward) or is_user_defined(self.updateGradInput)

    def _backward(self, input: Any, gradOutput: Any, scale: float | None, needed: bool) -> Any:
        gradInput = self.updateGradInput(input, gradOutput) if needed else None
        if scale is not None:
            self.accGradParameters(input, gradOutput, scale)
        return gradInput

    def _get_saved_values(self) -> object:
        """The part of `_saved` that may refer to arrays."""
        return self._saved

    def _needs_input_gradient(self) -> bool:
        return not self._skips_gradInput

    # Running

    def forward(self, input: ArrayTree) -> Any:
        """The output for one sample or a batch. The caller owns it: no later call changes it."""
        return run_forward(self, input)

    def backward(self, input: ArrayTree, gradOutput: ArrayTree, scale: float = 1.0) -> Any:
        """Add `scale` times the gradient of the unfrozen parameters, and return the input's.

        It belongs to the latest `forward`. If the first layer's `gradInput` was set to None, it
        skips the input's gradient and returns None.
        """
        return run_backward(self, input, gradOutput, float(scale))

    @overload
    def __call__(self, input: Node | EllipsisType = ...) -> Node: ...
    @overload
    def __call__(self, input: ArrayTree) -> Any: ...
    def __call__(self, input: Any = ...) -> Any:
        """`forward` for arrays. For nodes, a new node of a graph; without input, an input node."""
        if input is ...:
            return Node(self)
        if not holds_nodes(input):
            return self.forward(input)
        expect_nodes(input)
        is_single = self.takes == "array" and not isinstance(input, Node) and len(input) == 1
        return Node(self, input[0] if is_single else input)

    def training(self) -> Self:
        """Switch dropout on, and let batch normalization use and learn the batch's statistics."""
        return self._set_mode(True)

    def evaluate(self) -> Self:
        """The opposite of `training`."""
        return self._set_mode(False)

    def _set_mode(self, train: bool) -> Self:
        self.train = train
        for child in self._get_children():
            child.training() if train else child.evaluate()
        return self

    def clearState(self) -> Self:
        """Free the outputs, input gradients and graphs that calls left behind."""
        self._clear_call_state()
        if self._skips_gradInput:
            self.gradInput = None
        for child in self._get_children():
            child.clearState()
        return self

    # Parameters

    def addParameter(self, name: str, shape: Shape) -> None:
        """Create the parameter `name` and its gradient, filled with zeros."""
        for attribute in (name, get_gradient_name(name)):
            if uses_placeholders(self):
                vars(self)[attribute] = np.broadcast_to(np.float32(0), shape)
            else:
                zeros = np.zeros(shape, self._dtype or "f")
                setattr(self, attribute, to_device(zeros, self._device))
        if name not in self.parameterNames:
            self.parameterNames = (*self.parameterNames, name)

    def _is_parameter(self, attribute: str) -> bool:
        return attribute in _get_parameter_attributes(tuple(self.parameterNames))

    def _matches_gradient(self, name: str, value: object) -> bool:
        if name in self.parameterNames or not self._is_parameter(name):
            return False
        old: Any = getattr(self, name, None)
        return old is not value and is_array(old) and is_array(value) and old.shape == value.shape

    def parameters(self) -> tuple[list[Array], list[Array]]:
        """The list of parameter arrays, its children's included, and that of their gradients."""
        weights, gradients = self._get_own_parameters()
        for child in self._get_children():
            more_weights, more_gradients = child.parameters() or ([], [])  # None, in Lua
            weights += more_weights
            gradients += more_gradients
        return weights, gradients

    def _get_own_parameters(self) -> tuple[list[Array], list[Array]]:
        """A parameter that has no gradient array yet gets one."""
        weights, gradients = [], []
        for name in self.parameterNames:
            if is_array(weight := getattr(self, name, None)):
                if getattr(self, get_gradient_name(name), None) is None:
                    setattr(self, get_gradient_name(name), namespace(weight).zeros_like(weight))
                weights.append(weight)
                gradients.append(getattr(self, get_gradient_name(name)))
        return weights, gradients

    def getParameters(self) -> tuple[Array, Array]:
        """All parameters as one vector, and their gradients as another, with tied weights once.

        The layers' arrays become views of the two, so writing to either side changes both.
        Every call returns the same vectors, until a cast or a new layer retires them.
        """
        cache = get_cache(self)
        if (flat := cache.flat) is not None:
            return flat
        with cache.lock:
            metadata = cache.metadata
            layers = [module for module in self.listModules() if module._get_own_parameters()[0]]
            targets = {(np.dtype(m._dtype or metadata.dtype), m._device) for m in layers}
            if len(targets) > 1:
                actual = ", ".join(sorted(f"{dtype} on {device=}" for dtype, device in targets))
                raise TypeError(
                    "layers of different types or devices cannot share a flat vector, "
                    f"got {actual}; call float(), double(), cuda() or cpu() on the whole model"
                )
            flat = flatten_parameters(self, *next(iter(targets), (metadata.dtype, metadata.device)))
            _register_model(self, flat[0])
            register_weight_matrices(flat[0], find_weight_matrices(layers, flat[0]))
            get_cache(self).flat = flat
        return flat

    def _get_multipliers(self) -> Multipliers:
        cache = get_cache(self)
        if (multipliers := cache.multipliers) is None:
            multipliers = cache.multipliers = compute_multipliers(self, self.getParameters()[0])
        return multipliers

    def stateDict(self) -> dict[str, np.ndarray]:
        """NumPy copies of the parameters and running statistics, by keys such as "0.weight".

        A key has a part for each level: the layer's `name`, or else its attribute or position.
        """
        return create_state_dict(self)

    def loadStateDict(self, arrays: Mapping[str, ArrayLike], strict: bool = True) -> UnmatchedKeys:
        """Copy `arrays`, with the keys of `stateDict`, into the model's arrays in place.

        One ValueError lists every mismatch, and then nothing has changed. Without `strict`, missing
        and unexpected keys are skipped and returned; a wrong shape always raises.
        """
        return load_state_dict(self, arrays, strict)

    def _overrides_parameters(self) -> bool:
        return type(self).parameters is not Module.parameters

    def zeroGradParameters(self) -> None:
        """Set every parameter's gradient to zero."""
        cache = get_cache(self)
        for gradient in cache.flat[1:] if cache.flat else (self.parameters() or ([], []))[1]:
            run_locked(cache, gradient.fill, 0)

    def updateParameters(self, learningRate: float) -> None:
        """parameters -= learningRate * multiplier * gradients. A tied gradient is applied once."""
        update_parameters(self, learningRate)

    def backwardUpdate(
        self, input: ArrayTree, gradOutput: ArrayTree, learningRate: float
    ) -> ArrayTree:
        """`backward`, and a step down this call's gradient. The gradient arrays are left alone.

        In a large `LookupTable` it accesses only the rows that the input selects.
        """
        return run_backward_update(self, input, gradOutput, learningRate)

    def accUpdateGradParameters(
        self, input: ArrayTree, gradOutput: ArrayTree, learningRate: float
    ) -> None:
        """The step of `backwardUpdate`, for a caller that has no use for the input's gradient."""
        self.backwardUpdate(input, gradOutput, learningRate)

    def reset(self, stdv: float | None = None) -> Self:
        """Draw new parameters: as the constructor does, or with standard deviation `stdv`."""
        for child in self._get_children():
            child.reset() if stdv is None else child.reset(stdv)
        return self

    def _initialize_uniform(self, stdv: float | None, fan_in: int, *arrays: Array | None) -> None:
        """Torch7's initialisation: uniform within 1 / sqrt(fan_in), or with deviation `stdv`."""
        bound = 1 / math.sqrt(fan_in) if stdv is None else stdv * math.sqrt(3)
        for array in arrays:
            if array is not None:
                values = (generator.random(array.shape, array.dtype) * 2 - 1) * bound
                copy_into(array, values)

    def share(self, other: Module, *names: str) -> Self:
        """Use the arrays `names` of `other`, a network of the same structure, as its own."""
        modules, sources = self.listModules(), other.listModules()
        if len(modules) != len(sources):
            raise ValueError(f"cannot share between {len(modules)} modules and {len(sources)}")
        for name in sorted({*names} - {"weight", "bias", "gradWeight", "gradBias"}):
            if not any(hasattr(module, name) for module in modules):
                raise ValueError(f"no module has an attribute {name!r} to share")
        changes = []
        for module, source in zip(modules, sources, strict=True):
            for name in names:
                if (own := getattr(module, name, None)) is not None:
                    shared = getattr(source, name, None)
                    if shared is None or np.shape(shared) != np.shape(own):
                        raise ValueError(f"{module} cannot share the {name} of {source}")
                    changes.append((module, name, shared))
        for change in changes:
            setattr(*change)
        return self

    def clone(self, *shared: str) -> Self:
        """A deep copy that shares the named arrays, such as "weight" and "bias", with this."""
        arrays = (getattr(module, name, None) for module in self.listModules() for name in shared)
        duplicate = self._clone({id(array): array for array in arrays if is_array(array)})
        return duplicate.share(self, *shared)

    # Walking the tree

    def _get_children(self) -> list[Module]:
        """The modules that it runs. For a user's module, all that it holds."""
        if not is_user_defined(type(self)):
            return list(getattr(self, "modules", ()))
        return list(
            {id(m): m for m in self._iter_attribute_values() if isinstance(m, Module)}.values()
        )

    def _iter_modules(self) -> Iterator[Module]:
        yield self
        for child in self._get_children():
            yield from child._iter_modules()

    def listModules(self) -> list[Module]:
        """Itself and all modules inside it, each parent before its children."""
        return list(self._iter_modules())

    def apply(self, callback: Callable[[Module], object]) -> Self:
        """Call `callback` on itself and on every module inside it."""
        for module in self.listModules():
            callback(module)
        return self

    def findModules(self, kind: str | type) -> tuple[list[Module], list[Module]]:
        """The modules of a class, or of a name such as "nn.Linear", and the container of each."""
        pairs = [(self, self)] + [(c, p) for p in self._iter_modules() for c in p._get_children()]
        order = {id(module): rank for rank, module in enumerate(self._iter_modules())}
        if isinstance(kind, str):
            pairs = [p for p in pairs if type(p[0]).__name__ == kind.removeprefix("nn.")]
        else:
            pairs = [p for p in pairs if isinstance(p[0], kind)]
        pairs.sort(key=lambda pair: order[id(pair[0])])
        return [module for module, _ in pairs], [parent for _, parent in pairs]

    def replace(self, callback: Callable[[Module], Module]) -> Module:
        """Put `callback(module)` in place of every module. Returns the new root."""
        children, replacement = self._get_children(), callback(self)
        if not isinstance(replacement, Module):
            raise TypeError(f"replace's callback must return a module, got {replacement!r}")
        results = {id(m): m.replace(callback) for m in {id(m): m for m in children}.values()}
        changed = {id(m): results[id(m)] for m in children if results[id(m)] is not m}
        for name, value in self._get_settings().items():
            if (new := substitute_objects(value, changed)) is not value:
                if name != "modules" and any(m.parameters()[0] for m in (self, *changed.values())):
                    self._retire_flat_vectors("a layer was replaced")
                setattr(self, name, new)
        return replacement


def _find_multipliers(references: list[weakref.ref[Module]]) -> Multipliers:
    """The multipliers of the live model that most recently returned the flat vector."""
    while references:
        if (model := references[-1]()) is not None:
            return model._get_multipliers()
        references.pop()
    return NO_MULTIPLIERS


def _register_model(model: Module, vector: Array) -> None:
    """Let optimizers find the model's multipliers from `vector`, which tied models may share."""
    references = Storage.get_or_create(vector).models_by_vector.setdefault(id(vector), [])
    references[:] = [r for r in references if r() is not None and r() is not model]
    references.append(weakref.ref(model))
    register_multipliers(vector, functools.partial(_find_multipliers, references))
