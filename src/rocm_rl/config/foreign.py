"""Flags of Miles, slime and Relax that need no setting here.

They are accepted, so that those frameworks' command lines carry over.
"""

OBJECT_STORE = "samples travel through Ray's object store"
WATCHDOG = "a crash is seen at once, and a hang after --phase-timeout"
TRANSPORT = "the engines get the same weights, by IPC on shared GPUs and else by broadcast"
EVERY_TENSOR = "a weight update is checked on every tensor of the model and its draft"
ROUTING = "requests always go to the engine with the fewest in flight"
CRITIC_PLACEMENT = "the critic shares the actor's GPUs"
NO_SNAPSHOT = "the engines of --eval-num-gpus get their weights from the trainer, with no snapshot"
ALWAYS_OFF = "it is always off"

# Each flag with the reason why it has no effect. None touches numerics, memory or placement.
WITHOUT_EFFECT = {
    "megatron_to_hf_mode": "one weight mapping serves every layer implementation",
    "use_miles_router": ROUTING,
    "sglang_router_policy": ROUTING,
    "sglang_router_port": "a plug-in finds the router's port, a free one, in `args`",
    "sglang_router_request_timeout_secs": WATCHDOG,
    "use_session_server": "an agent always gets a session of its own",
    "session_server_port": "an agent gets the URL of its session, on a free port",
    "tito_model": "how turns are joined is read from the chat template",
    "num_data_storage_units": OBJECT_STORE,
    "use_health_check": "services are always watched",
    "use_fault_tolerance": "--max-restarts bounds restarts, which are on by default",
    "use_clearml": "metrics go to metrics.jsonl, TensorBoard and W&B",
    "use_metrics_service": "the driver writes every metric",
    "use_persistent_ckpt_worker": "background saves always use one long-lived thread",
    "use_distributed_optimizer": "the optimizer is always distributed",
    "use_miles_dashboard": "the run's report is rewritten as it goes",
    "log_multi_turn": "turns and their lengths are always logged",
    "object_store_backend": OBJECT_STORE,
    "mooncake_store_init_kwargs": OBJECT_STORE,
    "rollout_health_check_interval": WATCHDOG,
    "rollout_health_check_timeout": WATCHDOG,
    "rollout_health_check_first_wait": WATCHDOG,
    "router_health_check_interval_secs": WATCHDOG,
    "router_health_success_threshold": WATCHDOG,
    "router_health_failure_threshold": WATCHDOG,
    "distributed_timeout_minutes": WATCHDOG,
    "update_weight_transfer_mode": TRANSPORT,
    "update_weight_disk_dir": TRANSPORT,
    "update_weight_local_checkpoint_dir": TRANSPORT,
    "check_weight_update_allow_quant_error": "an FP8 update is checked byte for byte",
    "eval_hf_dir": NO_SNAPSHOT,
    "eval_keep_snapshots": NO_SNAPSHOT,
    "check_weight_update_selector": EVERY_TENSOR,
    "check_weight_update_skip_list": EVERY_TENSOR,
    "no_masked_softmax_fusion": ALWAYS_OFF,
    "no_bias_dropout_fusion": ALWAYS_OFF,
    "no_bias_swiglu_fusion": ALWAYS_OFF,
    "moe_token_drop_policy": "experts have no capacity, so no token is dropped",
    "freeze_e_score_correction_bias": "the router's bias is never trained",
    "disable_rollout_trim_samples": "no sample is ever trimmed",
    "disable_compute_advantages_and_returns": "supervised training has none",
    "lora_base_cpu_backup": "an engine that leaves the GPU always keeps the model on the host",
    "critic_num_nodes": CRITIC_PLACEMENT,
    "critic_num_gpus_per_node": CRITIC_PLACEMENT,
    "loss_mask_type": "the assistant's tokens are found from the chat template",
    "keep_fp32_master": "FSDP's master weights are always in fp32",
}

# Megatron's flags that describe the model. Here config.json is the only source of that, and
# plan/model_flags.py refuses a flag that contradicts it. These take a number:
MODEL_VALUES = (
    "num_layers",
    "hidden_size",
    "ffn_hidden_size",
    "num_attention_heads",
    "num_query_groups",
    "kv_channels",
    "vocab_size",
    "norm_epsilon",
    "rotary_base",
    "rotary_percent",
    "mtp_num_layers",
    "q_lora_rank",
    "kv_lora_rank",
    "qk_head_dim",
    "qk_pos_emb_head_dim",
    "v_head_dim",
    "mscale",
    "mscale_all_dim",
    "num_experts",
    "moe_ffn_hidden_size",
    "moe_shared_expert_intermediate_size",
    "moe_router_topk",
    "moe_router_topk_scaling_factor",
    "moe_router_num_groups",
    "moe_router_group_topk",
    "moe_aux_loss_coeff",
    "moe_router_bias_update_rate",
)
# These name a feature or a choice:
MODEL_SWITCHES = (
    "add_qkv_bias",
    "apply_layernorm_1p",
    "attention_output_gate",
    "disable_bias_linear",
    "group_query_attention",
    "make_vocab_size_divisible_by",
    "max_position_embeddings",
    "moe_layer_freq",
    "moe_router_dtype",
    "moe_router_enable_expert_bias",
    "moe_router_load_balancing_type",
    "moe_router_pre_softmax",
    "moe_router_score_function",
    "moe_shared_expert_gate",
    "multi_latent_attention",
    "no_position_embedding",
    "normalization",
    "position_embedding_type",
    "post_mlp_layernorm",
    "post_self_attn_layernorm",
    "qk_layernorm",
    "rotary_interleaved",
    "softmax_type",
    "spec",
    "swiglu",
    "untie_embeddings_and_output_weights",
    "use_gated_attention",
    "use_rotary_position_embeddings",
    "window_attn_skip_freq",
    "window_size",
)
