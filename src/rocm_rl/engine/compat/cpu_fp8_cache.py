"""Let SGLang 1.0.1 keep an FP8 KV cache on a plain CPU, as 0.5.17 does.

On a CPU it would pick a cache for AMX's kernels. A GPU's cache works too, since the torch backend
widens what it reads.
"""

from typing import Any

from rocm_rl.cluster.compat import import_hooks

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


def install() -> None:
    for module in MODULES:
        import_hooks.after_import(module, _hide_cpu)
