"""What a model's inputs and outputs mean, beyond their tensor types."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any


@dataclass(frozen=True)
class Picture:
    """A `[channels, height, width]` tensor of pixels from 0 to 255.

    `colors` is "RGB", "BGR" or "L". `limits` are the least and most height, then width, where the
    model leaves them open. `scaled` names the tensor that the model's own scaling makes of it.
    """

    colors: str
    limits: tuple[int, ...] = ()
    scaled: str = ""


@dataclass(frozen=True)
class Default:
    """What an input holds when the caller leaves it out."""

    value: float
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Classifier:
    """The output `label` holds an index into `labels`, and `probabilities` one score for each.

    Either name is empty if the model has no such output.
    """

    label: str
    probabilities: str
    labels: tuple[str, ...] | tuple[int, ...]


@dataclass(frozen=True)
class Features:
    """Graphs and targets compute on plain tensors. These say how callers' values become them.

    `lenient` inputs take any type of number, and extra leading axes of size 1. `rounded` says that
    the file stores weights in fewer than 32 bits, and so only approximates its original. The
    `stackable` inputs may come with sequence and batch axes before their own. An input or output
    in `vocabularies` stands for strings: it holds their positions there, or -1 for any other.
    """

    pictures: Mapping[str, Picture] = field(default_factory=dict)
    defaults: Mapping[str, Default] = field(default_factory=dict)
    lenient: tuple[str, ...] = ()
    classifier: Classifier | None = None
    rounded: bool = False
    stackable: tuple[str, ...] = ()
    vocabularies: Mapping[str, tuple[str, ...]] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return self != PLAIN

    def encode(self) -> dict[str, Any]:
        return asdict(self)

    @staticmethod
    def decode(fields: Mapping[str, Any]) -> Features:
        if not fields:
            return PLAIN
        found = fields["classifier"]
        return Features(
            {
                k: Picture(**p | {"limits": tuple(p["limits"])})
                for k, p in fields["pictures"].items()
            },
            {k: Default(d["value"], tuple(d["shape"])) for k, d in fields["defaults"].items()},
            tuple(fields["lenient"]),
            found and Classifier(found["label"], found["probabilities"], tuple(found["labels"])),
            fields["rounded"],
            tuple(fields.get("stackable", ())),
            {k: tuple(words) for k, words in fields.get("vocabularies", {}).items()},
        )


PLAIN = Features()
