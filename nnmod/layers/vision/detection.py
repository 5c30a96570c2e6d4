"""The box layers of SSD (Liu et al., 2016) and Faster R-CNN (Ren et al., 2015)."""

from collections.abc import Iterator, Sequence

import numpy as np

from optim.runtime import Array, Shape, to_host
from optim.runtime.arrays import get_device

from ... import kernels
from ...core.axes import NO_ROLES, apply_axis_rule, set_array_roles
from ...core.checks import expect_arrays, expect_shape, validate_float, validate_integer
from ...core.module import Module
from ...trees import ArrayTree, Table, iter_leaves
from .boxes import BOX_CODINGS, decode_boxes, select_top_indices, suppress_non_maxima

type Pair = tuple[float, float]  # x and y, or width and height


def _validate_limit(owner: Module, name: str, value: int | None) -> int | None:
    return None if value is None else validate_integer(owner, name, value, 0)


def _validate_sizes(owner: Module, sizes: Sequence[Pair]) -> tuple[Pair, ...]:
    if np.shape(sizes)[1:] != (2,) or not np.all(np.greater(sizes, 0) & np.isfinite(sizes)):
        raise ValueError(
            f"{type(owner).__name__}: sizes must be pairs of a positive width and height, "
            f"got {sizes}"
        )
    return tuple((float(width), float(height)) for width, height in sizes)


def _create_grid_boxes(
    grid_size: Shape, step: Pair, offsets: Sequence[Pair], sizes: Sequence[Pair]
) -> np.ndarray:
    """One box per row, column, size and offset, in that order. Offsets are fractions of a cell."""
    cells = np.moveaxis(np.indices(grid_size)[::-1], 0, -1).reshape(-1, 1, 1, 2)
    centers = (cells + np.array(offsets)) * step
    half_sizes = np.array(sizes)[:, None] / 2
    return np.concatenate([centers - half_sizes, centers + half_sizes], -1).reshape(-1, 4)


class BoxModule(Module):
    """The base of layers that return boxes. Their input gradient is zero."""

    takes = "table"

    def updateGradInput(self, input: Table, gradOutput: ArrayTree) -> list[Array]:
        self.gradInput = [kernels.zeros_like(array) for array in input]
        return self.gradInput


class DataDependentModule(BoxModule):
    """The base of layers whose number of output rows depends on the values of the input."""

    _has_pure_forward = True


@apply_axis_rule.register(BoxModule)
def _track_boxes(module: Module, input: Table, output: ArrayTree) -> None:
    """Priors are the same for all images, and detections are not grouped along an axis."""
    for array in iter_leaves(output):
        set_array_roles(array, NO_ROLES)


class PriorBox(BoxModule):
    """SSD's default boxes around each cell of a feature map, as fractions of the image's size.

    From [features, images] of (N, C, H, W) and (N, C', H', W') to (1, 2, 4 P): the corners of P
    boxes, then their `variances`. Each cell has one box per entry of `sizes` (in pixels) and of
    `offsets` (fractions of a cell). `step` is the size of a cell, by default (W' / W, H' / H), and
    `imageSize` replaces (W', H'). With `clip`, corners are limited to [0, 1].
    """

    replayable = True

    def __init__(
        self,
        sizes: Sequence[Pair],
        variances: Sequence[float] = (0.1, 0.1, 0.2, 0.2),
        offsets: Sequence[Pair] = ((0.5, 0.5),),
        step: Pair | None = None,
        imageSize: Pair | None = None,
        clip: bool = False,
    ) -> None:
        if len(variances) != 4 or min(variances) <= 0:
            raise ValueError(f"PriorBox: expected 4 positive variances, got {list(variances)}")
        self.sizes = _validate_sizes(self, sizes)
        self.variances = tuple(variances)
        self.offsets = tuple(offsets)
        self.step = step
        self.imageSize = imageSize
        self.clip = clip

    def updateOutput(self, input: Table) -> Array:
        expect_arrays(input, 2)
        for array in input:
            expect_shape(array, ("N", "C", "H", "W"))
        features, images = input
        grid_size = features.shape[2:]
        width, height = self.imageSize or images.shape[:1:-1]
        step = self.step or (width / grid_size[1], height / grid_size[0])
        boxes = _create_grid_boxes(grid_size, step, self.offsets, self.sizes)
        boxes /= (width, height, width, height)
        if self.clip:
            boxes = boxes.clip(0, 1)
        values = np.stack(np.broadcast_arrays(boxes, self.variances)).reshape(1, 2, -1)
        self.output = kernels.copy(kernels.constant(values, features))
        return self.output

    def _format_details(self) -> str:
        return f"({len(self.sizes) * len(self.offsets)} per cell)"


