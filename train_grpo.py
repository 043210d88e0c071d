"""Train an image captioner by reinforcement learning. The main method is CapRL (arXiv 2509.22647), which is GRPO:

    1. sample      a group of G captions for each image                                   rollout.py
    2. reward      r = the share of questions that a blind scorer answers from a caption  reward.py
    3. advantage   A = (r - mean of the group) / (std of the group + eps)                 group_relative
    4. update      for each token, with ratio = p / p_old and log_ratio = log(p_ref / p):
                   loss = -min(ratio * A, clip(ratio, 1 - low, 1 + high) * A)             clipped_loss
                          + kl_coef * (exp(log_ratio) - log_ratio - 1)                    kl_penalty

p is the token's probability under the policy (the captioner in training), p_old under the weights that sampled it, and
p_ref under the reference (a frozen copy of the policy before training). With one update per rollout, the default, the
ratio is 1 and nothing is clipped.

    python train_grpo.py --config configs/demo.yaml [--setting value ...]

The same loop runs the older methods (cross-entropy, SCST, MIXER). For GRPO, skip whatever says `forced` or `estimator`.
A rank is one process, on one GPU. Each takes its share of a step's images, and their gradients are summed.
Axes: B images on this rank, G captions per image, T caption tokens, C captions in a micro-batch.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from advantage import Estimator, EstimatorSettings, forced_starts
from data import Example, batch_indices
from evaluate import INSTRUCTION
from model import Model
from reward import Reward, draw_questions
from rollout import Rollout, Sampler
from support import ranks
from support.agreement import require_agreement
from support.batching import derive_seed, prefetched
from support.errors import UserError, if_out_of_memory, run_main
from support.forks import Batch, Prefix
from support.optimizer import Optimizer
from support.reward_spec import RewardSettings
from support.runs.dry_run import dry_run
from support.runs.run import Run, RunSettings
from support.runs.step_log import StepLog
from support.settings import parse_settings, setting
from support.training.checks import check_settings, has_gradient_without_advantage, implied_defaults
from support.training.examples import load_data
from support.training.models import frozen_copy, load_judge, load_scorer, unfreeze

# GRPO, in three functions


def group_relative(rewards: Tensor) -> Tensor:
    """The advantage: how much better each caption is than the others of its image. [B, G] to [B, G]."""
    rewards = rewards - rewards[:, :1]  # a shift leaves A as it is, and makes equal rewards give exactly 0
    deviations = rewards - rewards.mean(1, keepdim=True)
    variance = deviations.square().sum(1, keepdim=True) / (rewards.shape[1] - 1)
    return deviations / (variance.sqrt() + 1e-4)


def clipped_loss(ratio: Tensor, advantages: Tensor, clip_low: float, clip_high: float) -> Tensor:
    """PPO's clipped surrogate. Once a token has moved far enough the way its advantage asks, it gets no gradient."""
    unclipped = ratio * advantages
    clipped = ratio.clamp(1 - clip_low, 1 + clip_high) * advantages
    return -torch.minimum(unclipped, clipped)


def kl_penalty(logprobs: Tensor, reference_logprobs: Tensor) -> Tensor:
    """The k3 estimator: never negative, and its mean over the policy's own samples is KL(policy || reference).

    With the samples held fixed, as here and in the GRPO paper, its gradient is that of KL(reference || policy).
    """
    log_ratio = reference_logprobs - logprobs
    return log_ratio.exp() - log_ratio - 1


@dataclass(kw_only=True)
class Settings(EstimatorSettings, RewardSettings, RunSettings):
    """GRPO's own settings. The base classes hold those of the older methods, the reward, and the models and files."""

    images_per_step: int = setting(128, "images in one step, over all ranks", least=1, section="Sampling")
    group_size: int = setting(8, "G, the captions that are sampled for each image", least=1)
    max_new_tokens: int = setting(2048, "T, the most tokens in a caption", least=1)
    temperature: float = setting(1.0, "divides the logits, in sampling and in the loss alike", least=0.01)
    instruction: str = setting(INSTRUCTION, "what the captioner is asked about each image")

    kl_coef: float = setting(0.01, "weight of the KL penalty; 0 loads no reference", section="The loss")
    clip_low: float = setting(0.2, "the ratio p / p_old is clipped below at 1 - clip_low", most=1)
    clip_high: float = setting(0.2, "the ratio p / p_old is clipped above at 1 + clip_high")
    loss_average: Literal["caption", "token", "constant"] = setting(
        "caption", "how token losses are averaged: as in GRPO, DAPO or Dr. GRPO"
    )
    updates_per_rollout: int = setting(1, "optimizer steps on each rollout; clipping acts from the second", least=1)

    lr: float = setting(1e-6, "AdamW's peak learning rate", section="The optimizer")
    warmup_steps: int = setting(20, "steps over which the learning rate rises to its peak")
    schedule: Literal["cosine", "constant"] = setting("cosine", "the learning rate's course after the warm-up")
    max_grad_norm: float = setting(1.0, "the gradient is scaled down to this norm; 0: never")

    def implied_defaults(self) -> dict[str, object]:
        return implied_defaults(self)

    def check(self) -> None:
        if self.group_size < 2 and self.advantage in ("group", "leave_one_out"):
            raise UserError(f"setting group_size must be at least 2: advantage {self.advantage} compares captions")
        check_settings(self)


