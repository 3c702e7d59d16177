# The flags of Miles and slime that rocm-rl lacks, with their defaults there. A user's function
# finds them in `args`. None of them has an effect on the job.

default_none: [
  async_max_concurrent_samples, buffer_filter_path, check_weight_update_skip_list,
  ci_ft_test_actions, ci_inject_rollout_data_path, ci_inject_rollout_data_start_rollout_id,
  ci_load_grad_norm, ci_save_grad_norm, config, critic_load, critic_lr, critic_num_gpus_per_node,
  critic_num_nodes, critic_save, custom_advantage_function_path, custom_async_data_buffer_path,
  custom_convert_samples_to_train_data_path, custom_eval_rollout_log_function_path,
  custom_loss_function_path, custom_megatron_before_log_prob_hook_path,
  custom_megatron_before_train_step_hook_path, custom_megatron_init_path,
  custom_megatron_post_save_hook_path, custom_model_provider_path,
  custom_pg_loss_reducer_function_path, custom_rollout_log_function_path,
  custom_update_weight_post_write_path, dashboard_sglang_metrics, debug_exit_after_rollout,
  dumper_fwd_bwd, dumper_fwd_only, dumper_inference, dumper_source_patcher_config_inference,
  dumper_source_patcher_config_train, eval_function_path, eval_hf_dir, eval_input_key,
  eval_label_key, eval_max_prompt_len, eval_min_new_tokens, eval_tool_key, freeze_params_name_list,
  ft_components, http_proxy, load_debug_rollout_data_subsample, load_forge_rollout_data,
  log_probs_max_tokens_per_gpu, log_reward_category, megatron_config_path,
  megatron_deepgemm_forward_layers, megatron_deepgemm_forward_modules,
  megatron_deepgemm_moe_forward_layers, megatron_deepgemm_moe_forward_modules,
  memory_snapshot_num_steps, mfu_peak_tflops, miles_router_max_connections, miles_router_timeout,
  mlflow_run_id, mlflow_run_name, mlflow_tracking_uri, model_name, mooncake_store_init_kwargs,
  multi_lora_backend_path, multi_lora_http_server_path, multi_lora_max_adapter_global_batch_size,
  only_train_params_name_list, opd_teacher_ckpt_step, opd_teacher_urls,
  padded_vocab_size, prefill_num_servers, prometheus_run_name, ref_ckpt_step, ref_update_interval,
  rollout_all_samples_process_path, rollout_buffer_url, rollout_data_postprocess_path,
  rollout_external_engine_addrs, rollout_sample_filter_path, rollout_submission_granularity,
  save_debug_event_data, save_debug_train_data, save_debug_trajectory_data, save_trigger_sentinel,
  session_server_ip, session_server_port, sglang_attention_backend, sglang_chat_template,
  sglang_chunked_prefill_size, sglang_context_length, sglang_cuda_graph_bs,
  sglang_max_running_requests, sglang_mem_fraction_static, sglang_quantization,
  sglang_reasoning_parser, sglang_router_ip, sglang_router_policy, sglang_router_port,
  sglang_speculative_algorithm, sglang_speculative_eagle_topk, sglang_speculative_num_draft_tokens,
  sglang_speculative_num_steps, sglang_tool_call_parser, update_weight_disk_dir,
  update_weight_local_checkpoint_dir, wandb_dir, wandb_run_id,
]

default_false: [
  allgather_cp, balance_by_flops, check_rematerialize_param_from_master_weight,
  check_weight_update_allow_quant_error, dashboard_forward_prometheus,
  debug_deterministic_collective, debug_disable_optimizer, debug_skip_weight_update,
  delay_split_train_data_by_dp, disable_rollout_trim_samples, dumper_enable, enable_event_analyzer,
  enable_witness, finetune, freeze_indexer, get_mismatch_metrics, indep_dp, keep_old_actor,
  log_correct_samples, log_multi_turn, lora_base_cpu_backup, lora_sync_from_tensor, lora_train_only,
  low_memory_resume, mini_ft_controller_enable, no_load_optim, no_load_rng, no_save_optim,
  observe_training_entropy, offload, opd_topk_per_position, pin_rollout_manager_to_head,
  recompute_logprobs_via_prefill, recompute_loss_function, record_memory_history, release_train,
  reset_optimizer_states, rollout_external, rollout_skip_special_tokens, save_local_weight_checksum,
  sglang_disable_cuda_graph, sglang_disable_custom_all_reduce, sglang_disable_radix_cache,
  sglang_enable_deterministic_inference, sglang_enable_dp_attention, sglang_enable_metrics,
  true_on_policy_mode, update_weight_disk_keep_files, use_distributed_post,
  use_dynamic_global_batch_size, use_fault_tolerance, use_indexer_replay, use_miles_dashboard,
  use_miles_router, use_mlflow, use_persistent_ckpt_worker, use_prometheus,
  use_rollout_indexer_replay, use_session_server, use_stateless_adam, wandb_always_use_train_step,
]

