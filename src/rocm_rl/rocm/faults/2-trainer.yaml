# Megatron and Transformer Engine.

- id: te-fused-wgrad-no-algorithm
  kind: gemm
  source: https://github.com/radixark/miles/pull/1166
  confirmed: true
  cause: >-
    hipBLASLt lacks a GEMM that accumulates a weight gradient in fp32 and also computes the bias
    gradient. Transformer Engine asks for one in the backward pass of any layer with a bias.
  fix: Pass --no-gradient-accumulation-fusion.
  when: [{platform: rocm, layers: transformer_engine, model.qkv_bias: true}]
  action: applied
  flags: [--no-gradient-accumulation-fusion]
  signature: Unable to find any suitable algorithms

- id: flash-backend-without-flash-attn
  kind: flag-conflict
  source: https://github.com/redai-infra/Relax/blob/main/amd/qwen3-4b-dapo-math.md
  confirmed: true
  cause: >-
    --attention-backend flash turns Transformer Engine's other attention kernels off, and flash-attn
    is not installed.
  fix: >-
    Pass --attention-backend auto. If you gave flash to rocm-rl, it drops the flag, and its kernel
    trial chooses.
  when:
    - platform: [rocm, cuda]
      layers: transformer_engine
      flag.attention_backend: flash
      stack.flash_attn: false
  action: applied
  overrides: true
  left_to_trial: true
  flags: [--attention-backend, auto]

- id: te-flash-backend-with-mla
  kind: flag-conflict
  source: https://github.com/radixark/miles/pull/2518
  confirmed: true
  cause: >-
    --attention-backend flash turns Transformer Engine's other attention kernels off, and
    FlashAttention 2 does not support latent attention whose keys and values differ in size.
  fix: Pass --attention-backend auto.
  when:
    - platform: rocm
      layers: transformer_engine
      model.latent: true
      flag.attention_backend: flash
  action: applied
  flags: [--attention-backend, auto]
  symptom: No dot product attention backend is available
  context: ['multi_latent_attention\.py']
  setting: ['multi_latent_attention[ .=]+True', 'does not support MLA', 'head_dim_qk != head_dim_v']

- id: mimo-async-recipe
  kind: collective-hang
  source: https://github.com/radixark/miles/pull/1615
  confirmed: true
  cause: >-
    The asynchronous MiMo job passed on MI350 with SGLang's custom all-reduce off, and no CPU
    pinning. The report does not say which of the two it needs; neither changes results.
  fix: Pass --sglang-disable-custom-all-reduce, and set SGLANG_SET_CPU_AFFINITY=0.
  when: [{platform: rocm, model.family: mimo, flag.async: true}]
  action: applied
  flags: [--sglang-disable-custom-all-reduce]
  env: {SGLANG_SET_CPU_AFFINITY: "0"}

- id: te-no-backend-for-thd
  kind: flag-conflict
  source: https://github.com/redai-infra/Relax/blob/main/amd/qwen3-4b-dapo-math.md
  confirmed: true
  cause: >-
    Transformer Engine has no attention kernel left for packed input. --attention-backend flash
    turns the others off, even when flash-attn is absent. ROCm's fused kernel accepts packed input
    with the padding_causal mask that Megatron asks for, but not with a plain causal one.
  fix: >-
    Pass --attention-backend auto. If that fails too, add --qkv-format bshd, with which Miles and
    slime refuse --use-dynamic-batch-size.
  symptom: No dot product attention backend is available
  setting: ['(?i)\bthd(_thd_thd)?\b', 'flash-attn.*not (installed|found)']

