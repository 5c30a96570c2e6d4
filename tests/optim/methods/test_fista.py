"""optim.FistaLS."""

import numpy as np

import optim

TARGET = np.array([0.5, -2.0, 3.0])


def evaluate_quadratic(x):
    return float(((x - TARGET) ** 2).sum()), (2 * (x - TARGET)).astype(x.dtype)


def test_in_place_proximal_operator_gives_the_soft_threshold():
    def shrink(x, L):
        x -= np.clip(x, -2 / L, 2 / L)

    x = np.ones(3)
    params = {"doFistaUpdate": True, "errthres": 1e-14}
    optim.FistaLS(
        lambda x, mode=None: evaluate_quadratic(x), lambda x: 2 * abs(x).sum(), shrink, x, params
    )
    np.testing.assert_allclose(x, [0, -1, 2], atol=1e-5)
    assert 2 <= params["L"] < 3
