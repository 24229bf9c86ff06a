"""Top-k: each element has a thread, which counts those of its row that come before it."""

from netkiln.codegen import c, indices
from netkiln.codegen.nest import loops_over
from netkiln.codegen.scalar import Block, Frame
from netkiln.ops import TopK
from netkiln.ops.shapes import replaced
from netkiln.targets.cuda import code as cuda
from netkiln.targets.cuda.code import Code, statements


def code(frame: Frame) -> Code:
    (x,), op = frame.anchor.inputs, frame.anchor.op
    assert isinstance(op, TopK)
    (loops, index), count = loops_over("i", x.shape), x.shape[op.axis]
    load, finish = Block(frame), Block(frame)
    value = load.value(x, replaced(index, op.axis, indices.variable("at", count)))
    load.lines.append((f"return {value};",))
    finish.store(replaced(index, op.axis, indices.variable("rank", op.count)), "own")
    body = cuda.render(
        "ranks.cu.j2",
        type=c.ctype(x.dtype),
        load=statements(frame, load.lines),
        finish=statements(frame, finish.lines),
        own=frame.text(index[op.axis]),
        count=frame.text(count),
        wanted=frame.text(op.count),
        largest=op.largest,
    )
    return Code("topk", (cuda.one_a_thread(frame, [(loops, body)]),))
