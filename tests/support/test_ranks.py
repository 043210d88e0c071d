"""Real processes on gloo."""

import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import rank_worker
import torch
from helpers import ROOT, read_rows, relative_error, run, train, weights

from bench.kills import children, wait_until
from support import files

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="these compare with one process on the CPU")
TORCHRUN = ["-m", "torch.distributed.run"]


@pytest.mark.parametrize("count", [2, 8])
def test_any_number_of_ranks_gives_the_same_gradient_and_holds_the_same_weights(flags, tmp_path, count):
    arguments = flags(images_per_step=5, reward="tests/rank_worker.py:odd_images_tie")
    finished = run(*TORCHRUN, "--standalone", f"--nproc-per-node={count}", "tests/rank_worker.py", tmp_path, *arguments)
    assert finished.returncode == 0, finished.stderr
    results = [torch.load(tmp_path / f"{rank}.pt") for rank in range(count)]
    for case, alone in rank_worker.all_cases(arguments).items():
        parts, size = [result[case] for result in results], len(alone["gradient"])
        assert not rank_worker.FIRST_RANK & set(parts[1]["images"])
        assert 2 < alone["metrics"]["length"] < 8
        assert relative_error(torch.cat([part["gradient"] for part in parts])[:size], alone["gradient"]) < 1e-5
        assert all(torch.equal(part["weights"], parts[0]["weights"]) for part in parts)
        assert relative_error(parts[0]["weights"][:size], alone["weights"]) < 1e-4
        assert parts[0]["state_bytes"] == pytest.approx(alone["state_bytes"] / count, rel=0.01)
        for name in ("reward", "length", "zero_variance_groups", "entropy", "grad_norm"):
            assert parts[-1]["metrics"][name] == pytest.approx(alone["metrics"][name], rel=1e-3)


def test_the_wait_for_a_slow_rank_is_a_phase_of_its_own(flags, tmp_path):
    (tmp_path / "slow.py").write_text(
        "import os, time\n"
        "def reward(examples, captions):\n"
        "    time.sleep(4 * int(os.environ['RANK']))\n"
        "    return [[len(text) for text in group] for group in captions]\n"
    )
    finished = run("train_grpo.py", *flags(ranks=2, steps=1, reward=f"{tmp_path}/slow.py:reward"))
    assert finished.returncode == 0, finished.stderr
    [row] = read_rows(tmp_path / "run/metrics.jsonl")
    assert row["seconds_wait"] > 2 > row["seconds_update"]
    assert row["seconds"] == pytest.approx(sum(row[name] for name in row if name.startswith("seconds_")), abs=0.01)


def test_two_nodes_continue_one_processs_run_and_one_process_continues_theirs(flags, tmp_path, held_out):
    options = {
        "images_per_step": 3,
        "eval_data": held_out,
        "eval_every": 2,
        "advantage": "monte_carlo",
        "baseline_warmup": 1,
    }
    whole = train(flags(**options, steps=6, out=tmp_path / "whole"))
    out = train(flags(**options, steps=2))
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    job = [sys.executable, *TORCHRUN, "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    nodes = [
        subprocess.Popen([*job, f"--node-rank={node}", "train_grpo.py", *flags(**options, steps=4)], cwd=ROOT)
        for node in (0, 1)
    ]
    assert [node.wait(200) for node in nodes] == [0, 0]
    assert len([*out.glob("checkpoints/step-000004/baseline/*")]) == 2
    train(flags(**options, steps=6))
    ours, theirs = (
        torch.cat([part.flatten() for part in weights(folder / "final").values()]) for folder in (out, whole)
    )
    assert relative_error(ours, theirs) < 1e-4
    assert read_rows(out / "eval.jsonl") == read_rows(whole / "eval.jsonl")


def start(flags, out):
    process = subprocess.Popen(
        [sys.executable, "train_grpo.py", *flags], cwd=ROOT, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    wait_until(lambda: len(files.read_lines(Path(out) / "metrics.jsonl")) >= 2, process)
    return process


@pytest.mark.parametrize(("count", "number"), [(1, signal.SIGINT), (3, signal.SIGTERM)])
def test_a_signal_saves_and_exits_and_meanwhile_the_folder_is_taken(flags, tmp_path, count, number):
    process = start(flags(steps=9999, ranks=count), tmp_path / "run")
    assert len(children(process)) == (2 if count > 1 else 0)  # no more ranks than images
    with pytest.raises(Exception, match="in use by a job that is still running"):
        train(flags(steps=9999))
    process.send_signal(number)
    output = process.communicate(timeout=100)[0]
    step = len(read_rows(tmp_path / "run/metrics.jsonl"))
    assert (process.returncode, "Traceback" in output) == (128 + number, False)
    assert f"saved at step {step}" in output
    assert json.loads((tmp_path / f"run/checkpoints/step-{step:06}/caprl.json").read_text())["step"] == step


def test_a_dead_rank_ends_the_job_with_a_message(flags, tmp_path):
    process = start(flags(steps=9999, ranks=2), tmp_path / "run")
    os.kill(max(children(process)), signal.SIGKILL)
    output = process.communicate(timeout=100)[0]
    assert (process.returncode, "Traceback" in output) == (1, False)
    assert "error: rank 1 died (SIGKILL)" in output


def test_a_fault_on_one_rank_skips_the_step_on_all_and_is_reported_once(flags, tmp_path):
    (file := tmp_path / "huge.py").write_text(
        "import os\ndef f(examples, captions): return [[1e300 if os.environ['RANK'] == '1' else 1, 0, 0]]"
    )
    finished = run("train_grpo.py", *flags(reward=f"{file}:f", advantage="reinforce", ranks=2, steps=9))
    assert (finished.returncode, finished.stderr.count("error:"), "Traceback" in finished.stderr) == (1, 1, False)
    assert "5 gradients in a row were not finite" in finished.stderr
    assert [row["grad_norm"] for row in read_rows(tmp_path / "run/metrics.jsonl")] == [None] * 4


def test_evaluation_and_curation_on_two_ranks_equal_one(tiny, data, tmp_path):
    commands = {
        "scores.jsonl": ["evaluate.py", "--policy", tiny("qwen3_vl"), "--scorer", tiny("t5"), "--max_new_tokens=6"],
        "": ["curate.py", "filter", "--model", tiny("idefics3"), "--min_with_image=0.25", "--min_questions=1"],
    }
    for result, command in commands.items():
        outs = [tmp_path / f"{command[0]}-{count}.out" for count in (1, 2)]
        for count, out in enumerate(outs, 1):
            finished = run(*command, "--data", data, "--out", out, f"--ranks={count}", "--precision=fp32")
            assert finished.returncode == 0, finished.stderr
        assert read_rows(outs[0] / result) == read_rows(outs[1] / result)
        assert [row["id"] for row in read_rows(outs[1] / result)] == [f"test-{index}" for index in range(5)]
