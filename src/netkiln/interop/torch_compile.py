"""The backend of `torch.compile(module, backend="netkiln")`.

AOTAutograd gives a graph with no mutation, and leaves gradients to PyTorch. The graph's arithmetic
becomes one program. Views of the results stay with PyTorch, so that they alias as they do in eager.
"""

import operator
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from functorch.compile import (
    default_partition,
    make_boxed_func,
    min_cut_rematerialization_partition,
)
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch import config
from torch._functorch._aot_autograd.descriptors import InputMutationAOTOutput
from torch._guards import TracingContext
from torch.export import Dim
from torch.utils._python_dispatch import _disable_current_modes

from netkiln.api.compiler import compile
from netkiln.api.program import Program
from netkiln.driver import targets
from netkiln.frontends import pytorch
from netkiln.frontends.onnx.structure import SEED
from netkiln.interop.fused_layers import unfuse
from netkiln.ir.errors import InputError, LimitError, ModelError, UnsupportedError

#: After this many builds for other weights, the weights become inputs of the program.
_BUILDS_WITH_WEIGHTS = 3
#: The first results may differ from eager's by this share of the largest: far more than rounding.
_FLOAT_ERROR, _HALF_ERROR = 1e-2, 1e-1
_SAVES_ONLY_INPUTS = "netkiln.saves_only_inputs"


def backend(
    module: Any, inputs: Sequence[Any], *, options: Mapping[str, Any] | None = None, mode: str = ""
) -> Any:
    """`options` are `freezing`, `target`, and the target's own. Every `mode` is the same."""
    own = dict(options or {})
    freezing, target = own.pop("freezing", False), own.pop("target", "cpu")
    if target == "cpu":
        own.setdefault("threads", torch.get_num_threads())
    targets.options(target, own)
    unfuse(module)
    for_inference = partial(_for_inference, partial(compile, target=target, **own), freezing)
    return aot_autograd(
        inference_compiler=for_inference,
        partition_fn=_partition,
        fw_compiler=partial(_for_training, for_inference),
        bw_compiler=_eager,
    )(module, inputs)


def _eager(module: Any, inputs: Sequence[Any]) -> Any:
    return make_boxed_func(module.forward)


def _partition(joint: Any, inputs: Any, **options: Any) -> Any:
    """Where it can, the backward pass computes all that it needs from the inputs again.

    The forward pass is then the same as for inference.
    """
    if not _is_repeatable(joint):
        return default_partition(joint, inputs, **options)
    with config.patch(activation_memory_budget=0):
        forward, backward = min_cut_rematerialization_partition(joint, inputs, **options)
    forward.meta[_SAVES_ONLY_INPUTS] = True
    return forward, backward


def _is_repeatable(module: Any) -> bool:
    """Whether a second run finds the same inputs, and must give the same results."""
    operators = {x.target for x in module.graph.nodes if hasattr(x.target, "namespace")}
    # This has the tag of a random operator, though it takes no dropout.
    operators.discard(torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default)
    roles = module.graph.output_node().meta.get("desc", ())
    return not any(isinstance(x, InputMutationAOTOutput) for x in roles) and all(
        x.namespace in ("aten", "prims") and torch.Tag.nondeterministic_seeded not in x.tags
        for x in operators
    )


def _for_training(for_inference: Callable[..., Any], module: Any, inputs: Sequence[Any]) -> Any:
    if module.meta.get(_SAVES_ONLY_INPUTS):
        return for_inference(module, inputs)
    _warn("it is training; for inference, call eval() and run it under torch.no_grad()")
    return _eager(module, inputs)


def _warn(reason: object) -> None:
    warnings.warn(f"netkiln leaves a graph to PyTorch: {reason}", stacklevel=2)


def _for_inference(
    build: Callable[..., Program], freezing: bool, module: Any, inputs: Sequence[Any]
) -> Any:
    arguments = list(module.graph.find_nodes(op="placeholder"))
    _take_sizes_from_tensors(module.graph, arguments)
    (output,) = module.graph.find_nodes(op="output")
    assertions = [x for x in module.graph.nodes if x.op == "call_function" and not x.users]
    results = [x for x in _reached([output, *assertions], _is_arithmetic) if _is_arithmetic(x)]
    if not results:
        return _eager(module, inputs)
    used = set(_reached(results, lambda node: False))
    places = [i for i, x in enumerate(arguments) if x in used]
    operands = [arguments[i] for i in places]
    about = TracingContext.get().fw_metadata
    lasting = {arguments[i] for i in about.static_input_indices}
    lasting -= {arguments[i] for i in about.mutated_inp_runtime_indices}
    weights = [i for i, x in enumerate(operands) if x in lasting and _gains_as_a_constant(x)]
    arithmetic = _Arithmetic(_between(module, operands, results), weights, build, freezing)
    views = _between(module, [*arguments, *results], [output.args[0], assertions]).forward
    return make_boxed_func(lambda *args: views(*args, *arithmetic([args[i] for i in places]))[0])


