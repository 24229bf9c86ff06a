"""The classic layers that move, cut and resample `[sequence, batch, channels, height, width]`."""

from functools import partial

from netkiln.frontends.coreml.files import enum_name
from netkiln.frontends.coreml.layers.registry import (
    Layer,
    borders,
    layer_type,
    per_image,
    with_rank,
)
from netkiln.frontends.coreml.operators import movement, resizing, sampling
from netkiln.frontends.layers import rearranging
from netkiln.ir import Node, Shape, dims
from netkiln.ir.errors import ModelError
from netkiln.ops import build
from netkiln.ops.shapes import expect

_PADDINGS = {"constant": "constant", "reflection": "reflect", "replication": "replicate"}
_GRIDS = {
    "DEFAULT": "DEFAULT",
    "ALIGN_CORNERS_TRUE": "STRICT_ALIGN_CORNERS",
    "ALIGN_CORNERS_FALSE": "UNALIGN_CORNERS",
    "STRICT_ALIGN_ENDPOINTS_MODE": "STRICT_ALIGN_CORNERS",
    "ALIGN_ENDPOINTS_MODE": "ALIGN_CORNERS",
    "UPSAMPLE_MODE": "DEFAULT",
    "ROI_ALIGN_MODE": "OFFSET_CORNERS",
}


@layer_type("concat")
def concat(layer: Layer) -> Node:
    axis = -5 if layer.params.sequenceConcat else -3
    rank = max(-axis, layer.x.rank, *(x.rank for x in layer.inputs))
    return build.concat([with_rank(x, rank) for x in layer.inputs], axis)


@layer_type("split")
def split(layer: Layer) -> list[Node]:
    return movement.split(layer.x, -3, layer.params.nOutputs or layer.outputs)


@layer_type("slice")
def slice_(layer: Layer) -> Node:
    p, axis = layer.params, "CHW".index(layer.mode("axis")[0]) - 3
    return rearranging.strided_slice(layer.x, axis, p.startIndex, p.endIndex, p.stride)


@layer_type("sequenceRepeat")
def sequence_repeat(layer: Layer) -> Node:
    return movement.tile(with_rank(layer.x, 5), (layer.params.nRepetitions or 1, 1, 1, 1, 1))


@layer_type("permute")
def permute(layer: Layer) -> Node:
    """The four axes leave out the batch."""
    first, *rest = ((0, 2, 3, 4)[axis] for axis in layer.params.axis or range(4))
    return build.transpose(with_rank(layer.x, 5), (first, 1, *rest))


@layer_type("flatten")
def flatten(layer: Layer) -> Node:
    x = build.move_axis(layer.x, -3, -1) if layer.mode() == "CHANNEL_LAST" else layer.x
    return build.reshape(x, (*x.shape[:-3], dims.product(x.shape[-3:]), 1, 1))


@layer_type("reshape")
def reshape(layer: Layer) -> Node:
    """A fourth size is the new length of the sequence."""
    x, target = layer.x, tuple(layer.params.targetShape)
    expect(len(target) in (3, 4), f"cannot reshape to {list(target)}", x)

    def recast(x: Node, shape: Shape) -> Node:
        if len(target) == 3:
            return movement.reshape(x, (*x.shape[:-3], *shape))
        batches = build.move_axis(with_rank(x, 5), 1, 0)
        return build.move_axis(
            movement.reshape(batches, (batches.shape[0], target[0], *shape)), 0, 1
        )

    channels, height, width = target[-3:]
    if layer.mode() == "CHANNEL_LAST":
        return build.move_axis(
            recast(build.move_axis(x, -3, -1), (height, width, channels)), -1, -3
        )
    return recast(x, (channels, height, width))


@layer_type("reorganizeData")
def reorganize_data(layer: Layer) -> Node:
    mode = layer.mode()
    move = rearranging.space_to_depth if mode == "SPACE_TO_DEPTH" else rearranging.depth_to_space
    return per_image(
        layer.x, partial(move, block=layer.params.blockSize, blocks_first=mode != "PIXEL_SHUFFLE")
    )


@layer_type("padding")
def padding(layer: Layer) -> Node:
    p = layer.params
    if (kind := p.WhichOneof("PaddingType")) is None:
        raise ModelError("it names no kind of padding")
    return movement.pad(layer.x, borders(p.paddingAmounts), _PADDINGS[kind], p.constant.value)


@layer_type("crop")
def crop(layer: Layer) -> Node:
    """A second input lends its height and width."""
    if len(layer.inputs) == 1:
        edges = borders(layer.params.cropAmounts)
        return movement.crop(layer.x, edges[:2], edges[2:])
    x = layer.x
    for axis, start in zip((-2, -1), layer.params.offset, strict=True):
        x = build.narrow(x, axis, start, layer.input(1).shape[axis])
    return x


@layer_type("upsample")
def upsample(layer: Layer) -> Node:
    p = layer.params
    counts = resizing.scaled(layer.x, *(p.scalingFactor or p.fractionalScalingFactor or (1, 1)))
    if layer.mode() == "NN":
        return resizing.resized(layer.x, counts, "nearest", "DEFAULT")
    return resizing.resized(layer.x, counts, "linear", _GRIDS[layer.mode("linearUpsampleMode")])


@layer_type("resizeBilinear")
def resize_bilinear(layer: Layer) -> Node:
    grid = _GRIDS[enum_name(layer.params.mode, "samplingMethod")]
    return resizing.resized(layer.x, tuple(layer.params.targetSize) or (1, 1), "linear", grid)


@layer_type("cropResize")
def crop_resize(layer: Layer) -> Node:
    p, x = layer.params, with_rank(layer.x, 4)
    height, width = p.targetSize or (1, 1)
    return sampling.crop_resize(
        build.reshape(x, x.shape[-4:]),
        roi=with_rank(layer.input(1), 5),
        target_height=height,
        target_width=width,
        normalized_coordinates=p.normalizedCoordinates,
        spatial_scale=p.spatialScale or 1,
        box_coordinate_mode=enum_name(p.boxIndicesMode, "boxMode"),
        sampling_mode=_GRIDS[enum_name(p.mode, "samplingMethod")],
    )