# The loss


@dataclass
class Tokens:
    """What the loss sees of a micro-batch. Every tensor is [C, T]: a row is one whole caption, with zeros after it."""

    logprobs: Tensor  # log p, with a gradient
    old_logprobs: Tensor  # log p_old
    reference_logprobs: Tensor  # log p_ref
    advantages: Tensor
    mask: Tensor  # true up to the caption's end
    forced: Tensor  # true where the older methods gave the token; never in CapRL
    entropy: Callable[[], Tensor]  # with a gradient, for a loss that wants it


class Losses(NamedTuple):
    """Each is [C, T]. Only `total` is trained on; the others are logged."""

    total: Tensor
    kl: Tensor
    was_clipped: Tensor  # true where clipping has cut the gradient


def token_losses(tokens: Tokens, settings: Settings) -> Losses:
    """Each token's loss. A new term goes here: docs/forking.md has examples."""
    ratio = (tokens.logprobs - tokens.old_logprobs).exp()
    loss = clipped_loss(ratio, tokens.advantages, settings.clip_low, settings.clip_high)
    was_clipped = loss > -ratio * tokens.advantages  # the minimum took the clipped term

    kl = torch.zeros_like(loss)
    if settings.kl_coef > 0:
        kl = kl_penalty(tokens.logprobs, tokens.reference_logprobs)
        loss = loss + settings.kl_coef * kl

    loss = torch.where(tokens.forced, -tokens.logprobs, loss)  # a given token gets cross-entropy instead
    return Losses(loss, kl, was_clipped)


def token_weights(mask: Tensor, settings: Settings) -> Tensor:
    """[B, G, T]: each token's share of the step's loss. Totals span all ranks, so no split of the batch changes it."""
    captions = ranks.total(mask.shape[0] * mask.shape[1])
    match settings.loss_average:
        case "caption":  # GRPO: the mean within each caption, and then over captions
            return mask / (mask.sum(-1, keepdim=True) * captions)
        case "token":  # DAPO: the mean over all the step's tokens
            return mask / ranks.total(int(mask.sum()))
        case "constant":  # Dr. GRPO: a fixed divisor, since dividing by a sampled length biases the gradient
            return mask / (captions * settings.max_new_tokens)


def learning_rate(step: int, settings: Settings) -> float:
    if step < settings.warmup_steps:
        return settings.lr * (step + 1) / settings.warmup_steps
    if settings.schedule == "constant":
        return settings.lr
    progress = (step - settings.warmup_steps) / (settings.steps - settings.warmup_steps)
    return settings.lr * (1 + math.cos(math.pi * progress)) / 2


# The step


