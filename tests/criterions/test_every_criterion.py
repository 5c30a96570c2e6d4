"""Checks that apply to every criterion."""

import pickle

import numpy as np
import pandas as pd
import pytest
from criterions.cases import CASES
from torch7_cases import assert_close, copy_as_dtype

import nnmod as nn
from nnmod.core.criterion import get_sample
from nnmod.trees import get_shapes, iter_leaves, map_arrays
from optim.runtime import on_gpu, portable

NAMES = [type(case.build()).__name__ for case in CASES]
parametrize_cases = pytest.mark.parametrize("case", CASES, ids=NAMES)


def build_criterion(case):
    nn.manualSeed(1)
    return case.build().clone()


def test_no_public_criterion_is_missing():
    public = {n for n, v in vars(nn).items() if isinstance(v, type) and issubclass(v, nn.Criterion)}
    assert public - {"Criterion", "AutoCriterion"} - set(NAMES) == set()


@parametrize_cases
def test_gradients_match_finite_differences(case):
    batch = case.draw(0)
    for input, target in (batch, [get_sample(part, 0) for part in batch]):
        assert nn.Jacobian.testCriterion(build_criterion(case), input, target) < 1e-6


def create_gain_model(inputs):
    """A model with a parameter for each element of a sample, and outputs close to its inputs."""
    if isinstance(inputs, list):
        return nn.ParallelTable(*map(create_gain_model, inputs))
    gain = nn.CMul(1, inputs[0].size)
    gain.weight[...] = np.linspace(0.9, 1.05, gain.weight.size)
    return (
        nn.Sequential(nn.Reshape(inputs[0].size, True), gain, nn.Reshape(*inputs.shape[1:], True))
        if inputs.ndim > 1
        else nn.Sequential(nn.Reshape(1, True), gain, nn.Select(1, 0))
    )


def compute_per_sample_mean(model, criterion, inputs, targets, count):
    """The mean loss and gradient, calling the criterion on each sample without a batch axis."""
    gradParameters = model.getParameters()[1]
    model.zeroGradParameters()
    outputs = model.forward(inputs)
    pairs = [criterion(get_sample(outputs, i), get_sample(targets, i)) for i in range(count)]
    losses, gradients = zip(*pairs, strict=True)
    model.backward(inputs, map_arrays(lambda *rows: np.stack(rows), *gradients))
    return [np.mean(losses), gradParameters / count]


@parametrize_cases
def test_closure_equals_per_sample_loop(case):
    criterion = build_criterion(case)
    model = create_gain_model(case.draw(0)[0]).double()
    for seed, count in enumerate([1, 1] if case.shares_divisor else [1, 3, 3, 4]):
        inputs, targets = case.draw(seed, count)
        expected = compute_per_sample_mean(model, criterion, inputs, targets, count)
        feval = nn.closure(model, criterion, inputs, targets)
        assert_close(feval(model.getParameters()[0]), expected, 1e-10)


@parametrize_cases
def test_batch_reduction_matches_per_sample_losses(case):
    criterion = build_criterion(case)
    inputs, targets = case.draw(0)
    ambiguous = isinstance(criterion, nn.SequencerCriterion) and np.ndim(inputs[0]) == 1
    if criterion.batchReduction and not case.shares_divisor and not ambiguous:
        losses = [
            criterion.forward(get_sample(inputs, i), get_sample(targets, i)) for i in range(3)
        ]
        expected = getattr(np, criterion.batchReduction)(losses)
        assert_close(criterion.forward(inputs, targets), expected, 1e-10)


@parametrize_cases
def test_replayed_kernels_match_reference_backend_on_new_arguments(case):
    criterion = build_criterion(case)
    reference = build_criterion(case)
    for seed in range(3):
        batch = case.draw(seed)
        for input, target in (batch, [get_sample(part, 0) for part in batch]):
            with portable():
                expected = list(reference(input, target))
            input = map_arrays(lambda x: np.array(x, order="F"), input)
            assert_close(criterion(input, target), expected, 1e-10)


