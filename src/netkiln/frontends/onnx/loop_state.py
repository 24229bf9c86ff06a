"""The states of a loop, as the tensors of fixed shape that the IR's loop carries.

The body is tried with a size of its own for each axis that changes, until no more do. A tensor that
is only appended to becomes the loop's stacked rows. Any other that changes its shape is padded to
the most that it can need, and travels with its real sizes.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from netkiln.frontends.context import Context
from netkiln.frontends.layers.control import Block
from netkiln.frontends.layers.rearranging import extend
from netkiln.frontends.onnx import packing
from netkiln.frontends.onnx.values import Rows, Value, parts, rebuilt, tensors
from netkiln.ir import Dim, Expr, Node, Shape, dims, walk
from netkiln.ir.errors import UnsupportedError
from netkiln.ir.sizes import CAPACITY, largest
from netkiln.ops import Concat, build
from netkiln.ops.shapes import expect, replaced

#: From a trip's number and the states: whether to go on, the next states, and a row of each stack.
Step: TypeAlias = Callable[[Dim, Sequence[Value]], list[Value]]
#: The number of one of the states' tensors, and one of its axes.
_Axis: TypeAlias = tuple[int, int]


@dataclass(frozen=True)
class _Trial:
    """One trip, from tensors that have the open `sizes`. The block's outputs are the next ones."""

    counter: Expr
    sizes: dict[_Axis, Expr]
    before: list[Node]
    block: Block
    others: list[Node]

    def varies(self, shape: Shape) -> bool:
        own = dims.symbols(self.counter, *self.sizes.values())
        return self.block.varies(shape) or not own.isdisjoint(dims.symbols(*shape))

    def changed(self) -> set[_Axis]:
        """Unrelated sizes, such as two inputs' batch sizes, are taken to be equal, and checked."""
        found = set(self.sizes)
        for number, (x, y) in enumerate(zip(self.before, self.block.outputs, strict=True)):
            if (x.dtype, x.rank) != (y.dtype, y.rank):
                raise UnsupportedError(f"a tensor of {x.type} turns into {y.type}")
            for axis, (a, b) in enumerate(zip(x.shape, y.shape, strict=True)):
                if a != b and (self.varies((b,)) or dims.at_most(a, b) or dims.at_most(b, a)):
                    found.add((number, axis))
        return found

    def only_appends(self, number: int, axis: int) -> bool:
        """Whether each trip adds a piece of one shape to a tensor, and never looks at it."""
        x, outputs, added = self.before[number], list(self.block.outputs), list[Node]()
        y = outputs.pop(number)
        while y.op == Concat(axis):
            y, *rest = y.inputs
            added += rest
        if y is not x or any(self.varies(piece.shape) for piece in added):
            return False
        nodes = walk([*(m.node for m in self.block.measures), *outputs, *self.others, *added])
        limits = (side for c in self.block.conditions for side in (c.left, c.right))
        named = {s.name for s in dims.symbols(*limits)}.union(*(n.op.size_names for n in nodes))
        return x not in nodes and str(self.sizes[number, axis]) not in named

    def room(self, key: _Axis, first: Dim, trips: Dim | None) -> Dim:
        """The most that a size which starts as `first` can become."""
        own, new = self.sizes[key], self.block.largest(self.block.outputs[key[0]].shape[key[1]])
        if dims.at_most(new, own):
            return first
        if trips is not None:
            new = largest(new, {str(self.counter): trips})
            if not self.varies((new - own,)):
                return first + trips * dims.maximum(new - own, 0)
        return dims.of(CAPACITY) if self.varies((new,)) else dims.maximum(first, new)

    def expect_no_broadcast(self, start: Sequence[Node]) -> None:
        """An open size never broadcasts, so one that starts as 1 must not be asked to."""
        ones = {size for (i, axis), size in self.sizes.items() if start[i].shape[axis] == 1}
        for node in walk([*self.block.roots, *self.others]) if ones else ():
            if any(c.exact and ones & {c.left, c.right} for c in node.conditions):
                raise UnsupportedError("a tensor is broadcast to another shape on the first trip")


