"""A model's declared inputs and outputs, as tensors and `Features`."""

import re
from collections.abc import Container, Sequence
from dataclasses import dataclass

import numpy as np

from netkiln.frontends.coreml.files import Message, enum_name
from netkiln.ir import Dim, Node, Shape, TensorType, conditions, dims
from netkiln.ir.conditions import Condition
from netkiln.ir.errors import ModelError, UnsupportedError
from netkiln.ir.features import Default, Picture
from netkiln.ir.types import FLOAT32, INT32, INT64, DType
from netkiln.ops import build
from netkiln.ops.build import clip
from netkiln.ops.shapes import expect

_COLORS = {"RGB": "RGB", "BGR": "BGR", "GRAYSCALE": "L", "GRAYSCALE_FLOAT16": "L"}
_INTEGERS = {"INT32": INT32, "INT8": np.dtype(np.int8)}
_Limits = tuple[int, int]


@dataclass(frozen=True)
class Declared:
    """An input. Each axis has its least and its greatest size; `usual` is the default shape."""

    name: str
    dtype: DType
    usual: tuple[int, ...]
    limits: tuple[_Limits, ...]
    colors: str = ""
    fill: float | None = None

    def shape(self, taken: set[str]) -> Shape:
        """Open sizes get names that are not yet `taken`."""
        shape: list[Dim] = []
        for axis, (low, high) in enumerate(self.limits):
            name = re.sub(r"\W|^(?=\d)", "_", f"{self.name}_{axis}", flags=re.ASCII)
            while name in taken:
                name += "_"
            taken.add(name)
            shape.append(low if low == high else dims.size(name))
        return tuple(shape)

    def conditions(self, shape: Shape) -> list[Condition]:
        """What the last axes of `shape` must satisfy."""
        reason = f"input {self.name!r} has a range of sizes"
        return [
            conditions.at_most(less, more, reason)
            for dim, (low, high) in zip(reversed(shape), reversed(self.limits), strict=False)
            if low != high
            for less, more in ((low, dim), (dim, high))
        ]

    def picture(self, tensors: Container[str]) -> Picture:
        """`tensors` are the names in the graph."""
        _, height, width = self.limits
        scaled = next((name for name in scaled_names(self.name) if name in tensors), "")
        return Picture(self.colors, (*height, *width), scaled)

    @property
    def default(self) -> Default:
        return Default(self.fill or 0, self.usual)


def scaled_names(image: str) -> tuple[str, str]:
    """What coremltools calls an image after its bias, and before that after its scale."""
    return f"{image}__biased__", f"{image}__scaled__"


def kind_of(feature: Message) -> str:
    return str(feature.type.WhichOneof("Type"))


def colors_of(feature: Message) -> str:
    """Empty, unless the feature is an image."""
    if kind_of(feature) != "imageType":
        return ""
    if (space := enum_name(feature.type.imageType, "colorSpace")) not in _COLORS:
        raise ModelError("the image has no colour space")
    return _COLORS[space]


def declared_input(feature: Message) -> Declared:
    match kind := kind_of(feature):
        case "imageType":
            return _image(feature)
        case "multiArrayType":
            return _array(feature.name, feature.type.multiArrayType, feature.type.isOptional)
        case "stateType":
            return _array(feature.name, feature.type.stateType.arrayType, optional=True)
        case "doubleType" | "int64Type":
            return Declared(
                feature.name, FLOAT32 if kind == "doubleType" else INT64, (1,), ((1, 1),)
            )
    raise UnsupportedError(f"it is a {kind}, but only arrays and images are supported")


def declared_output(feature: Message) -> TensorType:
    """As far as the file says, which for many outputs is nothing."""
    array = feature.type.multiArrayType
    return TensorType(_element_type(array), tuple(max(n, 1) for n in array.shape))


def output(feature: Message, y: Node) -> Node:
    """`y` in the type that `feature` declares. Every float is float32."""
    if colors := colors_of(feature):
        fits = y.rank >= 3 and y.shape[-3] == len(colors)
        expect(fits, f"an image in {colors} needs the axes [{len(colors)}, height, width]", y)
        y = build.cast(y, FLOAT32)
        y = build.reshape(y, y.shape[-3:]) if set(y.shape[:-3]) <= {1} else y
        unbounded = enum_name(feature.type.imageType, "colorSpace") == "GRAYSCALE_FLOAT16"
        return y if unbounded else clip(y, 0, 255)
    if kind_of(feature) == "multiArrayType":
        return build.cast(y, _element_type(feature.type.multiArrayType))
    return y


def _element_type(array: Message) -> DType:
    return _INTEGERS.get(enum_name(array, "dataType"), FLOAT32)


def _image(feature: Message) -> Declared:
    image, colors = feature.type.imageType, colors_of(feature)
    usual = (len(colors), image.height, image.width)
    choices = [(len(colors), size.height, size.width) for size in image.enumeratedSizes.sizes]
    limits = _spanning(choices or [usual])
    if image.HasField("imageSizeRange"):
        ranges = image.imageSizeRange
        limits = (limits[0], _range(ranges.heightRange), _range(ranges.widthRange))
    return _checked(Declared(feature.name, FLOAT32, usual, limits, colors))


def _array(name: str, array: Message, optional: bool) -> Declared:
    choices = [tuple(choice.shape) for choice in array.enumeratedShapes.shapes]
    limits = tuple(map(_range, array.shapeRange.sizeRanges))
    usual = tuple(array.shape) or next(iter(choices), tuple(low for low, _ in limits))
    limits = limits or _spanning([s for s in choices if len(s) == len(usual)] or [usual])
    given = array.WhichOneof("defaultOptionalValue")
    fill = (getattr(array, given) if given else 0) if optional else None
    return _checked(Declared(name, _element_type(array), usual, limits, fill=fill))


def _checked(declared: Declared) -> Declared:
    if not declared.limits or not all(
        0 < low <= high <= dims.LARGEST_SIZE for low, high in declared.limits
    ):
        raise ModelError(f"it has no valid shape, but {list(declared.usual)}")
    return declared


def _range(sizes: Message) -> _Limits:
    high = dims.LARGEST_SIZE if sizes.upperBound < 0 else min(sizes.upperBound, dims.LARGEST_SIZE)
    return max(sizes.lowerBound, 1), high


def _spanning(shapes: Sequence[tuple[int, ...]]) -> tuple[_Limits, ...]:
    return tuple((min(sizes), max(sizes)) for sizes in zip(*shapes, strict=True))
