"""Forward plus backward of each layer and criterion against PyTorch's, worst ratio first.

    python benchmarks/layers.py                  # all
    python benchmarks/layers.py Pooling LSTM     # rows that contain one of these words

Each library runs in a separate process, so that the thread pools do not interfere. Both compute
the input's gradient, in float32 and in training mode. A ratio is nnmod's time over PyTorch's.
"""

import argparse
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import numpy as np
from networks import NETWORKS
from timing import measure_median_seconds, time_calls

import nnmod as nn

# N rows of D features; B samples of C channels, with image side S, volume side V or T time steps.
SIZES = {
    "small": {"N": 16, "D": 32, "B": 2, "C": 8, "S": 12, "V": 6, "T": 8},
    "large": {"N": 1024, "D": 1024, "B": 32, "C": 64, "S": 32, "V": 12, "T": 64},
}
INPUTS = {
    "x": "normal(N, D)",
    "x+": "uniform(N, D)",
    "image": "normal(B, C, S, S)",
    "volume": "normal(B, C, V, V, V)",
    "frames": "normal(B, T, 4 * C)",
    "thin": "normal(N, C)",
    "matrices": "normal(B, 4 * C, 4 * C)",
    "vectors": "normal(B, 4 * C)",
    "column": "normal(N * C)",
    "ids": "integers(8 * D, B, T)",
    "labels": "integers(D, N)",
    "pixels": "integers(C, B, S, S)",
    "sets": "np.where(np.arange(D) < 3, np.argsort(normal(N, D)), -1)",
    "mask": "normal(N, D) > 0",
    "signs": "np.sign(normal(N, D))",
    "sign": "np.sign(normal(N))",
    "votes": "np.sign(normal(N * C))",
}

