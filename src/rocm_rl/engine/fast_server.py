"""Run SGLang with the faster parts of --fast-engine.

    python -m rocm_rl.engine.fast_server SERVER_FLAGS

Each kernel is used only if it passes its trial against SGLang's own.
"""

import importlib
import importlib.metadata
import runpy

from rocm_rl.cluster.compat import import_hooks
from rocm_rl.engine import trials
from rocm_rl.engine.compat import (
    bucket_cache,
    compact_replies,
    fast_decode,
    fast_sampler,
    fused_layers,
    launch,
    multi_step,
    quiet_steps,
)
from rocm_rl.engine.kernels import sampling
from rocm_rl.rocm.sglang_versions import is_release

# SGLang's modules import each other in cycles, so the order of imports matters.
FIRST_IMPORT = "sglang.srt.server_args"


def install_in_http_process() -> None:
    importlib.import_module(FIRST_IMPORT)
    compact_replies.install()


def install_in_worker() -> None:
    importlib.import_module(FIRST_IMPORT)
    fast_sampler.install(sampling.draw, trial=trials.sampler_passes)
    fast_decode.install(trial=trials.decode_attention_passes)
    fused_layers.install(trial=trials.fused_layers_pass)

    bucket_cache.install()
    version = importlib.metadata.version("sglang")
    if is_release(version, quiet_steps.VERSION):
        quiet_steps.install()
    if is_release(version, multi_step.VERSION):
        import_hooks.after_import("sglang.srt.managers.scheduler", multi_step.patch_scheduler)


if __name__ == "__mp_main__":  # in each worker that SGLang spawns
    launch.install()
    install_in_worker()
elif __name__ == "__main__":
    launch.install()
    install_in_http_process()
    runpy.run_module("sglang.launch_server", run_name="__main__")
