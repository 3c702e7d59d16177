"""The bugs that are injected into SGLang: known ROCm faults, which a normal job works around.

An engine's server imports this module as it starts, and the import injects the bug.
"""

import os
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rocm_rl.cluster.compat import import_hooks
from rocm_rl.qualify.injected_bugs.injection import FAULT_VARIABLE
from rocm_rl.rocm.sglang_patches import VERIFY, VERIFY_PATCHED

EAGLE_MODULE = "sglang.srt.speculative.eagle_utils"
GLM_MODULE = "sglang.srt.models.glm4_moe_lite"


def _undo_verify_patch(source: str) -> str:
    return source.replace(VERIFY_PATCHED, VERIFY)


def _take_hip_branch(eagle_utils: Any) -> None:
    """Make EAGLE verify its drafts as it does on ROCm, which is greedily."""
    eagle_utils._is_hip = True


def _scale_experts_twice(glm: Any) -> None:
    """Apply the routed experts' scaling factor a second time."""
    original = glm.Glm4MoeLiteSparseMoeBlock.__init__

    def init(block: Any, *args: Any, **kwargs: Any) -> None:
        def scale(module: Any, inputs: Any, output: Tensor) -> Tensor:
            return output * block.routed_scaling_factor

        original(block, *args, **kwargs)
        block.experts.register_forward_hook(scale)

    glm.Glm4MoeLiteSparseMoeBlock.__init__ = init


def _cache_router_weight(glm: Any) -> None:
    """Make the router keep an fp32 copy of its first weight, which no weight update reaches."""

    def forward(gate: Any, hidden_states: Tensor) -> Tensor:
        if not hasattr(gate, "first_weight"):
            gate.first_weight = gate.weight.detach().to(torch.float32, copy=True)
        return F.linear(hidden_states.float(), gate.first_weight)

    glm.Glm4MoeLiteGate.forward = forward


def _leave_fp8_layers_converted() -> None:
    """Load an update into e4m3fnuz as SGLang 0.5.17 does. Only gfx942 and a CPU have that type."""
    from rocm_rl.engine.compat import fp8_updates

    fp8_updates.reopen = lambda layer: None


def inject(fault: str | None) -> None:
    if fault == "greedy-eagle":
        import_hooks.edit_source(EAGLE_MODULE, _undo_verify_patch)
        import_hooks.after_import(EAGLE_MODULE, _take_hip_branch)
    elif fault == "experts-scaled-twice":
        import_hooks.after_import(GLM_MODULE, _scale_experts_twice)
    elif fault == "stale-router":
        import_hooks.after_import(GLM_MODULE, _cache_router_weight)
    elif fault == "fp8-cast-by-value":
        _leave_fp8_layers_converted()


inject(os.environ.get(FAULT_VARIABLE))
