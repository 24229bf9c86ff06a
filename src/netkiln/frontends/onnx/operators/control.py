"""If, Loop and Scan.

Each becomes the IR's own branch or loop where its shapes allow. Otherwise its condition or its
number of trips must be known, and its subgraph is imported in line.
"""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from netkiln.frontends import static
from netkiln.frontends.context import Context, size_condition
from netkiln.frontends.layers import control, rearranging
from netkiln.frontends.layers.control import Block
from netkiln.frontends.onnx import packing
from netkiln.frontends.onnx.loop_state import LoopState
from netkiln.frontends.onnx.registry import operator
from netkiln.frontends.onnx.values import Subgraph, Value, parts, rebuilt, tensors
from netkiln.frontends.static import ValueNeededError
from netkiln.ir import Dim, Node, conditions, dims
from netkiln.ir.errors import ModelError, UnsupportedError
from netkiln.ir.types import BOOL, INT64
from netkiln.ops import Constant, build
from netkiln.ops.build import apply
from netkiln.ops.shapes import expect
from netkiln.passes.fold import as_shape, symbolic_value

#: A loop whose shapes change is unrolled: for a few trips by choice, and for more if it must be.
_FEW_TRIPS, _MAX_UNROLLED = 16, 1024
#: A loop that may end early reserves rows for up to this many trips. Past it, trips are counted.
_MAX_RESERVED = 4096


def _scalar(value: Value, context: Context) -> Node:
    (x,) = tensors([value])
    return context.settle(as_shape(build.reshape(x, ())))


@operator("If")
def if_(
    condition: Node, *, then_branch: Subgraph, else_branch: Subgraph, context: Context
) -> Sequence[Value]:
    test = _scalar(condition, context)
    expect(test.dtype == BOOL, "the condition must be bool", test)
    if isinstance(test.op, Constant):
        return (then_branch if test.op.value else else_branch).call([])
    taken: dict[bool, tuple[Block, list[Value]]] = {}
    for truth, branch in ((True, then_branch), (False, else_branch)):
        guesses = len(context.other_guesses)
        try:
            with context.block() as block:
                taken[truth] = block, branch.call([])
        except ModelError as error:
            # A guess within the branch may be at fault, and the importer then tries the other.
            if (not truth and not taken) or len(context.other_guesses) > guesses:
                raise
            problem = f"its {'then' if truth else 'else'} branch cannot run ({error})"
        except ValueNeededError as error:
            raise need if context.can_pin(need := static.needs(test)) else error from None
    if len(taken) == 2:
        outside = set(parts((*then_branch.reads, *else_branch.reads)))
        try:
            return _joined(test, taken[True], taken[False], outside, context)
        except UnsupportedError as error:
            problem = f"{error}, so one build serves one branch"
        if (guess := context.guess(test, problem)) is not None:
            context.inline(taken[guess][0])
            return taken[guess][1]
        possible = [truth for truth in taken if size_condition(test, truth, problem)]
        if not possible:
            raise static.needs(test, f"{problem}. The branch must be known")
        taken = {possible[0]: taken[possible[0]]}
    ((truth, (block, results)),) = taken.items()
    context.assume(test, truth, problem)
    context.inline(block)
    return results


def _joined(
    test: Node,
    then: tuple[Block, list[Value]],
    otherwise: tuple[Block, list[Value]],
    outside: set[Node],
    context: Context,
) -> list[Value]:
    """Where the branches' sizes differ, the size is measured."""
    blocks = then[0], otherwise[0]
    forms = [
        packing.alike(a, b, lambda shape: any(block.varies(shape) for block in blocks))
        for a, b in zip(then[1], otherwise[1], strict=True)
    ]
    pairs = parts(a for a, _ in forms), parts(b for _, b in forms)
    if [(y.dtype, y.rank) for y in pairs[0]] != [(y.dtype, y.rank) for y in pairs[1]]:
        raise UnsupportedError("its branches give results of different ranks or types")
    outputs: tuple[list[Node], list[Node]] = [], []
    counts: tuple[list[Node], list[Node]] = [], []
    padded = []
    for number, (a, b) in enumerate(zip(*pairs, strict=True)):
        for axis, (m, n) in enumerate(zip(a.shape, b.shape, strict=True)):
            if blocks[0].varies((m,)) or blocks[1].varies((n,)):
                # Only the branch knows this size: it pads its result, and tells how much is real.
                room = dims.maximum(_largest(m, blocks[0]), _largest(n, blocks[1]))
                a, b = (rearranging.extend(x, axis, room) for x in (a, b))
                counts[0].append(build.sizes([m], ()))
                counts[1].append(build.sizes([n], ()))
                padded.append((number, axis, room))
            elif m != n:
                either = build.where(test, build.sizes([m], ()), build.sizes([n], ()))
                size = context.measure(either, dims.maximum(m, n))
                a, b = (rearranging.with_size(x, axis, size) for x in (a, b))
        outputs[0].append(a)
        outputs[1].append(b)
    for block, own, more in zip(blocks, outputs, counts, strict=True):
        block.outputs = own + more
    results = control.branch(test, *blocks, outside)
    for (number, axis, room), count in zip(padded, results[len(pairs[0]) :], strict=True):
        results[number] = build.narrow(results[number], axis, 0, context.measure(count, room))
    return rebuilt((a for a, _ in forms), results)


