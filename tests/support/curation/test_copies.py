import random
from base64 import b64encode

import numpy as np
import pytest
import torch
from helpers import noise_image
from PIL import Image, ImageDraw, ImageFont, ImageOps

from bench.copy_search import make_signatures
from support.curation import copies
from support.curation.copies import Signature, find_copies
from support.curation.image_checks import sketch
from support.images import open_image
from support.readers.scenes import draw_scene

ALIKE = b64encode(np.array([0.6, 0.8], np.float16).tobytes()).decode()  # as all pages of text are to an embedder


def page(texts):
    image = Image.new("RGB", (480, 360), "white")
    for place, text in enumerate(texts):
        corner = (30 + 110 * (place % 4), 20 + 40 * (place // 4))
        ImageDraw.Draw(image).text(corner, text, "black", ImageFont.load_default(16))
    return image


def numbers(seed, count):
    rng = random.Random(seed)
    return [f"{rng.uniform(1000, 9999):.1f}" for _ in range(count)]


def photograph(seed):
    broad = noise_image(8, 6, seed).resize((400, 300))
    fine = noise_image(100, 75, seed).resize((400, 300))
    return Image.blend(broad, fine, 0.2)


KINDS = {
    "table": lambda seed: page(numbers(seed, 32)),
    "one number differs": lambda seed: page(numbers("same", 31) + numbers(seed, 1)),
    "sparse page": lambda seed: page(numbers(seed, 1)),
    "scene": lambda seed: draw_scene(random.Random(seed))[0],
    "photograph": photograph,
}


@pytest.fixture
def search(tmp_path):
    """The original of each copy, among images that are saved without loss and others that are saved as JPEG."""

    def run(lossless, lossy=(), held_out=0):
        signatures = []
        for place, image in enumerate([*lossless, *lossy]):
            path = str(tmp_path / f"{place}.{'png' if place < len(lossless) else 'jpg'}")
            image.save(path, quality=50)
            signatures.append(Signature(path, sketch(open_image(path)), ALIKE))
        return {found.copy: found.original for found in find_copies(signatures, 0.5, held_out)}

    return run


@pytest.mark.parametrize("kind", KINDS)
def test_distinct_images_stay_and_their_copies_go(search, kind):
    images = [KINDS[kind](seed) for seed in range(12)]
    resized = [ImageOps.scale(image, scale) for image, scale in zip(images, (0.8, 1, 1.4))]
    assert search(images, resized) == {12: 0, 13: 1, 14: 2}


@pytest.mark.parametrize("method", [Image.NEAREST, Image.BOX, Image.LANCZOS])
def test_any_way_of_resizing_makes_a_copy(search, method):
    table = KINDS["table"](0)
    assert search([ImageOps.scale(table, 0.6, method), table]) == {1: 0}


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
def test_so_does_resizing_without_smoothing(search, mode):
    table = KINDS["table"](0).convert("L")
    levels = torch.tensor(np.array(table)).float()[None, None]
    small = torch.nn.functional.interpolate(levels, size=(162, 216), mode=mode)
    assert search([table, Image.fromarray(small[0, 0].byte().numpy())]) == {1: 0}


def test_a_light_crop_goes_whichever_comes_first(search):
    first, second = photograph(0), photograph(1)
    crops = [first.crop((30, 10, 380, 300)), first.crop((0, 25, 370, 280))]
    assert search([first, second.crop((20, 15, 380, 285)), second], crops) == {2: 1, 3: 0, 4: 0}


def test_colours_of_one_brightness_differ(search):
    red, green = page(["Sales"]), page(["Sales"])
    red.paste((200, 60, 60), (100, 100, 300, 300))
    green.paste((40, 140, 60), (100, 100, 300, 300))
    assert search([red, green]) == {}


def test_many_copies_all_go_and_held_out_images_are_never_copies(search):
    assert list(search([photograph(0)] * 14, held_out=2)) == list(range(2, 14))


def test_few_pairs_are_opened_in_a_crowd(monkeypatch):
    monkeypatch.setattr("bench.copy_search.POOL", 200)
    monkeypatch.setattr(copies, "CELL_SIZE", 64)
    opened = []
    monkeypatch.setattr(copies, "open_image", lambda image: opened.append(image) or open_image(image))
    signatures, originals = make_signatures(1000)
    assert {found.copy: found.original for found in find_copies(signatures, 0.5)} == originals
    assert len(opened) < 500
