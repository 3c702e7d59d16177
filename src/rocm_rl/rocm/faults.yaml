# The fault catalogue. docs/extending.md describes an entry and the facts that `when` can test.

- id: aiter-breaks-graph-capture
  kind: graph-capture
  source: https://github.com/radixark/miles/pull/1620
  confirmed: true
  cause: >-
    With SGLANG_USE_AITER=1, which ROCm images preset, AITER allocates and compiles while SGLang captures a HIP graph
    for GLM-4.7-Flash. The process dies later, in silu_and_mul, which is not at fault.
  fix: Set SGLANG_USE_AITER=0. The Triton paths capture, EAGLE included.
  when: [{platform: rocm, model.family: glm4_moe_lite, engine: sglang, sglang.disable_cuda_graph: false}]
  action: applied
  env: {SGLANG_USE_AITER: "0"}
  signature: Fatal Python error

- id: plain-rope-tagged-yarn
  kind: model-config
  source: https://github.com/radixark/miles/pull/1620
  confirmed: true
  cause: >-
    transformers 5 gives every model a rope_scaling entry. SGLang relabels any such entry deepseek_yarn, and AITER's
    rope then looks for a key that only yarn models have.
  fix: Patch SGLang's deepseek_v2.py to relabel only a declared yarn or deepseek_yarn.
  when: [{platform: rocm, model.family: glm4_moe_lite, model.rope_type: default, stack.transformers: ">=5"}]
  signature: "KeyError: 'original_max_position_embeddings'"

- id: train-rollout-logprob-gap
  kind: numerics
  source: https://github.com/radixark/miles/pull/1620
  confirmed: true
  cause: >-
    On GLM-4.7-Flash, Megatron's and SGLang's log-probs were reported to differ by about 0.28 on average. Nobody has
    traced which side is off.
  fix: Pass --ci-disable-logprobs-checker. The gap is still measured and shown; the KL and MTP checks stay on.
  when: [{platform: rocm, model.family: glm4_moe_lite, flag.ci_test: true}]
  action: applied
  flags: [--ci-disable-logprobs-checker]

- id: te-fused-wgrad-no-algorithm
  kind: gemm
  source: https://github.com/radixark/miles/pull/1166
  confirmed: true
  cause: >-
    hipBLASLt lacks a GEMM that accumulates a weight gradient in fp32 and yields the bias gradient too. Transformer
    Engine asks for one in the backward pass of any layer with a bias.
  fix: Pass --no-gradient-accumulation-fusion.
  when: [{platform: rocm, layers: transformer_engine, model.qkv_bias: true}]
  action: applied
  flags: [--no-gradient-accumulation-fusion]
  signature: Unable to find any suitable algorithms

- id: rccl-8-rank-param-groups-hang
  kind: collective-hang
  source: https://github.com/radixark/miles/pull/1615
  confirmed: true
  cause: An 8-rank MiMo trainer was seen to deadlock in RCCL, in the all_gather_object of Megatron's _get_param_groups.
  fix: Use 4 trainer GPUs at TP 1 with --optimizer-cpu-offload, and 4 rollout GPUs, with --async.
  when: [{arch: gfx950, model.family: mimo, trainer.gpus: ">=8"}]
  signature: _get_param_groups

- id: shared-expert-fusion-fp8-kv
  kind: memory-fault
  source: https://github.com/sgl-project/sglang/pull/22336
  confirmed: false
  cause: >-
    On gfx950, Triton's fused_append_shared_experts kernel writes out of bounds at the first large prefill when an FP8
    KV cache meets pure tensor parallelism. gfx942 is not affected.
  fix: Try --disable-shared-experts-fusion, or leave the KV cache in bf16.
  when:
    - arch: gfx950
      model.family: glm_moe_dsa
      sglang.kv_cache_dtype: fp8_e4m3
      sglang.ep_size: {not: ">1"}
      sglang.disable_shared_experts_fusion: false
  signature: Write access to a read-only page

- id: ep-without-a2a-backend
  kind: flag-conflict
  source: https://github.com/sgl-project/sglang/pull/22336
  confirmed: true
  cause: Without an all-to-all backend, --ep-size either has no effect or fails an assertion in the FP8 MoE kernels.
  fix: Drop --ep-size, or name a --moe-a2a-backend.
  when: [{sglang.ep_size: ">1", sglang.moe_a2a_backend: [false, none]}]
  action: blocking

