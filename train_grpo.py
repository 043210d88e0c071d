"""Train an image captioner by reinforcement learning. The main method is CapRL (arXiv 2509.22647), which is GRPO:

    1. sample      G captions for each image                                              rollout.py
    2. reward      r = the share of questions that a blind scorer answers from a caption  reward.py
    3. advantage   A = (r - mean of the group) / (std of the group + eps)                 advantage.py
    4. update      for each token, with ratio = p / p_old and d = log p_ref - log p:
                   loss = -min(ratio * A, clip(ratio, 1 - low, 1 + high) * A) + kl_coef * (exp(d) - d - 1)

    python train_grpo.py --config configs/demo.yaml [--setting value ...]

Axes: B images on this rank, G captions per image, T caption tokens, N tokens in a micro-batch.
"""

import math
from collections.abc import Iterator
from dataclasses import MISSING, dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from advantage import Estimator, Kind, LearnedBaseline
from data import Example, batch_indices, keep_usable, load_and_report
from evaluate import INSTRUCTION, evaluate_held_out, prepare_prompts
from model import Model, Prefix
from reward import JUDGE_PROMPT, Reward, Scorer, draw_questions
from rollout import Rollout, Sampler
from support import ranks
from support.agreement import require_agreement
from support.batching import derive_seed, prefetched
from support.errors import UserError, if_out_of_memory, run_main
from support.hardware import Stopwatch
from support.optimizer import Optimizer
from support.reward_spec import needs_questions, needs_references, parse_reward
from support.runs import step_log
from support.runs.run import Run
from support.scoring.cider import Cider
from support.settings import CommonSettings, parse_settings, setting


