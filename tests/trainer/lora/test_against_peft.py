"""LoRA in the trainer: against PEFT in one process, and against that under each layout."""

import numpy as np
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file

from rocm_rl.cli import main
from rocm_rl.config.settings import LoraSettings
from rocm_rl.engine.transformers_engine import load_plain_model
from rocm_rl.models.lora.files import write_adapter
from rocm_rl.models.lora.peft import WEIGHTS, adapter_config, flags_of
from rocm_rl.models.lora.stacked import stacked, unstacked
from rocm_rl.models.shape import read_config, shape_of
from rocm_rl.qualify.self_test.changed_adapter import ChangedAdapter
from tests import jobs
from tests.trainer.integration.ranks import Case, recorded_rollout, run_cases, series
from tests.trainer.layouts.test_parallel import CP, EP, EXPERTS, PP, RECOMPUTE, SP, TP, UNEVEN

COMMON = (
    "--use-kl-loss --kl-loss-coef 0.1 --kl-loss-type k2 --micro-batch-size 2 "
    "--weight-decay 0 --clip-grad 0"
)
# Adapters that PEFT makes. Some leave out a part of a fused layer.
BY_PEFT = {
    "qwen3": ["q_proj", "v_proj", "o_proj", "up_proj", "down_proj"],
    "qwen3_5": ["in_proj_qkv", "in_proj_z", "out_proj", "q_proj", "k_proj", "gate_proj"],
    "glm4": "all-linear",
    "glm4_moe_lite": ["q_a_proj", "kv_a_proj_with_mqa", "q_b_proj", "kv_b_proj", "o_proj"],
}
# Adapters of our own forms, which have shared factors or lie on experts.
BY_ROCM_RL = {
    "qwen3_moe": LoraSettings(lora_rank=4),
    "glm4_moe": LoraSettings(lora_rank=4, lora_type="canonical_lora"),
    "qwen3_5_moe": LoraSettings(lora_rank=4, experts_shared_outer_loras=True),
}
OVERLAP = "--overlap-grad-reduce --overlap-param-gather --ddp-bucket-size 2000"
LAYOUTS = [
    *(
        ("qwen3", flags)
        for flags in (f"{TP} 2", f"{SP} {RECOMPUTE}", f"{PP} 2 {RECOMPUTE}", f"{CP} 2", "")
    ),
    *(("qwen3_5", flags) for flags in (SP, f"{CP} 2")),
    ("glm4", SP),
    *(("qwen3_moe", f"{flags} {OVERLAP}") for flags in ("", SP)),
    ("glm4_moe_lite", SP),
    *(("qwen3_moe", flags) for flags in (SP, f"{SP} {EXPERTS}", f"{EP} 2 {RECOMPUTE}")),
    ("glm4_moe", UNEVEN),
    *(("qwen3_5_moe", flags) for flags in (SP, f"{SP} {EXPERTS}", f"{EP} 2")),
]


def base(family):
    return load_plain_model(jobs.miniature(family), torch.float32)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("lora")


@pytest.fixture(scope="module")
def flags(folder):
    """Return each family's flags, which start from an adapter whose B is not zero."""
    torch.manual_seed(0)
    by_family = {
        family: f"{COMMON} --lora-adapter-path {folder / family}"
        for family in (*BY_PEFT, *BY_ROCM_RL)
    }
    for family, targets in BY_PEFT.items():
        model = get_peft_model(base(family), LoraConfig(r=4, lora_alpha=6, target_modules=targets))
        for name, parameter in model.named_parameters():
            if "lora_B" in name:
                parameter.data.normal_(std=0.03)
        model.save_pretrained(folder / family)
    for family, lora in BY_ROCM_RL.items():
        model = jobs.miniature(family)
        for made in (folder / family, folder / f"{family} merged"):
            made.mkdir()
        ChangedAdapter(shape_of(read_config(model)), lora).write(
            model, folder / family, folder / f"{family} merged"
        )
        by_family[family] += f" --lora-type {lora.lora_type}"
        if lora.experts_shared_outer_loras:
            by_family[family] += " --experts-shared-outer-loras"
    return by_family


@pytest.fixture(scope="module")
def alone(folder, flags):
    cases = {
        family: Case(family, own, range(2), folder / f"{family} saves", masked=True)
        for family, own in flags.items()
    }
    dropping = "--lora-rank 4 --lora-dropout 0.1 --colocate"
    cases["whole"] = Case("qwen3_moe", dropping, range(3), offload=True)
    cases["first"] = Case("qwen3_moe", dropping, range(2), folder / "halfway")
    cases["resumed"] = Case(
        "qwen3_moe", dropping, range(2, 3), load=folder / "halfway/iter_0000001"
    )
    return run_cases(folder / "one", 1, cases)


@pytest.fixture(scope="module")
def split(folder, flags, alone):
    cases = {
        mode: Case(mode[0], f"{flags[mode[0]]} {mode[1]}", range(2), masked=True)
        for mode in LAYOUTS
    }
    cases["resumed"] = Case(
        "qwen3_moe", f"--lora-rank 4 {SP} {EXPERTS}", range(0), load=folder / "halfway/iter_0000001"
    )
    return run_cases(folder / "two", 2, cases)


def log_probs(model, sample):
    logits = model(input_ids=torch.tensor([sample.tokens])).logits[
        0, len(sample.prompt_tokens) - 1 : -1
    ]
    return logits.log_softmax(-1).gather(1, torch.tensor(sample.response_tokens)[:, None])[:, 0]