- id: engine-logits-oom
  kind: out-of-memory
  source: https://github.com/redai-infra/Relax/blob/main/amd/qwen35-9b-dapo-math.md
  confirmed: false
  cause: The KV pool takes so much of the GPU that a full batch leaves no room for the logits of a large vocabulary.
  fix: Cap --sglang-max-running-requests, or lower --sglang-mem-fraction-static.
  when: [{platform: rocm, engine: sglang, model.vocab: ">=200000", sglang.max_running_requests: false}]
  signature: HIP out of memory

- id: fla-not-installed
  kind: missing-dependency
  source: https://github.com/redai-infra/Relax/blob/main/amd/qwen35-9b-dapo-math.md
  confirmed: true
  cause: On a GPU, Megatron's GatedDeltaNet layers run on flash-linear-attention, which is not installed.
  fix: Run `pip install --no-deps fla-core flash-linear-attention`.
  when: [{platform: [rocm, cuda], layers: true, model.delta_net: true, stack.fla: false}]
  action: blocking
  signature: FLA is not installed

- id: te-no-backend-for-thd
  kind: flag-conflict
  source: https://github.com/redai-infra/Relax/blob/main/amd/qwen3-4b-dapo-math.md
  confirmed: true
  cause: >-
    ROCm's Transformer Engine 2.4 has no attention kernel for causal packed input. Asking for flash turns the other
    kernels off, even when flash-attn is absent.
  fix: Pass --qkv-format bshd --attention-backend auto.
  when:
    - {platform: rocm, layers: transformer_engine, stack.te: "<2.5"}
    - {platform: rocm, layers: transformer_engine, flag.attention_backend: flash, stack.flash_attn: false}
  action: applied
  flags: [--qkv-format, bshd, --attention-backend, auto]
  signature: No dot product attention backend is available

- id: dynamo-fused-cross-entropy
  kind: jit-build
  source: https://github.com/redai-infra/Relax/blob/main/amd/qwen3-4b-dapo-math.md
  confirmed: true
  cause: At the second step a size turns symbolic, and Dynamo fails on fake tensors in Megatron's fused functions.
  fix: Set TORCHDYNAMO_DISABLE=1 and pass --disable-jit-fuser.
  when: [{platform: rocm, layers: true}]
  action: applied
  flags: [--disable-jit-fuser]
  env: {TORCHDYNAMO_DISABLE: "1"}

- id: ray-hip-invalid-device-ordinal
  kind: device-visibility
  source: https://github.com/radixark/miles/pull/1233
  confirmed: true
  cause: >-
    On AMD, Ray narrows HIP_VISIBLE_DEVICES to an actor's own GPU and ignores the CUDA opt-out. An engine's further
    ranks then ask for devices that they cannot see.
  fix: Set RAY_EXPERIMENTAL_NOSET_HIP_VISIBLE_DEVICES=1.
  when: [{platform: rocm, layers: true}]
  action: applied
  env: {RAY_EXPERIMENTAL_NOSET_HIP_VISIBLE_DEVICES: "1"}
  signature: "HIP error: invalid device ordinal"

- id: async-engine-sees-one-gpu
  kind: device-visibility
  source: https://github.com/redai-infra/Relax/blob/main/amd/qwen35-9b-dapo-math.md
  confirmed: true
  cause: In the fully asynchronous Qwen3.5 job, a 2-GPU engine failed with an invalid device ordinal; 1-GPU engines ran.
  fix: Pass --rollout-num-gpus-per-engine 1.
  when: [{platform: rocm, flag.fully_async: true}]
  action: applied
  flags: [--rollout-num-gpus-per-engine, "1"]

- id: mimo-async-recipe
  kind: collective-hang
  source: https://github.com/radixark/miles/pull/1615
  confirmed: true
  cause: >-
    The asynchronous MiMo job passed on MI350 with Transformer Engine free to choose its attention kernel, SGLang's own
    all-reduce off, and no CPU pinning. The report does not say which of the three it needs; none changes results.
  fix: Pass --attention-backend auto --sglang-disable-custom-all-reduce, and set SGLANG_SET_CPU_AFFINITY=0.
  when: [{platform: rocm, model.family: mimo, flag.async: true}]
  action: applied
  flags: [--attention-backend, auto, --sglang-disable-custom-all-reduce]
  env: {SGLANG_SET_CPU_AFFINITY: "0"}
