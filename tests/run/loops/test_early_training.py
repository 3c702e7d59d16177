"""A real run trains before its rollouts end, and logs what a plain run on its samples logs.

With gradients accumulated, it loses its engine in the second rollout, and is stopped in the third.
"""

import os
import shlex
import signal
import subprocess
import sys
import time

import pytest

from rocm_rl.trainer.checkpoint import store
from tests import jobs
from tests.run.chaos.running import Running
from tests.run.loops import gates

pytestmark = pytest.mark.slow

FLAGS = f"""
    --apply-chat-template --actor-num-gpus-per-node 2 --engine transformers --lr 2e-4
    --rollout-batch-size {gates.GROUPS} --n-samples-per-prompt 4 --rollout-max-response-len 24
    --calculate-per-token-loss --use-kl-loss --kl-loss-coef 0.1
    --custom-algorithm-path {gates.__file__}:Announcing --max-failure-rate 0.5
"""
GATED = f"""
    --train-during-rollout --num-rollout 3
    --custom-rollout-path {gates.__file__}:rollout --custom-rm-path {gates.__file__}:reward
"""


def wait_for_a_chunk(job, folder, rollout_id):
    """Let all groups but one finish, and wait until the trainer works on them."""
    job.until(f'"weights/step": {rollout_id}')
    (folder / "trained").unlink(missing_ok=True)
    (folder / f"start-{rollout_id}").touch()
    deadline = time.monotonic() + 60
    while not (folder / "trained").exists():
        assert time.monotonic() < deadline, "nothing was trained before the rollout's end"
        assert job.process.poll() is None, "the job ended early"
        time.sleep(0.02)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("early")
    model = jobs.miniature("qwen3")
    flags = f"{FLAGS} --prompt-data {model}/prompts.jsonl"
    dumps = f"{folder}/dumps/{{rollout_id}}.pt"
    argv = shlex.split(f"{jobs.JOB} {flags} {GATED} --save-debug-rollout-data {dumps}")
    command = [sys.executable, "-m", "rocm_rl", "train", "--hf-checkpoint", model, *argv]
    env = os.environ | {"GATES": str(folder)}

    with subprocess.Popen([*command, "--run-dir", folder / "early"], env=env) as process:
        job = Running(folder / "early", process)
        try:
            wait_for_a_chunk(job, folder, 0)
            (folder / "end-0").touch()
            wait_for_a_chunk(job, folder, 1)
            job.actor("engine-0").kill()
            (folder / "end-1").touch()
            wait_for_a_chunk(job, folder, 2)
            process.terminate()
            early = job.finish(128 + signal.SIGTERM)
        finally:
            process.send_signal(signal.SIGINT)

    replay = f"{flags} --load-debug-rollout-data {dumps} --num-rollout 2 --no-save --no-use-tis"
    plain = jobs.train(folder / "plain", replay, model, prefix=("env", f"GATES={folder}"))
    return early, plain


def test_every_metric_is_the_plain_loops(runs):
    early, plain = runs
    names = {name for row in plain.rows for name in row if name.startswith("train/")}
    names |= {"rollout/log_probs", "rollout/ref_log_probs", "rollout/entropy", "rollout/returns"}
    assert min(plain.series("train/grad_norm")) > 1e-3
    for name in names:
        assert early.series(name) == pytest.approx(plain.series(name), rel=1e-3, abs=1e-5), name


def test_the_times_say_what_overlapped(runs):
    early, _ = runs
    rows = [row for row in early.rows if "perf/step_time" in row]
    assert len(rows) == 2
    for row in rows:
        assert 0 < row["perf/early_train_time"] < row["perf/train_time"]
        assert row["perf/train_time"] + row["perf/trainer_idle_time"] < row["perf/step_time"]


def test_a_stop_saves_the_last_whole_rollout(runs):
    early, _ = runs
    assert early.result["engine_restarts"] == 1
    manifest = store.verify(store.find(early.folder / "checkpoints"))
    assert manifest.iteration == 1
    assert manifest.prompts_used == 2 * gates.GROUPS
