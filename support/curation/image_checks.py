"""What `curate.py collect` measures of one image. Bytes are given in base64, so that a journal can hold them."""

from base64 import b64encode
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from PIL import ImageFilter
from PIL.Image import Image, Resampling

from support import hardware, loading

SKETCH_SIZE = (32, 32)


def detail(image: Image) -> float:
    """The share of pixels on an edge. Unlike a count of colours, it keeps charts and pages of text."""
    edges = image.resize((256, 256)).filter(ImageFilter.FIND_EDGES)
    inner = np.asarray(edges)[1:-1, 1:-1]  # the filter leaves the border as it was
    return float((inner.max(-1) > 24).mean())


def sketch(image: Image) -> str:
    """A tiny grey copy."""
    tiny = image.convert("L").resize(SKETCH_SIZE, Resampling.BILINEAR)
    return b64encode(tiny.tobytes()).decode()


class Embedder:
    def __init__(self, name: str, precision: str) -> None:
        with loading.reading_model(name, "embedder"):
            model = transformers.AutoModel.from_pretrained(name, dtype=hardware.dtype_for(precision))
            self.model = model.to(hardware.device())
            self.processor = transformers.AutoImageProcessor.from_pretrained(name)

    @torch.no_grad()
    def embed(self, images: Sequence[Image]) -> list[str]:
        """A unit vector in float16 for each image."""
        squares = [image.resize((256, 256)) for image in images]
        pixels = self.processor(squares, return_tensors="pt")["pixel_values"]
        pixels = pixels.to(self.model.device, self.model.dtype)
        pooled = self.model(pixel_values=pixels).pooler_output
        embeddings = F.normalize(pooled.float().flatten(1))
        return [b64encode(row.tobytes()).decode() for row in embeddings.half().cpu().numpy()]
