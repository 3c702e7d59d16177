"""PPO under each parallel layout, against an independent implementation on transformers."""

from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from rocm_rl.qualify.self_test import critic
from rocm_rl.qualify.self_test.changed_adapter import ChangedAdapter
from rocm_rl.run.checks.record import CheckFailed, CheckRecord
from rocm_rl.trainer.checkpoint import store
from tests import jobs
from tests.trainer.layouts import ppo_reference
from tests.trainer.layouts.ppo_ranks import Case, planned, run_cases
from tests.trainer.layouts.test_parallel import (
    BSHD,
    CP,
    DYNAMIC,
    EXPERTS,
    OFFLOAD,
    OVERLAP,
    PP,
    RECOMPUTE,
    SP,
    TP,
    VIRTUAL,
)

LAYOUTS = {
    "dp": ("qwen3", ""),
    "tp": ("qwen3", f"{TP} 2"),
    "pp": ("qwen3", f"{PP} 2"),
    "cp": ("qwen3", f"{CP} 2 {DYNAMIC}"),
}
MORE_LAYOUTS = {
    2: {
        "sp": ("qwen3", f"{SP} {RECOMPUTE} {BSHD} {DYNAMIC}"),
        "overlap": ("qwen3", f"{OVERLAP} {OFFLOAD}"),
        "virtual stages": ("qwen3/4", f"{VIRTUAL} {DYNAMIC}"),
        "ep": ("glm4_moe_lite", EXPERTS),
    },
    4: {
        "sp and cp": ("qwen3", f"{SP} {CP} 2"),
        "pp and cp": ("qwen3", f"{PP} 2 {CP} 2 {RECOMPUTE} {DYNAMIC}"),
        "sp, ep and overlap": ("qwen3_moe", f"{SP} {EXPERTS} {OVERLAP}"),
    },
}
LORA = "--lora-rank 4"
SELF_TESTS = {
    "lora": ("qwen3", f"{LORA} {TP} 2"),
    "lora and sp": ("qwen3", f"{LORA} {SP} {RECOMPUTE}"),
    "lora and pp": ("qwen3", f"{LORA} {PP} 2"),
    "lora and ep": ("qwen3_moe", f"{LORA} {EXPERTS}"),
    "mtp": ("glm4_moe_lite", f"--enable-mtp-training {SP}"),
    "delta net": ("qwen3_5", f"{CP} 2"),
    "bf16": ("qwen3_moe", f"--bf16 {SP}"),
}
OFFLOADING = "--colocate --rematerialize-param-from-master-weight"


def compared_cases(layouts):
    return {
        name: Case(family, f"{ppo_reference.FLAGS} {flags}")
        for name, (family, flags) in layouts.items()
    }


def interrupted_cases(folder, flags):
    """Return a job that offloads and saves after one rollout, and the job that resumes it."""
    return {
        "saved": Case("qwen3", f"{flags} {OFFLOADING}", range(1), save=folder, offload=True),
        "resumed": Case("qwen3", flags, range(1, 2), load=folder / "iter_0000000"),
    }


class SelfTest:
    """The self-test's check of the critic. The ranks run its `case`."""

    def __init__(self, folder, family, flags):
        case = Case(family, flags)
        run = planned(case, ranks=2)
        self.settings = run.settings
        self.weights = jobs.miniature(family)
        self.adapter = None
        if self.settings.lora.lora_rank:
            for name in ("adapter", "merged"):
                (folder / name).mkdir(parents=True)
            self.adapter = ChangedAdapter(run.shape, self.settings.lora)
            self.adapter.write(self.weights, folder / "adapter", folder / "merged")
            self.weights = folder / "merged"
            case = replace(case, adapter=folder / "adapter")
        self.samples = critic.fixed_batch(self.weights, self.settings, dp_size=2)
        self.case = replace(case, fixed_batch=self.samples)

    def statuses(self, result):
        record = CheckRecord()
        with suppress(CheckFailed):
            critic.judge(record, *result, self.weights, self.samples, self.settings, self.adapter)
        print(*record.checks.values(), sep="\n")
        return [check.status for check in record.checks.values()]


@pytest.fixture(scope="module")
def self_tests(tmp_path_factory):
    folder = tmp_path_factory.mktemp("self-tests")
    return {
        "lora": SelfTest(folder, *SELF_TESTS["lora"]),
        "bug": SelfTest(folder, "qwen3", "--plant-fault shifted-values"),
    }


@pytest.fixture(scope="module")
def saves(tmp_path_factory):
    return tmp_path_factory.mktemp("saves")


@pytest.fixture(scope="module")
def results(tmp_path_factory, saves, self_tests):
    cases = compared_cases(LAYOUTS) | interrupted_cases(saves, f"{ppo_reference.FLAGS} {PP} 2")
    cases["warmed up"] = Case(
        "qwen3", "--num-critic-only-steps 1", range(1), critic_load=saves / "iter_0000000"
    )
    cases |= {name: self_test.case for name, self_test in self_tests.items()}
    return run_cases(tmp_path_factory.mktemp("ranks"), 2, cases)


def series(result, name):
    return [row[name] for row in result["rows"] if name in row]


def assert_same_experience(episodes, experience):
    for number, expected in experience.items():
        for name in ("critic_values", "returns", "advantage"):
            trained = [sample.trained(getattr(sample, name)) for sample in episodes[number]]
            np.testing.assert_allclose(
                np.concatenate(trained), expected[name], atol=2e-4, rtol=0, err_msg=name
            )


