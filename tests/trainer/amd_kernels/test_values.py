"""Each kernel matches its plain version: on a GPU if there is one, else in the interpreter."""

import os
import subprocess
import sys

import pytest
import torch

from rocm_rl.trainer.kernels import flash, packed_attention
from tests.trainer.amd_kernels import exact_fp8
from tests.trainer.amd_kernels.cases import CASES, fp8_cases

GPU, INTERPRETED = torch.cuda.is_available(), os.environ.get("TRITON_INTERPRET") == "1"
BOUNDS = {torch.float32: 1e-5, **({torch.bfloat16: 1e-2} if GPU else {})}
IS_GFX942 = GPU and "gfx942" in getattr(torch.cuda.get_device_properties(0), "gcnArchName", "")
E4M3 = torch.float8_e4m3fnuz if IS_GFX942 else torch.float8_e4m3fn
FP8_CASES = fp8_cases(E4M3)
if INTERPRETED:
    exact_fp8.install()
    FP8_CASES += [case for case in fp8_cases(torch.float8_e4m3fnuz)[1:] if case not in FP8_CASES]

if GPU or INTERPRETED:

    @pytest.mark.parametrize("dtype", BOUNDS)
    @pytest.mark.parametrize(("case", "size"), CASES + FP8_CASES)
    def test_matches_its_plain_version(case, size, dtype, monkeypatch):
        # With so few programs, each one loops.
        monkeypatch.setattr("rocm_rl.trainer.kernels.qkv.BACKWARD_PROGRAMS", 2)
        torch.manual_seed(0)
        for fused, plain in zip(*case("cuda" if GPU else "cpu", dtype, size), strict=True):
            assert (fused.float() - plain.float()).norm() < BOUNDS[dtype] * plain.float().norm()
else:

    def test_in_the_interpreter():
        """Triton reads the variable on import, so this file runs again in a new process."""
        subprocess.run(
            [sys.executable, "-m", "pytest", "-q", __file__],
            env=os.environ | {"TRITON_INTERPRET": "1"},
            check=True,
        )


@pytest.mark.skipif(not GPU, reason="the trial needs a GPU")
@pytest.mark.parametrize(
    ("backend", "kernel"),
    [("triton", flash.FlashAttention.apply), ("torch", packed_attention.torch_flash)],
)
def test_packed_attention_is_correct_and_a_leak_between_sequences_would_show(backend, kernel):
    def leaky(q, k, v, cu_seqlens, max_seqlen, scale, links):
        return kernel(q, k, v, cu_seqlens[::3].clone(), len(q), scale, links)

    q, k = (torch.empty(1, heads, 128, dtype=torch.bfloat16) for heads in (16, 8))
    assert packed_attention.select_attention_kernel(backend, q, k) == kernel
    assert not packed_attention.is_correct(leaky, 16, 8, 128, torch.bfloat16)


@pytest.mark.skipif(not GPU, reason="the trial needs a GPU")
def test_prompts_are_shared_and_a_kernel_that_forgot_them_would_show():
    def forgetful(q, k, v, cu_seqlens, max_seqlen, scale, links):
        return flash.FlashAttention.apply(q, k, v, cu_seqlens, max_seqlen, scale, None)

    assert packed_attention.can_share_prompts("triton", 16, 8, 128, torch.bfloat16)
    assert not packed_attention.can_share_prompts("torch", 16, 8, 128, torch.bfloat16)
    assert not packed_attention.is_correct(forgetful, 16, 8, 128, torch.bfloat16, shared=True)


@pytest.mark.skipif(not GPU, reason="the trial needs a GPU")
def test_a_kernel_that_is_wrong_only_on_long_sequences_would_show():
    def short_sighted(q, k, v, cu_seqlens, max_seqlen, scale, links):
        return flash.FlashAttention.apply(
            q, k, v, cu_seqlens, max_seqlen, scale if max_seqlen < 1000 else 1.0, links
        )

    assert not packed_attention.is_correct(short_sighted, 16, 8, 128, torch.bfloat16)
