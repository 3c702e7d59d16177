# SGLang and AITER.

- id: aiter-breaks-graph-capture
  kind: graph-capture
  source: https://github.com/radixark/miles/pull/1620
  confirmed: true
  cause: >-
    With SGLANG_USE_AITER=1, which ROCm images preset, AITER allocates and compiles while SGLang
    captures a HIP graph for GLM-4.7-Flash. The process dies later, in silu_and_mul, which is not at
    fault.
  fix: Set SGLANG_USE_AITER=0. Graph capture works with the Triton kernels, also with EAGLE.
  when:
    - {platform: rocm, model.family: glm4_moe_lite, engine: sglang, engine.graphs: true}
    # This model has been trained only with AITER off, so our own jobs keep it off without graphs too.
    - {platform: rocm, model.family: glm4_moe_lite, engine: sglang, framework: rocm-rl}
  action: applied
  env: {SGLANG_USE_AITER: "0"}
  symptom: Fatal Python error
  context: [silu_and_mul, glm4_moe_lite\.py]

- id: aiter-moe-shuffle-lost-on-push
  kind: weight-sync
  source: https://github.com/sgl-project/sglang/blob/v0.5.17/python/sglang/srt/layers/quantization/unquant.py
  confirmed: true
  cause: >-
    SGLang shuffles bf16 expert weights for AITER's kernel once, as it loads them. A weight update
    writes them unshuffled, and rollouts become garbage.
  fix: >-
    Pass --sglang-moe-runner-backend triton, unless your SGLang shuffles them again after each
    weight update. The rest of AITER can stay on.
  when:
    - platform: rocm
      layers: true
      engine: sglang
      model.experts: true
      model.fp8: false
      env.SGLANG_USE_AITER: {not: "0"}
      sglang.moe_runner_backend: [false, auto, aiter]
    # We shuffle FP8 experts after each update, so a job that asks for AITER's kernel, or needs it
    # for an all-to-all, keeps it. The others get Triton's, which has been tested.
    - platform: rocm
      layers: true
      engine: sglang
      model.experts: true
      env.SGLANG_USE_AITER: {not: "0"}
      sglang.moe_runner_backend: [false, auto]
      sglang.moe_a2a_backend: [false, none]
  action: applied
  advised_when: [{framework: other}]
  overrides: true
  flags: [--sglang-moe-runner-backend, triton]

- id: expert-lora-needs-cub
  kind: jit-build
  source: https://github.com/sgl-project/sglang/pull/36379
  confirmed: true
  cause: >-
    For LoRA on experts, SGLang compiles a kernel that includes CUDA's cub/cub.cuh, and does not
    translate it for HIP. The server stops at its first batch.
  fix: >-
    Run `rocm-rl patch`, or use SGLang 0.5.19 or later. Do not work around it with
    --lora-use-virtual-experts: see virtual-experts-misread-up-adapter.
  when:
    - platform: rocm
      engine: sglang
      model.experts: true
      engine.lora: true
      stack.sglang: "<0.5.19"
  patch: sglang_expert_lora
  symptom: "'cub/cub\\.cuh' file not found"
  setting: [moe_lora_align]

- id: virtual-experts-misread-up-adapter
  kind: numerics
  source: https://github.com/sgl-project/sglang/pull/25496
  confirmed: true
  cause: >-
    With --lora-use-virtual-experts, the adapter of an expert's up projection is computed from the
    gate's A matrix. An adapter with an A for each of the two gives wrong results, with no error.
    NVIDIA is affected too.
  fix: Drop --lora-use-virtual-experts, or use SGLang 0.5.23 or later.
  when: [{model.experts: true, sglang.lora_use_virtual_experts: true, stack.sglang: "<0.5.23"}]

