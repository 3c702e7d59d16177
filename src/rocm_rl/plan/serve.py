"""The plan of `rocm-rl serve`: an SGLang server that we start, and so can patch."""

import os
from collections.abc import Mapping

from rocm_rl.config import flags as flag_io
from rocm_rl.config.errors import UsageError
from rocm_rl.config.server_flags import FP32_NAMES, ServerFlags
from rocm_rl.config.settings import LoraSettings
from rocm_rl.models.blocks import ModelBlocks
from rocm_rl.models.shape import shape_of
from rocm_rl.models.vision.config import has_vision_tower
from rocm_rl.plan import processes
from rocm_rl.plan.foreign import ForeignCommand, model_config, plan_server
from rocm_rl.plan.model import CommandPlan
from rocm_rl.plan.workarounds import PATCHED_AT_START
from rocm_rl.rocm.catalogue import catalogue, describe_fault
from rocm_rl.rocm.host import Host
from rocm_rl.rocm.sglang_versions import (
    IMAGES_VARIABLE,
    IMPORT_VARIABLE,
    PATCHES_VARIABLE,
    lora_supports_speculation,
    rename_flags_for_version,
)

DEFAULT_ADAPTER = "rocm_rl.engine.compat.default_adapter"
# The patched server always avoids this fault, so it has no source patch to ask for.
LLAMA_FP8_FAULT = "llama-skips-fp8-block-scales"
OWNED_FLAGS = processes.SET_AT_LAUNCH | {"model_path": "the command's first word"}


def plan_serve(
    model: str,
    name: str,
    words: list[str],
    host: Host,
    skipped: list[str],
    env: Mapping[str, str] = os.environ,
    lora: LoraSettings | None = None,
) -> CommandPlan:
    """Plan a server for `model`, which its clients call `name`.

    `words` are the user's SGLang flags, and `lora` describes the adapter to serve, if any.
    """
    if "sglang" not in host.stack:
        raise UsageError("Serving needs SGLang. On a CPU, `rocm-rl install-sglang` adds it.")
    if host.gpu and not host.can_use_gpus:
        host = host.without_gpus()
    version = host.stack["sglang"]
    user_flags = _parse_user_flags(words, host)
    config, _ = model_config(model)
    shape = shape_of(config)

    module, default_flags, variables = processes.small_server(host)
    if host.gpu:  # this may be a real model, on any of the GPUs
        default_flags = {}
        variables = processes.LOOPBACK | host.mask(list(host.free_gpus))
    elif ModelBlocks(shape).has_recurrent_state:  # our GatedDeltaNet operators for a CPU need these
        default_flags["disable_radix_cache"] = []
        variables["SGLANG_MAMBA_CONV_DTYPE"] = user_flags.text("dtype") or "float32"
    if has_vision_tower(config):
        variables[IMAGES_VARIABLE] = "1"
    if lora:
        _check_adapter_flags(user_flags, version)
        lora_flags = processes.lora_flags(lora.lora_rank, shape, on_gpu=bool(host.gpu))
        default_flags |= processes.as_words(lora_flags)
        variables[IMPORT_VARIABLE] = DEFAULT_ADAPTER

    flags = {"model_path": [model], "served_model_name": [name.replace(":", "-")]}
    flags |= default_flags
    flags |= user_flags
    arguments = ServerFlags(rename_flags_for_version(flags, version)).argv()
    program = ["python", "-m", module]
    plan = plan_server(ForeignCommand(program, arguments, env, skipped=skipped), host)

    # For another program's server a patch is only advised. Ours applies it as it starts.
    patches = _patches_to_apply(plan, host, skipped)
    if patches:
        variables[PATCHES_VARIABLE] = ",".join(patches.values())
    applied = {*patches, LLAMA_FP8_FAULT}
    faults = [
        describe_fault(fault.id, "applied", fix=PATCHED_AT_START) if fault.id in applied else fault
        for fault in plan.faults
    ]
    [run] = plan.runs
    argv = ["python", "-m", module, *run.argv[len(program) :]]
    run = run.model_copy(update={"argv": argv, "env": variables | run.env})
    return plan.model_copy(update={"runs": [run], "faults": faults})


def _parse_user_flags(words: list[str], host: Host) -> ServerFlags:
    """Parse SGLang's flags, which may be spelt with or without the prefix `--sglang-`."""
    flags = ServerFlags(
        {name.removeprefix(flag_io.PASSTHROUGH): values for name, values in flag_io.split(words)}
    )
    processes.refuse_owned(flags, OWNED_FLAGS)
    if host.gpu and flags.text("dtype") in FP32_NAMES:
        raise UsageError(
            "SGLang cannot run in fp32 on a GPU, since its kernels take 16-bit types. Drop --dtype."
        )
    return flags


def _check_adapter_flags(user_flags: ServerFlags, version: str) -> None:
    advice = "Drop that flag, or serve the result of `rocm-rl export --merge`."
    if "lora_paths" in user_flags:
        raise UsageError(f"The served adapter takes the place of --lora-paths. {advice}")
    if "speculative_algorithm" in user_flags and not lora_supports_speculation(version):
        raise UsageError(
            f"SGLang {version} cannot run an adapter with --speculative-algorithm. {advice}"
        )


def _patches_to_apply(plan: CommandPlan, host: Host, skipped: list[str]) -> dict[str, str]:
    """Return the source patch of each of the plan's faults that has one, by the fault's id."""
    patches = {}
    for fault in plan.faults:
        patch = catalogue()[fault.id].patch
        if patch and fault.id not in skipped and host.facts.get(patch) != "unknown":
            patches[fault.id] = patch
    return patches
