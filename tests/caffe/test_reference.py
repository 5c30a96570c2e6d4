"""Nets and solvers against values that Caffe computed."""

import itertools
import json
import re
import zipfile
from pathlib import Path

import numpy as np
import pytest

import nnmod as nn
from nnmod.caffe import files
from nnmod.caffe.blobs import collect_unique_blobs
from nnmod.cli import main
from nnmod.trees import iter_leaves
from optim.runtime import to_host

REFERENCE = Path(__file__).parents[1] / "reference" / "caffe"
LAYER_CASES = json.loads((REFERENCE / "layers.json").read_text())
SOLVER_CASES = json.loads((REFERENCE / "solvers.json").read_text())
# Pairs of a relative tolerance, and an absolute one as a fraction of the largest expected value.
PASS_TOLERANCE = (1e-4, 2e-5)
TRAINING_TOLERANCE = (2e-4, 1e-4)
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(scope="module")
def reference_arrays():
    with np.load(REFERENCE / "layers.npz") as layers, np.load(REFERENCE / "solvers.npz") as solvers:
        yield {"layers": layers, "solvers": solvers}


def assert_close(actual, expected, tolerance):
    absolute = tolerance[1] * np.abs(expected).max(initial=0.1)
    assert np.shape(actual) == np.shape(expected)
    np.testing.assert_allclose(to_host(actual), expected, tolerance[0], absolute, equal_nan=False)


def assert_blobs_close(blobs, arrays, prefix, tolerance):
    for key in (key for key in arrays.files if key.startswith(prefix)):
        layer, _, index = key.removeprefix(prefix).rpartition("/")
        assert_close(blobs[layer][int(index)], arrays[key], tolerance)


def load_case(name):
    case = LAYER_CASES[name]
    Path("net.prototxt").write_text("\n".join(case["prototxt"]), encoding="utf-8")
    with zipfile.ZipFile(REFERENCE / "layers.zip") as archive:
        archive.extractall(members=filter(None, [case["weights"], *case["files"]]))
    partial = name == "format_renamed_layer"
    return nn.caffe.load_net("net.prototxt", case["weights"], case["phase"], partial=partial)


def run_case(net, name, arrays):
    case = LAYER_CASES[name]

    def get_arrays(key, names):
        return [arrays[f"{name}/{key}/{index}"] for index in range(len(names))]

    for number in range(case["passes"]):
        inputs = get_arrays(f"input/{number}", case["inputs"])
        outputs = list(iter_leaves(net.forward(inputs)))
    for actual, expected in zip(outputs, get_arrays("output", case["outputs"]), strict=True):
        assert_close(actual, expected, PASS_TOLERANCE)
    if case["backward"]:
        gradOutput = get_arrays("gradOutput", case["outputs"])
        net.zeroGradParameters()
        gradInput = net.backward(inputs, gradOutput if len(gradOutput) > 1 else gradOutput[0])
        for index, actual in enumerate(iter_leaves(gradInput)):
            if f"{name}/gradInput/{index}" in arrays:
                assert_close(actual, arrays[f"{name}/gradInput/{index}"], PASS_TOLERANCE)
        assert_blobs_close(net.grads, arrays, f"{name}/grads/", PASS_TOLERANCE)
    assert_blobs_close(net.params, arrays, f"{name}/params/", PASS_TOLERANCE)
    return inputs, outputs


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", LAYER_CASES)
def test_layer_matches_caffe(name, device, reference_arrays):
    net = getattr(load_case(name), device)()
    case = LAYER_CASES[name]
    assert (net.inputs, net.outputs) == (case["inputs"], case["outputs"])
    assert {layer: len(blobs) for layer, blobs in net.params.items()} == case["params"]
    inputs, _ = run_case(net, name, reference_arrays["layers"])
    if [x.shape for x in inputs] == [net.blobShapes[x] for x in net.inputs] and name != "filter":
        assert {blob: value.shape for blob, value in net.blobs.items()} == net.blobShapes


