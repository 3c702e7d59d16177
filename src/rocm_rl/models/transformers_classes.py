"""Find transformers' model and tokenizer for a family, even for one whose name it does not know."""

from copy import deepcopy
from pathlib import Path
from typing import Any

import transformers

from rocm_rl.models.families import FAMILIES, TRANSFORMERS_EQUIVALENTS
from rocm_rl.models.shape import Config, read_json_object


def transformers_class_and_config(config: Config) -> tuple[Any, Any]:
    """Return the model's class, and the config object to build it from."""
    if config["model_type"] in TRANSFORMERS_EQUIVALENTS:
        model_type = TRANSFORMERS_EQUIVALENTS[config["model_type"]]
        class_name = FAMILIES[model_type].architecture
    else:
        model_type = config["model_type"]
        class_name = config["architectures"][0]
    fields = {key: value for key, value in config.items() if key not in ("model_type", "auto_map")}
    # transformers writes into the RoPE settings that it is given.
    hf_config = transformers.AutoConfig.for_model(model_type, **deepcopy(fields))
    return getattr(transformers, class_name), hf_config


def load_tokenizer(folder: Path, trust_remote_code: bool = False) -> Any:
    """Load a model's tokenizer, which may run the folder's code only if that is trusted."""
    options: dict[str, Any] = {}
    config_file = folder / "config.json"
    model_type = read_json_object(config_file).get("model_type") if config_file.exists() else None
    if model_type in TRANSFORMERS_EQUIVALENTS:
        # transformers raises on the RoPE scaling in a config whose type it does not know.
        options["config"] = transformers.PreTrainedConfig(model_type=model_type)
    return transformers.AutoTokenizer.from_pretrained(
        folder, trust_remote_code=trust_remote_code, **options
    )
