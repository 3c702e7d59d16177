"""Let SGLang 0.5.17 or 1.0.1 keep an FP8 KV cache on a plain CPU.

There 1.0.1 would pick a cache for AMX's kernels. A GPU's cache works too, since the torch backend
widens what it reads. That backend indexes the cache, which torch 2.9 cannot do in FP8 on a CPU.
"""

from collections.abc import Callable
from typing import Any

import torch

from rocm_rl.cluster.compat import import_hooks
from rocm_rl.engine.compat.cpu_attention import BACKEND_MODULE

MODULES = ("sglang.srt.mem_cache.kv_cache_dtype", "sglang.srt.mem_cache.kv_cache_configurator")


class _NotCalledCpu:
    """SGLang's platform, except that it denies being a CPU."""

    def __init__(self, platform: Any) -> None:
        self._platform = platform

    def is_cpu(self) -> bool:
        return False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._platform, name)


def _hide_cpu(module: Any) -> None:
    if hasattr(module, "current_platform"):
        module.current_platform = _NotCalledCpu(module.current_platform)


class _IndexedAsBytes:
    """Stands for a layer's keys or values, of which the backend only takes rows."""

    def __init__(self, cache: Any) -> None:
        self._cache = cache

    def __getitem__(self, slots: Any) -> Any:
        return self._cache.view(torch.uint8)[slots].view(self._cache.dtype)


def _reading_bytes(attend: Callable[..., Any]) -> Callable[..., Any]:
    def run(self: Any, q: Any, out: Any, keys: Any, values: Any, *args: Any, **kwargs: Any) -> Any:
        if keys.element_size() == 1:
            keys = _IndexedAsBytes(keys)
            values = _IndexedAsBytes(values)
        return attend(self, q, out, keys, values, *args, **kwargs)

    return run


def _index_caches_as_bytes(module: Any) -> None:
    backend = module.TorchNativeAttnBackend
    backend._run_sdpa_forward_extend = _reading_bytes(backend._run_sdpa_forward_extend)
    backend._run_sdpa_forward_decode = _reading_bytes(backend._run_sdpa_forward_decode)


def install() -> None:
    import_hooks.after_import(BACKEND_MODULE, _index_caches_as_bytes)
    for module in MODULES:
        import_hooks.after_import(module, _hide_cpu)