# nnmod | PyTorch's, if it is not spelt the same | the inputs, and for a criterion "-> target".
CASE_TABLE = """
Linear(D, D) | | x
LinearWeightNorm(D, D) | utils.parametrizations.weight_norm(Linear(D, D)) | x
Bilinear(C, C, C) | | thin thin
LookupTable(8 * D, 4 * C) | Embedding(8 * D, 4 * C) | ids
LSTM(4 * C, 4 * C) | LSTM(4 * C, 4 * C, batch_first=True) | frames
GRU(4 * C, 4 * C) | GRU(4 * C, 4 * C, batch_first=True) | frames
RNN(4 * C, 4 * C) | RNN(4 * C, 4 * C, batch_first=True) | frames
Bidirectional(LSTM(4 * C, C)) | LSTM(4 * C, C, batch_first=True, bidirectional=True) | frames
SpatialConvolution(C, C, 3, 3, 1, 1, 1) | Conv2d(C, C, 3, 1, 1) | image
SpatialConvolution(C, C, 1, 1) | Conv2d(C, C, 1) | image
SpatialConvolution(C, C, 3, 3, 2, 2, groups=4) | Conv2d(C, C, 3, 2, groups=4) | image
SpatialDepthWiseConvolution(C, 1, 3, 3) | Conv2d(C, C, 3, groups=C) | image
SpatialDilatedConvolution(C, C, 3, 3, 1, 1, 2, 2, 2, 2) | Conv2d(C, C, 3, 1, 2, 2) | image
SpatialFullConvolution(C, C, 4, 4, 2, 2, 1, 1) | ConvTranspose2d(C, C, 4, 2, 1) | image
TemporalConvolution(4 * C, C, 3) | apply_along_time(Conv1d(4 * C, C, 3)) | frames
TemporalRowConvolution(4 * C, 3) | apply_along_time(Conv1d(4 * C, 4 * C, 3, groups=4 * C)) | frames
VolumetricConvolution(C, C, 3, 3, 3) | Conv3d(C, C, 3) | volume
VolumetricDilatedConvolution(C, C, 2, 2, 2, 1, 1, 1, 0, 0, 0, 2, 2, 2) | Conv3d(C, C, 2, 1, 0, 2) \
| volume
VolumetricFullConvolution(C, C, 2, 2, 2, 2, 2, 2) | ConvTranspose3d(C, C, 2, 2) | volume
SpatialMaxPooling(2, 2) | MaxPool2d(2) | image
SpatialDilatedMaxPooling(3, 3, 2, 2, 0, 0, 2, 2) | MaxPool2d(3, 2, 0, 2) | image
SpatialAveragePooling(2, 2, 2, 2) | AvgPool2d(2) | image
SpatialAdaptiveMaxPooling(5, 5) | AdaptiveMaxPool2d(5) | image
SpatialAdaptiveAveragePooling(5, 5) | AdaptiveAvgPool2d(5) | image
SpatialFractionalMaxPooling(2, 2, 9, 9) | FractionalMaxPool2d(2, 9) | image
SpatialLPPooling(C, 2, 2, 2) | LPPool2d(2, 2) | image
Sequential(p := SpatialMaxPooling(2, 2), SpatialMaxUnpooling(p)) \
| lambda x: F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2) | image
TemporalMaxPooling(2) | apply_along_time(MaxPool1d(2)) | frames
VolumetricMaxPooling(2, 2, 2) | MaxPool3d(2) | volume
VolumetricDilatedMaxPooling(2, 2, 2, 2, 2, 2, 0, 0, 0, 2, 2, 2) | MaxPool3d(2, 2, 0, 2) | volume
VolumetricAveragePooling(2, 2, 2) | AvgPool3d(2) | volume
VolumetricFractionalMaxPooling(2, 2, 2, 4, 4, 4) | FractionalMaxPool3d(2, 4) | volume
Sequential(p := VolumetricMaxPooling(2, 2, 2), VolumetricMaxUnpooling(p)) \
| lambda x: F.max_unpool3d(*F.max_pool3d(x, 2, return_indices=True), 2) | volume
SpatialUpSamplingNearest(2) | UpsamplingNearest2d(scale_factor=2) | image
SpatialUpSamplingBilinear(2) | UpsamplingBilinear2d(scale_factor=2) | image
UpSampling(2, "linear") | Upsample(None, 2, "trilinear", True) | volume
PixelShuffle(2) | | image
BatchNormalization(D) | BatchNorm1d(D) | x
SpatialBatchNormalization(C) | BatchNorm2d(C) | image
VolumetricBatchNormalization(C) | BatchNorm3d(C) | volume
SpatialCrossMapLRN(5) | LocalResponseNorm(5) | image
Normalize(2) | F.normalize | x
Dropout() | | x
SpatialDropout() | Dropout2d() | image
VolumetricDropout() | Dropout3d() | volume
SpatialZeroPadding(2) | ZeroPad2d(2) | image
SpatialReflectionPadding(2) | ReflectionPad2d(2) | image
SpatialReplicationPadding(2) | ReplicationPad2d(2) | image
VolumetricReplicationPadding(1) | ReplicationPad3d(1) | volume
Padding(1, 4) | ConstantPad1d((0, 4), 0) | x
ReLU() | | x
ReLU6() | | x
LeakyReLU() | | x
PReLU(C) | | image
RReLU() | | x
ELU() | | x
GELU() | | x
SiLU() | | x
Tanh() | | x
Sigmoid() | | x
Threshold(0.1, 0) | | x
LogSigmoid() | | x
HardTanh() | Hardtanh() | x
HardShrink() | Hardshrink() | x
SoftShrink() | Softshrink() | x
TanhShrink() | Tanhshrink() | x
SoftPlus() | Softplus() | x
SoftSign() | Softsign() | x
GatedLinearUnit() | GLU() | x
SoftMax() | Softmax(1) | x
SoftMin() | Softmin(1) | x
LogSoftMax() | LogSoftmax(1) | x
SpatialSoftMax() | Softmax2d() | image
SpatialLogSoftMax() | LogSoftmax(1) | image
Abs() | torch.abs | x
Exp() | torch.exp | x
Log() | torch.log | x+
Sqrt() | torch.sqrt | x+
Square() | torch.square | x
Power(1.5) | lambda x: x**1.5 | x+
Clamp(-1, 1) | lambda x: x.clamp(-1, 1) | x
AddConstant(2) | lambda x: x + 2 | x
MulConstant(2) | lambda x: x * 2 | x
CMul(D) | Parameter(torch.ones(D)).mul | x
CAdd(D) | Parameter(torch.ones(D)).add | x
Sum(1) | lambda x: x.sum(1) | x
Mean(1) | lambda x: x.mean(1) | x
Max(1) | lambda x: x.max(1) | x
Min(1) | lambda x: x.min(1) | x
Identity() | | x
Flatten() | | image
Transpose([0, 1]) | lambda x: x.T.contiguous() | x
Narrow(1, 2, D // 2) | lambda x: x[:, 2 : 2 + D // 2] | x
Select(1, 2) | lambda x: x[:, 2] | x
Replicate(2) | lambda x: x.repeat(2, 1, 1) | x
Index(1) | lambda x, i: x.index_select(1, i) | x labels
MaskedSelect() | torch.masked_select | x mask
JoinTable(1) | lambda *x: torch.cat(x, 1) | x x
CAddTable() | torch.add | x x
CSubTable() | torch.sub | x x
CMulTable() | torch.mul | x x
CDivTable() | torch.div | x x+
CMaxTable() | torch.maximum | x x
CMinTable() | torch.minimum | x x
MM() | torch.bmm | matrices matrices
MV() | lambda m, v: (m @ v[..., None])[..., 0] | matrices vectors
DotProduct() | torch.linalg.vecdot | x x
CosineDistance() | CosineSimilarity() | x x
PairwiseDistance(2) | | x x
AbsCriterion() | L1Loss() | x -> x
MSECriterion() | MSELoss() | x -> x
SmoothL1Criterion() | SmoothL1Loss() | x -> x
BCECriterion() | BCELoss() | x+ -> x+
DistKLDivCriterion() | KLDivLoss(reduction="sum") | x -> x+
ClassNLLCriterion() | NLLLoss() | x -> labels
CrossEntropyCriterion() | CrossEntropyLoss() | x -> labels
SpatialClassNLLCriterion() | NLLLoss() | image -> pixels
SoftMarginCriterion() | SoftMarginLoss() | x -> signs
HingeEmbeddingCriterion() | HingeEmbeddingLoss() | x -> signs
MultiMarginCriterion() | MultiMarginLoss() | x -> labels
MultiLabelMarginCriterion() | MultiLabelMarginLoss() | x -> sets
MultiLabelSoftMarginCriterion() | MultiLabelSoftMarginLoss() | x -> x+
CosineEmbeddingCriterion() | CosineEmbeddingLoss() | x x -> sign
MarginRankingCriterion() | MarginRankingLoss(1) | column column -> votes
perSampleGradients on LeNet | |
"""


