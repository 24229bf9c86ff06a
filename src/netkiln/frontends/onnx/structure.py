"""What an ONNX graph says apart from its operators: its inputs, order and provenance."""

import re
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence

from onnx import GraphProto, ModelProto, NodeProto, SparseTensorProto, TensorProto, ValueInfoProto

from netkiln.frontends.onnx.files import element_type
from netkiln.ir import Dim, DType, Source, TensorType, dims
from netkiln.ir.errors import ModelError
from netkiln.ir.types import INT64

#: The input that a model gains if it draws random numbers.
SEED = "netkiln_seed"
_RANDOM = re.compile("Bernoulli|Multinomial|Random(Normal|Uniform)(Like)?")
_NO_NAME = ("", "?", "None", "none", "unk", "unknown", "*", "-1")
#: The inputs that an operator appends to.
_EXTENDED = {
    "Attention": slice(4, 6),
    "Concat": slice(1),
    "GroupQueryAttention": slice(3, 5),
    "MultiHeadAttention": slice(6, 8),
    "QAttention": slice(8, 9),
}


def check_text(graph: GraphProto, name: str) -> None:
    """Protobuf hands over a string that is not UTF-8 as bytes."""
    texts = [dim.dim_param for x in graph.input for dim in x.type.tensor_type.shape.dim]
    texts += (info.name for info in (*graph.input, *graph.output))
    for node in graph.node:
        texts += (node.name, node.op_type, node.domain, *node.output)
        texts += (entry.value for entry in node.metadata_props if entry.key == "namespace")
    if not all(isinstance(text, str) for text in texts):
        raise ModelError(f"{name} is damaged: it holds a name that is not text")


def initialisers(graph: GraphProto) -> dict[str, TensorProto | SparseTensorProto]:
    sparse = {tensor.values.name: tensor for tensor in graph.sparse_initializer}
    return {**{tensor.name: tensor for tensor in graph.initializer}, **sparse}


def read_inputs(
    graph: GraphProto, declared: Sequence[ValueInfoProto], untied: bool
) -> dict[str, TensorType]:
    """The types of tensors with a rank. Axes of one name share a size, unless `untied`."""
    params = (dim.dim_param for info in declared for dim in info.type.tensor_type.shape.dim)
    names = {text: text for text in params if text.isidentifier() and text not in _NO_NAME}
    types = {info.name: _input_type(info, names, untied) for info in declared}
    past = {size: dims.of(dims.Symbol(size, 0)) for size in _histories(graph, types)}
    return {
        name: x.with_shape(tuple(dims.substitute(dim, past) for dim in x.shape))
        for name, x in types.items()
    }


def seed_input(model: ModelProto) -> dict[str, TensorType]:
    is_random = any(map(_RANDOM.fullmatch, {str(node.op_type) for node in every_node(model)}))
    return {SEED: TensorType(INT64, ())} if is_random else {}


def every_node(model: ModelProto) -> Iterator[NodeProto]:
    """Those of its functions and subgraphs too."""
    return _nested([*model.graph.node, *(n for body in model.functions for n in body.node)])


def _nested(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    for node in nodes:
        yield node
        yield from (inner for graph in subgraphs(node) for inner in graph.node)


def _histories(graph: GraphProto, inputs: Mapping[str, TensorType]) -> Iterator[str]:
    """The open sizes of inputs that the model appends to, as to a cache. These may be 0."""
    symbols = dims.symbols(*(dim for x in inputs.values() for dim in x.shape))
    yield from (symbol.name for symbol in symbols if symbol.name.startswith("past_seq"))
    for node in _nested(graph.node):
        axis = next((a.i for a in node.attribute if a.name == "axis"), -2)
        extended = node.input[_EXTENDED.get(node.op_type, slice(0))]
        for shape in (inputs[name].shape for name in extended if name in inputs):
            if -len(shape) <= axis < len(shape) and (symbol := dims.as_symbol(shape[axis])):
                yield symbol.name


def stored_type(code: int) -> DType:
    """A string is stored as its position in a vocabulary."""
    return INT64 if code == TensorProto.STRING else element_type(code)


def _input_type(info: ValueInfoProto, names: dict[str, str], untied: bool) -> TensorType:
    """`names` maps declared dimensions to the names of their open sizes, and grows."""
    tensor = info.type.tensor_type
    shape: list[Dim] = []
    for axis, dim in enumerate(tensor.shape.dim):
        if dim.HasField("dim_value") and dim.dim_value >= 0:
            shape.append(dim.dim_value)
            continue
        key = f"{info.name}\0{axis}" if untied or dim.dim_param in _NO_NAME else dim.dim_param
        if key not in names:
            name = re.sub(r"\W|^(?=\d)", "_", f"{info.name}_{axis}")
            while name in names.values():
                name += "_"
            names[key] = name
        shape.append(dims.size(names[key]))
    return TensorType(stored_type(tensor.elem_type), tuple(shape))


def subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    """The graphs in a node's attributes, at any depth."""
    nodes = [node]
    while nodes:
        for attribute in nodes.pop().attribute:
            if attribute.type == attribute.GRAPH:
                yield attribute.g
                nodes.extend(attribute.g.node)


def reads(node: NodeProto) -> list[str]:
    """The names that a node needs: its inputs, and what its subgraphs take from outside."""
    graphs = (attribute.g for attribute in node.attribute if attribute.type == attribute.GRAPH)
    return [*node.input, *(name for graph in graphs for name in free_names(graph))]


def free_names(graph: GraphProto) -> list[str]:
    own = {"", *initialisers(graph), *(info.name for info in graph.input)}
    own.update(name for node in graph.node for name in node.output)
    read = [*(name for node in graph.node for name in reads(node)), *(y.name for y in graph.output)]
    return [name for name in dict.fromkeys(read) if name not in own]


def schedule(
    nodes: Sequence[NodeProto], outputs: Iterable[str], given: Container[str]
) -> list[NodeProto]:
    """The nodes that `outputs` need, each after those that it reads."""
    nodes = list(nodes)
    maker: dict[str, int] = {}
    for i, node in enumerate(nodes):
        for name in filter(None, node.output):
            if maker.setdefault(name, i) != i:
                first = source_of(nodes[maker[name]])
                raise ModelError(f"both {first} and {source_of(node)} compute {name!r}")

    def makers(names: Iterable[str], reader: NodeProto | None) -> Iterator[tuple[int, bool]]:
        for name in names:
            if name in maker:
                yield maker[name], False
            elif name not in given:
                who = "the list of outputs" if reader is None else source_of(reader)
                raise ModelError(f"{who} needs the tensor {name!r}, which nothing provides")

    order: list[NodeProto] = []
    finished: dict[int, bool] = {}
    stack = list(makers(outputs, None))[::-1]
    while stack:
        i, expanded = stack.pop()
        node = nodes[i]
        if expanded:
            finished[i] = True
            order.append(node)
        elif i not in finished:
            finished[i] = False
            stack.append((i, True))
            stack.extend(makers([*filter(None, reads(node))][::-1], node))
        elif not finished[i]:
            raise ModelError(f"the graph has a cycle: {source_of(node)} depends on its own result")
    return order


def source_of(node: NodeProto) -> Source:
    name = node.name or next(filter(None, node.output), "")
    scopes = next((entry.value for entry in node.metadata_props if entry.key == "namespace"), "")
    return Source(name, node.op_type, module_path(scopes))


def module_path(namespace: str) -> str:
    """PyTorch writes "path: class" for each enclosing module, and last for the operator itself."""
    modules = namespace.split("/")[:-1]
    return modules[-1].partition(": ")[0] if modules else ""
