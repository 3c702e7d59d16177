"""Write a job's inputs in the form that verl needs."""

import json
from pathlib import Path

from benchmarks.job import Job, read_rows

AGENT_LOOP = "benchmarks.peers.verl_agent_loop.BenchmarkLoop"
BARE_TEMPLATE = "{{ messages[0].content }}"


def _write_prompts(job: Job) -> Path:
    path = job.folder / "prompts.jsonl"
    with path.open("w") as file:
        for index, row in enumerate(read_rows(job.prompts)):
            messages = [{"role": "user", "content": row["prompt"]}]
            extra_info = {"index": index, "label": row["label"]}
            print(json.dumps({"prompt": messages, "extra_info": extra_info}), file=file)
    return path


def _write_full_tokenizer(job: Job) -> Path:
    """Extend a random model's tokenizer to its whole vocabulary, since verl bans what it lacks."""
    vocab_size = json.loads((job.model / "config.json").read_text())["vocab_size"]
    tokenizer = json.loads((job.model / "tokenizer.json").read_text())
    vocab = tokenizer["model"]["vocab"]
    vocab |= {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    vocab["<|im_end|>"] = len(vocab)  # verl looks it up for every Qwen model
    vocab |= {f"<{index}>": index for index in range(len(vocab), vocab_size)}

    # verl always applies a chat template. This one leaves the prompt as the other sides have it.
    config = json.loads((job.model / "tokenizer_config.json").read_text())
    config |= {"chat_template": BARE_TEMPLATE, "eos_token": "<|end|>"}

    folder = job.folder / "tokenizer"
    folder.mkdir(exist_ok=True)
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def write_inputs(job: Job) -> dict[str, str]:
    """Return the overrides that name the written files."""
    prompts = _write_prompts(job)
    agent_loops = job.folder / "agent_loops.yaml"
    agent_loop = {"name": "benchmark", "_target_": AGENT_LOOP, "folder": str(job.folder)}
    agent_loops.write_text(json.dumps([agent_loop]))

    overrides = {
        "data.train_files": str(prompts),
        "data.val_files": str(prompts),  # verl loads them, although it never validates
        "actor_rollout_ref.rollout.agent.agent_loop_config_path": str(agent_loops),
        "actor_rollout_ref.rollout.agent.default_agent_loop": agent_loop["name"],
    }
    if not job.workload.learns:
        overrides["actor_rollout_ref.model.tokenizer_path"] = str(_write_full_tokenizer(job))
    return overrides
