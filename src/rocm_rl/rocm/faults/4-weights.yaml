# Sharing GPUs, and moving weights between trainer and engine.

- id: rocm72-pause-frees-nothing
  kind: out-of-memory
  source: https://github.com/radixark/miles/pull/1680
  confirmed: true
  cause: >-
    ROCm 7.2's runtime does not free the memory that torch_memory_saver pauses. A colocated job then
    runs out of memory when the other role is loaded back.
  fix: >-
    Keep both roles resident, with --no-offload-train --no-offload-rollout and a
    --sglang-mem-fraction-static that leaves the trainer room. Or use ROCm 7.0, or a runtime with
    rocm-systems PR 4363.
  when: [{stack.rocm: ">=7.2,<7.3", engine.offloads: true}]
  action: applied
  advised_when: [{framework: other}]
  flags: [--no-offload-train, --no-offload-rollout]
  symptom: 'HIP (error: )?out of memory|hipErrorOutOfMemory|hipError_t.*out of memory'
  context: ['in (resume_memory_occupation|wake_up)\b', 'torch_memory_saver.*(resume|error)|hipMemCreate']

- id: rocm72-dmabuf-ipc-leak
  kind: out-of-memory
  source: https://github.com/radixark/miles/pull/1707
  confirmed: true
  cause: >-
    ROCm 7.2's dma-buf IPC never frees an exported buffer. Colocated runs have leaked 6 GB per step.
  fix: Set HSA_ENABLE_IPC_MODE_LEGACY=1. On a Radeon that setting was reported to break IPC.
  when: [{arch: [gfx942, gfx950], stack.rocm: ">=7.2.0,<=7.2.4", flag.colocate: true}]
  action: applied
  env: {HSA_ENABLE_IPC_MODE_LEGACY: "1"}
  symptom: HIP out of memory
  context: ['in update_weights_from_tensor']

- id: verl-ipc-bucket-leak
  kind: out-of-memory
  source: https://github.com/verl-project/verl/pull/6958
  confirmed: true
  cause: >-
    verl exports a new IPC buffer for each weight sync, and HIP reclaims none of them: about 2 GiB
    per sync.
  fix: Apply the source's patch, which reuses one buffer.
  ours: each rank exports one buffer and reuses it
  symptom: HIP out of memory
  context: ['verl/.*(bucketed_weight|update_weights)']

- id: aiter-allreduce-offload-deadlock
  kind: collective-hang
  source: https://github.com/ROCm/aiter/issues/2061
  confirmed: true
  cause: >-
    The addresses that AITER's all-reduce recorded in graphs go stale when the engine is paused and
    resumed. The next graph replay hangs, and only a reboot ends it.
  fix: Pass --sglang-disable-custom-all-reduce.
  when: [{platform: rocm, engine.offloads: true, engine.tp: ">1"}]
  action: applied
  flags: [--sglang-disable-custom-all-reduce]

- id: memory-saver-pause-slows-rccl
  kind: collective-hang
  source: https://github.com/radixark/miles/pull/2255
  confirmed: true
  cause: >-
    After one pause by the memory saver, every all-reduce took seconds for the rest of a run, and 30
    GB of each GPU stayed allocated.
  fix: >-
    If steps slow down after the first, pass --no-offload-train --no-offload-rollout and lower
    --sglang-mem-fraction-static.
  when: [{arch: gfx950, engine.offloads: true}]

- id: memory-saver-unaligned-vmm-rocm10
  kind: memory-fault
  source: https://github.com/radixark/miles/pull/2854
  confirmed: true
  cause: >-
    torch_memory_saver does not round sizes up to a page, and ROCm 10's hipMemCreate refuses them.
  fix: Use torch_memory_saver at commit 06caa534 or later.
  when: [{stack.rocm: ">=10", engine.offloads: true}]
  symptom: invalid argument
  context: ['torch_memory_saver.*(error|invalid)|hipMemCreate']