class DetectionOutput(DataDependentModule):
    """The detections of SSD: boxes decoded from priors, after non-maximum suppression per class.

    From [offsets, scores, priors] of (N, 4 P), (N, P C) and (1, 2, 4 P) to (1, 1, K, 7). A row is
    (image index, class, score, left, top, right, bottom). Rows are sorted by image, class and
    descending score, and K may be 0.

    For each class except `background` (-1 for none), the `topK` best above `scoreThreshold` are
    candidates. One is dropped if its intersection over union with a better one exceeds
    `overlapThreshold`, which decays by `eta` per detection down to 0.5. An image keeps its
    `keepTopK` best detections.

    Without `shareBoxes`, `offsets` is (N, P C 4). Without `useVariances`, the priors' variances are
    ignored and may be absent. Unless `normalized`, coordinates are pixels. `clip` limits boxes to
    [0, 1], or for pixels to the size of a fourth input, the images.
    """

    def __init__(
        self,
        classCount: int,
        background: int = 0,
        scoreThreshold: float | None = None,
        overlapThreshold: float = 0.45,
        topK: int | None = None,
        keepTopK: int | None = None,
        *,
        eta: float = 1.0,
        coding: str = "center_size",
        shareBoxes: bool = True,
        useVariances: bool = True,
        normalized: bool = True,
        clip: bool = False,
    ) -> None:
        if coding not in BOX_CODINGS:
            raise ValueError(f"DetectionOutput: coding must be in {BOX_CODINGS}, got {coding!r}")
        self.classCount = validate_integer(self, "classCount", classCount)
        self.background = validate_integer(self, "background", background, None)
        self.scoreThreshold = scoreThreshold
        self.overlapThreshold = validate_float(self, "overlapThreshold", overlapThreshold, 0)
        self.topK = _validate_limit(self, "topK", topK)
        self.keepTopK = _validate_limit(self, "keepTopK", keepTopK)
        self.eta = validate_float(self, "eta", eta, 0, 1)
        self.coding = coding
        self.shareBoxes = shareBoxes
        self.useVariances = useVariances
        self.normalized = normalized
        self.clip = clip

    def get_classes(self) -> list[int]:
        """The classes that are detected."""
        return [label for label in range(self.classCount) if label != self.background]

    def count_priors(self, shapes: Sequence[Shape]) -> int:
        """The number of priors. Raises ValueError if the input's `shapes` are inconsistent."""
        needs_images = self.clip and not self.normalized
        if not 3 + needs_images <= len(shapes) <= 4:
            expected = "priors and images" if needs_images else "and priors"
            raise ValueError(f"expected offsets, scores, {expected}; got {len(shapes)} arrays")
        offset_shape, score_shape, prior_shape = shapes[:3]
        prior_count, remainder = divmod(int(np.prod(prior_shape[2:])), 4)
        channel_counts = [(2,)] if self.useVariances else [(1,), (2,)]
        if remainder or len(prior_shape) < 3 or prior_shape[1:2] not in channel_counts:
            raise ValueError(f"expected priors of shape (1, 2, 4 P), got {prior_shape}")
        offset_count = 4 * prior_count * (1 if self.shareBoxes else self.classCount)
        score_count = prior_count * self.classCount
        counts = np.prod(offset_shape[1:]), np.prod(score_shape[1:])
        if counts != (offset_count, score_count) or offset_shape[:1] != score_shape[:1]:
            raise ValueError(
                f"{prior_count} priors and {self.classCount} classes need {offset_count} offsets "
                f"and {score_count} scores per image, got {offset_shape} and {score_shape}"
            )
        return prior_count

    def get_clip_bounds(self, shapes: Sequence[Shape]) -> np.ndarray:
        """The maximum of each coordinate, if `clip` is true."""
        return np.tile((1, 1) if self.normalized else np.subtract(shapes[3][:1:-1], 1), 2)

    def updateOutput(self, input: Table) -> Array:
        expect_arrays(input)
        shapes = [array.shape for array in input]
        prior_count = self.count_priors(shapes)
        offsets, scores, priors = map(to_host, input[:3])
        box_count = 1 if self.shareBoxes else self.classCount
        offsets = offsets.reshape(len(offsets), prior_count, box_count, 4)
        scores = scores.reshape(len(scores), prior_count, self.classCount)
        priors = priors[0].reshape(priors.shape[1], prior_count, 4)
        bounds = self.get_clip_bounds(shapes) if self.clip else None
        device = get_device(input[0])
        results = [empty := np.empty((0, 7))]
        for index in range(len(scores)):
            classes = self._iter_class_rows(
                index, offsets[index], scores[index], priors, bounds, device
            )
            rows = np.concatenate([empty, *classes])
            results.append(rows[np.sort(select_top_indices(rows[:, 2], self.keepTopK))])
        self.output = kernels.constant(np.concatenate(results)[None, None], input[0])
        return self.output

    def _iter_class_rows(
        self,
        image_index: int,
        offsets: np.ndarray,
        scores: np.ndarray,
        priors: np.ndarray,
        bounds: np.ndarray | None,
        device: int | None,
    ) -> Iterator[np.ndarray]:
        pixel_size = int(not self.normalized)
        threshold = -np.inf if self.scoreThreshold is None else self.scoreThreshold
        for label in self.get_classes():
            indices = np.flatnonzero(scores[:, label] > threshold)
            if not len(indices):
                continue
            indices = indices[select_top_indices(scores[indices, label], self.topK)]
            candidates = offsets[indices, 0 if self.shareBoxes else label]
            if self.useVariances:
                candidates *= priors[1, indices]
            boxes = decode_boxes(priors[0, indices], candidates, self.coding, pixel_size)
            if bounds is not None:
                boxes = boxes.clip(0, bounds.astype(boxes.dtype))
            selected = suppress_non_maxima(
                boxes, self.overlapThreshold, pixel_size, self.keepTopK, self.eta, device
            )
            labels = np.broadcast_to((image_index, label), (len(selected), 2))
            yield np.column_stack([labels, scores[indices[selected], label], boxes[selected]])

    def _format_details(self) -> str:
        return f"({self.classCount} classes)"


