"""Write the files beside an export's weights: the config, the tokenizer and the chat template."""

import json
import shutil
from collections.abc import Sequence
from copy import deepcopy
from pathlib import Path

from rocm_rl.config.hub import SIDE_FILES
from rocm_rl.models.rope_scaling import with_trained_rope
from rocm_rl.models.shape import (
    Config,
    config_for_sglang,
    read_json_object,
    shape_of,
    text_config,
    with_tied_head,
)
from rocm_rl.trainer.checkpoint.store import Manifest

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
PROCESSOR_CONFIG = "processor_config.json"
IMAGE_PROCESSOR_CONFIG = "preprocessor_config.json"
CHAT_TEMPLATE = "chat_template.jinja"
NAMED_TEMPLATES = "additional_chat_templates"
TEMPLATE_FILES = (CHAT_TEMPLATE, "chat_template.json")


def _write_json(path: Path, content: Config) -> None:
    path.write_text(json.dumps(content, indent=1), encoding="utf-8")


def copy_side_files(source: Path, out: Path) -> None:
    """Copy a model's config and tokenizer."""
    for file in source.iterdir():
        is_weight_index = file.name.endswith(".index.json")  # it describes the source's weights
        if file.is_file() and file.suffix in SIDE_FILES and not is_weight_index:
            shutil.copyfile(file, out / file.name)
    for file in (source / NAMED_TEMPLATES).glob("*.jinja"):
        (out / NAMED_TEMPLATES).mkdir(exist_ok=True)
        shutil.copyfile(file, out / NAMED_TEMPLATES / file.name)


def tokenizer_folder(manifest: Manifest, source: Path) -> Path:
    """Return the folder of the job's tokenizer. Under --ref-load, its weights came from another."""
    folder = manifest.tokenizer_source
    if folder and folder != manifest.source and (Path(folder) / CONFIG).exists():
        return Path(folder)
    return source


def update_config(folder: Path, tied: bool, dtype: str) -> None:
    """Make the folder's config describe the weights that were written beside it."""
    original = read_json_object(folder / CONFIG)
    config = config_for_sglang(deepcopy(original))
    if shape_of(config).tied != tied:
        config = with_tied_head(config, tied)
    vision_config = config.get("vision_config") or {}
    for section in (config, text_config(config), vision_config):
        for key in ("dtype", "torch_dtype"):
            if key in section:
                section[key] = dtype
    if config != original:
        _write_json(folder / CONFIG, config)


def add_trained_settings(folder: Path, manifest: Manifest) -> None:
    """Give the folder the checkpoint's chat template, stop tokens, RoPE and image options."""
    if (folder / CONFIG).exists():  # an adapter's folder has none
        original = read_json_object(folder / CONFIG)
        config = with_trained_rope(original, manifest.config)
        if config != original:
            _write_json(folder / CONFIG, config)
    if manifest.chat_template is not None:
        set_chat_template(folder, manifest.chat_template)
    add_stop_tokens(folder, manifest.stop_tokens, manifest.config)
    if manifest.image_options:
        set_image_options(folder, manifest.image_options)


def set_image_options(folder: Path, options: Config) -> None:
    """Make the folder's processor prepare an image as it was prepared in training."""
    for_images = dict(options)
    if (folder / PROCESSOR_CONFIG).exists():
        config = read_json_object(folder / PROCESSOR_CONFIG)
        for name in options.keys() & config.keys():  # the processor's own, as image_seq_len is
            config[name] = for_images.pop(name)
        if "image_processor" in config:  # transformers 5 stores that part here
            config["image_processor"] |= for_images
        _write_json(folder / PROCESSOR_CONFIG, config)
    if (folder / IMAGE_PROCESSOR_CONFIG).exists():
        config = read_json_object(folder / IMAGE_PROCESSOR_CONFIG)
        _write_json(folder / IMAGE_PROCESSOR_CONFIG, config | for_images)


def set_chat_template(folder: Path, template: str) -> None:
    """Make `template` the folder's only chat template."""
    for name in TEMPLATE_FILES:
        (folder / name).unlink(missing_ok=True)
    shutil.rmtree(folder / NAMED_TEMPLATES, ignore_errors=True)
    (folder / CHAT_TEMPLATE).write_text(template, encoding="utf-8")
    if (folder / TOKENIZER_CONFIG).exists():
        tokenizer_config = read_json_object(folder / TOKENIZER_CONFIG)
        tokenizer_config.pop("chat_template", None)
        _write_json(folder / TOKENIZER_CONFIG, tokenizer_config)


def add_stop_tokens(folder: Path, tokens: Sequence[int], model_config: Config) -> None:
    """Add stop tokens to the generation config, which transformers, SGLang and vLLM all read."""
    declared = declared_stop_tokens(folder, model_config)
    if set(tokens) <= set(declared):
        return
    generation_config = _read_generation_config(folder)
    generation_config["eos_token_id"] = list(dict.fromkeys([*declared, *tokens]))
    # This key would let transformers rebuild the file from config.json.
    generation_config.pop("_from_model_config", None)
    _write_json(folder / GENERATION_CONFIG, generation_config)


def declared_stop_tokens(folder: Path, model_config: Config) -> list[int]:
    """Return the tokens at which transformers stops generating. It does not ask the tokenizer."""
    for config in (_read_generation_config(folder), model_config, text_config(model_config)):
        tokens = _eos_token_ids(config)
        if tokens:
            return tokens
    return []


def _eos_token_ids(config: Config) -> list[int]:
    """Return a config's `eos_token_id`, which may be one id or several."""
    tokens = config.get("eos_token_id")
    if tokens is None:
        return []
    return tokens if isinstance(tokens, list) else [tokens]


def _read_generation_config(folder: Path) -> Config:
    path = folder / GENERATION_CONFIG
    return read_json_object(path) if path.exists() else {}
