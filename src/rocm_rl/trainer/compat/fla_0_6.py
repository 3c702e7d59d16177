"""Let megatron-core 0.16.1 use flash-linear-attention 0.6. Nothing changes under 0.4 and 0.5.

FLA moved `l2norm`, after which Megatron says that FLA is not installed.

FLA also refuses GatedDeltaNet's backward pass on Hopper GPUs under Triton 3.4 to 3.7.0, which
miscompiles one of its kernels. Its KDA kernels do not use that one, and KDA with the same decay in
every channel is GatedDeltaNet.
"""

import importlib.util
import inspect
from typing import Any

from torch import Tensor


def through_kda(q: Tensor, k: Tensor, v: Tensor, g: Tensor, **options: Any) -> Any:
    """Compute `chunk_gated_delta_rule` with the KDA kernels."""
    from fla.ops.kda import chunk_kda

    decay_per_channel = g[..., None].expand(*g.shape, k.shape[-1]).contiguous()
    return chunk_kda(q, k, v, decay_per_channel, **options)


def _fla_refuses_backward(fla_utils: Any) -> bool:
    is_hopper = getattr(fla_utils, "IS_NVIDIA_HOPPER", False)
    has_triton_bug = getattr(fla_utils, "TRITON_ABOVE_3_4_0", False)
    has_triton_fix = getattr(fla_utils, "TRITON_ABOVE_3_7_1", False)
    if not is_hopper or not has_triton_bug or has_triton_fix:
        return False
    return importlib.util.find_spec("tilelang") is None


def _use_kda_in_transformers() -> None:
    """Replace the function that transformers takes from FLA as it imports a model."""
    rules = importlib.import_module("fla.ops.gated_delta_rule")

    def chunk_gated_delta_rule(*args: Any, **options: Any) -> Any:
        return through_kda(*args, **options)

    # transformers passes only the arguments that the signature names.
    signature = inspect.signature(rules.chunk_gated_delta_rule)
    chunk_gated_delta_rule.__signature__ = signature  # type: ignore[attr-defined]
    rules.chunk_gated_delta_rule = chunk_gated_delta_rule  # type: ignore[attr-defined]


def install() -> None:
    from fla import utils as fla_utils
    from megatron.core.ssm import gated_delta_net

    if not gated_delta_net.HAVE_FLA:
        from fla.modules.norm.l2norm import l2norm
        from fla.ops.gated_delta_rule import chunk_gated_delta_rule

        gated_delta_net.HAVE_FLA = True
        gated_delta_net.l2norm = l2norm
        gated_delta_net.chunk_gated_delta_rule = chunk_gated_delta_rule
    if _fla_refuses_backward(fla_utils):
        gated_delta_net.chunk_gated_delta_rule = through_kda
        _use_kda_in_transformers()