- id: moe-scaled-twice-on-hip
  kind: numerics
  source: https://github.com/sgl-project/sglang/blob/v0.5.17/python/sglang/srt/models/glm4_moe_lite.py
  confirmed: true
  cause: >-
    On ROCm without AITER, Triton's MoE kernel applies the routed scaling factor, and the model then
    applies it again. GLM-4.7-Flash's experts are scaled by 3.24 instead of 1.8, with no error.
  fix: Run `rocm-rl patch`, after which the model leaves the scaling to the kernel.
  when:
    - platform: rocm
      engine: sglang
      engine.scales_experts: true
      model.family: [glm4_moe_lite, glm4_moe, glm_moe_dsa, deepseek_v2, deepseek_v3, deepseek_v32, kimi_k2]
      env.SGLANG_USE_AITER: {not: ["1", "true", "True"]}
  patch: sglang_expert_scale
  signature: routed experts are scaled twice

- id: glm-router-cache-stale
  kind: weight-sync
  source: https://github.com/sgl-project/sglang/pull/35883
  confirmed: true
  cause: >-
    SGLang 0.5.17 keeps an fp32 copy of GLM's router, made once. Weight updates do not change that
    copy, and SGLang's weight checker skips it, so the engine keeps routing like the untrained
    model. NVIDIA is affected too.
  fix: Run `rocm-rl patch`, which makes the weight itself fp32.
  when:
    - layers: true
      engine: sglang
      model.family: [glm4_moe_lite, glm4_moe]
      stack.sglang: "<1"
      host.sglang_router: {not: sound}
  patch: sglang_router
  signature: (of before the push|from before the weight update), the router's

- id: first-log-prob-lost-on-retraction
  kind: numerics
  source: https://github.com/sgl-project/sglang/pull/26510
  confirmed: true
  cause: >-
    With its KV pool full, SGLang 0.5.17 can retract a request just after its prefill. It then never
    sends the first token's log-prob. A client that reads its tokens from the log-probs trains on a
    response without its first token. NVIDIA is affected too.
  fix: Run `rocm-rl patch`, or give the server --disable-overlap-schedule.
  when:
    - framework: other # our own engines always have the patch
      layers: true
      stack.sglang: "<1"
      host.sglang_first_log_prob: {not: sound}
  patch: sglang_first_log_prob
  signature: SGLang generated \d+ tokens, and sent the log-probs of only

- id: stale-recurrent-state-cached
  kind: numerics
  source: https://github.com/sgl-project/sglang/pull/29792
  confirmed: true
  cause: >-
    SGLang 0.5.17 saves a hybrid model's recurrent state every 256 tokens. If a prefill follows that
    step, its prefix cache can get an older state. A later turn then continues from the wrong state,
    with no error. NVIDIA is affected too.
  fix: Run `rocm-rl patch`, or give the server --disable-radix-cache.
  when:
    - framework: other # our own engines always have the patch
      model.delta_net: true
      sglang.disable_radix_cache: false
      sglang.disable_overlap_schedule: false
      sglang.speculative_algorithm: false
      stack.sglang: "<1"
      host.sglang_state_cache: {not: sound}
  patch: sglang_state_cache

- id: quick-reduce-quantises-rollouts
  kind: numerics
  source: https://github.com/sgl-project/sglang/blob/v0.5.17/docker/rocm.Dockerfile
  confirmed: true
  cause: >-
    SGLang's ROCm images set ROCM_QUICK_REDUCE_QUANTIZATION=INT8, so an engine's larger all-reduces
    are rounded to 8 bits. The trainer's are not, and the log-prob gap grows.
  fix: Set ROCM_QUICK_REDUCE_QUANTIZATION=NONE for an engine whose samples are used for training.
  when:
    - platform: rocm
      layers: true
      engine.tp: ">1"
      env.ROCM_QUICK_REDUCE_QUANTIZATION: [FP, INT8, INT6, INT4]
  action: applied
  env: {ROCM_QUICK_REDUCE_QUANTIZATION: NONE}

- id: aiter-all-gather-race
  kind: numerics
  source: https://github.com/ROCm/aiter/pull/4082
  confirmed: true
  cause: >-
    The AITER of SGLang 0.5.17's images ends its all-gather without a barrier. A rank can then
    overwrite its shard of the logits while another still reads it.
  fix: >-
    Set SGLANG_USE_AITER_AG=0 for an engine whose samples are used for training. RCCL then gathers,
    and AITER still reduces.
  when:
    - platform: rocm
      layers: true
      engine: sglang
      engine.tp: ">1"
      sglang.disable_custom_all_reduce: false
      stack.sglang: "<=0.5.17"
  action: applied
  env: {SGLANG_USE_AITER_AG: "0"}

