"""Complete a job's flags with what they imply, and with the defaults that depend on the host.

Each function returns new flags. One that changes what the user asked for also returns notes.
"""

from rocm_rl.config import user_code
from rocm_rl.config.flags import Flags, option, to_settings, without
from rocm_rl.models.shape import ModelShape
from rocm_rl.plan.named_files import with_named_files
from rocm_rl.rocm.host import Host

GROUP_SIZE = 8  # the default of --n-samples-per-prompt where advantages compare a group's rewards
FLAGS_THAT_NEED_ENGINES = (
    "eval_interval",
    "ci_metric_checker_key",
    "ci_metric_checker_threshold",
    "check_weight_update_equal",
)
FLAGS_THAT_NEED_A_TRAINER = (
    "save",
    "save_interval",
    "save_minutes",
    "save_hf",
    "load",
    "async",
    "fully_async",
    "partial_rollout",
    "max_staleness",
)


def with_implied_flags(flags: Flags, shape: ModelShape) -> Flags:
    """Add the flags that follow from the others, and from the files that they name."""
    flags = with_named_files(flags, shape)
    # Every trainer rank loads these, in whichever folder it runs.
    for name in ("custom_algorithm_path", "custom_tis_function_path"):
        if name in flags:
            flags[name] = user_code.absolute(flags[name])

    has_reward = "rm_type" in flags or "custom_rm_path" in flags
    if flags.get("use_opd") and not has_reward:
        flags["rm_type"] = "zero"  # pure distillation

    if flags.get("train_during_rollout") and flags.get("colocate"):  # both roles run at once
        flags.setdefault("offload_train", False)
        flags.setdefault("offload_rollout", False)

    settings = to_settings(flags)
    chunk_layers = settings.parallel.num_layers_per_virtual_pipeline_stage
    if chunk_layers:  # the rules refuse a number that does not divide a stage's layers
        stage_layers = shape.layers // settings.parallel.pipeline_model_parallel_size
        chunks = max(1, stage_layers // chunk_layers)
        flags.setdefault("num_virtual_stages_per_pipeline_rank", chunks)
    if settings.compares_within_groups and settings.has_engines:
        flags.setdefault("n_samples_per_prompt", GROUP_SIZE)
    return flags


def with_host_defaults(flags: Flags, host: Host) -> Flags:
    """Choose the precision, the engine and the layers by what the host has."""
    on_gpu = host.platform != "cpu"
    has_te = on_gpu and "te" in host.stack
    flags = dict(flags)
    flags.setdefault("dtype", "bf16" if on_gpu else "fp32")
    flags.setdefault("engine", "sglang" if "sglang" in host.stack else "transformers")
    flags.setdefault("transformer_impl", "transformer_engine" if has_te else "local")
    uses_te = flags["transformer_impl"] == "transformer_engine"
    flags.setdefault("gradient_accumulation_fusion", uses_te and "wgrad_extension" in host.stack)
    flags.setdefault("qkv_format", "thd")
    if host.nodes > 1:
        flags.setdefault("ray_address", "auto")
    return flags


def with_usable_dispatcher(flags: Flags, host: Host) -> tuple[Flags, list[str]]:
    """Replace a MoE dispatcher that cannot run. All bring the same tokens to the same experts."""
    dispatcher = flags.get("moe_token_dispatcher_type")
    if dispatcher == "allgather":
        reason = "needs sequences of one length"
    elif dispatcher == "flex" and host.gpu and "deep_ep" not in host.stack:
        reason = "needs DeepEP, which is not installed"
    else:
        return flags, []
    flags = without(flags, ["moe_enable_deepep"]) | {"moe_token_dispatcher_type": "alltoall"}
    note = f"The {dispatcher} dispatcher {reason}, so alltoall is used. The results are the same."
    return flags, [note]


def without_flags_of_missing_role(flags: Flags) -> tuple[Flags, list[str]]:
    """In a job with only a trainer or only engines, drop the flags that need the other role."""
    settings = to_settings(flags)
    if settings.has_trainer and settings.has_engines:
        return flags, []

    names: tuple[str, ...]
    if settings.algorithm.is_supervised:  # SFT evaluates in the trainer
        names = ("check_weight_update_equal",)
    elif settings.has_trainer:
        names = FLAGS_THAT_NEED_ENGINES
    else:
        names = FLAGS_THAT_NEED_A_TRAINER

    note = "No engine is started." if settings.has_trainer else "No trainer is started."
    for name in names:
        if flags.get(name):
            note += f" {option(name)} is left out."
    return without(flags, names) | {"ci_disable_weight_update_checker": True}, [note]
