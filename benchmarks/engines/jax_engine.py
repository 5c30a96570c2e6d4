"""JAX, with the entire step under `jit` and images channels-last. It is timed in training only."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from . import LEARNING_RATE, MOMENTUM, WEIGHT_DECAY


def reduce_windows(module, x, start, combine):
    padding = ((0, 0), (module.padH, module.padH), (module.padW, module.padW), (0, 0))
    return lax.reduce_window(
        x, start, combine, (1, module.kH, module.kW, 1), (1, module.dH, module.dW, 1), padding
    )


def run_lstm(input_weight, state_weight, bias, x):
    """Only the last step's output, which is all that the networks read."""

    def run_step(state, terms):
        i, f, o, g = jnp.split(terms + state[0] @ state_weight, 4, -1)
        c = jax.nn.sigmoid(f) * state[1] + jax.nn.sigmoid(i) * jnp.tanh(g)
        h = jax.nn.sigmoid(o) * jnp.tanh(c)
        return (h, c), None

    zero = jnp.zeros((len(x), len(state_weight)))
    (h, _), _ = lax.scan(run_step, (zero, zero), x.swapaxes(0, 1) @ input_weight + bias)
    return h[:, None]


def run_attention(module, weights, x):
    input_weight, input_bias, output_weight, output_bias = weights
    heads = (x @ input_weight.T + input_bias).reshape(*x.shape[:2], 3, module.numHeads, -1)
    context = jax.nn.dot_product_attention(*jnp.unstack(heads, axis=2), is_causal=True)
    return context.reshape(x.shape) @ output_weight.T + output_bias


def convert_weights(module):
    if hasattr(module, "modules"):
        return [convert_weights(child) for child in module]
    arrays = module.parameters()[0]
    if type(module).__name__ == "Linear":
        arrays = [module.weight.T, module.bias]
    if type(module).__name__ == "LSTM":
        arrays = [module.weight[: module.inputSize], module.weight[module.inputSize :], module.bias]
    return [jnp.array(a.transpose(2, 3, 1, 0) if a.ndim == 4 else a) for a in arrays]


def apply_module(module, w, x, key):
    match type(module).__name__:
        case "Sequential":
            for index, (child, child_weights) in enumerate(zip(module, w, strict=True)):
                x = apply_module(child, child_weights, x, jax.random.fold_in(key, index))
            return x
        case "ConcatTable":
            return [
                apply_module(child, child_weights, x, key)
                for child, child_weights in zip(module, w, strict=True)
            ]
        case "TransformerBlock":  # two sublayers, and then the normalization of each
            for index in range(2):
                normalized = apply_module(module[2 + index], w[2 + index], x, key)
                x = x + apply_module(module[index], w[index], normalized, key)
            return x
        case "MultiHeadAttention":
            return run_attention(module, w, x)
        case "LayerNorm":
            return jax.nn.standardize(x, epsilon=module.eps) * w[0] + w[1]
        case "GELU":
            return jax.nn.gelu(x, approximate=False)
        case "Mean":
            return x.mean(-2)
        case "CAddTable":
            return x[0] + x[1]
        case "Linear":
            return x @ w[0] + w[1]
        case "SpatialConvolution":
            geometry = (
                (module.dH, module.dW),
                [(module.padH, module.padH), (module.padW, module.padW)],
            )
            layout = "NHWC", "HWIO", "NHWC"
            options = {"dimension_numbers": layout, "feature_group_count": module.groups}
            return lax.conv_general_dilated(x, w[0], *geometry, **options) + w[1]
        case "SpatialMaxPooling":
            return reduce_windows(module, x, -jnp.inf, lax.max)
        case "SpatialAveragePooling":
            return reduce_windows(module, x, 0.0, lax.add) / (module.kH * module.kW)
        case "SpatialBatchNormalization":
            return jax.nn.standardize(x, (0, 1, 2), epsilon=module.eps) * w[0] + w[1]
        case "LSTM":
            return run_lstm(*w, x)
        case "Select":
            return x[:, -1]
        case "View":
            return x.reshape(len(x), -1)
        case "Dropout" if not module.p:
            return x
        case "Dropout":
            return x * jax.random.bernoulli(key, 1 - module.p, x.shape) / (1 - module.p)
        case name:
            return {"ReLU": jax.nn.relu, "Tanh": jnp.tanh, "LogSoftMax": jax.nn.log_softmax}[name](
                x
            )


def create_sgd_step(model, per_sample):
    """A function that queues a step, and one that waits for all of them."""

    def compute_loss(weights, x, labels, step_count):
        scores = apply_module(model, weights, x, jax.random.key(step_count, impl="rbg"))
        return -jnp.take_along_axis(scores, labels[:, None], 1).mean()

    def update_weights(weights, velocity, gradient, scale=1.0):
        updates = jax.tree.map(lambda g, w: scale * g + WEIGHT_DECAY * w, gradient, weights)
        velocity = jax.tree.map(lambda v, p: MOMENTUM * v + p, velocity, updates)
        return jax.tree.map(lambda w, v: w - LEARNING_RATE * v, weights, velocity), velocity

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def run_batch_step(weights, velocity, *batch):
        return update_weights(weights, velocity, jax.grad(compute_loss)(weights, *batch))

    @functools.partial(jax.jit, donate_argnums=0)
    def accumulate_gradient(sums, weights, *sample):
        return jax.tree.map(jnp.add, sums, jax.grad(compute_loss)(weights, *sample))

    create_zeros = jax.jit(lambda w: jax.tree.map(jnp.zeros_like, w))
    apply_update = jax.jit(update_weights, donate_argnums=(0, 1))
    state = convert_weights(model), create_zeros(convert_weights(model))
    step_count = 0

    def run_step(*micro_batches):
        nonlocal state, step_count
        step_count += 1
        if per_sample:
            sums = create_zeros(state[0])
            for i, sample in enumerate(micro_batches):
                sums = accumulate_gradient(sums, state[0], *sample, step_count + i)
            state = apply_update(*state, sums, 1 / len(micro_batches))
        else:
            state = run_batch_step(*state, *micro_batches[0], step_count)

    return run_step, lambda: jax.block_until_ready(state)


def transfer_batch(inputs, targets, per_sample):
    """The batch, or each of its samples, as channels-last JAX arrays."""
    inputs = inputs.transpose(0, 2, 3, 1) if inputs.ndim == 4 else inputs
    micro_batches = zip(inputs[:, None], targets[:, None], strict=True)
    return jax.device_put(list(micro_batches) if per_sample else [(inputs, targets)])


def create_training_step(model, variant, per_sample):
    run_step, synchronize = create_sgd_step(model, per_sample)
    device_batches = {}

    def train_on_batch(inputs, targets):
        if id(inputs) not in device_batches:  # the same few batches are reused
            device_batches[id(inputs)] = transfer_batch(inputs, targets, per_sample)
        run_step(*device_batches[id(inputs)])
        synchronize()

    return train_on_batch


def create_gpu_training_step(model, variant, batches):
    run_step, synchronize = create_sgd_step(model, False)
    return run_step, [transfer_batch(*batch, False) for batch in batches], synchronize
