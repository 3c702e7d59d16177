"""SGLang with our faster parts in it, for --fast-engine: `python -m rocm_rl.engine.fast_server SERVER_FLAGS`."""

import importlib.metadata
import runpy

from torch import Tensor

from rocm_rl.compat import sglang_hooks, sglang_quiet_steps
from rocm_rl.config.sglang_versions import is_release
from rocm_rl.engine.kernels import decode, sampling


def _sample(logits: Tensor, temperatures: Tensor) -> tuple[Tensor, Tensor]:
    return sampling.sample(logits, temperatures, sampling.noise_for(logits))


def install() -> None:
    importlib.import_module("sglang.srt.server_args")  # first, as SGLang's modules import each other in circles
    sglang_hooks.replace_sampler(_sample)
    sglang_hooks.replace_decode_attention(decode.attend, decode.suits)
    sglang_hooks.keep_bucket_views()
    if is_release(importlib.metadata.version("sglang"), sglang_quiet_steps.VERSION):
        sglang_quiet_steps.install()


if __name__ == "__mp_main__":  # in each worker that SGLang spawns
    install()
elif __name__ == "__main__":
    runpy.run_module("sglang.launch_server", run_name="__main__")
