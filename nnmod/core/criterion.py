"""The base classes of losses."""

from typing import Any

import numpy as np

from optim.array_like import convert_array_like, is_array_like
from optim.runtime import Shape, invalidate_trace, is_array, namespace, on_gpu
from optim.runtime.arrays import SymbolicArray
from optim.runtime.context import HAS_MODE, TRACER, run_with
from optim.runtime.cuda.driver import device_scope
from optim.validation import prefix_error

from .. import kernels
from ..execution.compiled import copy_input
from ..execution.function import Binding, Trace
from ..execution.tracer import Tracer
from ..trees import ArrayTree, iter_leaves, map_arrays
from .arrays import as_array, convert_arrays, copy_tree, create_copier
from .axes import AxisRoles, is_batched, run_unbatched
from .cache import ModelCache, get_cache, get_signature, may_replay
from .checks import expect_array, expect_table
from .component import Component, is_user_defined
from .devices import get_device
from .target_loading import create_target_loader
from .targets import get_validator, mask_if_invalid, reshape_by_samples
from .tracing import ModelTrace, StateTemplate
from .verification import verify_criterion

MAX_REPLAYED_SIZE = 1 << 15  # elements; copying more into a graph costs more than Python does
_NO_SHAPE = object()

type _Argument = tuple[KernelCriterion, str, ArrayTree, object]


def as_loss(value: Any) -> Any:
    """A float; or on the GPU a 0-d array, as reading it would wait for the device."""
    if type(value) is np.ndarray:
        return value.item()
    if isinstance(value, SymbolicArray):  # only curvature traces this, and it needs no loss
        invalidate_trace()
        return 0.0
    if (device := get_device(value)) is not None:
        loss = value if value.size == 1 else value.reshape(())  # which raises
        with device_scope(device):
            return get_validator(device).copy_loss(loss)
    return float(value)


def get_sample(batch: Any, index: int) -> Any:
    """One sample of a batch. A list of numbers is a batch of labels, and any other a table."""
    if isinstance(batch, list | tuple) and batch and np.isscalar(batch[0]):
        return batch[index]
    if isinstance(batch, list | tuple):
        return [get_sample(entry, index) for entry in batch]
    return None if batch is None else batch[index]


