"""Values and gradients against the plain versions: on a GPU where there is one, else in Triton's interpreter."""

import os
import subprocess
import sys

import pytest
import torch

from rocm_rl.trainer.kernels import packed_attention
from tests.kernels.cases import CASES

GPU, INTERPRETED = torch.cuda.is_available(), os.environ.get("TRITON_INTERPRET") == "1"
BOUNDS = {torch.float32: 1e-5, **({torch.bfloat16: 1e-2} if GPU else {})}

if GPU or INTERPRETED:

    @pytest.mark.parametrize("dtype", BOUNDS)
    @pytest.mark.parametrize(("case", "size"), CASES)
    def test_matches_its_plain_version(case, size, dtype, monkeypatch):
        monkeypatch.setattr("rocm_rl.trainer.kernels.qkv.BACKWARD_PROGRAMS", 2)  # so that a program loops
        torch.manual_seed(0)
        for fused, plain in zip(*case("cuda" if GPU else "cpu", dtype, size), strict=True):
            assert (fused.float() - plain.float()).norm() < BOUNDS[dtype] * plain.float().norm()
else:

    def test_in_the_interpreter():
        """Triton must be told before it is imported, so this file runs again in a process of its own."""
        subprocess.run(
            [sys.executable, "-m", "pytest", "-q", __file__], env=os.environ | {"TRITON_INTERPRET": "1"}, check=True
        )


@pytest.mark.skipif(not GPU, reason="torch's flash kernel needs a GPU")
def test_packed_attention_is_sound_and_a_leak_between_sequences_would_show(monkeypatch):
    assert packed_attention.is_sound(16, 8, 128, torch.bfloat16)
    real = packed_attention.packed_attention
    monkeypatch.setattr(
        packed_attention, "packed_attention", lambda q, k, v, edges, *_: real(q, k, v, edges[::2].clone(), 200, None)
    )
    assert not packed_attention.is_sound(16, 4, 128, torch.bfloat16)
