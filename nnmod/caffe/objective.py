"""A net's weighted loss, as the `feval` that optimizers take."""

import math

import numpy as np

from optim.runtime import Array, invalidate_trace, namespace, to_host

from .. import kernels
from ..core.closure import closure
from ..core.container import Container
from ..core.criterion import KernelCriterion
from ..trees import Table, iter_leaves
from .graph import pack_blobs
from .net import Net


class WeightedLoss(Container):
    """The sum of a net's tops times their loss weights.

    Caffe's losses already divide by the batch size, and the first axis may be time. A Caffe batch
    is therefore one sample to `nn.closure`: every input has an extra leading axis of size 1.
    """

    replayable = True

    def __init__(self, net: Net) -> None:
        super().__init__(net.graph)
        parameters = net.getParameters()[0]
        self.loss_weights = net.lossWeights
        # A closure does not keep inner outputs, so the net's outputs are copied to these buffers.
        self.output_buffers: list[Array] = [
            namespace(parameters).zeros(net.blobShapes[name], parameters.dtype)
            for name in net.outputs
        ]
        self.resized_outputs: dict[int, Array] = {}  # copies that do not fit their buffer, by index

    def updateOutput(self, input: Table) -> Array:
        call = self.run(0, pack_blobs([array[0, ...] for array in input]))
        tops = list(iter_leaves(call.output))
        for index, (top, buffer) in enumerate(zip(tops, self.output_buffers, strict=False)):
            if top.shape == buffer.shape:
                kernels.copy(top, buffer)
            else:
                invalidate_trace()
                self.resized_outputs[index] = kernels.copy(top)
        pairs = zip(tops, self.loss_weights, strict=True)
        terms = [kernels.multiply.sum(top, weight).reshape(1) for top, weight in pairs if weight]
        self._saved = call
        self.output = kernels.add(*terms)
        return self.output

    def backpropagate(
        self, input: Table, gradOutput: Array, scale: float | None, needs_input_gradient: bool
    ) -> list[Array]:
        call = self._saved
        gradients = [
            kernels.multiply(gradOutput.reshape(()), weight, out=kernels.empty_like(top))
            for top, weight in zip(iter_leaves(call.output), self.loss_weights, strict=True)
        ]
        gradInput = call.backward(pack_blobs(gradients), scale, needs_input_gradient)
        return [gradient[None] for gradient in iter_leaves(gradInput)]


class IdentityCriterion(KernelCriterion):
    """The criterion of a model whose output is already the loss."""

    replayable = True

    def checkedTarget(self, input: Array, target: object) -> None:
        return None

    def loss(self, input: Array, target: object) -> Array:
        return input

    def gradient(self, input: Array, target: object) -> Array:
        return kernels.constant([1], input)


class Objective:
    """`feval` for a net: the mean loss and gradient over its next `batch_count` batches."""

    def __init__(self, net: Net, batch_count: int = 1) -> None:
        if not any(net.lossWeights):
            raise ValueError("the net has no loss; add a loss layer, or a loss_weight to a top")
        self.net = net
        self.batch_count = batch_count
        self.model = WeightedLoss(net)
        self.criterion = IdentityCriterion()

    def __call__(self, x: Array) -> tuple[float, Array]:
        loss, gradient = self._evaluate_batch(x)
        if self.batch_count == 1:
            return loss, gradient
        gradient_sum = gradient.copy()
        for _ in range(1, self.batch_count):
            loss += self._evaluate_batch(x)[0]  # overwrites `gradient`
            kernels.add_scaled(gradient_sum, gradient)
        kernels.multiply(gradient_sum, 1 / self.batch_count, out=gradient)
        return loss / self.batch_count, gradient

    def get_outputs(self) -> dict[str, np.ndarray]:
        """The net's outputs for the latest batch."""
        return {
            name: to_host(self.model.resized_outputs.get(index, self.model.output_buffers[index]))
            for index, name in enumerate(self.net.outputs)
        }

    def _evaluate_batch(self, x: Array) -> tuple[float, Array]:
        batch = self.net.next_batch()
        self.model.resized_outputs.clear()
        loss, gradient = closure(self.model, self.criterion, [array[None] for array in batch])(x)
        if math.isnan(loss := float(loss)):
            self.net.forward(batch)  # raises if a label is invalid, before any weight changes
        return loss, gradient
