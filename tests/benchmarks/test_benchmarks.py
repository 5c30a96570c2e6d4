"""The benchmarks run against the current library. Nothing here asserts a speed."""

import importlib
from pathlib import Path

import numpy as np
import pytest


@pytest.fixture
def import_benchmark(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return importlib.import_module


def test_interleaved_measurement_alternates_subjects_and_returns_medians(import_benchmark):
    values = {"a": iter([1, 9, 2]), "b": iter([7, 5, 6])}
    order = []

    def measure_subject(subject):
        order.append(subject)
        return next(values[subject])

    assert import_benchmark("timing").measure_interleaved(measure_subject, "ab", 3) == [2, 6]
    assert "".join(order) == "ababab"


@pytest.mark.parametrize("variant", ["by-hand", "graph"])
def test_training_variants_take_the_same_step(variant, import_benchmark):
    network = import_benchmark("networks").NETWORKS["tiny-mlp"]
    engine = import_benchmark("engines.nnmod_engine")
    parameters = []
    for name in ("closure", variant):
        model = network.build()
        engine.create_training_step(model, name, False)(*network.create_batches()[0])
        parameters.append(model.getParameters()[0])
    assert not np.array_equal(parameters[0], network.build().getParameters()[0])
    np.testing.assert_allclose(*parameters, atol=1e-6)


def test_inference_engines_compute_the_same_output(import_benchmark):
    create_workload = import_benchmark("probe").create_workload
    expected = create_workload("onnxruntime", "inference", "tiny-mlp", 4)()
    actual = create_workload("nnmod", "inference", "tiny-mlp", 4)()
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("variant", ["forward", "session"])
def test_generation_benchmark_samples_whole_sequences(variant, import_benchmark, monkeypatch):
    applications = import_benchmark("applications")
    scores = []
    monkeypatch.setattr(applications, "sample_token", lambda row, _: scores.append(row) or 1)
    size = applications.GptSize(11, 8, 2, 1, 3)
    generate_sequence = applications.create_nnmod_generation(size, variant)
    for _ in range(2):
        generate_sequence()
    assert np.shape(scores) == (6, 11)
    np.testing.assert_allclose(scores[3:], scores[:3], atol=1e-6)


def test_parallelism_benchmark_times_each_launch(import_benchmark):
    seconds, task_counts = import_benchmark("parallelism").measure_launches("mlp")
    assert len(seconds) == len(task_counts) > 10
    assert seconds.sum() > 0
    assert task_counts.min() == 1
