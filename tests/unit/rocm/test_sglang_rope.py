import ast
import subprocess
import sys

import pytest

from tests import jobs


def patch(file):
    script = jobs.ROOT / "docker/patches/sglang_rope.py"
    return subprocess.run([sys.executable, "-I", "-S", script, file], capture_output=True, text=True)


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
    file.write_bytes((jobs.sglang_source(version) / "sglang/srt/models/deepseek_v2.py").read_bytes())
    assert relabelled(file, {"rope_type": "default"}) == {"rope_type": "deepseek_yarn"}
    assert "Patched" in patch(file).stdout
    once = file.read_text()
    assert "already" in patch(file).stdout and file.read_text() == once
    assert relabelled(file, {"rope_type": "default", "rope_theta": 1e6}) is None is relabelled(file, None)
    assert relabelled(file, {"rope_type": "linear"}) == {"rope_type": "linear"}
    for yarn in ({"rope_type": "yarn"}, {"type": "yarn"}, {"rope_type": "deepseek_yarn"}):
        assert relabelled(file, yarn | {"factor": 40}) == yarn | {"factor": 40, "rope_type": "deepseek_yarn"}


def test_unknown_source_is_refused_and_left_alone(tmp_path):
    (tmp_path / "other.py").write_text("rope_scaling = None\n")
    for done in (patch(tmp_path / "other.py"), jobs.cli("patch", tmp_path / "other.py")):
        assert done.returncode == 1 and "does not hold the lines" in done.stderr
    assert (tmp_path / "other.py").read_text() == "rope_scaling = None\n"
