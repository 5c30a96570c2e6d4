"""The detection layers of the SSD, Fast and Faster R-CNN and R-FCN forks."""

import math
import re
from collections.abc import Callable, Sequence

import numpy as np

from optim.runtime import Shape

from ... import layers as nn
from ...core.module import Module
from ...layers.vision import roi_pooling
from ...layers.vision.detection import DetectionOutput, Pair, PriorBox, Proposal
from ..log import logger
from ..registry import BuildResult, Layer, register
from ..schema import Message, create_message, get_enum_name, get_optional, is_train_phase
from .pooling import expect_images
from .shape import Reshape

_DEFAULT_RATIOS = (0.5, 1, 2)
_DEFAULT_SCALES = (8, 16, 32)
_TRAINING_PROPOSAL_COUNTS = {"pre_nms_topn": 12000, "post_nms_topn": 2000}  # py-faster-rcnn's
_PYTHON_PROPOSAL_FIELDS = {"feat_stride": "feat_stride", "scales": "scale", "ratios": "ratio"}
_PARAM_STR_PATTERN = re.compile(
    r"""['"]?(\w+)['"]?\s*:\s*(?:!!python/\w+\s*)?([\[(][^\])]*[\])]|[-+.\w]+)"""
)


class ROIPooling(roi_pooling.ROIPooling):
    """Fast R-CNN's max pooling of regions, whose corners are multiplied by `scale`.

    It rounds as Caffe does in float32, so that a last bin may include one more pixel.
    """

    def __init__(self, W: int, H: int, scale: float) -> None:
        super().__init__(W, H, ((scale, 0, 0), (0, scale, 0)))

    def _round_corners(self, corners: np.ndarray) -> np.ndarray:
        return roi_pooling.round_half_away(corners.astype(np.float32))

    def _divide_lengths(self, lengths: np.ndarray, count: int) -> np.ndarray:
        bin_sizes = lengths.astype(np.float32) / np.float32(count)
        return np.arange(count + 1, dtype=np.float32) * bin_sizes


def _read_pair(options: Message, field: str, stem: str) -> Pair | None:
    """The width and height from `field`, or from the fields `stem` with _w and _h."""
    pair_fields = [f"{stem}_w", f"{stem}_h"]
    present = list(filter(options.HasField, [field, *pair_fields]))
    if not present:
        return None
    values = [getattr(options, name) for name in present]
    if present not in ([field], pair_fields) or min(values) <= 0:
        raise ValueError(
            f"expected a positive {field}, or else both {' and '.join(pair_fields)}; "
            f"got {dict(zip(present, values, strict=True))}"
        )
    return values[0], values[-1]


def _zip_fields(options: Message, first: str, second: str) -> list[Pair]:
    values = [list(getattr(options, name)) for name in (first, second)]
    if len(values[0]) != len(values[1]):
        raise ValueError(f"expected one {second} for each {first}, got {values[1]} and {values[0]}")
    return list(zip(*values, strict=True))


def _read_prior_sizes(options: Message) -> list[Pair]:
    """For each min_size: a square, the larger square of its max_size, then the other ratios."""
    if explicit_sizes := _zip_fields(options, "width", "height"):
        if options.min_size or options.max_size or options.aspect_ratio:
            raise ValueError("width and height exclude min_size, max_size and aspect_ratio")
        return explicit_sizes
    values = [*options.min_size, *options.aspect_ratio]
    if not options.min_size or min(values) <= 0:
        raise ValueError(
            "expected at least one min_size, and positive min_size and aspect_ratio; "
            f"got {list(options.min_size)} and {list(options.aspect_ratio)}"
        )
    if options.max_size:
        for min_size, max_size in _zip_fields(options, "min_size", "max_size"):
            if max_size <= min_size:
                raise ValueError(f"max_size {max_size:g} must exceed min_size {min_size:g}")
    ratios = [1.0]
    for ratio in options.aspect_ratio:
        if all(abs(ratio - earlier) >= 1e-6 for earlier in ratios):
            ratios += [ratio, 1 / ratio] if options.flip else [ratio]
    sizes = []
    for index, size in enumerate(options.min_size):
        sizes.append((size, size))
        if options.max_size:
            side = math.sqrt(size * options.max_size[index])
            sizes.append((side, side))
        sizes += [(size * math.sqrt(ratio), size / math.sqrt(ratio)) for ratio in ratios[1:]]
    return sizes


@register("PriorBox", bottoms=(1, 2))
def build_prior_box(layer: Layer) -> BuildResult:
    expect_images(layer)
    options = layer.spec.prior_box_param
    variances = list(options.variance) or [0.1]
    module = PriorBox(
        _read_prior_sizes(options),
        variances * 4 if len(variances) == 1 else variances,
        _zip_fields(options, "offset_w", "offset_h") or [(options.offset, options.offset)],
        _read_pair(options, "step", "step"),
        _read_pair(options, "img_size", "img"),
        options.clip,
    )
    shape = (1, 2, 4 * math.prod(layer.shape[2:]) * len(module.sizes) * len(module.offsets))
    if len(layer.shapes) == 2:
        return module, [shape]
    if module.imageSize is None:
        raise ValueError("expected the images as a second bottom, or img_size")
    return nn.Sequential(nn.ConcatTable(nn.Identity(), nn.Identity()), module), [shape]


