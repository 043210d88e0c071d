"""For families that the engine does not know: an image's prefix still runs once, through Hugging Face's own KV cache.

The layers and the decoding loop stay Hugging Face's. A model with recurrent layers has no such cache, and fails the
start-up check.

Axes: R rows, K key heads, P prefix tokens, T branch tokens, D head size, V vocabulary.
"""

import inspect
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers.cache_utils import DynamicCache

from support.batching import chunks
from support.forks import Fork, Prefix, padded_batch

if TYPE_CHECKING:
    from model import PlainPath

TEXT_INPUTS = ("input_ids", "attention_mask")


# An ordinary cache grows at every call. These two do not, so checkpointing may run a layer again.


class Recording(DynamicCache):
    def __init__(self) -> None:
        super().__init__()
        self.by_layer: dict[int, tuple[Tensor, Tensor]] = {}  # keys and values, each [1, K, P, D]

    def update(self, keys: Tensor, values: Tensor, layer: int, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        self.by_layer.setdefault(layer, (keys, values))
        return keys, values


class Continuing(DynamicCache):
    def __init__(self, prefix: Recording) -> None:
        super().__init__()
        for layer, (keys, values) in prefix.by_layer.items():
            super().update(keys, values, layer)

    def update(self, keys: Tensor, values: Tensor, layer: int, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        """[R, K, T, D] to [R, K, P + T, D]."""
        prefix: Any = self.layers[layer]
        keys = torch.cat([prefix.keys.expand(len(keys), -1, -1, -1), keys], 2)
        values = torch.cat([prefix.values.expand(len(values), -1, -1, -1), values], 2)
        return keys, values


class AnyFamilyPath:
    """It has the plain path's methods, and gives logits as that does."""

    def __init__(self, plain: "PlainPath") -> None:
        self.plain = plain
        self.hf: Any = plain.hf
        self.on_logits = plain.on_logits
        self.split_into_passes = plain.split_into_passes
        is_renamed = "cache" in inspect.signature(self.hf.forward).parameters  # since transformers 5.17
        self.cache_name = "cache" if is_renamed else "past_key_values"

    def forward(self, forks: Sequence[Fork]) -> Tensor:
        logits = []
        for prefix, branches in forks:
            first, cache = self.run_prefix(prefix)
            for row, branch in zip(self.run_branches(branches, cache), branches):
                logits += [first, row[: len(branch)]]
        return torch.cat(logits)

    def next_token_logits(self, forks: Sequence[Fork], candidates: Tensor) -> Tensor:
        if any("pixel_values" not in fork.prefix.inputs for fork in forks):  # short prefixes gain more from batching
            return self.plain.next_token_logits(forks, candidates)
        logits = []
        for fork in forks:
            _, cache = self.run_prefix(fork.prefix)
            for branches in chunks(fork.branches, max(1, self.plain.token_budget // fork.longest)):
                ends = torch.tensor([len(branch) - 1 for branch in branches], device=self.hf.device)
                positions, place = ends.unique(return_inverse=True)
                for row, end in zip(self.run_branches(branches, cache, positions), place):
                    logits.append(row[end][candidates])
        return torch.stack(logits)

    def generate(self, forks: Sequence[Fork], **options: object) -> None:
        """Each fork has the same number of branches, all empty. `options` has the callback that takes the tokens."""
        group_size = len(forks[0].branches)
        all_but_last_token = [Fork(prefix.cut_to(len(prefix) - 1), [[]]) for prefix, _ in forks]
        inputs = padded_batch(all_but_last_token, self.hf, side="left")
        cache = self.hf.generate(**inputs, max_new_tokens=1, use_cache=True, return_dict_in_generate=True)[
            self.cache_name
        ]
        cache.batch_repeat_interleave(group_size)
        model = self.hf.base_model
        if getattr(model, "rope_deltas", None) is not None:  # where Qwen and GLM keep each row's next position
            model.rope_deltas = model.rope_deltas.repeat_interleave(group_size, 0)

        texts = []
        for prefix, branches in forks:
            without_image = {name: prefix.inputs[name] for name in TEXT_INPUTS}
            texts.append(Fork(Prefix(without_image), branches))
        inputs = padded_batch(texts, self.hf, side="left")
        self.hf.generate(**inputs, **options, **{self.cache_name: cache}, use_cache=True)

    def run_prefix(self, prefix: Prefix) -> tuple[Tensor, Continuing]:
        """The [1, V] logits after it, and its keys and values."""
        for name, value in prefix.inputs.items():  # branches get only tokens, which the model takes for text
            if name not in TEXT_INPUTS and prefix.is_per_token(value) and "token_type" not in name:
                raise NotImplementedError(f"its branches would need {name}")
        recording = Recording()
        inputs = padded_batch([Fork(prefix, [[]])], self.hf, side="right")
        output = self.hf(**inputs, **{self.cache_name: recording}, use_cache=True, logits_to_keep=1)
        return output.logits[0, -1:], Continuing(recording)

    def run_branches(self, branches: Sequence[list[int]], cache: Continuing, positions: Tensor | int = 0) -> Tensor:
        """[R, positions, V], where 0 means all. Padding comes last, so no token sees it."""
        rows = [torch.tensor(branch or [0]) for branch in branches]
        input_ids = pad_sequence(rows, batch_first=True).to(self.hf.device)
        return self.hf(input_ids=input_ids, **{self.cache_name: cache}, use_cache=True, logits_to_keep=positions).logits