def create_arrays(names, size):
    random = np.random.default_rng(0)
    generators = {
        "normal": lambda *shape: random.standard_normal(shape, np.float32),
        "uniform": lambda *shape: random.uniform(0.1, 0.9, shape).astype(np.float32),
        "integers": lambda count, *shape: random.integers(0, count, shape),
    }
    return [eval(INPUTS[name], {"np": np, **generators, **size}) for name in names.split()]


def create_nnmod_step(code, size, inputs, targets):
    component = eval(code, vars(nn) | size)
    input = inputs if len(inputs) > 1 else inputs[0]
    (backward_argument,) = targets or [np.ones_like(component.forward(input))]
    return lambda: (
        component.forward(input, *targets),
        component.backward(input, backward_argument),
    )


def create_torch_step(code, size, inputs, targets):
    import torch

    def apply_along_time(layer):
        return lambda x: layer(x.mT).mT

    names = {"torch": torch, "F": torch.nn.functional, "apply_along_time": apply_along_time}
    component = eval(code, vars(torch.nn) | names | size)
    inputs = [torch.from_numpy(x).requires_grad_(x.dtype.kind == "f") for x in inputs]
    arguments = inputs + [torch.from_numpy(target) for target in targets]

    def run_forward():
        output = component(*arguments)
        return output[0] if isinstance(output, tuple) else output

    gradOutput = torch.ones(run_forward().shape)

    def run_step():
        for x in inputs:
            x.grad = None
        run_forward().backward(gradOutput)

    return run_step


