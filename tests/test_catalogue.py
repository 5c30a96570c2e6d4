"""Checks that run on every module in the catalogue."""

import copy
import pickle

import numpy as np
import pytest
from catalogue import entries
from graphs import get_counts
from torch7_cases import assert_close, copy_as_dtype

import nnmod as nn
from nnmod.core.criterion import get_sample
from nnmod.trees import iter_leaves, map_arrays
from optim.runtime import portable, to_host

ENTRIES = entries()
NAMES = [type(entry.build()).__name__ for entry in ENTRIES]
parametrize_entries = pytest.mark.parametrize("entry", ENTRIES, ids=NAMES)


def build_seeded(entry):
    nn.manualSeed(1)
    return entry.build()


def create_output_gradient(output):
    return map_arrays(lambda y: np.cos(np.arange(y.size)).reshape(y.shape), output)


def run_forward_backward(module, input, scale=1.0):
    """The output, the input's gradient and the parameters' gradients, with a fixed seed."""
    nn.manualSeed(2)
    module.zeroGradParameters()
    output = module.forward(input)
    gradOutput = create_output_gradient(output)
    gradInput = module.backward(input, gradOutput, scale)
    return map_arrays(lambda a: to_host(a).copy(), [output, gradInput, module.parameters()[1]])


def test_catalogue_covers_every_public_module():
    public = {n for n, v in vars(nn).items() if isinstance(v, type) and issubclass(v, nn.Module)}
    assert public - {"Module", "Container", "AutoModule"} - set(NAMES) == set()


@parametrize_entries
def test_gradients_match_finite_differences(entry):
    module, input = build_seeded(entry), entry.draw(0)
    errors = [nn.Jacobian.testJacobian(module, input)]
    errors.append(nn.Jacobian.testJacobianParameters(module, input))
    assert (max(errors) < 1e-6) == entry.differentiable, errors


@pytest.mark.parametrize(
    "entry", [e for e in ENTRIES if e.per_sample], ids=lambda e: NAMES[ENTRIES.index(e)]
)
def test_batch_output_matches_per_sample_outputs(entry):
    module, batch = build_seeded(entry).double(), entry.draw(0)
    output = module.forward(batch)
    for index in range(len(next(iter_leaves(batch)))):
        assert_close(module.forward(get_sample(batch, index)), get_sample(output, index), 1e-10)


@parametrize_entries
def test_default_dtype_is_float32_for_float64_input(entry):
    expected = run_forward_backward(build_seeded(entry).double(), entry.draw(0))
    actual = run_forward_backward(build_seeded(entry), entry.draw(0))
    assert_close(actual, expected, 1e-4)
    float_dtypes = {leaf.dtype for leaf in iter_leaves(actual) if leaf.dtype.kind == "f"}
    assert float_dtypes == {np.dtype(np.float32)} or getattr(entry.build(), "_dtype", None)


@parametrize_entries
def test_replay_matches_reference_backend_on_new_input_and_weights(entry):
    module, reference_module = build_seeded(entry).double(), build_seeded(entry).double()
    for seed in range(3):
        for weight in module.parameters()[0] + reference_module.parameters()[0]:
            weight *= 0.9
        input = entry.draw(seed)
        with portable():
            expected = run_forward_backward(reference_module, input)
        assert_close(
            run_forward_backward(module, map_arrays(np.asfortranarray, input)), expected, 1e-10
        )


class WeightedSum(nn.Criterion):
    batchReduction = "sum"

    def updateOutput(self, input, target):
        pairs = zip(iter_leaves(input), iter_leaves(create_output_gradient(input)), strict=True)
        return sum(float((y * weight).sum()) for y, weight in pairs)

    def updateGradInput(self, input, target):
        return create_output_gradient(input)


