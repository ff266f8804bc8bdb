"""Pictures of any size and colour mode as bytes of one public shape, each by itself."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedpriv import plugins
from fedpriv.config import SCATTERING, Config, is_pretrained
from fedpriv.data.examples import Schema

Shape = tuple[int, int, int]  # channels, height, width

_DEFAULT_SIZE, _PRETRAINED_SIZE = 32, 224
# Pillow knows more, and hands some of them to other programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF")
_MOST_PIXELS = 120_000_000
# A schema that divides by more than this expects bytes.
_LEAST_BYTE_SCALE = 32


def image_shape(config: Config) -> Shape:
    """It comes from the config alone: a size read off the files would let one change the rest."""
    features = config.model.features or SCATTERING
    is_large = features != SCATTERING and not plugins.is_reference(features)
    is_large |= is_pretrained(config.model.name)
    size = config.data.image_size or (_PRETRAINED_SIZE if is_large else _DEFAULT_SIZE)
    height, width = (size, size) if isinstance(size, int) else size
    return 1 if config.data.grayscale else 3, height, width


def shape_taken(schema: Schema) -> Shape | None:
    """The shape to fit pictures to, if the schema's inputs are pictures of bytes."""
    shape = schema.input_shape
    if len(shape) != 3 or shape[0] not in (1, 3):
        return None
    takes_bytes = max(schema.scale, default=0) > _LEAST_BYTE_SCALE
    return (shape[0], shape[1], shape[2]) if takes_bytes else None


def is_picture(cell: object) -> bool:
    return hasattr(cell, "getbands")


def read_picture(path: Path, shape: Shape) -> NDArray[np.uint8] | None:
    """None for a file that is damaged, too large, or no picture."""
    from PIL import Image

    try:
        if not path.is_file():
            return None
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=_FORMATS) as image:
            # A large JPEG is decoded at a fraction of its size, which is many times quicker.
            image.draft(None, (2 * max(shape[1:]),) * 2)
            return fitted(image, shape) if image.width * image.height <= _MOST_PIXELS else None
    except Exception:  # Pillow's decoders raise errors of many types
        return None


def fitted(image: Any, shape: Shape) -> NDArray[np.uint8]:
    """Upright, on white where it is transparent, scaled to cover `shape`, and cut at its centre."""
    from PIL import Image, ImageOps

    channels, height, width = shape
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):  # Pillow would clip these at 255
        top = 1 if image.mode == "F" else 2**16 - 1
        levels = np.nan_to_num(np.asarray(image, np.float32)).clip(0, top) * (255 / top)
        image = Image.fromarray(levels.round().astype(np.uint8))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    image = image.convert("RGB" if channels == 3 else "L")
    if image.size != (width, height):
        image = ImageOps.fit(image, (width, height), Image.Resampling.BICUBIC)
    return channels_first(image)


def channels_first(image: Any) -> NDArray[Any]:
    return np.atleast_3d(image).transpose(2, 0, 1)
