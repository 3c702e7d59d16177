"""What can be checked of the peers without TRL, verl or vLLM."""

import json
import runpy
import sys
from itertools import pairwise

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen3Config

from benchmarks import __main__ as command
from benchmarks import ours, peers
from benchmarks.job import Job
from benchmarks.peers import attention, verl_inputs
from benchmarks.peers.settings import trl_settings, verl_settings
from benchmarks.workloads import LONG, WORKLOADS
from tests import jobs

random_model = runpy.run_path(str(jobs.ROOT / "scripts/random_model.py"))


def job_of(folder, workload, side):
    return Job(folder, workload, side, seed=1, model=folder, prompts=folder / "prompts.jsonl")


@pytest.mark.parametrize("name", peers.SIDES)
def test_the_peers_get_what_our_flags_ask_for(name, tmp_path):
    job = job_of(tmp_path, WORKLOADS[name], "ours")
    flags = dict(pairwise(ours.train_flags(job)))
    trl = trl_settings(job)
    verl = {key.removeprefix("actor_rollout_ref."): v for key, v in verl_settings(job).items()}
    trl_samples = trl["per_device_train_batch_size"] * trl["gradient_accumulation_steps"]
    of_the_peers = {
        "--num-rollout": (trl["max_steps"], verl["trainer.total_training_steps"]),
        "--rollout-batch-size": (trl_samples / 8, verl["actor.ppo_mini_batch_size"]),
        "--n-samples-per-prompt": (trl["num_generations"], verl["rollout.n"]),
        "--rollout-max-response-len": (
            trl["max_completion_length"],
            verl["data.max_response_length"],
        ),
        "--lr": (trl["learning_rate"], verl["actor.optim.lr"]),
        "--adam-beta2": (trl["adam_beta2"], verl["actor.optim.betas"][1]),
        "--eps-clip-high": (trl["epsilon_high"], verl["actor.clip_ratio_high"]),
    }
    for flag, values in of_the_peers.items():
        assert values == (float(flags[flag]),) * 2, flag


def test_verls_tokenizer_has_the_whole_vocabulary_and_keeps_the_prompts(tmp_path):
    random_model["_write_tokenizer_without_eos"](tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(random_model["config_of"](LONG.shape)))
    (tmp_path / "prompts.jsonl").write_text('{"prompt": "31415", "label": "0"}\n')
    job = Job(tmp_path / "job", LONG, "verl", 1, tmp_path, tmp_path / "prompts.jsonl")
    job.folder.mkdir()

    overrides = verl_inputs.write_inputs(job)
    full = AutoTokenizer.from_pretrained(overrides["actor_rollout_ref.model.tokenizer_path"])
    messages = json.loads((job.folder / "prompts.jsonl").read_text())["prompt"]
    tokens = full.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert tokens == AutoTokenizer.from_pretrained(tmp_path).encode("31415")
    assert sorted(full.get_vocab().values()) == list(range(151_936))


def plain_varlen(query, key, value, cu_seqlens, longest, scale):
    """Do what the flash kernel does, on a CPU."""
    lengths = cu_seqlens.diff().tolist()
    assert max(lengths) == longest
    pieces = [states.transpose(0, 1).split(lengths, dim=1) for states in (query, key, value)]
    outputs = [
        torch.nn.functional.scaled_dot_product_attention(
            *states, is_causal=True, scale=scale, enable_gqa=True
        )
        for states in zip(*pieces, strict=True)
    ]
    return torch.cat(outputs, dim=1).transpose(0, 1)


@pytest.mark.parametrize(
    "layout",
    [
        {"attention_mask": [[0, 0, 1, 1, 1, 0], [1, 1, 1, 1, 0, 0], [1, 1, 1, 1, 1, 1]]},
        {"attention_mask": [[1, 1, 1], [1, 1, 1]]},
        {"position_ids": [[0, 1, 2, 0, 0, 1]]},
    ],
    ids=["padded", "full", "packed"],
)
def test_the_peers_attention_equals_sdpa(layout, monkeypatch):
    monkeypatch.setattr(attention, "flash_varlen", plain_varlen)
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "vocab_size": 50, "num_hidden_layers": 2}
    config = Qwen3Config(**sizes, num_attention_heads=4, num_key_value_heads=2, use_cache=False)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="sdpa")
    [(name, rows)] = layout.items()
    inputs = {name: torch.tensor(rows), "input_ids": torch.randint(50, (len(rows), len(rows[0])))}
    is_token = inputs.get("attention_mask", torch.ones_like(inputs["input_ids"])).bool()

    expected = model(**inputs).logits
    model.config._attn_implementation = "torch_varlen"
    torch.testing.assert_close(model(**inputs).logits[is_token], expected[is_token])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (
            "long --sides verl-async",
            "long has the sides ours, fp8, fsdp, trl, verl, not verl-async",
        ),
        ("learning --sides verl-async", "The side verl-async needs --verl-python"),
        ("learning", "learning needs a model's folder"),
        ("long --sides trl --trl-python python --lr 1", "--lr would go to rocm-rl train"),
        ("long --peer-settings seed=2", "needs the sides of exactly one peer"),
    ],
)
def test_a_wrong_command_is_refused_before_anything_runs(words, message, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["benchmarks", *words.split()])
    with pytest.raises(SystemExit):
        command.main()
    assert message in capsys.readouterr().err