def create_nnmod_per_sample_step(images, labels):
    model = NETWORKS["lenet"].build()
    criterion = nn.ClassNLLCriterion()
    return lambda: nn.perSampleGradients(model, criterion, images, labels)


def create_torch_per_sample_step(images, labels):
    """PyTorch returns one tensor per parameter; concatenating them is not timed."""
    import torch
    from torch import nn as torch_nn

    features = (
        torch_nn.Conv2d(1, 20, 5),
        torch_nn.MaxPool2d(2),
        torch_nn.Conv2d(20, 50, 5),
        torch_nn.MaxPool2d(2),
        torch_nn.Flatten(),
    )
    model = torch_nn.Sequential(
        *features, torch_nn.Linear(800, 500), torch_nn.ReLU(), torch_nn.Linear(500, 10)
    )
    weights = {name: weight.detach() for name, weight in model.named_parameters()}

    def compute_loss(weights, image, label):
        output = torch.func.functional_call(model, weights, image[None])
        return torch_nn.functional.cross_entropy(output, label[None])

    compute_gradients = torch.func.vmap(torch.func.grad(compute_loss), (None, 0, 0))
    return lambda: compute_gradients(weights, torch.from_numpy(images), torch.from_numpy(labels))


def measure_cases(library_index, cases, seconds):
    """The median seconds of each case: nnmod's for `library_index` 0, and PyTorch's for 1."""
    times = []
    for (*codes, data), size in cases:
        if data:
            inputs, _, targets = data.partition("->")
            values = create_arrays(f"{inputs} {targets}", SIZES[size])
            input_count = len(inputs.split())
            code = codes[library_index] or codes[0]
            run_step = (create_nnmod_step, create_torch_step)[library_index](
                code, SIZES[size], values[:input_count], values[input_count:]
            )
        else:
            batch = NETWORKS["lenet"].create_batches(2 * SIZES[size]["B"])[0]
            run_step = (create_nnmod_per_sample_step, create_torch_per_sample_step)[library_index](
                *batch
            )
        time_calls(run_step, 2)  # traces and compiles
        times.append(measure_median_seconds(run_step, seconds))
    return times


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", help="words to look for in the rows")
    parser.add_argument("--seconds", type=float, default=0.3, help="for each measurement")
    options = parser.parse_args()
    keywords = [name.lower() for name in options.names] or [""]
    lines = [
        line
        for line in CASE_TABLE.strip().split("\n")
        if any(word in line.lower() for word in keywords)
    ]
    if not lines:
        parser.error(f"no row has any of {options.names}")
    cases = [([cell.strip() for cell in line.split("|")], size) for line in lines for size in SIZES]
    times = []
    for library_index in (0, 1):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            times.append(
                process.submit(measure_cases, library_index, cases, options.seconds).result()
            )
    results = sorted(zip(*times, cases, strict=True), key=lambda result: result[1] / result[0])
    print("Ratio    nnmod us  PyTorch us  Input  Layer")
    for nnmod_seconds, torch_seconds, (row, size) in results:
        microseconds = f"{1e6 * nnmod_seconds:10.1f}  {1e6 * torch_seconds:10.1f}"
        print(f"{nnmod_seconds / torch_seconds:5.2f}  {microseconds}  {size}  {row[0]}")


if __name__ == "__main__":
    main()
