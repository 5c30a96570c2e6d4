"""ONNX converters for the layers that detect boxes and pool regions."""

import numpy as np

from ..core.module import Module
from ..formats.onnx.graph import Graph, Tensor, adapt_example
from ..formats.onnx.registry import register
from ..layers.vision.detection import DetectionOutput, PriorBox
from ..layers.vision.roi_pooling import MIN_REGION_SIZE, PositionSensitiveROIPooling
from .layers.detection import ROIPooling


@register(PriorBox)
def _convert_prior_box(graph: Graph, module: PriorBox, inputs: list[Tensor]) -> str:
    for x in inputs:
        x.compute_static(lambda example: example.shape[2:])  # raises if the image size is free
    return graph.add_constant(graph.expected.examples[0])


def _split_corners(graph: Graph, boxes: str) -> list[str]:
    return graph.op("Split", boxes, outputs=2, axis=-1)


def _add_decoding(graph: Graph, module: DetectionOutput, priors: str, offsets: str) -> str:
    """As `decode_boxes`."""
    if module.coding == "corner":
        return graph.op("Add", priors, offsets)
    starts, stops = _split_corners(graph, priors)
    sizes = graph.op("Add", graph.op("Sub", stops, starts), int(not module.normalized))
    if module.coding == "corner_size":
        scaled = graph.op("Mul", offsets, graph.op("Concat", sizes, sizes, axis=-1))
        return graph.op("Add", priors, scaled)
    shifts, log_factors = _split_corners(graph, offsets)
    centers = graph.op("Add", starts, graph.op("Mul", sizes, graph.op("Add", shifts, 0.5)))
    half_sizes = graph.op("Mul", graph.op("Mul", sizes, 0.5), graph.op("Exp", log_factors))
    corners = graph.op("Sub", centers, half_sizes), graph.op("Add", centers, half_sizes)
    return graph.op("Concat", *corners, axis=-1)


def _add_candidates(
    graph: Graph, module: DetectionOutput, inputs: list[Tensor], prior_count: int, count: int
) -> tuple[str, str]:
    """The `count` best boxes of each image and class as (N, C, count, 4), and their scores."""
    offsets, scores, priors = inputs[:3]
    classes = module.get_classes()
    channels = graph.op("Reshape", graph.op("Gather", priors, np.array(0)), [-1, prior_count, 4])
    box_count = 1 if module.shareBoxes else module.classCount
    shifts = graph.op("Reshape", offsets, [0, prior_count, box_count, 4])
    shifts = graph.op("Transpose", shifts, perm=[0, 2, 1, 3])
    if module.useVariances:
        shifts = graph.op("Mul", shifts, graph.op("Gather", channels, np.array(1)))
    boxes = _add_decoding(graph, module, graph.op("Gather", channels, np.array(0)), shifts)
    if module.clip:
        bounds = module.get_clip_bounds([x.shape for x in inputs]).astype(np.float32)
        boxes = graph.op("Min", graph.op("Max", boxes, 0), bounds)
    by_prior = graph.op("Reshape", scores, [0, prior_count, module.classCount])
    by_class = graph.op("Gather", graph.op("Transpose", by_prior, perm=[0, 2, 1]), classes, axis=1)
    top_scores, indices = graph.op("TopK", by_class, [count], outputs=2)
    if not module.shareBoxes:
        indices = graph.op("Add", indices, prior_count * np.array(classes)[:, None])
    rows = graph.op("Reshape", boxes, [0, -1, 4])
    return graph.op("GatherND", rows, graph.op("Unsqueeze", indices, [3]), batch_dims=1), top_scores


def _add_suppression(
    graph: Graph, module: DetectionOutput, boxes: str, scores: str, count: int
) -> str:
    """`scores` with -inf for the candidates that are dropped. Each class is a batch entry."""
    starts, stops = _split_corners(graph, graph.op("Reshape", boxes, [-1, count, 4]))
    # ONNX would swap inverted corners, and has no inclusive pixel coordinates.
    stops = graph.op("Max", graph.op("Add", stops, int(not module.normalized)), starts)
    score_rows = graph.op("Reshape", scores, [-1, 1, count])
    selected = graph.op(
        "NonMaxSuppression",
        graph.op("Concat", starts, stops, axis=-1),
        score_rows,
        [count if module.keepTopK is None else module.keepTopK],
        np.array([module.overlapThreshold], np.float32).clip(0, 1),
        None if module.scoreThreshold is None else np.array([module.scoreThreshold], np.float32),
    )
    dropped = graph.op("Expand", -np.inf, graph.op("Shape", score_rows))
    return graph.op("ScatterND", dropped, selected, graph.op("GatherND", score_rows, selected))