others:
  async_data_buffer_capacity_factor: 2.0
  async_unused_samples_handler: "drop"
  check_weight_update_selector: "all"
  ci_inject_rollout_data_min_match_ratio: 0.9
  ci_train_rollout_logprob_abs_diff_threshold: 0.1
  compute_advantages_and_returns: true
  control_server_port: 0
  critic_lr_warmup_iters: 0
  dashboard_flush_interval: 5.0
  dashboard_gpu_sample_interval: 1.0
  dashboard_sglang_scrape_interval: 2.0
  dashboard_sglang_scrape_mode: "auto"
  data_pad_size_multiplier: 128
  data_source_path: "miles.rollout.data_source.RolloutDataSourceWithBuffer"
  distributed_backend: "nccl"
  distributed_timeout_minutes: 10
  dsa_attention_backend: "tilelang"
  dumper_dir: "/tmp/dumper"
  env_report: ""
  eval_datasets: []
  eval_keep_snapshots: 2
  eval_max_in_flight: 2
  extra_high_precision_layers_hf: []
  extra_high_precision_layers_megatron: []
  fetch_trajectory_retry_times: -1
  lambd: 1.0
  linear_attention_backend: "fla"
  loss_mask_type: "qwen"
  megatron_server_max_length: 0
  megatron_server_update_timeout_s: 3600.0
  megatron_server_warmup: true
  megatron_to_hf_mode: "raw"
  memory_recorder: "torch"
  memory_snapshot_dir: "."
  miles_dsa_topk_backend: "torch"
  miles_router_health_check_failure_threshold: 3
  min_batch_collection_ratio: 1
  mini_ft_controller_poll_interval: 10.0
  mini_ft_controller_resume_delay: 10.0
  mlflow_experiment_name: "miles"
  mooncake_replica_num: 1
  multi_lora_adapters: []
  multi_lora_api_port: 8068
  multi_lora_idle_poll_s: 5.0
  multi_lora_max_coalesce_wait_s: 0.5
  multi_lora_max_empty_wait_s: 30.0
  multi_lora_n_adapters: 0
  multi_lora_service_mode: true
  num_critic_only_steps: 0
  object_store_backend: "ray"
  offload_rollout_level: ["kv_cache", "weight"]
  opd_teacher_key: "opd_teacher"
  p2p_transfer_num_workers: 4
  p2p_transfer_timeout: 30.0
  profile_target: ["train_overall"]
  prometheus_port: 9090
  qwen_gdn_backend: "fla"
  rollout_data_transport: "object-store"
  rollout_global_dataset: true
  rollout_health_check_first_wait: 0
  rollout_health_check_interval: 30.0
  rollout_health_check_timeout: 30.0
  rollout_sample_hook_path: []
  rollout_task_type: "math"
  session_message_matcher: "strict"
  session_sample_picker_path: "miles.rollout.session.v2.picker_hub.drop_retries"
  session_sample_postprocessor_path: "miles.rollout.session.v2.postprocessor_hub.default_postprocess"
  sglang_deepep_mode: "auto"
  sglang_dp_size: 1
  sglang_ep_size: 1
  sglang_lora_use_virtual_experts: true
  sglang_moe_a2a_backend: "none"
  sglang_pipeline_parallel_size: 1
  sglang_pp_size: 1
  sglang_router_request_timeout_secs: 14400
  start_rollout_id: 0
  stream_optimizer_state_moment_dtype: "fp32"
  teacher_label_reduction_chunk_size: 4096
  teacher_port: 7999
  teacher_sample_reduction_chunk_size: 4096
  teacher_warmup_port: 7999
  teacher_warmup_timeout_s: 3000
  tito_model: "default"
  train_backend: "megatron"
  update_weight_delta_checksum: "xxh3-128"
  update_weight_delta_encoding: "xor"
  update_weight_mode: "full"
  update_weight_transfer_mode: "broadcast"
  update_weight_transport: "nccl"
  value_clip: 0.2
  wandb_random_suffix: true
  witness_buffer_size: 1048576
