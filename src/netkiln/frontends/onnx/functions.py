"""Operators defined by a body of other operators: the model's own, and the standard's."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, TypeAlias

import onnx
from onnx import AttributeProto, FunctionProto, NodeProto, OperatorSetIdProto, TypeProto

from netkiln.frontends import static
from netkiln.frontends.onnx.values import AnySequence, Value, parts
from netkiln.ir import Node, dims
from netkiln.ir.errors import ModelError, UnsupportedError
from netkiln.ops import build

#: `onnx.defs.OpSchema`, whose type stubs leave out everything about functions.
OpSchema: TypeAlias = Any


def domain_of(entry: NodeProto | FunctionProto | OperatorSetIdProto) -> str:
    return "" if entry.domain == "ai.onnx" else entry.domain


@lru_cache(maxsize=1024)
def find_schema(domain: str, name: str, opset: int) -> OpSchema | None:
    return onnx.defs.get_schema(name, opset, domain) if onnx.defs.has(name, opset, domain) else None


def check_attributes(schema: OpSchema | None, attributes: Mapping[str, AttributeProto]) -> None:
    declared = schema.attributes if schema is not None and attributes else {}
    for name in attributes.keys() & declared.keys():
        if attributes[name].type != (kind := int(declared[name].type)):
            wanted = AttributeProto.AttributeType.Name(kind).lower()
            raise ModelError(f"the attribute {name!r} must have the type {wanted}")


def has_body(schema: OpSchema | None) -> bool:
    return schema is not None and bool(_versions(schema))


def _versions(schema: OpSchema) -> list[int]:
    return [*schema.function_opset_versions, *schema.context_dependent_function_opset_versions]


def standard_body(
    schema: OpSchema,
    node: NodeProto,
    attributes: Mapping[str, AttributeProto],
    inputs: Sequence[Value | None],
    opset: int,
) -> FunctionProto:
    """The standard's own definition of `node`, with the defaults of its attributes."""
    versions = _versions(schema)
    version = max((v for v in versions if v <= opset), default=min(versions))
    if schema.has_function:
        data = schema.get_function_with_opset_version(version)
    else:
        call = NodeProto(op_type=node.op_type, input=node.input, output=node.output)
        for name, attribute in attributes.items():
            call.attribute.append(attribute)
            call.attribute[-1].name = name
        types = [_type(x).SerializeToString() for x in inputs]
        data = schema.get_context_dependent_function_with_opset_version(
            version, call.SerializeToString(), types
        )
    body: FunctionProto = FunctionProto.FromString(data)
    if not body.node:
        problem = "the standard gives no definition for these operands"
        shapes = [n for x in parts(filter(None, inputs)) for n in x.shape]
        if dims.is_static(shapes):
            raise UnsupportedError(problem)
        raise static.needs(build.sizes(shapes), f"{problem} unless each size is known")
    defaults = (attribute.default_value for attribute in schema.attributes.values())
    body.attribute_proto.extend(default for default in defaults if default.name)
    return body


def _type(x: Value | None) -> TypeProto:
    if isinstance(x, AnySequence):
        item = _type(next(iter(parts([x])), None))
        item.tensor_type.ClearField("shape")
        return onnx.helper.make_sequence_type_proto(item)
    if not isinstance(x, Node):
        return TypeProto()
    shape = [dim if isinstance(dim, int) else str(dim) for dim in x.shape]
    return onnx.helper.make_tensor_type_proto(onnx.helper.np_dtype_to_tensor_dtype(x.dtype), shape)
