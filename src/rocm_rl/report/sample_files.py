"""`--save-samples`: a file for each rollout and evaluation, with a JSON line for each sample."""

from pathlib import Path
from typing import Any

from pydantic_core import to_json

from rocm_rl.rollout.sample import Sample

FOLDER = "samples"


def plain(value: Any) -> Any:
    """For what JSON has no form of: an array or tensor as a list, anything else as text."""
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _line(sample: Sample) -> bytes:
    fields = {
        "prompt": sample.prompt,
        "response": sample.response,
        "label": sample.label,
        "reward": None if sample.status == "failed" else sample.reward,
        "status": sample.status,
        "group_index": sample.group_index,
        "tokens": sample.tokens,
        "loss_mask": sample.loss_mask,
        "rollout_log_probs": sample.rollout_log_probs,
        "weight_versions": sample.weight_versions,
    }
    for name, value in sample.reward_fields.items():
        fields[f"reward_{name}" if name in fields else str(name)] = value
    return to_json(fields, inf_nan_mode="null", fallback=plain) + b"\n"


def write_samples(run_dir: Path, stem: str, samples: list[Sample], append: bool = False) -> None:
    (run_dir / FOLDER).mkdir(exist_ok=True)
    with (run_dir / FOLDER / f"{stem}.jsonl").open("ab" if append else "wb") as file:
        file.writelines(map(_line, samples))
