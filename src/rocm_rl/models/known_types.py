"""Ask the installed transformers about a `model_type` that has no family here."""

import importlib.util
import json
import re
from functools import cache
from pathlib import Path
from typing import Any

MODEL_TABLES = ("MODEL_FOR_CAUSAL_LM_MAPPING_NAMES", "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES")
IRRELEVANT_KEYS = ("transformers_version", "_name_or_path", "id2label", "label2id")
# These name the kernel that the model's authors ran, which need not be installed here.
KERNEL_KEYS = ("attn_implementation", "_attn_implementation")


@cache
def _model_classes() -> dict[str, str] | None:
    """Read transformers' tables from its source, since importing them would import torch."""
    spec = importlib.util.find_spec("transformers")
    if not spec or not spec.origin:
        return None
    source = Path(spec.origin).with_name("models").joinpath("auto/modeling_auto.py").read_text()
    classes: dict[str, str] = {}
    for table in reversed(MODEL_TABLES):
        entries = source.partition(f"\n{table} = ")[2].partition("\n)")[0]
        classes |= dict(re.findall(r'\(\s*"([\w.-]+)",\s*"(\w+)"', entries))
    return classes or None


def is_in_transformers(model_type: str) -> bool:
    """Say whether transformers has a language model of this type. Without it, assume so."""
    classes = _model_classes()
    return classes is None or model_type in classes


def class_name_of(model_type: str) -> str | None:
    """Return the name of the type's class, which is its text-only one if there are two."""
    return (_model_classes() or {}).get(model_type)


def config_arguments(config: dict[str, Any]) -> dict[str, Any]:
    """Return a copy for transformers to write into, without a choice of kernel."""

    def decode(section: dict[str, Any]) -> Any:
        if section.keys() == {"__float__"}:  # transformers' files spell infinity as an object
            return float(section["__float__"])
        return {key: value for key, value in section.items() if key not in KERNEL_KEYS}

    return json.loads(json.dumps(config), object_hook=decode)


def with_defaults(config: dict[str, Any]) -> dict[str, Any]:
    """Return the config with the settings that it leaves to transformers. This takes seconds."""
    if not class_name_of(config["model_type"]):
        return config
    from transformers import AutoConfig

    fields = config_arguments(config)
    parsed = AutoConfig.for_model(fields.pop("model_type"), **fields)
    complete = json.loads(json.dumps(parsed.to_dict(), default=str))
    for section in (complete, complete.get("text_config") or {}):
        for key in IRRELEVANT_KEYS:
            section.pop(key, None)
    return complete
