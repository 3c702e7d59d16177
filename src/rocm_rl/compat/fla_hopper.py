"""flash-linear-attention 0.6 refuses GatedDeltaNet's backward pass on Hopper GPUs under Triton 3.4 to 3.7.0.

That Triton miscompiles one of its kernels. FLA's KDA kernels do without that one, and KDA with the same decay in
every channel is GatedDeltaNet. Other GPUs, other Tritons and hosts with TileLang keep the usual kernels.
"""

import importlib.util
from typing import Any

from torch import Tensor


def through_kda(q: Tensor, k: Tensor, v: Tensor, g: Tensor, **rest: Any) -> Any:
    from fla.ops.kda import chunk_kda

    return chunk_kda(q, k, v, g[..., None].expand(*g.shape, k.shape[-1]).contiguous(), **rest)


def install() -> None:
    from fla import utils
    from megatron.core.ssm import gated_delta_net

    refused = getattr(utils, "IS_NVIDIA_HOPPER", False) and getattr(utils, "TRITON_ABOVE_3_4_0", False)
    if refused and not getattr(utils, "TRITON_ABOVE_3_7_1", False) and not importlib.util.find_spec("tilelang"):
        gated_delta_net.chunk_gated_delta_rule = through_kda
