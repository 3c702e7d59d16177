"""LoRA's flags, as Miles names them."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Literal

from pydantic import NonNegativeInt, PositiveFloat

from rocm_rl.config.settings.section import Fraction, Section, flag, option

if TYPE_CHECKING:
    from rocm_rl.config.settings.job import Settings


class LoraSettings(Section):
    """Whether LoRA adapters are trained instead of the whole model, and which ones."""

    lora_rank: NonNegativeInt = flag(
        0, "train adapters of this rank, and freeze the model; 0 trains the whole model"
    )
    lora_alpha: PositiveFloat = flag(16, "an adapter's output is scaled by this over the rank")
    lora_dropout: Fraction = flag(0.0, "dropout on an adapter's input")
    target_modules: list[str] = flag(
        ["all-linear"],
        "the modules to adapt, by Hugging Face's or Megatron's names. "
        "Each pipeline stage needs at least one",
    )
    exclude_modules: list[str] = flag([], "modules to leave out of --target-modules")
    lora_type: Literal["lora", "canonical_lora"] = flag(
        "lora",
        "with lora, q, k and v share one A matrix, as do gate and up. "
        "With canonical_lora each has its own, as in PEFT",
    )
    experts_shared_outer_loras: bool = flag(
        False, "a layer's experts share the A matrix of gate and up, and the B matrix of down"
    )
    lora_adapter_path: str | None = flag(
        None, "PEFT folder to start from. It sets the rank, alpha and modules"
    )
    check_lora_weight_equal: bool = flag(
        False,
        "make each engine rank compare its adapter's checksums with the trainer's. Needs SGLang",
    )

    def __hash__(self) -> int:
        """Hash only the rank, since lists have no hash. The planner caches adapters' sizes."""
        return hash(self.lora_rank)

    @property
    def scale(self) -> float:
        return self.lora_alpha / self.lora_rank

    def find_problems(self, job: "Settings") -> Iterator[str]:
        if not self.lora_rank:
            # An explicit --lora-rank 0 turns LoRA off, and a launcher's other flags may stay.
            if self.model_fields_set and "lora_rank" not in self.model_fields_set:
                listed = ", ".join(map(option, sorted(self.model_fields_set)))
                yield f"{listed}: give --lora-rank too."
            return
        if job.algorithm.enable_mtp_training:
            yield "LoRA freezes the MTP layer. Drop --enable-mtp-training."
        if job.loop.freezes_requests and job.sends_adapter:
            yield (
                "An adapter cannot be replaced under running requests. "
                "Drop --pause-generation-mode in_place."
            )
        if self.check_lora_weight_equal and job.engine.engine != "sglang":
            yield "--check-lora-weight-equal needs SGLang as the engine."
