"""The flags that size and sample a rollout, and that overlap generation with training."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from rocm_rl.config.settings.section import Component, Section, TopP, flag

if TYPE_CHECKING:
    from rocm_rl.config.settings.job import Settings

DEFAULT_STALENESS = 4


class RolloutSettings(Section):
    """How many responses a rollout has, and how they are sampled."""

    num_rollout: PositiveInt | None = flag(
        None, "number of rollouts to generate and train on (required, unless --num-epoch is given)"
    )
    num_epoch: PositiveInt | None = flag(None, "passes over the prompts, instead of --num-rollout")
    rollout_batch_size: PositiveInt = flag(
        ..., "prompts in a rollout. A rollout may have 262,144 samples"
    )
    n_samples_per_prompt: PositiveInt = flag(
        1,
        "responses to each prompt (default: 8 where advantages compare a group's rewards, else 1)",
    )
    rollout_max_response_len: PositiveInt = flag(
        1024, "limit on the tokens of a response, or of one turn"
    )
    rollout_max_context_len: PositiveInt | None = flag(
        None, "limit on all tokens of a sample or an episode"
    )
    rollout_stop: list[str] = flag([], "strings that end a response. They stay in the response")
    rollout_stop_token_ids: list[NonNegativeInt] = flag(
        [], "tokens that end a response, in addition to the model's own"
    )
    rollout_temperature: PositiveFloat = flag(
        1.0, "sampling temperature. The trainer divides its logits by it too"
    )
    rollout_top_p: TopP = flag(1.0, "top-p (nucleus) cut-off")
    rollout_top_k: int = flag(-1, "top-k cut-off; -1 for none")
    over_sampling_batch_size: PositiveInt | None = flag(
        None,
        "prompts to start at once under --partial-rollout, --fully-async or "
        "--dynamic-sampling-filter-path. At least --rollout-batch-size",
    )
    dynamic_sampling_filter_path: str | None = flag(
        None,
        "keep only the groups that pass this filter: check_reward_nonzero_std, "
        "check_no_aborted (no sample has failed), or your function of (args, samples)",
    )
    rollout_seed: NonNegativeInt = flag(42, "seed for shuffling and sampling")

    def find_problems(self, job: "Settings") -> Iterator[str]:
        if "" in self.rollout_stop:
            yield "--rollout-stop takes no empty text."
        if job.started_prompts < self.rollout_batch_size:
            yield "--over-sampling-batch-size cannot be below --rollout-batch-size."

    def components(self, job: "Settings") -> Iterator[Component]:
        yield Component(
            reads=["num_epoch"],
            is_on=not self.num_rollout,
            why_off="the number of rollouts is given",
        )
        yield Component(
            reads=["dynamic_sampling_filter_path", "over_sampling_batch_size"],
            is_on=not job.plugins.rollout_function_path,
            why_off="it is left to --rollout-function-path, which finds it in `args`",
        )
        yield Component(
            reads=["over_sampling_batch_size"],
            is_on=job.can_over_sample,
            why_off="no filter rejects groups; "
            "--partial-rollout skips the wait for the longest responses",
        )


class LoopSettings(Section):
    """Whether generation overlaps training, and how stale a sample may be."""

    async_: bool = Field(
        False,
        alias="async",
        description="generate the next rollout while this one trains. Not with --colocate",
    )
    fully_async: bool = flag(
        False,
        "keep generating across weight updates, and train whenever enough groups are complete. "
        "Not with --colocate",
    )
    partial_rollout: bool = flag(
        False,
        "train as soon as enough groups are complete. The others continue after the weight update",
    )
    train_during_rollout: bool = flag(
        False,
        "in the synchronous loop, accumulate the gradients of finished groups while the others "
        "generate (default: on, if the trainer has GPUs of its own and the step stays the same)",
    )
    mask_offpolicy_in_partial_rollout: bool = flag(
        False,
        "if a response continued after a weight update, train only on its last part. "
        "Needs --partial-rollout or --fully-async, and cannot go with in_place pausing",
    )
    max_staleness: NonNegativeInt | None = flag(
        None,
        "by how many rollouts the weights that sampled a token may lag behind the trainer's "
        "(default under --partial-rollout and --fully-async: 4)",
    )
    pause_generation_mode: Literal["abort", "retract", "in_place"] = flag(
        "abort",
        "what a weight update does to running requests under --partial-rollout and --fully-async. "
        "abort and retract recompute their KV cache. in_place keeps it, needs SGLang, "
        "and cannot go with LoRA or offloaded engines "
        "(default: in_place under --partial-rollout on a GPU where it can run, else abort)",
    )
    update_weights_interval: PositiveInt = flag(
        1, "rollouts between weight updates. Needs --async or --fully-async"
    )

    @property
    def asynchronous(self) -> bool:
        return self.async_ or self.fully_async

    @property
    def streams(self) -> bool:
        """Say whether groups reach the trainer through a buffer, and not in whole rollouts."""
        return self.fully_async or self.partial_rollout

    @property
    def freezes_requests(self) -> bool:
        """Say whether running requests keep their KV cache across a weight update."""
        return self.streams and self.pause_generation_mode == "in_place"

    @property
    def staleness(self) -> int:
        """Return the staleness limit of a streaming loop."""
        if self.max_staleness is None:
            return max(DEFAULT_STALENESS, self.update_weights_interval - 1)
        return self.max_staleness

    @property
    def max_rollouts_ahead(self) -> int:
        """Return by how many whole rollouts generation may run ahead of training."""
        if self.asynchronous and self.max_staleness is not None:
            # A skipped weight update also makes the engines' weights older.
            skipped_updates = self.update_weights_interval - 1
            return self.max_staleness - skipped_updates
        return 1 if self.async_ else 0

    def find_problems(self, job: "Settings") -> Iterator[str]:
        interval = self.update_weights_interval
        if self.asynchronous and job.resources.colocate:
            yield (
                "An asynchronous loop generates while it trains, so it cannot take turns with "
                "--colocate. Drop one: --no-colocate, --no-async or --no-fully-async."
            )
        if interval != 1 and not self.asynchronous:
            yield "--update-weights-interval needs --async or --fully-async."
        if self.max_staleness and not (self.asynchronous or self.streams):
            yield "--max-staleness needs --async, --fully-async or --partial-rollout."
        if self.async_ and self.partial_rollout and not self.fully_async:
            yield (
                "--partial-rollout pauses generation while it trains, and --async does not. "
                "--fully-async does both jobs."
            )
        if self.mask_offpolicy_in_partial_rollout and not self.streams:
            yield "--mask-offpolicy-in-partial-rollout needs --partial-rollout or --fully-async."
        if self.max_rollouts_ahead < 0:
            yield (
                f"Updating the weights every {interval} rollouts needs "
                f"--max-staleness {interval - 1} or more."
            )
        if self.freezes_requests and self.mask_offpolicy_in_partial_rollout:
            yield (
                "Under --pause-generation-mode in_place it is not known where a weight update fell "
                "in a response, so --mask-offpolicy-in-partial-rollout cannot work. Drop one."
            )
        if self.freezes_requests and job.engine.engine != "sglang":
            yield "--pause-generation-mode in_place needs SGLang as the engine."

    def components(self, job: "Settings") -> Iterator[Component]:
        yield Component(
            reads=["pause_generation_mode"],
            is_on=self.streams,
            why_off="the engines are idle during a weight update",
        )
