"""The FSDP backend on two real ranks, against unsharded transformers."""

import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from rocm_rl.cli import export
from rocm_rl.trainer.checkpoint import store
from tests import any_models
from tests.trainer.integration import fsdp_reference as reference
from tests.trainer.integration.fsdp_ranks import run_cases, samples_of

# What each model's trials must fall back on. The other models take every fast path.
FALLBACKS = {
    "gemma2": ["its own head"],
    "granite": ["its own head"],
    "qwen3_next": ["carries its state from one sequence into the next"],
    "phi": ["its own head"],
    "bloom": ["its own eager attention"],
}
# A model on which each trial must fail, and the case that takes the fast path all the same.
OVERRIDDEN_TRIALS = {"qwen3_next": "force_packing", "gemma2": "force_chunked_head"}
ADAPTED = {"gpt2": ["c_attn", "c_fc"], "gpt_oss": ["q_proj", "o_proj"]}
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
    any_models.save_as_mxfp4(folder / "mxfp4")
    any_models.save_with_own_code(folder / "novel")
    for name in ADAPTED:
        config = peft.LoraConfig(r=4, lora_alpha=8, target_modules=ADAPTED[name])
        adapted = peft.get_peft_model(reference.load(folder / name), config)
        for parameter in adapted.parameters():
            if parameter.requires_grad:
                parameter.data.normal_(std=0.1)
        adapted.save_pretrained(folder / f"{name}-adapter")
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

    for name, override in OVERRIDDEN_TRIALS.items():
        cases[override] = ("one_pass", {"model": folder / name, "prepare": override})
    cases["mxfp4"] = ("train", {"model": folder / "mxfp4", "steps": [], "save": folder / "oss"})
    cases["novel"] = ("one_pass", {"model": folder / "novel", "flags": "--trust-remote-code"})
    cases["taught"] = ("taught", {"model": folder / "olmo3", "teacher": folder / "gemma2"})
    cases["critic"] = ("critic_checks", {"model": folder / "gpt2", "folder": folder / "ppo"})
    for name in ADAPTED:
        adapter = folder / f"{name}-adapter"
        cases[f"{name} adapter"] = ("with_adapter", {"model": folder / name, "adapter": adapter})
        training = {"flags": f"--lora-adapter-path {adapter}", "save": folder / f"{name}-lora"}
        cases[f"{name} lora"] = ("train", {"model": folder / name} | training)
    cases["uncompiled"] = ("one_pass", {"model": folder / "qwen3", "prepare": "compile_and_fail"})
    cases["qwen3 trained"] = ("train", {"model": folder / "qwen3"})
    cases["megatron"] = ("on_megatron", {"model": folder / "qwen3"})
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


@pytest.mark.slow
def test_a_checkpoint_resumes_on_another_number_of_ranks(folder, results):
    resumed = {"model": folder / "odd", "load": folder / "saved/iter_0000000"}
    cases = {
        "loaded": ("train", resumed | {"steps": []}),
        "trained": ("train", resumed | {"steps": [2]}),
    }
    alone = run_cases(folder / "one", 1, cases)
    assert alone["loaded"]["hashes"] == results["saved"]["hashes"]
    assert reference.distance(alone["trained"]["weights"], results["plain"]["weights"]) < 1e-5


def log_probs_of(model):
    with torch.no_grad():
        return [reference.log_probs(model, sample) for sample in samples_of(0)]


@pytest.mark.parametrize(("model_type", "override"), OVERRIDDEN_TRIALS.items())
def test_without_its_fallback_a_model_is_wrong(folder, results, model_type, override):
    expected = log_probs_of(reference.load(folder / model_type))
    assert reference.gap(results[override]["log_probs"], expected) > 0.01


def test_the_two_backends_agree_on_qwen3(results):
    megatron = results["megatron"]
    expected = {name: torch.tensor(array) for name, array in megatron["gradients"].by_name.items()}
    distance = reference.distance(results["qwen3"]["gradients"].by_name, expected)
    trained = results["qwen3 trained"]
    gap = reference.gap(trained["log_probs"], map(torch.tensor, megatron["log_probs"]))
    print(f"backends: gradient distance {distance:.1e}, log-prob gap after three steps {gap:.1e}")
    assert distance < 1e-4
    assert gap < 1e-4
    for ours, theirs in zip(trained["metrics"], megatron["metrics"], strict=True):
        assert ours == pytest.approx(theirs, rel=1e-4, abs=1e-6)


def test_a_trial_that_raises_leaves_the_model_whole(folder, results, tmp_path):
    result = results["uncompiled"]
    [note] = result["notes"]
    assert "runs uncompiled" in note
    assert "RuntimeError: no compiler" in note
    _, gradients = reference.gradients(folder / "qwen3", tmp_path)
    assert reference.distance(result["gradients"].by_name, gradients) < 1e-4


