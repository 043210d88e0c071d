"""A row's images: paths, which must be found, and embedded images, which stay in their file."""

import base64
import hashlib
import os
import re
import unicodedata
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

from support.errors import UserError
from support.images import EmbeddedImage, ImageSource
from support.readers.fields import IMAGE, NUMBERED_IMAGE, Fields, Renames, named_fields, take
from support.readers.records import Record
from support.readers.values import as_id, as_list

BASE64_START = re.compile(r"data:|/9j/|iVBORw0K|R0lGOD|UklGR")  # a URI, JPEG, PNG, GIF or WebP
MAX_PATH_CHARACTERS = 1023
ABSOLUTE_PATH = re.compile(r"/|[A-Za-z]:/")


def take_images(fields: Fields, record: Record, renames: Renames) -> list[ImageSource]:
    """Paths are still as written."""
    sub_folder = as_id(fields.pop("filepath", ""))  # Karpathy's
    images: list[ImageSource] = []
    for image in _take_stored(fields):
        if isinstance(image, str) and len(image) <= MAX_PATH_CHARACTERS and not BASE64_START.match(image):
            images.append(os.path.join(sub_folder, image) if sub_folder else image)
        else:
            images.append(_embedded(_decode(image), record, renames))
    return images


def _take_stored(fields: Fields) -> list[str | bytes]:
    stored = as_list(take(fields, IMAGE))
    if not stored:
        for name in list(filter(NUMBERED_IMAGE.fullmatch, fields)):  # MMMU's image_1 to image_7
            stored += as_list(fields.pop(name))
    images: list[str | bytes] = []
    for image in stored:
        if image is None or image == "":
            continue
        if isinstance(image, dict):
            image = take(named_fields(image), ("bytes", "image", "path"))
        if isinstance(image, str):
            images.append(image.strip())
        elif isinstance(image, bytes):
            images.append(image)
        else:
            raise UserError(f"the image is {image!r:.60}, not a path or an embedded image")
    return images


def _embedded(content: bytes, record: Record, renames: Renames) -> EmbeddedImage:
    digest = hashlib.sha256(content).hexdigest()
    if record.reread is None:  # a JSON array, whose items cannot be read one by one
        return EmbeddedImage(digest, record.where, partial(bytes, content))
    return EmbeddedImage(digest, record.where, partial(_read_again, record.reread, renames, digest))


def _read_again(reread: Callable[[], Any], renames: Renames, digest: str) -> bytes:
    fields = renames.apply(named_fields(reread()))
    content = _decode(_take_stored(fields)[0])
    if hashlib.sha256(content).hexdigest() != digest:
        raise UserError("the file has changed since it was loaded")
    return content


def _decode(image: str | bytes) -> bytes:
    if isinstance(image, bytes):
        return image
    try:
        return base64.b64decode(image.rpartition(",")[2])
    except ValueError as error:
        raise UserError(f"the embedded image is cut short or is not base64 ({error})") from None


class ImageFinder:
    """Turns the paths that a source writes into absolute ones."""

    def __init__(self, source: str, image_root: str, must_exist: bool) -> None:
        own_folder = source if os.path.isdir(source) else os.path.dirname(source)
        self.root = os.path.abspath(image_root or own_folder)
        self.has_image_root = bool(image_root)
        self.must_exist = must_exist
        self.real_folder = lru_cache(maxsize=1024)(self._real_folder)
        self.moved_from: dict[str, str] = {}

    def find(self, written: str) -> str:
        if written.startswith(("http://", "https://")):
            raise UserError(f"the image {written} is a URL: download it and give its path")
        if "\0" in written:
            raise UserError(f"the image {written!r} is not a path")
        tidy = written.removeprefix("file://").replace("\\", "/")
        path = self._under_root(tidy)
        if not tidy.isascii() and not os.path.isfile(path):
            path = self._respelt(tidy) or path
        if self.has_image_root and ABSOLUTE_PATH.match(tidy) and not os.path.isfile(path):
            path = self._moved(tidy) or path
        if self.must_exist and not os.path.isfile(path):
            raise UserError(f"the image {written!r} is not at {path}. If the images are elsewhere, set image_root")
        return path

    def _under_root(self, path: str) -> str:
        folder, slash, name = path.rpartition("/")
        return self.real_folder(folder + slash) + name

    def _real_folder(self, folder: str) -> str:
        """With a final slash, and without links, so that two spellings of a path are one image."""
        real = os.path.realpath(os.path.join(self.root, folder))
        return os.path.join(real, "")

    def _respelt(self, written: str) -> str:
        """An "é" is one character on most systems, and "e" with an accent in file names from macOS."""
        for form in ("NFC", "NFD"):
            path = self._under_root(unicodedata.normalize(form, written))
            if os.path.isfile(path):
                return path
        return ""

    def _moved(self, absolute: str) -> str:
        """For a path from another machine: the longest end of it that exists under image_root."""
        parts = absolute.split("/")
        for start in range(1, len(parts)):
            path = self._under_root("/".join(parts[start:]))
            if not os.path.isfile(path):
                continue
            other = self.moved_from.setdefault(path, absolute)
            if other != absolute:
                raise UserError(f"under image_root, both {other!r} and {absolute!r} would be {path}")
            return path
        return ""