def _is_arithmetic(node: Any) -> bool:
    """Whether the node makes a new tensor, and not a view or a number."""
    maker = node.args[0] if node.target is operator.getitem else node
    is_view = getattr(maker.target, "is_view", False)
    return node.op == "call_function" and torch.is_tensor(node.meta.get("val")) and not is_view


def _gains_as_a_constant(node: Any) -> bool:
    """A call reads only a few rows of an embedding table, which is less than checking it reads."""
    is_table = all(user.target is torch.ops.aten.embedding.default for user in node.users)
    return not is_table and all(isinstance(size, int) for size in node.meta["val"].shape)


def _take_sizes_from_tensors(graph: Any, arguments: Sequence[Any]) -> None:
    """Dynamo passes each open size as a number, and a program would be built for each value."""
    values = {x: x.meta.get("val") for x in arguments}
    shapes = {x: value.shape for x, value in values.items() if torch.is_tensor(value)}
    axes = {str(n): (x, axis) for x, shape in shapes.items() for axis, n in enumerate(shape)}
    for x, value in values.items():
        if isinstance(value, torch.SymInt) and x.users and str(value) in axes:
            with graph.inserting_after(arguments[-1]):
                size = graph.call_function(torch.ops.aten.sym_size.int, axes[str(value)])
            x.replace_all_uses_with(size, propagate_meta=True)


def _reached(roots: Sequence[Any], stops: Callable[[Any], bool]) -> list[Any]:
    """The nodes that `roots` need, in their graph's order, up to those where it `stops`."""
    found, pending = set(), list(roots)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += () if stops(node) else node.all_input_nodes
    return sorted(found)


def _between(module: Any, inputs: Sequence[Any], outputs: Sequence[Any]) -> Any:
    """A module that computes `outputs`, which may be nested, from `inputs`."""
    graph, roots = fx.Graph(), list[Any]()
    copies = {x: graph.placeholder(x.name) for x in inputs}
    for x, copy in copies.items():
        copy.meta = dict(x.meta)
    fx.node.map_arg(outputs, roots.append)
    for node in _reached(roots, copies.__contains__):
        if node not in copies:
            copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(fx.node.map_arg(outputs, copies.__getitem__)))
    return fx.GraphModule(module, graph)


@dataclass(frozen=True)
class _Copy:
    """A weight as it was built in. A write through `.data` or NumPy shows only in its bytes."""

    data: bytes

    @staticmethod
    def of(weight: Any) -> "_Copy":
        return _Copy(pytorch.as_array(weight).tobytes())

    def matches(self, weight: Any) -> bool:
        # This is one `memcmp`, with no copy.
        return self.data.startswith(pytorch.as_array(weight.contiguous()))  # type: ignore[arg-type]


@dataclass(frozen=True)
class _Stamp:
    """A weight's address and count of changes. While its `storage` is held, no other has that."""

    storage: Any
    stamp: tuple[int, int]

    @staticmethod
    def of(weight: Any) -> "_Stamp":
        return _Stamp(weight.untyped_storage(), _stamp(weight))

    def matches(self, weight: Any) -> bool:
        return not weight.is_inference() and _stamp(weight) == self.stamp


def _stamp(weight: Any) -> tuple[int, int]:
    return weight.data_ptr(), weight._version


def _remembered(weight: Any, freezing: bool) -> _Copy | _Stamp:
    """Nothing counts the changes to an inference tensor, or to batch norm's running statistics."""
    is_counted = weight.ndim > 1 and not weight.is_inference()
    return (_Stamp if freezing and is_counted else _Copy).of(weight)


@dataclass(frozen=True)
class _Build:
    """`inputs` and `weights` give the place of each among the graph's arguments."""

    program: Program
    inputs: Mapping[str, int]
    weights: Mapping[int, _Copy | _Stamp]