def assert_same_gradients(measured, expected):
    assert measured.by_name.keys() == expected["gradients"].keys()
    assert measured.norm == pytest.approx(expected["norm"], rel=1e-4)
    for name, gradient in expected["gradients"].items():
        error = torch.from_numpy(measured.by_name[name]) - gradient
        assert error.norm() < 1e-3 * max(gradient.norm(), 1e-4 * expected["norm"]), name


def assert_trains_as_the_reference(result, family):
    """Compare two rollouts of two steps. After the first step, KL and both clips matter too."""
    expected = ppo_reference.train(family)
    for episodes, experience in zip(result["episodes"], expected["experience"], strict=True):
        assert_same_experience(episodes, experience)
    for role, loss_name in (("actor", "train/loss"), ("critic", "critic/value_loss")):
        for measured, step in zip(result["gradients"][role], expected[role], strict=True):
            assert_same_gradients(measured, step)
        losses = [step["loss"] for step in expected[role]]
        assert series(result, loss_name) == pytest.approx(losses, abs=1e-4)
    assert max(series(result, "critic/value_clipfrac")) > 0.1
    assert max(series(result, "train/pg_clipfrac")) > 0


@pytest.mark.parametrize("name", LAYOUTS)
def test_values_advantages_and_gradients_equal_the_references(results, name):
    assert_trains_as_the_reference(results[name], "qwen3")


def test_the_explained_variance_is_the_references(results):
    experience = ppo_reference.train("qwen3")["experience"][1].values()
    values = torch.cat([old["critic_values"] for old in experience])
    returns = torch.cat([old["returns"] for old in experience])
    expected = 1 - float((returns - values).var() / returns.var())
    assert series(results["dp"], "rollout/explained_variance")[1] == pytest.approx(expected, 1e-3)


def test_a_resume_after_offloading_is_exact(results):
    assert results["saved"]["critic_bytes_left"] == 0
    assert "optimizer/critic/layer_0000" in results["resumed"]["end_hashes"]
    assert results["resumed"]["end_hashes"] == results["pp"]["end_hashes"]
    assert series(results["resumed"], "critic/step") == [2, 3]


def test_the_export_is_the_actor(results, saves, tmp_path):
    from rocm_rl.trainer.checkpoint.export import write_model

    checkpoint = saves / "iter_0000000"
    source = jobs.miniature("qwen3")
    write_model(checkpoint, store.verify(checkpoint), source, tmp_path, torch.float32)
    [file] = tmp_path.glob("*.safetensors")
    torch.testing.assert_close(load_file(file), results["saved"]["weights"], atol=0, rtol=0)


def test_a_critic_starts_from_another_jobs_weights_under_another_layout(results):
    started = results["warmed up"]["start_hashes"]
    saved = results["saved"]["end_hashes"]
    taken = [name for name in started if started[name] == saved[name]]
    assert taken == [name for name in saved if name.startswith("critic/")]
    assert series(results["warmed up"], "critic/step") == [0, 1]


def test_a_critic_only_rollout_leaves_the_actor_as_it_is(results):
    start = results["warmed up"]["start_hashes"]
    end = results["warmed up"]["end_hashes"]
    changed = [name for name in end if end[name] != start[name]]
    assert changed == [name for name in end if "critic/" in name]


def test_the_self_test_passes_with_adapters_and_fails_on_a_bug(results, self_tests):
    assert self_tests["lora"].statuses(results["lora"]) == ["passed"] * 4
    assert self_tests["bug"].statuses(results["bug"]) == ["failed"]


@pytest.mark.slow
@pytest.mark.parametrize("ranks", MORE_LAYOUTS)
def test_the_other_layouts(tmp_path, ranks):
    layouts = MORE_LAYOUTS[ranks]
    for name, result in run_cases(tmp_path, ranks, compared_cases(layouts)).items():
        assert_trains_as_the_reference(result, family=layouts[name][0])


@pytest.mark.slow
def test_the_fsdp_backend(tmp_path):
    results = run_cases(tmp_path, 2, compared_cases({"fsdp": ("qwen3", "--train-backend fsdp")}))
    assert_trains_as_the_reference(results["fsdp"], "qwen3")


@pytest.mark.slow
def test_adapters_and_the_other_families(tmp_path):
    flags = f"{ppo_reference.FLAGS} {LORA} {SP}"
    self_tests = {name: SelfTest(tmp_path / name, *job) for name, job in SELF_TESTS.items()}
    cases = {name: self_test.case for name, self_test in self_tests.items()}
    cases |= {"whole": Case("qwen3", flags)} | interrupted_cases(tmp_path / "saves", flags)
    results = run_cases(tmp_path / "ranks", 2, cases)

    for name, self_test in self_tests.items():
        assert self_test.statuses(results[name]) == ["passed"] * 4, name
    whole = results["whole"]
    assert results["resumed"]["end_hashes"] == whole["end_hashes"]
    assert whole["end_hashes"]["critic/non_layer"] != whole["start_hashes"]["critic/non_layer"]
    actors, critics = results["saved"]["storages"]
    unshared_bytes = sum(size for address, size in critics.items() if address not in actors)
    assert unshared_bytes < 0.2 * sum(actors.values())
