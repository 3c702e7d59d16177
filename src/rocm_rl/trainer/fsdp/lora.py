"""LoRA through PEFT, on the linear layers of the decoder's layers.

Engines get the adapters merged into the weights, since SGLang can apply one to only some models.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from rocm_rl.config.errors import UsageError
from rocm_rl.config.settings import LoraSettings
from rocm_rl.models import pretrained
from rocm_rl.models.lora import peft
from rocm_rl.models.lora.targets import ALL_LINEAR, leaf_name, patterns
from rocm_rl.trainer.optimizer.rounding import RoundingNoise, round_stochastically

FACTOR = re.compile(r"(?P<module>.*)\.lora_(?P<factor>[AB])\.default\.weight")
_noise_on = cache(RoundingNoise)


def _named_by_flag(flag: str, words: list[str], candidates: list[str]) -> set[str]:
    """Return the modules whose names end with one of a flag's patterns."""
    named = set()
    for pattern in patterns(words):
        glob = "*" if pattern in ALL_LINEAR else f"*.{pattern}"
        matching = {name for name in candidates if fnmatchcase(f".{name}", glob)}
        if not matching:
            leaves = ", ".join(dict.fromkeys(map(leaf_name, candidates)))
            raise UsageError(
                f"{flag} {pattern} names nothing that can have an adapter. These can: {leaves}."
            )
        named |= matching
    return named


def add_adapters(model: Any, settings: LoraSettings) -> None:
    """Give transformers' model new adapters, and freeze all else."""
    from peft import LoraConfig, inject_adapter_in_model  # only LoRA jobs need it

    in_layers = set(pretrained.layers_of(model).modules())
    candidates = [
        name
        for name, module in model.named_modules()
        if module in in_layers and isinstance(module, nn.Linear | Conv1D)
    ]
    targets = _named_by_flag("--target-modules", settings.target_modules, candidates)
    targets -= _named_by_flag("--exclude-modules", settings.exclude_modules, candidates)
    if not targets:
        raise UsageError("--target-modules and --exclude-modules leave no module to train.")
    config = LoraConfig(
        r=settings.lora_rank,
        lora_alpha=settings.lora_alpha,  # type: ignore[arg-type]
        lora_dropout=settings.lora_dropout,
        target_modules=sorted(targets),
    )
    inject_adapter_in_model(config, model)


def _adapted_layers(model: Any) -> list[Any]:
    return [module for module in model.modules() if hasattr(module, "lora_A")]


def set_dropout(model: Any, enabled: bool) -> None:
    for layer in _adapted_layers(model):
        layer.lora_dropout.train(enabled)


@contextmanager
def adapters_disabled(model: Any) -> Iterator[None]:
    for layer in _adapted_layers(model):
        layer.enable_adapters(False)
    try:
        yield
    finally:
        for layer in _adapted_layers(model):
            layer.enable_adapters(True)


def factor_names(weight: str) -> tuple[str, str]:
    """Return the names that A and B have, if this weight of the base model has an adapter."""
    module = weight.removesuffix(".weight")
    return f"{module}.lora_A.default.weight", f"{module}.lora_B.default.weight"


def base_state(model: Any) -> dict[str, Tensor]:
    """Return the model's tensors without the adapters', under the names that they had before."""
    state = pretrained.stored_state(model)
    return {
        name.replace(".base_layer.", "."): tensor
        for name, tensor in state.items()
        if not FACTOR.fullmatch(name)
    }


def merged(model: Any, name: str, weight: Tensor, read: Callable[[str], Tensor]) -> Tensor:
    """Return an adapted weight with its adapter's change, in fp32. `read` returns a factor."""
    module = model.get_submodule(name.removesuffix(".weight"))
    lora_a, lora_b = (read(factor).to(weight.device) for factor in factor_names(name))
    change = module.scaling["default"] * lora_b @ lora_a
    return (weight.float() + (change.T if module.fan_in_fan_out else change)).contiguous()


def rounded(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Round a merged weight without bias. To the nearest, it would lose all small changes."""
    if dtype != torch.float32:
        values = weight.view(-1)
        noise = _noise_on(weight.device).draw(0, "merged", 0, len(values))  # the same every time
        round_stochastically(values, dtype, noise)
    return weight.to(dtype)


def as_peft_file(factors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Give factors the names that they have in a PEFT folder."""
    return {peft.PREFIX + name.replace(".default.", "."): factors[name] for name in factors}


def read_factors(folder: Path, names: list[str]) -> dict[str, Tensor]:
    """Read these factors from a PEFT folder."""
    stored = load_file(folder / peft.WEIGHTS)
    by_short_name = {peft.short_name(name): tensor for name, tensor in stored.items()}
    wanted = {name: peft.short_name(name.replace(".default.", ".")) for name in names}
    if by_short_name.keys() != set(wanted.values()):
        raise UsageError(f"The adapter in {folder} has other modules than this job's.")
    return {name: by_short_name[short_name] for name, short_name in wanted.items()}