class _Arithmetic:
    """A graph of tensors, which is built at its first call, and again when its weights change."""

    def __init__(
        self, module: Any, weights: Sequence[int], build: Callable[..., Program], freezing: bool
    ) -> None:
        self._module, self._weights, self._compile = module, weights, build
        self._remember = partial(_remembered, freezing=freezing)
        (output,) = module.graph.find_nodes(op="output")
        self._orders = [_memory_order(y.meta["val"]) for y in output.args[0]]
        self._model: Any = None
        self._built: _Build | None = None
        self._builds, self._is_refused = 0, False

    def __call__(self, args: Sequence[Any]) -> Sequence[Any]:
        built = self._built
        try:
            if built and all(x.matches(args[i]) for i, x in built.weights.items()):
                return self._run(built, args)
            if not self._is_refused:
                return self._first_call(args)
        except InputError as error:  # PyTorch has its own error for this, or else a result.
            results: Sequence[Any] = self._module(*args)
            _warn(error)
            return results
        except (ModelError, UnsupportedError, LimitError) as error:
            self._built, self._is_refused = None, True
            _warn(error)
        return list(self._module(*args))

    def _first_call(self, args: Sequence[Any]) -> Sequence[Any]:
        self._model = self._model or self._export(args)
        names = [x.name for x in self._model.graph.input]
        weights = self._weights if self._builds < _BUILDS_WITH_WEIGHTS else ()
        values = {names[i]: pytorch.as_array(args[i]) for i in weights}
        program = self._compile(self._model, values=values)
        if SEED in program.inputs:
            raise UnsupportedError("it draws random numbers")
        inputs = {name: i for i, name in enumerate(names) if name not in values}
        built = _Build(program, inputs, {i: self._remember(args[i]) for i in weights})
        results = self._run(built, args)
        if not all(map(_agree, results, self._module(*args))):
            raise UnsupportedError("its export to ONNX gives other results than PyTorch does")
        self._built, self._builds = built, self._builds + 1
        return results

    def _export(self, args: Sequence[Any]) -> Any:
        for node in self._module.graph.nodes:
            if "as_strided" in str(node.target):
                raise UnsupportedError(f"{node.target} depends on how tensors lie in memory")
            if torch.is_tensor(x := node.meta.get("val")) and not _is_plain(x):
                raise UnsupportedError(f"it holds a {x.layout} tensor of {x.dtype} on {x.device}")
        values = [x.meta["val"] for x in self._module.graph.find_nodes(op="placeholder")]
        example = [x.detach() if torch.is_tensor(x) else x for x in args]
        sizes = tuple(map(_open_sizes, values))
        with _disable_current_modes():  # AOTAutograd watches a graph's first call through a mode.
            return pytorch.convert(self._module.eval(), example, "it", dynamic_shapes=sizes)

    def _run(self, built: _Build, args: Sequence[Any]) -> list[Any]:
        feed = {
            name: pytorch.as_array(x) if torch.is_tensor(x := args[i]) else np.asarray(x)
            for name, i in built.inputs.items()
        }
        results = map(pytorch.as_tensor, built.program.run(feed).values())
        return [
            torch.empty_permuted(y.shape, order, dtype=y.dtype).copy_(y) if order else y
            for y, order in zip(results, self._orders, strict=True)
        ]


def _is_plain(x: Any) -> bool:
    return x.device.type == "cpu" and x.layout == torch.strided and not x.is_complex()


def _open_sizes(value: Any) -> Any:
    if not torch.is_tensor(value):
        return Dim.DYNAMIC
    return {axis: Dim.AUTO for axis, n in enumerate(value.shape) if not isinstance(n, int)}


def _memory_order(tensor: Any) -> list[int] | None:
    """The axes from the outermost to the innermost, unless that is their own order."""
    strides = [n if isinstance(n, int) else n.node.hint or np.inf for n in tensor.stride()]
    order = sorted(range(tensor.ndim), key=lambda axis: -strides[axis])
    return None if order == sorted(order) else order


def _agree(ours: Any, theirs: Any) -> bool:
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        return False
    if not (theirs.is_floating_point() and theirs.numel()):
        return bool(torch.equal(ours, theirs))
    share = _HALF_ERROR if theirs.itemsize < 4 else _FLOAT_ERROR
    largest = float(theirs.nan_to_num(0, 0, 0).abs().max())
    return bool(torch.allclose(ours, theirs, 0, share * largest, equal_nan=True))
