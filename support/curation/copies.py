"""Near-duplicate search: which images are resized, recompressed or cropped copies of earlier ones.

Sketches propose the originals of whole copies, and embeddings those of crops. Neither can decide, since unrelated
pages of text look alike to both. So each proposed pair is opened, and its pixels decide.
"""

from base64 import b64decode
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import faiss
import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image, frombytes
from tqdm import tqdm

from support.curation.comparison import NO_TRIM, SAME_UP_TO, Trim, align, difference, pixels, view, worst_patch
from support.curation.image_checks import SKETCH_SIZE
from support.images import ImageSource, open_image

CELL_SIZE = 512  # the index groups its vectors in cells of about this many
CELLS_SEARCHED = 8
NEIGHBOURS = 8
SKETCHES_DIFFER = 0.8  # a pair whose sketches differ by more is not opened
SMALLEST_CROP = 0.004  # of the width or height


class Signature(NamedTuple):
    image: ImageSource
    sketch: str
    embedding: str


class Copy(NamedTuple):
    copy: int  # places in the list of signatures
    original: int
    difference: float  # of their pixels
    similarity: float  # the cosine of their embeddings


class Neighbours:
    """Approximate nearest neighbours among those of the vectors that have been added."""

    def __init__(self, encoded: list[str], dtype: type) -> None:
        size = len(b64decode(encoded[0])) // np.dtype(dtype).itemsize
        self.vectors: NDArray = np.empty((len(encoded), size), dtype)
        for place, text in enumerate(encoded):
            self.vectors[place] = np.frombuffer(b64decode(text), dtype)

        cells = len(encoded) // CELL_SIZE + 1
        centres = faiss.IndexFlatL2(size)
        storage = faiss.ScalarQuantizer.QT_fp16
        self.index = faiss.IndexIVFScalarQuantizer(centres, size, cells, storage, faiss.METRIC_L2, False)
        self.index.nprobe = CELLS_SEARCHED
        self.index.cp.min_points_per_centroid = 1  # or it warns about a small folder
        self.index.train(self.units(range(0, len(encoded), 2)))  # a smaller sample gives uneven cells, which are slow

    def units(self, places: Sequence[int]) -> NDArray[np.float32]:
        """The vectors with mean 0 and length 1, since compression shifts a page's brightness and contrast."""
        vectors = self.vectors[places].astype(np.float32)
        vectors -= vectors.mean(1, keepdims=True)
        faiss.normalize_L2(vectors)
        return vectors

    def add(self, place: int) -> None:
        self.index.add_with_ids(self.units([place]), np.array([place]))

    def standing_out(self, place: int) -> list[int]:
        """The neighbours that stand out from the crowd, nearest first. Among pages of one template, all are near."""
        [distances], [found] = self.index.search(self.units([place]), NEIGHBOURS)
        if found[-1] < 0:  # too few to make a crowd
            return found[found >= 0].tolist()

        # Distances are squared. A copy is its original plus noise, which adds as much to one distance as to another.
        # So the original leads the last neighbour by about the distance between those two. Others lead by far less.
        leads = distances[-1] - distances[:-1]
        vectors = self.units(found)
        apart = np.square(vectors[:-1] - vectors[-1]).sum(1)
        return found[:-1][leads >= apart / 3].tolist()


class Search:
    def __init__(self, signatures: Sequence[Signature], similarity: float) -> None:
        self.images = [signature.image for signature in signatures]
        self.similarity = similarity
        sketches = [signature.sketch for signature in signatures]
        embeddings = [signature.embedding for signature in signatures]
        self.sketches = Neighbours(sketches, np.uint8)
        self.embeddings = Neighbours(embeddings, np.float16)

    def add(self, place: int) -> None:
        self.sketches.add(place)
        self.embeddings.add(place)

    def find_original(self, place: int) -> Copy | None:
        ours = None
        for other, trim in self.proposals(place):
            if not sketches_agree(self.sketch(place), self.sketch(other), trim):
                continue
            ours = ours or open_image(self.images[place])
            theirs = open_image(self.images[other])
            if trim.any():  # the sketches gave it only roughly
                trim = align(ours.convert("L"), theirs.convert("L"), trim, sides=(64, 256, 512))
            score = difference(ours, theirs, trim)
            if score <= SAME_UP_TO:
                return Copy(place, other, score, self.cosine(place, other))
        return None

    def proposals(self, place: int) -> Iterator[tuple[int, Trim]]:
        for other in self.sketches.standing_out(place):
            yield other, NO_TRIM
        for other in self.embeddings.standing_out(place):
            if self.cosine(place, other) < self.similarity:
                continue
            trim = align(self.sketch(place), self.sketch(other), NO_TRIM, sides=(8, 16, 32))
            if np.abs(trim).max() >= SMALLEST_CROP:
                yield other, trim

    def sketch(self, place: int) -> Image:
        return frombytes("L", SKETCH_SIZE, self.sketches.vectors[place].tobytes())

    def cosine(self, place: int, other: int) -> float:
        ours, theirs = self.embeddings.vectors[[place, other]].astype(np.float32)
        return float(ours @ theirs)


def sketches_agree(first: Image, second: Image, trim: Trim) -> bool:
    ours = view(first, trim, SKETCH_SIZE)
    theirs = view(second, -trim, SKETCH_SIZE)
    if pixels(ours).std() < pixels(first).std() / 2:  # any two sparse pages agree once their text is cut off
        return False
    return worst_patch(ours, theirs, patch=2) <= SKETCHES_DIFFER


def find_copies(signatures: Sequence[Signature], similarity: float, held_out: int = 0) -> Iterator[Copy]:
    """Each image that copies an earlier one. The first `held_out` images count as originals, whatever they show."""
    if len(signatures) <= held_out:
        return
    search = Search(signatures, similarity)
    for place in tqdm(range(len(signatures)), "finding copies", unit="image"):
        copy = search.find_original(place) if place >= held_out else None
        if copy:
            yield copy
        else:
            search.add(place)
