"""Time text generation, fine-tuning and a sparse update against PyTorch. Needs an idle machine.

gpt, large-gpt   one sampled token with a key-value cache, averaged over a whole sequence
head             a step of SGD with momentum on the last layer of a frozen ResNet-18
embedding        a step of plain SGD on 4096 rows of a table with a million rows
"""

import argparse
import functools
from typing import NamedTuple

import numpy as np
from engines import LEARNING_RATE, MOMENTUM, WEIGHT_DECAY
from networks import NETWORKS
from run import ROUND_COUNT, print_header, print_row, run_python
from timing import measure_interleaved, measure_median_seconds

import nnmod as nn
import optim

TABLE_SHAPE = 1_000_000, 64
INDEX_SHAPE = 256, 16
CLASS_COUNT = 10


class GptSize(NamedTuple):
    vocabulary_size: int
    embed_size: int
    head_count: int
    block_count: int
    token_count: int


def sample_token(scores, random):
    return int(np.argmax(scores + random.gumbel(size=scores.shape)))


def create_nnmod_generation(size, variant):
    model = nn.Sequential(
        nn.LookupTable(size.vocabulary_size, size.embed_size),
        nn.PositionalEmbedding(size.embed_size, size.token_count, rememberStates=True),
    )
    for _ in range(size.block_count):
        model.add(
            nn.TransformerBlock(size.embed_size, size.head_count, causal=True, rememberStates=True)
        )
    model.add(nn.LayerNorm(size.embed_size)).add(nn.Linear(size.embed_size, size.vocabulary_size))
    model.evaluate()
    runner = nn.InferenceSession(model) if variant == "session" else model
    stateful = [runner] if variant == "session" else model[1:-2]
    random = np.random.default_rng(0)

    def generate_sequence():
        for module in stateful:
            module.resetStates()
        token = 0
        for _ in range(size.token_count):
            token = sample_token(runner.forward(np.array([[token]]))[0, 0], random)

    return generate_sequence


def create_torch_generation(size, variant):
    import torch
    from torch.nn import functional

    width = size.embed_size
    embedding = torch.nn.Embedding(size.vocabulary_size, width)
    positions = torch.randn(size.token_count, width)
    blocks = [
        torch.nn.TransformerEncoderLayer(width, size.head_count, 4 * width)
        for _ in range(size.block_count)
    ]
    final_norm = torch.nn.LayerNorm(width)
    head = torch.nn.Linear(width, size.vocabulary_size)
    cache_shape = 2, 1, size.head_count, size.token_count, width // size.head_count
    caches = [torch.zeros(cache_shape) for _ in blocks]
    random = np.random.default_rng(0)

    def apply_block(x, block, cache, position):
        attention = block.self_attn
        parts = functional.linear(block.norm1(x), attention.in_proj_weight, attention.in_proj_bias)
        parts = parts.view(3, 1, size.head_count, 1, -1)
        cache[..., position : position + 1, :] = parts[1:]
        context = functional.scaled_dot_product_attention(parts[0], *cache[..., : position + 1, :])
        x = x + attention.out_proj(context.view(1, 1, width))
        return x + block.linear2(functional.gelu(block.linear1(block.norm2(x))))

    @torch.inference_mode()
    def generate_sequence():
        token = 0
        for position in range(size.token_count):
            x = embedding(torch.tensor([[token]])) + positions[position]
            for block, cache in zip(blocks, caches, strict=True):
                x = apply_block(x, block, cache, position)
            token = sample_token(head(final_norm(x))[0, 0].numpy(), random)

    return generate_sequence


def build_fine_tuning_case():
    """A ResNet-18 without its head, a new head, and a batch."""
    network = NETWORKS["resnet-18"]
    body = nn.Sequential(*network.create_layers()[:-1])
    return body, nn.Linear(512, CLASS_COUNT), *network.create_batches()[0]


def create_nnmod_fine_tuning(variant):
    body, head, inputs, labels = build_fine_tuning_case()
    model = nn.Sequential(body, head)
    nn.freeze(model, body)
    criterion = nn.CrossEntropyCriterion()
    parameters = model.getParameters()[0]
    config = {"learningRate": LEARNING_RATE, "momentum": MOMENTUM, "dampening": 0}
    config["weightDecay"] = WEIGHT_DECAY
    return lambda: optim.sgd(nn.closure(model, criterion, inputs, labels), parameters, config)


