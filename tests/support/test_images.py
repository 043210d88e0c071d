import numpy as np
import pytest
from PIL import ExifTags, Image

from support import images
from support.images import UnreadableImage, open_image


def reopen(image, path, **options):
    image.save(path, **options)
    opened = open_image(str(path))
    assert opened.mode == "RGB"
    return opened


@pytest.mark.parametrize(
    ("mode", "colour", "suffix", "shown"),
    [
        ("RGB", (10, 20, 30), "png", (10, 20, 30)),
        ("L", 77, "png", (77, 77, 77)),
        ("1", 1, "png", (255, 255, 255)),
        ("RGBA", (0, 0, 0, 0), "png", (255, 255, 255)),
        ("RGBA", (255, 0, 0, 128), "png", (255, 127, 127)),
        ("LA", (0, 0), "png", (255, 255, 255)),
        ("CMYK", (0, 255, 255, 0), "jpg", (255, 0, 0)),
        ("I;16", 100 * 257, "png", (100, 100, 100)),
        ("I;16B", 100 * 257, "tiff", (100, 100, 100)),
        ("F", 0.2, "tiff", (51, 51, 51)),
    ],
)
def test_colours_are_a_viewers(tmp_path, mode, colour, suffix, shown):
    assert reopen(Image.new(mode, (8, 8), colour), tmp_path / f"a.{suffix}").getpixel((0, 0)) == shown


@pytest.mark.parametrize("suffix", ["png", "gif"])
def test_a_palettes_transparent_entry_is_white(tmp_path, suffix):
    image = Image.fromarray(np.array([[0, 1]], dtype=np.uint8))
    image.putpalette([0, 0, 0, 0, 0, 255])
    opened = reopen(image, tmp_path / f"a.{suffix}", transparency=0)
    assert np.asarray(opened).tolist() == [[[255, 255, 255], [0, 0, 255]]]


def test_exif_rotation_is_applied(tmp_path):
    image = Image.new("RGB", (32, 16))
    image.paste("white", (0, 0, 16, 16))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # a quarter turn clockwise: left goes to the top
    opened = reopen(image, tmp_path / "a.jpg", exif=exif)
    assert opened.size == (16, 32)
    assert (opened.getpixel((8, 4)), opened.getpixel((8, 28))) == ((255, 255, 255), (0, 0, 0))


def test_unreadable_images_are_named(tmp_path):
    Image.effect_noise((64, 64), 50).save(tmp_path / "whole.jpg")
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "whole.jpg").read_bytes()[:1000])
    (tmp_path / "page.jpg").write_text("<html>")
    for name, cause in [("cut.jpg", "truncated"), ("page.jpg", "image format"), ("gone.jpg", "No such file")]:
        with pytest.raises(UnreadableImage, match=f"{name}.*{cause}"):
            open_image(str(tmp_path / name))


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_too_many_pixels_are_refused_before_decoding(tmp_path):
    for width in (16_000, 60_000):  # Pillow itself only warns up to twice the limit
        (tmp_path / "huge.pgm").write_text(f"P5 {width} 16000 255\n")
        with pytest.raises(UnreadableImage, match=f"huge.pgm has more than {images.MAX_PIXELS:,} pixels"):
            open_image(str(tmp_path / "huge.pgm"))
