"""Train an image classifier in the five steps of Torch7's tutorial: data, model, loss, train, test.

With no options, a convolutional network learns scikit-learn's 8 x 8 handwritten digits.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
from tqdm import tqdm

import nnmod as nn
import optim
from optim.extras import require
from optim.runtime import to_host

# The options that each optimizer takes, with their defaults.
OPTIMIZER_DEFAULTS = {
    "sgd": {"learningRate": 0.05, "momentum": 0.9, "weightDecay": 1e-4},
    "asgd": {"learningRate": 0.1},
    "cg": {"maxIter": 3},
    "lbfgs": {"maxIter": 3},
}


def parse_options(arguments):
    parser = argparse.ArgumentParser(description=__doc__)

    def add_choice(name, *choices, help):
        description = f"{help} (default: {choices[0]})"
        parser.add_argument(
            name, type=str.lower, choices=choices, default=choices[0], help=description
        )

    add_choice("--data", "digits", "mnist", "fashion-mnist", "cifar10", "svhn", help="the images")
    add_choice("--model", "convnet", "convnet-tanh", "mlp", "linear", help="the network")
    add_choice("--loss", "nll", "mse", "margin", help="the criterion")
    add_choice("--optimizer", *OPTIMIZER_DEFAULTS, help="the method")
    add_choice("--type", "float", "double", "cuda", help="the precision or device")
    add_choice("--loop", "closure", "sample", help="batched, or a loop over samples")
    parser.add_argument("--folder", help="directory of the dataset (default: download once)")
    parser.add_argument("--save", type=Path, default="results", help="output directory")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--epochs", type=int, default=15)
    parser.add_argument("--batchSize", type=int, help="default: 32, or 512 for cg and lbfgs")
    parser.add_argument("--learningRate", type=float, help="the first epoch's, for sgd and asgd")
    parser.add_argument("--momentum", type=float, help="for sgd")
    parser.add_argument("--weightDecay", type=float, help="for sgd")
    parser.add_argument("--maxIter", type=int, help="iterations on each batch, for cg and lbfgs")
    options = parser.parse_args(arguments)

    defaults = dict(OPTIMIZER_DEFAULTS[options.optimizer])
    if "learningRate" in defaults and options.data != "digits":
        defaults["learningRate"] /= 5  # larger images give larger gradients
    for name in ("learningRate", "momentum", "weightDecay", "maxIter"):
        if getattr(options, name) is None:
            setattr(options, name, defaults.get(name))
        elif name not in defaults:
            parser.error(f"{options.optimizer} has no --{name}")
    options.has_line_search = "maxIter" in defaults
    if options.batchSize is None:
        options.batchSize = 512 if options.has_line_search else 32
    if min(options.epochs, options.batchSize) < 1:
        parser.error("--epochs and --batchSize must be at least 1")
    return options


# 1. Data: normalize each channel with the mean and standard deviation of the training set.


def load_data(options):
    train_set, test_set, classes = nn.data.loadImages(options.data, options.folder)
    moments = nn.data.meanStd(train_set)
    return nn.data.Normalized(train_set, *moments), nn.data.Normalized(test_set, *moments), classes


# 2. Model


def build_model(options, channel_count, height, width, class_count):
    model = nn.Sequential()
    feature_count = channel_count * height * width
    if options.model.startswith("convnet"):
        kernel_size = 5 if height > 16 else 3
        for filter_count in (32, 64):
            model.add(
                nn.SpatialConvolution(
                    channel_count, filter_count, kernel_size, kernel_size, 1, 1, kernel_size // 2
                )
            )
            if options.model == "convnet":
                model.add(nn.ReLU()).add(nn.SpatialMaxPooling(2, 2))
            else:
                gaussian = np.exp(-(np.linspace(-2, 2, kernel_size + 2) ** 2) / 2)
                model.add(nn.Tanh()).add(nn.SpatialLPPooling(filter_count, 2, 2, 2))
                model.add(nn.SpatialSubtractiveNormalization(filter_count, gaussian))
            channel_count = filter_count
            height //= 2
            width //= 2
        feature_count = channel_count * height * width
    model.add(nn.View(feature_count).setNumInputDims(3))
    # A line search needs a deterministic loss, so it cannot be used with dropout.
    if options.model == "convnet" and not options.has_line_search:
        model.add(nn.Dropout(0.5))
    if options.model != "linear":
        model.add(nn.Linear(feature_count, 128))
        model.add(nn.ReLU() if options.model == "convnet" else nn.Tanh())
        feature_count = 128
    return model.add(nn.Linear(feature_count, class_count))


# 3. Loss: each criterion needs a matching output layer and target encoding.


def add_loss(options, model, class_count):
    """The criterion, and a table whose entry c is the target for class c."""
    if options.loss == "nll":
        model.add(nn.LogSoftMax())
        return nn.ClassNLLCriterion(), np.arange(class_count)
    if options.loss == "mse":
        model.add(nn.Tanh())  # it saturates at 1, so the target value is 0.8
        return nn.MSECriterion(), np.where(np.eye(class_count), 0.8, 0.0)
    return nn.MultiMarginCriterion(), np.arange(class_count)


# 4. Train: an optimizer receives only the flat vector and a function of it.


def create_sample_closure(model, criterion, inputs, targets):
    """The equivalent of `nn.closure`, as an explicit loop over samples."""
    parameters, gradParameters = model.getParameters()

    def feval(x):
        if x is not parameters:
            parameters[:] = x
        gradParameters.fill(0)
        f = 0.0
        for input, target in zip(inputs, targets, strict=True):
            output = model.forward(input)
            f += criterion.forward(output, target)
            model.backward(input, criterion.backward(output, target))
        gradParameters[:] /= len(inputs)
        return f / len(inputs), gradParameters

    return feval


def create_config(options):
    config = {name: getattr(options, name) for name in OPTIMIZER_DEFAULTS[options.optimizer]}
    if options.optimizer == "sgd":
        config["dampening"] = 0
    if options.optimizer == "lbfgs":
        config |= {"lineSearch": optim.lswolfe, "nCorrection": 10}
    return config


def train_epoch(options, model, criterion, target_table, train_set, config, epoch):
    """One pass over the shuffled training set. Returns the mean loss."""
    method = getattr(optim, options.optimizer)
    parameters = model.getParameters()[0]
    closure = nn.closure if options.loop == "closure" else create_sample_closure
    if "learningRate" in config:  # linear learning rate decay
        config["learningRate"] = options.learningRate * (1 - epoch / options.epochs)
    batches = nn.data.batches(
        train_set, options.batchSize, shuffle=True, seed=options.seed, epoch=epoch
    )
    model.training()
    loss_sum = 0.0
    with tqdm(total=len(train_set), desc=f"epoch {epoch + 1}", unit=" images", leave=False) as bar:
        for inputs, labels in batches:
            feval = closure(model, criterion, inputs, target_table[labels])
            # Each batch defines a different loss, so line-search methods get a new state.
            losses = method(feval, parameters, config, {} if options.has_line_search else None)[1]
            loss_sum += losses[0] * len(inputs)
            bar.update(len(inputs))
    return float(loss_sum) / len(train_set)


# 5. Test


def test_model(model, test_set, confusion):
    """Fill the confusion matrix. Returns the accuracy in percent."""
    model.evaluate()
    confusion.zero()
    for inputs, labels in nn.data.batches(test_set, 256):
        confusion.batchAdd(to_host(model.forward(inputs)), labels)
    confusion.updateValids()
    return 100 * confusion.totalValid


def main(arguments=None):
    options = parse_options(arguments)
    figure = require("matplotlib.figure", extra="tutorial").Figure((9, 3.5), layout="constrained")
    nn.manualSeed(options.seed)
    train_set, test_set, classes = load_data(options)
    images, _ = train_set.getBatch([0])
    model = build_model(options, *images.shape[1:], len(classes))
    criterion, target_table = add_loss(options, model, len(classes))
    for component in (model, criterion):
        getattr(component, options.type)()
    print(model)

    config = create_config(options)
    confusion = optim.ConfusionMatrix(classes)
    logger = optim.Logger(options.save / "train.log")
    for epoch in range(options.epochs):
        loss = train_epoch(options, model, criterion, target_table, train_set, config, epoch)
        if not np.isfinite(loss):
            raise ValueError(f"the loss is {loss} in epoch {epoch + 1}; lower --learningRate")
        accuracy = test_model(model, test_set, confusion)
        print(f"\nepoch {epoch + 1}: training loss {loss:.4f}, and on the test set:\n{confusion}")
        logger.add({"epoch": epoch + 1, "training loss": loss, "test accuracy (%)": accuracy})

    for axes, name in zip(figure.subplots(1, 2), logger.names[1:], strict=True):
        axes.plot(logger.symbols["epoch"], logger.symbols[name], ".-")
        axes.set(xlabel="epoch", title=name)
        axes.locator_params(axis="x", integer=True, min_n_ticks=1)
    figure.savefig(options.save / "train.png")
    print(f"\nThe log and the plot are in {options.save}")
    print(f"Test accuracy after epoch {options.epochs}: {accuracy:.2f}%")
    return accuracy


if __name__ == "__main__":
    try:
        main()
    except (ImportError, OSError, RuntimeError, ValueError) as error:
        sys.exit(f"error: {error}")
