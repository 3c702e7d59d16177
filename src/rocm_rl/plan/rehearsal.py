"""Shrink a job to its miniature: the same loop, roles and checkers, and as much parallelism as the host holds."""

from math import gcd, lcm

from rocm_rl.config import flags as flag_io
from rocm_rl.config.flags import Flags
from rocm_rl.config.settings import Settings
from rocm_rl.config.shape import Config, shape_of
from rocm_rl.miniature.shrink import miniature_folder, shrink_config
from rocm_rl.miniature.task import EVAL_FILE, TRAIN_FILE
from rocm_rl.plan.placement import gpu_counts
from rocm_rl.rocm.host import Host

TP, PP, CP, EP, ETP = (
    "tensor_model_parallel_size",
    "pipeline_model_parallel_size",
    "context_parallel_size",
    "expert_model_parallel_size",
    "expert_tensor_parallel_size",
)
GROUP = 8  # a miniature is right half of the time, so a group this large nearly always has mixed rewards
# A step moves log-probs by about 0.03: a missed push shows, and the miniature keeps its format. Routing amplifies it.
RATE, RATE_WITH_EXPERTS = 2e-4, 1e-4
RESPONSE_LEN = 160
BEFORE_END_OF_THINKING = 4
# These need GPU kernels or memory. On a CPU they are dropped.
GPU_ONLY = (
    "speculative",
    "mem_fraction",
    "cuda_graph",
    "moe_a2a",
    "deepep",
    "ep_size",
    "kv_cache",
    "attention_backend",
)


def fit_layout(settings: Settings, host: Host) -> Flags:
    """Narrow the job's parallelism to this host: two trainer ranks a core, or one a GPU."""
    trainer, rollout = gpu_counts(settings)
    room = len(host.free_gpus) if host.gpu else min(8, 2 * host.cores)
    layout: Flags = {}
    for name in (TP, PP, CP):  # in the order in which they are worth keeping
        ways = getattr(settings.parallel, name)
        layout[name] = max(kept for kept in range(1, room + 1) if ways % kept == 0)
        room //= layout[name]
    stage = layout[TP] * layout[CP] * min(trainer // settings.parallel.model_ranks, room)
    layout[ETP] = gcd(settings.parallel.expert_split, layout[TP])
    layout[EP] = gcd(settings.parallel.expert_model_parallel_size, stage // layout[ETP])
    ranks = stage * layout[PP]

    # On a CPU an engine is three processes that each import all of SGLang.
    width = settings.resources.rollout_num_gpus_per_engine
    narrow = gcd(width, ranks) if host.gpu else 1
    engines = min(rollout // width, ranks // narrow, 2 if host.gpu or host.cores >= 4 else 1)
    return layout | {
        "actor_num_nodes": 1,
        "actor_num_gpus_per_node": ranks,
        "rollout_num_gpus": engines * narrow,
        "rollout_num_gpus_per_engine": narrow,
        "resource": {},
    }


def fit_platform(flags: Flags, host: Host) -> Flags:
    """Leave out what this host has no kernels for."""
    kept = dict(flags)
    if "te" not in host.stack or not host.gpu:
        kept["transformer_impl"] = "local"
    if "sglang" not in host.stack:
        kept["engine"] = "transformers"
    if "deep_ep" not in host.stack and flags.get("moe_token_dispatcher_type") == "flex":
        kept |= {"moe_token_dispatcher_type": "alltoall", "moe_enable_deepep": False}
    if not host.gpu:
        gpu_only = tuple(flag_io.PASSTHROUGH + prefix for prefix in GPU_ONLY)
        kept = {name: value for name, value in kept.items() if not name.startswith(gpu_only)}
        kept |= {"dtype": "fp32", "gradient_accumulation_fusion": False}
    return kept


def use_miniature(flags: Flags, config: Config) -> tuple[Flags, Config]:
    """Swap the model, the data and the sizes that go with them. The layout stays."""
    settings = flag_io.to_settings(flags)
    parallel, evaluation = settings.parallel, settings.evaluation
    ways = lcm(parallel.tensor_model_parallel_size, settings.resources.rollout_num_gpus_per_engine)
    stages = parallel.pipeline_model_parallel_size
    miniature = shrink_config(config, ways, stages, parallel.expert_model_parallel_size)
    folder = miniature_folder(miniature)

    ranks = gpu_counts(settings)[0] // parallel.model_ranks
    step = lcm(2 * GROUP, ranks)
    limit = BEFORE_END_OF_THINKING if settings.trains_mtp_only else RESPONSE_LEN
    rounds = min(settings.rollout.num_rollout, settings.scale.rehearsal_rollouts or settings.rollout.num_rollout)
    small = {
        "hf_checkpoint": str(folder),
        "prompt_data": str(folder / TRAIN_FILE),
        "apply_chat_template": True,
        "num_rollout": rounds,
        "rollout_batch_size": min(2, settings.steps_per_rollout) * step // GROUP,
        "n_samples_per_prompt": GROUP,
        "global_batch_size": step,
        "micro_batch_size": gcd(settings.batching.micro_batch_size, step // ranks),
        "num_iters_per_train_update": 1,
        "rollout_max_response_len": min(limit, settings.rollout.rollout_max_response_len),
        "lr": RATE_WITH_EXPERTS if shape_of(miniature).experts else RATE,
        "update_weight_buffer_size": 1 << 20,  # several buckets, as at full scale
    }
    if settings.rollout.over_sampling_batch_size:
        small["over_sampling_batch_size"] = 2 * min(2, settings.steps_per_rollout) * step // GROUP
    if settings.batching.use_dynamic_batch_size:
        small["max_tokens_per_gpu"] = 128
    if shape_of(miniature).layers % stages:
        small["decoder_last_pipeline_num_layers"] = 1
    if names := evaluation.eval_prompt_data[::2]:
        small["eval_prompt_data"] = [word for name in names for word in (name, str(folder / EVAL_FILE))]
    replaced = {
        *("ref_load", "input_key", "label_key", "decoder_last_pipeline_num_layers", "rollout_max_prompt_len"),
        *("eval_max_response_len", "eval_prompt_prefix", "recompute_num_layers", *flag_io.MODEL_VALUES),
        *("sglang_context_length", "sglang_tokenizer_path", "sglang_json_model_override_args"),
    }
    if "sglang_speculative_draft_model_path" in flags:  # that draft is the real model's
        replaced |= {name for name in flags if name.startswith("sglang_speculative")}
    return {name: value for name, value in flags.items() if name not in replaced} | small, miniature


def differences(job: Flags, rehearsed: Flags) -> list[str]:
    """What the rehearsal left out or changed, for its result."""
    (trainer, rollout), settings = gpu_counts(flag_io.to_settings(job)), flag_io.to_settings(job)
    counts = {"actor_num_gpus_per_node": trainer, "rollout_num_gpus": rollout, ETP: settings.parallel.expert_split}
    before = flag_io.with_defaults(job) | counts
    after = flag_io.with_defaults(rehearsed)
    lines = [f"the model {job['hf_checkpoint']} and its data: a miniature on generated sums"]
    said_above = {"hf_checkpoint", "ref_load", "prompt_data", "input_key", "label_key", "eval_prompt_data"}
    quiet = {"resource", "eval_prompt_prefix", "update_weight_buffer_size", "scale", *flag_io.MODEL_VALUES}
    for name, value in before.items():
        if name in said_above | quiet or value is None or after.get(name) == value:
            continue
        now = after.get(name)
        outcome = "left out" if now is None or now is False else f"ran with {now}"
        lines.append(f"{' '.join(flag_io.render({name: value}))}: {outcome}")
    return lines
