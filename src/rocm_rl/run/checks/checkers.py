"""Check what must hold after each phase of the training loop.

`--ci-test` turns on the checks that Miles' CI has, with the same bounds. A rehearsal turns on those
that prove that its miniature was really trained.
"""

import math
from collections.abc import Callable
from functools import partial

from rocm_rl.plan.model import Run
from rocm_rl.rollout.metrics import log_prob_gap
from rocm_rl.rollout.sample import Group, Metrics, Sample, flatten
from rocm_rl.run.checks.gap_watch import GapWatch
from rocm_rl.run.checks.record import CheckRecord

REHEARSAL_GAP_BOUNDS = {"fp32": 1e-3, "bf16": 0.02}  # a real model's gap only causes warnings
REHEARSAL_FP8_GAP_BOUND = 0.05
MATH_RULES = ("math", "dapo", "deepscaler")

IDENTICAL_SAMPLES = (
    "All samples of every group are identical, so the engine may be sampling greedily. "
    "`rocm-rl parity` tells whether it does."
)
UNSAMPLED_TOKENS = (
    "{count} tokens that were marked for training are not the tokens that the engine sampled, and "
    "have been masked. The usual cause is text that was decoded and encoded again: keep the token "
    "ids that the engine returned. rollout/unsampled_tokens counts them."
)


def _has_distinct_responses(group: Group) -> bool:
    responses = {tuple(sample.response_tokens) for sample in group}
    return len(responses) != 1


