import numpy as np
import pytest
from PIL import ExifTags, Image

from support import images
from support.images import UnreadableImage, image_bytes, image_size, open_image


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


@pytest.mark.parametrize(
    ("kind", "levels", "shown"),
    [
        (np.float32, [0, 51, 255], [0, 51, 255]),
        (np.int32, [0, 51, 200], [0, 51, 200]),
        (np.int32, [0, 200, 1000], [0, 51, 255]),
        (np.int32, [0, 2**28, 5 * 2**28], [0, 51, 255]),
        (np.float32, [-10, 0, 40, np.nan], [0, 51, 255, 0]),
    ],
)
def test_a_float_or_32_bit_tiff_keeps_its_contrast(tmp_path, kind, levels, shown):
    opened = reopen(Image.fromarray(np.array([levels], dtype=kind)), tmp_path / "a.tiff")
    assert np.asarray(opened)[0, :, 0].tolist() == shown


def test_size_needs_only_the_header_and_bytes_are_as_stored(tmp_path):
    Image.effect_noise((64, 48), 50).save(tmp_path / "a.jpg")
    start = (tmp_path / "a.jpg").read_bytes()[:1000]
    (tmp_path / "a.jpg").write_bytes(start)
    for source in (str(tmp_path / "a.jpg"), images.EmbeddedImage("digest", "a row", lambda: start)):
        assert (image_size(source), image_bytes(source)) == ((64, 48), start)
    for read in (image_size, image_bytes):
        with pytest.raises(UnreadableImage, match="gone.jpg"):
            read(str(tmp_path / "gone.jpg"))


def test_heic_is_named_as_the_cause(tmp_path):
    (tmp_path / "a.jpg").write_bytes(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic" + bytes(100))
    with pytest.raises(UnreadableImage, match="a.jpg is HEIC.*convert it"):
        open_image(str(tmp_path / "a.jpg"))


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
