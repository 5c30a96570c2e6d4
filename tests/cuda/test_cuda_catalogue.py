"""Every module, criterion and optimizer gives the same results on the GPU as on the CPU."""

import numpy as np
import pytest
from catalogue import entries
from criterions.cases import CASES
from torch7_cases import STEP_TOLERANCE, assert_close, copy_as_dtype, load_cases

import nnmod as nn
import optim
from nnmod.trees import iter_leaves, map_arrays
from optim.runtime import is_array, on_gpu, portable

ENTRIES = entries()
CRITERIONS = {name: case for name, case in load_cases("criterions.h5").items() if "python" in case}
every_module = pytest.mark.parametrize("entry", ENTRIES, ids=lambda e: type(e.build()).__name__)


def run_forward_and_backward(module, input):
    output = module.forward(input)
    gradOutput = map_arrays(lambda y: np.cos(np.arange(y.size)).reshape(y.shape), output)
    return [output, module.backward(input, gradOutput), module.getParameters()[1]]


def run_in_evaluation_mode(module, input):
    nn.manualSeed(0)
    return module.evaluate().forward(input)


@every_module
def test_module_matches_cpu(cupy, entry):
    nn.manualSeed(1)
    cpu_model = entry.build()
    module = cpu_model.clone().cuda()
    for seed in range(3):  # traced, captured and replayed
        for model in (cpu_model, module):
            model.getParameters()[0][...] *= 0.9
        input = entry.draw(seed, np.float32)
        nn.manualSeed(seed)
        with portable():
            expected = run_forward_and_backward(cpu_model, input)
        nn.manualSeed(seed)
        actual = run_forward_and_backward(
            module, map_arrays(cupy.asarray, input) if seed == 2 else input
        )
        assert all(map(on_gpu, iter_leaves(actual)))
        assert_close(actual, expected, 1e-4, np.float32)
    actual = run_in_evaluation_mode(module.clone(), input)
    with portable():
        assert_close(
            [actual, run_in_evaluation_mode(module.cpu(), input)],
            [run_in_evaluation_mode(cpu_model, input)] * 2,
            1e-4,
        )


def compare_closures(cupy, cpu_model, criterion, draw_batch):
    """Compare the traced step, the captured one, and a replay with a batch that is on the GPU."""
    model = cpu_model.clone().cuda()
    device_criterion = criterion.clone().cuda()
    for seed in range(3):
        batch = draw_batch(seed)
        nn.manualSeed(seed)
        with portable():
            expected = list(nn.closure(cpu_model, criterion, *batch)(cpu_model.getParameters()[0]))
        nn.manualSeed(seed)
        batch = map_arrays(cupy.asarray, batch) if seed == 2 else batch
        assert_close(
            nn.closure(model, device_criterion, *batch)(model.getParameters()[0]), expected, 1e-4
        )


# Each fused graph compiles kernels of its own, which is slow, so this takes one entry per class.
ENTRY_BY_CLASS = {type(entry.build()).__name__: entry for entry in reversed(ENTRIES)}


@pytest.mark.parametrize("entry", ENTRY_BY_CLASS.values(), ids=ENTRY_BY_CLASS)
def test_module_in_closure_matches_cpu(cupy, entry):
    nn.manualSeed(1)
    output = entry.build().forward(entry.draw(0))
    sizes = {leaf.shape[:1] for leaf in iter_leaves([entry.draw(0), output])}
    if len(sizes) > 1 or not is_array(output):
        pytest.skip("the module does not map a batch to one array")

    def draw_batch(seed):
        return entry.draw(seed), np.full(output.shape, seed)

    compare_closures(cupy, nn.Sequential(entry.build(), nn.Mul()), nn.MSECriterion(), draw_batch)


@pytest.mark.parametrize("case", CASES, ids=lambda case: type(case.build()).__name__)
def test_criterion_in_closure_matches_cpu(cupy, case):
    def create_gain_layers(input):
        if not is_array(input):
            return nn.ParallelTable(*map(create_gain_layers, input))
        gain = nn.Mul()
        gain.weight.fill(0.9)
        return gain

    compare_closures(cupy, create_gain_layers(case.draw(0)[0]), case.build(), case.draw)


@pytest.mark.parametrize("case", CRITERIONS.values(), ids=CRITERIONS)
def test_criterion_matches_torch7(cupy, case):
    criterion = eval(case["python"], {"nn": nn, "np": np}).cuda()
    for name, value in case.get("attributes", {}).items():
        setattr(criterion, name, value)
    tolerance = max(STEP_TOLERANCE["float32"], case.get("tolerance", 0))
    host_arguments = [
        copy_as_dtype(case["input"], "float32"),
        copy_as_dtype(case.get("target"), "float32"),
    ]
    device_arguments = map_arrays(
        lambda leaf: cupy.asarray(leaf) if is_array(leaf) else leaf, host_arguments
    )
    for input, target in (host_arguments, device_arguments):
        assert_close(criterion.forward(input, target), case["output"], tolerance)
        if "gradInput" in case:
            assert_close(criterion.backward(input, target), case["gradInput"], tolerance, "float32")


FIRST_ORDER = "sgd", "asgd", "nag", "adam", "adamax", "adagrad", "adadelta", "rmsprop", "rprop"
CONFIGS = [
    *((name, {}) for name in FIRST_ORDER),
    *((name, {"weightDecay": 0.1, "learningRates": np.arange(5.0)}) for name in FIRST_ORDER),
    ("sgd", {"momentum": 0.9, "dampening": 0, "nesterov": True}),
    ("cg", {"maxIter": 2}),
    ("lbfgs", {"maxIter": 2}),
    ("lbfgs", {"maxIter": 2, "lineSearch": optim.lswolfe}),
]


@pytest.mark.parametrize(("name", "config"), CONFIGS, ids=[name for name, _ in CONFIGS])
def test_optimizer_matches_cpu(cupy, name, config):
    def minimize_quartic(x):
        state = dict(config)
        for _ in range(3):
            getattr(optim, name)(lambda x: ((x**4).sum(), 4 * x**3), x, state)
        return x

    start = np.linspace(-1, 2, 5)
    actual = minimize_quartic(cupy.asarray(start))
    with portable():
        assert_close(actual, minimize_quartic(start), 1e-10)
