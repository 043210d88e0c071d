"""What `curate.py collect` measures: how much is in an image, and how near it is to another."""

import base64
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from PIL import Image, ImageFilter
from torch import Tensor

from support import hardware, loading

SKETCH = 16  # pixels a side
BLOCK = 4096  # images compared at once


def detail(image: Image.Image) -> float:
    """The share of pixels on an edge. Unlike a count of colours, it keeps charts and pages of text."""
    edges = np.asarray(image.resize((256, 256)).filter(ImageFilter.FIND_EDGES))[1:-1, 1:-1]
    return float((edges.max(-1) > 24).mean())


class Embedder:
    def __init__(self, name: str, precision: str) -> None:
        with loading.reading_model(name, "embedder"):
            dtype = hardware.dtype_for(precision)
            self.model = transformers.AutoModel.from_pretrained(name, dtype=dtype).to(hardware.device())
            self.processor = transformers.AutoImageProcessor.from_pretrained(name)

    @torch.no_grad()
    def signatures(self, images: Sequence[Image.Image]) -> list[str]:
        """Per image, a tiny copy and a unit embedding, as text that a journal can hold."""
        if not images:
            return []
        pixels = self.processor([image.resize((256, 256)) for image in images], return_tensors="pt")["pixel_values"]
        pooled = self.model(pixel_values=pixels.to(self.model.device, self.model.dtype)).pooler_output
        embeddings = F.normalize(pooled.float().flatten(1))
        sketches = (image.resize((SKETCH, SKETCH)).tobytes() for image in images)
        pairs = zip(sketches, embeddings.half().cpu().numpy())
        return [base64.b64encode(sketch + embedding.tobytes()).decode() for sketch, embedding in pairs]


def unpack(signatures: Sequence[str]) -> tuple[Any, Tensor]:
    rows = np.stack([np.frombuffer(base64.b64decode(signature), np.uint8) for signature in signatures])
    sketches, embeddings = np.split(rows, [3 * SKETCH**2], 1)
    return sketches, torch.from_numpy(embeddings.copy().view(np.float16)).float().to(hardware.device())


def near(ours: Sequence[str], theirs: Sequence[str], threshold: float) -> Iterator[tuple[int, int]]:
    """(i, j) for each of our images whose nearest neighbour among theirs has a cosine of `threshold` or more."""
    if ours and theirs:
        left, right = unpack(ours)[1], unpack(theirs)[1]
        for start in range(0, len(left), BLOCK):
            cosines, nearest = (left[start : start + BLOCK] @ right.T).max(1)
            yield from ((start + i, int(nearest[i])) for i in (cosines >= threshold).nonzero()[:, 0].tolist())


def duplicates(signatures: Sequence[str], threshold: float) -> Iterator[tuple[int, int]]:
    """(i, j) for each image that repeats an earlier one. Charts of one template embed alike, so pixels count too."""
    if signatures:
        sketches, embeddings = unpack(signatures)
        for start in range(0, len(embeddings), BLOCK // 4):
            end = start + BLOCK // 4
            alike = (embeddings[start:end] @ embeddings[:end].T >= threshold).tril(start - 1)
            for row in alike.any(1).nonzero()[:, 0].tolist():
                earlier = alike[row].nonzero()[:, 0].cpu().numpy()
                distances = np.abs(sketches[earlier].astype(np.int16) - sketches[start + row]).max(1)
                if distances.min() <= 12:
                    yield start + row, int(earlier[distances.argmin()])
