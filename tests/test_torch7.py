"""Modules, criterions and the tutorial's loop against the numbers that Torch7 computed."""

import functools

import numpy as np
import pytest
from loops import create_sample_closure
from torch7_cases import (
    STEP_TOLERANCE,
    TRAJECTORY_TOLERANCE,
    assert_close,
    copy_as_dtype,
    get_case_parameters,
    load_cases,
)

import nnmod as nn
import optim

pytestmark = pytest.mark.parametrize("dtype", ["float32", "float64"])


def parametrize_cases(filename, marker):
    return pytest.mark.parametrize("case", get_case_parameters(filename, marker))


def build_component(source, dtype):
    component = eval(source, {"nn": nn, "np": np})
    return component.float() if dtype == "float32" else component.double()


def get_buffer(module, path):
    *indices, name = path.split(".")
    return getattr(
        functools.reduce(lambda parent, index: parent.modules[int(index)], indices, module), name
    )


@parametrize_cases("modules.h5", "python")
def test_module_matches_torch7(case, dtype):
    module = build_component(case["python"], dtype)
    tolerance = max(STEP_TOLERANCE[dtype], case.get("tolerance", 0))
    parameters, gradParameters = module.getParameters()
    if "parameters" in case:
        parameters[:] = case["parameters"]
    for path, values in case.get("buffers", {}).items():
        get_buffer(module, path)[...] = values
    getattr(module, case["mode"])()
    for call_count in (1, 2) if case.get("accumulates") else (1,):
        input = copy_as_dtype(case["input"], dtype)
        assert_close(module.forward(input), case["output"], tolerance, dtype)
        if "gradOutput" in case:
            gradInput = module.backward(input, copy_as_dtype(case["gradOutput"], dtype))
            assert_close(gradInput, case.get("gradInput"), tolerance, dtype)
        if "gradParameters" in case:
            assert_close(gradParameters, call_count * case["gradParameters"], tolerance)
        if call_count == 1:
            assert_close(parameters, case.get("parametersAfter", case.get("parameters")), tolerance)
            for path, values in case.get("buffersAfter", {}).items():
                assert_close(get_buffer(module, path), values, tolerance)


@parametrize_cases("criterions.h5", "python")
def test_criterion_matches_torch7(case, dtype):
    criterion = build_component(case["python"], dtype)
    tolerance = max(STEP_TOLERANCE[dtype], case.get("tolerance", 0))
    for name, value in case.get("attributes", {}).items():
        setattr(criterion, name, value)
    input = copy_as_dtype(case["input"], dtype)
    target = copy_as_dtype(case.get("target"), dtype)
    for _ in ("traced", "replayed"):
        assert_close(criterion.forward(input, target), case["output"], tolerance)
        if "gradInput" in case:
            assert_close(criterion.backward(input, target), case["gradInput"], tolerance, dtype)


@parametrize_cases("tutorial.h5", "method")
@pytest.mark.parametrize("closure", [create_sample_closure, nn.closure])
def test_tutorial_trajectory_matches_torch7(case, dtype, closure):
    model = build_component(case["python"], dtype)
    criterion = build_component(case["criterion"], dtype)
    dataset = load_cases("tutorial.h5")["_dataset"]
    batch_size = case["batchSize"]
    parameters = model.getParameters()[0]
    config = copy_as_dtype(case["config"], dtype)
    parameters[:] = case["parameters"]
    for step, loss in enumerate(case["losses"][: case["reproducible"][dtype]]):
        rows = np.arange(step * batch_size, (step + 1) * batch_size) % len(dataset["data"])
        feval = closure(model, criterion, dataset["data"][rows], dataset[case["targets"]][rows])
        losses = getattr(optim, case["method"])(feval, parameters, config)[1]
        assert_close(losses[0], loss, TRAJECTORY_TOLERANCE[dtype])
    if case["reproducible"][dtype] > case["steps"]:
        assert_close(parameters, case["parametersAfter"], TRAJECTORY_TOLERANCE[dtype])
