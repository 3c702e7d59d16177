"""The streaming loops on real SGLang: across weight updates, an engine's death and a resume."""

import json
import signal

import numpy as np
import pytest

from rocm_rl.rollout.snapshot import read_snapshot
from rocm_rl.trainer.checkpoint import store
from tests import jobs
from tests.run.chaos.running import running

BOUND, ROLLOUTS, GROUPS = 2, 8, 2
# So hot that lengths are very uneven. The reward is arbitrary, and so mixed.
HOT = f"--rollout-temperature 3 --max-staleness {BOUND}"
HOT += " --custom-rm-path rocm_rl.qualify.self_test.job.reward"
MOE = f"--hf-checkpoint {jobs.GLM47} --use-rollout-routing-replay"
MASKED = "--mask-offpolicy-in-partial-rollout"
IN_PLACE = "--partial-rollout --colocate --no-offload-rollout --pause-generation-mode in_place"
LOOPS = [
    pytest.param("--fully-async", id="fully-async"),
    pytest.param(f"--partial-rollout --colocate {MOE}", id="partial-moe", marks=pytest.mark.slow),
    pytest.param(IN_PLACE, id="in-place", marks=pytest.mark.slow),
    pytest.param(
        f"--fully-async {MOE} {MASKED} --enable-mtp-training",
        id="masked-moe",
        marks=pytest.mark.slow,
    ),
]


def saved_samples(folder, name):
    return [
        json.loads(line) for line in (folder / f"samples/{name}.jsonl").read_text().splitlines()
    ]


class Scenario:
    """A job is killed outright. A second resumes it, and loses its engine on the way."""

    def __init__(self, folder, loop):
        self.loop, saves = loop, folder / "saves"
        flags = f"{loop} {HOT} --num-rollout {ROLLOUTS} --save {saves} --load {saves}"
        flags += " --save-interval 1 --save-samples"
        # Generation must be slower than training, so that weight updates interrupt it.
        flags += " --sglang-max-running-requests 4"
        flags += " --eval-interval 4 --skip-eval-before-train --eval-prompt-data sums sums"
        with running(folder / "first", flags) as job:
            job.until('"weights/step": 2')
            job.process.send_signal(signal.SIGKILL)
        checkpoint = store.find(saves)
        manifest = store.verify(checkpoint)
        self.saved = read_snapshot(checkpoint, manifest.prompts_used)
        self.resumed_at = manifest.iteration + 1
        with running(folder / "second", flags) as job:
            job.until('"weights/step": 5')
            job.actor("engine-0").children()[0].kill()
            self.run = job.finish()
        self.end = read_snapshot(store.find(saves), store.verify(store.find(saves)).prompts_used)
        parts = ["first"] * self.resumed_at + ["second"] * (ROLLOUTS - self.resumed_at)
        self.rollouts = [saved_samples(folder / part, number) for number, part in enumerate(parts)]
        self.samples = [sample for samples in self.rollouts for sample in samples]


@pytest.fixture(scope="module", params=LOOPS)
def scenario(request, tmp_path_factory):
    return Scenario(tmp_path_factory.mktemp("scenario"), request.param)


def test_responses_continue_across_a_weight_update(scenario):
    continued = [sample for sample in scenario.samples if len(set(sample["weight_versions"])) > 1]
    assert continued
    for sample in continued:
        versions = sample["weight_versions"]
        assert versions == sorted(versions)
        assert len(versions) == len(sample["rollout_log_probs"]) <= 160
        assert sample["loss_mask"] == [
            int(MASKED not in scenario.loop or one == versions[-1]) for one in versions
        ]


def test_no_token_is_older_than_the_bound(scenario):
    ages = [
        number - min(sample["weight_versions"])
        for number, samples in enumerate(scenario.rollouts)
        for sample in samples
    ]
    assert min(ages) >= 0
    assert 1 <= max(ages) <= BOUND
    assert max(scenario.run.series("rollout/staleness")) <= BOUND


def test_no_prompt_is_lost_or_trained_twice(scenario):
    trained = [
        index
        for samples in scenario.rollouts
        for index in {sample["group_index"] for sample in samples}
    ]
    held = [entry.index for entry in scenario.end.entries]
    assert len(trained) == ROLLOUTS * GROUPS
    assert sorted(trained + held) == list(range(scenario.end.cursor.position))
    assert scenario.run.result["engine_restarts"] == 1


def test_the_saved_tokens_are_trained_after_the_resume(scenario):
    begun = [
        (entry.index, one.tokens)
        for entry in scenario.saved.entries
        for one in entry.samples
        if one.response_length
    ]
    assert scenario.saved.entries
    for index, tokens in begun:
        assert any(
            one["group_index"] == index and one["tokens"][: len(tokens)] == tokens
            for one in scenario.samples
        )


def test_tokens_after_a_weight_update_see_no_prefix_of_the_old_weights(scenario):
    """The trainer scores the tokens of the current weights as the engine did."""
    assert scenario.run.checks["log_prob_gap_after_push"]["value"] < 1e-3
    assert scenario.run.checks.get("log_prob_gap", {"value": 0})["value"] < 1e-3
    assert not any(scenario.run.series("train/routing_mismatch"))


def test_evaluation_and_idle_times_are_recorded(scenario):
    assert {
        version
        for one in saved_samples(scenario.run.folder, "eval-sums-7")
        for version in one["weight_versions"]
    } == {8}
    step, engines, trainer = (
        np.array(scenario.run.series(f"perf/{name}_time"))
        for name in ("step", "engine_idle", "trainer_idle")
    )
    assert (engines > 0).all()
    assert (engines <= step + 0.01).all()
    assert (trainer < step).all()
