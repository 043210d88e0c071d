"""OUT/report.html: a run's curves and captions in one file. Every string from data or a model goes through escape."""

import base64
import io
from collections.abc import Sequence
from html import escape
from pathlib import Path
from typing import Any

from data import Example
from support import files
from support.images import UnreadableImage, open_image

Row = dict[str, Any]
CURVES = {
    "Reward": ["reward"],
    "Held-out accuracy": ["accuracy"],
    "Held-out CIDEr-D": ["cider"],
    "Cross-entropy": ["cross_entropy"],
    "Answers": ["right", "not_covered", "wrong"],
    "Length (tokens)": ["length"],
    "KL": ["kl"],
    "Entropy": ["entropy"],
    "Gradient norm": ["grad_norm"],
    "Seconds per phase": [f"seconds_{phase}" for phase in ("data", "sample", "reward", "advantage", "update")],
}
MARKS = {"right": "✓", "wrong": "✗", "not_covered": "–"}


def headline(results: Row) -> str:
    parts = []
    if "accuracy" in results:
        low, high = results["interval"]
        parts.append(f"accuracy {results['accuracy']:.3f} (95% interval {low:.3f} to {high:.3f})")
    if "cider" in results:
        parts.append(f"CIDEr-D {results['cider']:.3f}")
    return ", ".join([*parts, f"{results['words']:.0f} words"])


def before_and_after(samples: list[Row]) -> list[tuple[Row, Row]]:
    held_out = [sample for sample in samples if sample["split"] == "held_out"]
    last = {sample["id"]: sample for sample in held_out}
    return [(sample, last[sample["id"]]) for sample in held_out if sample["step"] == held_out[0]["step"]]


def write(
    out: Path,
    metrics: list[Row],
    evaluations: list[Row],
    flags: dict[str, str],
    train: Sequence[Example],
    held_out: Sequence[Example],
) -> None:
    samples, title = files.read_lines(out / "samples.jsonl"), escape(out.resolve().name)
    style = Path(__file__).with_suffix(".css").read_text(encoding="utf-8")
    page = [
        f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{title}</title>',
        f'<meta name="viewport" content="width=device-width"><style>{style}</style><h1>{title}</h1>',
        f"<p>Step {len(metrics)}." + (f" Held out: {headline(evaluations[-1])}." if evaluations else "") + "</p>",
        *(f'<p class="flag"><b>{escape(name.capitalize())}:</b> {escape(text)}.</p>' for name, text in flags.items()),
        embedded(curves(metrics, evaluations), "svg+xml", "Training curves"),
    ]
    pairs = before_and_after(samples)
    if pairs:
        page.append("<h2>Held-out captions</h2>")
    for before, after in pairs:
        page.append(f'<div class="sample"><div>{thumbnail(held_out, before["id"])}</div>')
        for sample in [before] if before is after else [before, after]:
            page.append(f"<div><h3>Step {sample['step']}</h3>{caption(sample)}{answers(sample)}</div>")
        page.append("</div>")
    for group in [sample for sample in samples if sample["split"] == "train"][-1:]:
        page.append(f"<h2>One group, at step {group['step']}</h2><p>{thumbnail(train, group['id'])}</p>")
        page.append("<table><tr><th>Caption<th>The scorer's answers<th>Reward<th>Advantage")
        for member in sorted(group["captions"], key=lambda member: -member["reward"]):
            page.append(f"<tr><td width=50%>{caption(member)}<td>{answers(member)}")
            page.append(f"<td>{member['reward']:.3f}<td>{member['advantage']:+.3f}")
        page.append("</table>")
    page.append(
        f"<h2>Settings</h2><pre class=caption>{escape((out / 'config.yaml').read_text(encoding='utf-8'))}</pre>"
    )
    files.write_text(out / "report.html", page)


def caption(sample: Row) -> str:
    return f'<p class="caption">{escape(sample["caption"])}</p>'


def answers(sample: Row) -> str:
    items = [
        f'<li class="{answer["verdict"]}">{MARKS[answer["verdict"]]} {escape(answer["question"])} '
        f"<b>{escape(answer['scorer'])}</b>"
        + ("" if answer["verdict"] == "right" else f" (answer: {escape(answer['answer'])})")
        for answer in sample.get("answers", [])
    ]
    return f"<ul>{''.join(items)}</ul>"


def embedded(data: io.BytesIO, kind: str, label: str) -> str:
    return f'<img alt="{escape(label)}" src="data:image/{kind};base64,{base64.b64encode(data.getvalue()).decode()}">'


def thumbnail(examples: Sequence[Example], image_id: str) -> str:
    try:
        image = open_image(next(example.image for example in examples if example.id == image_id))
    except (UnreadableImage, StopIteration):  # or its row has been removed
        return escape(image_id)
    image.thumbnail((256, 256))
    data = io.BytesIO()
    image.save(data, "JPEG", quality=85)
    return embedded(data, "jpeg", image_id)


def curves(metrics: list[Row], evaluations: list[Row]) -> io.BytesIO:
    from matplotlib.figure import Figure  # half a second, which --help should not wait for
    from matplotlib.ticker import MaxNLocator

    panels = {}
    for title, names in CURVES.items():
        rows = evaluations if title.startswith("Held-out") else metrics
        lines = {name: [(row["step"], row[name]) for row in rows if row.get(name) is not None] for name in names}
        if any(lines.values()):
            panels[title] = lines
    height = max(1, -(-len(panels) // 3))
    figure = Figure(figsize=(12, 2.6 * height))
    figure.subplots_adjust(0.05, 0.12 / height, 0.99, 1 - 0.12 / height, wspace=0.2, hspace=0.4)
    for place, (title, lines) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(height, 3, place)
        for name, points in lines.items():
            axes.plot(*zip(*points), marker="o" * (len(points) < 15), label=name.removeprefix("seconds_"))
        if title == "Held-out accuracy":
            steps, lows, highs = zip(*((row["step"], *row["interval"]) for row in evaluations if "interval" in row))
            axes.fill_between(steps, lows, highs, alpha=0.15)
        if len(lines) > 1:
            axes.legend(fontsize=8, frameon=False, ncols=3)
            axes.margins(y=0.3)
        axes.set_title(title, loc="left", fontsize=11, y=1)
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        axes.spines[["top", "right"]].set_visible(False)
    data = io.BytesIO()
    figure.savefig(data, format="svg")
    return data