class Checkers:
    """The loop calls one method after each phase, and `finish` at its end."""

    def __init__(
        self,
        run: Run,
        record: CheckRecord,
        warn: Callable[[str], None],
        rounding_gap: Callable[[list[Sample]], float] = lambda samples: 0.0,
    ) -> None:
        """`rounding_gap` measures how far rounding alone moves the log-probs of some samples."""
        self.record = record
        self._warn = warn
        self._rounding_gap = rounding_gap
        self._gap_watch = GapWatch(run)
        self._settings = run.settings
        self._flags = run.settings.checks
        self._shape = run.shape
        self._is_rehearsal = run.scale == "rehearsal"
        self._fp8_error = run.engine.fp8_error
        self._replays_routing = run.settings.algorithm.use_rollout_routing_replay

        # What the run has shown so far.
        self._started_untrained = False  # otherwise it was resumed
        self._mixed_fractions: list[float] = []  # for each rollout: groups whose rewards differ
        self._grad_norms: list[float] = []
        self._best_eval = -math.inf
        self._responses_have_varied = False  # within a group
        self._warned_of_unsampled = False

    @property
    def probes_last_update(self) -> bool:
        """Say whether the job generates once more at its end, to test the last weight update."""
        return self._is_strict

    @property
    def _is_strict(self) -> bool:
        return self._is_rehearsal or self._flags.ci_test

    @property
    def _starts_as_reference(self) -> bool:
        """Say whether the untrained actor equals the reference model."""
        return not self._settings.lora.lora_adapter_path

    # --- After a rollout ---

    def episodes(self, samples: list[Sample]) -> None:
        """Check that every token that is trained on was sampled by an engine.

        The audit has masked any other token already, so a real run only warns.
        """
        episodes = {sample.episode for sample in samples}
        count = sum(episode.unsampled_tokens for episode in episodes if episode)
        meaning = "the number of tokens marked for training that no engine sampled"
        if count and self._is_strict:
            self.record.fail("sampled_tokens", UNSAMPLED_TOKENS.format(count=count), meaning)
        if count and not self._warned_of_unsampled:
            self._warned_of_unsampled = True
            self._warn(UNSAMPLED_TOKENS.format(count=count))
        bound = 1 if self._is_strict else None
        self.record.below("sampled_tokens", count, bound, meaning)

    def rollout(self, rollout_id: int, groups: list[Group], metrics: Metrics) -> None:
        """Check a rollout that the trainer has scored."""
        is_untrained = rollout_id == 0
        if is_untrained:
            self._started_untrained = True
        self._mixed_fractions.append(metrics["rollout/mixed_groups"])
        self._warn_if_greedy(groups)

        samples = flatten(groups)
        on_policy_gap = log_prob_gap(samples, version=rollout_id)
        self.gap("log_prob_gap", on_policy_gap)
        self._watch_gap(samples, on_policy_gap)
        if self._flags.ci_test:
            self._check_mean_log_probs(metrics, is_untrained)
            self._check_entropy(metrics["rollout/entropy"])

    def gap(self, name: str, gap: float | None) -> None:
        """Check the log-prob gap over tokens that the scoring weights themselves generated.

        `gap` is None if there were no such tokens.
        """
        if gap is None:
            return
        dtype = self._settings.model.dtype
        # The flag excuses the rounding of 16-bit kernels, so it does not apply to fp32.
        is_disabled = self._flags.ci_disable_logprobs_checker and dtype != "fp32"
        bound = REHEARSAL_GAP_BOUNDS[dtype]
        if self._fp8_error:
            bound = REHEARSAL_FP8_GAP_BOUND * self._fp8_error
        self.record.below(
            name,
            gap,
            bound=bound if self._is_rehearsal else None,
            meaning="the mean absolute log-prob gap between trainer and engine",
            enforced=not is_disabled,
        )

    def _warn_if_greedy(self, groups: list[Group]) -> None:
        """A greedy engine repeats itself from the start. A model may also learn to, later on."""
        if any(map(_has_distinct_responses, groups)):
            self._responses_have_varied = True
        if len(groups[0]) > 1 and not self._responses_have_varied:
            self._warn(IDENTICAL_SAMPLES)

    def _watch_gap(self, samples: list[Sample], on_policy_gap: float | None) -> None:
        # An asynchronous job has hardly any tokens from the current weights, so all tokens count.
        is_stale = on_policy_gap is None
        gap = log_prob_gap(samples) if is_stale else on_policy_gap
        if gap is None or self._is_rehearsal:
            return
        measure_rounding = partial(self._rounding_gap, samples)
        for warning in self._gap_watch.warnings(gap, is_stale, measure_rounding):
            self._warn(warning)

    def _check_mean_log_probs(self, metrics: Metrics, is_untrained: bool) -> None:
        enforced = not self._flags.ci_disable_logprobs_checker
        mean = metrics["rollout/log_probs"]
        if is_untrained and self._starts_as_reference and "rollout/ref_log_probs" in metrics:
            self.record.below(
                "log_probs_vs_reference",
                abs(mean - metrics["rollout/ref_log_probs"]),
                bound=5e-3 if self._replays_routing else 1e-8,  # the reference does not replay
                meaning="the difference in mean log-prob between untrained actor and reference",
                enforced=enforced,
            )
        # At a rehearsal's high learning rate, stale tokens are far off by design.
        if metrics["rollout/staleness"] == 0 or not self._is_rehearsal:
            self.record.below(
                "log_probs_vs_engine",
                abs(mean - metrics["rollout/rollout_log_probs"]),
                bound=0.03,
                meaning="the difference in mean log-prob between trainer and engine",
                enforced=enforced,
            )

    def _check_entropy(self, entropy: float) -> None:
        enforced = not self._flags.ci_disable_logprobs_checker
        meaning = "the mean entropy"
        self.record.above("entropy_floor", entropy, 0, meaning, enforced)
        # A healthy model may be above the ceiling. As in Miles, it needs --use-rollout-entropy.
        has_ceiling = enforced and self._settings.algorithm.use_rollout_entropy
        self.record.below("entropy_ceiling", entropy, 0.7, meaning, enforced=has_ceiling)

    # --- After an optimizer step ---

    def step(self, metrics: Metrics, first_of_rollout: bool) -> None:
        """Check the metrics of one optimizer step."""
        self._grad_norms.append(metrics["train/grad_norm"])
        if not self._flags.ci_test or self._settings.algorithm.is_supervised:
            return
        if first_of_rollout:
            self._check_on_policy(metrics)
        if self._replays_routing:
            self._check_routing(metrics["train/routing_mismatch"])
        else:
            self._check_initial_kl(metrics)
        if "train/mtp_loss" in metrics:
            self.record.below("mtp_loss", metrics["train/mtp_loss"], 1.0, "the MTP loss")
        if self._settings.trains_mtp_only:
            self._check_mtp_gradients(metrics)

    def _check_on_policy(self, metrics: Metrics) -> None:
        """A rollout's first step has the weights that scored it, so its log-probs must be equal."""
        enforced = not self._flags.ci_disable_kl_checker
        # Under --use-rollout-logprobs, `ppo_kl` is taken against the engine, and is not 0.
        ppo_kl = metrics.get("train/ppo_kl_to_trainer", metrics["train/ppo_kl"])
        meaning = "the KL between the old log-probs and those of a rollout's first step"
        if self._shape.latent:  # as in Miles, MLA has a looser bound
            self.record.below("ppo_kl", ppo_kl, 1e-8, meaning, enforced)
            return
        self.record.below("ppo_kl", abs(ppo_kl), 1e-9, meaning, enforced)
        if "train/pg_clipfrac" in metrics and not self._settings.algorithm.use_rollout_logprobs:
            self.record.below(
                "pg_clipfrac",
                metrics["train/pg_clipfrac"],
                bound=1e-10,
                meaning="the fraction of tokens clipped in a rollout's first step",
                enforced=enforced,
            )

    def _check_routing(self, mismatch: float) -> None:
        self.record.below(
            "routing_replay",
            mismatch,
            bound=math.nextafter(self._flags.ci_routing_threshold, 2),  # equality passes
            meaning="the fraction of tokens routed to other experts than in the engine",
        )

    def _check_initial_kl(self, metrics: Metrics) -> None:
        if metrics["train/step"] == 0 and self._starts_as_reference and "train/kl_loss" in metrics:
            self.record.below(
                "initial_kl_loss",
                abs(metrics["train/kl_loss"]),
                bound=1e-9,
                meaning="the KL to the reference model in the first step",
                enforced=not self._flags.ci_disable_kl_checker,
            )

    def _check_mtp_gradients(self, metrics: Metrics) -> None:
        """When no other loss has a gradient, only the MTP layer may get one."""
        algorithm = self._settings.algorithm
        has_regularizer = algorithm.entropy_coef or algorithm.kl_loss_coef or algorithm.kl_coef
        all_rewards_tied = bool(self._mixed_fractions) and self._mixed_fractions[-1] == 0
        has_no_advantages = all_rewards_tied and self._settings.compares_within_groups
        if has_no_advantages and not has_regularizer:
            self.record.equal(
                "mtp_only_gradient",
                metrics["train/max_grad_outside_mtp"],
                expected=0,
                meaning="the largest gradient outside the MTP layer",
            )
        self.record.above(
            "mtp_gradient",
            metrics["train/max_grad_in_mtp"],
            bound=0,
            meaning="the largest gradient in the MTP layer",
        )

    # --- After an evaluation, and at the end ---

    def evaluation(self, metrics: Metrics) -> None:
        """Track the best value of the metric that --ci-metric-checker-key names."""
        key = self._flags.ci_metric_checker_key
        if not key:
            return
        self.record.equal(
            "eval_metric_key",
            key if key in metrics else f"missing among {', '.join(metrics)}",
            expected=key,
            meaning="the metric that --ci-metric-checker-key names",
        )
        self._best_eval = max(self._best_eval, metrics[key])

    def finish(self) -> None:
        """Check the run as a whole."""
        threshold = self._flags.ci_metric_checker_threshold
        if threshold is not None:
            meaning = f"the best {self._flags.ci_metric_checker_key}"
            self.record.above("eval_metric", self._best_eval, threshold, meaning, or_equal=True)
        if self._is_rehearsal and self._grad_norms:
            self._check_miniature_was_trained()

    def _grades_miniature_task(self) -> bool:
        """Say whether the rewards tell the miniature's correct sums from its wrong ones.

        With another reward, other data or an early stop, every reward may be the same.
        """
        settings = self._settings
        if settings.rollout.rollout_stop or settings.rollout.rollout_max_context_len:
            return False
        if settings.reward.custom_rm_path or settings.rollout_code_sets_reward:
            return False
        if settings.episodes.max_turns == 1:
            return False
        return settings.reward.rm_type in MATH_RULES

    def _check_miniature_was_trained(self) -> None:
        # An untrained miniature is right half of the time. A resumed one may have learned its task.
        grades_task = self._grades_miniature_task()
        expects_mixed_rewards = grades_task and self._started_untrained
        if self._mixed_fractions and not self._settings.trains_mtp_only:
            self.record.above(
                "mixed_rewards",
                sum(self._mixed_fractions) / len(self._mixed_fractions),
                bound=0,
                meaning="the fraction of groups whose rewards differ",
                enforced=expects_mixed_rewards,
            )

        algorithm = self._settings.algorithm
        has_advantages = expects_mixed_rewards or (grades_task and any(self._mixed_fractions))
        self.record.above(
            "gradient_norm",
            max(self._grad_norms),
            bound=0,
            meaning="the largest gradient norm",
            enforced=has_advantages or algorithm.is_supervised or algorithm.use_opd,
        )
