"""Train on one rollout: split it into optimizer steps, score it, compute advantages, and step."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from rocm_rl.algorithms.advantages import assign_advantages
from rocm_rl.algorithms.choice import (
    algorithm_of,
    requirements_of,
    scores_first,
    skips_zero_advantage_samples,
)
from rocm_rl.algorithms.ppo import apply_gae
from rocm_rl.algorithms.shaping import shape_advantages
from rocm_rl.config.errors import RunError
from rocm_rl.rollout.metrics import conversation_metrics, ess_ratio, rollout_metrics
from rocm_rl.rollout.sample import Metrics, Sample, by_episode, flatten, graded
from rocm_rl.rollout.sources.base import Rollout
from rocm_rl.run.checks.checkers import Checkers
from rocm_rl.run.checks.learning_watch import LearningWatch
from rocm_rl.run.early_training import Accumulated
from rocm_rl.run.report.recorder import Recorder
from rocm_rl.run.report.timings import Timings
from rocm_rl.run.scoring import BatchScorer, pad_to_multiple, padding_from, store_scores
from rocm_rl.run.state import LoopState
from rocm_rl.trainer.batching import mark_forward_only
from rocm_rl.trainer.record import Scores

if TYPE_CHECKING:  # it imports Ray
    from rocm_rl.run.launch.roles import Roles


class PolicyUpdate:
    """Turns rollouts into optimizer steps, and logs and checks both."""

    def __init__(
        self,
        *,
        roles: "Roles",
        state: LoopState,
        checkers: Checkers,
        learning_watch: LearningWatch | None,
        recorder: Recorder,
        timings: Timings,
        post_process: Callable[[list[Sample]], None] | None = None,
    ) -> None:
        """`post_process` normalises a rollout's rewards, in place of the algorithm."""
        self.roles = roles
        self.state = state
        self.checkers = checkers
        self.learning_watch = learning_watch
        self.recorder = recorder
        self.timings = timings
        self.post_process = post_process

        self.settings = roles.run.settings
        self.algorithm = algorithm_of(self.settings.algorithm)
        self.scorer = BatchScorer(self.settings, roles.trainers, timings)
        self.scores_first = scores_first(self.settings)
        self.skips_zero_advantages = skips_zero_advantage_samples(self.settings)
        self._advantage_metrics: Metrics = {}  # of the latest rollout

    def train(self, rollout_id: int, rollout: Rollout, accumulated: Accumulated) -> None:
        """Run all optimizer steps of a rollout. If anything is `accumulated`, it has one step."""
        samples = flatten(rollout.groups)
        for sample in samples:
            sample.temperatures = sample.temperatures_or(self.settings.rollout.rollout_temperature)
        if self.skips_zero_advantages:  # the batches then depend on the advantages
            self._compute_advantages(rollout)
        batches = self._split_into_steps(samples, accumulated)
        if not batches:
            raise RunError(
                f"No token of rollout {rollout_id} can be trained: "
                "the loss mask of every sample is 0."
            )

        trains_actor = rollout_id >= self.settings.critic.num_critic_only_steps
        with self.recorder.progress(f"training {rollout_id}", 2 * len(batches)) as advance:
            self.roles.offload_engines_for_training()
            # Scoring uses the same micro-batches as the steps, so the first ratio is exactly 1.
            for batch in batches:
                self.scorer.score(batch, actor_steps=trains_actor)
                advance()
            if not self.skips_zero_advantages:
                self._compute_advantages(rollout)
            if not trains_actor:
                self._train_critic_only(rollout_id, rollout, batches)
                return
            if self.scores_first:
                self._report_rollout(rollout_id, rollout)

            for batch in batches:
                is_first = batch is batches[0]
                is_last = batch is batches[-1]
                critic_metrics = self._step_critic(batch)
                metrics, scores = self._step(rollout_id, batch, accumulated.scale, is_last)
                if not self.scores_first:  # the step's forward pass has given the log-probs
                    store_scores(batch, scores)
                    if is_first:
                        self._report_rollout(rollout_id, rollout)
                whole_batch = accumulated.samples + batch
                metrics |= self._ratio_metrics(whole_batch, accumulated.scores + scores)
                if critic_metrics:  # a step's lines must follow that of its rollout
                    self.recorder.log(critic_metrics)
                self._report_step(metrics, is_first)
                advance()

    def _train_critic_only(
        self, rollout_id: int, rollout: Rollout, batches: list[list[Sample]]
    ) -> None:
        self._report_rollout(rollout_id, rollout)
        metrics: Metrics = {}
        for batch in batches:
            metrics = self._step_critic(batch)
            self.recorder.log(metrics)
        self._note_progress(rollout_id, is_last_step=True)
        summary = (
            f"only the critic trained, with a value loss of {metrics['critic/value_loss']:.3g}"
        )
        self.recorder.screen.service(f"rollout {rollout_id}", summary)

    def _step_critic(self, batch: list[Sample]) -> Metrics:
        """Train the critic for one step, if the job has one.

        If the actor's first step then fails, the earlier rollouts can still be saved. A critic that
        is a step ahead does no harm, and losing them would.
        """
        if not self.settings.algorithm.has_critic:
            return {}
        with self.timings.timed("critic"):
            return self.roles.trainers.step_critic(batch)

    def report_without_training(self, rollout_id: int, rollout: Rollout) -> Metrics:
        """Log and return a rollout's metrics, in a job that has no trainer."""
        if not requirements_of(self.settings).log_probs_first:
            self._compute_advantages(rollout)
        metrics = {
            name: value
            for name, value in self._rollout_metrics(rollout_id, rollout).items()
            if "staleness" not in name and "version" not in name  # its weights have no versions
        }
        self._log_rollout(rollout_id, rollout, metrics)
        return metrics

    def _compute_advantages(self, rollout: Rollout) -> None:
        samples = flatten(rollout.groups)
        if self.post_process:
            self.post_process(samples)
            for sample in graded(samples):
                sample.advantage = self.algorithm.token_returns(sample, float(sample.advantage))
        else:
            assign_advantages(rollout.groups, self.algorithm)
        gae_metrics = {}
        if self.settings.algorithm.has_critic and self.settings.has_trainer:
            gae_metrics = apply_gae(samples, self.settings)
        self._advantage_metrics = shape_advantages(samples, self.algorithm) | gae_metrics

    def _split_into_steps(
        self, samples: list[Sample], accumulated: Accumulated
    ) -> list[list[Sample]]:
        """Return the batch of each optimizer step.

        A step takes whole episodes. One that would have no token to train is skipped.
        """
        episodes = by_episode(samples)
        if self.scores_first or self.settings.steps_per_rollout > 1:
            episodes_per_step = self.settings.step_samples
        else:
            episodes_per_step = len(episodes)

        batches = []
        for start in range(0, len(episodes), episodes_per_step):
            step_samples = flatten(episodes[start : start + episodes_per_step])
            trainable = [sample for sample in step_samples if sample.trained_length]
            if trainable:
                batches.append(self._prepare_batch(trainable, accumulated))
        return batches

    def _prepare_batch(self, samples: list[Sample], accumulated: Accumulated) -> list[Sample]:
        """Set the token weights, and return the samples that are left to run, with padding."""
        # The weights cover the whole batch, so that skipping a backward pass changes no gradient.
        token_weights = self.algorithm.token_weights(samples)
        for sample, weights in zip(samples, token_weights, strict=True):
            sample.token_weights = np.where(sample.loss_mask > 0, weights, 0)

        multiple = self.roles.trainers.sample_multiple
        done = set(accumulated.samples)
        remaining = [sample for sample in samples if sample not in done]
        if remaining:
            batch = pad_to_multiple(remaining, multiple)
        else:  # the last groups have failed, and a step needs a backward pass to reduce gradients
            batch = padding_from(samples, multiple)
        if self.skips_zero_advantages:
            mark_forward_only(batch, multiple)
        return batch

    def _step(
        self, rollout_id: int, batch: list[Sample], accumulated_scale: float, is_last: bool
    ) -> tuple[Metrics, Scores]:
        with self.timings.timed("actor_train"):
            metrics, scores = self.roles.step(batch, accumulated_scale)
        self._note_progress(rollout_id, is_last)  # at once, before any check can end the run
        self.timings.count_trained(batch)
        return metrics, scores

    def _note_progress(self, rollout_id: int, is_last_step: bool) -> None:
        self.state.is_mid_rollout = not is_last_step
        if is_last_step:
            self.state.trained_rollouts = rollout_id + 1

    def _ratio_metrics(self, batch: list[Sample], scores: Scores) -> Metrics:
        """Return the metrics that need whole samples, which context parallelism splits up."""
        flags = self.settings.algorithm
        if flags.is_supervised:
            return {}
        log_probs = [sample_log_probs for sample_log_probs, _ in scores]
        ratio = ess_ratio(batch, log_probs, from_engine=flags.use_rollout_logprobs)
        return {"train/ess_ratio": ratio}

    def _report_step(self, metrics: Metrics, is_first: bool) -> None:
        self.recorder.log(metrics)
        if self.learning_watch:
            self.learning_watch.step(metrics)
        self.checkers.step(metrics, first_of_rollout=is_first)

    def _rollout_metrics(self, rollout_id: int, rollout: Rollout) -> Metrics:
        if self.settings.algorithm.is_supervised:
            return conversation_metrics(rollout_id, flatten(rollout.groups))
        metrics = rollout_metrics(rollout_id, rollout.groups, self.settings.tracking.log_passrate)
        return rollout.metrics | self._advantage_metrics | metrics

    def _log_rollout(self, rollout_id: int, rollout: Rollout, metrics: Metrics) -> None:
        self.recorder.log(metrics)
        if self.learning_watch and not self.settings.algorithm.is_supervised:
            self.learning_watch.rollout(rollout_id, rollout.groups, metrics)

    def _report_rollout(self, rollout_id: int, rollout: Rollout) -> None:
        metrics = self._rollout_metrics(rollout_id, rollout)
        self._log_rollout(rollout_id, rollout, metrics)
        if not self.settings.algorithm.is_supervised:
            self.checkers.rollout(rollout_id, rollout.groups, metrics)