- id: aiter-greedy-token-outside-vocabulary
  kind: numerics
  source: https://github.com/ROCm/aiter/blob/d9e5ef7ce08ee7045d583aed768cff41aa9210fe/csrc/kernels/sample_kernels.cu
  confirmed: true
  cause: >-
    AITER's greedy sampler compares values from beyond the logits if the vocabulary is under 16,384
    or not a multiple of 16. It can then return an invalid token.
  fix: Set SGLANG_DISABLE_AITER_GREEDY_SAMPLE=1.
  when:
    - platform: rocm
      engine: sglang
      env.SGLANG_USE_AITER: {not: "0"}
      model.vocab: "<16384" # each of its 1,024 threads takes 16 values, even if it has loaded none
    - platform: rocm
      engine: sglang
      env.SGLANG_USE_AITER: {not: "0"}
      model.vocab_is_multiple_of_16: false # the padding's zeros win if every logit is negative
  action: applied
  env: {SGLANG_DISABLE_AITER_GREEDY_SAMPLE: "1"}

- id: aiter-decodes-with-wrong-window
  kind: numerics
  source: https://github.com/sgl-project/sglang/blob/v0.5.17/python/sglang/srt/layers/attention/aiter_backend.py
  confirmed: true
  cause: >-
    SGLang's AITER backend decodes Gemma without its sliding window, and gpt-oss with one that is a
    token short.
  fix: Pass --attention-backend triton to SGLang.
  when:
    - platform: rocm
      engine: sglang
      model.family: [gemma2, gemma3, gemma3_text, gpt_oss]
      sglang.attention_backend: [false, aiter]
  action: applied
  flags: [--sglang-attention-backend, triton]

- id: sliding-window-slots-freed-in-use
  kind: numerics
  source: https://github.com/sgl-project/sglang/blob/v0.5.17/python/sglang/srt/mem_cache/unified_cache/components/swa_component.py
  confirmed: true
  cause: >-
    When its pool for sliding layers is nearly full, SGLang 0.5.17 can free keys that a response
    still reads.
  fix: Pass --disable-hybrid-swa-memory to SGLang, and do not use AITER's attention.
  when:
    # Without that pool, AITER's decode kernel would ignore the window and the sinks.
    - {platform: rocm, model.family: gpt_oss, stack.sglang: "<=0.5.17", sglang.attention_backend: triton}
    - {platform: cuda, model.family: gpt_oss, stack.sglang: "<=0.5.17", engine: sglang}
    # These have the same pool. We have not run them without it, so it is only advised.
    - engine: sglang
      model.family: [gemma4, gemma4_text, llama4, mimo_v2_flash, step3p5]
      sglang.disable_hybrid_swa_memory: false
      stack.sglang: "<=0.5.17"
  action: applied
  advised_when: [{model.family: {not: gpt_oss}}]
  flags: [--sglang-disable-hybrid-swa-memory]

- id: plain-rope-tagged-yarn
  kind: model-config
  source: https://github.com/radixark/miles/pull/1620
  confirmed: true
  cause: >-
    transformers 5 gives every model a rope_scaling entry. SGLang relabels any such entry
    deepseek_yarn, and AITER's rope then looks for a key that only yarn models have.
  fix: Run `rocm-rl patch`, after which SGLang relabels only a declared yarn or deepseek_yarn.
  when:
    - platform: rocm
      model.family: glm4_moe_lite
      model.rope_type: default
      stack.transformers: ">=5"
  patch: sglang_rope
  signature: "KeyError: 'original_max_position_embeddings'"

