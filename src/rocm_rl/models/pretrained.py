"""Build and load any of transformers' models, and find their parts without knowing the family.

The *trunk* is all but the output head, and includes a vision tower. The *decoder* is its text part.
"""

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion

from rocm_rl.config.errors import UsageError
from rocm_rl.models import fp8_tensors, mxfp4
from rocm_rl.models.families import TRANSFORMERS_EQUIVALENTS
from rocm_rl.models.known_types import config_arguments, is_in_transformers
from rocm_rl.models.miniature.latent_norms import with_configured_epsilon
from rocm_rl.models.shape import Config
from rocm_rl.models.weight_files import weight_files


def parse_config(folder: Path, config: Config, trust_remote_code: bool = False) -> Any:
    """Return transformers' object for `config`. `folder` has the model's own code, if any."""
    fields = config_arguments(config)
    stated_type = fields.pop("model_type")
    model_type = TRANSFORMERS_EQUIVALENTS.get(stated_type, stated_type)
    if model_type in transformers.CONFIG_MAPPING and is_in_transformers(model_type):
        fields.pop("auto_map", None)  # transformers' own class needs no trust
        return transformers.AutoConfig.for_model(model_type, **fields)
    has_own_code = "AutoModelForCausalLM" in (fields.get("auto_map") or {})
    if has_own_code and not trust_remote_code:
        raise UsageError(
            f"model_type {stated_type} is Python code that comes with the model. "
            "If you trust it, give --trust-remote-code."
        )
    stored = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
    return type(stored).from_dict(fields, name_or_path=str(folder))


def auto_class(config: Any) -> Any:
    """Return the class that builds a model with all of its towers."""
    has_vision_tower = getattr(config, "vision_config", None) is not None
    if has_vision_tower and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def new_model(config: Any, dtype: torch.dtype, trust_remote_code: bool = False) -> Any:
    """Return a model with random weights, none of which are quantised."""
    config = copy.deepcopy(config)
    vars(config).pop("quantization_config", None)
    model = auto_class(config).from_config(config, dtype=dtype, trust_remote_code=trust_remote_code)
    return with_configured_epsilon(model.eval())


def dequantized_weights(folder: Path, dtype: torch.dtype) -> dict[str, Tensor]:
    """Read FP8 or MXFP4 weights. transformers would need accelerate, and whole FP8 blocks."""
    host = torch.device("cpu")
    stored = (item for path in weight_files(folder) for item in load_file(path).items())
    weights = {}
    for name, tensor in fp8_tensors.dequantized(mxfp4.dequantized(stored, host), host):
        weights[name] = tensor.to(dtype) if tensor.dim() > 1 else tensor  # a bias may stay in fp32
    return weights


def load_model(folder: Path, config: Any, dtype: Any, trust_remote_code: bool = False) -> Any:
    """Load a model into host memory. MXFP4 and FP8 weights are dequantised."""
    config = copy.deepcopy(config)
    is_quantized = vars(config).pop("quantization_config", None)
    source: dict[str, Any] = {"pretrained_model_name_or_path": folder}
    model_class = auto_class(config)
    if is_quantized:  # only a model's own class takes tensors in place of a folder
        weights = dequantized_weights(folder, torch.bfloat16 if dtype == "auto" else dtype)
        source = {"pretrained_model_name_or_path": None, "state_dict": weights}
        with torch.device("meta"):
            model_class = type(new_model(config, torch.bfloat16, trust_remote_code))
    model, report = model_class.from_pretrained(
        **source,
        config=config,
        dtype=dtype,
        trust_remote_code=trust_remote_code,
        output_loading_info=True,
        ignore_mismatched_sizes=True,  # they are reported below
    )
    # transformers would only warn, and give these tensors random values.
    missing = sorted(report["missing_keys"])
    if missing:
        raise UsageError(f"{folder} lacks {missing[0]} ({len(missing)} missing in all).")
    if report["mismatched_keys"]:
        name, stored, expected = min(report["mismatched_keys"])
        raise UsageError(
            f"{folder} holds {name} with the shape {list(stored)}, and its config.json calls for "
            f"{list(expected)}. Correct config.json."
        )
    return with_configured_epsilon(model.eval())


def trunk_of(model: Any) -> Any:
    if model.base_model is not model:
        return model.base_model
    parts = [part for part in model.children() if isinstance(part, transformers.PreTrainedModel)]
    return parts[0]


def layers_of(model: Any) -> nn.ModuleList:
    """Return the decoder's layers, which are its largest list of modules."""
    modules = model.get_decoder().modules()
    lists = [module for module in modules if isinstance(module, nn.ModuleList)]
    return max(lists, key=lambda layers: sum(weight.numel() for weight in layers.parameters()))


def stored_state(model: Any) -> dict[str, Tensor]:
    """Return the parameters and the persistent buffers. Tied ones are listed once."""
    unique = dict(model.named_parameters()) | dict(model.named_buffers())
    return {name: unique[name] for name in model.state_dict() if name in unique}


def with_published_names(model: Any, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Give tensors the names and the form in which a model from `new_model` is published.

    As it loads a model, transformers renames some tensors, and stacks the experts.
    """
    return revert_weight_conversion(model, dict(tensors))
