"""Let SGLang 0.5.17 or 1.0.1 take weight updates in block-wise FP8.

SGLang converts FP8 weights once it has loaded them. On gfx942 it reads their bytes as e4m3fnuz and
doubles the scales, and AITER shuffles them. An update must be converted too, and exactly once:

- 0.5.17 does not convert it. Its `copy_` casts by value, which turns all above 240 into NaN.
- 1.0.1 converts again, but expects e4m3fn in a parameter that has become e4m3fnuz.
- Both replace gfx942's experts by parameters that have no loader, and that no graph has captured.

So an update begins by giving each layer its type from before the conversion, and ends with SGLang's
own conversion, whose result is kept at the same address. An update is then a load like the first.
It must send every FP8 layer, since one that it left out would be converted twice. A separate
draft model gets no update, and so stays as it is.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from rocm_rl.cluster.compat import import_hooks
from rocm_rl.engine.compat import fp8_loading
from rocm_rl.models.fp8_tensors import FP8, dequantize

FP8_MODULE = "sglang.srt.layers.quantization.fp8"
LATENT_LOADER_MODULE = "sglang.srt.models.deepseek_common.deepseek_weight_loader"
CHECKER_MODULES = ("sglang.srt.utils.weight_checker", "sglang.srt.model_executor.weight_checker")
FP8_FNUZ = torch.float8_e4m3fnuz
FNUZ_NAN = 0x80
IS_CONVERTED = "rocm_rl_fp8_is_converted"  # an attribute of each block-wise FP8 layer


def _converted_layers(model: nn.Module) -> Iterator[Any]:
    return (layer for layer in model.modules() if hasattr(layer, IS_CONVERTED))


def reopen(layer: nn.Module) -> None:
    """Prepare a layer for new weights, which it will hold as a checkpoint does."""
    if hasattr(layer, fp8_loading.IS_NEVER_UPDATED):
        return
    for parameter in layer.parameters(recurse=False):
        if parameter.dtype == FP8_FNUZ:
            parameter.data = parameter.data.view(FP8)
    setattr(layer, IS_CONVERTED, False)


def begin_update(model: nn.Module, tensors: Iterable[tuple[str, Tensor]]) -> None:
    """Begin an update on 0.5.17, which calls this as a --custom-weight-loader, with no tensors."""
    for layer in _converted_layers(model):
        reopen(layer)


def end_update(model: nn.Module, tensors: Iterable[tuple[str, Tensor]]) -> None:
    """End an update on 0.5.17, in the same way."""
    for layer in _converted_layers(model):
        layer.quant_method.process_weights_after_loading(layer)


def _convert_in_place(layer: nn.Module, convert: Callable[[], None]) -> None:
    """Run a conversion, and move its results into the parameters and memory that the layer had."""
    before = {
        name: (parameter, parameter.data)
        for name, parameter in layer.named_parameters(recurse=False)
    }
    convert()
    for name, (parameter, memory) in before.items():
        result = getattr(layer, name)
        if (result.shape, result.element_size()) != (memory.shape, memory.element_size()):
            raise RuntimeError(
                f"SGLang repacks the FP8 tensor {name} for this GPU's kernels, so no update could "
                "be loaded into it. Pass --sglang-fp8-gemm-backend triton and "
                "--sglang-moe-runner-backend triton, or use bf16 rollouts."
            )
        if result.data_ptr() != memory.data_ptr():
            memory.view(result.dtype).copy_(result.data)
        parameter.data = memory.view(result.dtype)
        vars(parameter).update(vars(result))  # such as AITER's `is_shuffled`
        setattr(layer, name, parameter)


def _convert_once(method_class: Any) -> None:
    original = method_class.process_weights_after_loading

    def process_weights_after_loading(method: Any, layer: nn.Module) -> None:
        if not method.block_quant:  # a separate draft model may have another format
            original(method, layer)
        elif not getattr(layer, IS_CONVERTED, False):
            _convert_in_place(layer, lambda: original(method, layer))
            setattr(layer, IS_CONVERTED, True)

    def restore_weights_before_loading(method: Any, layer: nn.Module) -> None:
        """1.0.1 calls this in /begin_weight_update, and converts in /end_weight_update."""
        if method.block_quant:
            reopen(layer)

    method_class.process_weights_after_loading = process_weights_after_loading
    method_class.restore_weights_before_loading = restore_weights_before_loading


def _shuffle_experts_only_for_aiter(fp8: Any) -> None:
    """Stop 0.5.17 from shuffling experts for AITER's kernel when Triton's is going to read them."""
    original = fp8.Fp8MoEMethod.process_weights_after_loading_block_quant

    def convert_experts(method: Any, layer: nn.Module) -> None:
        uses_aiter = fp8._use_aiter
        fp8._use_aiter = uses_aiter and method.runner.runner_backend.is_aiter()
        try:
            original(method, layer)
        finally:
            fp8._use_aiter = uses_aiter

    fp8.Fp8MoEMethod.process_weights_after_loading_block_quant = convert_experts


def _omit_kv_cache_scales(fp8: Any) -> None:
    """Give attention no scales, as in a bf16 model. They would be 1, and lost in an offload."""
    original = fp8.Fp8Config.get_quant_method

    def get_quant_method(config: Any, *args: Any, **kwargs: Any) -> Any:
        method = original(config, *args, **kwargs)
        return None if isinstance(method, fp8.Fp8KVCacheMethod) else method

    fp8.Fp8Config.get_quant_method = get_quant_method


def _patch_fp8_layers(fp8: Any) -> None:
    _convert_once(fp8.Fp8LinearMethod)
    _convert_once(fp8.Fp8MoEMethod)
    _shuffle_experts_only_for_aiter(fp8)
    _omit_kv_cache_scales(fp8)


def _dequantize_absorbed_weights(latent_loader: Any) -> None:
    """Keep latent attention's absorbed weights in the model's type, as SGLang does on CUDA.

    On ROCm it would quantise them again, and put their scale in a new tensor at each update, while
    the captured graphs go on reading the old one.
    """

    def dequantized(weight: Tensor, scales: Tensor, block_size: Any) -> tuple[Tensor, float]:
        # The default type is the model's in the first load. Later ones copy into that result.
        return dequantize(weight, scales).to(torch.get_default_dtype()), 1.0

    latent_loader.block_quant_to_tensor_quant = dequantized


def _checksum_bytes(weight_checker: Any) -> None:
    """Take checksums of the bytes, and not of dequantised values. Add the share that is NaN."""
    original = weight_checker._hash_tensor

    def hash_tensor(tensor: Tensor) -> str:
        checksum: str = original(tensor)
        if tensor.dtype != FP8_FNUZ:
            return checksum
        nan_count = int(torch.count_nonzero(tensor.view(torch.uint8) == FNUZ_NAN))
        return f"{checksum} NaN {nan_count / tensor.numel():.2%}" if nan_count else checksum

    weight_checker._hash_tensor = hash_tensor
    weight_checker._build_quantized_set = lambda model: {}


def install() -> None:
    """Call this in each of the server's processes."""
    fp8_loading.install()
    import_hooks.after_import(FP8_MODULE, _patch_fp8_layers)
    import_hooks.after_import(LATENT_LOADER_MODULE, _dequantize_absorbed_weights)
    for module in CHECKER_MODULES:  # each release has one of them
        import_hooks.after_import(module, _checksum_bytes)
