"""Learning-rate schedules."""

import numpy as np
import pytest

from optim import schedules


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        (schedules.constant(2), {0: 2, 9: 2}),
        (schedules.step(1, 3), {0: 1, 2: 1, 3: 0.1, 6: 0.01}),
        (schedules.multistep(1, [5, 2], 0.5), {1: 1, 2: 0.5, 4: 0.5, 5: 0.25}),
        (schedules.exponential(8, 0.5), {0: 8, 3: 1, 10**6: 0}),
        (schedules.inverse(1, 0.5, 2), {0: 1, 2: 0.25}),
        (schedules.polynomial(2, 4, 0.5), {0: 2, 3: 1, 4: 0, 9: 0}),
        (schedules.sigmoid(4, 10, -np.log(3)), {9: 3, 10: 2, 11: 1, 10**6: 0}),
        (schedules.cosine(5, 6, 1), {0: 5, 2: 4, 3: 3, 6: 1, 12: 1}),
        (schedules.warmup(2, 4), {0: 0, 1: 0.5, 4: 2, 5: 2}),
        (schedules.warmup(schedules.exponential(4, 0.5), 2, 0.5), {0: 2, 1: 3, 2: 4, 3: 2}),
    ],
)
def test_rates_match_hand_calculation(schedule, rates):
    assert {i: schedule(i) for i in rates} == pytest.approx(rates)


def test_invalid_arguments_raise_at_construction():
    with pytest.raises(ValueError, match="stepSize must be an integer of at least 1"):
        schedules.step(0.1, 0)
