"""SGLang with our kernels in it: `python -m rocm_rl.engine.fused_server SERVER_FLAGS`.

They go in on import, since that is all that SGLang's spawned workers run of this module.
"""

import importlib
import runpy

from rocm_rl.compat import sglang_hooks
from rocm_rl.engine.kernels import decode, sampling

importlib.import_module("sglang.srt.server_args")  # first, as SGLang's modules import each other in circles
sglang_hooks.replace_sampler(
    lambda logits, temperatures: sampling.sample(logits, temperatures, sampling.noise_for(logits))
)
sglang_hooks.replace_decode_attention(decode.attend, decode.suits)

if __name__ == "__main__":
    runpy.run_module("sglang.launch_server", run_name="__main__")
