"""Images as a viewer shows them, from a path or from inside a data file."""

import base64
import io
import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from support.errors import UserError

MAX_PIXELS = 250_000_000  # above a 200-megapixel photograph
Image.MAX_IMAGE_PIXELS = MAX_PIXELS  # Pillow's own guard would refuse that photograph
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # open_image refuses instead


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
_real_folder = lru_cache(maxsize=1024)(os.path.realpath)  # so that two spellings of a path are one image


def open_image(source: ImageSource) -> Image.Image:
    try:
        with Image.open(source if isinstance(source, str) else io.BytesIO(source.read())) as image:
            if image.width * image.height > MAX_PIXELS:  # known from the header, before any decoding
                raise Image.DecompressionBombError
            ImageOps.exif_transpose(image, in_place=True)
            return _to_rgb(image)
    except Image.DecompressionBombError as error:
        raise UnreadableImage(f"image {source} has more than {MAX_PIXELS:,} pixels: scale it down") from error
    except UnidentifiedImageError as error:
        raise UnreadableImage(f"image {source} is not in an image format that Pillow reads") from error
    except Exception as error:  # decoders report damage as anything from OSError to SyntaxError
        raise UnreadableImage(f"image {source} cannot be read: {error}") from error


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # Pillow would clip these to 255, not scale them
        white = 1.0 if image.mode == "F" else 65535
        levels = np.asarray(image, dtype=np.float32) * (255 / white)
        image = Image.fromarray(levels.round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def locate_image(written: str, root: str, must_exist: bool) -> str:
    """The absolute path of an image as a data file names it."""
    if written.startswith(("http://", "https://")):
        raise UserError(f"the image {written} is a URL: download it and give its path")
    folder, name = os.path.split(os.path.join(root, written.removeprefix("file://").replace("\\", "/")))
    path = os.path.join(_real_folder(folder), name)
    if must_exist and not os.path.isfile(path):
        raise UserError(f"the image {written!r} is not at {path}. If the images are elsewhere, set image_root")
    return path


def image_as_text(source: ImageSource, folder: Path) -> str:
    """How a data file in `folder` names the image: a relative path, or a data URI if it is embedded."""
    if isinstance(source, str):
        return os.path.relpath(source, os.path.realpath(folder))
    return "data:;base64," + base64.b64encode(source.read()).decode()
