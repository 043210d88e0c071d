"""Faults planted in each fast mechanism are caught at start, and the run then has the right gradient."""

import pytest
import torch
import transformers
from graphs import Graph, use_graphs
from helpers import FAMILIES, load, read_rows, relative_error, run, step_gradient, train, trainer_from
from stand_ins import documented_flash_kernel

from engine import attention, compiling
from engine.switches import COMPILING, CUDA_GRAPHS, DECODE_KERNEL, FLASH_ATTENTION, ON

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="these act a GPU out; test_gpu.py has the real one")


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    use_graphs(monkeypatch)
    monkeypatch.setitem(ON, FLASH_ATTENTION, True)
    monkeypatch.setattr(attention, "has_flash_kernel", lambda *_: ON[FLASH_ATTENTION])  # in fp32 too
    monkeypatch.setattr(attention, "flash_kernel", lambda: documented_flash_kernel)
    monkeypatch.setattr("engine.towers.IMAGES_PER_CALL", 64)
    monkeypatch.setitem(ON, COMPILING, True)
    monkeypatch.setattr(compiling, "compiled", lambda function: function)


def compiler_that_raises(monkeypatch):
    def compiled(_):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(compiling, "compiled", compiled)


def compiler_that_is_wrong(monkeypatch):
    def compiled(function):
        return (lambda *arguments: function(*arguments) * 1.1) if function.__name__ == "rotate" else function

    monkeypatch.setattr(compiling, "compiled", compiled)


def compiler_that_is_wrong_in_backward(monkeypatch):
    def compiled(function):
        def half_detached(*arguments):
            output = function(*arguments)
            return (output + output.detach()) / 2

        return half_detached if function.__name__ == "after_attention" else function

    monkeypatch.setattr(compiling, "compiled", compiled)


def compiler_that_is_wrong_when_recomputing(monkeypatch):
    def compiled(function):
        def drifting(layer, hidden, *rest):
            is_in_backward = torch._C._current_graph_task_id() >= 0
            return function(layer, hidden + is_in_backward, *rest)

        return drifting if function.__name__ == "after_attention" else function

    monkeypatch.setattr(compiling, "compiled", compiled)


def kernel_that_is_wrong_in_backward(monkeypatch):
    def kernel(query, key, *rest, **options):
        return documented_flash_kernel(query, (key + key.detach()) / 2, *rest, **options)

    monkeypatch.setattr(attention, "flash_kernel", lambda: kernel)


def graph_that_replays_stale_data(monkeypatch):
    monkeypatch.setattr(Graph, "replay", lambda _: None)


@pytest.mark.parametrize(
    ("plant", "mechanism"),
    [
        (compiler_that_raises, COMPILING),
        (compiler_that_is_wrong, COMPILING),
        (compiler_that_is_wrong_in_backward, COMPILING),
        (compiler_that_is_wrong_when_recomputing, COMPILING),
        (kernel_that_is_wrong_in_backward, FLASH_ATTENTION),
        (graph_that_replays_stale_data, CUDA_GRAPHS),
    ],
)
def test_a_faulty_mechanism_alone_is_turned_off(flags, as_on_a_gpu, monkeypatch, capsys, plant, mechanism):
    plant(monkeypatch)
    trainer = trainer_from(flags())
    assert trainer.policy.engine
    assert {name for name in ON if not ON[name]} == {mechanism, DECODE_KERNEL}  # no graph here can replay Triton
    assert capsys.readouterr().out.count(f"Going on without {mechanism}") == 1
    assert relative_error(step_gradient(trainer), step_gradient(trainer_from(flags(sampler="generate")))) < 1e-4
    assert len(read_rows(train(flags()) / "metrics.jsonl")) == 2


def test_a_tower_whose_images_see_each_other_takes_the_plain_path(tiny, as_on_a_gpu, monkeypatch, capsys):
    windows = attention.Windows
    monkeypatch.setitem(ON, FLASH_ATTENTION, False)
    monkeypatch.setattr(
        attention, "Windows", lambda lengths, device: windows([sum(lengths)] if len(lengths) == 2 else lengths, device)
    )
    assert not load(tiny("qwen3_vl")).engine
    assert "the engine got Hugging Face's logits wrong" in capsys.readouterr().out


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_model_with_a_feature_that_the_engine_ignores_takes_the_plain_path(
    flags, tiny, monkeypatch, capsys, precision
):
    mlp_type = transformers.models.llama.modeling_llama.LlamaMLP
    forward = mlp_type.forward
    monkeypatch.setattr(mlp_type, "forward", lambda mlp, hidden: forward(mlp, hidden) * 0.5)  # as Granite scales it
    monkeypatch.setattr("model.start_any_family", lambda *_: None)  # it would round differently
    options = {"policy": tiny("idefics3"), "precision": precision, "reward": "tests/helpers.py:vowels"}
    trainer = trainer_from(flags(**options))
    assert "own layers, which is slower: the engine got" in capsys.readouterr().out
    assert not trainer.policy.engine
    assert not any(
        "forward" in vars(module) or "Fused" in type(module).__name__ for module in trainer.policy.hf.modules()
    )
    assert torch.equal(step_gradient(trainer), step_gradient(trainer_from(flags(**options, sampler="generate"))))


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("family", [*FAMILIES, "smolvlm", "qwen2", "qwen3", "llama", "t5"])
def test_a_healthy_model_trips_nothing(tiny, as_on_a_gpu, monkeypatch, family, precision):
    role = "policy" if family in (*FAMILIES, "smolvlm") else "scorer"
    assert load(tiny(family), role, precision=precision).engine
    assert [name for name in ON if not ON[name]] == [DECODE_KERNEL]


def test_a_fault_on_one_rank_turns_the_mechanism_off_on_all(flags, tmp_path):
    (tmp_path / "one_bad_rank.py").write_text(
        "import os, sys\nsys.path.insert(0, '.')\nimport train_grpo\nfrom engine import compiling, switches\n"
        "switches.ON[switches.COMPILING] = True\n"
        "compiling.compiled = lambda function: function if os.environ['RANK'] == '0' else 1 / 0\n"
        "train_grpo.run_main(lambda: train_grpo.command() or os.write(1, b'on: %r' % switches.ON[switches.COMPILING]))"
    )
    finished = run(tmp_path / "one_bad_rank.py", *flags(ranks=2))
    assert finished.returncode == 0, finished.stderr
    assert finished.stdout.count("Going on without compiling, which raised ZeroDivisionError") == 1
    assert finished.stdout.count("on: False") == 2
    assert finished.stdout.count("CPU, fp32, 2 ranks, torch") == 1
