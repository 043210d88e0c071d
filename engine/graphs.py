"""CUDA graphs of the decode step, and the KV caches that they read and write.

Destroying any graph frees a cuBLAS workspace that the others still write to (pytorch#193402). So the process has one
set of graphs, which only grows or is cleared as a whole.
"""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from engine import kv_cache
from engine.kv_cache import KVCache, Sizes, Step
from engine.switches import CUDA_GRAPHS, ON
from support.batching import round_up

if TYPE_CHECKING:
    from engine.shared import Engine

MOST_GRAPHS = 1024  # a run needs about a tenth of this


class Workspace:
    """One cache is in use at a time, so all of them lie in the same storage."""

    def __init__(self) -> None:
        self.captures = 0
        self.clear()

    def clear(self) -> None:
        self.graphs: dict[object, tuple[torch.cuda.CUDAGraph, Tensor]] = {}  # by shape, each with its output
        self.caches: dict[Sizes, KVCache] = {}
        self.storage = torch.zeros(0)
        self.engine: Engine | None = None
        self.prompt_tokens = 0

    def cache_for(self, engine: "Engine", sizes: Sizes) -> KVCache:
        dtype = torch.float32 if engine.device.type == "cpu" else engine.hf.dtype  # a CPU is slow at small bf16 ones
        prompt_tokens = round_up(sizes.prompt_tokens, kv_cache.TOKEN_BUCKET)
        if not ON[CUDA_GRAPHS]:
            return temporary_cache(engine, sizes._replace(prompt_tokens=prompt_tokens), dtype)

        if engine is not self.engine:
            self.clear()
        # Every batch gets room for the longest prompt so far, so that mixed image sizes need no graphs of their own.
        sizes = sizes._replace(prompt_tokens=max(prompt_tokens, self.prompt_tokens))
        has_grown = sizes.prompt_tokens > self.prompt_tokens or sizes.numbers > len(self.storage)
        if has_grown or len(self.graphs) > MOST_GRAPHS:
            numbers = max(sizes.numbers, len(self.storage))
            self.clear()  # frees the old storage before the new is made
            self.storage = torch.zeros(numbers, dtype=dtype, device=engine.device)
            self.pool = torch.cuda.graph_pool_handle()
            self.engine = engine
            self.prompt_tokens = sizes.prompt_tokens
        if sizes not in self.caches:
            self.caches[sizes] = KVCache(engine, sizes, self.storage, self.replay)
        return self.caches[sizes]

    def replay(self, shape: object, step: Step) -> Tensor:
        if shape not in self.graphs:
            step()  # compiles; running a step twice only writes the same keys again
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool=self.pool, capture_error_mode="thread_local"):
                output = step()
            self.graphs[shape] = graph, output
            self.captures += 1
        graph, output = self.graphs[shape]
        graph.replay()
        return output


def temporary_cache(engine: "Engine", sizes: Sizes, dtype: torch.dtype) -> KVCache:
    """Without graphs, a cache lasts for one batch."""
    storage = torch.empty(sizes.numbers, dtype=dtype, device=engine.device)
    cache = KVCache(engine, sizes, storage, run=lambda _, step: step())
    # Padding has weight 0, but must not be NaN. Without buckets only prompts have any, and the rest stays untouched.
    cache.prompt_states.zero_()
    if kv_cache.TOKEN_BUCKET > 1:
        cache.caption_states.zero_()
    return cache


WORKSPACE = Workspace()
