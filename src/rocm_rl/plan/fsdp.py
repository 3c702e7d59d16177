"""Plan the FSDP backend: the flags that go with it, and its rules."""

from collections.abc import Iterator

from rocm_rl.config.flags import Flags
from rocm_rl.config.settings import Settings
from rocm_rl.plan.parallel_rules import divisors
from rocm_rl.plan.placement import gpu_counts

# The kernel of our attention that each --attn-implementation stands for.
ATTENTION_BACKENDS = {
    "flash_attention_2": "torch",
    "triton": "triton",
    "sdpa": "sdpa",
    "eager": "sdpa",
}


def with_fsdp_flags(flags: Flags) -> Flags:
    """Return the flags, with those of ours that FSDP and its flags stand for."""
    flags = dict(flags)
    if flags.get("gradient_checkpointing"):
        flags.setdefault("recompute_granularity", "full")
    if flags.get("train_backend") != "fsdp":
        return flags

    flags |= {
        "transformer_impl": "local",
        "gradient_accumulation_fusion": False,
        "share_prompts": False,
    }
    attention = flags.get("attn_implementation")
    if attention:
        flags.setdefault("attention_backend", ATTENTION_BACKENDS[attention])
    if attention in ("sdpa", "eager"):
        flags["qkv_format"] = "bshd"
    # No table says which tensors an engine takes, so the first weight update is the trial of that.
    if not flags.get("ci_disable_weight_update_checker"):
        flags.setdefault("check_weight_update_equal", True)
    return flags


def fsdp_split_problems(settings: Settings) -> Iterator[str]:
    gpus, _ = gpu_counts(settings)
    replicas = settings.fsdp.dp_replicate_size
    if settings.uses_fsdp and gpus % replicas:
        yield (
            f"--dp-replicate-size {replicas} does not divide the trainer's {gpus} GPUs. "
            f"These do: {', '.join(map(str, divisors(gpus)))}."
        )
