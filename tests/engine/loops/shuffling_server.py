"""A server imports this to take SGLang's AITER branches on a CPU, with a stand-in for the shuffle.

The stand-in moves each row along by one place, and the forward pass moves it back by one. So the
model is right only if its weights were shuffled exactly once.
"""

import os
from types import SimpleNamespace

import torch

from rocm_rl.cluster.compat import import_hooks
from rocm_rl.engine.compat import cpu_fp8, fp8_updates
from rocm_rl.models.fp8_tensors import dequantize
from rocm_rl.rocm.sglang_versions import FP8_VARIABLE


def rolled(weight, places):
    return weight.data.view(torch.uint8).roll(places, dims=-1).view(weight.dtype)


def take_aiter_branches(fp8):
    def create_moe_runner(method, layer, config):
        method.moe_runner_config = config
        method.runner = SimpleNamespace(runner_backend=fp8.MoeRunnerBackend.AITER)

    def gemm():
        """Only its identity counts."""

    fp8._use_aiter = True
    fp8.shuffle_weight = lambda weight, layout: rolled(weight, 1)
    fp8.Fp8MoEMethod.create_moe_runner = create_moe_runner
    # On gfx950, dense weights are shuffled too.
    fp8._use_aiter_bpreshuffle_gfx95 = True
    fp8.aiter_w8a8_block_fp8_linear = gemm
    fp8.dispatch_w8a8_block_fp8_linear = lambda *args, **kwargs: gemm
    fp8.use_aiter_triton_gemm_w8a8_tuned_gfx950 = lambda rows, columns: False
    fp8.dense_mxscale_wanted = lambda rows, columns: False


cpu_fp8.dequantize = lambda weight, scales: dequantize(rolled(weight, -1), scales)
import_hooks.after_import(fp8_updates.FP8_MODULE, take_aiter_branches)

if not os.environ.get(FP8_VARIABLE):  # SGLang loads in its own way, and still reports on its bytes
    for module in fp8_updates.CHECKER_MODULES:
        import_hooks.after_import(module, fp8_updates._checksum_bytes)
