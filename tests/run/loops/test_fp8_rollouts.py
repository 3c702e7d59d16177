"""Real runs with FP8 rollouts. On a CPU the engine takes gfx942's branch."""

import json

import pytest
import torch

from rocm_rl.trainer.weights.hf_folder import HfFolder
from tests import fp8_models, jobs

pytestmark = pytest.mark.slow
FP8 = "--sglang-quantization fp8"
SELF_TEST = f"{FP8} --rehearse --self-test --num-rollout 2"


def passed(job, *names):
    return all(job.checks[name]["status"] == "passed" for name in names)


@pytest.mark.parametrize(
    ("model", "layout"),
    [
        (jobs.QWEN3, "--colocate"),
        (jobs.GLM47, ""),  # by broadcast
        (jobs.QWEN35_MOE, "--colocate"),  # with stacked experts
        (jobs.GLM47, "--colocate --lora-rank 8"),
    ],
    ids=["dense", "latent-moe", "hybrid-moe", "lora"],
)
def test_the_self_test_and_the_rehearsal_pass(model, layout, tmp_path):
    job = jobs.train(tmp_path, f"{SELF_TEST} {layout}", model)
    assert passed(job, "self_test/decode_after_push", "self_test/prefill_after_push")
    if "lora" not in layout:
        assert passed(job, "self_test/weight_update_equal", "push_verified")
    # In fp32 the two would agree to 1e-6, so the engine really is in FP8.
    assert 1e-4 < job.checks["log_prob_gap"]["value"] < 0.05
    assert job.series("train/tis")


def test_the_self_test_names_a_cast_by_value(tmp_path):
    flags = f"{SELF_TEST} --colocate --plant-fault fp8-cast-by-value"
    result = jobs.train(tmp_path, flags, status=1).result
    assert result["error"].startswith("The self-test failed")
    assert "cast by value" in result["error"]
    assert result["diagnosis"]["causes"][0]["id"] == "fp8-update-cast-by-value"


def test_an_fp8_checkpoint_is_trained_and_exported(tmp_path):
    """Its scales are in bf16, as Qwen's are, so requantising does not give its own bytes."""
    miniature = jobs.miniature("qwen3")
    start = fp8_models.fp8_copy(miniature, tmp_path / "start", scale_dtype=torch.bfloat16)
    flags = (
        f"{jobs.SMALL} --prompt-data {miniature}/prompts.jsonl --apply-chat-template "
        "--colocate --check-weight-update-equal"
    )
    job = jobs.train(tmp_path / "run", flags, start)
    assert passed(job, "weight_update_equal", "push_verified")

    for name, options in {"plain": [], "fp8": ["--dtype", "fp8"]}.items():
        done = jobs.cli("export", job.result["checkpoint"], tmp_path / name, *options)
        assert done.returncode == 0, done.stderr
    assert "quantization_config" not in json.loads((tmp_path / "plain/config.json").read_text())

    name = "model.layers.0.mlp.down_proj.weight"
    trained = HfFolder(tmp_path / "plain")
    assert not trained[name].equal(HfFolder(start)[name])
    by_the_book = fp8_models.fp8_copy(tmp_path / "plain", tmp_path / "by-the-book")
    exported = fp8_models.dequantized_by_transformers(tmp_path / "fp8").state_dict()
    assert HfFolder(tmp_path / "fp8").is_quantized(name)
    for name, tensor in HfFolder(by_the_book).items():
        assert exported[name].equal(tensor), name