@parametrize_cases
def test_dtype_follows_input_unless_cast(case):
    input, target = case.draw(0)
    float32_input = copy_as_dtype(input, np.float32)
    expected = list(build_criterion(case)(input, target))
    for criterion, typed_input, dtype in [
        (build_criterion(case), input, np.float64),
        (build_criterion(case), float32_input, np.float32),
        (build_criterion(case).float(), input, np.float32),
        (build_criterion(case).double(), float32_input, np.float64),
    ]:
        for _ in ("traced", "replayed"):
            loss, gradient = criterion(typed_input, target)
            assert type(loss) is float
            assert_close([loss, gradient], expected, 1e-4, dtype)


@parametrize_cases
@pytest.mark.parametrize("dtype", [np.int8, np.float32])
def test_integer_targets_may_have_any_dtype(case, dtype):
    input, target = case.draw(0)
    converted_target = map_arrays(lambda t: t.astype(dtype) if t.dtype.kind == "i" else t, target)
    assert_close(
        build_criterion(case)(input, converted_target),
        list(build_criterion(case)(input, target)),
        0,
    )


@parametrize_cases
def test_results_are_not_aliased_and_arguments_are_unchanged(case):
    criterion = build_criterion(case)
    arguments = list(case.draw(0))
    expected = list(build_criterion(case)(*arguments))
    for leaf in iter_leaves(arguments):
        leaf.flags.writeable = False
    results = [criterion(*arguments) for _ in ("traced", "replayed")]
    for leaf in iter_leaves(criterion(*arguments)[1]):
        leaf[...] = 7
    results.append(criterion(*arguments))
    criterion(*case.draw(1))
    assert_close(results, [expected] * 3, 0)


@parametrize_cases
def test_nan_input_propagates_to_loss(case):
    input, target = case.draw(3)
    assert np.isnan(build_criterion(case).forward(map_arrays(lambda x: x * np.nan, input), target))


@pytest.mark.parametrize(
    "case", [c for c in CASES if c.target is not None], ids=lambda c: NAMES[CASES.index(c)]
)
def test_target_batch_size_mismatch_raises(case):
    criterion = build_criterion(case)
    input, target = case.draw(0, 7)
    model = create_gain_model(input)
    for _ in ("traced", "replayed"):
        with pytest.raises(ValueError, match=r"Criterion.*target"):
            criterion.forward(input, case.draw(0, 2)[1])
        with pytest.raises(ValueError, match="target"):
            nn.closure(model, criterion, input, case.draw(0, 8)[1])(model.getParameters()[0])
        nn.closure(model, criterion, input, target)(model.getParameters()[0])
        criterion.forward(input, target)


@parametrize_cases
def test_pickled_copy_gives_equal_results(case):
    criterion = build_criterion(case)
    arguments = case.draw(0)
    expected = list(criterion(*arguments))
    assert_close(pickle.loads(pickle.dumps(criterion))(*arguments), expected, 0)


@parametrize_cases
@pytest.mark.gpu
def test_gpu_matches_cpu(case):
    import cupy

    input, target = case.draw(0)
    expected = list(build_criterion(case)(input, target))
    for target_copy in (target, map_arrays(cupy.asarray, target)):
        actual = build_criterion(case).cuda()(map_arrays(cupy.asarray, input), target_copy)
        assert all(map(on_gpu, iter_leaves(actual)))
        assert_close(actual, expected, 1e-9)


@parametrize_cases
def test_empty_batch_has_zero_loss(case):
    input, target = map_arrays(lambda array: array[:0], case.draw(0))
    loss, gradient = build_criterion(case)(input, target)
    assert loss == 0
    assert get_shapes(gradient) == get_shapes(input)


@parametrize_cases
def test_pandas_targets_equal_array_targets(case):
    def convert_to_pandas(array):
        if array.ndim > 2:
            return array
        pandas_class = pd.Series if array.ndim == 1 else pd.DataFrame
        return pandas_class(array, index=[2, 0, 1]).convert_dtypes()

    criterion = build_criterion(case)
    input, target = case.draw(0)
    pandas_target = map_arrays(convert_to_pandas, target)
    assert_close(
        criterion.sumOverSamples(input, pandas_target),
        list(criterion.sumOverSamples(input, target)),
        1e-12,
    )
