"""The flag that chooses the training backend, and the FSDP backend's flags, as Miles names them."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Literal

from pydantic import PositiveInt

from rocm_rl.config.settings.section import Component, Section, flag, option

if TYPE_CHECKING:
    from rocm_rl.config.settings.job import Settings

SPLIT_FLAGS = (
    "tensor_model_parallel_size",
    "pipeline_model_parallel_size",
    "context_parallel_size",
    "expert_model_parallel_size",
    "expert_tensor_parallel_size",
)
MEGATRON_FEATURES = ("enable_mtp_training", "use_rollout_routing_replay", "use_routing_replay")
# These tune Megatron's layers, or its exchange of gradients and weights.
MEGATRON_TUNING = (
    "sequence_parallel",
    "transformer_impl",
    "cp_comm_type",
    "gradient_accumulation_fusion",
    "rope_fusion",
    "attention_softmax_in_fp32",
    "accumulate_allreduce_grads_in_fp32",
    "overlap_grad_reduce",
    "overlap_param_gather",
    "ddp_bucket_size",
    "moe_token_dispatcher_type",
    "moe_enable_deepep",
    "moe_grouped_gemm",
    "moe_permute_fusion",
    "share_prompts",
    "lora_type",
    "experts_shared_outer_loras",
    "check_lora_weight_equal",
    "rematerialize_param_from_master_weight",
)


class FsdpSettings(Section):
    """Which backend trains, and how FSDP runs transformers' model."""

    train_backend: Literal["megatron", "fsdp"] = flag(
        "megatron",
        "train on Megatron-Core, or run transformers' own model under FSDP2 "
        "(default: megatron, if it has a family for the model)",
    )
    attn_implementation: Literal["flash_attention_2", "triton", "sdpa", "eager"] | None = flag(
        None,
        "FSDP's attention. flash_attention_2 is the copy of that kernel in torch, and triton is "
        "ours. sdpa and eager are the model's own, on padded rows (default: a trial picks)",
    )
    gradient_checkpointing: bool = flag(False, "the same as --recompute-granularity full")
    dp_replicate_size: PositiveInt = flag(
        1, "copies of the model under FSDP. Each is sharded over its share of the trainer's GPUs"
    )
    fsdp_cpu_offload: bool = flag(
        False, "keep FSDP's shards, gradients and optimizer in host memory, and step there"
    )
    trust_remote_code: bool = flag(
        False, "run the Python files that come with the model, in FSDP and in the engines"
    )

    def find_problems(self, job: "Settings") -> Iterator[str]:
        if not job.uses_fsdp:
            return
        needs_megatron = [name for name in SPLIT_FLAGS if (getattr(job.parallel, name) or 1) > 1]
        needs_megatron += [name for name in MEGATRON_FEATURES if getattr(job.algorithm, name)]
        needs_megatron += [
            name for name in ("attention_dropout", "hidden_dropout") if getattr(job.layers, name)
        ]
        if job.optimizer.main_params_dtype != "fp32":
            needs_megatron.append("main_params_dtype")
        if needs_megatron:
            yield (
                f"FSDP does not support {', '.join(map(option, needs_megatron))}. "
                "That needs --train-backend megatron, and a model of one of its families."
            )

    def components(self, job: "Settings") -> Iterator[Component]:
        yield Component(
            reads=["attn_implementation", "dp_replicate_size", "fsdp_cpu_offload"],
            is_on=job.uses_fsdp,
            why_off="it is FSDP's, and Megatron trains",
        )
        yield Component(
            reads=MEGATRON_TUNING,
            is_on=not job.uses_fsdp,
            why_off="it is Megatron's, and FSDP trains",
        )
        yield Component(
            reads=["recompute_granularity"],
            is_on=not job.uses_fsdp or job.layers.recompute_granularity != "selective",
            why_off="FSDP recomputes only whole layers, under --recompute-granularity full",
        )
