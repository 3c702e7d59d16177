"""Each example on real SGLang and Megatron, in another of the loops."""

import asyncio
import html
import runpy

import pytest

import rocm_rl
from tests import jobs
from tests.run.agent_runs.reference import assert_trained_on_sampled_tokens_alone, saved_samples
from tests.run.chaos.running import running

EXAMPLES = jobs.ROOT / "examples/agents"
JOB = "--rehearse --save-samples --num-rollout 2"
EVALUATE = "--eval-interval 2 --skip-eval-before-train --eval-prompt-data sums sums"
TOOL = f"--tools {EXAMPLES}/calculator.py:calculator"
AGENT = f"--custom-agent-function-path {EXAMPLES}/openai_agent.py:agent"
PLUGIN = f"--custom-generate-function-path {EXAMPLES}/slime_plugin.py:generate"
SMALL_POOL = "--sglang-max-total-tokens 1024"  # it leaves admission little room
MARKUP = "</pre><script>alert(1)</script>"


def test_a_tool_fully_async_with_an_evaluation(tmp_path):
    run = jobs.train(tmp_path, f"{JOB} {TOOL} --fully-async {EVALUATE}")
    assert_trained_on_sampled_tokens_alone(run)
    assert min(run.series("rollout/tool_calls") + run.series("eval/sums/tool_calls")) > 0
    replies = [
        message
        for sample in saved_samples(run, 0)
        for message in sample["messages"]
        if message["role"] == "tool"
    ]
    assert {reply["content"] for reply in replies} >= {"1"}


def test_an_agent_in_partial_rollouts_colocated(tmp_path):
    run = jobs.train(
        tmp_path, f"{JOB} {AGENT} --partial-rollout --colocate {EVALUATE} {SMALL_POOL}"
    )
    assert run.series("perf/prefilled_tokens")[0] > 0
    assert_trained_on_sampled_tokens_alone(run)
    assert min(run.series("rollout/turns") + run.series("eval/sums/turns")) > 1.5
    assert run.series("rollout/samples_per_episode") == [1, 1]


def test_a_slime_plugin_with_its_own_advantages(tmp_path):
    (tmp_path / "own.py").write_text(
        "def normalise(args, samples):\n"
        " return [s.reward['acc'] for s in samples], [s.index for s in samples]"
    )
    flags = f"--custom-rm-path {EXAMPLES}/slime_plugin.py:reward"
    flags += f" --custom-reward-post-process-path {tmp_path}/own.py:normalise"
    flags += f" --dump-details {tmp_path}/dump"
    run = jobs.train(tmp_path / "run", f"{JOB} {PLUGIN} {flags} {EVALUATE}")
    assert_trained_on_sampled_tokens_alone(
        run, lambda samples: {sample["index"]: sample["index"] for sample in samples}
    )
    assert run.series("rollout/raw_reward") == run.series("rollout/reward/acc")
    dumped = {str(file.relative_to(tmp_path / "dump")) for file in tmp_path.rglob("*.pt")}
    assert dumped >= {"rollout_data/0.pt", "rollout_data/eval_1.pt", "train_data/1_0.pt"}


def test_an_environment_from_python_whose_report_is_written_as_it_runs(tmp_path):
    """One episode raises and one hangs. The second rollout waits for the page of the first."""
    report = tmp_path / "report.html"
    opened, closed, pages = [], [], []

    class Unreliable(runpy.run_path(str(EXAMPLES / "password.py"))["Password"]):
        async def reset(self, row):
            self.number = len(opened)
            opened.append(self.number)
            while self.number == 16 and not pages:
                await asyncio.sleep(0.2)
                page = report.read_text() if report.exists() else ""
                pages.extend([page] if "</html>" in page else [])
            return await super().reset(row)

        async def step(self, message):
            if self.number == 1:
                raise KeyError("this episode alone")
            await asyncio.sleep(1000 if self.number == 2 else 0)
            step = await super().step(message)
            return rocm_rl.Step(step.messages, self.number % 2, step.done, {MARKUP: 1})

        def close(self):
            closed.append(self.number)

    job = {
        "hf_checkpoint": jobs.QWEN3,
        "prompt_data": [{"word": MARKUP}],
        "rehearse": True,
        "save_samples": True,
    }
    job |= {
        "num_rollout": 2,
        "rollout_batch_size": 2,
        "n_samples_per_prompt": 8,
        "rollout_max_response_len": 12,
    }
    result = rocm_rl.train(
        env=Unreliable, step_timeout=15, actor_num_gpus_per_node=2, run_dir=tmp_path, **job
    )
    assert result.status == "passed", result.error
    run = jobs.Finished(tmp_path)
    assert_trained_on_sampled_tokens_alone(run)
    assert [
        run.series(f"rollout/ended_by/{ending}")[0] for ending in ("done", "error", "timeout")
    ] == [14, 1, 1]
    assert sorted(closed) == opened
    assert "KeyError: 'this episode alone'" in result.warnings[0]
    [page] = pages
    assert "UNFINISHED" in page
    assert "PASSED" in report.read_text()
    assert "<script>" not in page
    assert f"It is {html.escape(MARKUP)}" in page
    assert all(
        text in page
        for text in ('class="text trained"', "Turns in an", "Tool errors", "Reward field: &lt;")
    )


def test_an_injected_re_encoding_fails_its_check(tmp_path):
    run = jobs.train(
        tmp_path, f"{JOB} {TOOL} --engine transformers --plant-fault re-encoded-turns", status=1
    )
    assert run.checks["sampled_tokens"]["status"] == "failed"
    assert not run.series("train/step")


@pytest.mark.slow
@pytest.mark.parametrize("way", [TOOL, PLUGIN], ids=["tool", "plug-in"])
def test_routing_replay_across_turns_weight_updates_and_a_resume(tmp_path, way):
    flags = f"--hf-checkpoint {jobs.GLM47} {way} --use-rollout-routing-replay --partial-rollout"
    flags += f" --colocate --save-samples --save {tmp_path}/saves --load {tmp_path}/saves"
    flags += " --save-interval 1 --num-rollout 5"
    with running(tmp_path / "first", flags) as job:
        job.until('"weights/step": 2')
        job.process.terminate()
        first = job.finish(143)
    with running(tmp_path / "second", flags) as job:
        second = job.finish()
    trained = [
        index
        for run in (first, second)
        for number in run.series("train/step")
        for index in {sample["group_index"] for sample in saved_samples(run, number)}
    ]
    assert len(set(trained)) == len(trained) == 10
    assert set(
        first.series("train/routing_mismatch") + second.series("train/routing_mismatch")
    ) == {0}
    assert min(second.series("rollout/turns")) > 1
