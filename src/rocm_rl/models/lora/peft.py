"""PEFT's folder of an adapter: its config, and the names of its tensors."""

import json
import math
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from rocm_rl.config.errors import UsageError
from rocm_rl.config.settings import LoraSettings
from rocm_rl.models.lora.targets import (
    LayerPart,
    adapted_projections,
    layer_parts,
    leaf_name,
    projections,
)
from rocm_rl.models.shape import ModelShape

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
PREFIX = "base_model.model."
SERVED_ADAPTER = "adapter"  # the adapter's name in the server of `rocm-rl serve`
BASE_FINGERPRINT = "base_fingerprint"  # a key in the metadata of an adapter that we exported
# PEFT wraps a layer's stacked experts once for each of the two weights. This maps the suffix of
# each wrapper's name to the modules of one expert in that weight.
STACKED_WRAPPERS = {".base_layer": ("gate_proj", "up_proj"), "": ("down_proj",)}
UNSUPPORTED_KEYS = (
    "use_dora",
    "rank_pattern",
    "alpha_pattern",
    "modules_to_save",
    "lora_bias",
    "trainable_token_indices",
    "layer_replication",
    "alora_invocation_tokens",
    "use_qalora",
    "arrow_config",
    "use_bdlora",
)
# With these values of `init_lora_weights`, PEFT changes the base weights when it loads the adapter.
INITS_THAT_CHANGE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")


def tensor_name(module: str, factor: str) -> str:
    """Return PEFT's name of a module's `factor`, which is A or B."""
    return f"{PREFIX}{module}.lora_{factor}.weight"


def _target_modules(shape: ModelShape, selected: set[LayerPart]) -> list[str]:
    """Return the shortest `target_modules` that name exactly the selected modules.

    PEFT matches a target with the end of a module's name.
    """
    by_leaf: dict[str, set[LayerPart]] = defaultdict(set)
    for layer, part in layer_parts(projections(shape)):
        by_leaf[leaf_name(part)].add((layer, part))

    targets = []
    for leaf, candidates in by_leaf.items():
        if candidates <= selected:
            targets.append(leaf)
            continue
        chosen = candidates & selected
        for name in sorted({part for _, part in chosen}):
            all_layers = sorted(layer for layer, part in candidates if part == name)
            chosen_layers = sorted(layer for layer, part in chosen if part == name)
            if chosen_layers == all_layers:
                targets.append(name)
            else:
                targets += [f"layers.{layer}.{name}" for layer in chosen_layers]
    return targets


def adapter_config(shape: ModelShape, lora: LoraSettings, base: str) -> dict[str, Any]:
    """Return the content of `adapter_config.json`. `base` names the base model."""
    selected = set(layer_parts(adapted_projections(shape, lora)))
    return config_for_modules(_target_modules(shape, selected), lora, base)


def config_for_modules(modules: list[str], lora: LoraSettings, base: str) -> dict[str, Any]:
    """Return the same for an adapter of these `target_modules`."""
    alpha = lora.lora_alpha
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "r": lora.lora_rank,
        "lora_alpha": int(alpha) if float(alpha).is_integer() else alpha,
        "lora_dropout": lora.lora_dropout,
        "target_modules": modules,
        "bias": "none",
    }


def module_of(name: str, shape: ModelShape) -> str:
    """Return the module that an adapter's tensor belongs to.

    The names of an adapter that was trained on the text model alone have a shorter start.
    """
    from_layers_on = re.sub(r"^.*?(?=layers\.\d)|\.lora_[AB]\.weight$", "", name)
    return shape.trunk + from_layers_on


def short_name(name: str) -> str:
    """Return a name from its list of layers on. The start depends on the class that was adapted."""
    return re.sub(r"^.*?\.(?=\w+\.\d+\.)", "", name, count=1)


def base_fingerprint_of(folder: Path) -> str | None:
    """Return the fingerprint of the model that the adapter was trained on, if we exported it."""
    metadata = safe_open(folder / WEIGHTS, "numpy").metadata() or {}
    return metadata.get(BASE_FINGERPRINT)


def _require_plain_lora(folder: Path, config: dict[str, Any]) -> None:
    unsupported = [key for key in UNSUPPORTED_KEYS if config.get(key)]
    init = config.get("init_lora_weights")
    if str(init).lower().startswith(INITS_THAT_CHANGE_BASE):
        unsupported.append(f"init_lora_weights={init}")
    if config.get("peft_type", "LORA") != "LORA":
        unsupported.append(f"peft_type={config['peft_type']}")
    if unsupported:
        raise UsageError(
            f"The adapter in {folder} has {unsupported[0]}. "
            "Only plain LoRA can be trained on or served. "
            "Merge it with PEFT, and use the merged model."
        )


def _adaptable_modules(shape: ModelShape) -> dict[str, LayerPart]:
    """Return every module that can have an adapter, by its full name."""
    by_name = {}
    for projection in projections(shape):
        for modules in projection.names(shape):
            for module, part in zip(modules, projection.parts, strict=True):
                by_name[module] = (projection.layer, part)
    return by_name


def _stored_modules(tensor_names: list[str], shape: ModelShape) -> set[str]:
    """Return the modules that an adapter changes. Expert 0 stands for stacked experts."""
    modules = {module_of(name, shape) for name in tensor_names}
    wrapped = [module for module in modules if module.endswith(".experts.base_layer")]
    for module in wrapped:
        experts = module.removesuffix(".base_layer")
        for suffix, leaves in STACKED_WRAPPERS.items():
            modules.discard(experts + suffix)
            modules.update(f"{experts}.0.{leaf}" for leaf in leaves)
    return modules


def _read_adapter(folder: Path) -> tuple[int, float, list[str]]:
    """Return a stored adapter's rank, its alpha and the names of its tensors."""
    try:
        config = json.loads((folder / CONFIG).read_text(encoding="utf-8-sig"))
        tensor_names = safe_open(folder / WEIGHTS, "numpy").keys()
        rank = int(config["r"])
        alpha = float(config["lora_alpha"])
    except (OSError, ValueError, LookupError, TypeError, SafetensorError) as error:
        raise UsageError(
            f"{folder} is not a PEFT folder with {CONFIG} and {WEIGHTS}: {error!r}"
        ) from None
    _require_plain_lora(folder, config)
    if config.get("use_rslora"):
        alpha *= math.sqrt(rank)
    return rank, alpha, tensor_names


def flags_for_fsdp(folder: Path) -> dict[str, Any]:
    """Return the flags that describe a stored adapter of any model."""
    rank, alpha, tensor_names = _read_adapter(folder)
    modules = {re.sub(r"\.lora_[AB]\.weight$", "", short_name(name)) for name in tensor_names}
    return {"lora_rank": rank, "lora_alpha": alpha, "target_modules": sorted(modules)}


def flags_of(folder: Path, shape: ModelShape) -> dict[str, Any]:
    """Return the flags that describe a stored adapter, or refuse one that cannot be used."""
    rank, alpha, tensor_names = _read_adapter(folder)
    adaptable = _adaptable_modules(shape)
    modules = _stored_modules(tensor_names, shape)
    unknown = sorted(modules - adaptable.keys())
    if unknown:
        raise UsageError(
            f"The adapter in {folder} holds {unknown[0]}, which cannot be trained on in this "
            "model. Merge it with PEFT, and start from the merged model."
        )
    selected = {adaptable[module] for module in modules}
    return {
        "lora_rank": rank,
        "lora_alpha": alpha,
        "target_modules": _target_modules(shape, selected),
    }
