"""--train-during-rollout: accumulate the gradients of finished groups while the others generate.

    engines    |=========== most responses ===========----- the longest -----|
    trainer                     [ chunk ]   [ chunk ]  [chunk]               [rest, step]

No weight changes before the step, so it equals the plain loop's step, up to rounding.

The loss is a mean over all tokens or episodes of the rollout, and their number is known only at the
end. So each chunk divides by an estimate of that number. Before the step, the trainer multiplies
the accumulated gradients by estimate / true number.

plan/early_training.py says which jobs qualify.
"""

import copy
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from rocm_rl.algorithms.advantages import assign_advantages
from rocm_rl.algorithms.choice import algorithm_of, skips_zero_advantage_samples
from rocm_rl.algorithms.shaping import penalise_overlong, shape_advantages
from rocm_rl.config.settings import Settings
from rocm_rl.rollout.sample import Group, Sample, by_episode, count_trained_tokens, flatten, graded
from rocm_rl.run.report.timings import Timings
from rocm_rl.run.scoring import BatchScorer, pad_to_multiple, store_scores
from rocm_rl.trainer.batching import mark_forward_only
from rocm_rl.trainer.record import Scores

if TYPE_CHECKING:  # it imports Ray
    from rocm_rl.trainer.group import TrainerGroup

# An efficient chunk has this many micro-batches for each pipeline stage. With fewer, the last and
# partly filled one weighs too much, and the stages mostly wait for each other.
MICRO_BATCHES_PER_STAGE = 4


@dataclass
class Accumulated:
    """The part of a step whose gradients the trainer holds already."""

    samples: list[Sample] = field(default_factory=list)
    scores: Scores = field(default_factory=list)  # from the forward pass of each sample
    scale: float = 1.0  # turns the estimated denominator into the true one


class EarlyTrainer:
    """Trains on a rollout's groups in chunks, as they finish. `PolicyUpdate` trains the rest.

    It works on copies, so the rollout is still recorded and measured whole, as it was graded.
    """

    def __init__(self, settings: Settings, trainers: "TrainerGroup", timings: Timings) -> None:
        self.settings = settings
        self.trainers = trainers
        self.timings = timings
        self.algorithm = algorithm_of(settings.algorithm)
        self.scorer = BatchScorer(settings, trainers, timings)
        self.skips_zero_advantages = skips_zero_advantage_samples(settings)
        self._start_rollout()

    def _start_rollout(self) -> None:
        self._waiting: list[Group] = []
        self._unfinished_count = self.settings.rollout.rollout_batch_size
        self._accumulated = Accumulated()
        self._copies: list[Sample] = []  # of the accumulated samples

    def add(self, groups: list[Group]) -> None:
        """Take groups that have just finished, and train a chunk if one is due."""
        self._waiting += groups
        self._unfinished_count -= len(groups)
        # Towards the end the chunks halve, so that little is left when the last response ends.
        is_near_end = len(self._waiting) >= self._unfinished_count
        if is_near_end or self._is_efficient(flatten(self._waiting)):
            with self.timings.timed("train"), self.timings.timed("early_train"):
                self._train_chunk(self._waiting)
            self._waiting = []

    def finish(self, samples: list[Sample]) -> Accumulated:
        """End the rollout, whose samples these are, and return the part that is trained already.

        Each sample of that part gets the log-probs that were computed on its copy.
        """
        accumulated = self._accumulated
        for sample, trained_copy in zip(accumulated.samples, self._copies, strict=True):
            for name, values in trained_copy.columns().items():
                setattr(sample, name, values)
        if accumulated.samples:
            accumulated.scale = self._estimated_denominator() / self._denominator(samples)
        self._start_rollout()
        return accumulated

    def _is_efficient(self, samples: list[Sample]) -> bool:
        """Say whether the samples fill enough micro-batches to be worth a chunk."""
        batching = self.settings.batching
        parallel = self.settings.parallel
        micro_batches = MICRO_BATCHES_PER_STAGE * parallel.pipeline_model_parallel_size
        if not (batching.use_dynamic_batch_size and batching.max_tokens_per_gpu):
            return len(samples) >= micro_batches * self.trainers.sample_multiple
        gpus_per_stage = self.trainers.dp_size * parallel.context_parallel_size
        tokens = sum(len(sample.tokens) for sample in samples)
        return tokens >= micro_batches * gpus_per_stage * batching.max_tokens_per_gpu

    def _train_chunk(self, groups: list[Group]) -> None:
        """Do for some groups all that the plain loop does for a rollout, except for the step."""
        originals = _trainable(flatten(groups))
        if not originals:
            return
        copied_groups = [self._prepared_copy(group) for group in groups]
        copies = _trainable(flatten(copied_groups))
        self._set_token_weights(copies)

        multiple = self.trainers.sample_multiple
        batch = pad_to_multiple(copies, multiple)
        if self.skips_zero_advantages:  # the micro-batches then depend on the advantages
            self._compute_advantages(copied_groups)
            mark_forward_only(batch, multiple)
        self.scorer.score(batch)
        if not self.skips_zero_advantages:
            self._compute_advantages(copied_groups)

        with self.timings.timed("actor_train"):
            scores = self.trainers.accumulate(batch)
        self.timings.count_trained(batch)
        if not self.scorer.scores_actor:
            store_scores(batch, scores)

        self._copies += copies
        self._accumulated.samples += originals
        self._accumulated.scores += scores[: len(copies)]  # the others are the padding's

    def _prepared_copy(self, group: Group) -> Group:
        """Return a copy of the group, with its final rewards and its temperatures."""
        rollout = self.settings.rollout
        copies = [copy.copy(sample) for sample in group]
        penalise_overlong(graded(copies), self.settings.algorithm, rollout.rollout_max_response_len)
        for sample in copies:
            sample.temperatures = sample.temperatures_or(rollout.rollout_temperature)
        return copies

    def _compute_advantages(self, groups: list[Group]) -> None:
        assign_advantages(groups, self.algorithm)
        shape_advantages(flatten(groups), self.algorithm)

    def _set_token_weights(self, samples: list[Sample]) -> None:
        """Scale the algorithm's weights, which sum to 1, to this chunk's share of the rollout."""
        share = self._denominator(samples) / self._estimated_denominator()
        for sample, weights in zip(samples, self.algorithm.token_weights(samples), strict=True):
            sample.token_weights = share * weights

    def _denominator(self, samples: list[Sample]) -> int:
        """Return what a mean over these samples divides by: their tokens, or their episodes."""
        if self.settings.algorithm.calculate_per_token_loss:
            return count_trained_tokens(samples)
        return len(by_episode(_trainable(samples)))

    def _estimated_denominator(self) -> int:
        """Return the denominator of a rollout with no failed sample and no short response."""
        episodes = self.settings.rollout_samples
        if self.settings.algorithm.calculate_per_token_loss:
            return episodes * self.settings.rollout.rollout_max_response_len
        return episodes


def _trainable(samples: list[Sample]) -> list[Sample]:
    return [sample for sample in samples if sample.trained_length]
