"""Write an adapter, and make the one that shows whether an engine applies it."""

import json
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from rocm_rl.config import peft


def write_adapter(folder: Path, tensors: Mapping[str, Tensor], config: dict[str, object]) -> None:
    own = {name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}
    save_file(own, folder / peft.WEIGHTS, {"format": "pt"})
    (folder / peft.CONFIG).write_text(json.dumps(config, indent=1))


def perturbed(adapter: Mapping[str, Tensor], scale: float) -> dict[str, Tensor]:
    """With random Bs, which change each layer's output by about a tenth of its input."""
    rng = torch.Generator().manual_seed(0)
    changed = dict(adapter)
    for name, tensor in adapter.items():
        if ".lora_B." in name:
            noise = torch.randn(tensor.shape, generator=rng) * 0.2 / scale / tensor.shape[1] ** 0.5
            changed[name] = noise.to(tensor.dtype)
    return changed
