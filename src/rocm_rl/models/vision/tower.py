"""The vision tower of a transformers model. Nothing here names a family."""

from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn


def tower_parameters(model: Any) -> list[nn.Parameter]:
    """Return all parameters outside the language model: the tower's, and its projector's."""
    text_modules = [
        model.get_decoder(),
        model.get_input_embeddings(),
        model.get_output_embeddings(),
    ]
    text_parameters = {parameter for module in text_modules for parameter in module.parameters()}
    return [parameter for parameter in model.parameters() if parameter not in text_parameters]


def _embed_patches(convolution: nn.Conv3d, patches: Tensor) -> Tensor:
    if tuple(patches.shape[2:]) != convolution.kernel_size:
        return nn.Conv3d.forward(convolution, patches)
    embeddings = F.linear(patches.flatten(1), convolution.weight.flatten(1), convolution.bias)
    return embeddings[:, :, None, None, None]


def use_linear_patch_embedding(model: nn.Module) -> None:
    """Compute a Conv3d over single patches as the linear map that it is.

    Some releases of cuDNN and MIOpen take seconds for it.
    """
    for module in model.modules():
        if isinstance(module, nn.Conv3d) and module.groups == 1 and not any(module.padding):
            module.forward = partial(_embed_patches, module)  # type: ignore[method-assign]


def forget_positions(model: Any) -> None:
    """Clear the offset of M-RoPE's positions, which transformers keeps from the last prompt."""
    if hasattr(model.base_model, "rope_deltas"):
        model.base_model.rope_deltas = None
