"""PyTorch modules, exported programs and .pt2 files, turned into ONNX by PyTorch's own exporter."""

import copy
import inspect
import logging
import re
import threading
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import astuple
from pathlib import Path
from typing import Any
from zipfile import is_zipfile

import ml_dtypes
import numpy as np
from onnx import ModelProto

from netkiln.frontends.onnx import guards
from netkiln.frontends.onnx.structure import module_path
from netkiln.ir import Array
from netkiln.ir.errors import Error, ModelError, OptionError, UnsupportedError

try:
    import onnx_ir
    import torch
    from onnx_ir.passes.common import NameFixPass
    from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind
    from torch.utils import _pytree as pytree

    from netkiln.frontends.pytorch import corrections
except ImportError as error:
    raise UnsupportedError(
        f"PyTorch models need the package {error.name}: pip install 'netkiln[torch]'"
    ) from None

#: netkiln folds constants itself, and the exporter's optimiser drops guards such as `x + 1e-9`.
_EXPORT = {
    "dynamo": True,
    "optimize": False,
    "verbose": False,
    "custom_translation_table": corrections.TABLE,
}
_PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul", "GRU", "LSTM", "RNN")
_ONE_EXPORT_AT_A_TIME = threading.RLock()


def export(model: Any, example: Any) -> ModelProto:
    """A module in evaluation mode, at the shapes of `example`; or an `ExportedProgram`."""
    if not isinstance(model, torch.nn.Module):
        return convert(model)
    if example is None:
        raise OptionError(
            f"{type(model).__name__} is a PyTorch module: give its inputs, as in example=(x,)"
        )
    args, kwargs = _arguments(model, example)
    if not any(map(_is_brevitas, model.modules())):
        return convert(_copy(model), (*args, kwargs))

    from brevitas.export import export_qonnx

    _, outputs = run(model, example)
    module = _copy(model)
    with _calling_pytorch(f"Brevitas cannot export {type(model).__name__}"):
        call = inspect.signature(module.forward).bind(*args, **kwargs)
        given = (*call.args, call.kwargs) if call.kwargs else call.args
        proto = export_qonnx(module, given, **_EXPORT)
    return _named(onnx_ir.from_proto(proto), list(outputs))


def load(path: Path) -> ModelProto:
    """The program that `torch.export.save` wrote."""
    if not is_zipfile(path):
        problem = "is not a file from torch.export.save" if path.exists() else "does not exist"
        raise ModelError(f"{path} {problem}")
    with _calling_pytorch(f"torch.export.load cannot read {path}"), path.open("rb") as file:
        program = torch.export.load(file)
    # With an example, the exporter would test the guards on sizes that loading has made up.
    program.example_inputs = None
    return convert(program, name=str(path))


def convert(model: Any, args: Sequence[Any] = (), name: str = "", **options: Any) -> ModelProto:
    """As for `torch.onnx.export`, where a dictionary at the end of `args` holds keywords."""
    name = name or type(model).__name__
    with _calling_pytorch(f"PyTorch cannot export {name}"):
        exported = torch.onnx.export(model, tuple(args), **_EXPORT, **options)
    program = exported.exported_program
    signature = program.graph_signature
    if changed := [*signature.buffers_to_mutate.values(), *signature.parameters_to_mutate.values()]:
        raise UnsupportedError(
            f"{name} changes {changed[0]!r} as it runs: export it in evaluation mode, and have it "
            "take any state as an input and return the next one"
        )
    results = [y.arg for y in signature.output_specs if y.kind == OutputKind.USER_OUTPUT]
    outputs = _by_name(pytree.tree_unflatten(results, program.call_spec.out_spec))
    names = [key for key, y in outputs.items() if not isinstance(y, ConstantArgument)]
    if isinstance(model, torch.export.ExportedProgram):
        assumed = _guards(model, [x.name for x in exported.model.graph.inputs])
        exported.model.metadata_props[guards.KEY] = "\n".join(assumed)
    return _named(exported.model, names)


def _guards(program: Any, inputs: Sequence[str]) -> list[str]:
    """The tracer took one side of each test of an open size. It takes no size to be 0 or 1, which
    rarely matters, and would rule out a batch of one."""
    specs = [x.arg for x in program.graph_signature.input_specs if x.kind == InputKind.USER_INPUT]
    args, kwargs = pytree.tree_unflatten(specs, program.call_spec.in_spec)
    parameters = program.module_call_graph[0].signature.forward_arg_names or ()
    values = {x.name: x.meta["val"] for x in program.graph.find_nodes(op="placeholder")}
    found = [x for x in program._guards_code if not re.fullmatch(r"[^%]* != [01]", x)]
    given = dict(zip(parameters, args, strict=False)) | kwargs
    for path, x in pytree.tree_leaves_with_path(given):
        if x.name not in inputs or not torch.is_tensor(values[x.name]):
            continue
        own, source = f"inputs[{inputs.index(x.name)}]", f"L{pytree.keystr(path)}"
        starred = re.sub(r"^L\['(\w+)_(\d+)'\]", r"L['\1'][\2]", source)
        for spelling in (source, starred, f"L['flat_args'][{specs.index(x)}]"):
            found = [guard.replace(spelling, own) for guard in found]
        for axis, size in enumerate(values[x.name].shape):
            if not isinstance(size, int) and (
                span := program.range_constraints.get(size.node.expr)
            ):
                found += [f"{own}.size()[{axis}] >= {span.lower}"] * bool(span.lower > 2)
                found += [f"{own}.size()[{axis}] <= {span.upper}"] * span.upper.is_Integer
    return found


