"""SGLang 0.5.17 as published, after `rocm-rl patch`, and as our engines patch it on import."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from rocm_rl.rocm.sglang_patches import PATCHES
from rocm_rl.rocm.sglang_versions import PATCHES_VARIABLE
from tests import jobs
from tests.engine.explain.gpu_hazards import GARBAGE

CHI_SQUARED = 110  # with 48 degrees of freedom, passed once in a million
FIXED = ["patched", "patched on import"]


@pytest.fixture(scope="module")
def measured(tmp_path_factory):
    published, patched = jobs.sglang_source("0.5.17"), tmp_path_factory.mktemp("patched")
    shutil.copytree(
        published / "sglang", patched / "sglang", ignore=shutil.ignore_patterns("multimodal_gen")
    )
    done = jobs.cli("patch", env=os.environ | {"PYTHONPATH": str(patched)})
    assert done.returncode == 0, done.stderr
    assert str(patched) in done.stdout, done.stderr

    def start(source, **env):
        env["PYTHONPATH"] = os.pathsep.join([str(source), str(jobs.ROOT / "src")])
        env |= {"TRITON_INTERPRET": "1", "TORCHDYNAMO_DISABLE": "1"}
        env["GLOO_SOCKET_IFNAME"] = "lo"
        command = [sys.executable, "-W", "ignore", "-m", "tests.engine.explain.hip_branches"]
        return subprocess.Popen(
            command, env=os.environ | env, cwd=jobs.ROOT, stdout=subprocess.PIPE, text=True
        )

    processes = {
        "published": start(published, AS_PUBLISHED="1"),
        "patched": start(patched),
        "patched on import": start(published, **{PATCHES_VARIABLE: ",".join(PATCHES)}),
    }
    return {
        name: json.loads(process.communicate()[0].splitlines()[-1])
        for name, process in processes.items()
    }


@pytest.mark.parametrize("how", FIXED)
def test_eagles_tokens_follow_the_targets_distribution_on_every_rank(measured, how):
    published, fixed = measured["published"]["eagle"], measured[how]["eagle"]
    assert max(fixed["chi_squared"].values()) < CHI_SQUARED < min(published["chi_squared"].values())
    assert set(fixed["broadcasts_from"]) == {0}


@pytest.mark.parametrize("how", FIXED)
def test_routed_experts_are_scaled_once(measured, how):
    assert measured["published"]["experts"] == pytest.approx([3.24] * 4, rel=1e-3)
    assert measured[how]["experts"] == pytest.approx([1.8] * 4, rel=1e-3)


@pytest.mark.parametrize("how", FIXED)
def test_a_weight_update_reaches_the_router(measured, how):
    assert (measured["published"]["router"], measured[how]["router"]) == (
        [False, False],
        [True, True],
    )


@pytest.mark.parametrize("sampling", ["greedy", "sampled"])
@pytest.mark.parametrize("how", FIXED)
def test_ranks_whose_drafts_differ_accept_the_same_tokens(measured, how, sampling):
    published = [rank[sampling]["counts"] for rank in measured["published"]["ranks"]]
    assert published == [[3, 2, 1], [1, 3, 2]]
    of_first_rank = {"tokens": [[1, 2, 3], [4, 5, -1], [6, -1, -1]], "counts": [3, 2, 1]}
    assert [rank[sampling] for rank in measured[how]["ranks"]] == [of_first_rank, of_first_rank]


@pytest.mark.parametrize("how", FIXED)
def test_adapters_on_experts_are_applied_without_cudas_headers(measured, how):
    assert "'cub/cub.cuh' file not found" in measured["published"]["expert_lora"]["default"]
    assert measured[how]["expert_lora"]["default"] == pytest.approx(
        {"gate": 0, "up": 0, "down": 0}, abs=1e-5
    )


def test_virtual_experts_are_no_way_round_since_they_misread_the_up_adapter(measured):
    errors = measured["published"]["expert_lora"]["virtual experts"]
    assert max(errors["gate"], errors["down"]) < 1e-2
    assert errors["up"] > 0.5


@pytest.mark.parametrize(
    ("name", "published", "fixed"),
    [
        ("running_steps", 1, 0),
        ("padding_row", [GARBAGE, GARBAGE], [0, 0]),
        ("padding_row_of_other_tag", [GARBAGE, GARBAGE], [GARBAGE, GARBAGE]),
        ("experts", [0, 7], [5, 0]),
    ],
)
def test_an_engine_reads_no_stale_or_uninitialised_memory(measured, name, published, fixed):
    assert measured["published"]["hazards"][name] == published
    assert measured["patched on import"]["hazards"][name] == fixed
