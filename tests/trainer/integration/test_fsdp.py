"""The FSDP backend on two real ranks, against unsharded transformers."""

import pytest
import torch
from safetensors.torch import load_file

from rocm_rl.trainer.checkpoint import store
from tests import any_models
from tests.trainer.integration import fsdp_reference as reference
from tests.trainer.integration.fsdp_ranks import run_cases

# What each model's trials must fall back on. The other models take every fast path.
FALLBACKS = {
    "gemma2": ["its own head"],
    "granite": ["its own head"],
    "qwen3_next": ["carries its state from one sequence into the next"],
    "bloom": ["its own eager attention"],
}
SAME_TRAINING = {
    "plain": {},
    "replicated": {"flags": "--dp-replicate-size 2"},
    "recomputed and padded": {"flags": "--gradient-checkpointing --attn-implementation sdpa"},
    "offloaded": {"flags": "--optimizer-cpu-offload"},
    "partly early": {"early": True},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fsdp")
    for model_type in any_models.ARCHITECTURES:
        any_models.save(folder / model_type, model_type)
    # An odd number of rows does not divide among two ranks.
    any_models.save(folder / "odd", "qwen3", vocab_size=385, tie_word_embeddings=True)
    return folder


@pytest.fixture(scope="module")
def results(folder):
    cases = {name: ("one_pass", {"model": folder / name}) for name in any_models.ARCHITECTURES}
    model = {"model": folder / "odd"}
    for name, arguments in SAME_TRAINING.items():
        cases[name] = ("train", model | arguments)
    checkpoint = folder / "saved/iter_0000000"
    saving = {"steps": range(2), "save": folder / "saved", "flags": "--async-save"}
    cases["saved"] = ("train", model | saving)
    cases["resumed"] = ("train", model | {"steps": [2], "load": checkpoint})
    return run_cases(folder / "two", 2, cases)


@pytest.mark.parametrize("model_type", any_models.ARCHITECTURES)
def test_log_probs_and_gradients_are_those_of_transformers(folder, results, model_type, tmp_path):
    result = results[model_type]
    log_probs, gradients = reference.gradients(folder / model_type, tmp_path)
    gap = reference.gap(result["log_probs"], log_probs)
    distance = reference.distance(result["gradients"].by_name, gradients)
    print(f"{model_type}: log-prob gap {gap:.1e}, gradient distance {distance:.1e}")
    assert gap < 1e-4
    assert distance < 1e-4
    norm = torch.stack([gradient.norm() for gradient in gradients.values()]).norm()
    assert result["gradients"].norm == pytest.approx(float(norm), rel=1e-4)


@pytest.mark.parametrize("model_type", any_models.ARCHITECTURES)
def test_a_trial_falls_back_only_where_it_must(results, model_type):
    notes = results[model_type]["notes"]
    expected = FALLBACKS.get(model_type, [])
    assert len(notes) == len(expected), notes
    for note, words in zip(notes, expected, strict=True):
        assert words in note


@pytest.mark.parametrize("model_type", any_models.ARCHITECTURES)
def test_a_weight_update_sends_the_published_tensors(folder, results, model_type):
    stored = load_file(folder / model_type / "model.safetensors")
    assert reference.distance(results[model_type]["weights"], stored) == 0


@pytest.mark.parametrize("name", SAME_TRAINING)
def test_three_steps_are_those_of_torchs_adamw(folder, results, name, tmp_path):
    model = reference.load(folder / "odd")
    norms = reference.train(model)
    result = results[name]
    assert [row["train/grad_norm"] for row in result["metrics"]] == pytest.approx(norms, rel=1e-4)
    assert reference.distance(result["weights"], reference.as_saved(model, tmp_path)) < 1e-4


def test_a_resume_is_exact(folder, results):
    assert store.verify(folder / "saved/iter_0000000").backend == "fsdp"
    assert results["resumed"]["hashes"] == results["plain"]["hashes"]
    assert results["saved"]["hashes"] != results["plain"]["hashes"]


def test_a_checkpoint_resumes_on_another_number_of_ranks(folder, results):
    resumed = {"model": folder / "odd", "load": folder / "saved/iter_0000000"}
    cases = {
        "loaded": ("train", resumed | {"steps": []}),
        "trained": ("train", resumed | {"steps": [2]}),
    }
    alone = run_cases(folder / "one", 1, cases)
    assert alone["loaded"]["hashes"] == results["saved"]["hashes"]
    assert reference.distance(alone["trained"]["weights"], results["plain"]["weights"]) < 1e-5