class Criterion(Component):
    """A loss: a number that says how far an input is from a target.

    A subclass writes `updateOutput` and `updateGradInput`. Users call `forward` and `backward`.
    Unless it is cast, a criterion computes in the float type and on the device of its input.
    """

    batchReduction: Any = None
    """Whether the loss of a batch is the "sum" or the "mean" of its samples' losses.

    If it is None, `nn.closure` calls the criterion for one sample at a time.
    """

    _shares_divisor: Any = False  # whether a sample's weight depends on the batch's other targets
    _has_free_target_shape = False  # whether a graph depends on the target's shape too

    _takes_log_probabilities = False

    output = 0.0
    _computation = frozenset({"updateOutput", "updateGradInput"})

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if is_user_defined(cls) and (cls._computation | {"forward", "backward"}) & vars(cls).keys():
            cls._builtin = False
            # What the parent says of batches need not hold for the new loss.
            cls.batchReduction = vars(cls).get("batchReduction")
            cls.sumOverSamples = vars(cls).get("sumOverSamples", Criterion.sumOverSamples)  # type: ignore[method-assign]

    def _set_attribute(self, name: str, value: object) -> None:
        if name in self._computation and self._builtin and type(self) is not Criterion:
            # As for a subclass, what the class says of batches need not hold for the new loss.
            self.sumOverSamples = self._sum_one_by_one  # type: ignore[method-assign]
        super()._set_attribute(name, value)

    def updateOutput(self, input: Any, target: Any) -> Any:
        """Compute the loss, keep it in `self.output`, and return it."""
        raise NotImplementedError("a criterion must define updateOutput(input, target)")

    def updateGradInput(self, input: Any, target: Any) -> Any:
        """Compute the loss's gradient, keep it in `self.gradInput`, and return it."""
        raise NotImplementedError("a criterion must define updateGradInput(input, target)")

    def forward(self, input: ArrayTree, target: object = None) -> Any:
        """The loss: a float, or a 0-d array on the GPU."""
        loss = self.updateOutput(*self._prepare_arguments(input, target))
        self.output = as_loss(self.output if loss is None else loss)
        return self.output

    def backward(self, input: ArrayTree, target: object = None) -> Any:
        """The loss's gradient with respect to `input`. It is the caller's."""
        input, target = self._prepare_arguments(input, target)
        gradient = self.updateGradInput(input, target)
        first = next(iter_leaves(input))
        gradient = self.gradInput if gradient is None else gradient
        self.gradInput = convert_arrays(gradient, first.dtype, get_device(first))
        return copy_tree(self.gradInput)

    def __call__(self, input: ArrayTree, target: object = None) -> tuple[Any, ArrayTree]:
        """The loss and its gradient."""
        return self.forward(input, target), self.backward(input, target)

    def _explain_nan(self, input: ArrayTree) -> None:
        """Raise if the loss is NaN for a mistake in the input, which kernels cannot report."""

    def _validate_roles(self, shape: Shape, roles: AxisRoles) -> None:
        """Raise if the loss would misread a model's output, whose axes have these `roles`."""

    def _convert_input(self, input: ArrayTree) -> Any:
        if (
            type(input) is np.ndarray
            and input.dtype == (self._dtype or np.float32)
            and self._device is None
        ):
            return input
        arrays = [as_array(leaf) for leaf in iter_leaves(input)]
        if not arrays:
            raise TypeError(f"expected an array or a list of arrays, got {input!r}")
        double = any(array.dtype == np.float64 for array in arrays)
        device = get_device(arrays[0]) if self._device is None else self._device
        return convert_arrays(input, self._dtype or ("float64" if double else "float32"), device)

    def _prepare_arguments(self, input: ArrayTree, target: Any) -> tuple[ArrayTree, Any]:
        input = self._convert_input(input)
        if self._builtin:
            return input, target
        device = get_device(next(iter_leaves(input)))

        def move_leaf(leaf: object) -> object:
            if not is_array_like(leaf):
                return leaf
            array = convert_array_like(leaf)
            return convert_arrays(array, array.dtype, device)

        return copy_tree(input), copy_tree(map_arrays(move_leaf, target))

    def sumOverSamples(self, input: ArrayTree, target: object) -> tuple[Any, ArrayTree]:
        """For a batch, the sum of its samples' losses, and that sum's gradient."""
        if self.batchReduction is None:
            return self._sum_one_by_one(input, target)
        loss, gradient = self(input, target)
        factor = self._batch_factor(len(next(iter_leaves(input))))
        return loss * factor, scale_tree(gradient, factor)

    def _sum_one_by_one(self, input: ArrayTree, target: object) -> tuple[Any, ArrayTree]:
        count = len(next(iter_leaves(input)))
        target = reshape_by_samples(target, (count,))
        samples = ((get_sample(input, i), get_sample(target, i)) for i in range(count))
        pairs = [run_unbatched(self, *sample) for sample in samples]
        losses, gradients = zip(*pairs, strict=True)
        return sum(losses), map_arrays(lambda *g: namespace(g[0]).stack(g), *gradients)

    def _batch_factor(self, count: int) -> int:
        if self.batchReduction not in ("sum", "mean"):
            raise ValueError(
                f'batchReduction must be "sum", "mean" or None: {self.batchReduction!r}'
            )
        return count if self.batchReduction == "mean" else 1


def scale_tree[Tree](gradient: Tree, factor: float) -> Tree:
    return gradient if factor == 1 else map_arrays(lambda g: kernels.multiply(g, factor), gradient)


def _detach_result(result: ArrayTree) -> ArrayTree:
    return kernels.contiguous(result) if is_array(result) else copy_tree(result)


