"""SGLang with our kernels in it: `python -m rocm_rl.engine.fused_server SERVER_FLAGS`."""

import importlib
import runpy

from torch import Tensor

from rocm_rl.compat import sglang_hooks
from rocm_rl.engine.kernels import decode, sampling


def _sample(logits: Tensor, temperatures: Tensor) -> tuple[Tensor, Tensor]:
    return sampling.sample(logits, temperatures, sampling.noise_for(logits))


def install() -> None:
    importlib.import_module("sglang.srt.server_args")  # first, as SGLang's modules import each other in circles
    sglang_hooks.replace_sampler(_sample)
    sglang_hooks.replace_decode_attention(decode.attend, decode.suits)


if __name__ == "__mp_main__":  # in each worker that SGLang spawns
    install()
elif __name__ == "__main__":
    runpy.run_module("sglang.launch_server", run_name="__main__")
