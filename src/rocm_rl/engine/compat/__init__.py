"""Every in-memory patch to SGLang, each with its reason and the releases that it was written for.

Start with `launch.py`, through which every server starts. It installs the plan's source patches,
`api_key.py`, `llama_fp8_scales.py`, `text_names.py`, `queued_aborts.py`, `unsent_requests.py` and
`gpu_hazards.py`. `rocm-rl serve` adds `default_adapter.py`, and FP8 rollouts add `fp8_updates.py`
with `fp8_loading.py`.
For the models that FSDP trains there are `mxfp4_loading.py` and `constant_buffers.py`.

--fast-engine adds `fast_sampler.py`, `fast_decode.py`, and `fused_layers.py` with `dense_step.py`
and `fp8_linears.py`. Their trials ask `graphs.py` when they may run. It shortens the host's work
with `multi_step.py`, `quiet_steps.py`, `compact_replies.py`, and `bucket_cache.py` with
`expert_copies.py`.

A CPU plan starts the server through `cpu.py`, which adds `cpu_attention.py`, `cpu_delta_net.py`,
`cpu_fp8.py`, `cpu_fp8_cache.py` and `cpu_lora.py`.
"""