def create_torch_fine_tuning(variant):
    import torch
    from engines import torch_engine

    body, head, inputs, labels = build_fine_tuning_case()
    body, convert_input = torch_engine.prepare_network(body, variant)
    body.eval().requires_grad_(False)
    head = torch_engine.translate_module(head)
    sgd = torch.optim.SGD(head.parameters(), LEARNING_RATE, MOMENTUM, weight_decay=WEIGHT_DECAY)

    def run_step():
        sgd.zero_grad()
        scores = head(body(convert_input(inputs)))
        torch.nn.functional.cross_entropy(scores, torch.from_numpy(labels)).backward()
        sgd.step()

    return run_step


def create_embedding_batch():
    random = np.random.default_rng(0)
    indices = random.integers(TABLE_SHAPE[0], size=INDEX_SHAPE)
    return indices, random.integers(CLASS_COUNT, size=len(indices))


def create_nnmod_embedding(variant):
    model = nn.Sequential(
        nn.LookupTable(*TABLE_SHAPE), nn.Mean(-2), nn.Linear(TABLE_SHAPE[1], CLASS_COUNT)
    )
    criterion = nn.CrossEntropyCriterion()
    indices, labels = create_embedding_batch()

    def run_step():
        gradOutput = criterion(model.forward(indices), labels)[1]
        model.backwardUpdate(indices, gradOutput, LEARNING_RATE)

    return run_step


def create_torch_embedding(variant):
    import torch

    table = torch.nn.Embedding(*TABLE_SHAPE, sparse=True)
    head = torch.nn.Linear(TABLE_SHAPE[1], CLASS_COUNT)
    sgd = torch.optim.SGD([table.weight, *head.parameters()], LEARNING_RATE)
    indices, labels = map(torch.from_numpy, create_embedding_batch())

    def run_step():
        sgd.zero_grad()
        torch.nn.functional.cross_entropy(head(table(indices).mean(-2)), labels).backward()
        sgd.step()

    return run_step


class Workload(NamedTuple):
    factories: dict  # by library; each takes the engine's variant and returns the timed function
    engines: list[str]  # nnmod's come first
    step_count: int = 1  # in one call of the timed function


def create_generation_workload(size):
    factories = {
        "nnmod": functools.partial(create_nnmod_generation, size),
        "torch": functools.partial(create_torch_generation, size),
    }
    return Workload(factories, ["nnmod:forward", "nnmod:session", "torch:eager"], size.token_count)


WORKLOADS = {
    "gpt": create_generation_workload(GptSize(96, 128, 4, 4, 256)),
    "large-gpt": create_generation_workload(GptSize(4096, 384, 6, 6, 128)),
    "head": Workload(
        {"nnmod": create_nnmod_fine_tuning, "torch": create_torch_fine_tuning},
        ["nnmod:closure", "torch:eager", "torch:channels-last"],
    ),
    "embedding": Workload(
        {"nnmod": create_nnmod_embedding, "torch": create_torch_embedding},
        ["nnmod:backwardUpdate", "torch:sparse"],
    ),
}


def time_step(engine, name):
    """Milliseconds per step, in this process."""
    library, _, variant = engine.partition(":")
    workload = WORKLOADS[name]
    run_steps = workload.factories[library](variant)
    measure_median_seconds(run_steps, min_count=2)  # compiles and warms up
    return 1e3 * measure_median_seconds(run_steps, 1.0) / workload.step_count


def time_in_subprocess(engine, name):
    environment = {"OMP_PROC_BIND": "true"} if engine.startswith("torch") else {}
    output = run_python("applications.py", "--engine", engine, "--workloads", name, **environment)
    return float(output.splitlines()[-1])


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=ROUND_COUNT)
    parser.add_argument("--engine", help="time only this, in process")
    options = parser.parse_args()
    if options.engine:
        for name in options.workloads:
            print(time_step(options.engine, name))
        return
    print_header("A step, in milliseconds", "", "engine", "nnmod", "PyTorch", "ratio")
    for name in options.workloads:
        engines = WORKLOADS[name].engines
        measure = functools.partial(time_in_subprocess, name=name)
        times = dict(
            zip(engines, measure_interleaved(measure, engines, options.rounds), strict=True)
        )
        peer_time = min(times.pop(engine) for engine in engines if engine.startswith("torch"))
        for engine, milliseconds in times.items():
            print_row(name, engine, milliseconds, peer_time, peer_time / milliseconds)


if __name__ == "__main__":
    main()
