"""nnmod.

The variants are "closure", "by-hand" (a handwritten feval), and "graph" (a closure over a gModule).
"""

import numpy as np

import nnmod as nn
import optim

from . import LEARNING_RATE, MOMENTUM, WEIGHT_DECAY


def convert_to_gmodule(model):
    node = start = nn.Identity()()
    for layer in model:
        node = layer(node)
    return nn.gModule([start], [node])


def create_training_step(model, variant, per_sample):
    model[0].gradInput = None
    model = convert_to_gmodule(model) if variant == "graph" else model
    criterion = nn.ClassNLLCriterion()
    parameters, gradParameters = model.getParameters()
    config = {
        "learningRate": LEARNING_RATE,
        "momentum": MOMENTUM,
        "dampening": 0,
        "weightDecay": WEIGHT_DECAY,
    }

    def run_closure_step(inputs, targets):
        optim.sgd(nn.closure(model, criterion, inputs, targets), parameters, config)

    def run_manual_step(inputs, targets):
        def feval(x):
            gradParameters.fill(0)
            f = 0.0
            for input, target in (
                zip(inputs, targets, strict=True) if per_sample else [(inputs, targets)]
            ):
                output = model.forward(input)
                f += criterion.forward(output, target)
                model.backward(input, criterion.backward(output, target))
            if per_sample:
                gradParameters[:] /= len(inputs)
            return f, gradParameters

        optim.sgd(feval, parameters, config)

    return run_manual_step if variant == "by-hand" else run_closure_step


def create_gpu_training_step(model, variant, batches):
    import cupy

    nn.setPrecision("tf32")
    run_step = create_training_step(model.cuda(), variant, False)
    return (
        run_step,
        [tuple(map(cupy.asarray, batch)) for batch in batches],
        cupy.cuda.Device().synchronize,
    )


def create_inference_step(model, variant, input_shape):
    predictor = nn.InferenceSession(model) if variant == "session" else model.evaluate()
    return lambda inputs, _: predictor.forward(inputs)


def create_optimizer_step(method, x, curvatures):
    start = x.copy()
    gradient = curvatures * x
    config = {"sgd": {"momentum": MOMENTUM, "dampening": 0}, "adam": {}}.get(method)
    if config is not None:
        return lambda: getattr(optim, method)(lambda x: (0.0, gradient), x, config)

    def evaluate_quadratic(x):
        np.multiply(curvatures, x, out=gradient)
        return float(gradient @ x) / 2, gradient

    def run_twenty_iterations():
        x[:] = start
        optim.lbfgs(evaluate_quadratic, x, {"maxIter": 20, "tolFun": 0, "tolX": 0})

    return run_twenty_iterations