def _convert_limit(value: int) -> int | None:
    return None if value < 0 else value


@register("DetectionOutput", bottoms=(3, 4))
def build_detection_output(layer: Layer) -> BuildResult:
    options = layer.spec.detection_output_param
    if options.visualize or options.save_output_param.output_directory:
        logger.warning("visualize and save_output_param have no effect; use the returned rows")
    module = DetectionOutput(
        options.num_classes,
        options.background_label_id,
        get_optional(options, "confidence_threshold"),
        options.nms_param.nms_threshold,
        _convert_limit(options.nms_param.top_k),
        _convert_limit(options.keep_top_k),
        eta=options.nms_param.eta,
        coding=get_enum_name(options, "code_type").lower(),
        shareBoxes=options.share_location,
        useVariances=not options.variance_encoded_in_target,
        normalized=options.normalized_bbox,
        clip=options.clip,
    )
    module.count_priors(layer.shapes)  # fails now rather than in forward
    return module, [(1, 1, 1, 7)]


def _create_proposal(
    layer: Layer, options: Message, round_size: Callable[[float], float]
) -> BuildResult:
    ratios: Sequence[float] = options.ratio or _DEFAULT_RATIOS
    if min(ratios) <= 0:
        raise ValueError(f"each ratio must be positive, got {list(ratios)}")
    sizes = []
    for ratio in ratios:
        width = round_size(options.base_size / math.sqrt(ratio))
        height = round_size(width * ratio)
        sizes += [(scale * width, scale * height) for scale in options.scale or _DEFAULT_SCALES]
    top_count = len(layer.spec.top)
    module = Proposal(
        sizes,
        options.feat_stride,
        options.base_size,
        options.min_size,
        options.nms_thresh,
        options.pre_nms_topn or None,
        options.post_nms_topn or None,
        returnScores=top_count == 2,
    )
    module.validate_shapes(layer.shapes)
    top_shapes: list[Shape] = [(1, 5), (1, 1)]
    return module, top_shapes[:top_count]


@register("Proposal", bottoms=3, tops=(1, 2))
def build_proposal(layer: Layer) -> BuildResult:
    return _create_proposal(layer, layer.spec.proposal_param, lambda size: math.floor(size + 0.5))


@register("ProposalLayer", bottoms=3, tops=(1, 2))
def build_python_proposal(layer: Layer) -> BuildResult:
    """py-faster-rcnn's Python layer, with the defaults of that project's configuration."""
    is_training = is_train_phase(layer.spec, layer.phase == "TRAIN")
    fields: dict[str, object] = {**_TRAINING_PROPOSAL_COUNTS} if is_training else {}
    text = layer.spec.python_param.param_str
    entries = dict(_PARAM_STR_PATTERN.findall(text))
    remainder = _PARAM_STR_PATTERN.sub("", text).strip("{}, \t\r\n")
    if remainder or not entries.keys() <= _PYTHON_PROPOSAL_FIELDS.keys():
        raise ValueError(
            f"param_str may set {', '.join(_PYTHON_PROPOSAL_FIELDS)} to numbers, got {text!r}"
        )
    for key, value in entries.items():
        numbers = [float(word) for word in re.findall(r"[^\s,()\[\]]+", value)]
        fields[_PYTHON_PROPOSAL_FIELDS[key]] = int(value) if key == "feat_stride" else numbers
    return _create_proposal(layer, create_message("Proposal", False, **fields), round)


def _wrap_region_pooling(layer: Layer, module: Module, sample_shape: Shape) -> BuildResult:
    """Older definitions declare the regions as (K, 5, 1, 1)."""
    expect_images(layer)
    region_shape = layer.shapes[1]
    if math.prod(region_shape[1:]) != 5:
        raise ValueError(f"the second bottom must be regions of (K, 5), got {region_shape}")
    if len(region_shape) > 2:
        flatten = nn.ParallelTable(nn.Identity(), Reshape(1, len(region_shape), (5,)))
        module = nn.Sequential(flatten, module)
    return module, [(region_shape[0], *sample_shape)]


@register("ROIPooling", bottoms=2)
def build_roi_pooling(layer: Layer) -> BuildResult:
    options = layer.spec.roi_pooling_param
    module = ROIPooling(options.pooled_w, options.pooled_h, options.spatial_scale)
    return _wrap_region_pooling(layer, module, (*layer.shape[1:2], module.H, module.W))


@register("PSROIPooling", bottoms=2)
def build_position_sensitive_pooling(layer: Layer) -> BuildResult:
    options = layer.spec.psroi_pooling_param
    size = options.group_size
    module = roi_pooling.PositionSensitiveROIPooling(size, options.spatial_scale)
    if layer.shape[1:2] != (options.output_dim * size**2,) or options.spatial_scale <= 0:
        raise ValueError(
            f"expected a positive spatial_scale, and output_dim {options.output_dim} times "
            f"group_size {size} squared channels; got {options.spatial_scale:g} and {layer.shape}"
        )
    return _wrap_region_pooling(layer, module, (options.output_dim, size, size))
