"""Pictures as people have them, to and from tensors of pixels."""

from os import PathLike
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from netkiln.ir import Array, Dim, Shape
from netkiln.ir.errors import InputError
from netkiln.ir.features import Picture


def is_picture(value: Any) -> bool:
    return isinstance(value, Image.Image | str | PathLike)


def pixels(source: Any, picture: Picture, space: Shape) -> Array:
    """A Pillow image or a file as uint8 `[channels, height, width]`, upright and opaque.

    It is stretched to `space`, whose open sizes keep the picture's own, within their limits.
    """
    image = _opaque(_opened(source)).convert("L" if picture.colors == "L" else "RGB")
    height = _side(image.height, space[0], picture.limits[:2])
    width = _side(image.width, space[1], picture.limits[2:])
    planes: Array = np.atleast_3d(
        np.asarray(image.resize((width, height), Image.Resampling.BILINEAR))
    )
    return planes.transpose(2, 0, 1)[:: -1 if picture.colors == "BGR" else 1]


def image_of(planes: Array, colors: str) -> Image.Image:
    """The inverse of `pixels`."""
    levels = np.clip(np.rint(np.nan_to_num(planes)), 0, 255).astype(np.uint8)
    rows = levels[:: -1 if colors == "BGR" else 1].transpose(1, 2, 0)
    return Image.fromarray(rows[..., 0] if colors == "L" else rows)


def _opened(source: Any) -> Image.Image:
    try:
        if isinstance(source, Image.Image):
            return ImageOps.exif_transpose(source)
        with Image.open(source) as image:
            return ImageOps.exif_transpose(image)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"cannot read the picture {source}: {cause}") from None


def _opaque(image: Image.Image) -> Image.Image:
    """Eight bits a channel, with white behind whatever is transparent."""
    if image.mode.startswith("I;16"):
        return Image.fromarray(np.rint(np.asarray(image) / 257).astype(np.uint8))
    if not image.has_transparency_data:
        return image
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))


def _side(own: int, wanted: Dim, limits: tuple[int, ...]) -> int:
    if isinstance(wanted, int):
        return wanted
    return min(max(own, limits[0]), limits[1]) if limits else own
