"""From a graph to layers. A layer takes in the nodes after it for as long as the core has room."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import prod

import numpy as np

from netkiln import ops
from netkiln.ir import Graph, Node, Source, dims
from netkiln.ir.errors import UnsupportedError
from netkiln.targets.accel import pools, stages
from netkiln.targets.accel.config import Config
from netkiln.targets.accel.isa import Element
from netkiln.targets.accel.layers import POINTWISE, Axis, Image, Layer, Tensor, element, is_bytes
from netkiln.targets.accel.stages import Stage
from netkiln.targets.accel.support import axes_of

#: An input of up to this many channels is worth keeping packed, several pixels to a vector.
_FEW_CHANNELS = 4
#: The most pixels of a global sum that are loaded as one row.
_LONGEST_ROW = 256


class DeclinedError(UnsupportedError):
    """A node that the core takes alone, but not among its neighbours."""

    def __init__(self, node: Node, reason: str) -> None:
        super().__init__(f"{node.label} cannot go to the accel target: {reason}")
        self.node, self.reason = node, reason


@dataclass(frozen=True)
class Port:
    """Where the host puts or finds `node`, which it sees as `image`."""

    name: str
    node: Node
    image: Image
    tensor: Tensor


class Network:
    """The layers in the order that they run. Their tensors fill the first `vectors` of DRAM."""

    def __init__(self, graph: Graph, config: Config) -> None:
        self.layers: list[Layer] = []
        self.inputs: list[Port] = []
        self.vectors = 0
        self._graph, self._config = graph, config
        self._results = set(graph.outputs.values())
        #: The layer that would compute each node, were it to end there.
        self._drafts: dict[Node, Layer] = {}
        self._stored: dict[Node, Tensor] = {}
        for node in graph.nodes:
            if node.inputs and not self._is_free(node):
                self._drafts[node] = replace(self._draft(node), node=node)
        self.outputs = [self._output(name, node) for name, node in graph.outputs.items()]

    def _is_free(self, node: Node) -> bool:
        """Whether the host's placing of an input, or reading of an output, does this reshape."""
        ends = not self._graph.users[node]
        return isinstance(node.op, ops.Reshape) and (ends or self._input_of(node) is not None)

    def _input_of(self, node: Node) -> str | None:
        x = _unshaped(node)
        return next((name for name, given in self._graph.inputs.items() if given is x), None)

    def _output(self, name: str, node: Node) -> Port:
        x = node.inputs[0] if self._is_free(node) else node
        return Port(name, node, Image.of(x), self._plain(x))

    def _draft(self, node: Node) -> Layer:
        x = node.inputs[0]
        match node.op:
            case ops.Conv() | ops.MatMul():
                assert isinstance(node.inputs[1].op, ops.Constant)
                w = node.inputs[1].op.value
                sizes = (axis.size for axis in axes_of(node))
                kind = "conv" if isinstance(node.op, ops.Conv) else "dense"
                layer = replace(self._windowed(node), weights=w.reshape(*sizes, *w.shape[-2:]))
                depthwise = w.shape[-2] == 1 < Image.of(x).channels
                return _annotated(layer, node, "depthwise" if depthwise else kind)
            case ops.Pad():
                assert isinstance(node.inputs[1].op, ops.Constant)
                fill = int(node.inputs[1].op.value)
                layer = replace(self._copy(x), window=axes_of(node), fill=fill)
                return _annotated(_retyped(layer, node), node, "")
            case ops.Pool("max") | ops.Reduce("max"):
                return _annotated(self._max_pooled(node), node, "max pool")
            case ops.Pool() | ops.Reduce():
                return _annotated(self._summed(node), node, "sum pool")
            case ops.Cast():
                return _annotated(self._open(x), node, "")
            case ops.Reshape() if node.shape[-1:] == x.shape[-1:]:
                layer = self._open(x)
                if layer.only_copies:
                    layer = self._view(node, self._blocked(x))
                return _annotated(layer, node, "")
            case ops.Reshape():
                return _annotated(self._flattened(node), node, "")
            case ops.Concat() | ops.Slice():
                return _annotated(self._view(node, self._rearranged(node)), node, "")
        stage, terms = stages.stage_of(node), stages.terms(node)
        assert stage is not None, f"{node} is not supported"
        if len(terms) == 2:
            return _annotated(self._added(node, stage, *terms), node, "add")
        (x,) = terms
        if self._unpacks_input(node, x):
            raise DeclinedError(
                node, "the first convolution is faster if the host scales its input"
            )
        staged = _staged(self._open(x), stage) or _staged(self._copy(x), stage)
        assert staged is not None
        return _annotated(staged, node, "requantise" if stage.levels else "scale")

    def _unpacks_input(self, node: Node, x: Node) -> bool:
        """Whether scaling `x` here would spread a picture's few channels over whole vectors."""
        while isinstance(x.op, ops.Cast):
            x = x.inputs[0]
        while len(users := self._graph.users[node]) == 1:
            if not isinstance((node := users[0]).op, ops.Pad | ops.Cast):
                break
        slides = isinstance(node.op, ops.Conv) and node.op.window.size[-1] > 1
        return slides and Image.of(x).channels <= _FEW_CHANNELS and self._input_of(x) is not None

    def _windowed(self, node: Node) -> Layer:
        """A layer that slides the window of `node` over its input, padding it on the way in."""
        x, axes = node.inputs[0], axes_of(node)
        layer = self._drafts.get(x)
        if layer is None or not layer.only_reads:
            layer = self._copy(x)
        if axes == POINTWISE:
            return replace(layer, name="")
        fills_clash = layer.fill and any(axis.before or axis.after for axis in axes)
        steps = any(axis.stride > 1 for axis in layer.window)
        if fills_clash or steps or layer.output != Image.of(x):
            layer = self._copy(x)
        rows, columns = (
            axis._replace(before=axis.before + pad.before, after=axis.after + pad.after)
            for axis, pad in zip(axes, layer.window, strict=True)
        )
        return replace(layer, window=(rows, columns), name="")

    def _before_pool(self, x: Node) -> Layer:
        """A layer that ends in `x` and still has its pool free."""
        layer = self._open(x)
        has_room = layer.pool == POINTWISE and not layer.rescale and layer.output == Image.of(x)
        return layer if has_room else self._copy(x)

    def _max_pooled(self, node: Node) -> Layer:
        x, room = node.inputs[0], self._config.entries("acc") // 2
        layer = self._before_pool(x)
        for axes in pools.maximum_steps(axes_of(node), Image.of(x), room):
            if layer.pool != POINTWISE:
                step = replace(_annotated(layer, node, "max pool"), node=node, is_partial=True)
                layer = Layer(node, self._finish(step), step.output)
            layer = replace(layer, pool=axes, maximum=axes != POINTWISE)
        return layer

    def _summed(self, node: Node) -> Layer:
        """A small sum is taken on the way out of a layer, and any other by the multipliers."""
        x, axes = node.inputs[0], axes_of(node)
        image, area = Image.of(x), prod(axis.size for axis in axes)
        small = 2 * area <= self._config.entries("acc") and all(map(pools.fits, axes))
        if small and not (layer := self._before_pool(x)).only_reads:
            return replace(layer, pool=axes)
        longest = min(self._config.entries("input") // 4, _LONGEST_ROW)
        if area <= longest or not all(map(pools.is_whole, axes, image[1:3])):
            ones = np.ones((axes[0].size, axes[1].size, 1, image.channels), np.int8)
            return replace(self._windowed(node), weights=ones)
        # The picture is cut into rows that count as channels, so that a few come in at a time.
        width = max(n for n in range(1, longest + 1) if area % n == 0)
        rows, source = area // width, self._blocked(x).folded(area // width, width)
        return Layer(
            node,
            replace(source, slots=source.slots.T.reshape(-1)),
            Image(image.batch, rows, width, rows * image.channels),
            weights=np.ones((1, width, rows, image.channels), np.int8),
            window=(Axis(stride=rows), Axis(width)),
        )

    def _added(self, node: Node, stage: Stage, a: Node, b: Node) -> Layer:
        """One term comes from the multipliers, by choice the costlier, and the other from DRAM."""

        def cost(x: Node) -> int:
            return self._drafts[x].multiplications if x in self._drafts and self._is_open(x) else -1

        orders = [(a, b, stage), (b, a, stage.swapped())][:: 1 if cost(a) >= cost(b) else -1]
        for start in (self._open, self._copy):
            for first, second, ordered in orders:
                layer = start(first)
                if layer.skip is None and _staged(layer, ordered):
                    for skip, scaled in self._second_terms(second, ordered):
                        if found := _staged(replace(layer, skip=skip), scaled):
                            return found
        raise DeclinedError(node, "both its terms are wider than a byte and come from memory")

    def _second_terms(self, x: Node, stage: Stage) -> Iterator[tuple[Tensor, Stage]]:
        """Ways to read `x`. If it is a stored tensor times a constant, the stage may take that."""
        layer = self._open(x)
        inner, source = layer.rescale, layer.source
        bare = replace(layer, rescale=None).only_copies and not layer.skip
        if inner and not inner.levels and bare:
            merged = stage.swapped().after(inner).swapped()
            if source and merged.fits and self._is_plain(source, Image.of(x)):
                yield source, merged
        yield self._plain(x), stage

    def _flattened(self, node: Node) -> Layer:
        """Each run of pixels becomes the channels of one, and the layer steps from run to run."""
        (x,), image = node.inputs, Image.of(node)
        run = image.channels // Image.of(x).channels
        flat = self._blocked(x).folded(run, 1)
        source = replace(flat, slots=flat.slots.reshape(-1))
        if image.pixels == 1:
            return Layer(node, source, image)
        column = Image(1, image.pixels * run, 1, image.channels)
        return Layer(node, source, column, window=(Axis(stride=run), Axis()))

    def _rearranged(self, node: Node) -> Tensor:
        block, pieces = self._config.block, [self._blocked(x) for x in node.inputs]
        first = pieces[0]
        if isinstance(node.op, ops.Slice):
            start, count = dims.static((node.op.starts[-1], node.shape[-1]))
            return replace(first, slots=first.slots[start : start + count])
        starts = np.cumsum([0, *(len(piece.planes) * block for piece in pieces)])
        slots = [piece.slots + start for piece, start in zip(pieces, starts, strict=False)]
        planes = tuple(plane for piece in pieces for plane in piece.planes)
        return Tensor(planes, np.concatenate(slots), block, element(node.range))

    def _is_open(self, x: Node) -> bool:
        """Whether the one reader of `x` is all that needs it."""
        readers = sum(user.inputs.count(x) for user in self._graph.users[x])
        return readers == 1 and x not in self._results and x not in self._stored

    def _open(self, x: Node) -> Layer:
        """A layer that ends in `x`, for its reader to extend."""
        return self._drafts[x] if x in self._drafts and self._is_open(x) else self._copy(x)

    def _copy(self, x: Node) -> Layer:
        return self._view(x, self._tensor(x))

    def _view(self, x: Node, tensor: Tensor) -> Layer:
        """A layer that reads `x` from DRAM. Words cannot pass the multipliers, so they go round."""
        image = Image.of(x)
        if tensor.element != Element.INT32:
            return Layer(x, tensor, image)
        return Layer(x, None, image, rescale=Stage.of(image.channels, other=1), skip=tensor)

    def _tensor(self, x: Node) -> Tensor:
        if x not in self._stored:
            image, block = Image.of(x), self._config.block
            if (name := self._input_of(x)) is not None:
                depth = min(image.channels, block) if is_bytes(x.range) else block
                self._stored[x] = self._allocate(image, depth, element(x.range))
                self.inputs.append(Port(name, x, image, self._stored[x]))
            elif (layer := self._drafts[x]).only_copies and layer.source:
                self._stored[x] = layer.source
            else:
                self._stored[x] = self._finish(layer)
        return self._stored[x]

    def _blocked(self, x: Node) -> Tensor:
        tensor = self._tensor(x)
        return tensor if tensor.depth == self._config.block else self._plain(x)

    def _plain(self, x: Node) -> Tensor:
        """The tensor as a layer would have written it, through a copy if it lies otherwise."""
        if not self._is_plain(self._tensor(x), Image.of(x)):
            self._stored[x] = self._finish(_annotated(self._copy(x), x, "copy"))
        return self._stored[x]

    def _is_plain(self, tensor: Tensor, image: Image) -> bool:
        in_order = np.array_equal(tensor.slots, np.arange(image.channels))
        adjacent = np.all(np.diff(tensor.planes) == image.pixels * tensor.size)
        return tensor.depth == self._config.block and in_order and bool(adjacent)

    def _allocate(self, image: Image, depth: int, kind: Element) -> Tensor:
        tensor = Tensor((), np.arange(image.channels), depth, kind)
        plane = image.batch * image.height * tensor.pitch(image.width, self._config.block)
        start = self.vectors
        self.vectors += plane * dims.ceil_div(image.channels, depth)
        return replace(tensor, planes=tuple(range(start, self.vectors, plane)))

    def _finish(self, layer: Layer) -> Tensor:
        result = self._allocate(layer.output, self._config.block, element(layer.node.range))
        name = stem = layer.name or layer.node.name or f"layer{len(self.layers)}"
        taken, repeat = {other.name for other in self.layers}, 1
        while name in taken:
            repeat += 1
            name = f"{stem}.{repeat}"
        self.layers.append(replace(layer, result=result, name=name))
        return result


def _unshaped(node: Node) -> Node:
    while isinstance(node.op, ops.Reshape):
        node = node.inputs[0]
    return node


def _retyped(layer: Layer, node: Node) -> Layer:
    """Bytes below 128 may be read either way, and a pad's fill decides which."""
    assert layer.source is not None
    return replace(layer, source=replace(layer.source, element=element(node.range)))


def _staged(layer: Layer, stage: Stage) -> Layer | None:
    """The layer with `stage` after it, if a scaler is free for it or can do both."""
    if is_bytes(stage.levels):
        if layer.rescale and (merged := layer.rescale.clamped_by(stage)):
            return replace(layer, rescale=merged)
        commutes = not layer.rescale and (layer.maximum or layer.pool == POINTWISE)
        if commutes and layer.scale and (merged := layer.scale.clamped_by(stage)):
            return replace(layer, scale=merged)
    if layer.rescale:
        stage = stage.after(layer.rescale)
        if layer.rescale.levels or not stage.fits:
            return None
    if is_bytes(stage.levels) and not (layer.scale or layer.skip) and layer.pool == POINTWISE:
        return replace(layer, scale=stage, rescale=None)
    return replace(layer, rescale=stage)


def _annotated(layer: Layer, node: Node, work: str) -> Layer:
    sources: tuple[Source, ...] = tuple(dict.fromkeys(layer.sources + node.sources))
    own = node.sources[0].name if node.sources else node.name
    return replace(
        layer,
        name=layer.name or (own if work else ""),
        work=layer.work + (work,) * bool(work and (work,) != layer.work[-1:]),
        sources=sources,
    )
