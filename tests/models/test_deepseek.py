"""The configs and the tokenizer of DeepSeek-V3 and Kimi-K2.

tests/trainer/layouts/test_families.py compares their trainer with transformers.
"""

import json
import sys

import pytest
import torch

from rocm_rl.config.errors import UsageError
from rocm_rl.models.miniature.shrink import shrink_config
from rocm_rl.models.parameters import text_parameters
from rocm_rl.models.shape import shape_of
from rocm_rl.models.transformers_classes import transformers_class_and_config
from rocm_rl.run.launch.inputs import _load_tokenizer
from tests import jobs

YARN = jobs.unquantized_config("deepseek_v3")["rope_scaling"]
# The flags of Megatron's recipes that only these models have.
MODEL_FLAGS = (
    "--rotary-scaling-factor 40 --mscale 1.0 --mscale-all-dim 1.0 "
    "--moe-router-num-groups 8 --moe-router-group-topk 4"
)
TOKENIZER_CODE = """\
from transformers import ByT5Tokenizer


class OwnTokenizer(ByT5Tokenizer):
    pass
"""


def rehearsal(folder, flags="", **changes):
    config = jobs.unquantized_config("deepseek_v3") | changes
    (folder / "config.json").write_text(json.dumps(config))
    return jobs.plan(f"--rehearse {flags}", model=folder).runs[0]


@pytest.mark.parametrize("family", ["deepseek_v3", "kimi_k2"])
def test_the_parameters_are_those_of_transformers(family):
    config = jobs.unquantized_config(family)
    config["architectures"] = ["DeepseekV3ForCausalLM"]
    model_class, hf_config = transformers_class_and_config(config)
    with torch.device("meta"):
        tensors = model_class(hf_config).state_dict().values()
    assert text_parameters(shape_of(config)) == sum(tensor.numel() for tensor in tensors)


def test_the_miniatures_router_chooses_among_groups_and_within_them():
    experts = shape_of(shrink_config(jobs.unquantized_config("deepseek_v3"))).experts
    assert experts.is_group_limited
    candidates = experts.n_routed_experts // experts.n_group * experts.topk_group
    assert candidates > experts.num_experts_per_tok


def test_megatrons_model_flags_change_nothing(tmp_path):
    rope = rehearsal(tmp_path, MODEL_FLAGS).shape.rope
    assert rope == rehearsal(tmp_path).shape.rope
    assert rope["mscale_all_dim"] == 1


@pytest.mark.parametrize(
    ("flags", "changes", "message"),
    [
        ("--moe-router-group-topk 2", {}, "which has 4"),
        ("--mscale-all-dim 0.7", {}, "which has 1"),
        ("--rotary-scaling-factor 4 --rope-type linear", {}, "rope_type=linear"),
        ("", {"topk_group": 2}, "topk_group=2"),
        ("", {"n_group": 7}, "n_group=7"),
        ("", {"rope_scaling": YARN | {"mscale": 0.7}}, "type=yarn"),
        ("", {"q_lora_rank": None}, "q_lora_rank=null"),
        ("", {"topk_method": "greedy"}, "topk_method=greedy"),
        ("", {"moe_layer_freq": 2}, "moe_layer_freq=2"),
    ],
)
def test_what_the_trainer_would_get_wrong_is_refused(tmp_path, flags, changes, message):
    with pytest.raises(UsageError, match=message):
        rehearsal(tmp_path, flags, **changes)


def test_a_tokenizer_that_is_code_runs_only_with_consent(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.path", sys.path.copy())  # transformers adds to it
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", f"{tmp_path}/modules")
    auto_map = {"AutoTokenizer": ["tokenization_own.OwnTokenizer", None]}
    tokenizer_config = {"tokenizer_class": "OwnTokenizer", "auto_map": auto_map}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))
    (tmp_path / "tokenization_own.py").write_text(TOKENIZER_CODE)
    (tmp_path / "config.json").write_text(json.dumps(jobs.unquantized_config("kimi_k2")))

    with pytest.raises(UsageError, match="give --sglang-trust-remote-code"):
        _load_tokenizer(tmp_path, jobs.plan().runs[0].settings)
    trusting = jobs.plan("--sglang-trust-remote-code").runs[0].settings
    assert type(_load_tokenizer(tmp_path, trusting)).__name__ == "OwnTokenizer"
