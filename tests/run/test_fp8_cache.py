"""An FP8 KV cache in the plan, in the limit on the log-prob gap, and in a rehearsal."""

from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from rocm_rl.engine.compat import cpu_fp8_cache
from rocm_rl.run.checks.gap_watch import GapWatch
from tests import jobs

E4M3 = "--sglang-kv-cache-dtype fp8_e4m3"
E5M2 = "--sglang-kv-cache-dtype fp8_e5m2"


def run_of(flags, target="mi300x"):
    return jobs.plan(flags, target).runs[0]


def test_twice_as_many_requests_fit():
    long = "--rollout-max-response-len 32000 --sglang-mem-fraction-static 0.5"
    in_bf16 = run_of(long).memory.requests_that_fit
    assert run_of(f"{long} {E4M3}").memory.requests_that_fit == pytest.approx(2 * in_bf16, abs=1)


@pytest.mark.parametrize(
    ("flags", "normal", "high"), [("", 0.02, 0.05), (E4M3, 0.05, 0.2), (E5M2, 0.2, 0.3)]
)
def test_the_limit_on_the_gap_grows_with_the_caches_rounding(flags, normal, high):
    watch = GapWatch(run_of(flags))
    assert not watch.warnings(normal, stale=False, measure_rounding=lambda: 0)
    assert watch.warnings(high, stale=False, measure_rounding=lambda: 0)


def test_a_cpu_rehearses_an_fp8_cache_and_leaves_out_other_types():
    assert run_of(f"--rehearse {E5M2}", "cpu").engine.fp8_cache == "fp8_e5m2"
    in_fp4 = run_of("--rehearse --sglang-kv-cache-dtype nvfp4", "cpu")
    assert "--kv-cache-dtype" not in in_fp4.engine.args


class LikeTorch29(TorchDispatchMode):
    """The Docker image's torch cannot index an FP8 tensor on a CPU."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator == torch.ops.aten.index.Tensor:
            assert args[0].dtype != torch.float8_e4m3fn
        return operator(*args, **(kwargs or {}))


def test_a_cpu_reads_the_cache_without_indexing_fp8():
    class Backend:
        def _run_sdpa_forward_extend(self, query, output, keys, values, slots):
            return keys[slots].float(), values[slots].float()

        _run_sdpa_forward_decode = _run_sdpa_forward_extend

    cpu_fp8_cache._index_caches_as_bytes(SimpleNamespace(TorchNativeAttnBackend=Backend))
    cache = torch.arange(8.0).view(4, 2).to(torch.float8_e4m3fn)
    for attend in (Backend()._run_sdpa_forward_extend, Backend()._run_sdpa_forward_decode):
        with LikeTorch29():
            keys, values = attend(None, None, cache, cache[:, :1], torch.tensor([3, 0]))
        assert keys.tolist() == [[6, 7], [0, 1]]
        assert values.tolist() == [[6], [0]]


@pytest.mark.slow
@pytest.mark.parametrize("flags", [E4M3, E5M2], ids=["e4m3", "e5m2"])
def test_the_self_test_allows_for_its_rounding(tmp_path, flags):
    run = jobs.train(tmp_path, f"--rehearse --self-test --num-rollout 1 {flags}")
    decode = run.checks["self_test/decode_after_push"]
    assert decode["status"] == "passed"
    assert decode["value"] > 1e-4  # so the cache was rounded
    assert run.checks["self_test/trainer_after_push"]["value"] < 1e-4


@pytest.mark.slow
def test_the_self_test_still_finds_a_wrong_engine(tmp_path):
    flags = f"--rehearse --self-test {E4M3} --plant-fault engine-rope"
    assert "The engine is off (rope base)" in jobs.train(tmp_path, flags, status=1).result["error"]
