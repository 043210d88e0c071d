"""The sampler and the trainer compute the same log-probabilities by different paths. If they part, one is wrong."""

from torch import Tensor

from support import ranks
from support.errors import UserError

MAX_MEAN_GAP = 0.1  # docs/results.md has the healthy and the faulty runs on either side of this


def require_agreement(trainers: Tensor, samplers: Tensor, mask: Tensor, temperature: float) -> float | None:
    """Of two [B, G, T] log-probabilities. Returns their mean gap over all ranks' masked tokens, if there were any."""
    gaps = (trainers - samplers)[mask].abs()
    gap = ranks.mean(gaps)
    tokens = ranks.total(len(gaps))
    if gap is None:
        return None
    # A mean of few tokens is noisy, and a low temperature magnifies the rounding of logits.
    limit = (MAX_MEAN_GAP + 0.5 / tokens**0.5) / min(temperature, 1)
    if gap > limit:
        raise UserError(
            f"the sampler's and the trainer's log-probabilities differ by {gap:.2f} on average, and rounding explains "
            f"{limit:.2f} at most, so a fast path is wrong. --sampler generate takes the plain one"
        )
    return gap
