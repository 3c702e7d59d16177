"""FSDP in bf16 on the GPU's kernels, compiled and offloaded, against transformers in fp32."""

import pytest

from tests import any_models
from tests.gpu.running import run
from tests.trainer.integration import fsdp_reference as reference
from tests.trainer.integration.fsdp_ranks import run_cases

BF16 = "--dtype bf16"
UNCOMPILED = f"{BF16} --disable-jit-fuser"
# Our Triton kernel needs heads of size 64. With smaller weights, rounding does not hide an error.
SIZES = {"head_dim": 64, "initializer_range": 0.05}
PASSES = {
    "triton": ("qwen3", f"{BF16} --attn-implementation triton"),
    "torch": ("qwen3", f"{BF16} --attn-implementation flash_attention_2 --gradient-checkpointing"),
    "gemma2": ("gemma2", UNCOMPILED),
    "gpt_oss": ("gpt_oss", UNCOMPILED),
}
STEPS = ("", "--fsdp-cpu-offload", "--optimizer-cpu-offload")


@pytest.mark.parametrize("ranks", [1, 2])
def test_passes_and_steps(ranks, tmp_path):
    models = {name: any_models.save(tmp_path / name, name, **SIZES) for name, _ in PASSES.values()}
    cases = {
        name: ("one_pass", {"model": models[model], "flags": flags})
        for name, (model, flags) in PASSES.items()
    }
    for flag in STEPS:
        cases[flag] = ("train", {"model": models["qwen3"], "flags": f"{UNCOMPILED} {flag}"})
    results = run_cases(tmp_path / "ranks", ranks, cases)

    errors = {}
    for name, (model, _) in PASSES.items():
        result = results[name]
        log_probs, gradients = reference.gradients(models[model], tmp_path / f"{name}-scratch")
        gap = reference.gap(result["log_probs"], log_probs)
        distance = reference.distance(result["gradients"].by_name, gradients)
        errors[name] = (gap, distance)
        print(f"{name}: log-prob gap {gap:.4f}, gradient distance {distance:.4f}")
        print(f"  {result['compiled_graphs']} graphs so far; notes: {result['notes']}")
    expected_norms = reference.train(reference.load(models["qwen3"]))
    norms = {flag: [row["train/grad_norm"] for row in results[flag]["metrics"]] for flag in STEPS}
    print(f"gradient norms: {norms}; transformers': {expected_norms}")

    for name, (gap, distance) in errors.items():
        assert all("its own head" in note for note in results[name]["notes"]), name
        has_experts = name == "gpt_oss"  # rounding sends a few tokens to other experts
        assert gap < (0.3 if has_experts else 0.05), name
        assert distance < (0.4 if has_experts else 0.1), name
    assert results["triton"]["compiled_graphs"]
    for flag in STEPS:
        assert norms[flag] == pytest.approx(expected_norms, rel=0.05), flag


def test_a_model_without_a_family_passes_the_self_test(tmp_path):
    any_models.config_of("gpt_oss", initializer_range=0.02).save_pretrained(tmp_path)
    finished = run("train", "fsdp-gpt-oss", f"--hf-checkpoint {tmp_path} --colocate --self-test")
    assert finished.checks["self_test/gradient"]["status"] == "passed"
    assert finished.checks["weight_update_equal"]["status"] == "passed"
