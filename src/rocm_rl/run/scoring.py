"""Fill the samples' columns with forward passes of the actor, reference, teacher and critic."""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from rocm_rl.algorithms.choice import needs_reference, scores_first
from rocm_rl.config.settings import Settings
from rocm_rl.rollout.sample import Sample
from rocm_rl.run.report.timings import Timings
from rocm_rl.trainer.record import Scores

if TYPE_CHECKING:  # it imports Ray
    from rocm_rl.trainer.group import TrainerGroup


def pad_to_multiple(batch: list[Sample], multiple: int) -> list[Sample]:
    """Pad the batch with copies of weight zero, so that every rank gets as many samples."""
    missing = -len(batch) % multiple
    return batch + padding_from(batch, missing)


def padding_from(samples: list[Sample], count: int) -> list[Sample]:
    """Return `count` copies of the shortest sample, with weights of zero."""
    shortest = min(samples, key=lambda sample: len(sample.tokens))
    zero_weights = np.zeros(shortest.response_length)
    return [replace(shortest, advantage=0.0, token_weights=zero_weights) for _ in range(count)]


def store_scores(samples: list[Sample], scores: Scores) -> None:
    """Store the actor's log-probs and entropy in the samples."""
    for sample, (log_probs, entropy) in zip(samples, scores, strict=True):
        sample.log_probs = log_probs
        sample.entropy = entropy


def _store_log_probs(samples: list[Sample], column: str, scores: Scores) -> None:
    for sample, (log_probs, _) in zip(samples, scores, strict=True):
        setattr(sample, column, log_probs)


def _is_tempered(sample: Sample) -> bool:
    temperatures = sample.trained(sample.temperatures_or(1.0))
    return bool((temperatures != 1).any())


class BatchScorer:
    """Runs the forward passes that a job needs before an optimizer step."""

    def __init__(self, settings: Settings, trainers: "TrainerGroup", timings: Timings) -> None:
        self.flags = settings.algorithm
        self.trainers = trainers
        self.timings = timings
        self.scores_actor = scores_first(settings)
        self.scores_reference = needs_reference(settings)

    def score(self, batch: list[Sample], actor_steps: bool = True) -> None:
        """Score the samples of one optimizer step, which may be only the critic's."""
        if self.scores_actor or not actor_steps:
            with self.timings.timed("log_probs"):
                store_scores(batch, self.trainers.score(batch, before_step=actor_steps))
        if self.scores_reference:
            with self.timings.timed("ref_log_probs"):
                scores = self.trainers.score(batch, "reference")
            _store_log_probs(batch, "ref_log_probs", scores)
        if self.flags.use_opd:
            self._score_for_distillation(batch)
        if self.flags.has_critic:
            self._score_with_critic(batch)

    def _score_with_critic(self, batch: list[Sample]) -> None:
        with self.timings.timed("critic"):
            values = self.trainers.values(batch)
        for sample, sample_values in zip(batch, values, strict=True):
            sample.critic_values = sample_values
            sample.returns = sample_values  # GAE replaces these, except in the padding

    def _score_for_distillation(self, batch: list[Sample]) -> None:
        """Score student and teacher at temperature 1. A served teacher has scored already."""
        untempered = [
            replace(sample, temperatures=np.ones(sample.response_length)) for sample in batch
        ]
        if any(_is_tempered(sample) for sample in batch):
            with self.timings.timed("log_probs"):
                scores = self.trainers.score(untempered)
            _store_log_probs(batch, "untempered_log_probs", scores)
        if self.flags.teacher == "megatron":
            with self.timings.timed("teacher_log_probs"):
                scores = self.trainers.score(untempered, "teacher")
            _store_log_probs(batch, "teacher_log_probs", scores)