def _largest(dim: Dim, block: Block) -> Dim:
    if block.varies((dim := block.largest(dim),)):
        raise UnsupportedError("a branch gives a result whose size has no bound")
    return dim


@operator("Loop", any_values=True)
def loop(*inputs: Value | None, body: Subgraph, context: Context) -> Sequence[Value]:
    limit, going = (None if x is None else _scalar(x, context) for x in (*inputs, None, None)[:2])
    states = [x for x in inputs[2:] if x is not None]
    if limit is None and going is None:
        raise ModelError("it has neither a number of trips nor a condition, so it never ends")
    trips: Dim = dims.LARGEST_SIZE
    counts = False
    if limit is not None and symbolic_value(limit) is not None:
        trips, counts = dims.minimum(dims.maximum(static.sizes(limit)[0], 0), trips), True

    if trips == 0 or (going is not None and going.op == build.constant(False).op):
        return [*states, *_no_rows(states, body, context)]

    def unrolled(reason: str) -> list[Value]:
        # Two trips are the fewest that show whether the body's own condition is known.
        return _unrolled(
            limit and context.guess_count(limit, 2, reason), going, states, body, context
        )

    if context.unrolls:
        return unrolled("it is unrolled")

    def step(number: Dim, current: Sequence[Value]) -> list[Value]:
        return body.call([build.sizes([number], ()), build.constant(True), *current])

    try:
        carried = LoopState(states, step, None if _is_endless(trips) else trips, context)
        if not carried.keeps_shapes and isinstance(trips, int) and 0 < trips <= _FEW_TRIPS:
            with suppress(ValueNeededError), context.block() as block:
                results = _unrolled(limit, going, states, body, context)
                block.outputs = parts(results)
            if block.outputs:
                context.inline(block)
                return results
        return carried.finish(_rolled(trips, None if counts else limit, going, carried, context))
    except UnsupportedError as error:
        try:
            return unrolled(reason := f"{error}, so it must be unrolled")
        except ValueNeededError as need:
            need.args = (f"{reason}; {need}",)
            raise need if context.can_pin(need) else error from None


def _no_rows(states: list[Value], body: Subgraph, context: Context) -> list[Node]:
    """The stacks of a loop that makes no trip. Its body need not suit the states."""
    with suppress(ModelError, UnsupportedError), context.block() as block:
        made = body.call([context.unknown(INT64, ()), build.constant(True), *states])
        return [
            packing.empty(y.dtype, (0, *(0 if block.varies((n,)) else n for n in y.shape)))
            for y in tensors(made[1 + len(states) :])
        ]
    return [
        packing.empty(y.dtype, (0, *(n if isinstance(n, int) else 0 for n in y.shape)))
        for y in body.declared()[1 + len(states) :]
    ]


def _is_endless(trips: Dim) -> bool:
    """Whether a limit on the trips is too high to plan memory for."""
    return isinstance(trips, int) and trips > _MAX_RESERVED