class LoopState:
    """`start` and `step` make a loop over tensors of fixed shape; `finish` reads its results."""

    def __init__(
        self, states: Sequence[Value], step: Step, trips: Dim | None, context: Context
    ) -> None:
        self._step, self._context, self._states = step, context, list(states)
        trial = self._try(set())
        while (changed := trial.changed()) != set(trial.sizes):
            trial = self._try(changed)
        first = parts(self._states)
        trial.expect_no_broadcast(first)
        axes = {i: [axis for j, axis in changed if j == i] for i, _ in sorted(changed)}
        #: The tensors that are stacked instead of carried, each with the axis that it grows on.
        self._appended = {
            i: axis for i, (axis, *more) in axes.items() if not more and trial.only_appends(i, axis)
        }
        self._rooms = {
            (i, axis): trial.room((i, axis), first[i].shape[axis], trips)
            for i, axis in sorted(changed)
            if i not in self._appended
        }
        self.keeps_shapes = not changed

    def _try(self, changing: set[_Axis]) -> _Trial:
        """If the sequences among the states must take another form, it starts anew with that."""
        context, start = self._context, parts(self._states)
        counter, sizes = context.unknown_size(), {key: context.unknown_size() for key in changing}
        before = [
            context.unknown(x.dtype, [sizes.get((i, axis), n) for axis, n in enumerate(x.shape)])
            for i, x in enumerate(start)
        ]
        with context.block() as block:
            made = self._step(counter, rebuilt(self._states, before))
        expect(len(made) > len(self._states), "its body gives too few results", *start)
        test, *after = made[: 1 + len(self._states)]
        trial = _Trial(counter, sizes, before, block, tensors([test, *made[1 + len(after) :]]))
        pairs = [packing.alike(*x, trial.varies) for x in zip(self._states, after, strict=True)]
        states = [old for old, _ in pairs]
        if list(map(type, states)) != list(map(type, self._states)):
            self._states = states
            return self._try(set())
        block.outputs = parts(new for _, new in pairs)
        return trial

    def start(self) -> list[Node]:
        return self._padded(parts(self._states))

    def step(self, number: Dim, carried: Sequence[Node]) -> list[Node]:
        current = self._trimmed(carried)
        for i, axis in self._appended.items():
            current[i] = packing.empty(current[i].dtype, replaced(current[i].shape, axis, 0))
        test, *made = self._step(number, rebuilt(self._states, current))
        after = parts(packing.alike(*pair)[1] for pair in zip(self._states, made, strict=False))
        added = (after[i] for i in self._appended)
        return tensors([test, *self._padded(after), *added, *made[len(self._states) :]])

    def finish(self, results: Sequence[Node]) -> list[Value]:
        count = len(parts(self._states)) - len(self._appended) + len(self._rooms)
        last, stacks = self._trimmed(results[:count]), results[count:]
        for (i, axis), stack in zip(self._appended.items(), stacks, strict=False):
            added = packing.joined(Rows(stack), axis)
            last[i] = build.concat([last[i], added], axis) if last[i].shape[axis] != 0 else added
        return [*rebuilt(self._states, last), *stacks[len(self._appended) :]]

    def _padded(self, real: Sequence[Node]) -> list[Node]:
        """The tensors that are carried, and then their real sizes."""
        padded, sizes = list(real), []
        for (i, axis), room in self._rooms.items():
            sizes.append(build.sizes([padded[i].shape[axis]], ()))
            if room == dims.of(CAPACITY):
                padded[i] = self._context.within_capacity(padded[i], axis)
            padded[i] = extend(padded[i], axis, room)
        return [x for i, x in enumerate(padded) if i not in self._appended] + sizes

    def _trimmed(self, carried: Sequence[Node]) -> list[Node]:
        """The inverse of `_padded`. A tensor that is not carried is as it starts."""
        supply, start = iter(carried), parts(self._states)
        real = [x if i in self._appended else next(supply) for i, x in enumerate(start)]
        for ((i, axis), room), size in zip(self._rooms.items(), supply, strict=True):
            real[i] = build.narrow(real[i], axis, 0, self._context.measure(size, room))
        return real
