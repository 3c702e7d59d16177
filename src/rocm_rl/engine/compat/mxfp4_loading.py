"""Make SGLang 0.5.17 or 1.0.1 dequantise MXFP4 weights as it loads them.

A weight update brings bf16, so the engine's config.json no longer says MXFP4. The engine then
starts with the very values that the first update must bring.
"""

from collections.abc import Iterator
from typing import Any

from rocm_rl.cluster.compat import import_hooks
from rocm_rl.engine.model_folder import DEQUANTIZE_KEY

LOADER_MODULE = "sglang.srt.model_loader.loader"


def _dequantize_while_loading(loader: Any) -> None:
    from rocm_rl.models import mxfp4  # it imports torch

    original = loader.DefaultModelLoader._get_all_weights

    def get_all_weights(self: Any, model_config: Any, model: Any) -> Iterator[Any]:
        tensors = original(self, model_config, model)
        if not getattr(model_config.hf_config, DEQUANTIZE_KEY, False):
            yield from tensors
            return
        # The model collects all that it is given before it loads any, which would fill the device.
        device = next(model.parameters()).device
        for name, tensor in mxfp4.dequantized(tensors, device):
            if tensor.dim() == 3:  # a layer's experts
                model.load_weights([(name, tensor)])
            else:
                yield name, tensor

    loader.DefaultModelLoader._get_all_weights = get_all_weights


def install() -> None:
    import_hooks.after_import(LOADER_MODULE, _dequantize_while_loading)
