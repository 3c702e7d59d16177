"""Make SGLang 0.5.17 or 1.0.1 quantise the trainer's starting weights as it loads them.

SGLang's own --quantization fp8 has no blocks, and leaves parameters that no update can load into.
So the engine gets the config of an FP8 checkpoint, whatever its folder holds. A weight that is FP8
already is dequantised first, as in the trainer. The engine then starts with the very bytes that
the first update must bring.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from rocm_rl.cluster.compat import import_hooks
from rocm_rl.models.fp8 import Fp8Format, stored_format
from rocm_rl.models.fp8_tensors import FP8, NamedTensors, dequantized, plain_quantize, quantized

LOADER_MODULE = "sglang.srt.model_loader.loader"
IS_NEVER_UPDATED = "rocm_rl_is_never_updated"  # an attribute of a separate draft model's layers


def _as_trainer_would_send(
    tensors: NamedTensors, fp8: Fp8Format, dtype: torch.dtype, device: torch.device
) -> Iterator[tuple[str, Tensor]]:
    def quantize(matrix: Tensor, fp8: Fp8Format) -> tuple[Tensor, Tensor]:
        values, scales = plain_quantize(matrix.to(device, dtype), fp8)
        return values.cpu(), scales.cpu()  # a model's loader may hold on to many tensors

    return quantized(dequantized(tensors, device), fp8, quantize)


def _accept_fp8_as_bytes(model: Any) -> None:
    """Updates carry FP8 weights as uint8, which every transport can move."""
    original = model.load_weights

    def load_weights(tensors: NamedTensors, *args: Any, **kwargs: Any) -> Any:
        typed = (
            (name, tensor.view(FP8) if tensor.dtype == torch.uint8 else tensor)
            for name, tensor in tensors
        )
        return original(typed, *args, **kwargs)

    model.load_weights = load_weights


def _recording_fp8_names(tensors: NamedTensors, names: set[str]) -> Iterator[tuple[str, Tensor]]:
    for name, tensor in tensors:
        if tensor.dtype == FP8:
            names.add(name)
        yield name, tensor


def _marking_separate_draft(
    tensors: NamedTensors, draft: Any, target_names: set[str]
) -> Iterator[tuple[str, Tensor]]:
    """Yield a draft's tensors. If the target's files have none of them, no update will either."""
    draft_names: set[str] = set()
    yield from _recording_fp8_names(tensors, draft_names)
    if draft_names.isdisjoint(target_names):
        for layer in draft.modules():
            setattr(layer, IS_NEVER_UPDATED, True)


def _quantize_while_loading(loader: Any) -> None:
    original = loader.DefaultModelLoader._get_all_weights
    target_names: set[str] = set()  # SGLang loads the target model before its draft

    def get_all_weights(self: Any, model_config: Any, model: Any) -> NamedTensors:
        tensors: NamedTensors = original(self, model_config, model)
        fp8 = stored_format(model_config.hf_config.to_dict())
        if not fp8:  # a separate draft model in another format
            return tensors
        _accept_fp8_as_bytes(model)
        device = next(model.parameters()).device
        tensors = _as_trainer_would_send(tensors, fp8, model_config.dtype, device)
        if model_config.is_draft_model:
            return _marking_separate_draft(tensors, model, target_names)
        return _recording_fp8_names(tensors, target_names)

    loader.DefaultModelLoader._get_all_weights = get_all_weights


def install() -> None:
    import_hooks.after_import(LOADER_MODULE, _quantize_while_loading)
