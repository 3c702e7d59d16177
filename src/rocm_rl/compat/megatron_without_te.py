"""Without Transformer Engine, megatron-core 0.16.1 uses names that do not exist, and takes gradient norms slowly."""

import torch
from megatron.core import utils
from megatron.core.optimizer import clip_grads
from megatron.core.transformer import multi_latent_attention
from megatron.core.transformer.moe import moe_utils
from torch import Tensor


def _l2_norm(chunk_size: int, skip: Tensor, lists: list[list[Tensor]], per_tensor: bool) -> tuple[Tensor, None]:
    """Stays on the device. Megatron's fallback copies each tensor's norm to the host, and waits for each copy."""
    norms = torch._foreach_norm([tensor for tensors in lists for tensor in tensors])
    return torch.stack(norms).norm().float().reshape(1), None


def install() -> None:
    """Changes nothing where Transformer Engine is present."""
    if not hasattr(moe_utils, "te_general_gemm"):  # the router raises NameError
        moe_utils.te_general_gemm = None
    for name, value in list(vars(multi_latent_attention).items()):
        if name.startswith("TE") and not isinstance(value, type):  # latent attention hands None to isinstance()
            setattr(multi_latent_attention, name, type(name, (), {}))
    if clip_grads.l2_norm_impl is utils.local_multi_tensor_l2_norm:  # nor is Apex installed
        clip_grads.l2_norm_impl = _l2_norm
