"""The intermediate representation: types, nodes, graphs and the rewrite driver."""

from netkiln.ir.dims import Dim, Expr, Shape
from netkiln.ir.graph import Graph, Nested, walk
from netkiln.ir.node import Measure, Node, Op, Source, base_of
from netkiln.ir.rewrite import Rewriter, Rule, Shared, rewrite
from netkiln.ir.types import Array, DType, Range, TensorType

__all__ = [
    "Array",
    "DType",
    "Dim",
    "Expr",
    "Graph",
    "Measure",
    "Nested",
    "Node",
    "Op",
    "Range",
    "Rewriter",
    "Rule",
    "Shape",
    "Shared",
    "Source",
    "TensorType",
    "base_of",
    "rewrite",
    "walk",
]
