"""Copy a miniature with every trained weight changed, so that a missed update shows."""

from collections.abc import Collection
from pathlib import Path

import torch
from torch import Tensor

from rocm_rl.trainer.weights.hf_folder import HfFolder, write_folder

NOISE = 0.3  # as a share of a tensor's own size


def _changed(name: str, tensor: Tensor, rng: torch.Generator) -> Tensor:
    if name.endswith(("mlp.gate.weight", "e_score_correction_bias")):
        return tensor.roll(1, dims=0)  # a router matters only where it picks other experts
    size = tensor.square().mean().sqrt()
    if name.endswith("norm.weight"):
        size = size.clamp(min=1)  # some are stored as their distance from 1
    size = size.clamp(min=0.01)  # an untrained bias is zero
    noise = NOISE * size * torch.randn(tensor.shape, generator=rng)
    return (tensor + noise).bfloat16().to(tensor.dtype)


def write_changed_weights(source: Path, out: Path, untrained: Collection[str] = ()) -> None:
    """Write the copy. The `untrained` tensors, such as a vision tower's, stay as they are.

    An ordinary weight update does not send those.
    """
    stored = HfFolder(source)
    rng = torch.Generator().manual_seed(0)
    tensors = dict(stored)
    for name in sorted(stored):
        if stored[name].is_floating_point():
            tensors[name] = _changed(name, stored[name], rng)
    tensors |= {name: stored[name] for name in untrained}
    write_folder(out, [tensors], source)