- id: shared-expert-fusion-fp8-kv
  kind: memory-fault
  source: https://github.com/sgl-project/sglang/pull/22336
  confirmed: false
  cause: >-
    On gfx950, Triton's fused_append_shared_experts kernel writes out of bounds at the first large
    prefill when an FP8 KV cache is combined with pure tensor parallelism. gfx942 is not affected.
  fix: Try --disable-shared-experts-fusion, or leave the KV cache in bf16.
  when:
    - arch: gfx950
      model.family: glm_moe_dsa
      sglang.kv_cache_dtype: fp8_e4m3
      sglang.ep_size: {not: ">1"}
      sglang.disable_shared_experts_fusion: false
  symptom: Write access to a read-only page
  context: [fused_append_shared_experts]

- id: engine-logits-oom
  kind: out-of-memory
  source: https://github.com/redai-infra/Relax/blob/main/amd/qwen35-9b-dapo-math.md
  confirmed: false
  cause: >-
    The KV pool takes so much of the GPU that a full batch leaves no room for the logits of a large
    vocabulary.
  fix: Cap --sglang-max-running-requests, or lower --sglang-mem-fraction-static.
  when:
    - platform: rocm
      framework: other
      engine: sglang
      model.vocab: ">=200000"
      sglang.max_running_requests: false
  symptom: HIP out of memory
  context: ['logits_processor|_get_logits|/sampler\.py']

- id: aiter-attention-workspace-oom
  kind: out-of-memory
  source: https://github.com/sgl-project/sglang/pull/20888
  confirmed: false
  cause: >-
    AITER's attention backend allocates a workspace that grows with the context length, after the KV
    pool has taken its share.
  fix: >-
    Lower --mem-fraction-static or --context-length, and leave
    SGLANG_AITER_HONOR_EXPLICIT_MEM_FRACTION unset.
  when:
    - {platform: rocm, engine: sglang, env.SGLANG_AITER_HONOR_EXPLICIT_MEM_FRACTION: "1"}
    - platform: rocm
      sglang.attention_backend: aiter
      model.max_positions: ">=131072"
      engine.fraction_percent: ">=90"
  symptom: HIP out of memory
  context: ['aiter_backend|AiterAttnBackend', 'init_attention_backend|workspace_buffer']

- id: rocm720-watchdog-breaks-capture
  kind: graph-capture
  source: https://github.com/sgl-project/sglang/issues/24011
  confirmed: true
  cause: >-
    Up to ROCm 7.2.0, the collective watchdog's hipEventQuery can invalidate a graph that another
    thread is capturing.
  fix: >-
    Use ROCm 7.2.1 or later. --disable-cuda-graph avoids it; SGLANG_USE_AITER_AR=0 only makes it
    rarer.
  when: [{stack.rocm: "<=7.2.0", engine.tp: ">1", engine.graphs: true}]
  signature: operation not permitted on an event last recorded in a capturing stream|hipErrorCapturedEvent

- id: aiter-collective-memory-saver-capture
  kind: graph-capture
  source: https://github.com/sgl-project/sglang/pull/34203
  confirmed: false
  cause: >-
    When the memory saver owns the graph pool, its buffers cannot be exported by IPC. AITER's
    collectives try, and the capture aborts.
  fix: Use an SGLang with PRs 34203, 30557, 20155 and 19162, or pass --disable-custom-all-reduce.
  when:
    - platform: rocm
      env.SGLANG_MEMORY_SAVER_CUDA_GRAPH: "1"
      engine.tp: ">1"
      sglang.disable_custom_all_reduce: false
  symptom: invalid device pointer
  setting: ['SGLANG_MEMORY_SAVER_CUDA_GRAPH|enable_memory_saver=True']

- id: aiter-allreduce-expandable-segments
  kind: flag-conflict
  source: https://github.com/ROCm/aiter/issues/4174
  confirmed: false
  cause: >-
    Memory from PyTorch's expandable segments cannot be exported by IPC, which AITER's all-reduce
    needs. Weight updates and the memory saver break too.
  fix: Take expandable_segments:True out of PYTORCH_HIP_ALLOC_CONF for the engine.
  ours: engines, and a trainer that sends weights by IPC, do not inherit expandable segments
  when:
    - platform: rocm
      engine.tp: ">1"
      allocator.expandable: true
      sglang.disable_custom_all_reduce: false
  signature: hipIpcGetMemHandle.*\[HIP error\]\(invalid argument\)
  setting: ['expandable_segments:True']

