"""The training suites, each with its whole layout, on Transformer Engine and SGLang."""

import pytest

from rocm_rl.qualify.suites.options import Options
from rocm_rl.qualify.suites.planning import plan_suite
from rocm_rl.qualify.suites.registry import all_suites
from rocm_rl.rocm.host import target_host
from tests import jobs
from tests.gpu.running import FOLDER, PORTABLE, planned, print_tracebacks

SUITES = {name: suite for name, suite in all_suites().items() if suite.kind == "training"}


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("name", SUITES)
def test_suite(name):
    done = jobs.cli("suite", "run", name, "--run-dir", FOLDER, "--rehearse", *PORTABLE.split())
    print(done.stdout, done.stderr)
    if done.returncode:
        print_tracebacks(FOLDER / name)
    assert done.returncode == 0
    run = jobs.Finished(FOLDER / name)
    settings = planned(run)["settings"]
    on_megatron = settings["fsdp"]["train_backend"] == "megatron"
    assert run.result["engine"] == "sglang"
    assert (run.result["layers"] == "transformer_engine") == on_megatron
    attention = settings["layers"]["attention_backend"]
    if name == "default-kernels":
        assert "attention" in (run.folder / "kernels.json").read_text()
    elif on_megatron:
        assert attention == "auto"
    assert (
        run.checks["adapter_applied" if "lora" in name else "push_verified"]["status"] == "passed"
    )

    node = target_host("mi355x")
    real, rehearsed = plan_suite(SUITES[name], node, node, Options()).runs[0], planned(run)
    for role in ("trainer", "engines", "transfer"):
        assert rehearsed["placement"][role] == getattr(real.placement, role)
    for size, ways in real.settings.parallel:
        if size.endswith("parallel_size") and ways:
            assert rehearsed["settings"]["parallel"][size] == ways
    if real.settings.episodes.tools:
        assert run.checks["sampled_tokens"]["status"] == "passed"
        assert min(run.series("rollout/turns")) > 1
    if real.settings.images.use_images:
        assert "<img" in (run.folder / "report.html").read_text()
    if real.engine.drafts:
        assert run.checks["draft_updated"]["status"] == "passed"
        assert min(run.series("rollout/spec_accept_length")) > 1