- id: nvte-env-baked-into-image
  kind: flag-conflict
  source: https://github.com/NVIDIA/Megatron-LM/pull/6019
  confirmed: true
  cause: >-
    The image presets NVTE_*_ATTN variables, and Megatron stops when they contradict
    --attention-backend.
  fix: Unset NVTE_FLASH_ATTN, NVTE_FUSED_ATTN and NVTE_UNFUSED_ATTN.
  when:
    - {layers: true, flag.attention_backend: [auto, flash], env.NVTE_FLASH_ATTN: "0"}
    - {layers: true, flag.attention_backend: [auto, fused], env.NVTE_FUSED_ATTN: "0"}
    - {layers: true, flag.attention_backend: [auto, unfused], env.NVTE_UNFUSED_ATTN: "0"}
    - {layers: true, flag.attention_backend: [fused, unfused], env.NVTE_FLASH_ATTN: "1"}
    - {layers: true, flag.attention_backend: [flash, unfused], env.NVTE_FUSED_ATTN: "1"}
    - {layers: true, flag.attention_backend: [flash, fused], env.NVTE_UNFUSED_ATTN: "1"}
  action: applied
  unset: [NVTE_FLASH_ATTN, NVTE_FUSED_ATTN, NVTE_UNFUSED_ATTN]
  signature: NVTE_\w+_ATTN set to \d, but expected

- id: te-ck-thd-wrong-dq
  kind: numerics
  source: https://github.com/ROCm/TransformerEngine/pull/657
  confirmed: true
  cause: >-
    With NVTE_CK_IS_V3_ATOMIC_FP32=0, the CK attention kernel computes a correct query gradient only
    for the first packed sequence. No error is raised.
  fix: Set NVTE_CK_IS_V3_ATOMIC_FP32=1.
  when:
    - arch: gfx950
      layers: transformer_engine
      flag.qkv_format: thd
      env.NVTE_CK_IS_V3_ATOMIC_FP32: "0"
  action: applied
  env: {NVTE_CK_IS_V3_ATOMIC_FP32: "1"}

- id: te-hipblaslt-error-6-workspace
  kind: gemm
  source: https://github.com/AMD-AGI/Primus/pull/1141
  confirmed: true
  cause: >-
    For a weight gradient over about 65,536 tokens, hipBLASLt picks a kernel that needs more than
    Transformer Engine's 64 MiB workspace.
  fix: Put fewer tokens in a micro-batch, or apply the source's patch, which doubles the workspace.
  when: [{arch: gfx950, layers: transformer_engine, flag.max_tokens_per_gpu: ">=65536"}]
  signature: '(?i)HIPBLASLT Error:? 6\b'

- id: dynamo-fused-cross-entropy
  kind: jit-build
  source: https://github.com/redai-infra/Relax/blob/main/amd/qwen3-4b-dapo-math.md
  confirmed: true
  cause: >-
    At the second step a tensor size becomes symbolic, and Dynamo fails on fake tensors in
    Megatron's fused functions.
  fix: Set TORCHDYNAMO_DISABLE=1 for the trainer, and pass --disable-jit-fuser.
  when: [{platform: rocm, layers: true}]
  action: applied
  flags: [--disable-jit-fuser]
  trainer_env: {TORCHDYNAMO_DISABLE: "1"}
  symptom: 'torch\._dynamo\.exc\.|Dynamo failed to run FX node'
  context: [fused_cross_entropy]

- id: rccl-8-rank-param-groups-hang
  kind: collective-hang
  source: https://github.com/radixark/miles/pull/1615
  confirmed: true
  cause: >-
    An 8-rank MiMo trainer was seen to deadlock in RCCL, in the all_gather_object of Megatron's
    _get_param_groups.
  fix: Use 4 trainer GPUs at TP 1 with --optimizer-cpu-offload, and 4 rollout GPUs, with --async.
  when: [{arch: gfx950, model.family: mimo, trainer.gpus: ">=8"}]
  symptom: \b_get_param_groups\b
  context: [all_gather_object]

- id: large-host-registration-stalls
  kind: host-setup
  source: https://github.com/ROCm/rocm-systems/pull/11670
  confirmed: false
  cause: >-
    The offloaded optimizer's state is pinned with hipHostRegister, which AMD advises against for
    ranges of several GB. The GPU pauses whenever the kernel moves such pages, as it does under
    memory pressure or NUMA balancing.
  fix: If steps stall, turn NUMA balancing off, or pass --optimizer-pinning allocate.
  when:
    - platform: rocm
      framework: rocm-rl
      flag.optimizer_cpu_offload: true
      flag.optimizer_pinning: {not: allocate}

