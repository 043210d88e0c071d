"""The known ways in which a run goes wrong while its reward goes up."""

from statistics import fmean
from typing import Any

Row = dict[str, Any]
WINDOW = 5  # steps averaged at each end


def flags(metrics: list[Row], evaluations: list[Row]) -> dict[str, str]:
    """An explanation for each trouble that the logs show, by name."""
    found = {}
    cut = mean_of("cut", metrics[-WINDOW:])
    if cut > 0:
        found["captions cut"] = f"{cut:.0%} are longer than the scorer's window, so their ends earn no reward"
    if len(metrics) < 2 * WINDOW:
        return found

    first, latest = metrics[:WINDOW], metrics[-WINDOW:]
    length, length_now = mean_of("length", first), mean_of("length", latest)
    truncated, truncated_now = mean_of("truncated", first), mean_of("truncated", latest)
    lengths = f"captions went from {length:.0f} to {length_now:.0f} tokens"
    if length_now > 3 * length or truncated_now > truncated + 0.5:
        found["length exploding"] = f"{lengths}, and {truncated_now:.0%} reach max_new_tokens"
    if length_now < length / 4:
        found["length vanishing"] = lengths

    identical = mean_of("identical", latest)
    if identical > 0.8:
        found["identical captions"] = f"{identical:.0%} of sampled captions repeat another of their group"

    for name in metrics[-1]:
        if name.startswith("reward_") and len({row.get(name) for row in metrics}) == 1:
            found[f"{name} is constant"] = f"it has been {metrics[-1][name]} at every step, so it has taught nothing"

    if len(evaluations) > 1 and evaluations[-1]["step"] >= 2 * WINDOW and "accuracy" in evaluations[-1]:
        reward = mean_of("reward", first)
        reward_now = mean_of("reward", metrics[: evaluations[-1]["step"]][-WINDOW:])
        accuracy, accuracy_now = evaluations[0].get("accuracy", 0), evaluations[-1]["accuracy"]
        if reward_now - reward > 0.1 * max(abs(reward), 0.5) and accuracy_now <= accuracy:
            found["reward without accuracy"] = (
                f"reward rose from {reward:.2f} to {reward_now:.2f} while held-out accuracy went from "
                f"{accuracy:.2f} to {accuracy_now:.2f}"
            )
    return found


def mean_of(name: str, rows: list[Row]) -> float:
    return fmean([row[name] for row in rows if row.get(name) is not None] or [0])