class Trainer:
    def __init__(self, settings: Settings, train: list[Example], held_out: list[Example]) -> None:
        self.settings = settings
        self.train = train
        self.held_out = held_out

        self.scorer = load_scorer(settings, train, held_out)
        self.policy = Model(settings.policy, "policy", settings)
        unfreeze(self.policy, settings)  # every weight, the vision tower's too, unless settings say less
        self.reference = frozen_copy(self.policy) if settings.kl_coef > 0 else None
        self.judge = load_judge(settings, self.policy, self.reference)  # None in CapRL
        self.reward = Reward(settings, self.scorer, self.judge, train)

        self.optimizer = Optimizer(self.policy.hf, settings.max_grad_norm)  # AdamW, sharded over the ranks (ZeRO-1)
        self.sampler = Sampler(self.policy, settings.max_new_tokens, settings.temperature)
        self.estimator = Estimator(settings, self.sampler, self.reward)

        # A caption with no advantage can be skipped, unless another term gives it a gradient, as the KL penalty does.
        # This finds out by trying `token_losses` on made-up tokens.
        self.trains_every_caption = has_gradient_without_advantage(token_losses, Tokens, settings)

    def batch(self, step: int) -> Batch:
        """This rank's images. Their questions and seeds depend only on the seed, the step and their place in it."""
        settings = self.settings
        batch = Batch(step)
        indices = batch_indices(len(self.train), step, settings.images_per_step, settings.seed)
        for place in ranks.share(range(len(indices))):
            seed = derive_seed(settings.seed, step, place)
            example = self.train[indices[place]]
            example = draw_questions(example, settings.questions_per_caption, seed, settings.cannot_answer)
            batch.add(example, self.policy.prompter, settings.instruction, seed)  # opens the image, makes the prompt
        batch.forced_ids = forced_starts(self.policy, batch, settings)  # None in CapRL
        return batch

    def step(self, batch: Batch, log: StepLog) -> None:
        settings = self.settings

        with log.phase("sample"):  # 1. G captions for each image
            rollout = self.sampler.sample(batch.prompts, settings.group_size, batch.seeds, batch.forced_ids)

        with log.phase("reward"):  # 2. [B, G]: the share of questions that the scorer answers from each
            scores = self.reward(batch.examples, rollout.captions)

        with log.phase("advantage"):  # 3. [B, G, T]: each token gets its caption's advantage
            if settings.advantage == "group":
                advantages = group_relative(scores.total)[..., None]
            else:  # the older methods, all in advantage.py
                advantages = self.estimator(scores.total, rollout, batch)
            advantages = advantages.to(rollout.logprobs) * rollout.sampled  # times the [B, G, T] mask of tokens

        with log.phase("update"):  # 4. Make the better captions likelier
            self.update(batch.prompts, rollout, advantages, learning_rate(batch.step, settings), log)

        log.describe(batch, rollout, scores, advantages)

    @if_out_of_memory("lower --micro_batch_tokens, or set --checkpointing")
    def update(self, prompts: list[Prefix], rollout: Rollout, advantages: Tensor, lr: float, log: StepLog) -> None:
        settings = self.settings
        weights = token_weights(rollout.mask, settings)
        trained = rollout.mask
        if not self.trains_every_caption:  # this only saves time: the gradient is the same
            has_gradient = (advantages != 0) | rollout.forced
            trained = rollout.mask & has_gradient.any(-1, keepdim=True)

        old_logprobs = torch.zeros_like(rollout.logprobs)  # [B, G, T], filled in during the first update
        reference_logprobs = torch.zeros_like(rollout.logprobs)
        for update in range(settings.updates_per_rollout):
            for mask in self.policy.micro_batches(prompts, trained):  # each a [B, G, T] mask of C whole captions
                rows = mask.any(-1)  # [B, G], true for this micro-batch's C captions
                inputs = prompts, rollout.tokens, mask, settings.temperature
                if update == 0 and self.reference:  # it is frozen, so it needs no torch.no_grad
                    reference_logprobs[rows] = self.reference.predict(*inputs).logprobs
                prediction = self.policy.predict(*inputs)
                if update == 0:
                    # These are still the weights that sampled. So the ratio is 1, and its gradient is that of log p.
                    old_logprobs[rows] = prediction.logprobs.detach()

                tokens = Tokens(
                    logprobs=prediction.logprobs,
                    old_logprobs=old_logprobs[rows],
                    reference_logprobs=reference_logprobs[rows],
                    advantages=advantages[rows],
                    mask=mask[rows],
                    forced=rollout.forced[rows],
                    entropy=prediction.entropy,
                )
                losses = token_losses(tokens, settings)
                (losses.total * weights[rows]).sum().backward()  # padding has weight 0; micro-batches add up
                log.add_tokens(tokens, losses, has_reference=self.reference is not None)

            # The sampler computed p_old too. If the two disagree one is wrong, and the run stops before it learns that.
            gap = require_agreement(old_logprobs, rollout.logprobs, rollout.sampled & trained, settings.temperature)
            grad_norm = self.optimizer.step(lr)  # sums the ranks' gradients, clips, steps and clears them
            log.add(logprob_gap=gap, grad_norm=grad_norm, lr=lr)


def main(settings: Settings) -> None:
    train, held_out = load_data(settings)
    if settings.dry_run:
        dry_run(settings, Trainer, train, held_out)
        return
    with Run(settings, train, held_out) as run:  # the output folder: logs, evaluations and checkpoints
        if run.finished:
            return
        trainer = Trainer(settings, train, held_out)
        run.start(trainer)  # resumes, if there is a checkpoint
        steps = range(run.step, settings.steps)
        batches = prefetched(trainer.batch, steps)  # the next one is prepared in the background
        for _ in steps:
            log = StepLog()
            with log.phase("data"):
                batch = next(batches)
            trainer.step(batch, log)
            run.end_step(log)  # evaluates and saves, when those are due
        run.finish()


def command() -> None:
    settings = parse_settings(Settings, __doc__)
    with ranks.job(settings.ranks, at_most=settings.images_per_step):  # runs this script once on each GPU
        main(settings)


if __name__ == "__main__":
    run_main(command)
