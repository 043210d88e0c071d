"""What cannot work stops before any weights load, with advice that would work. The hardware is mocked."""

import re
import shutil
import sys
import time
from types import SimpleNamespace

import pytest
import torch
from helpers import load, noise_image, read_rows, run, settings_from, train, write_rows
from random_models import qwen

import evaluate
from support import hardware, loading, preflight, ranks, sizes
from support.errors import UserError
from support.runs import dry_run
from support.settings import parse_settings

GIB = 2**30


@pytest.fixture(scope="module")
def paper(tmp_path_factory):
    """Folders that hold the configs of the paper's models, and no weights."""
    folders = {}
    for role, family in {"policy": "qwen2_5_vl", "scorer": "qwen2"}.items():
        folders[role] = str(tmp_path_factory.mktemp(role))
        qwen(family, true_size=True)[0].save_pretrained(folders[role])
    return folders


@pytest.fixture
def machine(monkeypatch):
    def mock(gpus, gib, free_disk=10**13):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: gpus > 0)
        monkeypatch.setattr(hardware, "dtype_for", lambda _: torch.bfloat16)
        monkeypatch.setattr(hardware, "memory_bytes", lambda: gib * GIB)
        monkeypatch.setattr(ranks, "count", lambda: max(gpus, 1))
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=free_disk))

    return mock


@pytest.fixture
def arguments(paper, data, tmp_path):
    return [f"--train_data={data}", f"--out={tmp_path}/run", *(f"--{role}={name}" for role, name in paper.items())]


def advised_flags(error):
    return re.search(r"(?:fit with|, or) (--[^,]*),", str(error.value))[1].split()


@pytest.mark.parametrize(
    ("config", "gpus", "gib"), [("caprl", 8, 80), ("caprl_released", 8, 80), ("caprl_lora", 1, 24)]
)
def test_each_recipe_fits_the_cards_that_it_names(machine, paper, arguments, config, gpus, gib):
    machine(gpus, gib)
    settings = settings_from(["--config", config, *arguments])
    preflight.check_training(settings, paper)
    needed = sum(sizes.training_memory(sizes.shapes_of(paper, "auto"), settings, gpus).values())
    assert 0.6 < needed / (gib * GIB) < 0.9


@pytest.mark.parametrize(
    ("hardware_", "named"),
    [
        ((1, 80), r"on each GPU \(21.2 GB of weights, 60.1 GB of gradient.* such GPUs"),
        ((8, 40), "on each GPU .*--lora_rank 16"),
        ((0, 32), "of RAM .*--lora_rank 16"),
        ((8, 80, 140e9), "will need 157.7 GB .*--keep_checkpoints 1"),
        ((8, 80, 100e9), "--save_every 0"),
    ],
)
def test_the_papers_recipe_stops_where_it_cannot_fit_and_the_advice_fits(machine, paper, arguments, hardware_, named):
    machine(*hardware_)
    with pytest.raises(UserError, match=named) as error:
        train(["--config=caprl", *arguments])
    preflight.check_training(settings_from(["--config=caprl", *arguments, *advised_flags(error)]), paper)
    preflight.check_training(settings_from(["--config=caprl", *arguments, "--check_room=false"]), paper)


def test_evaluation_stops_too(machine, paper, data, tmp_path, monkeypatch):
    monkeypatch.setattr(evaluate, "IMAGES_PER_BATCH", 64)
    machine(1, 16)
    flags = [f"--data={data}", f"--out={tmp_path}", *(f"--{role}={name}" for role, name in paper.items())]
    with pytest.raises(UserError, match="13.7 GB of weights.*--sampling_tokens"):
        evaluate.main(parse_settings(evaluate.Settings, "", flags))


@pytest.mark.parametrize("changes", [{}, {"precision": "bf16", "lora_rank": 2}, {"freeze_vision": True}], ids=str)
def test_the_estimate_of_the_disk_is_what_a_run_takes(flags, changes):
    settings = settings_from(flags(**changes))
    taken = sum(path.stat().st_size for path in train(flags(**changes)).rglob("*.safetensors"))
    estimate = sizes.disk_bytes(sizes.shape_of(settings.policy, "policy", settings.precision), settings)
    assert estimate == pytest.approx(taken, rel=0.08)  # the headers of tiny files count


def test_an_old_driver_is_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(UserError, match="8 GPUs are visible.* driver 580.* CUDA 12 wheels"), ranks.job(0):
        pytest.fail("the job started")


@pytest.mark.parametrize(
    ("all_reduce", "named"), [(lambda _: time.sleep(5), "did not end"), (lambda ones: ones.zero_(), "wrong sum")]
)
def test_a_round_trip_that_hangs_or_is_wrong_stops_the_job(monkeypatch, all_reduce, named):
    monkeypatch.setattr(ranks, "ROUND_TRIP_SECONDS", 1)
    monkeypatch.setattr(torch.distributed, "all_reduce", all_reduce)
    with pytest.raises(UserError, match=f"{named}.*NCCL_P2P_DISABLE"):
        ranks.require_round_trip()


def test_a_broken_flash_attn_package_stops_nothing(tiny, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "flash_attn", None)
    assert load(tiny("qwen2_5_vl")).engine

    def broken(_):
        raise ImportError("undefined symbol")

    monkeypatch.setattr("transformers.utils.is_flash_attn_2_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: True)
    on_gpu = SimpleNamespace(device=torch.device("cuda"), dtype=torch.bfloat16, set_attn_implementation=broken)
    loading.use_flash_attn_if_usable(on_gpu)
    assert "Going on without flash-attn: undefined symbol" in capsys.readouterr().out


def test_a_dry_run_takes_the_costliest_step_and_leaves_nothing(flags, data, tmp_path, monkeypatch, capsys):
    rows = []
    for index, side in enumerate([56, 112, 60, 112]):
        noise_image(side, side, index).save(tmp_path / f"{index}.png")
        rows.append(read_rows(data)[0] | {"id": index, "image": f"{index}.png"})
    logs, one_step = [], dry_run.one_step
    monkeypatch.setattr(dry_run, "one_step", lambda *step: logs.append(one_step(*step)) or logs[-1])
    options = {"train_data": write_rows(tmp_path / "a.jsonl", rows), "eval_data": data, "max_new_tokens": 300}
    assert not train(flags(**options, reward="none", kl_coef=0, dry_run=True)).exists()
    assert {example.id for example in logs[-1].batch.examples} == {"1", "3"}
    assert (logs[-1].metrics["length"], logs[-1].metrics["loss"]) == (300, 0)  # trained on, though with no advantage
    assert re.search(r"peak memory .* GB.*\n  a step .* s\n  the run .*\n  disk .* GB", capsys.readouterr().out)


def test_a_dry_runs_peak_memory_is_at_least_a_real_runs(flags, tmp_path):
    arguments = flags(group_size=32, max_new_tokens=200, ranks=1)
    dry, real = (run("train_grpo.py", *arguments, f"--dry_run={is_dry}") for is_dry in (True, False))
    assert (dry.returncode, real.returncode) == (0, 0)
    peak = float(re.search(r"peak memory +([\d.]+)", dry.stdout)[1])
    assert peak >= max(row["peak_memory_gb"] for row in read_rows(tmp_path / "run/metrics.jsonl")) > 0


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU's memory is counted instead")
def test_peak_memory_is_the_processs_own_and_not_its_parents():
    ballast = torch.ones(2**28)
    child = run("-c", "from support import hardware; print(hardware.peak_memory_bytes())")
    assert 0 < int(child.stdout) < ballast.nbytes < hardware.peak_memory_bytes()
