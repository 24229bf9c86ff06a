"""Sequences and optionals, which a build takes and gives as plain tensors."""

import re
from collections.abc import Mapping
from itertools import accumulate, pairwise
from typing import Any

from netkiln.ir import Array, TensorType, dims, feeds
from netkiln.ir.features import Container
from netkiln.ir.types import ValueType
from netkiln.runtime.build import Runner


def item_name(sequence: str, number: int) -> str:
    return f"{sequence}[{number}]"


def sequence_name(item: str) -> str:
    """The inverse of `item_name`. Any other name stays as it is."""
    return re.sub(r"\[\d+\]$", "", item)


def flattened(outputs: Mapping[str, Any]) -> dict[str, Array]:
    """A program's outputs as tensors: each item under a name of its own, and no empty optional."""
    tensors: dict[str, Array] = {}
    for name, y in outputs.items():
        if isinstance(y, list):
            tensors |= {item_name(name, i): item for i, item in enumerate(y)}
        elif y is not None:
            tensors[name] = y
    return tensors


def output_types(
    tensors: Mapping[str, TensorType], containers: Mapping[str, Container]
) -> Mapping[str, TensorType]:
    """The model's own outputs, from those of its build."""
    types, owners = dict(tensors), _owners(containers)
    for name, container in containers.items():
        first, *others = (tensors[key] for key in container.tensors)
        shape = list(first.shape[container.kind == "rows" :])
        if container.kind == "pieces":
            shape[container.axis] = dims.size("?")
        differ = container.kind == "items" and any(y.shape != first.shape for y in others)
        is_empty = container.kind == "nothing"
        known = None if differ or is_empty else tuple(shape)
        types[name] = ValueType(first.dtype, known, ("optional" if is_empty else "sequence",))
    return {name: types[name] for name in (owners.get(key, key) for key in tensors)}


def _owners(containers: Mapping[str, Container]) -> dict[str, str]:
    return {tensor: name for name, x in containers.items() for tensor in x.tensors}


class ContainerRunner:
    """A runner that gives a sequence as a list, and an empty optional as None."""

    def __init__(self, plain: Runner, containers: Mapping[str, Container]) -> None:
        self._plain, self._containers, self._owners = plain, containers, _owners(containers)

    @staticmethod
    def around(plain: Runner, containers: Mapping[str, Container]) -> Runner:
        return ContainerRunner(plain, containers) if containers else plain

    def run(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        tensors = self._plain.run(feed)
        values = tensors | {name: _value(x, tensors) for name, x in self._containers.items()}
        return {name: values[name] for name in (self._owners.get(key, key) for key in tensors)}

    def run_many(self, feed: Mapping[str, Any]) -> dict[str, Array]:
        return feeds.run_each(self.run, feed)

    def profile(self, feed: Mapping[str, Any]) -> list[float]:
        return self._plain.profile(feed)


def _value(container: Container, tensors: Mapping[str, Array]) -> list[Array] | None:
    parts = [tensors[name] for name in container.tensors]
    match container.kind:
        case "items":
            return parts
        case "rows":
            return [parts[0][i, ...] for i in range(len(parts[0]))]
        case "pieces":
            cuts, before = accumulate(parts[1].tolist(), initial=0), [slice(None)] * container.axis
            return [parts[0][(*before, slice(*cut))].copy() for cut in pairwise(cuts)]
    return None
