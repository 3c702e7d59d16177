"""Every in-memory patch to SGLang, each with its reason and the releases that it was written for.

Start with `launch.py`, through which every server starts. It installs the plan's source patches,
`api_key.py`, `text_names.py` and `queued_aborts.py`. `rocm-rl serve` adds
`default_adapter.py`.

--fast-engine adds `fast_sampler.py`, `fast_decode.py`, `fused_layers.py`, `compact_replies.py`,
`quiet_steps.py`, and `bucket_cache.py` with `expert_copies.py`. Their trials ask `graphs.py` when
they may run. A CPU plan starts the server through `cpu.py`, which adds `cpu_delta_net.py` and
`cpu_lora.py`.
"""
