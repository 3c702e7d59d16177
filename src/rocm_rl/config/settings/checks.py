"""The flags that check, debug and rehearse a job."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Literal

from pydantic import NonNegativeFloat, PositiveInt

from rocm_rl.config.settings.engine import has_fp8_rollouts
from rocm_rl.config.settings.section import Section, flag

if TYPE_CHECKING:
    from rocm_rl.config.settings.job import Settings

InjectedBug = Literal[
    "skip-push",
    "undetached-mtp",
    "swapped-mtp-halves",
    "stale-tensor",
    "engine-rope",
    "engine-greedy",
    "trainer-epsilon",
    "no-temperature",
    "swapped-gate-up",
    "perturbed-router",
    "hung-rank",
    "nan-gradient",
    "greedy-eagle",
    "experts-scaled-twice",
    "stale-router",
    "double-counted-gradient",
    "re-encoded-turns",
    "missing-adapter",
    "shifted-values",
    "fp8-cast-by-value",
]


class CheckSettings(Section):
    """Which checks can fail a run."""

    ci_test: bool = flag(False, "turn on the built-in checks")
    ci_disable_kl_checker: bool = flag(False, "do not enforce the first-step KL checks")
    ci_disable_logprobs_checker: bool = flag(
        False, "do not enforce the mean log-prob and entropy checks"
    )
    ci_disable_weight_update_checker: bool = flag(
        False, "do not compare the engines' weights with those that were sent"
    )
    check_weight_update_equal: bool = flag(
        False, "check that the first weight update reproduces the stored weights"
    )
    ci_save_model_hash: bool = flag(
        False, "store hashes of the weights and the optimizer's state with each checkpoint"
    )
    ci_check_model_hash: bool = flag(
        False, "compare the hashes of --ci-save-model-hash after loading. Needs --load"
    )
    ci_metric_checker_key: str | None = flag(
        None, "evaluation metric that must reach --ci-metric-checker-threshold"
    )
    ci_metric_checker_threshold: float | None = flag(
        None, "value that --ci-metric-checker-key must reach in at least one evaluation"
    )
    ci_routing_threshold: NonNegativeFloat = flag(
        0.01, "share of tokens that routing replay may send to other experts than the engine did"
    )
    self_test: bool | None = flag(
        None, "first test a miniature on the job's layout (default: at full scale on a GPU)"
    )
    plant_fault: InjectedBug | None = flag(None, "inject a bug on purpose, to see a check fail")

    @property
    def compares_weights(self) -> bool:
        """Say whether the engines' weights are compared with the trainer's after an update."""
        if self.check_weight_update_equal:
            return True
        return self.ci_test and not self.ci_disable_weight_update_checker

    def find_problems(self, job: "Settings") -> Iterator[str]:
        if (self.ci_metric_checker_key is None) != (self.ci_metric_checker_threshold is None):
            yield "--ci-metric-checker-key and --ci-metric-checker-threshold go together."
        if self.plant_fault == "fp8-cast-by-value" and not has_fp8_rollouts(job):
            yield "--plant-fault fp8-cast-by-value needs FP8 rollouts."
        if self.plant_fault == "shifted-values" and not job.algorithm.has_critic:
            yield "--plant-fault shifted-values needs --advantage-estimator ppo."
        if self.plant_fault == "re-encoded-turns" and not job.multi_turn:
            yield (
                "--plant-fault re-encoded-turns needs a job with episodes, "
                "such as one with --tools."
            )


class DebuggingSettings(Section):
    """How to dump rollouts, and to run only the engines or only the trainer."""

    save_debug_rollout_data: str | None = flag(
        None,
        "torch file for each rollout's samples, as in D/{rollout_id}.pt. "
        "A job of several rollouts needs {rollout_id} in it",
    )
    dump_details: str | None = flag(
        None, "folder for each rollout's samples, and for what the trainer computed from them"
    )
    load_debug_rollout_data: str | None = flag(
        None,
        "train on the files of --save-debug-rollout-data, with no engine. "
        "Not with --partial-rollout, --fully-async or --rollout-function-path",
    )
    debug_rollout_only: bool = flag(False, "generate and grade, with no trainer")
    debug_train_only: bool = flag(False, "start no engine. --load-debug-rollout-data implies it")

    def find_problems(self, job: "Settings") -> Iterator[str]:
        if not job.has_engines:
            yield from self._problems_without_engines(job)

        pattern = self.save_debug_rollout_data
        if not pattern:
            return
        if pattern == self.load_debug_rollout_data:
            yield (
                "--save-debug-rollout-data would overwrite the files of --load-debug-rollout-data."
            )
        if "{rollout_id}" not in pattern and job.rollout.num_rollout != 1:
            yield (
                "--save-debug-rollout-data needs {rollout_id} in its name, "
                "or each rollout would overwrite the last."
            )

    def _problems_without_engines(self, job: "Settings") -> Iterator[str]:
        if not job.has_trainer:
            yield (
                "--debug-rollout-only starts no trainer. "
                "Drop it, or --load-debug-rollout-data and --debug-train-only."
            )
        if not (self.load_debug_rollout_data or job.algorithm.is_supervised):
            yield (
                "--debug-train-only starts no engine, "
                "so it needs the samples of --load-debug-rollout-data."
            )
        if job.loop.streams or job.plugins.rollout_function_path:
            yield (
                "--load-debug-rollout-data trains on stored rollouts. "
                "Drop --partial-rollout, --fully-async and --rollout-function-path."
            )


class ScaleSettings(Section):
    """Whether a job runs at full scale or as a rehearsal, and which precautions it skips."""

    scale: Literal["full", "rehearsal", "auto"] = flag(
        "full", "auto is full scale on an AMD host, and a rehearsal on any other"
    )
    require_gpu: bool = flag(False, "fail when the host shows no GPU")
    skip_space_check: bool = flag(
        False, "start even if the disk or the host's memory seems too small"
    )
    rehearsal_rollouts: PositiveInt | None = flag(None, "limit on the rollouts of a rehearsal")
    skip_workaround: list[str] = flag([], "ids of the faults whose workarounds are not applied")
