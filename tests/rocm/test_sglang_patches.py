import ast
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest

from rocm_rl.rocm import sglang_patches
from rocm_rl.rocm.sglang_patches import FIXED_UPSTREAM, PATCHES
from tests import jobs

FILES = {edit.file for edits in PATCHES.values() for edit in edits}
SCRIPT = jobs.ROOT / "docker/patches/sglang_patches.py"


def patch(file):
    return subprocess.run(
        [sys.executable, "-I", "-S", SCRIPT, file], capture_output=True, text=True
    )


def test_the_script_for_containers_is_a_copy_of_the_module():
    assert SCRIPT.read_text() == (jobs.ROOT / "src/rocm_rl/rocm/sglang_patches.py").read_text()


def relabelled(file, rope_scaling):
    """Runs the statement of the attention's constructor that relabels the rope."""
    classes = (node for node in ast.parse(file.read_text()).body if isinstance(node, ast.ClassDef))
    attention = next(node for node in classes if node.name == "DeepseekV2AttentionMLA")
    constructor = next(node for node in attention.body if getattr(node, "name", "") == "__init__")
    [statement] = [node for node in constructor.body if "'deepseek_yarn'" in ast.unparse(node)]
    names = {"rope_scaling": rope_scaling}
    exec(ast.unparse(statement), names)
    return names["rope_scaling"]


@pytest.mark.parametrize("version", ["0.5.10", "0.5.17", "1.0.1"])
def test_the_real_source_is_patched_once_and_then_keeps_plain_ropes_plain(version, tmp_path):
    file = tmp_path / "deepseek_v2.py"
    file.write_bytes(
        (jobs.sglang_source(version) / "sglang/srt/models/deepseek_v2.py").read_bytes()
    )
    assert relabelled(file, {"rope_type": "default"}) == {"rope_type": "deepseek_yarn"}
    assert "Patched" in patch(file).stdout
    once = file.read_text()
    assert "already" in patch(file).stdout
    assert file.read_text() == once
    assert (
        relabelled(file, {"rope_type": "default", "rope_theta": 1e6})
        is None
        is relabelled(file, None)
    )
    assert relabelled(file, {"rope_type": "linear"}) == {"rope_type": "linear"}
    for yarn in ({"rope_type": "yarn"}, {"type": "yarn"}, {"rope_type": "deepseek_yarn"}):
        assert relabelled(file, yarn | {"factor": 40}) == yarn | {
            "factor": 40,
            "rope_type": "deepseek_yarn",
        }


def test_unknown_source_is_refused_and_left_alone(tmp_path):
    (tmp_path / "other.py").write_text("rope_scaling = None\n")
    for done in (patch(tmp_path / "other.py"), jobs.cli("patch", tmp_path / "other.py")):
        assert done.returncode == 1
        assert "does not hold the lines" in done.stderr
    assert (tmp_path / "other.py").read_text() == "rope_scaling = None\n"


def package(version, folder):
    """The files that the patches touch."""
    source = jobs.sglang_source(version)
    for file in FILES:
        if not (source / "sglang" / file).exists():
            continue
        (folder / "sglang" / file).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source / "sglang" / file, folder / "sglang" / file)
    for metadata in source.glob("sglang-*.dist-info"):
        shutil.copytree(metadata, folder / metadata.name)
    return folder / "sglang"


def texts(folder):
    return {file: (folder / file).read_text() for file in FILES}


FIXED_IN_1_0_1 = {
    "sglang_eagle",
    "sglang_eagle_ranks",
    "sglang_expert_lora",
    "sglang_router",
    "sglang_first_log_prob",
    "sglang_state_cache",
}


@pytest.mark.parametrize(
    ("version", "fixed_upstream"), [("0.5.17", set()), ("1.0.1", FIXED_IN_1_0_1)]
)
def test_a_package_is_patched_once(version, fixed_upstream, tmp_path):
    folder = package(version, tmp_path)
    assert patch(folder).returncode == 0
    assert sglang_patches.states(folder) == {
        name: FIXED_UPSTREAM if name in fixed_upstream else "patched" for name in PATCHES
    }
    once = texts(folder)
    again = patch(folder)
    assert again.returncode == 0
    assert "Patched" not in again.stdout
    assert texts(folder) == once


def test_a_package_that_has_some_patches_gets_the_rest(tmp_path):
    fresh = package("0.5.17", tmp_path / "fresh")
    partly_patched = package("0.5.17", tmp_path / "partly")
    for name in ("sglang_rope", "sglang_eagle", "sglang_expert_scale", "sglang_router"):
        for file in sglang_patches.files_of(name):
            path = partly_patched / file
            path.write_text(sglang_patches.patched(name, file, path.read_text()))
    assert patch(fresh).returncode == 0
    assert patch(partly_patched).stdout.count("Patched") == 4
    assert texts(partly_patched) == texts(fresh)


@pytest.mark.parametrize("version", ["0.5.17", "1.0.1"])
def test_deepseek_scales_its_experts_as_before_everywhere_but_on_hip_without_aiter(
    version, tmp_path
):
    def multiplies(**platform):
        names = (
            dict.fromkeys(("_is_cuda", "_is_hip", "_is_musa", "_is_xpu", "_use_aiter"), False)
            | platform
        )
        block = SimpleNamespace(
            experts=SimpleNamespace(quant_method=None), routed_scaling_factor_fused_in_topk=True
        )
        branches = (
            node for node in ast.walk(ast.parse(file.read_text())) if isinstance(node, ast.If)
        )
        tests = [
            ast.unparse(node.test)
            for node in branches
            if "*= self.routed_sc" in ast.unparse(node.body[0])
        ]
        return [
            eval(test, names | {"self": block, "KTEPWrapperMethod": int})
            for test in tests
            if "_is_cuda" in test
        ]

    file = package(version, tmp_path) / sglang_patches.DEEPSEEK
    others = [{}, {"_is_cuda": True}, {"_is_xpu": True}, {"_is_hip": True, "_use_aiter": True}]
    before = [multiplies(**platform) for platform in others]
    assert multiplies(_is_hip=True) == [True, True]
    patch(file)
    assert multiplies(_is_hip=True) == [False, False]
    assert [multiplies(**platform) for platform in others] == before


def test_one_unknown_place_leaves_that_patch_out_of_its_file_and_the_others_are_made(tmp_path):
    folder = package("0.5.17", tmp_path)
    file = folder / sglang_patches.GLM_LITE
    file.write_text(
        file.read_text().replace("if self._weight_fp32 is None:", "if not self.cached:")
    )
    done = patch(folder)
    assert done.returncode == 1
    assert "sglang_router" in done.stderr
    assert "does not hold the lines" in done.stderr
    assert sglang_patches.FP32_ROUTER not in file.read_text()
    assert sglang_patches.ROUTER_WEIGHT in file.read_text()
    assert sglang_patches.states(folder) == dict.fromkeys(PATCHES, "patched") | {
        "sglang_router": "unknown"
    }


def test_an_older_release_gets_the_rope_alone(tmp_path):
    done = patch(package("0.5.10", tmp_path))
    assert done.returncode == 0
    assert done.stdout.count("Patched") == 1
