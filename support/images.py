"""Images as a viewer shows them, from a path or from inside a data file."""

import base64
import io
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from support.errors import UserError

MAX_PIXELS = 250_000_000  # above a 200-megapixel photograph
Image.MAX_IMAGE_PIXELS = MAX_PIXELS  # Pillow's own guard would refuse that photograph
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # open_image refuses instead
HEIC_MARKS = (b"ftyphei", b"ftyphev", b"ftypmif1")  # from a file's fifth byte on


class UnreadableImage(UserError):
    pass


@dataclass(frozen=True, slots=True)
class EmbeddedImage:
    """An image that stays in its data file until `read()` fetches its bytes. Equal bytes make equal images."""

    digest: str
    where: str = field(compare=False, repr=False)
    read: Callable[[], bytes] = field(compare=False, repr=False)

    def __str__(self) -> str:
        return f"embedded in {self.where}"


ImageSource = str | EmbeddedImage


def open_image(source: ImageSource) -> Image.Image:
    """The upright RGB image."""
    with _header(source) as image:
        ImageOps.exif_transpose(image, in_place=True)
        return _to_rgb(image)


def image_size(source: ImageSource) -> tuple[int, int]:
    """The width and height as stored, before any EXIF rotation. No pixel is decoded."""
    with _header(source) as image:
        return image.size


def image_bytes(source: ImageSource) -> bytes:
    """The image's file, as it is stored."""
    try:
        return Path(source).read_bytes() if isinstance(source, str) else source.read()
    except Exception as error:  # a data file that has changed can fail in any way
        raise UnreadableImage(f"image {source} cannot be read: {error}") from error


def image_as_text(source: ImageSource, folder: Path) -> str:
    """How a data file in `folder` names the image: a relative path, or a data URI if it is embedded."""
    if isinstance(source, str):
        return os.path.relpath(source, os.path.realpath(folder))
    return "data:;base64," + base64.b64encode(image_bytes(source)).decode()


@contextmanager
def _header(source: ImageSource) -> Iterator[Image.Image]:
    """The image, not yet decoded. Any failure, here or in the caller's block, becomes UnreadableImage."""
    try:
        file = source if isinstance(source, str) else io.BytesIO(source.read())
        with Image.open(file) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError as error:
        raise UnreadableImage(f"image {source} has more than {MAX_PIXELS:,} pixels: scale it down") from error
    except UnidentifiedImageError as error:
        if image_bytes(source).startswith(HEIC_MARKS, 4):
            raise UnreadableImage(f"image {source} is HEIC, which Pillow does not read: convert it to JPEG") from error
        raise UnreadableImage(f"image {source} is not in an image format that Pillow reads") from error
    except Exception as error:  # decoders report damage as anything from OSError to SyntaxError
        raise UnreadableImage(f"image {source} cannot be read: {error}") from error


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # Pillow would clip these to 255, not scale them
        image = _to_8_bits(image)
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert("RGB")


def _to_8_bits(image: Image.Image) -> Image.Image:
    levels = np.asarray(image, dtype=np.float32)
    black, white = _black_and_white(image, levels)
    levels = (levels - black) * (255 / (white - black))
    levels = np.nan_to_num(levels, nan=0, posinf=255, neginf=0)
    return Image.fromarray(levels.round().clip(0, 255).astype(np.uint8))


def _black_and_white(image: Image.Image, levels: np.ndarray) -> tuple[float, float]:
    """The levels that are shown as black and as white."""
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format != "TIFF"):
        return 0, 65535
    # Floats and 32-bit integers have no agreed range. Take a usual one that fits, or else stretch the image's own.
    finite = levels[np.isfinite(levels)]
    if finite.size == 0:
        raise ValueError("none of its pixels is a finite number")
    darkest, brightest = float(finite.min()), float(finite.max())
    for white in (1, 255):
        if darkest >= 0 and brightest <= white:
            return 0, white
    if darkest == brightest:
        return min(darkest, 0), max(brightest, 65535)
    return darkest, brightest
