"""PyTorch. The variants are "eager", "channels-last", "compiled" and, on a GPU, "graph"."""

import torch
from torch import nn
from torch.nn import functional

from . import LEARNING_RATE, MOMENTUM, WEIGHT_DECAY


class FunctionModule(nn.Module):
    """Computes `function(x, *submodules)`."""

    def __init__(self, function, *submodules):
        super().__init__()
        self.function = function
        self.submodules = nn.ModuleList(submodules)

    def forward(self, x):
        return self.function(x, *self.submodules)


def translate_subtractive_normalization(module):
    kernel = torch.tensor(module.kernel, dtype=torch.float32)

    def apply_kernel(x):
        x = functional.conv2d(x, kernel.view(1, 1, 1, -1), padding="same")
        return functional.conv2d(x, kernel.view(1, 1, -1, 1), padding="same")

    def subtract_local_mean(x):
        return x - apply_kernel(x.mean(-3, keepdim=True)) / apply_kernel(
            x.new_ones((1, *x.shape[-2:]))
        )

    return FunctionModule(subtract_local_mean)


def translate_transformer_block(module):
    size = module[0].embedSize
    head_count = module[0].numHeads

    def apply_block(x, project_heads, project_output, feed_forward):
        heads = project_heads(x).unflatten(-1, (3, head_count, -1)).permute(2, 0, 3, 1, 4)
        context = functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + project_output(context.transpose(1, 2).flatten(2))
        return x + feed_forward(x)

    feed_forward = nn.Linear(size, 4 * size), nn.GELU(), nn.Linear(4 * size, size)
    return FunctionModule(
        apply_block,
        nn.Sequential(nn.LayerNorm(size), nn.Linear(size, 3 * size)),
        nn.Linear(size, size),
        nn.Sequential(nn.LayerNorm(size), *feed_forward),
    )


TRANSLATIONS = {
    "Sequential": lambda module: nn.Sequential(*map(translate_module, module)),
    "ConcatTable": lambda module: FunctionModule(
        lambda x, a, b: (a(x), b(x)), *map(translate_module, module)
    ),
    "CAddTable": lambda module: FunctionModule(lambda x: x[0] + x[1]),
    "Linear": lambda module: nn.Linear(*module.weight.shape[::-1]),
    "SpatialConvolution": lambda module: nn.Conv2d(
        module.nInputPlane, module.nOutputPlane, module.kW, module.dW, module.padW, 1, module.groups
    ),
    "SpatialMaxPooling": lambda module: nn.MaxPool2d(module.kW, module.dW, module.padW),
    "SpatialAveragePooling": lambda module: nn.AvgPool2d(module.kW, module.dW),
    "SpatialLPPooling": lambda module: nn.LPPool2d(2, module.kW, module.dW),
    "SpatialSubtractiveNormalization": translate_subtractive_normalization,
    "SpatialBatchNormalization": lambda module: nn.BatchNorm2d(len(module.weight)),
    "LSTM": lambda module: FunctionModule(
        lambda x, f: f(x)[0], nn.LSTM(module.inputSize, module.hiddenSize, 1, True, True)
    ),
    "TransformerBlock": translate_transformer_block,
    "LayerNorm": lambda module: nn.LayerNorm(len(module.weight)),
    "Mean": lambda module: FunctionModule(lambda x: x.mean(-2)),
    "Select": lambda module: FunctionModule(lambda x: x[..., -1, :]),
    "View": lambda module: nn.Flatten(-3),
    "Dropout": lambda module: nn.Dropout(module.p),
    "ReLU": lambda module: nn.ReLU(inplace=True),
    "Tanh": lambda module: nn.Tanh(),
    "LogSoftMax": lambda module: nn.LogSoftmax(-1),
}


def translate_module(module):
    return TRANSLATIONS[type(module).__name__](module)


def prepare_network(model, variant):
    """The translated network, and a function that converts an input array for it."""
    network = translate_module(model)
    if variant == "eager":
        return network, torch.from_numpy
    network.to(memory_format=torch.channels_last)

    def convert_input(array):
        x = torch.from_numpy(array)
        return x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x

    return network, convert_input


def create_sgd_step(network, compile_mode, per_sample):
    sgd = torch.optim.SGD(
        network.parameters(), LEARNING_RATE, MOMENTUM, weight_decay=WEIGHT_DECAY, fused=True
    )

    def compute_loss(x, labels):
        return functional.nll_loss(network(x), labels)

    compute_loss = torch.compile(compute_loss, mode=compile_mode) if compile_mode else compute_loss

    def run_step(x, labels):
        sgd.zero_grad()
        if per_sample:
            for pair in zip(x.split(1), labels.split(1), strict=True):
                (compute_loss(*pair) / len(x)).backward()
        else:
            compute_loss(x, labels).backward()
        sgd.step()

    return run_step


def create_training_step(model, variant, per_sample):
    network, convert_input = prepare_network(model, variant)
    run_step = create_sgd_step(network, "default" if variant == "compiled" else None, per_sample)
    return lambda inputs, targets: run_step(convert_input(inputs), torch.from_numpy(targets))


def capture_cuda_graph(run_step, *batch):
    """`run_step` as a CUDA graph, which reads copies of its arguments."""
    copies = [array.clone() for array in batch]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(2):  # warm up before the capture
            run_step(*copies)
    with torch.cuda.graph(graph):
        run_step(*copies)

    def replay_graph(*batch):
        for copy, array in zip(copies, batch, strict=True):
            copy.copy_(array)
        graph.replay()

    return replay_graph


def create_gpu_training_step(model, variant, batches):
    torch.backends.cudnn.benchmark = torch.backends.cuda.matmul.allow_tf32 = True
    torch.compiler.reset()
    network, convert_input = prepare_network(model, variant)
    batches = [(convert_input(x).cuda(), torch.from_numpy(labels).cuda()) for x, labels in batches]
    run_step = create_sgd_step(
        network.cuda(), "reduce-overhead" if variant == "compiled" else None, False
    )
    run_step = capture_cuda_graph(run_step, *batches[0]) if variant == "graph" else run_step
    return run_step, batches, torch.cuda.synchronize


def create_inference_step(model, variant, input_shape):
    network, convert_input = prepare_network(model, variant)
    network.eval()
    return torch.inference_mode()(lambda inputs, _: network(convert_input(inputs)))


def create_optimizer_step(method, start, curvatures):
    start = torch.from_numpy(start)
    curvatures = torch.from_numpy(curvatures)
    x = nn.Parameter(start.clone())
    x.grad = curvatures * start
    if method == "sgd":
        return torch.optim.SGD([x], momentum=MOMENTUM, fused=True).step
    if method == "adam":
        return torch.optim.Adam([x], fused=True).step

    def evaluate_quadratic():
        torch.mul(curvatures, x.data, out=x.grad)
        return x.grad @ x.data / 2

    def run_twenty_iterations():
        x.data.copy_(start)
        torch.optim.LBFGS([x], max_iter=20, tolerance_grad=0, tolerance_change=0).step(
            evaluate_quadratic
        )

    return run_twenty_iterations
