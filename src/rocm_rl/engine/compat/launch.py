"""Run SGLang with the patches that a plan asks for.

    python -m rocm_rl.engine.compat.launch SERVER_FLAGS

Modules are patched in memory as they are imported. So a job needs no `rocm-rl patch`, and no right
to write to the installation.
"""

import contextlib
import importlib
import os
import runpy
import sys
from functools import partial
from typing import Any

from rocm_rl.cluster.compat import import_hooks
from rocm_rl.engine.compat import (
    api_key,
    constant_buffers,
    gpu_hazards,
    images,
    llama_fp8_scales,
    mxfp4_loading,
    queued_aborts,
    text_names,
    unsent_requests,
)
from rocm_rl.rocm import sglang_patches, shared_gpu
from rocm_rl.rocm.sglang_versions import FP8_VARIABLE, IMPORT_VARIABLE, PATCHES_VARIABLE

# Jobs meet these faults on any platform and with default flags, so no plan lists them.
ALWAYS_PATCHED = ["sglang_first_log_prob", "sglang_state_cache"]


def module_of(file: str) -> str:
    """Return the module name of a file, given its path inside the sglang package."""
    return "sglang." + file.removesuffix(".py").replace("/", ".")


def _take_hip_branch_in_eagle(eagle_utils: Any) -> None:
    """Make a rehearsal of a ROCm job run the patched branch on NVIDIA, which has its kernel too."""
    if hasattr(eagle_utils, "_verify_uses_greedy"):  # 1.0.1, whose HIP branch needs no patch
        return
    eagle_utils._is_hip = eagle_utils._is_hip or eagle_utils._is_cuda


def _take_hip_branch_in_expert_lora(lora_moe_runners: Any) -> None:
    """Make adapters on experts run the patched branch on NVIDIA, which has its kernel too."""
    lora_moe_runners._is_hip = lora_moe_runners._is_hip or lora_moe_runners._is_cuda


def _put_all_ranks_on_device_zero(engine: Any) -> None:
    engine.maybe_reindex_device_id = lambda gpu_id: contextlib.nullcontext(0)


def _install_source_patches(patches: list[str]) -> None:
    for patch in patches:
        for file in sglang_patches.files_of(patch):
            edit = partial(sglang_patches.patched, patch, file)
            import_hooks.edit_source(module_of(file), edit)
    if "sglang_eagle" in patches:
        eagle = module_of(sglang_patches.EAGLE)
        import_hooks.after_import(eagle, _take_hip_branch_in_eagle)
    if "sglang_expert_lora" in patches:
        expert_lora = module_of(sglang_patches.EXPERT_LORA)
        import_hooks.after_import(expert_lora, _take_hip_branch_in_expert_lora)


def install() -> None:
    """Install the patches. Call this in each of the server's processes, before importing SGLang."""
    # SGLang's tensor dumper would import Megatron, and with it Transformer Engine and FLA, which
    # takes seconds.
    sys.modules.setdefault("megatron", None)  # type: ignore[arg-type]
    api_key.install()
    text_names.install()
    llama_fp8_scales.install()
    images.install()
    queued_aborts.install()
    unsent_requests.install()
    gpu_hazards.install()
    mxfp4_loading.install()
    constant_buffers.install()

    patch_names = os.environ.get(PATCHES_VARIABLE, "").split(",")
    _install_source_patches(ALWAYS_PATCHED + [name for name in patch_names if name])

    if os.environ.get(FP8_VARIABLE):
        from rocm_rl.engine.compat import fp8_updates  # it imports torch

        fp8_updates.install()

    if shared_gpu.is_shared():
        shared_gpu.set_unique_host_id()
        import_hooks.after_import("sglang.srt.entrypoints.engine", _put_all_ranks_on_device_zero)

    extra_module = os.environ.get(IMPORT_VARIABLE)
    if extra_module:
        importlib.import_module(extra_module)


if __name__ == "__mp_main__":  # in each worker that SGLang spawns
    install()
elif __name__ == "__main__":
    install()
    runpy.run_module("sglang.launch_server", run_name="__main__")