class Proposal(DataDependentModule):
    """The regions of Faster R-CNN: boxes decoded from anchors, after non-maximum suppression.

    From [scores, offsets, info] of (N, 2 A, H, W), (N, 4 A, H, W) and (N, 3) to (K, 5), with rows
    of (image index, left, top, right, bottom) in pixels. With `returnScores`, the output is
    [regions, their scores as (K, 1)]. The last A channels of `scores` are the object scores, and a
    row of `info` is an image's height, width and scale.

    The A anchors have `sizes`, and are centred on squares of `baseSize` that are `stride` apart.
    Boxes are clipped to the image, and dropped if a side is below `minSize` times the scale. The
    `topK` best are suppressed at `overlapThreshold`, and an image keeps at most `keepTopK`.
    """

    def __init__(
        self,
        sizes: Sequence[Pair],
        stride: int = 16,
        baseSize: int = 16,
        minSize: float = 16,
        overlapThreshold: float = 0.7,
        topK: int | None = None,
        keepTopK: int | None = None,
        returnScores: bool = False,
    ) -> None:
        self.sizes = _validate_sizes(self, sizes)
        self.stride = validate_integer(self, "stride", stride)
        self.baseSize = validate_integer(self, "baseSize", baseSize)
        self.minSize = validate_float(self, "minSize", minSize, 0)
        self.overlapThreshold = validate_float(self, "overlapThreshold", overlapThreshold, 0)
        self.topK = _validate_limit(self, "topK", topK)
        self.keepTopK = _validate_limit(self, "keepTopK", keepTopK)
        self.returnScores = returnScores

    def validate_shapes(self, shapes: Sequence[Shape]) -> None:
        anchor_count = len(self.sizes)
        score_shape, offset_shape, info_shape = shapes
        if (
            len(score_shape) != 4
            or score_shape[1] != 2 * anchor_count
            or offset_shape != (score_shape[0], 4 * anchor_count, *score_shape[2:])
            or np.prod(info_shape) < 3 * score_shape[0]
        ):
            raise ValueError(
                f"{anchor_count} anchors need scores of (N, {2 * anchor_count}, H, W), offsets of "
                f"(N, {4 * anchor_count}, H, W) and image info of (N, 3), got {list(shapes)}"
            )

    def updateOutput(self, input: Table) -> ArrayTree:
        expect_arrays(input, 3)
        self.validate_shapes([array.shape for array in input])
        scores, offsets, info = map(to_host, input)
        center = self.baseSize / 2 / self.stride
        step = self.stride, self.stride
        anchors = _create_grid_boxes(scores.shape[2:], step, [(center, center)], self.sizes)
        anchors = (anchors - (0, 0, 1, 1)).astype(offsets.dtype)
        device = get_device(input[0])
        results = [np.empty((0, 6))]
        for index in range(len(scores)):
            height, width, scale = info.reshape(len(scores), -1)[index, :3]
            image_scores = scores[index, len(self.sizes) :].transpose(1, 2, 0).ravel()
            image_offsets = offsets[index].transpose(1, 2, 0).reshape(-1, 4)
            boxes = decode_boxes(anchors, image_offsets, "center_size", 1)
            boxes = boxes.clip(0, np.tile((width - 1, height - 1), 2))
            indices = np.flatnonzero(
                (boxes[:, 2:] - boxes[:, :2] + 1).min(1) >= self.minSize * scale
            )
            indices = indices[select_top_indices(image_scores[indices], self.topK)]
            options = self.overlapThreshold, 1, self.keepTopK
            selected = indices[suppress_non_maxima(boxes[indices], *options, device=device)]
            results.append(
                np.column_stack(
                    [np.full(len(selected), index), boxes[selected], image_scores[selected]]
                )
            )
        rows = np.concatenate(results)
        outputs = [kernels.constant(part, input[0]) for part in (rows[:, :5], rows[:, 5:])]
        self.output = outputs if self.returnScores else outputs[0]
        return self.output
