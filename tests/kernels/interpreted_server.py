"""The fast server on a CPU, in Triton's interpreter. Each kernel prints its name when SGLang calls it."""

import importlib

from rocm_rl.compat import sglang_cpu
from rocm_rl.engine import fast_server
from rocm_rl.engine.kernels import decode, sampling


def _announced(kernel):
    def call(*args):
        print("called", kernel.__name__, flush=True)
        return kernel(*args)

    return call


sglang_cpu.allow_imports()
# An older SGLang registers models that transformers now has.
importlib.import_module("transformers").AutoConfig.register = lambda *args, **kwargs: None
sampling.sample, decode.attend, decode.suits = _announced(sampling.sample), _announced(decode.attend), lambda *_: True
fast_server.install_in_http_process()
fast_server.install_in_worker()  # on a CPU, workers are forked
sglang_cpu.main()
