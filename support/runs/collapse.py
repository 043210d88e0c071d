"""The known ways in which a run goes wrong while its reward goes up."""

from statistics import fmean
from typing import Any

WINDOW = 5  # steps averaged at each end


def flags(metrics: list[dict[str, Any]], evaluations: list[dict[str, Any]]) -> dict[str, str]:
    """An explanation for each collapse that the logs show, by name."""
    if len(metrics) < 2 * WINDOW:
        return {}

    def ends(name: str, steps: int = len(metrics)) -> tuple[float, float]:
        rows = metrics[:WINDOW], metrics[max(steps - WINDOW, 0) : steps]
        first, last = (fmean([row[name] for row in part if row.get(name) is not None] or [0]) for part in rows)
        return first, last

    found = {}
    (length, length_now), (truncated, truncated_now) = ends("length"), ends("truncated")
    if length_now > 3 * length or truncated_now > truncated + 0.5:
        found["length exploding"] = (
            f"captions went from {length:.0f} to {length_now:.0f} tokens, and {truncated_now:.0%} reach max_new_tokens"
        )
    if length_now < length / 4:
        found["length vanishing"] = f"captions went from {length:.0f} to {length_now:.0f} tokens"
    if (identical := ends("identical")[1]) > 0.8:
        found["identical captions"] = f"{identical:.0%} of sampled captions repeat another of their group"
    if len(evaluations) > 1 and evaluations[-1]["step"] >= 2 * WINDOW and "accuracy" in evaluations[-1]:
        reward, reward_now = ends("reward", evaluations[-1]["step"])
        accuracy, accuracy_now = evaluations[0].get("accuracy", 0), evaluations[-1]["accuracy"]
        if reward_now - reward > 0.1 * max(abs(reward), 0.5) and accuracy_now <= accuracy:
            found["reward without accuracy"] = (
                f"reward rose from {reward:.2f} to {reward_now:.2f} while held-out accuracy went from "
                f"{accuracy:.2f} to {accuracy_now:.2f}"
            )
    return found