- id: hip-ipc-exporter-ordinal
  kind: weight-sync
  source: https://github.com/vllm-project/vime/pull/418
  confirmed: false
  cause: >-
    An IPC handle names its GPU by its index in the exporting process. An engine that sees only its
    own GPU cannot open it, except on GPU 0.
  fix: Give each engine a HIP_VISIBLE_DEVICES with its own GPUs first and then all the others.
  ours: an engine's mask lists its own GPUs and then the rest
  symptom: 'hipErrorInvalidValue|HIP error: invalid argument'
  context: ['_new_shared_cuda|rebuild_cuda_tensor|hipIpcOpenMemHandle']

- id: shared-expert-fusion-stale-weights
  kind: weight-sync
  source: https://github.com/radixark/miles/pull/2243
  confirmed: true
  cause: >-
    On ROCm, SGLang fuses Qwen3.5's shared expert into the routed experts, and weight updates then
    miss it.
  fix: Pass --sglang-disable-shared-experts-fusion.
  when: [{platform: rocm, layers: true, model.family: qwen3_5_moe}]
  action: applied
  flags: [--sglang-disable-shared-experts-fusion]

- id: aiter-fp8-double-shuffle
  kind: weight-sync
  source: https://github.com/sgl-project/sglang/pull/28963
  confirmed: true
  cause: >-
    AITER shuffles FP8 weights after each load, so a weight update shuffles some a second time and
    rollouts become garbage.
  fix: Apply the source's patch, or set SGLANG_USE_AITER=0.
  when: [{platform: rocm, layers: true, model.fp8: true, env.SGLANG_USE_AITER: "1"}]
  ours: each weight update is loaded unshuffled, and shuffled once at its end

- id: fp8-update-cast-by-value
  kind: weight-sync
  source: https://github.com/sgl-project/sglang/blob/v0.5.17/python/sglang/srt/layers/quantization/fp8.py
  confirmed: false
  cause: >-
    On gfx942, SGLang converts FP8 weights to e4m3fnuz only as it first loads them. 0.5.17 casts a
    weight update by value, so about 2% of the weights become NaN. 1.0.1 fails an assertion at the
    update's end. In both, the experts have lost their weight loaders.
  fix: >-
    Use bf16 rollouts on gfx942. For a dense model on 0.5.17, the sender can instead set byte 0x80
    to 0, view the bytes as e4m3fnuz, and double the scales.
  when: [{arch: gfx942, layers: true, engine: sglang, model.fp8: true}]
  ours: each weight update is loaded as e4m3fn, and converted once at its end
  signature: e4m3fn weights were cast by value

- id: llama-skips-fp8-block-scales
  kind: numerics
  source: https://github.com/sgl-project/sglang/blob/v0.5.17/python/sglang/srt/models/llama.py
  confirmed: true
  cause: >-
    SGLang's Llama renames each weight_scale_inv as it loads it. The scales of a block-wise FP8
    model are then skipped, and its output is garbage.
  fix: Serve the model with `rocm-rl serve`, or in bf16.
  when:
    - engine: sglang
      stack.sglang: ">=0.5.17"
      model.family: llama
      model.fp8: true
      sglang.quantization: false
  ours: our servers keep the name if the model has such a parameter

- id: fp8-experts-shuffled-for-triton
  kind: numerics
  source: https://github.com/sgl-project/sglang/blob/v0.5.17/python/sglang/srt/layers/quantization/fp8.py
  confirmed: false
  cause: >-
    With AITER on, SGLang 0.5.17 shuffles FP8 experts even for Triton's MoE kernel, which reads them
    as if they were not shuffled.
  fix: Set SGLANG_USE_AITER=0, or drop --moe-runner-backend triton.
  when:
    - platform: rocm
      framework: other
      stack.sglang: "<1.0.1"
      model.fp8: true
      model.experts: true
      env.SGLANG_USE_AITER: "1"
      sglang.moe_runner_backend: triton

