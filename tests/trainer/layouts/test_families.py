"""Each family's trainer against transformers."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from rocm_rl.engine.transformers_engine import load_plain_model
from rocm_rl.models.families import FAMILIES
from rocm_rl.models.miniature.mtp import PlainMtp, as_published
from rocm_rl.models.shape import read_config, shape_of
from rocm_rl.trainer.weights.hf_folder import HfFolder
from tests import jobs
from tests.trainer.integration.ranks import Case, recorded_rollout, run_cases

MTP = [family for family, spec in FAMILIES.items() if spec.mtp and family != "kimi_k2"]
TEMPERATURE = 0.8
ALGORITHM = (
    "--use-kl-loss --kl-loss-coef 0.1 --kl-loss-type k2 --entropy-coef 0.05 "
    "--weight-decay 0.1 --clip-grad 0.5"
)
# The samples have up to 39 tokens, so some pass the original context.
SCALING = "--rotary-scaling-factor 4 --original-max-position-embeddings 32"
SCALED = [
    ("qwen3", "yarn", ""),  # the fused rotary path
    ("qwen3", "yarn", "--recompute-granularity selective"),  # Megatron's
    ("qwen3", "linear", ""),
    ("glm4", "yarn", ""),  # half of a head is rotated
    ("qwen3_5", "yarn", "--qkv-format bshd"),
]


@pytest.fixture(scope="module")
def saves(tmp_path_factory):
    return tmp_path_factory.mktemp("saves")


@pytest.fixture(scope="module")
def results(tmp_path_factory, saves):
    flags = f"--rollout-temperature {TEMPERATURE} --micro-batch-size 4 {ALGORITHM}"
    cases = {family: Case(family, flags, range(3), noise=True, masked=True) for family in FAMILIES}
    for family in FAMILIES:
        cases[f"{family} untouched"] = Case(
            family, "--enable-mtp-training" if family in MTP else "", range(0), saves / family
        )
    for family in MTP:
        cases[f"{family} mtp"] = Case(
            family,
            "--enable-mtp-training --calculate-per-token-loss",
            range(1),
            noise=True,
            masked=True,
        )
    for number, (family, rope_type, other_flags) in enumerate(SCALED):
        scaled = f"{flags} {SCALING} --rope-type {rope_type} {other_flags} --lr 0"
        scaled += " --rollout-max-response-len 64"
        save = saves / f"scaled {number}"
        cases[f"scaled {number}"] = Case(family, scaled, range(1), save, noise=True)
    return run_cases(tmp_path_factory.mktemp("ranks"), 1, cases)


def reference_scores(model, sample):
    logits = model(torch.tensor([sample.tokens])).logits[0, len(sample.prompt_tokens) - 1 : -1]
    log_probs = (logits / TEMPERATURE).log_softmax(-1)
    entropy = -(log_probs.exp() * log_probs).sum(-1)
    return log_probs.gather(1, torch.tensor(sample.response_tokens)[:, None])[:, 0], entropy


@pytest.mark.parametrize("family", FAMILIES)
def test_log_probs_and_entropy_match_transformers(results, family):
    model = load_plain_model(jobs.miniature(family), torch.float32).requires_grad_(False)
    for sample in results[family]["samples"][0]:
        log_probs, entropy = reference_scores(model, sample)
        np.testing.assert_allclose(
            sample.log_probs, log_probs.numpy() * sample.loss_mask, atol=1e-4, rtol=0
        )
        np.testing.assert_allclose(
            sample.entropy, entropy.numpy() * sample.loss_mask, atol=1e-4, rtol=0
        )
        np.testing.assert_array_equal(sample.ref_log_probs, sample.log_probs)


@pytest.mark.parametrize("family", FAMILIES)
def test_three_steps_match_a_plain_torch_loop(results, family):
    model = load_plain_model(jobs.miniature(family), torch.float32)
    groups = [
        [p for p in model.parameters() if (p.ndim > 1) == decayed] for decayed in (True, False)
    ]
    optimizer = torch.optim.AdamW(
        [{"params": groups[0]}, {"params": groups[1], "weight_decay": 0}], 1e-4, weight_decay=0.1
    )
    with torch.no_grad():
        references = [
            [reference_scores(model, sample)[0] for sample in recorded_rollout(step)]
            for step in range(3)
        ]
    for step, metrics in enumerate(results[family]["metrics"]):
        loss = 0
        for sample, reference in zip(
            recorded_rollout(step, masked=True), references[step], strict=True
        ):
            log_probs, entropy = reference_scores(model, sample)
            policy = -sample.advantage * (log_probs - log_probs.detach()).exp()
            losses = policy + 0.1 * (log_probs - reference) ** 2 / 2 - 0.05 * entropy
            if sample.status != "failed":
                loss += losses[sample.loss_mask > 0].mean() / 7
        optimizer.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        assert metrics["train/loss"] == pytest.approx(loss.item(), abs=1e-4)
        assert metrics["train/grad_norm"] == pytest.approx(norm.item(), rel=1e-4)
        assert norm > 0.5  # so the clip is part of what matched
    expected = as_published(model.state_dict(), shape_of(read_config(jobs.miniature(family))))
    for name, tensor in results[family]["end"].items():
        assert (tensor - expected[name]).abs().mean() < 1e-6, name


@pytest.mark.parametrize("family", FAMILIES)
def test_export_gives_back_the_same_tensors(results, saves, family, tmp_path):
    from rocm_rl.cli import main

    assert main(["export", str(saves / family), str(tmp_path / "out")]) == 0
    stored, exported = (
        load_file(jobs.miniature(family) / "model.safetensors"),
        HfFolder(tmp_path / "out"),
    )
    assert exported.keys() == stored.keys()
    for name, tensor in stored.items():
        assert exported[name].dtype == tensor.dtype, name
        assert exported[name].equal(tensor), name
    load_plain_model(tmp_path / "out", torch.float32)


@pytest.mark.parametrize("number", range(len(SCALED)))
def test_scaled_rope_matches_transformers_on_the_export(results, saves, number, tmp_path):
    from rocm_rl.cli import main

    family, rope_type, _ = SCALED[number]
    assert main(["export", str(saves / f"scaled {number}"), str(tmp_path / "out")]) == 0
    scaled = load_plain_model(tmp_path / "out", torch.float32).requires_grad_(False)
    config = scaled.config.get_text_config()
    assert config.rope_parameters["rope_type"] == rope_type
    assert config.max_position_embeddings == 128

    unscaled = load_plain_model(jobs.miniature(family), torch.float32).requires_grad_(False)
    changes = []
    for sample in results[f"scaled {number}"]["samples"][0]:
        log_probs, _ = reference_scores(scaled, sample)
        np.testing.assert_allclose(sample.log_probs, log_probs.numpy(), atol=1e-4, rtol=0)
        changes.append((reference_scores(unscaled, sample)[0] - log_probs).abs().max())
    assert max(changes) > 1e-2


@pytest.mark.parametrize("family", MTP)
def test_mtp_loss_matches_the_plain_torch_layer(results, family):
    model = load_plain_model(jobs.miniature(family), torch.float32).requires_grad_(False)
    trunk = getattr(model.model, "language_model", model.model)
    stored = HfFolder(jobs.miniature(family))
    mtp = PlainMtp(trunk, shape_of(read_config(stored.folder))).requires_grad_(False)
    for name, tensor in mtp.published().items():
        tensor.copy_(stored[name])
    losses = []
    for sample in recorded_rollout(0, masked=True):
        tokens = torch.tensor([sample.tokens])
        drafted = mtp(trunk(tokens).last_hidden_state[:, :-2], trunk.embed_tokens(tokens[:, 1:-1]))
        token_losses = torch.nn.functional.cross_entropy(
            model.lm_head(drafted)[0], tokens[0, 2:], reduction="none"
        )
        losses.append(token_losses[-sample.response_length :][sample.loss_mask > 0])
    actual = results[f"{family} mtp"]["metrics"][0]["train/mtp_loss"]
    assert actual == pytest.approx(torch.cat(losses).mean().item(), abs=1e-4)