@dataclass(kw_only=True)
class Settings(CommonSettings):
    # Models and data
    policy: str = setting("Qwen/Qwen2.5-VL-3B-Instruct", "the captioner: a hub id or a folder")
    scorer: str = setting("Qwen/Qwen2.5-3B-Instruct", "the text-only model that answers questions; empty: none")
    train_data: str = setting(MISSING, "a data file, or scenes:train for the demo's")
    eval_data: str = setting("", "held-out data; empty: no evaluation")
    eval_split: str = setting("val", "its split, in files that have splits; training takes `train`")
    instruction: str = setting(INSTRUCTION, "what the captioner is asked")
    # 1. Sample
    steps: int = setting(1000, "rollouts to train on", least=1, may_change=True)
    images_per_step: int = setting(128, "over all ranks", least=1)
    group_size: int = setting(8, "G, captions per image", least=1)
    max_new_tokens: int = setting(2048, "T, the longest caption", least=1)
    temperature: float = setting(1.0, "of the sampler, and so of the log-probabilities", least=0.01)
    # 2. Reward
    reward: str = setting("mcq", "a sum, such as 'mcq + 0.2*length - 0.5*wrong' or my_file.py:my_function")
    questions_per_caption: int = setting(0, "0: each of the image's questions once")
    cannot_answer: bool = setting(False, "offer the scorer a 'cannot answer from the caption' option")
    check_scorer: bool = setting(True, "refuse a scorer that cannot read an answer off a caption", may_change=True)
    length_free: int = setting(2048, "the `length` reward is 1 up to this many tokens")
    length_limit: int = setting(3072, "and falls to 0 at this many")
    judge: str = setting("", "the VLM of the `judge` reward; empty: the policy before training")
    judge_prompt: str = setting(JUDGE_PROMPT, "asks for a score from 1 to 5; holds {caption}")
    # 3. Advantage
    advantage: Kind = setting("group", "the estimator; advantage.py describes each")
    beams: int = setting(3, "beam width of the `beam` baseline", least=2)
    completions: int = setting(3, "K, completions per estimate of Q", least=1)
    stride: int = setting(4, "tokens between estimates of Q", least=1)
    baseline_warmup: int = setting(5, "steps for which a learned baseline trains alone")
    # 4. Update
    kl_coef: float = setting(0.01, "weight of the KL penalty; 0 loads no reference")
    clip_low: float = setting(0.2, "the ratio is clipped at 1 - clip_low", most=1)
    clip_high: float = setting(0.2, "and at 1 + clip_high")
    loss_average: Literal["caption", "token", "constant"] = setting("caption", "as in GRPO, DAPO or Dr. GRPO")
    updates_per_rollout: int = setting(1, "clipping acts from the second on", least=1)
    forced_tokens: int = setting(0, "captions start with this many tokens of a reference, learnt by cross-entropy")
    forced_shrink: float = setting(0.0, "tokens by which that start shrinks at each step (MIXER)")
    lr: float = setting(1e-6, "AdamW's peak learning rate")
    warmup_steps: int = setting(20, "steps over which it rises")
    schedule: Literal["cosine", "constant"] = setting("cosine", "what it does after that")
    max_grad_norm: float = setting(1.0, "gradient clipping; 0: none")
    freeze_vision: bool = setting(False, "do not train the vision tower or its projection")
    lora_rank: int = setting(0, "train only adapters of this rank, on the decoder; 0: the weights themselves")
    checkpointing: bool = setting(False, "recompute activations, to save memory", may_change=True)
    # Output
    eval_every: int = setting(50, "steps between evaluations; 0: only first and last", may_change=True)
    save_every: int = setting(50, "steps between checkpoints; 0: only the last", may_change=True)
    keep_checkpoints: int = setting(2, "older ones are deleted", least=1, may_change=True)
    tracker: Literal["none", "tensorboard", "wandb"] = setting("none", "where else the logs go", may_change=True)

    def __post_init__(self) -> None:
        if self.group_size < 2 and self.advantage in ("group", "leave_one_out"):
            raise UserError(
                f"setting group_size must be at least 2, since advantage {self.advantage} compares captions"
            )
        if needs_questions(parse_reward(self.reward)) and not self.scorer:
            raise UserError(f"setting scorer is empty, but the reward '{self.reward}' needs one")
        if self.length_limit <= self.length_free:
            raise UserError("setting length_limit must be above length_free")
        if "{caption}" not in self.judge_prompt:
            raise UserError("setting judge_prompt must hold {caption}")


def token_losses(
    logprobs: Tensor, old: Tensor, reference: Tensor, advantages: Tensor, forced: Tensor, settings: Settings
) -> tuple[Tensor, Tensor, Tensor]:
    """Each token's loss, its KL estimate, and whether clipping has cut its gradient. Every tensor is [N]."""
    ratio = (logprobs - old).exp()
    unclipped = ratio * advantages
    clipped = ratio.clamp(1 - settings.clip_low, 1 + settings.clip_high) * advantages
    d = reference - logprobs
    kl = d.exp() - d - 1  # never negative, and its mean over samples is KL(policy || reference)
    loss = -torch.minimum(unclipped, clipped) + settings.kl_coef * kl
    return torch.where(forced, -logprobs, loss), kl, clipped < unclipped  # a forced token gets cross-entropy


def token_weights(mask: Tensor, settings: Settings) -> Tensor:
    """[B, G, T]: each token's share of the step's loss. Totals span all ranks, so no split of the batch changes it."""
    captions = ranks.total(mask.shape[0] * mask.shape[1])
    match settings.loss_average:
        case "caption":  # within each caption, then over captions
            return mask / (mask.sum(-1, keepdim=True) * captions)
        case "token":  # over all the step's tokens
            return mask / ranks.total(int(mask.sum()))
        case "constant":  # the only one that does not divide by a sampled length, and so has no bias
            return mask / (captions * settings.max_new_tokens)


