"""Images on a GPU. `test_suites.py` has the vision suite."""

import os
import shlex
import signal

import numpy as np
import pytest
import torch

from rocm_rl.engine.sglang import SglangEngine
from rocm_rl.plan.build import make_plan
from tests import jobs
from tests.gpu.running import FOLDER, PORTABLE, run
from tests.images import vision_models
from tests.images.test_engines import Comparison
from tests.images.test_runs import check_colours


def test_the_self_test_with_a_trained_tower():
    flags = f"--hf-checkpoint {jobs.QWEN35} --use-images --train-vision-tower"
    job = run("train", "self-test-images", f"{flags} --self-test --colocate --num-rollout 1")
    for side in ("engine", "trainer"):
        for moment in ("before_push", "after_push"):
            assert job.checks[f"self_test/{side}_images_{moment}"]["status"] == "passed"


def test_sglang_uses_an_images_rows_and_columns(host, tmp_path):
    """On NVIDIA, SGLang 0.5.17 gives all of an image's tokens one position, unless we patch it."""
    folder = vision_models.qwen3_5(tmp_path / "model", head_dim=256, linear_head_dim=128)
    flags = f"{jobs.JOB} --rehearse --debug-rollout-only --use-images {PORTABLE}"
    [plan] = make_plan(["--hf-checkpoint", jobs.QWEN35, *shlex.split(flags)], host).runs
    with pytest.MonkeyPatch.context() as patch:
        for name, value in (plan.env | plan.engine.env[0]).items():
            patch.setenv(name, value)
        engine = SglangEngine(plan, folder, seed=0, scratch=tmp_path)
    try:
        comparison = Comparison(engine, folder)
        pictures = [vision_models.noise(160, 48), vision_models.noise(40, 120, seed=1)]
        request = comparison.request(pictures)
        completions = comparison.generate([request] * 8)
    finally:
        os.killpg(engine.server.process.pid, signal.SIGKILL)  # it leads its own process group

    def mean_gap():
        return np.mean([comparison.gap(request, one, pictures) for one in completions])

    def only_times(rotary, inputs):
        hidden, positions = inputs
        return hidden, positions[:1].expand_as(positions)

    with torch.no_grad():
        gap = mean_gap()
        rotary = comparison.reference.model.get_decoder().rotary_emb
        rotary.register_forward_pre_hook(only_times)
        gap_to_fault = mean_gap()
    print(f"gap to transformers: {gap:.4f}; to one without rows and columns: {gap_to_fault:.4f}")
    assert gap < gap_to_fault / 2


@pytest.mark.slow
@pytest.mark.parametrize("shuffle_images", [False, True])
def test_smolvlm_learns_only_if_the_images_hold_the_answer(shuffle_images):
    """SMOLVLM names a folder with the model, on a host that cannot download it."""
    flags = "--num-rollout 12 --eval-interval 12 --rollout-batch-size 8 --colocate --skip-self-test"
    if "SMOLVLM" in os.environ:
        flags += f" --hf-checkpoint {os.environ['SMOLVLM']}"
    folder = FOLDER / ("colours-shuffled" if shuffle_images else "colours")
    check_colours(folder, flags, shuffle_images)
