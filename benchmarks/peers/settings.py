"""The peers' settings: first what the workload demands, then what makes them fast on an H200.

Both get our defaults where theirs differ: a constant learning rate, a weight decay of 0.01, and a
loss that is the mean of each sample's mean.
"""

from importlib.util import find_spec
from typing import Any

from benchmarks.job import Job
from benchmarks.workloads import GROUP_SIZE, PROMPTS, SAMPLES, Workload

WEIGHT_DECAY = 0.01
VLLM_MEMORY_SHARE = 0.3  # more than any workload's KV cache needs, so both roles stay on the GPU
# The largest micro-batches that fit without recomputation. TRL's are samples, and verl's tokens.
TRL_MICRO_BATCH = {"long": 2, "long-random": 2, "learning": 32, "short": 64}
VERL_MICRO_BATCH = {"long": 16896, "long-random": 16896, "learning": 65536, "short": 24576}


def _varlen_attention() -> str:
    """Name the attention for samples of different lengths. `attention.py` has the stand-in."""
    return "flash_attention_2" if find_spec("flash_attn") else "torch_varlen"


def vllm_sampling(workload: Workload) -> dict[str, Any]:
    """Return the `SamplingParams` that the peers have no setting for."""
    return {
        "detokenize": False,
        "ignore_eos": not workload.learns,
        "stop_token_ids": list(workload.stop_token_ids),
    }


def trl_settings(job: Job) -> dict[str, Any]:
    """Return the arguments of `GRPOConfig`."""
    workload = job.workload
    demanded = {
        "max_steps": workload.steps,
        "seed": job.seed,
        "shuffle_dataset": False,
        "num_generations": GROUP_SIZE,
        "max_completion_length": workload.max_response_tokens,
        "generation_kwargs": vllm_sampling(workload),
        "loss_type": "grpo",
        "beta": 0.0,
        "epsilon_high": workload.eps_clip_high,
        "learning_rate": workload.lr,
        "lr_scheduler_type": "constant",
        "adam_beta2": workload.adam_beta2,
        "weight_decay": WEIGHT_DECAY,
        "bf16": True,
    }
    # With equal lengths, SDPA uses cuDNN's attention, which is the fastest. With others it would
    # need a mask, and a new cuDNN plan for each length.
    attention = "sdpa" if workload.name == "short" else _varlen_attention()
    micro_batch = TRL_MICRO_BATCH[workload.name]
    tuned = {
        "model_init_kwargs": {"dtype": "float32", "attn_implementation": attention},
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": SAMPLES // micro_batch,
        "gradient_checkpointing": False,
        "use_liger_kernel": True,
        "use_vllm": True,
        "vllm_mode": "colocate",
        "vllm_gpu_memory_utilization": VLLM_MEMORY_SHARE,
        "vllm_max_model_length": workload.max_tokens + 1,
        "vllm_importance_sampling_correction": False,  # it costs a forward pass
        "report_to": "none",
        "save_strategy": "no",
        "logging_strategy": "no",
        "disable_tqdm": True,
    }
    return demanded | tuned


def verl_settings(job: Job) -> dict[str, Any]:
    """Return overrides of verl's `ppo_trainer.yaml`. A key with a plus is not in that file."""
    workload = job.workload
    is_async = job.side == "verl-async"
    actor = "actor_rollout_ref.actor"
    model = "actor_rollout_ref.model"
    rollout = "actor_rollout_ref.rollout"
    demanded = {
        f"{model}.path": str(job.model),
        "trainer.total_training_steps": workload.steps,
        "trainer.n_gpus_per_node": 1,
        "data.shuffle": False,
        "data.train_batch_size": PROMPTS,
        "data.max_prompt_length": workload.max_prompt_tokens,
        "data.max_response_length": workload.max_response_tokens,
        "algorithm.adv_estimator": "grpo",
        f"{rollout}.n": GROUP_SIZE,
        f"{rollout}.seed": job.seed,
        f"{rollout}.tensor_model_parallel_size": 1,
        f"{actor}.ppo_mini_batch_size": PROMPTS,
        f"{actor}.loss_agg_mode": "seq-mean-token-mean",
        f"{actor}.clip_ratio_high": workload.eps_clip_high,
        f"{actor}.optim.lr": workload.lr,
        f"{actor}.optim.betas": [0.9, workload.adam_beta2],
        f"{actor}.optim.weight_decay": WEIGHT_DECAY,
    }
    tuned = {
        "trainer.v1.trainer_mode": "colocate_async" if is_async else "sync",
        "algorithm.rollout_correction.bypass_mode": True,  # it saves a forward pass
        f"{actor}.strategy": "fsdp2",
        f"{actor}.use_dynamic_bsz": True,
        f"{actor}.ppo_max_token_len_per_gpu": VERL_MICRO_BATCH[workload.name],
        f"{actor}.fsdp_config.reshard_after_forward": False,
        f"{actor}.fsdp_config.use_no_sync_for_gradient_accumulation": True,
        f"+{actor}.optim.override_optimizer_config.fused": True,
        f"{model}.use_liger": True,
        f"{model}.use_fused_kernels": True,
        f"{model}.enable_gradient_checkpointing": False,
        f"{model}.external_lib": "benchmarks.peers.attention",
        f"+{model}.override_config.attn_implementation": _varlen_attention(),
        f"{rollout}.name": "vllm",
        f"{rollout}.gpu_memory_utilization": VLLM_MEMORY_SHARE,
        f"{rollout}.free_cache_engine": False,
        f"+{rollout}.enable_sleep_mode": False,
        f"{rollout}.max_model_len": workload.max_tokens + 1,
        f"{rollout}.max_num_seqs": 2 * SAMPLES if is_async else SAMPLES,
        f"{rollout}.max_num_batched_tokens": 16384,
        "reward.num_workers": 1,  # unused, since the agent loop computes the reward
        "data.dataloader_num_workers": 0,
        "trainer.val_before_train": False,
        "trainer.resume_mode": "disable",
        "trainer.logger": ["console"],
    }
    return demanded | tuned