def learning_rate(step: int, settings: Settings) -> float:
    if step < settings.warmup_steps:
        return settings.lr * (step + 1) / settings.warmup_steps
    progress = (step - settings.warmup_steps) / (settings.steps - settings.warmup_steps)
    return settings.lr * ((1 + math.cos(math.pi * progress)) / 2 if settings.schedule == "cosine" else 1)


@dataclass
class Batch:
    examples: list[Example]  # with this step's questions
    prompts: list[Prefix]
    seeds: list[int]
    unreadable: list[str]


class Trainer:
    def __init__(self, settings: Settings, train: list[Example], held_out: list[Example]) -> None:
        self.settings, self.train, self.held_out = settings, train, held_out
        terms = parse_reward(settings.reward)

        self.scorer = None
        if settings.scorer and (needs_questions(terms) or any(example.questions for example in held_out)):
            self.scorer = Scorer(Model(settings.scorer, "scorer", settings), settings.sampler == "generate")
        if self.scorer and needs_questions(terms) and settings.check_scorer:
            self.scorer.require_reading()
        cider = Cider((example.captions for example in train), count_end=True) if "cider" in terms else None
        judge = Model(settings.judge or settings.policy, "judge", settings) if "judge" in terms else None
        lengths = settings.length_free, settings.length_limit
        self.reward = Reward(terms, self.scorer, cider, judge, settings.judge_prompt, *lengths)

        self.policy = Model(settings.policy, "policy", settings)
        self.policy.unfreeze(settings.freeze_vision, settings.checkpointing, settings.lora_rank, settings.seed)
        self.reference = self.policy.as_reference() if settings.kl_coef else None
        self.optimizer = Optimizer(self.policy.hf, settings.max_grad_norm)
        self.optimizers = {"optimizer": self.optimizer}  # what a checkpoint holds
        self.sampler = Sampler(
            self.policy, settings.max_new_tokens, settings.temperature, settings.sampler, settings.sampling_tokens
        )

        baseline = None
        if settings.advantage in ("learned", "monte_carlo"):
            baseline = LearnedBaseline(self.policy, settings.baseline_warmup, settings.seed)
            self.optimizers["baseline"] = baseline.optimizer
        self.estimator = Estimator(
            settings.advantage, self.sampler, settings.beams, settings.completions, settings.stride, baseline
        )

    def batch(self, step: int) -> Batch:
        """This rank's images. Their questions and seeds depend only on the seed, the step and their place in it."""
        settings, batch = self.settings, Batch([], [], [], [])
        indices = batch_indices(len(self.train), step, settings.images_per_step, settings.seed)
        for place, index in ranks.share(list(enumerate(indices))):
            seed = derive_seed(settings.seed, step, place)
            example = draw_questions(self.train[index], settings.questions_per_caption, seed, settings.cannot_answer)
            ready, unreadable = prepare_prompts(self.policy, [example], settings.instruction)
            batch.unreadable += [cause for _, cause in unreadable]
            for _, prompt in ready:
                batch.examples.append(example)
                batch.prompts.append(prompt)
                batch.seeds.append(seed)
        return batch

    def step(self, step: int, batches: Iterator[Batch]) -> step_log.StepLog:
        settings, watch = self.settings, Stopwatch()
        batch = next(batches)
        watch.lap("data")

        # 1. Sample. In CapRL nothing is forced; cross-entropy forces the whole caption, and MIXER its start.
        start = max(0, math.ceil(settings.forced_tokens - settings.forced_shrink * step))
        references = [example.captions for example in batch.examples]
        forced = self.sampler.reference_starts(references, settings.group_size, batch.seeds, start)
        rollout = self.sampler.sample(batch.prompts, settings.group_size, batch.seeds, forced)
        watch.lap("sample")

        # 2. Reward
        scores = self.reward(batch.examples, rollout.captions)
        watch.lap("reward")

        # 3. Advantage. Some estimators write and score further captions of the same images.
        def score(captions: Any) -> Tensor:
            return self.reward(batch.examples, captions).total

        advantages = self.estimator(scores.total, rollout, batch.prompts, batch.seeds, score, step)
        advantages = advantages.to(rollout.logprobs) * rollout.sampled  # [B, G, T]
        watch.lap("advantage")

        # 4. Update
        metrics = self.update(batch.prompts, rollout, advantages, learning_rate(step, settings))
        watch.lap("update")
        return step_log.describe(batch, rollout, scores, advantages, metrics | watch.seconds())

    @if_out_of_memory("lower --micro_batch_tokens, or set --checkpointing")
    def update(self, prompts: list[Prefix], rollout: Rollout, advantages: Tensor, lr: float) -> dict[str, Any]:
        settings, tokens = self.settings, rollout.tokens
        weights = token_weights(rollout.mask, settings)
        # A caption with no advantage, no forced token and no KL penalty has no gradient, so it needs no pass.
        has_gradient = ((advantages != 0) | rollout.forced).any(-1, keepdim=True) | (settings.kl_coef > 0)
        micro_batches = list(self.policy.micro_batches(prompts, rollout.mask & has_gradient))

        old, reference = torch.zeros_like(advantages), torch.zeros_like(advantages)  # [B, G, T] log-probabilities
        seen = []  # for the logs
        for update in range(settings.updates_per_rollout):
            for mask in micro_batches:
                if update == 0 and self.reference:
                    reference[mask] = self.reference.logprobs(prompts, tokens, mask, settings.temperature)
                logprobs = self.policy.logprobs(prompts, tokens, mask, settings.temperature)  # [N]
                if update == 0:  # the weights are still those that sampled, so p_old needs no pass of its own
                    old[mask] = logprobs.detach()
                anchor = reference[mask] if self.reference else logprobs.detach()
                forced = rollout.forced[mask]
                loss, kl, clipped = token_losses(logprobs, old[mask], anchor, advantages[mask], forced, settings)
                (loss * weights[mask]).sum().backward()
                seen.append(step_log.token_figures(loss, logprobs, kl, clipped, forced, self.reference is not None))

            gap = require_agreement((old - rollout.logprobs)[rollout.sampled & has_gradient], settings.temperature)
            grad_norm = self.optimizer.step(lr)

        return step_log.token_means(seen) | {"logprob_gap": gap, "grad_norm": grad_norm, "lr": lr}

    def evaluate(self) -> tuple[dict[str, Any], list[dict[str, Any]]]:
        return evaluate_held_out(self.sampler, self.scorer, self.held_out, self.settings.instruction)


