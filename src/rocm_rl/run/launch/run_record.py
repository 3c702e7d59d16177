"""Describe a job for its checkpoints' run.json, and compare two such descriptions.

A record holds the flags that affect training, the chosen kernels, the layout, and hashes of
the data and of the user's source files.
"""

import hashlib
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rocm_rl.config import secrets
from rocm_rl.config.flags import FIELDS, option
from rocm_rl.config.settings import Settings
from rocm_rl.config.settings.episodes import is_mcp_server
from rocm_rl.config.user_code import PICKLE
from rocm_rl.plan.search.resumed import layout_record
from rocm_rl.rollout.agents.mcp_server import listed_schemas
from rocm_rl.rollout.data.dataset import PromptDataset

RunRecord = dict[str, Any]

RECORD_FILE = "run.json"  # in each checkpoint
RECORDED_SECTIONS = (
    "model",
    "data",
    "images",
    "rollout",
    "episodes",
    "plugins",
    "reward",
    "algorithm",
    "critic",
    "lora",
    "optimizer",
    "loop",
)
OTHER_RECORDED_FLAGS = ("attention_dropout", "hidden_dropout")
# These change how or where the work is done, not what is learned. The data counts by its content.
FLAGS_IGNORED_ON_RESUME = (
    "hf_checkpoint",
    "prompt_data",
    "use_streaming_dataset",
    "streaming_buffer_size",
    "num_epoch",
    "step_timeout",
    "max_concurrent_episodes",
    "admit_episodes",
    "rm_max_concurrency",
    "max_failure_rate",
    "eval_reward_key",
    "score_first",
    "train_during_rollout",
    "use_rollout_entropy",
    "optimizer_cpu_offload",
    "overlap_cpu_optimizer_d2h_h2d",
    "optimizer_pinning",
    "use_precision_aware_optimizer",
    "stream_optimizer_state_to_disk",
    "check_lora_weight_equal",
    "skip_actor_forward_only",
    "lora_adapter_path",
    "critic_load",
    "critic_save",
)
REWARD_FLAGS = ("rm_type", "rm_url", "custom_rm_path", "reward_key", "group_rm")

# A job of `rocm_rl.train` names functions of this module in its flags. Checkpoints of earlier
# releases have its old name.
API_MODULE = "rocm_rl.cli.api.child."
OLD_API_MODULE = "rocm_rl.api.child."


def _map_values(function: Callable[[Any], Any], flags: dict[str, Any]) -> dict[str, Any]:
    """Apply the function to each flag's value, or to each item if that is a list."""
    mapped = {}
    for name, value in flags.items():
        mapped[name] = list(map(function, value)) if isinstance(value, list) else function(value)
    return mapped


def _without_pickle_folder(value: Any) -> Any:
    """Keep only the name of an object that `rocm_rl.train` pickled into its run's own folder."""
    if isinstance(value, str) and value.endswith(PICKLE):
        return Path(value).name
    return value


def _with_current_api_module(value: Any) -> Any:
    if isinstance(value, str) and value.startswith(OLD_API_MODULE):
        return API_MODULE + value.removeprefix(OLD_API_MODULE)
    return value


def _training_flags(settings: Settings, num_rollouts: int) -> dict[str, Any]:
    values = settings.model_dump(mode="json", by_alias=True)
    flags = {}
    for name, (section, _) in FIELDS.items():
        is_recorded = section in RECORDED_SECTIONS or name in OTHER_RECORDED_FLAGS
        if is_recorded and name not in FLAGS_IGNORED_ON_RESUME:
            flags[name] = values[section][name]
    flags["global_batch_size"] = settings.step_samples
    flags["num_rollout"] = num_rollouts
    if settings.optimizer.lr_decay_style == "constant":  # otherwise it shapes the lr schedule
        del flags["num_rollout"]
    return flags


def _source_file(path: str) -> Path | None:
    """Return the file of the function or template that a flag names, once that has been loaded."""
    separator = ":" if ":" in path else "."
    module_name = path.rpartition(separator)[0]
    candidates = [module_name, path]  # as in `file.py:function`, or a template's own path
    if not module_name.startswith("rocm_rl."):
        module = sys.modules.get(module_name)
        candidates.insert(0, getattr(module, "__file__", None) or "")
    for candidate in candidates:
        if candidate and Path(candidate).is_file():
            return Path(candidate)
    return None