@pytest.mark.parametrize(
    "entry", [e for e in ENTRIES if e.per_sample], ids=lambda e: NAMES[ENTRIES.index(e)]
)
def test_closure_matches_forward_and_backward(entry):
    expected_output, _, expected_gradients = run_forward_backward(
        build_seeded(entry).double(), entry.draw(0)
    )
    module = build_seeded(entry).double()
    feval = nn.closure(module, WeightedSum(), entry.draw(0))
    batch_size = len(next(iter_leaves(expected_output)))
    for _ in range(2):
        nn.manualSeed(2)
        feval(module.getParameters()[0])
        gradients = [batch_size * gradient for gradient in module.parameters()[1]]
        assert_close([feval.output, gradients], [expected_output, expected_gradients], 1e-10)


@parametrize_entries
def test_repeated_calls_are_replayed(entry):
    module = nn.Sequential(build_seeded(entry).double())
    for _ in range(3):
        trace_count, _ = get_counts(module)
        run_forward_backward(module, entry.draw(0))
    assert get_counts(module)[0] == trace_count
    assert get_counts(module)[1] >= 2


@parametrize_entries
def test_scale_multiplies_only_parameter_gradients(entry):
    output, gradInput, gradients = run_forward_backward(build_seeded(entry).double(), entry.draw(0))
    expected = [output, gradInput, [0.25 * gradient for gradient in gradients]]
    assert_close(
        run_forward_backward(build_seeded(entry).double(), entry.draw(0), 0.25), expected, 1e-10
    )


@parametrize_entries
def test_caller_owns_results_and_arguments_are_not_modified(entry):
    module, input = build_seeded(entry), entry.draw(0, np.float32)
    expected = run_forward_backward(build_seeded(entry), input)
    for leaf in iter_leaves(input):
        leaf.flags.writeable = False
    nn.manualSeed(2)
    output = module.forward(input)
    original_output = copy_as_dtype(output, np.float32)
    gradOutput = create_output_gradient(output)
    for leaf in iter_leaves(output):
        leaf[...] = 7
    gradInput = module.backward(input, gradOutput)
    run_forward_backward(module, input)
    assert_close([original_output, gradInput], expected[:2], 1e-6)
    assert all((leaf == 7).all() for leaf in iter_leaves(output))


@parametrize_entries
@pytest.mark.parametrize("duplicate", [nn.Module.clone, copy.deepcopy, "pickle"])
def test_copy_matches_original(entry, duplicate):
    module = build_seeded(entry).double()
    module.getParameters()
    restored = pickle.loads(pickle.dumps(module)) if duplicate == "pickle" else duplicate(module)
    assert repr(restored) == repr(module)
    assert_close(
        run_forward_backward(restored, entry.draw(0)),
        run_forward_backward(module, entry.draw(0)),
        0,
    )
    assert not np.shares_memory(restored.getParameters()[0], module.getParameters()[0])


@parametrize_entries
@pytest.mark.gpu
def test_gpu_matches_cpu(entry):
    expected = run_forward_backward(build_seeded(entry).evaluate().double(), entry.draw(0))
    assert_close(
        run_forward_backward(build_seeded(entry).evaluate().double().cuda(), entry.draw(0)),
        expected,
        1e-9,
    )


@parametrize_entries
@pytest.mark.parametrize("flat", [False, True])
def test_loaded_module_matches_saved_module(entry, flat, tmp_path):
    module = build_seeded(entry).double() if flat else build_seeded(entry)
    if flat:
        module.getParameters()
    run_forward_backward(module, entry.draw(1))
    nn.save(tmp_path / "module.h5", module)
    restored = nn.load(tmp_path / "module.h5")
    assert (type(restored), repr(restored), restored.train) == (
        type(module),
        repr(module),
        module.train,
    )
    assert_close(
        run_forward_backward(restored, entry.draw(0)),
        run_forward_backward(module, entry.draw(0)),
        0,
    )
    assert_close(restored.getParameters()[0], module.getParameters()[0], 0)