def load_data(settings: Settings) -> tuple[list[Example], list[Example]]:
    terms = parse_reward(settings.reward)
    needs = {"questions": needs_questions(terms), "captions": needs_references(terms) or settings.forced_tokens > 0}
    root = settings.image_root
    train = load_and_report(settings.train_data, root, "train")
    held_out = load_and_report(settings.eval_data, root, settings.eval_split) if settings.eval_data else []
    return keep_usable(train, settings.train_data, **needs), held_out


def main(settings: Settings) -> None:
    train, held_out = load_data(settings)
    with Run(settings, train, held_out) as run:
        if run.finished:
            return
        trainer = Trainer(settings, train, held_out)
        run.start(trainer.policy, trainer.optimizers)  # resumes, if there is a checkpoint
        if run.step == 0:
            run.log_evaluation(*trainer.evaluate())
        steps = range(run.step, settings.steps)
        batches = prefetched(trainer.batch, steps)
        for step in steps:
            run.log_step(trainer.step(step, batches))
            if run.due(settings.eval_every):
                run.log_evaluation(*trainer.evaluate())
            run.save_if_due()
        run.finish()


def command() -> None:
    settings = parse_settings(Settings, __doc__)
    with ranks.job(settings.ranks, at_most=settings.images_per_step):
        main(settings)


if __name__ == "__main__":
    run_main(command)
