"""Operators that query shapes, create tensors from them, or rearrange elements."""

import numpy as np

from ....layers.vision.grid_sampling import BilinearSampler
from ..builder import END, GraphBuilder, Value, create_constant
from .registry import register_lowering


def create_range(builder: GraphBuilder, count: Value) -> Value:
    """0, 1, ..., count - 1, for a `count` of one element."""
    return builder.apply("Range", 0, builder.apply("Reshape", count, []), 1)


def concatenate_sizes(builder: GraphBuilder, *parts: Value | list[int]) -> Value:
    return builder.apply("Concat", *parts, axis=0)


@register_lowering("Shape")
def _lower_shape(builder: GraphBuilder, x: Value, *, start: int = 0, end: int = END) -> Value:
    shape = builder.get_shape(x)
    return shape if (start, end) == (0, END) else builder.apply("Slice", shape, [start], [end])


@register_lowering("Size")
def _lower_size(builder: GraphBuilder, x: Value) -> Value:
    return builder.apply("ReduceProd", builder.get_shape(x), keepdims=0)


@register_lowering("ConstantOfShape")
def _lower_constant_of_shape(
    builder: GraphBuilder, shape: Value, *, value: np.ndarray | None = None
) -> Value:
    scalar = np.float32(0) if value is None else value.reshape(())
    return builder.apply("Expand", create_constant(scalar), shape)


@register_lowering("Transpose")
def lower_transpose(
    builder: GraphBuilder, x: Value, *, perm: tuple[int, ...] | None = None
) -> Value:
    """The transpose of a parameter is a view, which a layer can take as its tied weight."""
    if x.is_parameter:
        return Value(x.dtype, x.rank, x.name, x.array.transpose(perm), x.gradient.transpose(perm))
    return builder.apply("Transpose", x, perm=perm)


@register_lowering("Split")
def _lower_split(
    builder: GraphBuilder,
    x: Value,
    sizes: Value | None = None,
    *,
    output_count: int,
    axis: int = 0,
    num_outputs: int | None = None,
) -> list[Value]:
    apply = builder.apply
    if num_outputs not in (None, output_count):
        raise ValueError(f"num_outputs is {num_outputs}, but it has {output_count} outputs")
    rounded_up = apply("Add", builder.get_size(x, axis), output_count - 1)
    even_size = apply("Div", rounded_up, output_count)
    start = create_constant([0], "int64")
    parts = []
    for index in range(output_count):
        stop = apply("Add", start, even_size if sizes is None else apply("Gather", sizes, [index]))
        parts.append(apply("Slice", x, start, stop, [axis]))
        start = stop
    return parts


@register_lowering("Trilu")
def _lower_trilu(
    builder: GraphBuilder, x: Value, k: Value | None = None, *, upper: int = 1
) -> Value:
    apply = builder.apply
    rows, columns = (create_range(builder, builder.get_size(x, axis)) for axis in (-2, -1))
    diagonals = apply("Sub", columns, apply("Unsqueeze", rows, [1]))
    is_kept = apply("GreaterOrEqual" if upper else "LessOrEqual", diagonals, k or 0)
    if x.dtype.kind == "b":
        return apply("And", is_kept, x)
    return apply("Where", is_kept, x, 0)


@register_lowering("OneHot")
def _lower_one_hot(
    builder: GraphBuilder, indices: Value, depth: Value, values: Value, *, axis: int = -1
) -> Value:
    apply = builder.apply
    indices, depth = (builder.cast(x, np.dtype("int64")) for x in (indices, depth))
    depth = apply("Reshape", depth, [])
    indices = apply("Where", apply("Less", indices, 0), apply("Add", indices, depth), indices)
    indices = apply("Unsqueeze", indices, [axis])
    trailing_shape = apply("Slice", builder.get_shape(indices), [axis], [END])
    class_shape = apply("Add", apply("Mul", trailing_shape, 0), 1)
    class_shape = concatenate_sizes(builder, [-1], apply("Slice", class_shape, [1], [END]))
    is_hot = apply("Equal", indices, apply("Reshape", create_range(builder, depth), class_shape))
    return apply(
        "Where", is_hot, apply("Slice", values, [1], [2]), apply("Slice", values, [0], [1])
    )


