"""Write saved_v1.h5, a sample of format version 1. Later versions must keep reading that file.

Run it again only to add modules, and only while the test of the stored sample passes:
PYTHONPATH=.:tests python tests/reference/make_saved_sample.py
"""

from pathlib import Path

import numpy as np
from catalogue import entries

import nnmod as nn
import optim
from nnmod.trees import iter_leaves


def generate_module_cases():
    for entry in entries():
        module = entry.build().double().evaluate()
        input = entry.draw(0)
        if any(
            not type(part).__module__.startswith("nnmod.") for part in module._collect_descendants()
        ):
            continue  # the sample must load without the tests' own classes
        output = module.forward(input)
        repeated = module.forward(input)
        is_deterministic = all(map(np.array_equal, iter_leaves(output), iter_leaves(repeated)))
        if is_deterministic:
            yield {"module": module, "input": input, "output": output}


def create_checkpoint():
    """Tied weights, running statistics and momentum, and the parameters one step later."""
    encoder = nn.Linear(4, 3)
    decoder = nn.Linear(3, 4)
    decoder.weight = encoder.weight.T
    model = nn.Sequential(encoder, nn.BatchNormalization(3), nn.Tanh(), decoder)
    criterion = nn.MultiCriterion().add(nn.MSECriterion()).add(nn.SmoothL1Criterion(), 0.5)
    data = np.random.default_rng(0).normal(size=(8, 4)).astype(np.float32)
    x = model.getParameters()[0]
    state = {"learningRate": 0.1}
    optim.adam(nn.closure(model, criterion, data, data), x, state)
    clone = model.clone()
    clone_state = {key: np.copy(value)[()] for key, value in state.items()}
    feval = nn.closure(clone, criterion, data, data)
    after = optim.adam(feval, clone.getParameters()[0], clone_state)[0].copy()
    return {"parts": (model, criterion, data, x, state), "after": after}


if __name__ == "__main__":
    nn.manualSeed(0)
    plain = [None, True, 2**70, -0.5, float("inf"), "tëxt", b"\0", (1, {2}), {3: np.float32(4)}]
    sample = {
        "modules": list(generate_module_cases()),
        "checkpoint": create_checkpoint(),
        "plain": plain,
    }
    nn.save(Path(__file__).with_name("saved_v1.h5"), sample)
