"""The fast server on a CPU, in Triton's interpreter. Each kernel prints its name when called."""

import importlib
import itertools
import os
from dataclasses import replace

from rocm_rl.engine import fast_server, trials
from rocm_rl.engine.compat import cpu as sglang_cpu
from rocm_rl.engine.compat import fp8_linears, graphs, multi_step
from rocm_rl.engine.compat.expert_copies import CachedBucket
from rocm_rl.engine.kernels import decode, fp8_projections, projections, rotary, sampling
from rocm_rl.rocm.sglang_versions import TOKENS_VARIABLE
from tests.trainer.amd_kernels import exact_fp8


def _announced(kernel):
    def call(*args, **options):
        print("called", kernel.__name__, flush=True)
        return kernel(*args, **options)

    return call


def _wiped_and_loaded_again(bucket, model, expert_map):
    """Force a replay of SGLang's copies. A bucket sent by value has a new buffer each time."""
    load_into(bucket, model, expert_map)
    if bucket._copies:
        print("repeated", len(bucket._copies.targets), "copies", flush=True)
        for target in bucket._copies.targets:
            target.zero_()
        load_into(bucket, model, expert_map)


load_into, CachedBucket.load_into = CachedBucket.load_into, _wiped_and_loaded_again
sglang_cpu.install_hooks()
sglang_cpu.allow_imports()
exact_fp8.install()
# An older SGLang registers models that transformers now has.
importlib.import_module("transformers").AutoConfig.register = lambda *args, **kwargs: None
sampling.draw, decode.attend, decode.is_supported = (
    _announced(sampling.draw),
    _announced(decode.attend),
    lambda *_: True,
)
# The interpreter is slow at these, and test_values.py checks them.
projections.norm_project = _announced(projections.plain_norm_project)
projections.norm_project_gated = projections.plain_norm_project_gated
projections.add_projection = projections.plain_add_projection
fp8_projections.project_gated = _announced(fp8_projections.project_gated)
rotary.rotate_and_store = _announced(rotary.rotate_and_store)
decode.compute_units = lambda device: 1
graphs.is_preparing_graphs = lambda: True
projections.MAX_TOKENS = 1  # so that a batch of two has many tokens
multi_step.StepClock.steps_in_burst = lambda clock: 3
# The interpreter's speed says nothing. Our kernels are timed last, so with these times they win.
times = (0.5**count for count in itertools.count())
trials.measure_seconds = lambda work, in_graph=False: next(times)
os.environ[TOKENS_VARIABLE] = "16"
if os.environ.get("WRONG_KERNELS"):
    sample, attend = sampling.sample, decode.attend
    sampling.sample = lambda logits, temperatures, noise: sample(logits, 2 * temperatures, noise)
    decode.attend = lambda *args: attend(*args[:-1], 2 * args[-1])
    rotate = rotary.rotate_and_store
    rotary.rotate_and_store = lambda qkv, norms, cos_sin, positions, **more: rotate(
        qkv, norms, cos_sin, positions + 1, **more
    )
if os.environ.get("SHUFFLED_FP8"):  # as if SGLang had shuffled them without a sign
    weight_of = fp8_linears.weight_of
    fp8_linears.weight_of = lambda linear: replace(weight_of(linear), values=linear.weight.flip(0))
fast_server.install_in_http_process()
fast_server.install_in_worker()  # on a CPU, workers are forked
sglang_cpu.serve()