@pytest.mark.slow
def test_compiled_layers_are_right_and_are_not_compiled_for_each_length(tmp_path):
    model = any_models.save(tmp_path / "model", "qwen3", num_hidden_layers=3)
    case = {"model": model, "prepare": "compile", "flags": "--gradient-checkpointing"}
    result = run_cases(tmp_path / "ranks", 1, {"compiled": ("one_pass", case)})["compiled"]
    log_probs, gradients = reference.gradients(model, tmp_path / "scratch")
    assert not result["notes"]
    assert 0 < result["compiled_graphs"] <= 8  # four pieces of a layer, with and without gradients
    assert reference.gap(result["log_probs"], log_probs) < 1e-4
    assert reference.distance(result["gradients"].by_name, gradients) < 1e-4


def test_remote_code_with_unused_experts_has_the_right_gradients(folder, results, tmp_path):
    _, gradients = reference.gradients(folder / "novel", tmp_path, trust_remote_code=True)
    assert any(not gradient.any() for gradient in gradients.values())
    assert reference.distance(results["novel"]["gradients"].by_name, gradients) < 1e-4


def test_a_teacher_may_have_another_architecture(folder, results):
    assert reference.gap(results["taught"], log_probs_of(reference.load(folder / "gemma2"))) < 1e-4


def test_the_critic_is_transformers_trunk_and_resumes(results):
    result = results["critic"]
    assert "critic_gradient" in result["checks"]
    assert {check.status for check in result["checks"].values()} == {"passed"}
    assert result["losses"][1] != result["losses"][0]
    trained, resumed = result["hashes"]
    assert trained == resumed
    assert any(layer.startswith("critic/") for layer in trained)


def test_an_export_is_the_trained_model(folder, results, tmp_path):
    assert export.main([str(folder / "saved"), str(tmp_path / "out")]) == 0
    exported = log_probs_of(reference.load(tmp_path / "out"))
    assert reference.gap(results["saved"]["log_probs"], exported) < 1e-4
    assert reference.gap(exported, log_probs_of(reference.load(folder / "odd"))) > 0.01


def test_mxfp4_is_read_as_transformers_reads_it(folder, results, tmp_path):
    expected = load_file(folder / "mxfp4/model.safetensors")
    for name in [name.removesuffix("_blocks") for name in expected if name.endswith("_blocks")]:
        packed = expected.pop(f"{name}_blocks"), expected.pop(f"{name}_scales")
        expected[name] = convert_moe_packed_tensors(*packed).float()
    assert reference.distance(results["mxfp4"]["weights"], expected) == 0

    assert export.main([str(folder / "oss"), str(tmp_path / "out")]) == 0
    exported = log_probs_of(reference.load(tmp_path / "out"))
    assert reference.gap(results["mxfp4"]["log_probs"], exported) < 1e-4


def with_peft(base, adapter):
    return peft.PeftModel.from_pretrained(reference.load(base), adapter, is_trainable=True).eval()


@pytest.mark.parametrize("name", ADAPTED)
def test_an_adapter_is_applied_disabled_and_merged_as_in_peft(folder, results, name, tmp_path):
    result = results[f"{name} adapter"]
    adapted = with_peft(folder / name, folder / f"{name}-adapter")
    assert reference.gap(result["actor"], log_probs_of(adapted)) < 1e-4
    assert reference.gap(result["reference"], log_probs_of(reference.load(folder / name))) < 1e-4
    merged = reference.as_saved(adapted.merge_and_unload(), tmp_path)
    sent = result["weights"]
    assert len(sent) == 4  # two modules in each of two layers
    assert reference.distance(sent, {name: merged[name] for name in sent}) < 1e-6


@pytest.mark.parametrize("name", ADAPTED)
def test_lora_trains_as_in_peft_and_exports_both_ways(folder, results, name, tmp_path):
    adapted = with_peft(folder / name, folder / f"{name}-adapter")
    reference.train(adapted)
    expected = log_probs_of(adapted)
    assert reference.gap(results[f"{name} lora"]["log_probs"], expected) < 1e-3

    checkpoint = str(folder / f"{name}-lora")
    export.main([checkpoint, str(tmp_path / "adapter")])
    export.main([checkpoint, str(tmp_path / "merged"), "--merge"])
    exports = [with_peft(folder / name, tmp_path / "adapter"), reference.load(tmp_path / "merged")]
    for model in exports:
        assert reference.gap(log_probs_of(model), expected) < 1e-3
