"""The flags of the evaluations between rollouts."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Literal

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt

from rocm_rl.config.settings.section import Component, Section, TopP, flag

if TYPE_CHECKING:
    from rocm_rl.config.settings.job import Settings


class EvaluationSettings(Section):
    """Which sets are evaluated, how often, and how their responses are sampled."""

    eval_prompt_data: list[str] = flag([], "evaluation sets, as NAME FILE pairs")
    eval_config: str | None = flag(
        None,
        "YAML file of evaluation sets, each with its own rule, keys and sampling. "
        "It overrides --eval-prompt-data",
    )
    eval_interval: PositiveInt | None = flag(
        None, "rollouts between evaluations. Without it, nothing is evaluated"
    )
    skip_eval_before_train: bool = flag(False, "skip the evaluation before the first rollout")
    n_samples_per_eval_prompt: PositiveInt = flag(1, "responses to each evaluation prompt")
    eval_max_response_len: PositiveInt | None = flag(
        None, "limit on the tokens of an evaluation's response (default: the rollout's)"
    )
    eval_temperature: NonNegativeFloat | None = flag(
        None, "an evaluation's temperature (default: the rollout's)"
    )
    eval_top_p: TopP | None = flag(None, "an evaluation's top-p cut-off (default: the rollout's)")
    eval_top_k: int | None = flag(
        None, "an evaluation's top-k cut-off; 1 is greedy (default: the rollout's)"
    )
    eval_prompt_prefix: str = flag("", "text to put before each evaluation prompt that lacks it")
    eval_num_gpus: NonNegativeInt = flag(
        0,
        "further GPUs, for engines that evaluate while training goes on. "
        "With 0, training pauses and the rollout's engines evaluate",
    )
    eval_num_gpus_per_engine: PositiveInt = flag(
        1, "tensor-parallel size of each engine on --eval-num-gpus"
    )
    eval_overflow_policy: Literal["backpressure", "skip"] = flag(
        "backpressure",
        "if an evaluation is due while the last still runs on --eval-num-gpus, training waits "
        "(backpressure) or the new one is skipped. The job's last evaluation is never skipped",
    )

    @property
    def own_gpus(self) -> int:
        """Return how many GPUs the job takes for evaluation alone."""
        return self.eval_num_gpus if self.eval_interval else 0

    def find_problems(self, job: "Settings") -> Iterator[str]:
        if len(self.eval_prompt_data) % 2:
            yield "--eval-prompt-data takes NAME FILE pairs."
        has_sets = self.eval_prompt_data or self.eval_config or job.plugins.rollout_function_path
        if self.eval_interval and not has_sets:
            yield "--eval-interval needs --eval-prompt-data or --eval-config."
        if self.own_gpus:
            yield from self._find_own_gpu_problems(job)

    def _find_own_gpu_problems(self, job: "Settings") -> Iterator[str]:
        if self.eval_num_gpus % self.eval_num_gpus_per_engine:
            yield (
                f"--eval-num-gpus {self.eval_num_gpus} cannot form engines of "
                f"--eval-num-gpus-per-engine {self.eval_num_gpus_per_engine}."
            )
        if not (job.has_trainer and job.has_engines):
            yield "--eval-num-gpus needs a job that both generates and trains. Drop it."
        if job.plugins.generates:
            yield (
                "--eval-num-gpus cannot go with a generate or rollout plug-in, "
                "whose requests all go to the rollout's engines. Drop it."
            )

    def components(self, job: "Settings") -> Iterator[Component]:
        yield Component(
            reads=["eval_config", "eval_prompt_data", "eval_num_gpus"],
            is_on=bool(self.eval_interval),
            why_off="no --eval-interval is given",
        )
        yield Component(
            reads=["eval_num_gpus_per_engine", "eval_overflow_policy"],
            is_on=bool(self.own_gpus),
            why_off="evaluation has no GPUs of its own",
        )
        yield Component(
            reads=["eval_prompt_data"],
            is_on=not self.eval_config,
            why_off="--eval-config names the sets",
        )
        yield Component(
            reads=["eval_config", "eval_prompt_data"],
            is_on=not job.plugins.rollout_function_path,
            why_off="it is left to --rollout-function-path, which finds it in `args`",
        )
