"""What PyTorch's tracer assumed of the inputs' sizes, which ONNX has no way to say.

A model's metadata holds these guards as Python, such as `inputs[0].size()[1] % 2 == 0`, one a line.
They are parsed, and never run.
"""

import ast
import operator
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import reduce

from onnx import ModelProto

from netkiln.ir import Dim, Node, Shape, conditions, dims
from netkiln.ir.conditions import Condition

KEY = "netkiln.guards"

_Binary = Callable[[Dim, Dim], Dim]
_ARITHMETIC: dict[type, _Binary] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}
#: A truth becomes a margin, which is negative if it is false.
_MARGINS: dict[type, _Binary] = {
    ast.LtE: lambda a, b: b - a,
    ast.Lt: lambda a, b: b - a - 1,
    ast.GtE: lambda a, b: a - b,
    ast.Gt: lambda a, b: a - b - 1,
    ast.Eq: lambda a, b: dims.minimum(a - b, b - a),
    ast.NotEq: lambda a, b: dims.maximum(a - b, b - a) - 1,
}
_EXTREMES: dict[str, _Binary] = {"min": dims.minimum, "max": dims.maximum}


def read(model: ModelProto, inputs: Mapping[str, Node]) -> Iterator[Condition]:
    """The guards that are integer arithmetic on sizes. Others are about strides and the like."""
    names = [x.name for x in model.graph.input]
    shapes = [inputs[name].shape if name in inputs else () for name in names]
    for line in (s for x in model.metadata_props if x.key == KEY for s in x.value.splitlines()):
        with suppress(SyntaxError, ValueError, LookupError, RecursionError, ZeroDivisionError):
            margin = _value(ast.parse(line, mode="eval").body, shapes)
            said = re.sub(r"inputs\[(\d+)\]", lambda found: names[int(found[1])], line)
            yield conditions.at_most(0, margin, f"PyTorch exported the model only for {said}")


def _value(tree: ast.expr, shapes: Sequence[Shape]) -> Dim:
    def values(trees: Sequence[ast.expr]) -> list[Dim]:
        return [_value(x, shapes) for x in trees]

    match tree:
        case ast.Constant(int(number)):
            return number
        case ast.UnaryOp(ast.USub() | ast.Not() as op, x):
            return -_value(x, shapes) - isinstance(op, ast.Not)
        case ast.BinOp(a, op, b):
            return _ARITHMETIC[type(op)](*values([a, b]))
        case ast.Compare(a, [op], [b]):
            return _MARGINS[type(op)](*values([a, b]))
        case ast.BoolOp(op, operands):
            return reduce(_EXTREMES["min" if isinstance(op, ast.And) else "max"], values(operands))
        case ast.Call(ast.Name(name), [_, *_] as operands):
            return reduce(_EXTREMES[name], values(operands))
    if not (found := re.fullmatch(r"inputs\[(\d+)\]\.size\(\)\[(\d+)\]", ast.unparse(tree))):
        raise ValueError("it is not a size")
    return shapes[int(found[1])][int(found[2])]
