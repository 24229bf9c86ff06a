"""Operations that make, reshape, cut, join and pad tensors."""

import math
from itertools import accumulate

from netkiln.frontends import static
from netkiln.frontends.coreml.operators.registry import Ints, Nodes, operator
from netkiln.frontends.layers import rearranging
from netkiln.ir import Dim, Node, Shape, dims
from netkiln.ir.errors import ModelError
from netkiln.ir.types import FLOAT32, is_float
from netkiln.ops import Constant, Gather, Iota, Scatter, build
from netkiln.ops.shapes import expect, replaced


@operator
def shape(x: Node) -> Node:
    return build.sizes(x.shape)


@operator
def fill(shape: Shape, value: Node | None = None) -> Node:
    return build.broadcast(build.constant(0, FLOAT32) if value is None else value, shape)


@operator
def fill_like(ref_tensor: Node, value: Node | None = None) -> Node:
    return fill(ref_tensor.shape, value)


@operator
def range_1d(end: Node, start: Node, step: Node) -> Node:
    (first,), (last,), (stride,) = static.values(start), static.values(end), static.floats(step)
    count: Dim
    if dims.is_static([first, last]):
        count = math.ceil((last - first) / stride)
    else:
        (first,), (last,), (whole,) = static.sizes(start), static.sizes(end), static.integers(step)
        count = dims.ceil_div((last - first) * (1 if whole > 0 else -1), abs(whole))
    steps = build.cast(Iota(dims.maximum(count, 0))(), start.dtype)
    return build.add(build.mul(steps, stride), build.reshape(start, ()))


@operator
def reshape(x: Node, shape: Shape) -> Node:
    """A 0 keeps the size of the matching axis, counted from the end; a -1 takes what is left."""
    kept = (1,) * len(shape) + x.shape
    sizes = [kept[i] if n == 0 else n for i, n in enumerate(shape, -len(shape))]
    if -1 in sizes:
        rest = dims.product(n for n in sizes if n != -1)
        expect(rest != 0 and sizes.count(-1) == 1, f"cannot reshape to {list(shape)}", x)
        sizes[sizes.index(-1)] = x.type.size // rest
    return build.reshape(x, sizes)


@operator
def reshape_like(x: Node, ref_tensors: Nodes, begins: Nodes, ends: Nodes, end_masks: Nodes) -> Node:
    sizes: list[Dim] = []
    for like, *limits in zip(ref_tensors, begins, ends, end_masks, strict=True):
        (begin,), (end,), (to_the_end,) = map(static.integers, limits)
        sizes += like.shape[begin : None if to_the_end else end]
    return build.reshape(x, sizes)


@operator
def flatten2d(x: Node, axis: int = 1) -> Node:
    return build.reshape(x, (dims.product(x.shape[:axis]), dims.product(x.shape[axis:])))


@operator
def expand_dims(x: Node, axes: Ints) -> Node:
    return rearranging.unsqueeze(x, axes)


@operator
def squeeze(x: Node, axes: Ints | None = None) -> Node:
    """As in PyTorch, a named axis whose size is fixed and not 1 stays."""
    if axes is None:
        return rearranging.squeeze(x, [axis for axis, n in enumerate(x.shape) if n == 1])
    sizes = {axis: x.shape[build.axis_of(x, axis)] for axis in axes}
    return rearranging.squeeze(x, [a for a, n in sizes.items() if n == 1 or not isinstance(n, int)])


@operator
def transpose(x: Node, perm: Ints) -> Node:
    return build.transpose(x, (build.axis_of(x, axis) for axis in perm))


@operator
def reverse(x: Node, axes: Ints | None = None) -> Node:
    for axis in range(x.rank) if axes is None else axes:
        x = build.flip(x, axis)
    return x


@operator
def tile(x: Node, reps: Shape) -> Node:
    return build.repeat(x, (1,) * (x.rank - len(reps)) + reps, each=False)


@operator
def stack(values: Nodes, axis: int) -> Node:
    return build.concat([rearranging.unsqueeze(x, [axis]) for x in values], axis)


@operator
def concat(values: Nodes, axis: int, interleave: bool = False) -> Node:
    values = [x if x.rank else build.reshape(x, (1,)) for x in values]
    axis, shape = build.axis_of(values[0], axis), values[0].shape
    if interleave:
        return build.reshape(
            stack(values, axis + 1), replaced(shape, axis, shape[axis] * len(values))
        )
    return build.concat([x for x in values if x.shape[axis] != 0] or values, axis)


