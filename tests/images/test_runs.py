"""Whole jobs with images, on the Qwen3.5 miniature and on SmolVLM."""

import re

import pytest

from examples.images import colours
from tests import jobs
from tests.images.test_rows import write_rows

pytestmark = pytest.mark.slow

TOOL = '''
from PIL import Image


def screenshot():
    """Look at the screen."""
    return ["The screen:", Image.effect_noise((120, 80), 60)]
'''


def rehearse(folder, flags, status=0):
    rows = write_rows(folder, {"prompt": "Replaced by the miniature's own"})
    flags = f"--rehearse --use-images --prompt-data {rows} --num-rollout 2 {flags}"
    return jobs.train(folder / "run", flags, model=jobs.QWEN35, status=status)


def test_a_trained_tower_passes_the_self_test_and_resumes(tmp_path):
    saving = f"--save {tmp_path}/saved --load {tmp_path}/saved"
    job = rehearse(tmp_path, f"--train-vision-tower --self-test --ci-test {saving}")
    for side in ("engine", "trainer"):
        for moment in ("before_push", "after_push"):
            check = job.checks[f"self_test/{side}_images_{moment}"]
            print(check["name"], check["value"])
            assert check["value"] < 1e-4
    assert max(job.series("train/train_rollout_logprob_abs_diff")) < 1e-4
    assert min(job.series("rollout/raw_reward")) > 0
    assert re.search('<img src="data:image/jpeg', (job.folder / "report.html").read_text())

    frozen = rehearse(tmp_path, f"--num-rollout 3 {saving}", status=2)
    assert "resumes only with --train-vision-tower" in frozen.result["error"]


def test_episodes_whose_tool_returns_an_image(tmp_path):
    (tmp_path / "tool.py").write_text(TOOL)
    job = rehearse(tmp_path, f"--tools {tmp_path}/tool.py:screenshot --max-turns 2 --ci-test")
    assert min(job.series("rollout/turns")) > 1
    assert job.checks["sampled_tokens"]["status"] == "passed"
    assert max(job.series("train/train_rollout_logprob_abs_diff")) < 1e-4
    assert "An image in a reply" in (job.folder / "report.html").read_text()


def test_sft_on_rows_with_images(tmp_path):
    job = rehearse(tmp_path, "--loss-type sft_loss --num-rollout 4")
    losses = job.series("train/loss")
    assert losses[-1] < losses[0]


@pytest.mark.parametrize("shuffle_images", [False, True])
def test_smolvlm_learns_only_if_the_images_hold_the_answer(shuffle_images, tmp_path):
    before, after = colours.train(tmp_path, [], shuffle_images)
    if shuffle_images:
        assert abs(after) < 0.2
    else:
        assert after > before + 0.25
