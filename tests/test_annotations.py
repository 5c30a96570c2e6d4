"""Annotations are evaluated lazily, for example by `help()`, and must not raise then."""

import inspect

import numpy as np
import pytest

import nnmod as nn
import optim


@pytest.mark.parametrize("package", [nn, nn.data, nn.train, nn.caffe, nn.init, optim])
def test_every_public_signature_can_be_formatted(package):
    members = [getattr(package, name) for name in dir(package) if name[0] != "_"]
    methods = [vars(c).values() for m in members if inspect.isclass(m) for c in m.__mro__]
    functions = set(filter(inspect.isfunction, [*members, *(f for fs in methods for f in fs)]))
    own_functions = [f for f in functions if f.__module__.startswith(("nnmod", "optim"))]
    assert own_functions and all(str(inspect.signature(f)).startswith("(") for f in own_functions)


def test_callback_annotations_may_be_unresolvable():
    def record_call(model: Unknown, params, state):  # noqa: F821
        calls.append(model)

    calls = []
    x = np.ones((2, 1))
    model = nn.Mul()
    nn.train.fit(model, nn.MSECriterion(), (x, x), numEpochs=1, verbose=0, postEpochFn=record_call)
    assert calls == [model]
