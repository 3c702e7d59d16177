"""The engines' flags, and the SGLang flags that training cannot allow."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Literal

from pydantic import Field, PositiveInt

from rocm_rl.config.settings.section import Component, Section, flag, option

if TYPE_CHECKING:
    from rocm_rl.config.settings.job import Settings

# SGLang's other names for the flags that we read.
SGLANG_ALIASES = {
    "model": "model_path",
    "tp": "tp_size",
    "tensor_parallel_size": "tp_size",
    "ep": "ep_size",
    "expert_parallel_size": "ep_size",
    "dp": "dp_size",
    "data_parallel_size": "dp_size",
    "pipeline_parallel_size": "pp_size",
}

QUANTISED = (
    "Rollouts can be quantised only by --sglang-quantization fp8, or by an FP8 --hf-checkpoint."
)
FP8_BLOCK_SIZES = (128, 64)
OTHER_MODEL = (
    "It would change the engine's model and not the trainer's. "
    "Change config.json in the folder of --hf-checkpoint instead."
)
OTHER_SAMPLING = "The engine would not sample from the policy that is trained. Drop the flag."
# Under these SGLang flags, the engine would sample from another policy than the trained one.
OFF_POLICY_FLAGS = {
    "quantization": QUANTISED,
    "quantize_and_serve": QUANTISED,
    "modelopt_quant": QUANTISED,
    "modelopt_checkpoint_restore_path": QUANTISED,
    "torchao_config": QUANTISED,
    "rl_quant_profile": QUANTISED,
    "kt_weight_path": QUANTISED,
    "enable_quant_communications": QUANTISED,
    "json_model_override_args": OTHER_MODEL,
    "training_free_loop": OTHER_SAMPLING,
    "forward_hooks": OTHER_SAMPLING,
    "dllm_algorithm": OTHER_SAMPLING,
    "preferred_sampling_params": OTHER_SAMPLING,
    "enable_strict_thinking": OTHER_SAMPLING,
    "enable_watermark": OTHER_SAMPLING,
    "allow_auto_truncate": OTHER_SAMPLING,
}
QUANTISED_FORMATS = ("bitsandbytes", "flash_rl", "gguf")
# Below 1, these accept draft tokens that the model would not have sampled.
ACCEPT_THRESHOLDS = ("speculative_accept_threshold_single", "speculative_accept_threshold_acc")


def _equals_one(text: str) -> bool:
    try:
        return float(text) == 1
    except ValueError:
        return False


def _why_off_policy(name: str, value: str) -> str | None:
    """Return why an SGLang flag is refused. `name` may be a prefix, which SGLang accepts too."""
    if name == "quantization" and value == "fp8":
        return None
    if "load_format".startswith(name) and value in QUANTISED_FORMATS:
        return QUANTISED
    is_threshold = any(threshold.startswith(name) for threshold in ACCEPT_THRESHOLDS)
    if is_threshold and not _equals_one(value):
        return OTHER_SAMPLING
    for full_name, reason in OFF_POLICY_FLAGS.items():
        if full_name.startswith(name):
            return reason
    return None


class EngineSettings(Section):
    """Which engine generates. Any other `--sglang-NAME` flag goes to SGLang as `--NAME`."""

    engine: Literal["sglang", "transformers"] | None = flag(
        None, "the rollout engine (default: SGLang, if it is installed)"
    )
    fast_engine: bool = flag(
        False,
        "use our sampler, decode kernels and shortcuts in SGLang (default: on, on a GPU). "
        "Not with SGLang's deterministic inference",
    )
    sglang_server_concurrency: PositiveInt = flag(
        512, "responses requested from one engine at a time"
    )
    balance_engines: bool = flag(
        True,
        "move long responses to idle engines, and start with the prompts that were longest in the "
        "last epoch",
    )
    sglang_config: str | None = flag(
        None,
        "Miles' YAML file of engine groups. All engines must be alike, and serve the trained model",
    )
    rollout_fp8_block_size: PositiveInt | None = flag(
        None,
        "side of a block of FP8 weights, 128 or 64 "
        "(default: the checkpoint's, or the larger one that divides the model's sizes)",
    )
    # Every other --sglang-NAME flag, as NAME: values.
    passthrough: dict[str, list[str]] = Field(default={})

    @property
    def is_deterministic(self) -> bool:
        names = ("enable_deterministic_inference", "rl_on_policy_target")
        return any(name in self.passthrough for name in names)

    @property
    def fp8_block(self) -> int:
        return self.rollout_fp8_block_size or FP8_BLOCK_SIZES[0]

    def why_not_balanced(self, job: "Settings") -> str:
        """Return why the job ignores --balance-engines, or nothing if it does not."""
        if self.engine == "transformers":
            return "the engine is not SGLang"
        if self.is_deterministic or job.layers.deterministic_mode:
            return "a deterministic job's samples must not depend on timing"
        if job.algorithm.use_rollout_routing_replay:
            return "a moved response is prefilled again, and may then get other experts"
        if job.loop.freezes_requests:
            return "frozen requests keep their KV cache"
        return ""

    def components(self, job: "Settings") -> Iterator[Component]:
        why_off = self.why_not_balanced(job)
        yield Component(reads=["balance_engines"], is_on=not why_off, why_off=why_off)
        yield Component(
            reads=["rollout_fp8_block_size"],
            is_on=has_fp8_rollouts(job),
            why_off="no weight update is quantised to FP8",
        )

    def find_problems(self, job: "Settings") -> Iterator[str]:
        if not (job.has_trainer and job.has_engines):
            return
        if self.fp8_block not in FP8_BLOCK_SIZES:
            yield f"--rollout-fp8-block-size is 128 or 64, not {self.fp8_block}."
        for spelling, values in self.passthrough.items():
            name = SGLANG_ALIASES.get(spelling, spelling)
            reason = _why_off_policy(name, " ".join(values))
            if reason:
                yield f"{option('sglang_' + name)}: {reason}"


def has_fp8_rollouts(job: "Settings") -> bool:
    """Say whether the trainer's weights are quantised to FP8 for the engines."""
    is_fp8 = job.engine.passthrough.get("quantization") == ["fp8"]
    return is_fp8 and job.engine.engine == "sglang" and job.has_trainer and job.has_engines
