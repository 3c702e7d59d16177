"""Plans for models that differ from the flagships: one without a family, and an FP8 Llama."""

import json

import pytest

from rocm_rl.config.errors import UsageError
from rocm_rl.models import pretrained
from rocm_rl.models.fp8 import Fp8Format
from rocm_rl.plan.serve import LLAMA_FP8_FAULT, plan_serve
from rocm_rl.rocm.host import target_host
from rocm_rl.rocm.sglang_versions import PATCHED_SERVER_MODULE
from tests import jobs

LLAMA = {
    "model_type": "llama",
    "num_hidden_layers": 2,
    "hidden_size": 1024,
    "intermediate_size": 2048,
    "num_attention_heads": 8,
    "vocab_size": 32000,
    "max_position_embeddings": 32768,
    "rms_norm_eps": 1e-5,
}
MIXTRAL = LLAMA | {"model_type": "mixtral", "num_local_experts": 8, "num_experts_per_tok": 2}


def folder_of(config, folder):
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize("target", ["h100", "mi300x", "mi355x"])
def test_an_fp8_llama_is_served_by_the_server_that_loads_its_scales(target, tmp_path):
    model = folder_of(Fp8Format().added_to(LLAMA), tmp_path)
    plan = plan_serve(str(model), "mine", [], target_host(target), [], env={})
    assert plan.runs[0].argv[2] == PATCHED_SERVER_MODULE
    assert {fault.id: fault.action for fault in plan.faults}[LLAMA_FP8_FAULT] == "applied"


def test_a_balancing_loss_is_refused_without_a_family_too(tmp_path):
    with pytest.raises(UsageError, match=r"--moe-aux-loss-coeff 0\.01 contradicts"):
        jobs.plan("--moe-aux-loss-coeff 0.01", "mi355x", folder_of(MIXTRAL, tmp_path))


def test_flags_that_transformers_model_does_not_read_are_listed(tmp_path):
    flags = "--rotary-base 7 --recompute-granularity selective"
    plan = jobs.plan(flags, "mi355x", folder_of(MIXTRAL, tmp_path))
    assert list(plan.without_effect) == ["--rotary-base", "--recompute-granularity"]


def test_exporting_a_models_own_code_without_trust_names_our_flag(tmp_path):
    classes = {"AutoConfig": "mine.Config", "AutoModelForCausalLM": "mine.Model"}
    config = LLAMA | {"model_type": "mine", "auto_map": classes}
    with pytest.raises(UsageError, match="give --trust-remote-code"):
        pretrained.parse_config(folder_of(config, tmp_path), config)