def _rolled(
    trips: Dim, limit: Node | None, going: Node | None, carried: LoopState, context: Context
) -> list[Node]:
    """`limit` is a number of trips that the data decides."""
    true, states = build.constant(True), carried.start()

    def run(number: Dim, current: Sequence[Node]) -> Block:
        with context.block() as block:
            block.outputs = carried.step(number, current)
        return block

    def counted(number: Dim, current: list[Node]) -> Block:
        block = run(number, current)
        tests.append(_scalar(block.outputs[0], context))
        block.outputs = block.outputs[1:]
        return block

    def conditional(number: Dim, current: list[Node]) -> Block:
        block = run(number, current[2:])
        done = build.sizes([number + 1], ())
        test = true if going is None else build.reshape(block.outputs[0], ())
        block.outputs = [within_limit(test, done), done, *block.outputs[1:]]
        return block

    def within_limit(test: Node, done: Node) -> Node:
        return test if limit is None else apply("and", test, apply("lt", done, limit))

    tests = [going] if going else []
    results = control.loop(trips, states, counted)
    if limit is None and (going is None or all(x.op == true.op for x in tests)):
        return results
    zero = build.constant(0, INT64)
    start = [within_limit(going or true, zero), zero, *states]
    _, done, *results = control.loop(trips, start, conditional, True)
    if len(results) == len(states):
        return results
    if _is_endless(trips):
        # There is no telling how many rows to reserve but by running the loop without them first.
        def without_rows(number: Dim, current: list[Node]) -> Block:
            block = conditional(number, current)
            block.outputs = block.outputs[: len(start)]
            return block

        done = control.loop(trips, start, without_rows, True)[1]
        return control.loop(context.measure(done), states, counted)
    count = context.measure(done, trips)
    return results[: len(states)] + [build.narrow(y, 0, 0, count) for y in results[len(states) :]]


def _unrolled(
    limit: Node | None, going: Node | None, states: list[Value], body: Subgraph, context: Context
) -> list[Value]:
    rows: list[list[Node]] = []
    (trips,) = static.integers(dims.LARGEST_SIZE if limit is None else limit)
    while len(rows) < trips and (going is None or any(static.values(going))):
        if len(rows) == _MAX_UNROLLED:
            raise UnsupportedError(f"its shapes vary over more than {_MAX_UNROLLED} trips")
        test, *made = body.call([build.constant(len(rows), INT64), build.constant(True), *states])
        going = going and _scalar(test, context)
        states = made[: len(states)]
        rows.append(tensors(made[len(states) :]))
    stacks = [rearranging.stack(column, 0) for column in zip(*rows, strict=True)]
    return [*states, *(stacks if rows else _no_rows(states, body, context))]


@operator("Scan", any_values=True)
def scan(
    *inputs: Value | None,
    body: Subgraph,
    num_scan_inputs: int,
    directions: Sequence[int] = (),
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
    opset: int,
    context: Context,
) -> list[Node]:
    if opset < 9 and inputs[0] is not None:
        raise UnsupportedError("the lengths of sequences are not supported")
    operands = tensors([x for x in inputs if x is not None])
    expect(0 < num_scan_inputs <= len(operands), "it lacks a tensor to scan", *operands)
    count = len(operands) - num_scan_inputs

    def scanned(operands: Sequence[Node]) -> list[Node]:
        backward = directions or scan_input_directions
        xs = [_turned(x, i, scan_input_axes, backward) for i, x in enumerate(operands[count:])]
        for x in xs[1:]:
            context.require(conditions.equal(x.shape[0], xs[0].shape[0], "the lengths must agree"))

        def step(trip: Dim, states: list[Node]) -> Block:
            with context.block() as block:
                block.outputs = tensors(body.call([*states, *(_row(x, trip) for x in xs)]))
            return block

        results = control.loop(xs[0].shape[0], operands[:count], step)
        for i, y in enumerate(results[count:]):
            y = _turned(y, i, (), scan_output_directions)
            results[count + i] = build.move_axis(
                y, 0, scan_output_axes[i] if scan_output_axes else 0
            )
        return results

    if opset >= 9:
        return scanned(operands)
    # Opset 8 has a batch axis before all others.
    return control.loop(
        operands[0].shape[0], [], lambda i, _: scanned([_row(x, i) for x in operands])
    )


def _turned(x: Node, number: int, axes: Sequence[int], backward: Sequence[int]) -> Node:
    x = build.move_axis(x, axes[number] if axes else 0, 0)
    return build.flip(x, 0) if backward and backward[number] and x.shape[0] != 0 else x


def _row(x: Node, number: Dim) -> Node:
    if x.shape[0] == 0:
        return build.broadcast(build.constant(np.zeros((), x.dtype)), x.shape[1:])
    return build.reshape(build.narrow(x, 0, number, 1), x.shape[1:])
