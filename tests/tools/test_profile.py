import itertools

import numpy as np
import pytest

import nnmod as nn
from nnmod.tools import profiling


def test_every_use_has_a_row_and_nothing_changes():
    linear, norm = nn.Linear(3, 3), nn.BatchNormalization(3)
    linear.name = "twice"
    model = nn.Sequential(nn.LookupTable(4, 3), nn.Sequential(linear, norm), nn.Dropout(), linear)
    state = [*model.getParameters(), norm.running_mean]
    before, noise = np.hstack(state), repr(nn.getRNGState())
    timings = nn.profile(model, np.arange(4), 2)
    assert [row.depth for row in timings.rows] == [0, 1, 1, 2, 2, 1, 1]
    assert all(row.forward > 0 and row.backward > 0 for row in timings.rows)
    assert str(timings).count("twice: Linear(3 -> 3)") == 2
    assert (np.hstack(state) == before).all() and repr(nn.getRNGState()) == noise


def test_times_go_to_the_layer_and_direction_that_took_them(monkeypatch):
    ticks = itertools.count()

    class Slow(nn.Module):
        def updateOutput(self, input):
            list(itertools.islice(ticks, 10))
            return input

        def updateGradInput(self, input, gradOutput):
            list(itertools.islice(ticks, 20))
            return gradOutput

    monkeypatch.setattr(profiling, "perf_counter", lambda: next(ticks))
    rows = nn.profile(nn.Sequential(Slow(), nn.Tanh(), Slow()), np.ones(2)).rows
    assert [(row.forward, row.backward) for row in rows] == [(21, 41), (11, 21), (1, 1), (11, 21)]


def test_a_wrong_input_names_the_layer():
    with pytest.raises(ValueError, match=r"Sequential\[0\] Linear"):
        nn.profile(nn.Sequential(nn.Linear(3, 2)), np.ones(2))
