"""The Triton kernels' values, and the trials of torch's attention."""

import subprocess
import sys

import torch

from rocm_rl.trainer.kernels.causal import lower_right_is_sound
from tests import jobs


def test_values():
    subprocess.run([sys.executable, "-m", "pytest", "-q", "tests/kernels/test_values.py"], cwd=jobs.ROOT, check=True)


def test_the_mask_of_context_parallelism_is_aligned_with_the_last_key():
    assert lower_right_is_sound(128, 128, torch.bfloat16, torch.device("cuda"))
