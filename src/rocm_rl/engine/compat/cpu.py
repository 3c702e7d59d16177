"""Run SGLang 0.5.17 or 1.0.1 on a plain CPU.

    python -m rocm_rl.engine.compat.cpu SERVER_FLAGS

Only a CPU plan names this module. SGLang's scheduler, caches, sampler and models run unchanged.
"""

import contextlib
import importlib
import multiprocessing
import os
import pkgutil
import runpy
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rocm_rl.cluster.compat import import_hooks
from rocm_rl.engine.compat import cpu_attention, launch
from rocm_rl.models.shape import read_config
from rocm_rl.rocm.detect import cpu_engine_packages


def _missing_kernel(name: str) -> Callable[..., None]:
    """Return a stand-in for a compiled kernel, which can be imported but not called."""
    if name.startswith("__"):
        raise AttributeError(name)

    def kernel(*args: Any, **kwargs: Any) -> None:
        raise NotImplementedError(f"sgl_kernel.{name} does not exist on a plain CPU")

    return kernel


def allow_imports() -> None:
    """Let SGLang import torchvision and sgl_kernel, whose compiled parts a CPU torch cannot load.

    SGLang does not call those parts on a CPU.
    """
    # torchvision is off the normal path because, unpatched, it breaks every import of transformers.
    sys.path.append(str(cpu_engine_packages()))
    registrations = types.ModuleType("torchvision._meta_registrations")
    sys.modules[registrations.__name__] = registrations

    kernels = types.ModuleType("sgl_kernel")
    kernels.__getattr__ = _missing_kernel  # type: ignore[method-assign]
    sys.modules[kernels.__name__] = kernels


def _use_absorbed_mla() -> None:
    """Make prefill take decoding's absorbed path: the torch backend reads only the latent cache."""
    from sglang.srt.models.deepseek_common import attention_backend_handler as handler

    def choose_method(attention: Any, batch: Any) -> Any:
        return handler.AttnForwardMethod.MLA

    handler.AttentionBackendRegistry.register("torch_native", choose_method)


def _skip_pinning_routed_experts() -> None:
    """Stop SGLang from pinning its record of routed experts, which takes the CUDA driver."""
    import torch

    zeros = torch.zeros  # 0.5.17 asks this for pinned memory
    torch.zeros = lambda *args, pin_memory=False, **kwargs: zeros(*args, **kwargs)
    with contextlib.suppress(ImportError):
        from sglang.srt.mem_cache.pool_host import common

        common._cuda_host_register = lambda *args, **kwargs: None


def _skip_cuda_sync_in_checksums(weight_checker: Any) -> None:
    """Stop SGLang 0.5.17 from waiting for the GPU before it takes checksums."""
    weight_checker.torch.cuda.synchronize = lambda *args: None


def _allow_unscaled_rope_in_mla(factory: Any) -> None:
    """Accept unscaled RoPE, which our RoPE patch leaves so. SGLang's CPU path takes only YaRN."""
    original = factory.get_rope_cpu

    def get_rope_cpu(*args: Any) -> Any:
        rope_scaling = args[5]
        if rope_scaling:
            return original(*args)
        args_without_device = args[:-1]
        return factory.get_rope(*args_without_device)

    factory.get_rope_cpu = get_rope_cpu


def _use_torch_shared_expert_gate(qwen2_moe: Any) -> None:
    """Replace the shared expert's gate, which in SGLang is a Triton kernel on every device."""

    def add_gated(hidden: Any, gate_weight: Any, shared: Any, routed: Any) -> None:
        gate = (hidden @ gate_weight.flatten()).sigmoid()
        routed += gate[:, None] * shared

    qwen2_moe.fused_gate_sigmoid_mul_add = add_gated


def _skip_other_models(architecture: str) -> None:
    """Stop SGLang from importing each of its two hundred models to find this one."""
    folder = Path(importlib.import_module("sglang").__path__[0]) / "srt/models"
    all_modules = {module.name for module in pkgutil.iter_modules([str(folder)])}
    needed_modules = set()
    for name in all_modules:
        file = folder / f"{name}.py"
        if file.exists() and f"class {architecture}(" in file.read_text():
            needed_modules.add(name)
    if needed_modules:
        os.environ["SGLANG_DISABLED_MODEL_ARCHS"] = ",".join(all_modules - needed_modules)


def _fork_workers() -> None:
    """Fork the workers, which is safe without a GPU context.

    Spawned workers would import everything again, and would lose these patches.
    """
    multiprocessing.set_start_method("fork", force=True)
    multiprocessing.set_start_method = lambda *args, **kwargs: None


def install_hooks() -> None:
    """Install the patches that must be there before SGLang is imported."""
    launch.install()
    cpu_attention.install()
    after_import = import_hooks.after_import
    after_import("sglang.srt.utils.weight_checker", _skip_cuda_sync_in_checksums)
    after_import("sglang.srt.layers.rotary_embedding.factory", _allow_unscaled_rope_in_mla)
    after_import("sglang.srt.models.qwen2_moe", _use_torch_shared_expert_gate)
    if "--kv-cache-dtype" in sys.argv:
        from rocm_rl.engine.compat import cpu_fp8_cache

        cpu_fp8_cache.install()
    if "--enable-lora" in sys.argv:
        from rocm_rl.engine.compat import cpu_lora

        cpu_lora.install()


def serve() -> None:
    allow_imports()
    from rocm_rl.engine.compat import cpu_delta_net, cpu_fp8

    cpu_fp8.install()
    cpu_delta_net.register()

    model_path = sys.argv[sys.argv.index("--model-path") + 1]
    config = read_config(model_path)
    _skip_other_models(config["architectures"][0])
    if "kv_lora_rank" in config:
        _use_absorbed_mla()
    if "--enable-return-routed-experts" in sys.argv:
        _skip_pinning_routed_experts()

    _fork_workers()
    runpy.run_module("sglang.launch_server", run_name="__main__")


if __name__ == "__main__":
    install_hooks()
    serve()