- id: aiter-ck-moe-unsupported-shape
  kind: gemm
  source: https://github.com/ROCm/aiter/issues/915
  confirmed: false
  cause: >-
    AITER has no CK kernel for this width of an expert on one rank. 96, 192 and 384 have been
    reported.
  fix: >-
    Use Triton's MoE kernels (--moe-runner-backend triton, or VLLM_ROCM_USE_AITER_MOE=0), or another
    TP size.
  when:
    - platform: rocm
      env.SGLANG_USE_AITER: "1"
      engine.expert_width: [96, 192, 384]
      sglang.moe_runner_backend: {not: triton}
  signature: device_gemm with the specified compilation parameters does not support

- id: aiter-mla-head-count
  kind: model-config
  source: https://github.com/ROCm/aiter/issues/548
  confirmed: false
  cause: Older AITER decodes latent attention only with 16 or 128 heads on a rank.
  fix: Choose the TP size that leaves 16 heads on each rank, or use a newer AITER.
  when:
    - platform: rocm
      model.latent: true
      sglang.attention_backend: aiter
      engine.heads: {not: [16, 128]}
    - platform: rocm
      model.family: [deepseek_v2, deepseek_v3, kimi_k2]
      env.SGLANG_USE_AITER: "1"
      engine.heads: {not: [16, 128]}
  signature: (?i)Aiter MLA only supports

- id: triton-backend-mla-null-k
  kind: memory-fault
  source: https://github.com/sgl-project/sglang/pull/30355
  confirmed: false
  cause: >-
    SGLang selects AITER's fused latent-attention paths from the environment, not from the attention
    backend, so Triton's prefill kernel gets an empty key tensor.
  fix: Use an SGLang with PR 30355, or set SGLANG_USE_AITER=0.
  when:
    - arch: gfx950
      model.latent: true
      sglang.attention_backend: triton
      env.SGLANG_USE_AITER: "1"
  signature: on address \(nil\)

- id: fused-decode-mla-forward-metadata
  kind: flag-conflict
  source: https://github.com/sgl-project/sglang/pull/13605
  confirmed: false
  cause: >-
    SGLANG_ROCM_FUSED_DECODE_MLA=1, which images preset, sends decoding to a kernel that cannot read
    the Triton backend's metadata.
  fix: Set SGLANG_ROCM_FUSED_DECODE_MLA=0, or use an SGLang with PR 30355.
  when:
    - platform: rocm
      model.latent: true
      sglang.attention_backend: triton
      env.SGLANG_ROCM_FUSED_DECODE_MLA: "1"
  signature: cannot unpack non-iterable ForwardMetadata

