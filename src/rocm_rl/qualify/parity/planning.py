"""Turn a training job's flags into the plan of its parity check."""

import json
import os
from contextlib import suppress
from pathlib import Path

from rocm_rl.config import flags as flag_io
from rocm_rl.config.errors import Problems, UsageError
from rocm_rl.config.flags import Flags
from rocm_rl.config.hub import fetch_model
from rocm_rl.config.settings import (
    AlgorithmSettings,
    CheckpointSettings,
    DebuggingSettings,
    EpisodeSettings,
    EvaluationSettings,
    LoraSettings,
    PluginSettings,
    RewardSettings,
    TrackingSettings,
)
from rocm_rl.models.miniature.cache import ensure_miniature
from rocm_rl.models.shape import read_config
from rocm_rl.plan.build import make_plan
from rocm_rl.plan.model import Plan
from rocm_rl.plan.resolve import resolve_job
from rocm_rl.qualify.parity.cut import cut_config, cut_weights
from rocm_rl.rocm.host import Host

# Of an algorithm's flags, only these change the forward pass.
FORWARD_PASS_FLAGS = {
    "loss_type",
    "use_rollout_routing_replay",
    "use_routing_replay",
    "enable_mtp_training",
}
TRAINING_FLAGS = {
    *CheckpointSettings.model_fields,
    *TrackingSettings.model_fields,
    *EvaluationSettings.model_fields,
    *AlgorithmSettings.model_fields.keys() - FORWARD_PASS_FLAGS,
    *LoraSettings.model_fields,
}
USER_CODE_FLAGS = {
    *EpisodeSettings.model_fields,
    *PluginSettings.model_fields,
    *RewardSettings.model_fields,
    *DebuggingSettings.model_fields,
}
FIXED_FLAGS = {
    "self_test": False,
    "layout_search": False,  # it runs on the layout of the job
    "check_weight_update_equal": True,
    "optimizer_cpu_offload": True,  # it never steps, so its state goes where there is room
    "save": False,
}
# Flags that begin with one of these need the whole model.
WHOLE_MODEL_PREFIXES = (
    "pipeline_",
    "decoder_last_",
    "num_virtual_stages",
    "num_layers_per_virtual",
    "sglang_speculative",
    "enable_mtp",
    "ref_load",
    *flag_io.MODEL_VALUES,
)


def _chosen_layout(flags: Flags, host: Host) -> Flags:
    """Return the layout flags that the job's plan would add. The check must run on that layout."""
    if not host.gpu:
        return {}
    # The check needs less than the job, so it may run where the job is refused.
    with suppress(UsageError):
        job = resolve_job(
            recipe_flags={},
            user_flags=flags,
            host=host,
            rehearse_for=None,
            env=os.environ,
            problems=Problems(),
        )
        if job.layout_choice:
            return job.layout_choice.flags
    return {}


def plan_job_parity(job_flags: Flags, max_new_tokens: int, host: Host) -> Plan:
    """Plan the check of a job, on the layout that the job would have on this host."""
    flags = job_flags | _chosen_layout(job_flags, host)
    return plan_parity(single_turn_flags(flags, max_new_tokens), host)


def single_turn_flags(flags: Flags, max_new_tokens: int) -> Flags:
    """Return the flags of a job that generates only first turns, and calls no user code."""
    single_turn = {name: value for name, value in flags.items() if name not in USER_CODE_FLAGS}
    if flag_io.to_settings(flags).episodes.chats:
        single_turn["apply_chat_template"] = True
    single_turn["rm_type"] = "random"
    jobs_limit = flags.get("rollout_max_response_len", max_new_tokens)
    single_turn["rollout_max_response_len"] = min(max_new_tokens, jobs_limit)
    return single_turn


def plan_parity(flags: Flags, host: Host) -> Plan:
    """Plan the job without its training. An MoE model's engine also returns its routing."""
    kept = {}
    for name, value in flags.items():
        if name not in TRAINING_FLAGS and not name.startswith("ci_"):
            kept[name] = value
    kept |= FIXED_FLAGS
    plan = make_plan(flag_io.render(kept), host)
    run = plan.runs[0]
    if run.shape.experts and run.engine.kind == "sglang" and not run.settings.uses_fsdp:
        kept["use_rollout_routing_replay"] = True
        plan = make_plan(flag_io.render(kept), host)
    return plan


def plan_first_layers(plan: Plan, layers: int, folder: Path, host: Host, dry_run: bool) -> Plan:
    """Write the model's first layers to `folder`, and plan the same check on them."""
    run = plan.runs[0]
    model_name = run.settings.model.ref_load or run.settings.model.hf_checkpoint
    config = run.miniature or read_config(model_name)
    cut = cut_config(config, layers)  # it refuses a wrong count before any download
    if not dry_run:
        source = ensure_miniature(config) if run.miniature else fetch_model(model_name)
        cut_weights(source, layers, folder)
        # The config that planning read may be one of ours, which has only what planning needs.
        cut = cut_config(read_config(str(source)), layers)
    (folder / "config.json").write_text(json.dumps(cut, indent=1))

    flags = {}
    for name, value in flag_io.parse(run.argv[2:]).items():
        if not name.startswith(WHOLE_MODEL_PREFIXES):
            flags[name] = value
    flags["hf_checkpoint"] = str(folder)
    flags["use_rollout_routing_replay"] = False
    dropped = f"all layers after the first {layers}, and with them pipeline stages and drafts"
    changes = {"scale": plan.scale, "dropped": [*plan.dropped, dropped]}
    return plan_parity(flags, host).model_copy(update=changes)