@pytest.mark.parametrize("name", LAYER_CASES)
def test_layer_matches_caffe_after_saving_flattening_and_replay(name, reference_arrays):
    nn.save("net.h5", load_case(name))
    net = nn.load("net.h5")
    net.getParameters()
    attributes = [
        array for module in net.listModules() for array in module._iter_attribute_values()
    ]
    initial_values = [
        (array, array.copy()) for array in attributes if isinstance(array, np.ndarray)
    ]
    for _ in range(2):  # a recurrent layer creates its state in the first pass, and is traced again
        zeros = [
            0 * reference_arrays["layers"][f"{name}/input/0/{i}"] for i in range(len(net.inputs))
        ]
        output = net.forward(zeros)
        net.backward(zeros, output)
    for array, values in initial_values:
        array[...] = values
    for state in (part for module in net.listModules() for part in getattr(module, "state", ())):
        state.fill(0)
    run_case(net, name, reference_arrays["layers"])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", SOLVER_CASES)
def test_solver_matches_caffe(name, device, reference_arrays, solver_files):
    case = SOLVER_CASES[name]
    solver = nn.caffe.get_solver(case["solver"])
    for net in (solver.net, *solver.test_nets):
        getattr(net, device)()
    if case["weights"]:
        solver.copy_from(case["weights"])
    if case["restore"]:
        solver.restore(case["restore"])
    size = case["chunk"]
    for rate, loss in zip(case["rate"][::size], case["loss"][size - 1 :: size], strict=True):
        assert solver.learning_rate == pytest.approx(rate, rel=1e-5)
        assert_close(solver.step(size), loss, TRAINING_TOLERANCE)
    assert solver.iter == case["start"] + len(case["loss"])
    assert_blobs_close(
        solver.net.params, reference_arrays["solvers"], f"{name}/", TRAINING_TOLERANCE
    )
    if case["test"]:
        assert solver.test() == pytest.approx(case["test"], rel=2e-4)


@pytest.mark.parametrize("name", [name for name in SOLVER_CASES if SOLVER_CASES[name]["restore"]])
def test_snapshot_matches_caffe(name, solver_files):
    path = SOLVER_CASES[name]["restore"]
    solver = nn.caffe.get_solver(SOLVER_CASES[name]["solver"])
    solver.restore(path)
    solver.param.snapshot_prefix = "ours"
    solver.param.snapshot_format = "HDF5" if path.endswith(".h5") else "BINARYPROTO"
    weights, state = solver.snapshot()
    actual = files.read_state(state)
    reference = files.read_state(path)
    assert (actual.iter, actual.current_step) == (reference.iter, reference.current_step)
    # Caffe also keeps a history for statistics, though their rate is 0.
    is_learnable = itertools.cycle(
        blob.is_learnable for blob in collect_unique_blobs(solver.net).values()
    )
    expected = [blob * next(is_learnable) + 0.0 for blob in reference.history]
    np.testing.assert_equal(actual.history, expected)
    np.testing.assert_equal(files.read_weights(weights), files.read_weights(reference.learned_net))
    if not path.endswith(".h5"):
        files.write_state("again.solverstate", reference)
        assert Path("again.solverstate").read_bytes() == Path(path).read_bytes()


def test_log_matches_caffe(solver_files, capsys):
    def extract_messages(text):
        lines = re.findall(r"(?m)^I\d{4} \d\d:\d\d:\d\d\.\d{6} +\d+ \S+:\d+\] (.*)$", text)
        lines = lines[lines.index("Solving two_losses") :]
        relevant = [line for line in lines if not line.startswith(("Ignoring", "MultiStep"))]
        return re.sub(r"\(\S+ iter/s, \S+s/", "(", "\n".join(relevant))

    assert not main(
        ["train", "-solver=log_example.prototxt", "-weights", "weights/two_losses.caffemodel"]
    )
    actual = extract_messages(capsys.readouterr().err)
    reference = extract_messages((REFERENCE / "train.log").read_text())
    number = re.compile(r"(?<= )\d[\d.e-]*")
    assert number.sub("#", actual) == number.sub("#", reference)
    np.testing.assert_allclose(
        *(np.float64(number.findall(t)) for t in (actual, reference)), rtol=2e-4
    )
