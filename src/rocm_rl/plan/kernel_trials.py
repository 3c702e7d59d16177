"""Plan the kernel trials: which kernels can serve a job, and at which sizes they are compared."""

import math
from typing import Literal

from pydantic import BaseModel

from rocm_rl.config.flags import Flags
from rocm_rl.config.server_flags import ServerFlags
from rocm_rl.config.settings import Settings
from rocm_rl.models.blocks import ModelBlocks
from rocm_rl.models.families import FAMILIES
from rocm_rl.models.shape import ModelShape
from rocm_rl.plan.attention_kernels import OWN_ATTENTION, possible_backends
from rocm_rl.plan.model import Run
from rocm_rl.plan.placement import data_parallel_size
from rocm_rl.plan.trainer_memory import (
    layer_pass_bytes,
    longest_sample,
    micro_batch_tokens,
    prompt_tokens,
)

TRANSFORMER_ENGINE = "Transformer Engine"
SHARED_PROMPTS = "with shared prompts"  # the detail of a measurement that computed each prompt once
TRIAL_VOCAB = 256  # the embedding and the head take no part in a trial
EXPERT_KERNELS: dict[str, Flags] = {
    TRANSFORMER_ENGINE: {"moe_grouped_gemm": True},
    "our Triton kernel": {"moe_grouped_gemm": False},
}


class Sizes(BaseModel, frozen=True):
    """The largest micro-batch, as one rank sees it."""

    samples: int
    sample_tokens: int
    prompt_tokens: int
    samples_per_prompt: int  # 1 where prompts cannot be shared
    expert_rows: int  # tokens that reach this rank's experts, once for each expert


class Trial(BaseModel, frozen=True):
    """One choice between kernels."""

    kind: Literal["attention", "experts"]
    candidates: dict[str, Flags]  # each name with the flags that select it. The vendor's is first
    layer: ModelShape  # a model of one layer, as wide as one rank's part of the job's
    sizes: Sizes
    planned_bytes: int | None = None  # what the plan allows for one forward and backward pass


def trials_of(run: Run) -> list[Trial]:
    """Return a trial for each choice that the flags leave open. A run on a CPU has none."""
    if not (run.placement.devices and run.placement.trainer):
        return []
    if run.shape.family not in FAMILIES:  # a trial runs one of Megatron's layers
        return []
    settings = run.settings
    sizes = _sizes(run)
    trials = []

    candidates = _attention_candidates(settings, run.shape)
    if len(candidates) > 1:
        layer = _attention_layer(settings, run.shape)
        tokens = sizes.samples * sizes.sample_tokens
        trial = Trial(
            kind="attention",
            candidates=candidates,
            layer=layer,
            sizes=sizes,
            planned_bytes=layer_pass_bytes(settings, layer, tokens),
        )
        trials.append(trial)

    if _has_choice_of_expert_kernel(settings, run.shape):
        layer = _expert_layer(settings, run.shape)
        trials.append(Trial(kind="experts", candidates=EXPERT_KERNELS, layer=layer, sizes=sizes))
    return trials


def with_kernels(run: Run, flags: Flags) -> Run:
    """Return the run with a candidate's flags."""
    layers = run.settings.layers.model_copy(update=flags)
    settings = run.settings.model_copy(update={"layers": layers})
    return run.model_copy(update={"settings": settings})


def kernel_notes(run: Run) -> list[str]:
    """Return the plan's notes on the kernels that a trial will choose, and on the others."""
    notes = []
    for trial in trials_of(run):
        *others, last = trial.candidates
        flag = "--attention-backend" if trial.kind == "attention" else "--[no-]moe-grouped-gemm"
        notes.append(
            f"A trial on the GPU picks the trainer's {trial.kind} "
            f"from {', '.join(others)} and {last}, "
            f"at {trial.sizes.samples} x {trial.sizes.sample_tokens} tokens. "
            f"To name one, give {flag}."
        )

    has_gpu_sglang = run.placement.devices and run.placement.engines and run.engine.kind == "sglang"
    has_fast_decode = (
        run.settings.engine.fast_engine and ModelBlocks(run.shape).attention.supports_fast_decode
    )
    names_backend = "attention_backend" in ServerFlags.of_job(run.settings)
    if has_gpu_sglang and has_fast_decode and not names_backend:
        notes.append(
            "The engines keep SGLang's default attention, "
            "since timing another takes a second server start. "
            "The decode kernel of --fast-engine runs only with --sglang-attention-backend triton."
        )
    return notes