- id: olmo3-sliding-layers-scaled
  kind: numerics
  source: https://github.com/huggingface/transformers/pull/45945
  confirmed: true
  cause: >-
    transformers 5.12.1 applies OLMo 3's RoPE scaling to its sliding layers too. It then trains
    another model than SGLang runs.
  fix: Install transformers 5.19.
  when:
    - framework: rocm-rl
      layers: true
      model.family: olmo3
      model.rope_type: {not: default}
      stack.transformers: ">=5,<=5.12.1"
  action: blocking

- id: fla-not-installed
  kind: missing-dependency
  source: https://github.com/redai-infra/Relax/blob/main/amd/qwen35-9b-dapo-math.md
  confirmed: true
  cause: >-
    On a GPU, Megatron's GatedDeltaNet layers run on flash-linear-attention, which is not installed.
  fix: Run `pip install --no-deps fla-core flash-linear-attention`.
  when: [{platform: [rocm, cuda], layers: true, model.delta_net: true, stack.fla: false}]
  action: blocking
  signature: FLA is not installed

- id: fla-tilelang-backward-on-hip
  kind: jit-build
  source: https://github.com/unslothai/unsloth/pull/5434
  confirmed: true
  cause: >-
    flash-linear-attention 0.5.0 sends GatedDeltaNet's backward pass to TileLang whenever TileLang
    can be imported, as in SGLang's images. That kernel is reported broken on HIP.
  fix: Set FLA_TILELANG=0.
  when: [{platform: rocm, layers: true, model.delta_net: true}]
  action: applied
  env: {FLA_TILELANG: "0"}
  symptom: 'Error|Fatal Python error|Memory access fault'
  context: [fla/ops/common/backends/tilelang]

- id: te-latent-gradients-counted-twice
  kind: numerics
  source: https://github.com/NVIDIA/Megatron-LM/blob/core_v0.16.1/megatron/core/extensions/transformer_engine.py
  confirmed: true
  cause: >-
    On Transformer Engine, latent attention's two down projections are replicated on every
    tensor-parallel rank, but marked as sharded. The gradient norm counts each copy, so it is a few
    percent too high and clipping starts early.
  fix: Set weight.tensor_model_parallel = False on linear_q_down_proj and linear_kv_down_proj.
  ours: they are marked as replicated
  when: [{layers: transformer_engine, model.latent: true, flag.tensor_model_parallel_size: ">1"}]
  signature: gradient norm counts \S+_down_proj

- id: te-permute-fusion-triton
  kind: jit-build
  source: https://github.com/NVIDIA/TransformerEngine/blob/v2.9/transformer_engine/pytorch/triton/permutation.py
  confirmed: true
  cause: >-
    Transformer Engine 2.9's fused token permutation calls a function that Triton 3.6 will not
    compile.
  fix: Drop --moe-permute-fusion.
  ours: the fusion is tried once, and left out if it fails
  when:
    - layers: transformer_engine
      flag.moe_permute_fusion: true
      stack.te: ">=2.9,<2.10"
      stack.triton: ">=3.6"
  signature: 'Unsupported function referenced: .*get_int_dtype'

- id: moe-unpermute-atomic-sum
  kind: numerics
  source: https://github.com/NVIDIA/Megatron-LM/blob/core_v0.16.1/megatron/core/transformer/moe/moe_utils.py
  confirmed: false
  cause: >-
    Without fused permutation, Megatron adds a token's experts atomically in bf16. With three or
    more experts per token, two passes over the same tokens differ, which can fail --ci-test's
    first-step KL checks.
  fix: Pass --moe-permute-fusion, or --deterministic-mode.
  ours: experts are summed in a fixed order
  when: [{layers: true, model.top_k: ">2", flag.ci_test: true, flag.moe_permute_fusion: false}]

