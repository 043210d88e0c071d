"""rollout.inverse_cdf in two short steps: a page of the vocabulary, and then a token on it.

Axes: R rows, V vocabulary.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

PAGE = 256  # tokens


def paged_inverse_cdf(probs: Tensor, uniform: Tensor) -> Tensor:
    """[R, V] and [R] to [R] tokens."""
    pages = F.pad(probs, (0, -probs.shape[1] % PAGE)).unflatten(1, (-1, PAGE))  # [R, pages, PAGE]
    page, uniform_on_page = locate(pages.sum(-1), uniform[:, None])
    probs_on_page = pages.gather(1, page[..., None].expand(-1, 1, PAGE))[:, 0]
    token, _ = locate(probs_on_page, uniform_on_page)
    return (page * PAGE + token)[:, 0]


def locate(weights: Tensor, uniform: Tensor) -> tuple[Tensor, Tensor]:
    """The index that inverse-CDF sampling picks, and how far into its weight the random number fell. Both [R, 1]."""
    cdf = weights.cumsum(-1, dtype=torch.float64)
    point = uniform.clamp(0, 1 - 1e-15) * cdf[:, -1:]
    index = (cdf[:, :-1] <= point).sum(-1, keepdim=True)
    return index, 1 - (cdf.gather(-1, index) - point) / weights.gather(-1, index)