def _attention_candidates(settings: Settings, shape: ModelShape) -> dict[str, Flags]:
    candidates = {}
    for backend in possible_backends(settings, shape):
        name = OWN_ATTENTION.get(backend, TRANSFORMER_ENGINE)
        candidates[name] = {"attention_backend": backend}
    return candidates


def _has_choice_of_expert_kernel(settings: Settings, shape: ModelShape) -> bool:
    layers = settings.layers
    parallel = settings.parallel
    if not shape.experts or layers.moe_grouped_gemm is not None:
        return False
    if layers.transformer_impl != "transformer_engine" or not layers.fused_kernels:
        return False
    # Otherwise Megatron would sum the gradients of Transformer Engine's experts over wrong ranks.
    return (
        parallel.expert_model_parallel_size > 1
        or parallel.expert_tp_size == parallel.tensor_model_parallel_size
    )


def _attention_layer(settings: Settings, shape: ModelShape) -> ModelShape:
    """Return one rank's part of a full-attention layer, with a dense MLP of the same FLOPs."""
    tp = settings.parallel.tensor_model_parallel_size
    return shape.model_copy(
        update={
            "heads": max(1, shape.heads // tp),
            "kv_heads": max(1, shape.kv_heads // tp),
            "ffn": ModelBlocks(shape).mlp.active_width // tp,
            "layers": 1,
            "vocab": TRIAL_VOCAB,
            "mtp_layers": 0,
            "linear_layers": (),
            "delta_net": None,
            "experts": None,
        }
    )


def _expert_layer(settings: Settings, shape: ModelShape) -> ModelShape:
    """Return a layer with one rank's routed experts."""
    assert shape.experts
    ep = settings.parallel.expert_model_parallel_size
    expert_tp = settings.parallel.expert_tp_size
    local_experts = shape.experts.model_copy(
        update={
            "n_routed_experts": max(1, shape.experts.n_routed_experts // ep),
            "moe_intermediate_size": shape.experts.moe_intermediate_size // expert_tp,
            "first_k_dense_replace": 0,
            "interleave_moe_layer_step": 1,
        }
    )
    return _attention_layer(settings, shape).model_copy(update={"experts": local_experts})


def _samples_per_prompt(settings: Settings, dp: int) -> int:
    """Return how many of a rank's samples can share a prompt. The ranks split each group evenly."""
    has_dropout = settings.layers.hidden_dropout or settings.lora.lora_dropout
    replays_routing = settings.algorithm.use_rollout_routing_replay
    if has_dropout or replays_routing or not settings.batching.share_prompts:
        return 1
    return math.ceil(settings.rollout.n_samples_per_prompt / dp)


def _sizes(run: Run) -> Sizes:
    settings = run.settings
    shape = run.shape
    tp = settings.parallel.tensor_model_parallel_size
    cp = settings.parallel.context_parallel_size
    dp = data_parallel_size(settings, len(run.placement.trainer))

    sample_tokens = max(2, math.ceil(longest_sample(settings, shape) / cp))
    samples = max(1, int(micro_batch_tokens(settings, shape, dp) // sample_tokens))
    top_k = shape.experts.num_experts_per_tok if shape.experts else 0
    routed_rows = samples * sample_tokens * top_k
    return Sizes(
        samples=samples,
        sample_tokens=sample_tokens,
        prompt_tokens=min(prompt_tokens(settings) // cp, sample_tokens - 1),
        samples_per_prompt=min(samples, _samples_per_prompt(settings, dp)),
        expert_rows=routed_rows * settings.parallel.expert_tp_size // tp,
    )
