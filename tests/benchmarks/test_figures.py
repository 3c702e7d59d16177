"""From steps to figures, to benchmark.json and to the chart."""

import xml.etree.ElementTree as ElementTree
from dataclasses import replace

import pytest

from benchmarks import results
from benchmarks.chart import write_chart
from benchmarks.figures import figures
from benchmarks.job import Job, RequestEnd, Step
from benchmarks.workloads import LEARNING, LONG, SHORT

SETUP = {"host": "a", "gpu": "H200", "extra_flags": []}


def short_step(generation):
    return Step(generation + 0.75, 128 * 256, 0.5, {"generation": generation, "training": 0.5})


def simulated_ends(step):
    """Decode a rollout, in which a step takes 1 ms plus 1 ms for each running request."""
    ends = []
    now = 100.0 * step
    for tokens in range(1, max(LONG.forced_lengths) + 1):
        running = [length for length in LONG.forced_lengths if length >= tokens]
        now += 0.001 * (1 + len(running))
        ends += [RequestEnd(step, tokens, now)] * running.count(tokens)
    return ends


def learning_figures(rewards):
    return figures(LEARNING, [Step(2, 1000, reward) for reward in rewards], [])


def add_run(folder, workload, side, seed, run_figures, setup=SETUP):
    job = Job(folder, workload, side, seed, model=folder, prompts=folder)
    results.add_run(folder / "benchmark.json", job, setup, run_figures)
    return results.load(folder / "benchmark.json")


def test_the_long_workload_has_its_published_lengths():
    assert len(LONG.forced_lengths) == 128
    assert sum(LONG.forced_lengths) == 196_202
    assert max(LONG.forced_lengths) == LONG.max_response_tokens == 8192


def test_figures_are_medians_after_the_warm_up():
    result = figures(SHORT, [short_step(seconds) for seconds in (50, 40, 1, 9, 2)], [])
    assert result["step"] == 2.75
    assert result["phases"] == {"generation": 2, "training": 0.5, "other": 0.25}
    assert result["trained_tokens_per_s"] == 3 * 128 * 256 / 14.25
    assert result["response_length"] == 256


def test_the_tails_decode_step_is_of_one_or_two_requests():
    slow_warm_up = [replace(end, time=end.time * 10) for end in simulated_ends(0)]
    result = figures(LONG, [short_step(1)] * 2, slow_warm_up + simulated_ends(1))
    # The longest responses have 5,890, 6,105 and 8,192 tokens.
    assert result["tail_decode_ms"] == pytest.approx((215 * 3 + 2087 * 2) / 2302)


def test_a_side_with_other_lengths_gets_no_figures():
    *ends, longest = simulated_ends(1)
    with pytest.raises(ValueError, match="step 1 do not have the workload's lengths"):
        figures(LONG, [short_step(1)] * 2, [*ends, replace(longest, tokens=8191)])


def test_the_time_to_the_reward_ends_with_the_first_step_that_reaches_it():
    result = learning_figures([0.4, 0.6, 0.65, 0.6, 0.7])
    assert result["time_to_reward"] == 6
    assert result["steps_to_reward"] == 3


def test_seeds_of_separate_commands_are_merged_and_a_failure_to_learn_counts(tmp_path):
    add_run(tmp_path, LEARNING, "ours", 1, learning_figures([0.7]))
    add_run(tmp_path, LEARNING, "trl", 1, learning_figures([0.1]))
    add_run(tmp_path, LEARNING, "ours", 2, learning_figures([0.1]))
    sides = add_run(tmp_path, LEARNING, "ours", 3, learning_figures([0.1, 0.1, 0.7]))["learning"]
    assert sides["ours"]["time_to_reward"] == 6
    assert sides["trl"]["time_to_reward"] is None


def test_seeds_with_other_flags_are_not_mixed(tmp_path):
    add_run(tmp_path, LEARNING, "ours", 1, learning_figures([0.7]))
    tuned = SETUP | {"extra_flags": ["--lr", "1"]}
    stored = add_run(tmp_path, LEARNING, "ours", 2, learning_figures([0.1, 0.7]), tuned)
    assert list(stored["learning"]["ours"]["seeds"]) == ["2"]


def test_the_chart_names_each_side_and_its_figure(tmp_path):
    add_run(tmp_path, SHORT, "verl", 1, figures(SHORT, [short_step(2)] * 3, []))
    stored = add_run(tmp_path, LEARNING, "trl", 1, learning_figures([0.1]))
    write_chart(stored, tmp_path / "chart.svg")
    texts = set(ElementTree.parse(tmp_path / "chart.svg").getroot().itertext())
    assert {"verl", "2.75", "generation", "trl", "not reached", "GRPO on one H200"} <= texts