@pytest.mark.parametrize("family", BY_PEFT)
def test_two_steps_equal_pefts(alone, folder, family):
    model = PeftModel.from_pretrained(base(family), folder / family, is_trainable=True)
    optimizer = torch.optim.AdamW(
        [weight for weight in model.parameters() if weight.requires_grad], 1e-4, weight_decay=0
    )
    for samples, metrics in zip(alone[family]["samples"], alone[family]["metrics"], strict=True):
        loss = 0
        for sample in (sample for sample in samples if sample.status != "failed"):
            own = log_probs(model, sample)
            with model.disable_adapter(), torch.no_grad():
                reference = log_probs(model, sample)
            np.testing.assert_allclose(
                sample.log_probs, own.detach().numpy() * sample.loss_mask, atol=1e-4, rtol=0
            )
            np.testing.assert_allclose(
                sample.ref_log_probs, reference.numpy() * sample.loss_mask, atol=1e-4, rtol=0
            )
            losses = (
                -sample.advantage * (own - own.detach()).exp() + 0.1 * (own - reference) ** 2 / 2
            )
            loss += losses[sample.loss_mask > 0].mean() / 7
        optimizer.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), torch.inf)
        assert metrics["train/grad_norm"] == pytest.approx(norm.item(), rel=1e-4)
        optimizer.step()
    expected = {
        name.replace(".default", ""): weight
        for name, weight in model.named_parameters()
        if weight.requires_grad
    }
    assert alone[family]["end"].keys() == expected.keys()
    for name, tensor in alone[family]["end"].items():
        assert (tensor - expected[name]).abs().mean() < 1e-6, name
        assert (tensor - alone[family]["start"][name]).abs().mean() > 1e-6, name


@pytest.mark.parametrize("family", BY_ROCM_RL)
def test_shared_factors_and_experts_score_as_the_merged_model(alone, folder, family):
    model = load_plain_model(folder / f"{family} merged", torch.float32).requires_grad_(False)
    for sample in alone[family]["samples"][0]:
        np.testing.assert_allclose(
            sample.log_probs, log_probs(model, sample).numpy() * sample.loss_mask, atol=1e-4
        )
    assert series(alone[family], "kl_loss")[0] > 1e-5


@pytest.mark.parametrize("family", [*BY_PEFT, *BY_ROCM_RL])
def test_peft_loads_the_export_and_agrees_with_the_merged_one(alone, folder, family, tmp_path):
    saves = str(folder / f"{family} saves")
    assert main(["export", saves, str(tmp_path / "peft")]) == 0
    assert main(["export", saves, str(tmp_path / "m"), "--merge"]) == 0
    exported = unstacked(load_file(tmp_path / "peft" / WEIGHTS), 16)
    assert all(exported[name].equal(tensor) for name, tensor in alone[family]["end"].items())
    [sample, *_] = recorded_rollout(0)
    with torch.no_grad():
        whole = log_probs(load_plain_model(tmp_path / "m", torch.float32), sample)
        assert (whole - log_probs(base(family), sample)).abs().max() > 1e-2
        np.testing.assert_allclose(
            log_probs(PeftModel.from_pretrained(base(family), tmp_path / "peft"), sample),
            whole,
            atol=1e-4,
        )


@pytest.mark.parametrize("lora_type", ["lora", "canonical_lora"])
def test_peft_reads_stacked_experts_of_either_type_and_so_do_we(lora_type, tmp_path):
    model = jobs.miniature("qwen3_5_moe")
    shape, lora = (
        shape_of(read_config(model)),
        LoraSettings(lora_rank=4, lora_type=lora_type, target_modules=["experts.*"]),
    )
    for made in ("each", "stacked", "merged"):
        (tmp_path / made).mkdir()
    ChangedAdapter(shape, lora).write(model, tmp_path / "each", tmp_path / "merged")
    each, config = load_file(tmp_path / "each" / WEIGHTS), adapter_config(shape, lora, "")
    write_adapter(tmp_path / "stacked", *stacked(each, config, shape, shares_a=lora_type == "lora"))
    [sample, *_] = recorded_rollout(0)
    with torch.no_grad():
        expected = log_probs(
            PeftModel.from_pretrained(base("qwen3_5_moe"), tmp_path / "stacked"), sample
        )
        np.testing.assert_allclose(
            expected,
            log_probs(load_plain_model(tmp_path / "merged", torch.float32), sample),
            atol=1e-4,
        )
    if lora_type == "lora":
        assert flags_of(tmp_path / "stacked", shape) == flags_of(tmp_path / "each", shape)


@pytest.mark.parametrize(("family", "layout"), LAYOUTS)
def test_each_layout_equals_one_process(alone, split, family, layout):
    actual, expected = split[family, layout], alone[family]
    for name in ("loss", "grad_norm", "kl_loss"):
        np.testing.assert_allclose(
            series(actual, name), series(expected, name), rtol=1e-4, atol=1e-6, err_msg=name
        )
    for name, tensor in expected["end"].items():
        assert (actual["end"][name] - tensor).abs().mean() < 2e-6, name


def test_the_reference_is_the_actor_without_its_adapters(alone):
    assert alone["qwen3"]["roles"] == {"actor": "TrainedRole", "reference": "LoraBaseRole"}


def test_a_resume_is_exact_and_only_adapters_are_stored(alone, split, folder):
    assert alone["resumed"]["end_hashes"] == alone["whole"]["end_hashes"]
    assert alone["whole"]["end_hashes"] != alone["first"]["end_hashes"]
    assert split["resumed"]["start_hashes"] == alone["first"]["end_hashes"]
    assert alone["whole"]["bytes_left_on_device"] == 0
    keys = torch.distributed.checkpoint.FileSystemReader(
        folder / "halfway/iter_0000001"
    ).read_metadata()
    assert all(".lora_" in key for key in keys.state_dict_metadata)
