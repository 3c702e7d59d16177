"""SGLang 0.5.17 as published, after `rocm-rl patch`, and as our engines patch it while they import it."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from rocm_rl.config.sglang_versions import PATCHES_VARIABLE
from rocm_rl.rocm.sglang_patches import PATCHES
from tests import jobs

CHI_SQUARED = 110  # with 48 degrees of freedom, passed once in a million
MENDED = ["patched", "patched on import"]


@pytest.fixture(scope="module")
def measured(tmp_path_factory):
    published, patched = jobs.sglang_source("0.5.17"), tmp_path_factory.mktemp("patched")
    shutil.copytree(published / "sglang", patched / "sglang", ignore=shutil.ignore_patterns("multimodal_gen"))
    done = jobs.cli("patch", env=os.environ | {"PYTHONPATH": str(patched)})
    assert done.returncode == 0 and str(patched) in done.stdout, done.stderr

    def start(source, **env):
        env |= {"PYTHONPATH": str(source), "TRITON_INTERPRET": "1", "TORCHDYNAMO_DISABLE": "1"}
        command = [sys.executable, "-W", "ignore", "-m", "tests.explain.hip_branches"]
        return subprocess.Popen(command, env=os.environ | env, cwd=jobs.ROOT, stdout=subprocess.PIPE, text=True)

    processes = {
        "published": start(published),
        "patched": start(patched),
        "patched on import": start(published, **{PATCHES_VARIABLE: ",".join(PATCHES)}),
    }
    return {name: json.loads(process.communicate()[0].splitlines()[-1]) for name, process in processes.items()}


@pytest.mark.parametrize("how", MENDED)
def test_eagles_tokens_follow_the_targets_distribution_on_every_rank(measured, how):
    published, mended = measured["published"]["eagle"], measured[how]["eagle"]
    assert max(mended["chi_squared"].values()) < CHI_SQUARED < min(published["chi_squared"].values())
    assert set(mended["broadcasts_from"]) == {0}


@pytest.mark.parametrize("how", MENDED)
def test_routed_experts_are_scaled_once(measured, how):
    assert measured["published"]["experts"] == pytest.approx([3.24] * 4, rel=1e-3)
    assert measured[how]["experts"] == pytest.approx([1.8] * 4, rel=1e-3)


@pytest.mark.parametrize("how", MENDED)
def test_a_push_reaches_the_router(measured, how):
    assert (measured["published"]["router"], measured[how]["router"]) == ([False, False], [True, True])