- id: nextn-aiter-batch-prefill-fault
  kind: memory-fault
  source: https://github.com/sgl-project/sglang/issues/39517
  confirmed: true
  cause: >-
    AITER's paged prefill kernel can read the wrong address at page size 1, where a prefix is cached
    and the KV pool is large (AITER's issue 3824). It faults or gives NaN. With NEXTN on
    Qwen3.5-122B-A10B-FP8 it faults within minutes.
  fix: If the engine faults or gives NaN, pass --attention-backend triton to SGLang.
  when:
    - platform: rocm
      layers: true  # a group's samples share their prompt, so every rollout has cached prefixes
      engine: sglang
      model.family: true
      model.latent: false
      sglang.attention_backend: [false, aiter]
      sglang.disable_radix_cache: false
      sglang.page_size: {not: ">1"}
      stack.sglang: "<=0.5.17"
    - platform: rocm
      model.family: qwen3_5_moe
      sglang.speculative_algorithm: NEXTN
      sglang.attention_backend: [false, aiter]
  symptom: HSA_STATUS_ERROR_MEMORY_FAULT|Memory access fault
  context: [FmhaBatchPrefillWithPagedKVCacheKernel, mha_batch_prefill, 'aiter_backend\.py.* in forward_extend']

- id: overlap-scheduler-unfenced-on-hip
  kind: memory-fault
  source: https://github.com/sgl-project/sglang/pull/38258
  confirmed: false
  cause: >-
    On ROCm, SGLang's overlap scheduler may write a shared buffer while the last forward pass still
    reads it. The fence is off there, since it was seen to hang MTP and to cost 20% (PR 26646).
  fix: Try SGLANG_ENABLE_WAR_BARRIER=1, or pass --disable-overlap-schedule to SGLang.
  symptom: Memory access fault
  context: [in event_loop_overlap]

- id: engine-assert-aborts-silently-on-hip
  kind: numerics
  source: https://github.com/pytorch/pytorch/blob/main/torch/headeronly/macros/Macros.h
  confirmed: true
  cause: >-
    On ROCm a failed assertion in a kernel aborts without its message. In an engine, it is most
    likely the sampler's assertion that the logits hold no NaN or infinity.
  fix: >-
    Look for a diverged step just before it, and lower --lr. Otherwise run `rocm-rl parity`, which
    names the layer that goes wrong. AMD_SERIALIZE_KERNEL=3 makes the stack show the kernel that
    failed.
  symptom: HSA_STATUS_ERROR_EXCEPTION
  context: [sglang/srt/, 'rocm_rl/(compat/sglang_|engine/compat/)hooks\.py']

- id: deterministic-inference-picks-fa3
  kind: missing-dependency
  source: https://github.com/radixark/miles/pull/1379
  confirmed: true
  cause: >-
    For deterministic inference SGLang picks FlashAttention 3 unless told otherwise, and that has no
    ROCm build.
  fix: Pass --attention-backend triton to SGLang.
  when:
    - platform: rocm
      sglang.enable_deterministic_inference: true
      sglang.attention_backend: false
  action: applied
  flags: [--sglang-attention-backend, triton]
  signature: Can ?not import FA3 in sgl_kernel

- id: mori-dispatch-tokens-below-prefill
  kind: flag-conflict
  source: https://github.com/sgl-project/sglang/pull/17953
  confirmed: false
  cause: MORI's dispatch buffer is smaller than one data-parallel rank's prefill chunk.
  fix: >-
    Raise SGLANG_MORI_NUM_MAX_DISPATCH_TOKENS_PER_RANK to --chunked-prefill-size divided by
    --dp-size, or lower the chunk size.
  when: [{sglang.moe_a2a_backend: mori, engine.prefill_exceeds_dispatch: true}]
  signature: SGLANG_MORI_NUM_MAX_DISPATCH_TOKENS_PER_RANK.*must be larger

- id: fused-shared-expert-weights-dropped
  kind: model-config
  source: https://github.com/sgl-project/sglang/pull/38878
  confirmed: false
  cause: >-
    With shared-expert fusion on, the loader finds no place for the shared experts' tensors and only
    warns. The server then runs with those weights uninitialized.
  fix: Pass --disable-shared-experts-fusion, or use an SGLang with PR 38878.
  when: [{platform: rocm, model.family: qwen4_exp, sglang.disable_shared_experts_fusion: false}]
  signature: shared_expert\.\w+\.weight\w* not found while loading

- id: aiter-stale-jit-lock
  kind: jit-build
  source: https://github.com/ROCm/aiter/issues/5266
  confirmed: false
  cause: >-
    A build that was killed left its locks in AITER's cache. Under --network host they look alive to
    the next container, whose workers wait forever.
  fix: >-
    While no build is running, delete all three kinds of lock in aiter/jit/build: lock_module_*,
    */build/lock and .ninja_lock.
  when: [{host.aiter_locks: true}]
  signature: waiting for baton release at
  cleared_by: 'finish build|import \[module_|Capture.* graph end|ready to roll'

- id: aiter-cold-jit-trips-watchdog
  kind: jit-build
  source: https://github.com/sgl-project/sglang/pull/34586
  confirmed: false
  cause: >-
    With an empty cache AITER compiles inside SGLang's scheduler, for as long as ten minutes. The
    300 s watchdog kills the server meanwhile.
  fix: Build AITER's modules before serving, or raise --watchdog-timeout to 1200.
  when:
    - platform: rocm
      model.fp8: true
      env.SGLANG_USE_AITER: "1"
      sglang.watchdog_timeout: {not: ">=700"}
  symptom: (?i)watchdog timeout \(
  context: ['start build \[module_']

- id: triton-canonicalize-pointers-gfx950
  kind: jit-build
  source: https://github.com/triton-lang/triton/issues/10256
  confirmed: true
  cause: >-
    A pass of Triton's AMD compiler fails an assertion on AITER's block-scale GEMM, and on some
    other kernels.
  fix: Use Triton 3.5.1.
  symptom: 'PassManager::run failed'
  setting: ['Pipeline failed while executing.*TritonAMDGPUCanonicalizePointers']

- id: eagle-silently-greedy-on-hip
  kind: numerics
  source: https://github.com/sgl-project/sglang/pull/37134
  confirmed: false
  cause: >-
    On ROCm, EAGLE's verification takes the most likely token at any temperature, with no warning.
    Only a response's first token is sampled, so the responses of a GRPO group are nearly identical,
    and their advantages are zero.
  fix: Run `rocm-rl patch` on SGLang 0.5.17. On a release with PR 37134, use its rejection sampling.
  when:
    - platform: rocm
      sglang.speculative_algorithm: [EAGLE, EAGLE3, NEXTN, NGRAM, STANDALONE]
      stack.sglang: "<=0.5.17"
    - platform: rocm
      sglang.speculative_algorithm: [EAGLE, EAGLE3, NEXTN]
      sglang.speculative_use_rejection_sampling: false
  patch: sglang_eagle
  advised_when: [{stack.sglang: ">0.5.17"}]
  signature: EAGLE verifies greedily

- id: eagle-ranks-disagree-on-hip
  kind: collective-hang
  source: https://github.com/sgl-project/sglang/pull/34238
  confirmed: true
  cause: >-
    On ROCm an engine's ranks can draft different tokens. SGLang 0.5.17 lets each rank verify its
    own draft, so they accept different numbers of tokens, and their next collective never returns.
  fix: >-
    Run `rocm-rl patch`, after which every rank accepts what the first one does. Or use SGLang
    0.5.18 or later.
  when:
    - platform: rocm
      sglang.speculative_algorithm: [EAGLE, EAGLE3, NEXTN, STANDALONE]
      engine.tp: ">1"
      stack.sglang: "<=0.5.17"
  patch: sglang_eagle_ranks

- id: eagle-aiter-allreduce-hang
  kind: collective-hang
  source: https://github.com/sgl-project/sglang/pull/29313
  confirmed: true
  cause: >-
    With EAGLE on GLM-5.1 and 16 or more running requests, AITER's all-reduce was seen to wait
    forever.
  fix: If the engine hangs, pass --disable-custom-all-reduce to SGLang.
  when:
    - platform: rocm
      sglang.speculative_algorithm: [EAGLE, EAGLE3, NEXTN]
      engine.tp: ">1"
      sglang.disable_custom_all_reduce: false

- id: gfx950-bpreshuffle-gemm-wrong
  kind: numerics
  source: https://github.com/sgl-project/sglang/pull/28471
  confirmed: true
  cause: >-
    The error of AITER's pre-shuffled block-FP8 GEMM grows with the token count. Short prompts look
    correct, but GLM-5.2-FP8 scored 0 on GSM8K.
  fix: Set _use_aiter_bpreshuffle_gfx95 = False in SGLang's source, or use another release.
  when: [{arch: gfx950, model.fp8: true, stack.sglang: ">=0.5.13,<0.5.14"}]

- id: rocm70-ck-blockscale-nan
  kind: numerics
  source: https://github.com/sgl-project/sglang/pull/29918
  confirmed: true
  cause: >-
    Under ROCm 7.0 the CK block-FP8 GEMM returns NaN for some weight shapes once a prefill is long
    enough.
  fix: Use ROCm 7.2, or an SGLang with PRs 29918 and 30940.
  when: [{arch: gfx950, stack.rocm: "<7.2", model.fp8: true, model.family: [qwen3_5, qwen3_5_moe]}]