- id: fp8-latent-scale-stale-in-graphs
  kind: weight-sync
  source: https://github.com/sgl-project/sglang/blob/v0.5.17/python/sglang/srt/models/deepseek_common/deepseek_weight_loader.py
  confirmed: false
  cause: >-
    On ROCm, each weight update puts the scale of latent attention's absorbed FP8 weights in a new
    tensor. The captured graphs go on reading the old one.
  fix: Leave kv_b_proj in bf16, by naming it under modules_to_not_convert.
  when: [{platform: rocm, layers: true, model.fp8: true, model.latent: true, engine.graphs: true}]
  ours: the absorbed weights are kept in bf16, and need no scale

- id: weight-checker-false-mismatch-aiter
  kind: weight-sync
  source: https://github.com/sgl-project/sglang/pull/34330
  confirmed: true
  cause: >-
    SGLang's weight checker reads FP8 weights that AITER has shuffled as if they were unshuffled,
    and fails a correct weight update.
  fix: Use an SGLang with PR 34330.
  when:
    - platform: rocm
      model.fp8: true
      env.SGLANG_USE_AITER: "1"
      flag.check_weight_update_equal: true
    - {platform: rocm, model.fp8: true, env.SGLANG_USE_AITER: "1", flag.ci_test: true}
  ours: checksums are taken of the bytes, whatever their order

- id: p2p-weight-update-skips-shuffle
  kind: weight-sync
  source: https://github.com/radixark/miles/pull/862
  confirmed: false
  cause: >-
    Miles' point-to-point weight transfer skipped the shuffle that AITER's MoE kernel expects. The
    log-prob gap rose above 6, yet the weight checker passed.
  fix: Use a Miles with PR 862.
  when:
    - platform: rocm
      model.experts: true
      flag.update_weight_transfer_mode: [p2p, rdma]
      env.SGLANG_USE_AITER: "1"

- id: aiter-moe-stale-graph-addresses
  kind: weight-sync
  source: https://github.com/vllm-project/vllm/pull/40390
  confirmed: true
  cause: >-
    After a weight update, vLLM shuffles MoE weights into new tensors while its captured graphs
    still read the old ones.
  fix: Use a vLLM with PR 40390.
  when:
    - platform: rocm
      framework: other
      layers: true
      model.experts: true
      env.VLLM_ROCM_USE_AITER_MOE: "1"

- id: true-on-policy-bf16-rope-cache
  kind: numerics
  source: https://github.com/radixark/miles/pull/3268
  confirmed: true
  cause: >-
    On ROCm the engine's rotary table is bf16, so Qwen3's log-probs differ from the trainer's even
    in true on-policy mode.
  fix: >-
    Set SGLANG_ROPE_CACHE_FP32=1, and pass --sglang-true-on-policy-contract
    qwen3_dense_true_on_policy_v1 --recompute-logprobs-via-prefill.
  when:
    - platform: rocm
      model.family: qwen3
      flag.true_on_policy_mode: true
      env.SGLANG_ROPE_CACHE_FP32: {not: "1"}
    - platform: rocm
      model.family: qwen3
      flag.true_on_policy_mode: true
      sglang.true_on_policy_contract: false
    - platform: rocm
      model.family: qwen3
      flag.true_on_policy_mode: true
      flag.recompute_logprobs_via_prefill: false

- id: dsv4-jit-norm-logprob-drift
  kind: numerics
  source: https://github.com/radixark/miles/pull/2040
  confirmed: true
  cause: >-
    SGLang's fused norm for DeepSeek-V4 rounds differently from the trainer's, which triples the
    log-prob gap.
  fix: Set SGLANG_OPT_USE_JIT_NORM=false.
  when: [{platform: rocm, layers: true, model.family: deepseek_v4}]
  action: applied
  env: {SGLANG_OPT_USE_JIT_NORM: "false"}
