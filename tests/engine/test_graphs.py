"""No CUDA graph may outlive another: destroying one frees a workspace that the others write to."""

import weakref

import pytest
import torch
from graphs import Graph, use_graphs
from helpers import noise_image, read_rows, train, write_rows

from engine.graphs import WORKSPACE

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="this watches the stand-in's graphs")


@pytest.mark.parametrize("config", ["caprl", "caprl_lora"])
def test_a_run_with_evaluation_and_mixed_image_sizes_never_replays_after_a_graph_died(
    flags, data, tmp_path, monkeypatch, config
):
    use_graphs(monkeypatch)
    alive, survivors, replays = weakref.WeakSet(), weakref.WeakSet(), []

    class Watched(Graph):
        def __init__(self):
            super().__init__()
            alive.add(self)
            weakref.finalize(self, lambda: survivors.update(alive))

        def replay(self):
            replays.append(self in survivors)
            super().replay()

    monkeypatch.setattr(torch.cuda, "CUDAGraph", Watched)
    rows = []
    for index in range(12):
        noise_image(56 + 28 * (index % 5), 56 + 28 * (index % 3), index).save(tmp_path / f"{index}.png")
        rows.append(read_rows(data)[0] | {"id": index, "image": f"{index}.png"})
    sources = {
        "train_data": write_rows(tmp_path / "a.jsonl", rows[:7]),
        "eval_data": write_rows(tmp_path / "b.jsonl", rows[7:]),
    }
    before = WORKSPACE.captures
    train(["--config", config, *flags(**sources, steps=6, eval_every=2, max_image_tokens=24, max_new_tokens=12)])
    assert 4 < WORKSPACE.captures - before < 20
    assert len(replays) > 100
    assert not any(replays)
    assert len(alive) == len(WORKSPACE.graphs)  # those that were cleared are really gone
