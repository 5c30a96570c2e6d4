"""`train`, `test` and `time`, with the flags and log lines of Caffe's own tool."""

import signal
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import numpy as np

from optim.runtime import Array

from ..caffe import Net, Solver
from ..caffe.graph import pack_blobs
from ..caffe.loading import load_net_for_state
from ..caffe.log import format_outputs, logger
from ..caffe.net_layers import collect_layers
from ..caffe.prototxt import read_definition
from ..caffe.schema import create_message
from ..caffe.scoring import create_session, get_output_weights, score_net
from ..core.arrays import zeros_like
from ..core.call import Call
from ..core.devices import cupy_for
from ..core.metadata import get_metadata
from ..core.tracing import convert_input
from ..trees import iter_leaves


def run_train(options: Namespace) -> None:
    """Train or fine-tune a Caffe net."""
    if options.snapshot and options.weights:
        raise ValueError("pass --snapshot to resume or --weights to fine-tune, not both")
    if options.gpu is not None:
        cupy_for(options.gpu)  # raises before the nets are built if the device is unavailable
    definition = read_definition(options.solver, "Solver")
    state = create_message("NetState", level=options.level, stage=options.stage)
    definition.message.train_state.MergeFrom(state)
    if options.snapshot or options.weights:
        definition.message.weights[:] = options.weights or []
    solver = Solver(definition, options.gpu)
    with ExitStack() as stack:
        for name, action in (("SIGINT", options.sigint_effect), ("SIGHUP", options.sighup_effect)):
            if hasattr(signal, name):
                stack.enter_context(_handle_signal(solver, getattr(signal, name), action))
        logger.info("Starting Optimization")
        solver.solve(options.snapshot)


@contextmanager
def _handle_signal(solver: Solver, signal_number: int, action: str) -> Iterator[None]:
    previous_handler = signal.getsignal(signal_number)

    def request_action(*_: object) -> None:
        if action != "none":
            solver.request(action)
        if action == "stop":  # a second signal takes effect immediately
            signal.signal(signal_number, previous_handler)

    signal.signal(signal_number, request_action)
    try:
        yield
    finally:
        signal.signal(signal_number, previous_handler)


def _load_net(options: Namespace, phase: str) -> Net:
    state = create_message("NetState", phase=phase, level=options.level, stage=options.stage)
    net = load_net_for_state(options.model, options.weights or [], state)
    if options.gpu is None:
        logger.info("Use CPU.")
    else:
        net.cuda(options.gpu)
        logger.info("Use GPU with device ID %d", options.gpu)
    return net


def run_test(options: Namespace) -> None:
    """Score a Caffe net on the batches of its data layers."""
    net = _load_net(options, "TEST")
    if net.inputs:
        raise ValueError(f"{options.model} has no data layer to fill its inputs {net.inputs}")
    logger.info("Running for %d iterations.", options.iterations)
    score = score_net(net, options.iterations, _log_batch, create_session(net))
    logger.info("Loss: %g", score.loss)
    for line in format_outputs(score.outputs, get_output_weights(net)):
        logger.info("%s", line)


def _log_batch(index: int, outputs: dict[str, np.ndarray]) -> None:
    for line in format_outputs(outputs):
        logger.info("Batch %d, %s", index, line)


def run_time(options: Namespace) -> None:
    """Time a Caffe net's forward and backward passes, per layer and in total."""
    net = _load_net(options, options.phase)
    arrays = net.next_batch([np.zeros(net.blobShapes[name], np.float32) for name in net.inputs])
    batch = list(convert_input(net, arrays, get_metadata(net)))
    logger.info("*** Benchmark begins ***")
    logger.info("Testing for %d iterations.", options.iterations)
    logger.info("Average time per layer: ")
    _time_layers(net, batch, options)
    net.gradInput = None
    output, forward_ms = _time_calls(partial(net.forward, batch), options)
    _, backward_ms = _time_calls(partial(net.backward, batch, zeros_like(output)), options)
    logger.info("Average Forward pass: %g ms.", forward_ms)
    logger.info("Average Backward pass: %g ms.", backward_ms)
    logger.info("Average Forward-Backward: %g ms.", forward_ms + backward_ms)
    logger.info("Total Time: %g ms.", (forward_ms + backward_ms) * options.iterations)
    if (session := create_session(net)) is not None:
        _, inference_ms = _time_calls(partial(session.forward, pack_blobs(batch)), options)
        logger.info("Average InferenceSession pass: %g ms.", inference_ms)
    logger.info("*** Benchmark ends ***")


def _time_layers(net: Net, batch: list[Array], options: Namespace) -> None:
    # A layer without bottoms reads the blob "", and ignores its value.
    blobs = {"": batch[0], **dict(zip(net.sources, batch, strict=True))}
    for layer in collect_layers(net):
        if layer.is_source:
            continue
        input = pack_blobs([blobs[name] for name in layer.bottoms])
        _, forward_ms = _time_calls(partial(Call, layer.module, input), options)
        call = Call(layer.module, input)  # a backward pass belongs to the latest forward pass
        _, backward_ms = _time_calls(partial(call.backward, zeros_like(call.output)), options)
        logger.info("%10s\tforward: %g ms.", layer.name, forward_ms)
        logger.info("%10s\tbackward: %g ms.", layer.name, backward_ms)
        blobs.update(zip(layer.tops, iter_leaves(call.output), strict=True))


def _time_calls[Result](function: Callable[[], Result], options: Namespace) -> tuple[Result, float]:
    """The result of a warm-up call, which may compile, and the mean milliseconds of later calls."""
    result = function()
    start = _read_clock(options.gpu)
    for _ in range(options.iterations):
        function()
    return result, (_read_clock(options.gpu) - start) * 1000 / options.iterations


def _read_clock(gpu: int | None) -> float:
    if gpu is not None:
        cupy_for(gpu).cuda.Device(gpu).synchronize()
    return time.perf_counter()
