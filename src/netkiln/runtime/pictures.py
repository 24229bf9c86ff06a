"""Pictures as people have them, to and from tensors of pixels."""

import re
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from netkiln.ir import Array, Dim, DType, Shape
from netkiln.ir.dims import ceil_div
from netkiln.ir.errors import InputError
from netkiln.ir.features import Picture
from netkiln.ir.types import is_float

_STEPS_IN_A_BYTE = 65535 // 255
_TIFF_BITS_PER_SAMPLE = 258


def is_picture(value: Any) -> bool:
    return isinstance(value, Image.Image | str | PathLike)


def pixels(
    source: Any, picture: Picture, space: Shape, dtype: DType, any_range: bool = False
) -> Array:
    """A Pillow image or a file as `[channels, height, width]`, upright and opaque.

    It is stretched to `space`, whose open sizes keep the picture's own, within their limits.
    Pixels run from 0 to 255, in float32 if they have fractions that `dtype` can hold. Float and
    32-bit pictures have no fixed range. With `any_range` their numbers are kept as they are.
    """
    takes_bytes = not any_range or dtype.itemsize == 1
    image = _decoded(source, "L" if picture.colors == "L" else "RGB", takes_bytes)
    if image.mode == "F" and not (any_range and is_float(dtype)):
        if not np.isin(values := np.asarray(image), range(256)).all():
            found = f"{source} holds numbers from {values.min():g} to {values.max():g}"
            raise InputError(f"{found}, but the model takes whole pixels from 0 to 255")
    elif image.mode == "I":
        if not is_float(dtype) and dtype.itemsize > 1:
            raise InputError(f"{source} has 16 bits; give the model its {dtype} numbers as .npy")
        image = Image.fromarray(np.asarray(image, np.float32) / _STEPS_IN_A_BYTE)
    height = _side(image.height, space[0], picture.limits[:2])
    width = _side(image.width, space[1], picture.limits[2:])
    rows = np.atleast_3d(np.asarray(image.resize((width, height), Image.Resampling.BILINEAR)))
    rows = np.broadcast_to(rows, (height, width, len(picture.colors)))
    planes: Array = rows.transpose(2, 0, 1)[:: -1 if picture.colors == "BGR" else 1]
    return planes if is_float(dtype) else np.rint(planes).astype(np.uint8)


def image_of(planes: Array, colors: str) -> Image.Image:
    """The inverse of `pixels`."""
    levels = np.clip(np.rint(np.nan_to_num(planes)), 0, 255).astype(np.uint8)
    rows = levels[:: -1 if colors == "BGR" else 1].transpose(1, 2, 0)
    return Image.fromarray(rows[..., 0] if colors == "L" else rows)


def _decoded(source: Any, mode: str, takes_bytes: bool) -> Image.Image:
    try:
        if isinstance(source, Image.Image):
            return _converted(source, mode)
        with Image.open(source) as image:
            # A camera's JPEG (MPO) may carry a preview or a depth map after the picture itself.
            if (count := getattr(image, "n_frames", 1)) > 1 and image.format != "MPO":
                raise InputError(f"{source} has {count} pages or frames; save each as a file")
            if image.format == "PPM" and _has_second_image(image, Path(source).read_bytes()):
                raise InputError(f"{source} holds several images; save each as a file")
            if not takes_bytes and len(image.getbands()) > 1 and _has_16_bits(image):
                raise InputError(
                    f"{source} has several channels of 16 bits, of which Pillow reads only 8; "
                    "give the model its numbers as .npy, or save the picture with 8 bits"
                )
            return _converted(image, mode)
    except (OSError, ValueError, TypeError, SyntaxError, Image.DecompressionBombError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"cannot read the picture {source}: {cause}") from None


def _has_16_bits(image: Any) -> bool:
    """Whether the file does. Pillow has no mode for such colours, so only the header tells."""
    if image.format == "PPM" and image.mode == "RGB":
        codec, _, _, arguments = image.tile[0]
        return bool(codec != "raw" and arguments[-1] > 255)
    if image.format == "TIFF":
        return 16 in image.tag_v2.get(_TIFF_BITS_PER_SAMPLE, ())
    return bool(image.format == "PNG" and ";16" in image.tile[0][3])


def _has_second_image(image: Any, data: bytes) -> bool:
    """Netpbm images may follow one another in a file, and Pillow sees only the first."""
    codec, _, start, _ = image.tile[0]
    if codec == "ppm_plain":
        return b"P" in re.sub(rb"#[^\r\n]*", b"", data[start:])
    bits = {"1": 1, "I": 16, "F": 32, "RGB": 48 if _has_16_bits(image) else 24}.get(image.mode, 8)
    end = start + image.height * ceil_div(image.width * bits, 8)
    return re.match(rb"\s*P[1-7Ff]\s", data[end:]) is not None


def _converted(image: Image.Image, mode: str) -> Image.Image:
    """`image` upright: as "I" if it has 16 bits, as "F" if more, else on white and in `mode`."""
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PPM", "PNG")):
        mode = "I"
    elif image.mode in ("I", "F"):
        mode = "F"
    image = ImageOps.exif_transpose(image)
    if image.has_transparency_data and mode != "I":
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert(mode)


def _side(own: int, wanted: Dim, limits: tuple[int, ...]) -> int:
    if isinstance(wanted, int):
        return wanted
    return min(max(own, limits[0]), limits[1]) if limits else own