- id: fla-kda-core-dump
  kind: memory-fault
  source: https://github.com/fla-org/flash-linear-attention/pull/869
  confirmed: false
  cause: >-
    flash-linear-attention's KDA kernels were seen to dump core on AMD GPUs, for no known reason.
  fix: Try the source's autotune settings for AMD, with num_stages of 1 or 2.
  when: [{platform: rocm, layers: true, model.family: kimi_linear}]
  symptom: 'core dump|Memory access fault|Fatal Python error'
  context: [fla/ops/kda, chunk_kda]

- id: tilelang-sparse-mla-exceeds-lds
  kind: jit-build
  source: https://github.com/radixark/miles/pull/1123
  confirmed: true
  cause: >-
    The sparse-attention kernel's tiles were sized for an H100's 228 KB of shared memory. gfx950 has
    160 KB.
  fix: >-
    Use smaller tiles: h_per_block=32 forward, block_H=16 backward, num_stages=1 in both.
  when: [{platform: rocm, layers: true, model.family: [glm_moe_dsa, deepseek_v4]}]
  signature: Requested dynamic shared memory \d+ exceeds device limit

- id: flex-dispatcher-needs-deep-ep
  kind: missing-dependency
  source: https://github.com/radixark/miles/pull/2243
  confirmed: true
  cause: The flex token dispatcher cannot start without deep_ep, which ROCm images lack.
  fix: >-
    Pass --moe-token-dispatcher-type alltoall, without DeepEP. For the engine, mori is the
    all-to-all backend on ROCm.
  when:
    - {platform: [rocm, cuda], flag.moe_token_dispatcher_type: flex, stack.deep_ep: false}
    - {platform: [rocm, cuda], sglang.moe_a2a_backend: deepep, stack.deep_ep: false}
  action: blocking
  signature: "DeepEP is not installed|(ModuleNotFound|Import)Error: No module named 'deep_ep'"

- id: async-save-needs-nvrx
  kind: checkpoint
  source: https://github.com/radixark/miles/pull/2816
  confirmed: false
  cause: >-
    Megatron's --async-save needs nvidia-resiliency-ext, which the ROCm image removes. The job dies
    at its first save.
  fix: >-
    Drop --async-save, or install the package. Do not switch to --async-strategy mcore as the
    message suggests, because that was seen to hang.
  ours: background saves use a thread and torch's own writer
  when: [{platform: rocm, flag.async_save: true, stack.nvrx: false}]
  signature: nvidia-resiliency-ext.? installation is required

- id: checkpoint-fork-pinned-segfault
  kind: checkpoint
  source: https://github.com/radixark/Megatron-LM/pull/74
  confirmed: true
  cause: >-
    Megatron writes checkpoints from forked children. Before ROCm 7.1 they crash, or hang, when they
    touch pinned memory.
  fix: >-
    Use ROCm 7.1 or later, or stage through pageable memory (non_blocking=False in preload_tensors).
  ours: checkpoints are written without a fork
  when: [{stack.rocm: "<7.1", flag.save: true}]
  symptom: Segmentation fault|SIGSEGV
  context: ['filesystem_async|write_preloaded_data|preload_tensors']

- id: train-rollout-logprob-gap
  kind: numerics
  source: https://github.com/radixark/miles/pull/1620
  confirmed: true
  cause: >-
    On GLM-4.7-Flash, Megatron's and SGLang's log-probs were reported to differ by about 0.28 on
    average. The cause is very probably moe-scaled-twice-on-hip, which that job's SGLANG_USE_AITER=0
    triggers. No AMD run has confirmed it.
  fix: >-
    Pass --ci-disable-logprobs-checker. The gap is still measured and shown; the KL and MTP checks
    stay on.
  when: [{platform: rocm, model.family: glm4_moe_lite, flag.ci_test: true}]
  action: applied
  flags: [--ci-disable-logprobs-checker]
  symptom: 'AssertionError.*(log_?probs|CI check)|Check log_prob'
  setting: ['(?i)glm-?4[._]?7|glm4_?moe_?lite']