class KernelCriterion(Criterion):
    """A criterion in three parts: checks on the host, and two methods that may be replayed."""

    takes = "array"
    sizeAverage = True

    def __init__(self, sizeAverage: bool | None = True) -> None:
        if not (sizeAverage is None or (np.ndim(sizeAverage) == 0 and sizeAverage in (0, 1))):
            name = type(self).__name__
            raise ValueError(f"{name}: sizeAverage must be True or False, got {sizeAverage!r}")
        self.sizeAverage = sizeAverage is None or bool(sizeAverage)

    @property
    def batchReduction(self) -> str | None:
        return "mean" if self.sizeAverage else "sum"

    def checkedTarget(self, input: Any, target: Any) -> Any:
        """Check the shape of `input`, whose values may be stale, and the whole target.

        Returns the target as a number, an array, a table or None, in a shape that depends only on
        the input's. `loss` and `gradient` get that as arrays like the input.
        """
        raise NotImplementedError

    def _get_valid_labels(self, input: Any, checked_target: Any) -> frozenset[object] | None:
        """If `checkedTarget` only validates labels of that shape, values that it always accepts."""
        return None

    def loss(self, input: Any, target: Any) -> Any:
        """The loss, as an array of one element."""
        raise NotImplementedError

    def gradient(self, input: Any, target: Any) -> Any:
        raise NotImplementedError

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if vars(cls).keys() & {"loss", "gradient"}:
            cls.replayable = vars(cls).get("replayable", False)
        for name in () if cls._builtin else ("forward", "backward"):
            if getattr(cls, name) is getattr(KernelCriterion, name):
                setattr(cls, name, getattr(Criterion, name))

    def updateOutput(self, input: Any, target: Any = None) -> Any:
        loss = self._compute_result("loss", input, target)
        self.__dict__["output"] = loss = loss if type(loss) is float else as_loss(loss)
        if type(loss) is float and loss != loss:
            self._explain_nan(input)
        return loss

    def updateGradInput(self, input: Any, target: Any = None) -> Any:
        gradient = self._compute_result("gradient", input, target)
        self.__dict__["gradInput"] = gradient
        return gradient

    # The built-in methods convert and copy for themselves. One set on the instance does not.

    def forward(self, input: ArrayTree, target: object = None) -> Any:
        if "updateOutput" in self.__dict__:
            return super().forward(input, target)
        return KernelCriterion.updateOutput(self, input, target)

    def backward(self, input: ArrayTree, target: object = None) -> Any:
        if "updateGradInput" in self.__dict__:
            return super().backward(input, target)
        return KernelCriterion.updateGradInput(self, input, target)

    def _compute_result(self, method: str, input: ArrayTree, target: object) -> Any:
        """The result of `loss` or `gradient`, for the caller to own."""
        cache = get_cache(self)
        try:
            with cache.lock:
                binding = cache.latest_bindings.get(method)
                if (
                    binding is not None
                    and binding.version == cache.version
                    and type(input) is np.ndarray
                    and input.shape == binding.shape
                    and input.dtype is binding.dtype
                    and not HAS_MODE.get()
                    and (
                        binding.takes_any_target
                        or getattr(target, "shape", None) == binding.target_shape
                    )
                ):
                    binding.load_target(self, target)
                    binding.input[...] = input
                    binding.run_directly()
                    cache.counts.replay_count += 1
                    return binding.copy_result()
                if (binding := self._run_graph(cache, method, input, target)) is not None:
                    return binding.copy_result()
            return self._compute_eagerly(method, input, target)
        except (TypeError, ValueError) as error:
            prefix_error(error, f"{type(self).__name__}: ")
            raise

    def _run_graph(
        self, cache: ModelCache, method: str, input: ArrayTree, target: object
    ) -> MethodBinding | None:
        if not cache.metadata.replayable or (HAS_MODE.get() and not may_replay()):
            return None
        signature = get_signature(input)
        if self._has_free_target_shape:
            signature = signature, get_signature(target), is_batched()
        key = cache.metadata, method, signature
        argument = self, method, input, target
        version = cache.version
        if binding := cache.get_function(_trace_method).run(key, cache.scalars, argument):
            cache.latest_bindings[method] = binding
            binding.allow_direct_runs(version, input)
        return binding

    def _compute_eagerly(self, method: str, input: ArrayTree, target: object) -> Any:
        invalidate_trace()  # the target is validated on the host
        input = self._convert_input(input)
        with device_scope(get_device(next(iter_leaves(input)))):
            result = getattr(self, method)(input, self._convert_target(input, target))
            return _detach_result(mask_if_invalid(result, np.nan if method == "loss" else 0.0))

    def _convert_target(self, input: ArrayTree, target: object) -> Any:
        """The validated target, as arrays in the dtype and on the device of `input`."""
        if self.takes != "either":
            expect_array(input) if self.takes == "array" else expect_table(input)
        first = next(iter_leaves(input))
        return convert_arrays(self.checkedTarget(input, target), first.dtype, get_device(first))


class MethodBinding(Binding):
    def __init__(self, argument: _Argument, input: Any, target: Any, result: Any) -> None:
        criterion, method, _, original_target = argument
        self.takes_any_target = not criterion._has_free_target_shape
        self.target_shape = getattr(original_target, "shape", _NO_SHAPE)
        self.input = input
        self.load_target = create_target_loader(criterion, input, target)
        is_loss = method == "loss" and type(result) is np.ndarray
        self.copy_result = result.item if is_loss else create_copier(result)

    def load_inputs(self, argument: _Argument) -> None:
        criterion, _, input, target = argument
        self.load_target(criterion, target)
        copy_input(self.input, input)


def _trace_method(tracer: Tracer, argument: _Argument) -> Trace[MethodBinding] | None:
    criterion, method, input, target = argument
    input = run_with(TRACER, None, criterion._convert_input, input)
    first = next(iter_leaves(input))
    # On a GPU, a few launches cost no more than copying to and from a graph.
    if on_gpu(first) or first.size > MAX_REPLAYED_SIZE:
        return None
    converted_target = run_with(TRACER, None, criterion._convert_target, input, target)
    if criterion._needs_verification and criterion._replay_verdict is None:
        verify_criterion(criterion, input, target)
    trace = ModelTrace(tracer, criterion, get_cache(criterion).metadata)
    buffers = tracer.add_inputs([input, converted_target])
    compute = getattr(criterion, method)
    template = trace.run_isolated(lambda: StateTemplate([*buffers, compute(*buffers)]))
    return Trace(
        template.views,
        lambda compiled: MethodBinding(argument, *template.bind(compiled)),
        trace.collect_constants(),
    )