@register(DetectionOutput)
def _convert_detection_output(graph: Graph, module: DetectionOutput, inputs: list[Tensor]) -> str:
    classes = module.get_classes()
    if module.eta != 1:
        raise NotImplementedError(f"ONNX has no adaptive threshold (eta={module.eta:g})")
    if not classes or 0 in (module.topK, module.keepTopK):
        raise NotImplementedError("it can never detect anything")
    prior_count = inputs[2].compute_static(lambda priors: priors[0, 0].size // 4)
    count = min(module.topK or prior_count, prior_count)
    total_count = len(classes) * count
    output_count = min(module.keepTopK or total_count, total_count)
    boxes, scores = _add_candidates(graph, module, inputs, prior_count, count)
    scores = graph.reshape(_add_suppression(graph, module, boxes, scores, count), [-1, total_count])

    # The best candidates of each image, in their original order: by class, then by score.
    _, best = graph.op("TopK", scores, [output_count], outputs=2)
    best, _ = graph.op("TopK", best, [output_count], outputs=2, largest=0)
    is_selected = graph.op("Greater", graph.op("GatherElements", scores, best, axis=1), -np.inf)
    positions = graph.op("Transpose", graph.op("NonZero", is_selected))  # rows of (image, rank)
    image_indices = graph.op("Gather", positions, [0], axis=1)
    candidates = graph.op("Unsqueeze", graph.op("GatherND", best, positions), [1])
    pairs = graph.op("Concat", image_indices, candidates, axis=1)
    columns = (
        graph.op("Cast", image_indices, to=graph.get_element_type("f")),
        graph.op("Gather", np.array(classes, np.float32), graph.op("Div", candidates, [count])),
        graph.op("Unsqueeze", graph.op("GatherND", scores, pairs), [1]),
        graph.op("GatherND", graph.reshape(boxes, [-1, total_count, 4]), pairs),
    )
    output = graph.op("Unsqueeze", graph.op("Concat", *columns, axis=1), [0, 1])
    graph.data_dependent_axes[output] = 2
    return output


@adapt_example.register(ROIPooling)
@adapt_example.register(PositionSensitiveROIPooling)
def _select_first_image(module: Module, example: list[np.ndarray]) -> list[np.ndarray]:
    images, regions = example
    return [images, np.zeros_like(regions)]


@register(ROIPooling)
def _convert_roi_pooling(graph: Graph, module: ROIPooling, inputs: list[Tensor]) -> str:
    scale = float(np.array(module.transform)[0, 0])
    return graph.op("MaxRoiPool", *inputs, pooled_shape=[module.H, module.W], spatial_scale=scale)


def _add_bin_weights(
    graph: Graph, module: PositionSensitiveROIPooling, corners: str, first: int, size: int
) -> str:
    """The weights (K, G, size) of the mean along the axis whose first corner is column `first`."""
    count = module.binCount
    start = graph.op("Mul", graph.op("Gather", corners, [first], axis=1), module.scale)
    last = graph.op("Gather", corners, [first + 2], axis=1)
    length = graph.op("Sub", graph.op("Mul", graph.op("Add", last, 1), module.scale), start)
    bin_size = graph.op("Div", graph.op("Max", length, MIN_REGION_SIZE), count)
    edges = graph.op("Add", graph.op("Mul", bin_size, np.arange(count + 1.0)), start)
    edges = graph.op("Unsqueeze", edges, [2])
    pixels = np.arange(size, dtype=np.float32)
    is_inside = graph.op(
        "And",
        graph.op("LessOrEqual", graph.op("Floor", graph.slice(edges, 1, 0, count)), pixels),
        graph.op("Less", pixels, graph.op("Ceil", graph.slice(edges, 1, 1))),
    )
    mask = graph.op("Cast", is_inside, to=graph.get_element_type("f"))
    return graph.op("Div", mask, graph.op("Max", graph.op("ReduceSum", mask, [2]), 1))


@register(PositionSensitiveROIPooling)
def _convert_position_sensitive_pooling(
    graph: Graph, module: PositionSensitiveROIPooling, inputs: list[Tensor]
) -> str:
    images, regions = inputs
    count = module.binCount
    height, width = images.compute_static(lambda example: example.shape[2:])
    magnitudes = graph.op("Floor", graph.op("Add", graph.op("Abs", regions), 0.5))
    corners = graph.op("Mul", graph.op("Sign", regions), magnitudes)
    image_indices = graph.op(
        "Cast", graph.op("Gather", regions, np.array(0), axis=1), to=graph.get_element_type("q")
    )
    is_source = graph.op(
        "OneHot", image_indices, graph.op("Shape", images, end=1), np.array([0.0, 1.0])
    )
    return graph.op(
        "Einsum",
        is_source,
        _add_bin_weights(graph, module, corners, 2, height),
        _add_bin_weights(graph, module, corners, 1, width),
        graph.op("Reshape", images, [0, -1, count, count, height, width]),
        equation="kn,kih,kjw,ndijhw->kdij",
    )
