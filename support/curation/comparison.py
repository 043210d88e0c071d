"""Whether two images show the same thing: line them up, then find the small patch in which they differ most.

An average over the image would not do, since two tables may differ in a single number.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import ImageFilter
from PIL.Image import Image, Resampling, Transform, fromarray

SAME_UP_TO = 0.33  # the largest `difference` between an image and its copy
PATCH = 6  # pixels a side: about one character of small print
FAINT = 40  # of 255 levels. It is added to each patch's contrast, so that noise in a flat patch counts for little
LARGEST_SIDE = 1280  # larger images are compared at this size
LARGEST_TRIM = 0.25  # of the width or height, at each edge

# Each way of shrinking an image leaves its own marks on small print. OpenCV's and PyTorch's do not smooth it first.
PILLOW_METHODS = {"smooth": Resampling.BICUBIC, "nearest": Resampling.NEAREST, "box": Resampling.BOX}
OPENCV_METHODS = {"OpenCV linear": Resampling.BILINEAR, "OpenCV nearest": Resampling.NEAREST}

Pixels = NDArray[np.floating]
Size = tuple[int, int]
# The shares to cut off at the left, top, right and bottom, so that two images show the same area.
# A positive share is cut off the first image, and a negative one off the second.
Trim = NDArray[np.float64]
NO_TRIM: Trim = np.zeros(4)


# Lining up


def view(image: Image, trim: Trim, size: Size, method: str = "smooth") -> Image:
    """What the positive shares of `trim` leave of the image, at this size."""
    left, top, right, bottom = trim.clip(min=0)
    width, height = image.size
    box = np.array([left * width, top * height, (1 - right) * width, (1 - bottom) * height])
    if method in PILLOW_METHODS:
        return image.resize(size, PILLOW_METHODS[method], tuple(box))
    if method == "OpenCV nearest":  # takes the pixel at the corner of each new pixel, not at its centre
        half_pixel = (box[2:] - box[:2]) / size / 2
        box += 1e-3 - np.tile(half_pixel, 2)
    return image.transform(size, Transform.EXTENT, tuple(box), OPENCV_METHODS[method])


def align(first: Image, second: Image, trim: Trim, sides: Sequence[int]) -> Trim:
    """Improves `trim` for two grey images by Lucas-Kanade steps, from a coarse view of them to a fine one."""
    for side in sides:
        for _ in range(8):
            ours = pixels(view(first, trim, (side, side)))
            theirs = pixels(view(second, -trim, (side, side)))
            moves = best_moves(ours, theirs)
            trim = np.clip(trim + moves / side, -LARGEST_TRIM, LARGEST_TRIM)
            if np.abs(moves).max() < 0.05:
                break
    return trim


def best_moves(ours: Pixels, theirs: Pixels) -> Trim:
    """By how many pixels to move in each edge of ours, so that it becomes theirs: a least-squares fit."""
    x = np.linspace(0, 1, len(ours))[None, :]
    y = x.T
    slope_y, slope_x = np.gradient((ours + theirs) / 2)
    left, right = slope_x * (1 - x), -slope_x * x  # how each pixel changes as that edge moves
    top, bottom = slope_y * (1 - y), -slope_y * y
    jacobian = np.reshape([left, top, right, bottom], (4, -1))
    residual = np.ravel(theirs - ours)
    return np.linalg.solve(jacobian @ jacobian.T + np.eye(4), jacobian @ residual)


# Comparing


def difference(first: Image, second: Image, trim: Trim) -> float:
    """0 for equal images, and about 1 where they have different print."""
    width = min(first.width, second.width)
    height = min(first.height, second.height)
    scale = min(1, LARGEST_SIDE / max(width, height))
    size = (math.ceil(width * scale), math.ceil(height * scale))

    in_colour = colour_difference(first, second, trim, size)
    if in_colour > SAME_UP_TO:
        return in_colour
    in_grey = grey_difference(first.convert("L"), second.convert("L"), trim, size)
    return max(in_grey, in_colour)


def grey_difference(first: Image, second: Image, trim: Trim, size: Size) -> float:
    """The larger image is shrunk in each way in turn, until one gives the smaller."""
    methods = ["smooth"]
    if first.size != second.size and not trim.any():
        methods = [*PILLOW_METHODS, *OPENCV_METHODS]
    blur = ImageFilter.GaussianBlur(0.9)
    least = math.inf
    for method in methods:
        ours = view(first, trim, size, method).filter(blur)
        theirs = view(second, -trim, size, method).filter(blur)
        least = min(least, worst_patch(ours, theirs))
        if least <= SAME_UP_TO:
            break
    return least


def colour_difference(first: Image, second: Image, trim: Trim, size: Size) -> float:
    """JPEG keeps colour coarsely, so this looks from afar, and counts half."""
    size = (size[0] // 8 + 1, size[1] // 8 + 1)
    _, our_blue, our_red = view(first, trim, size).convert("YCbCr").split()
    _, their_blue, their_red = view(second, -trim, size).convert("YCbCr").split()
    return max(worst_patch(our_blue, their_blue), worst_patch(our_red, their_red)) / 2


def worst_patch(first: Image, second: Image, patch: int = PATCH) -> float:
    """The largest error in any patch of two grey images, as a share of the contrast there."""
    ours, theirs = pixels(first), pixels(second)
    # Compression changes many pixels a little, and an edit a few by much. The fourth power favours the edit.
    errors = patch_means(np.square(ours - theirs) ** 2, patch) ** 0.25

    spread = (local_range(ours) + local_range(theirs)) / 2
    contrasts = patch_means(spread**2, patch) ** 0.5
    nearby = local_max(contrasts)  # JPEG spreads ripples into the blank space beside print
    return float(np.max(errors / ((contrasts + nearby) / 2 + FAINT)))


def local_max(levels: Pixels) -> Pixels:
    """The largest of the 3 x 3 values around each."""
    padded = np.pad(levels, 1, "edge")
    rows = np.maximum(np.maximum(padded[:-2], padded[1:-1]), padded[2:])
    return np.maximum(np.maximum(rows[:, :-2], rows[:, 1:-1]), rows[:, 2:])


def local_range(levels: Pixels) -> Pixels:
    local_min = -local_max(-levels)
    return local_max(levels) - local_min


def patch_means(values: Pixels, patch: int) -> Pixels:
    return pixels(fromarray(values).reduce(patch))


def pixels(image: Image) -> Pixels:
    return np.asarray(image, np.float32)
