"""Time a Hessian-vector product against PyTorch and JAX. Needs both, and an idle machine.

The products are repeated at one point, as in conjugate gradients or Lanczos, so each library may
reuse its forward pass. The ratio is against the fastest variant of either peer.
"""

import argparse
import functools
import statistics

import numpy as np
from networks import NETWORKS
from run import ROUND_COUNT, print_header, print_row, run_python
from timing import measure_interleaved, measure_median_seconds

NETWORK_NAMES = ["mlp", "lenet", "resnet"]
PEERS = [
    "torch:double-backward",
    "torch:channels-last",
    "torch:forward-over-reverse",
    "torch:compiled",
    "jax:forward-over-reverse",
    "jax:linearized",
]


def create_nnmod_product(model, inputs, labels, variant):
    import nnmod as nn

    x = model.getParameters()[0]
    vector = np.random.default_rng(0).standard_normal(x.size, np.float32)
    feval = nn.closure(model, nn.ClassNLLCriterion(), inputs, labels)
    feval(x)
    return lambda: feval.hessianProduct(x, vector)


def create_torch_product(model, inputs, labels, variant):
    import torch
    from engines import torch_engine
    from torch.nn.functional import nll_loss

    layout = "channels-last" if variant == "channels-last" else "eager"
    network, convert_inputs = torch_engine.prepare_network(model, layout)
    torch.func.replace_all_batch_norm_modules_(network)  # no running statistics to update
    inputs = convert_inputs(inputs)
    labels = torch.from_numpy(labels)
    if variant in ("double-backward", "channels-last"):
        weights = list(network.parameters())
        vectors = list(map(torch.randn_like, weights))
        loss = nll_loss(network(inputs), labels)
        gradients = torch.autograd.grad(loss, weights, create_graph=True)
        return lambda: torch.autograd.grad(gradients, weights, vectors, retain_graph=True)

    def compute_loss(weights):
        return nll_loss(torch.func.functional_call(network, weights, inputs), labels)

    def compute_product(weights, vectors):
        return torch.func.jvp(torch.func.grad(compute_loss), (weights,), (vectors,))[1]

    weights = {name: weight.detach() for name, weight in network.named_parameters()}
    vectors = {name: torch.randn_like(weight) for name, weight in weights.items()}
    if variant == "compiled":
        compute_product = torch.compile(compute_product)
    return lambda: compute_product(weights, vectors)


def create_jax_product(model, inputs, labels, variant):
    import jax
    from engines import jax_engine

    def compute_loss(weights, inputs, labels):
        scores = jax_engine.apply_module(model, weights, inputs, jax.random.key(0))
        return -jax.numpy.take_along_axis(scores, labels[:, None], 1).mean()

    def bind_gradient(batch):
        return lambda weights: jax.grad(compute_loss)(weights, *batch)

    (batch,) = jax_engine.transfer_batch(inputs, labels, False)
    weights = jax_engine.convert_weights(model)
    vectors = jax.tree.map(lambda w: jax.random.normal(jax.random.key(0), w.shape), weights)
    if variant == "linearized":
        # The linear map is an argument, so that XLA does not embed its arrays as constants.
        linear_map = jax.jit(lambda w, b: jax.linearize(bind_gradient(b), w)[1])(weights, batch)
        compute_product = jax.jit(lambda function, vectors: function(vectors))
        return lambda: jax.block_until_ready(compute_product(linear_map, vectors))
    compute_product = jax.jit(lambda w, v, b: jax.jvp(bind_gradient(b), (w,), (v,))[1])
    return lambda: jax.block_until_ready(compute_product(weights, vectors, batch))


FACTORIES = {
    "nnmod": create_nnmod_product,
    "torch": create_torch_product,
    "jax": create_jax_product,
}


def time_product(engine, name):
    """Milliseconds per product, in this process."""
    library, _, variant = engine.partition(":")
    network = NETWORKS[name]
    compute_product = FACTORIES[library](network.build(), *network.create_batches()[0], variant)
    measure_median_seconds(compute_product, 0.3)  # compiles and warms up
    return 1e3 * measure_median_seconds(compute_product, 1.0)


def time_in_subprocess(engine, name):
    environment = {"OMP_PROC_BIND": "true"} if engine.startswith("torch") else {}
    output = run_python("curvature.py", "--engine", engine, "--networks", name, **environment)
    return float(output.splitlines()[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--networks", nargs="+", choices=NETWORK_NAMES, default=NETWORK_NAMES)
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=PEERS)
    parser.add_argument("--rounds", type=int, default=ROUND_COUNT)
    parser.add_argument("--engine", choices=["nnmod", *PEERS], help="time only this, in process")
    options = parser.parse_args()
    if options.engine:
        for name in options.networks:
            print(time_product(options.engine, name))
        return
    engines = ["nnmod", *options.peers]
    print_header("A Hessian-vector product, in milliseconds", "", *engines, "ratio")
    ratios = []
    for name in options.networks:
        measure = functools.partial(time_in_subprocess, name=name)
        times = measure_interleaved(measure, engines, options.rounds)
        ratios.append(min(times[1:]) / times[0])
        print_row(name, *times, ratios[-1])
    print_row("geometric mean", *[""] * len(engines), statistics.geometric_mean(ratios))


if __name__ == "__main__":
    main()
