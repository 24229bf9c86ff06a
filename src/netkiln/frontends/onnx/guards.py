"""What PyTorch's tracer assumed of the inputs' sizes, which ONNX has no way to say.

A model's metadata holds these guards as Python, such as `inputs[0].size()[1] % 2 == 0`, one a line.
They are parsed, and never run.
"""

import ast
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from fractions import Fraction
from functools import reduce

from onnx import ModelProto

from netkiln.ir import Dim, Node, Shape, conditions, dims
from netkiln.ir.conditions import Condition
from netkiln.ir.errors import UnsupportedError

KEY = "netkiln.guards"

#: A numerator, and a denominator that is positive.
_Ratio = tuple[Dim, Dim]
_LARGEST_DENOMINATOR = 10**6
#: Each takes two numerators and their common denominator. A truth becomes a margin, which is
#: negative if it is false.
_BINARY: dict[type | str, Callable[[Dim, Dim, Dim], _Ratio]] = {
    ast.Add: lambda a, b, d: (a + b, d),
    ast.Sub: lambda a, b, d: (a - b, d),
    ast.Mult: lambda a, b, d: (a * b, d * d),
    ast.Div: lambda a, b, d: (a, b) if dims.bounds(b)[0] >= 0 else (a * b, b * b),
    ast.FloorDiv: lambda a, b, d: (a // b, 1),
    ast.Mod: lambda a, b, d: (a % b, d),
    ast.LtE: lambda a, b, d: (b - a, 1),
    ast.Lt: lambda a, b, d: (b - a - 1, 1),
    ast.GtE: lambda a, b, d: (a - b, 1),
    ast.Gt: lambda a, b, d: (a - b - 1, 1),
    ast.Eq: lambda a, b, d: (dims.minimum(a - b, b - a), 1),
    ast.NotEq: lambda a, b, d: (dims.maximum(a - b, b - a) - 1, 1),
    "min": lambda a, b, d: (dims.minimum(a, b), d),
    "max": lambda a, b, d: (dims.maximum(a, b), d),
}
_UNARY: dict[type | str, Callable[[Dim, Dim], _Ratio]] = {
    ast.USub: lambda n, d: (-n, d),
    ast.Not: lambda n, d: (-n - 1, 1),
    "abs": lambda n, d: (dims.maximum(n, -n), d),
    "math.ceil": lambda n, d: (dims.ceil_div(n, d), 1),
    "math.floor": lambda n, d: (n // d, 1),
    "math.trunc": lambda n, d: (dims.maximum(n, 0) // d - dims.maximum(-n, 0) // d, 1),
    "torch.sym_float": lambda n, d: (n, d),
}


def read(model: ModelProto, inputs: Mapping[str, Node]) -> Iterator[Condition]:
    """The guards on sizes. Others are about strides and the like."""
    names = [x.name for x in model.graph.input]
    shapes = [inputs[name].shape if name in inputs else () for name in names]
    for line in (s for x in model.metadata_props if x.key == KEY for s in x.value.splitlines()):
        if ".size()" not in line or ".stride()" in line:
            continue
        try:
            said = re.sub(r"inputs\[(\d+)\]", lambda found: names[int(found[1])], line)
            margin, _ = _value(ast.parse(line, mode="eval").body, shapes)
        except IndexError:  # The input has been given a value.
            continue
        except (SyntaxError, ValueError, KeyError, ArithmeticError, RecursionError):
            raise UnsupportedError(
                f"PyTorch exported the model only for {line}, which netkiln cannot check: "
                "export it with those sizes fixed"
            ) from None
        yield conditions.at_most(0, margin, f"PyTorch exported the model only for {said}")


def _value(tree: ast.expr, shapes: Sequence[Shape]) -> _Ratio:
    def combined(op: type | str, operands: Sequence[ast.expr]) -> _Ratio:
        values = [_value(x, shapes) for x in operands]
        if len(values) == 1:
            return _UNARY[op](*values[0])
        return reduce(lambda a, b: _BINARY[op](a[0] * b[1], b[0] * a[1], a[1] * b[1]), values)

    match tree:
        case ast.Constant(int(number) | float(number)):
            return Fraction(number).limit_denominator(_LARGEST_DENOMINATOR).as_integer_ratio()
        case ast.UnaryOp(op, x):
            return combined(type(op), [x])
        case ast.BinOp(a, op, b) | ast.Compare(a, [op], [b]):
            return combined(type(op), [a, b])
        case ast.BoolOp(op, operands):
            return combined("min" if isinstance(op, ast.And) else "max", operands)
        case ast.Call(function, [_, *_] as operands):
            return combined(ast.unparse(function), operands)
    if not (found := re.fullmatch(r"inputs\[(\d+)\]\.size\(\)\[(\d+)\]", ast.unparse(tree))):
        raise ValueError("it is not a size")
    return shapes[int(found[1])][int(found[2])], 1