@register_lowering("DepthToSpace")
def _lower_depth_to_space(
    builder: GraphBuilder, x: Value, *, blocksize: int, mode: str = "DCR"
) -> Value:
    if mode not in ("DCR", "CRD"):
        raise ValueError(f"mode is {mode!r}, which is not supported")
    apply = builder.apply
    size = apply("Slice", builder.get_shape(x), [2], [4])
    leading = [0, blocksize, blocksize, -1] if mode == "DCR" else [0, -1, blocksize, blocksize]
    blocks = apply("Reshape", x, concatenate_sizes(builder, leading, size))
    blocks = apply(
        "Transpose", blocks, perm=(0, 3, 4, 1, 5, 2) if mode == "DCR" else (0, 1, 4, 2, 5, 3)
    )
    return apply(
        "Reshape", blocks, concatenate_sizes(builder, [0, 0], apply("Mul", size, blocksize))
    )


@register_lowering("SpaceToDepth")
def _lower_space_to_depth(
    builder: GraphBuilder, x: Value, *, blocksize: int, mode: str = "DCR"
) -> Value:
    if mode not in ("DCR", "CRD"):
        raise ValueError(f"mode is {mode!r}, which is not supported")
    apply = builder.apply
    height, width = (apply("Div", builder.get_size(x, axis), blocksize) for axis in (2, 3))
    shape = concatenate_sizes(builder, [0, 0], height, [blocksize], width, [blocksize])
    order = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    blocks = apply("Transpose", apply("Reshape", x, shape), perm=order)
    return apply("Reshape", blocks, concatenate_sizes(builder, [0, -1], height, width))


@register_lowering("Resize")
def _lower_resize(
    builder: GraphBuilder, x: Value, *arguments: Value | None, opset: int, **attributes: object
) -> Value:
    if opset >= 11:
        return builder.apply("Resize", x, *arguments, **attributes)
    return _lower_upsample(builder, x, arguments[0], mode=attributes.get("mode", "nearest"))


@register_lowering("Upsample")
def _lower_upsample(
    builder: GraphBuilder, x: Value, scales: Value | None, *, mode: object = "nearest"
) -> Value:
    options = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    return builder.apply("Resize", x, None, scales, mode=mode, **options)


@register_lowering("TopK")
def _lower_top_k(builder: GraphBuilder, x: Value, k: Value, **attributes: int) -> list[Value]:
    indices = builder.apply("TopK", x, k, **attributes)
    return [builder.apply("GatherElements", x, indices, axis=attributes.get("axis", -1)), indices]


@register_lowering("GridSample")
def _lower_grid_sample(
    builder: GraphBuilder,
    x: Value,
    grid: Value,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Value:
    if mode not in ("linear", "bilinear") or padding_mode != "zeros" or x.rank not in (None, 4):
        raise ValueError(
            "only bilinear sampling of images with zeros outside them is supported, got "
            f"mode={mode!r}, padding_mode={padding_mode!r} and an input of rank {x.rank}"
        )
    apply = builder.apply
    grid = apply("Gather", grid, [1, 0], axis=3)
    if not align_corners:  # -1 and 1 are the image's edges; a border gives it at least 2 pixels
        size = builder.cast(apply("Slice", builder.get_shape(x), [2], [4]), grid.dtype)
        grid = apply("Mul", grid, apply("Div", size, apply("Add", size, 1)))
        x = apply("Pad", x, [0, 0, 1, 1, 0, 0, 1, 1])
    return builder.apply_layer(BilinearSampler(), x, apply("Transpose", grid, perm=(0, 2, 3, 1)))