def run(module: Any, example: Any) -> tuple[list[Array], dict[str, Array]]:
    """The inputs of the module's export, and its outputs as PyTorch computes them."""
    given, (args, kwargs) = _arguments(module, example), _arguments(module, example)
    own = _copy(module)
    failure = f"{type(module).__name__} fails on the example"
    with _calling_pytorch(failure), _as_written():
        result = own(*args, **kwargs)
    # Brevitas gives a quantised tensor as a tuple of its value, its scale and more.
    result = pytree.tree_map(
        lambda y: y.value if _is_brevitas(y) else y, result, is_leaf=_is_brevitas
    )
    inputs = [as_array(x) for x in pytree.tree_leaves(given) if torch.is_tensor(x)]
    return inputs, {k: as_array(y) for k, y in _by_name(result).items() if torch.is_tensor(y)}


def as_array(tensor: Any) -> Array:
    """A view of the tensor. Unlike `Tensor.numpy`, this leaves it resizable."""
    if tensor.dtype == torch.bfloat16:
        return np.asarray(as_array(tensor.detach().view(torch.int16)).view(ml_dtypes.bfloat16))
    return np.from_dlpack(tensor.detach().resolve_neg())


def as_tensor(array: Array) -> Any:
    if array.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def _is_brevitas(value: Any) -> bool:
    return type(value).__module__.startswith("brevitas.")


def _arguments(module: Any, example: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A copy of `example`, which a module may change in place, as a call's arguments.

    Keywords come in the order of `forward`'s parameters, as calls by position expect.
    """
    if isinstance(example, Mapping):
        parameters = inspect.signature(getattr(module, "_orig_mod", module).forward).parameters
        given: Any = (), {k: example[k] for k in (*parameters, *example) if k in example}
    else:
        given = tuple(example) if isinstance(example, tuple | list) else (example,), {}
    given = pytree.tree_map_only(np.ndarray, lambda x: as_tensor(x.copy()), given)
    args, kwargs = pytree.tree_map_only(torch.Tensor, lambda x: x.detach().cpu().clone(), given)
    return args, kwargs


def _copy(module: Any) -> Any:
    """Running and exporting change a module, so they get a copy."""
    module = getattr(module, "_orig_mod", module)  # What `torch.compile` wrapped.
    held = (x for part in module.modules() for x in vars(part).values() if torch.is_tensor(x))
    # `deepcopy` refuses tensors that autograd computed, such as the weight under `weight_norm`.
    computed = {id(x): x.detach().clone() for x in held if not x.is_leaf}
    with _calling_pytorch(
        f"{type(module).__name__} cannot be copied, so give torch.export's result"
    ):
        return copy.deepcopy(module, computed).cpu().eval()


@contextmanager
def _calling_pytorch(failure: str) -> Iterator[None]:
    """PyTorch is silent and in its usual modes, and its exception is cut to the first cause."""
    before = logging.root.manager.disable
    with _ONE_EXPORT_AT_A_TIME, warnings.catch_warnings(action="ignore"):
        logging.disable(logging.WARNING)
        try:
            with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
                yield
        except (Error, MemoryError):
            raise
        except Exception as error:
            cause: BaseException = error
            while cause.__cause__:
                cause = cause.__cause__
            reason = str(cause).strip().partition("\n")[0] or type(cause).__name__
            raise ModelError(f"{failure}: {reason}") from error
        finally:
            logging.disable(before)


@contextmanager
def _as_written() -> Iterator[None]:
    """Nothing is compiled, and `nn.TransformerEncoder` takes no shortcut that zeroes padding."""
    before = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with torch.compiler.set_stance("force_eager"):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(before)


def _by_name(result: Any) -> dict[str, Any]:
    """What a module returns, named `output`, `output_0` and so on, or by its keys."""
    named: dict[str, Any] = {}
    for path, leaf in pytree.tree_flatten_with_path(result)[0]:
        name = "_".join(str(*astuple(step)) for step in path)
        name = f"output_{name}".rstrip("_") if re.match(r"\d|$", name) else name
        while name in named:
            name += "_"
        named[name] = leaf
    return named


def _named(model: Any, outputs: Sequence[str]) -> ModelProto:
    """The model with these names on its outputs, and with module paths on its nodes."""
    graph, layers = model.graph, defaultdict(list)
    for node in graph.all_nodes():
        path = module_path(node.metadata_props.get("namespace", ""))
        layers[path.removesuffix(".export_handler")].append(node)
        node.metadata_props.clear()
    for path, nodes in layers.items():
        main = next((node for node in nodes if node.op_type in _PRODUCTS), nodes[-1])
        for node in nodes:
            node.name = path if path and node is main else f"{path}/{node.op_type}".lstrip("/")
    for i, (y, name) in enumerate(zip(list(graph.outputs), outputs, strict=True)):
        graph.outputs[i] = result = onnx_ir.Value(name=name, type=y.type, shape=y.shape)
        graph.append(onnx_ir.node("Identity", [y], outputs=[result], name=f"{name}/Identity"))
    proto: ModelProto = onnx_ir.to_proto(NameFixPass()(model).model)
    return proto