@operator
def split(x: Node, axis: int, num_splits: int = 0, split_sizes: Shape = ()) -> list[Node]:
    whole = x.shape[build.axis_of(x, axis)]
    expect(bool(split_sizes) or 0 < num_splits < 1 << 16, f"cannot make {num_splits} parts", x)
    sizes = split_sizes or (whole // num_splits,) * num_splits
    left = whole - dims.total(sizes)
    expect(left == 0 or not isinstance(left, int), f"cannot split into {list(sizes)}", x)
    starts = accumulate(sizes, initial=0)
    return [build.narrow(x, axis, start, n) for start, n in zip(starts, sizes, strict=False)]


@operator
def slice_by_index(
    x: Node,
    begin: Shape,
    end: Shape,
    stride: Ints = (),
    begin_mask: Ints = (),
    end_mask: Ints = (),
    squeeze_mask: Ints = (),
) -> Node:
    """A mask sets its limit aside; an axis that is squeezed gives up the one element at `begin`."""
    for axis in reversed(range(x.rank)):
        step = stride[axis] if stride else 1
        far = dims.LARGEST_SIZE if step > 0 else -dims.LARGEST_SIZE
        whole_start = bool(begin_mask and begin_mask[axis])
        if squeeze_mask and squeeze_mask[axis]:
            x = rearranging.take(x, axis, 0 if whole_start else begin[axis])
        else:
            last = far if end_mask and end_mask[axis] else end[axis]
            x = rearranging.strided_slice(x, axis, -far if whole_start else begin[axis], last, step)
    return x


@operator
def slice_update(
    x: Node,
    update: Node,
    begin: Shape,
    end: Shape,
    stride: Ints = (),
    begin_mask: Ints = (),
    end_mask: Ints = (),
    squeeze_mask: Ints = (),
) -> Node:
    places = build.reshape(Iota(x.type.size)(), x.shape)
    places = slice_by_index(places, begin, end, stride, begin_mask, end_mask, squeeze_mask)
    return build.reshape(Scatter(0)(build.reshape(x, (x.type.size,)), update, places), x.shape)


def window_at(x: Node, axis: int, start: Node, count: Dim) -> Node:
    """`count` elements of one axis, from a place that may be data."""
    start = build.reshape(build.cast(start, "int64"), ())
    return Gather(build.axis_of(x, axis))(x, build.add(Iota(count)(), start))


@operator
def slice_by_size(x: Node, begin: Node, size: Shape) -> Node:
    """A size of -1 takes the rest of its axis."""
    if not isinstance(begin.op, Constant) and -1 not in size:
        for axis, count in enumerate(size):
            if count != x.shape[axis]:
                x = window_at(x, axis, rearranging.take(begin, 0, axis), count)
        return x
    for axis, (start, count) in enumerate(zip(static.sizes(begin), size, strict=True)):
        start = rearranging.from_end(start, x.shape[axis])
        x = build.narrow(x, axis, start, x.shape[axis] - start if count == -1 else count)
    return x


@operator
def crop(x: Node, crop_height: Shape, crop_width: Shape) -> Node:
    for axis, (front, back) in ((-2, crop_height), (-1, crop_width)):
        x = build.narrow(x, axis, front, x.shape[axis] - front - back)
    return x


@operator
def pad(x: Node, pad: Shape, mode: str = "constant", constant_val: float = 0) -> Node:
    """`pad` has a pair for each of the last axes."""
    if mode not in ("constant", "reflect", "replicate"):
        raise ModelError(f"there is no padding mode {mode!r}")
    pairs = (0,) * (2 * x.rank - len(pad)) + pad
    value = constant_val if is_float(x.dtype) else int(constant_val)
    return rearranging.pad(x, pairs[::2], pairs[1::2], mode.replace("replicate", "edge"), value)


@operator
def sliding_windows(x: Node, axis: int, size: int, stride: int = 1) -> Node:
    axis = build.axis_of(x, axis)
    expect(size > 0 and stride > 0, "the window and its step must be positive", x)
    shape = ((x.shape[axis] - size) // stride + 1, size)
    starts = build.mul(build.positions(shape, 0), stride)
    return Gather(axis)(x, build.add(starts, build.positions(shape, 1)))


@operator
def depth_to_space(x: Node, block_size: int) -> Node:
    return rearranging.depth_to_space(x, block_size, blocks_first=True)


@operator
def space_to_depth(x: Node, block_size: int) -> Node:
    return rearranging.space_to_depth(x, block_size, blocks_first=True)


@operator
def pixel_shuffle(x: Node, upscale_factor: int) -> Node:
    return rearranging.depth_to_space(x, upscale_factor, blocks_first=False)


@operator
def pixel_unshuffle(x: Node, downscale_factor: int) -> Node:
    return rearranging.space_to_depth(x, downscale_factor, blocks_first=False)


@operator
def space_to_batch(x: Node, block_shape: Ints, paddings: Shape) -> Node:
    x, (rows, columns) = pad(x, paddings), block_shape
    n, c, h, w = x.shape
    x = build.reshape(x, (n, c, h // rows, rows, w // columns, columns))
    shape = (rows * columns * n, c, h // rows, w // columns)
    return build.reshape(build.transpose(x, (3, 5, 0, 1, 2, 4)), shape)


@operator
def batch_to_space(x: Node, block_shape: Ints, crops: Shape) -> Node:
    (n, c, h, w), (rows, columns) = x.shape, block_shape
    n //= rows * columns
    x = build.transpose(build.reshape(x, (rows, columns, n, c, h, w)), (2, 3, 4, 0, 5, 1))
    return crop(build.reshape(x, (n, c, h * rows, w * columns)), crops[:2], crops[2:])