def _source_files(flag: str, value: Any) -> list[Path]:
    if flag == "tools":
        paths = [entry for entry in value if not is_mcp_server(entry)]
    elif flag == "env" or flag.endswith("_path"):
        paths = [value]
    else:
        return []
    files = [_source_file(path) for path in paths if path and not path.endswith(PICKLE)]
    return [file for file in files if file]


def _code_hashes(flags: dict[str, Any]) -> dict[str, str]:
    hashes = {}
    for flag, value in flags.items():
        files = _source_files(flag, value)
        if files:
            code = b"".join(file.read_bytes() for file in files)
            hashes[flag] = hashlib.sha256(code).hexdigest()
    return hashes


def _mcp_tool_hashes(settings: Settings) -> dict[str, str]:
    """Hash the schema of each MCP tool. A server may change while its URL or command stays."""
    hashes = {}
    for entry in settings.episodes.mcp_servers:
        for schema in listed_schemas(entry):
            text = json.dumps(schema, sort_keys=True)
            hashes[schema["function"]["name"]] = hashlib.sha256(text.encode()).hexdigest()
    return hashes


def make_record(settings: Settings, prompts: PromptDataset, num_rollouts: int) -> RunRecord:
    """Return the contents of run.json for this job."""
    flags = _training_flags(settings, num_rollouts)
    data = {"name": settings.data.prompt_data, "count": len(prompts), **prompts.digests}
    return {
        "version": 1,
        "flags": secrets.redact_data(_map_values(_without_pickle_folder, flags)),
        "kernels": settings.layers.model_dump(include={"attention_backend", "moe_grouped_gemm"}),
        "layout": layout_record(settings),
        "code": _code_hashes(flags),
        "mcp_tools": _mcp_tool_hashes(settings),
        "data": secrets.redact_data(data),
    }


def read_record(file: Path) -> RunRecord:
    """Read a checkpoint's run.json, in the terms of this release."""
    record = json.loads(file.read_bytes())
    record["flags"] = _map_values(_with_current_api_module, record["flags"])
    return record


def _format_value(value: Any) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    if value in (None, [], {}):
        return "not given"
    return value if isinstance(value, str) else json.dumps(value)


def _is_same_value(old: Any, new: Any) -> bool:
    """Compare two values of a flag. A run's config.yaml has made its relative paths absolute."""
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return all(map(_is_same_value, old, new))
    if isinstance(old, str) and isinstance(new, str) and old.startswith("/") != new.startswith("/"):
        absolute, relative = (old, new) if old.startswith("/") else (new, old)
        return absolute.endswith(f"/{Path(relative)}")
    return bool(old == new)


def _data_differences(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    if old["prompts"] != new["prompts"]:
        return [
            f"--prompt-data had {old['count']} prompts from {old['name']}, "
            f"and has other ones: {new['count']} prompts from {new['name']}"
        ]
    if old["labels"] != new["labels"]:
        return ["--prompt-data has the same prompts, with other labels"]
    return []


def differences(old: RunRecord, new: RunRecord) -> list[str]:
    """Describe what has changed. A flag that only one of the two records knows does not count."""
    changes = _data_differences(old["data"], new["data"])
    for name, new_value in new["flags"].items():
        old_value = old["flags"].get(name, new_value)
        old_hash = old["code"].get(name)
        new_hash = new["code"].get(name)
        if not _is_same_value(old_value, new_value):
            change = f"was {_format_value(old_value)}, and is {_format_value(new_value)}"
            changes.append(f"{option(name)} {change}")
        elif old_hash and new_hash and old_hash != new_hash:
            changes.append(f"the file of {option(name)} has been edited")

    changed_tools = old.get("mcp_tools", {}).items() ^ new.get("mcp_tools", {}).items()
    if changed_tools:
        names = sorted({name for name, _ in changed_tools})
        changes.append(f"these MCP tools are new, changed or gone: {', '.join(names)}")
    return changes


def rewards_differ(old: RunRecord, new: RunRecord) -> bool:
    """Say whether the new job may grade a sample differently from the old one."""
    if old["data"]["labels"] != new["data"]["labels"]:
        return True
    if old["code"].get("custom_rm_path") != new["code"].get("custom_rm_path"):
        return True
    return not all(_is_same_value(old["flags"][name], new["flags"][name]) for name in REWARD_FLAGS)
