"""Whole jobs with images, on the Qwen3.5 miniature and on SmolVLM."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from rocm_rl.models.vision.processor import ImageProcessor
from rocm_rl.trainer.weights.hf_folder import HfFolder
from tests import jobs
from tests.images.test_rows import write_rows

pytestmark = pytest.mark.slow

TOOL = '''
from PIL import Image


def screenshot():
    """Look at the screen."""
    return ["The screen:", Image.effect_noise((120, 80), 60)]
'''


def rehearse(folder, flags, model=jobs.QWEN35):
    rows = write_rows(folder, {"prompt": "Replaced by the miniature's own"})
    flags = f"--rehearse --use-images --prompt-data {rows} --num-rollout 2 {flags}"
    return jobs.train(folder / "run", flags, model=model)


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

    with pytest.raises(AssertionError, match="resumes only with --train-vision-tower"):
        rehearse(tmp_path, f"--num-rollout 3 {saving}")
    exporting = f"--save-hf {tmp_path}/export"
    resumed = rehearse(tmp_path, f"--train-vision-tower --num-rollout 3 {saving} {exporting}")
    assert resumed.series("rollout/step")[-1] == 2
    assert resumed.series("train/train_rollout_logprob_abs_diff")[-1] < 1e-4

    plan = json.loads((resumed.folder / "plan.json").read_text())
    start = HfFolder(Path(plan["runs"][0]["settings"]["model"]["hf_checkpoint"]))
    name = "model.visual.patch_embed.proj.weight"
    assert not HfFolder(tmp_path / "export")[name].equal(start[name])
    ImageProcessor(tmp_path / "export")


def test_qwen3_vl_with_a_frozen_tower_in_a_streaming_loop(model_folder, tmp_path):
    flags = "--partial-rollout --num-rollout 3 --use-dynamic-batch-size --self-test"
    job = rehearse(tmp_path, flags, model=model_folder("qwen3_vl"))
    assert job.result["engine"] == "sglang"
    assert job.checks["self_test/engine_images_after_push"]["value"] < 1e-4
    assert job.series("train/train_rollout_logprob_abs_diff")[0] < 1e-4


def test_episodes_whose_tool_returns_an_image(tmp_path):
    (tmp_path / "tool.py").write_text(TOOL)
    job = rehearse(tmp_path, f"--tools {tmp_path}/tool.py:screenshot --max-turns 2 --ci-test")
    assert min(job.series("rollout/turns")) > 1
    assert job.checks["sampled_tokens"]["status"] == "passed"
    assert max(job.series("train/train_rollout_logprob_abs_diff")) < 1e-4
    assert "An image in a reply" in (job.folder / "report.html").read_text()


def test_sft_on_rows_with_images(tmp_path):
    job = rehearse(tmp_path, "--loss-type sft_loss --n-samples-per-prompt 1 --num-rollout 4")
    losses = job.series("train/loss")
    assert losses[-1] < losses[0]


def check_colours(folder, flags, shuffle_images):
    """Run the example with SmolVLM, and judge its rewards before and after training."""
    command = [sys.executable, jobs.ROOT / "examples/images/colours.py", folder, *flags.split()]
    if shuffle_images:
        command.append("--shuffle-images")
    done = subprocess.run(command, capture_output=True, text=True)
    print(done.stdout, done.stderr)
    assert done.returncode == 0
    before, *_, after = jobs.Finished(folder / "run").series("eval/colours")
    assert before < 0.4
    if shuffle_images:
        assert abs(after) < 0.4  # a dozen pictures leave this much to chance
    else:
        assert after > 0.8


@pytest.mark.parametrize("shuffle_images", [False, True])
def test_smolvlm_learns_only_if_the_images_hold_the_answer(shuffle_images, tmp_path):
    check_colours(tmp_path, "--dtype bf16", shuffle_images)
