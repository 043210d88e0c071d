"""No command leaves a tensor on the host that a GPU would need, or the other way round."""

import pytest
import torch
from helpers import FAMILIES, ROOT, read_rows, train
from second_device import DEVICE, SecondDevice

import curate
import evaluate
from support.settings import parse_settings

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the other tests have a real second device")


@pytest.fixture(autouse=True)
def second_device(monkeypatch):
    monkeypatch.setattr("support.hardware.device", lambda: DEVICE)
    monkeypatch.setattr("engine.cpu_kernels.applies_to", lambda _: False)
    # Another thread would not see the stand-in.
    for module in ("train_grpo", "support.forks", "support.curation.stage"):
        monkeypatch.setattr(f"{module}.prefetched", map)


def test_the_stand_in_refuses_what_a_gpu_refuses():
    with SecondDevice():
        here, there = torch.arange(3), torch.arange(3, device=DEVICE)
        assert (there[here] + here.to(there) + here[1]).device == DEVICE != (there.cpu() + here).device
        for fault in (lambda: here + there * 2, lambda: here[there], there[:2].numpy):
            with pytest.raises(AssertionError):
                fault()


@pytest.mark.parametrize(
    "changes",
    [
        *({"policy": family} for family in [*FAMILIES, "llava"]),
        *({"config": ROOT / f"configs/{name}.yaml"} for name in ("xe", "scst", "mixer", "monte_carlo", "judge")),
        *({"advantage": kind} for kind in ("beam", "q_difference", "leave_one_out")),
        {"scorer": "t5", "lora_rank": 2, "checkpointing": True, "updates_per_rollout": 2},
        {"sampler": "generate"},
    ],
    ids=lambda changes: str(next(iter(changes.values()))).rpartition("/")[2],
)
def test_training_and_resuming(changes, flags, tiny, held_out):
    changes = {name: tiny(value) if name in ("policy", "scorer") else value for name, value in changes.items()}
    if "config" in changes:
        changes |= {"judge": tiny("idefics3"), "reward": "cider + judge + mcq", "baseline_warmup": 1}
    with SecondDevice():
        for steps in (1, 2):
            out = train(flags(**changes, steps=steps, eval_data=held_out))
    assert [row["step"] for row in read_rows(out / "metrics.jsonl")] == [1, 2]


def test_evaluation(tiny, data, tmp_path):
    models = ["--policy", tiny("qwen2_5_vl"), "--scorer", tiny("qwen2")]
    settings = parse_settings(
        evaluate.Settings, "", [*models, f"--data={data}", f"--out={tmp_path}", "--max_new_tokens=4"]
    )
    with SecondDevice():
        evaluate.main(settings)
    assert len(read_rows(tmp_path / "scores.jsonl")) == 5


@pytest.mark.parametrize("stage", curate.STAGES)
def test_curation(stage, tiny, data, tmp_path):
    own = {"collect": [f"--embedder={tiny('dinov2')}", f"--eval_data={data}"], "generate": ["--max_new_tokens=4"]}
    flags = [f"--model={tiny('qwen2_5_vl')}", f"--data={data}", f"--out={tmp_path}/out.jsonl", "--max_image_tokens=16"]
    with SecondDevice():
        curate.main(stage, parse_settings(curate.STAGES[stage][0], "", flags + own.get(stage, [])))
    rows = read_rows(tmp_path / "out.jsonl") + read_rows(tmp_path / "out.dropped.jsonl")
    assert len({row["id"] for row in rows}) == 5
