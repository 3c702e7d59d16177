"""The FSDP backend on two real ranks, against transformers' whole model in one process."""

import numpy as np
import pytest
import torch

from tests.images.fsdp_ranks import PICTURES, RESPONSE, samples_for
from tests.images.vision_models import IMAGE_TOKEN, Reference
from tests.trainer.integration.ranks import run_ranks

pytestmark = pytest.mark.slow

TRAINED = "--train-vision-tower"
CASES = {
    "qwen3_5": ("qwen3_5", ""),
    "qwen3_5, tower trained": ("qwen3_5", TRAINED),
    "qwen3_vl": ("qwen3_vl", ""),
    "qwen3_vl, tower trained, padded": ("qwen3_vl", f"{TRAINED} --attn-implementation sdpa"),
    "idefics3": ("idefics3", ""),
    "idefics3, tower trained": ("idefics3", f"{TRAINED} --gradient-checkpointing"),
}
TOWER_NAMES = ("visual", "vision_model", "connector")


@pytest.fixture(scope="module")
def results(model_folder, tmp_path_factory):
    cases = {}
    for name, (family, flags) in CASES.items():
        cases[name] = ("one_pass", {"model": model_folder(family), "flags": flags})
    return run_ranks("tests.images.fsdp_ranks", tmp_path_factory.mktemp("ranks") / "two", 2, cases)


def reference_pass(folder):
    """Return each sample's log-probs, and the gradients of the policy loss."""
    reference = Reference(folder)
    log_probs = []
    for sample, pictures in zip(samples_for(folder), PICTURES, strict=True):
        inputs = sample.prompt_tokens + [0 if token == IMAGE_TOKEN else token for token in RESPONSE]
        values = reference.log_probs(sample.tokens, pictures, len(RESPONSE), inputs)
        (-sample.advantage * values * torch.tensor(sample.token_weights)).sum().backward()
        log_probs.append(values.detach().numpy())
    return log_probs, {name: weight.grad for name, weight in reference.model.named_parameters()}


@pytest.mark.parametrize("name", CASES)
def test_log_probs_and_gradients_are_those_of_transformers(name, results, model_folder):
    family, flags = CASES[name]
    result = results[name]
    log_probs, gradients = reference_pass(model_folder(family))
    gap = np.abs(np.subtract(result["log_probs"], log_probs)).max()
    swapped = np.abs(result["log_probs"][0] - result["log_probs"][2]).max()
    print(f"{name}: gap {gap:.1e}, with the images swapped {swapped:.1e}")
    assert gap < 1e-4
    assert swapped > 0.01

    if TRAINED not in flags:
        in_tower = [key for key in gradients if key.split(".")[1] in TOWER_NAMES]
        assert in_tower
        gradients = {key: value for key, value in gradients.items() if key not in in_tower}
    assert set(result["sent"]) == gradients.keys()
    norm = torch.stack([gradient.norm() for gradient in gradients.values()]).norm()
    for key, expected in gradients.items():
        error = (torch.tensor(result["gradients"].by_name[key]) - expected).norm()
        assert error < 1e-4 * max(expected.norm(), 1e-2 * norm), key


def test_images_do_not_keep_a_model_from_packing(results):
    assert results["qwen3_vl"]["packs"]
    assert results["idefics3"]["packs"]
