"""Turn a real model's `config.json` into its miniature's. Only sizes change."""

import copy
import hashlib
import json
from pathlib import Path

from rocm_rl.config.hub import cache_dir
from rocm_rl.models.blocks import ModelBlocks
from rocm_rl.models.blocks.base import MiniatureSplits
from rocm_rl.models.families import FAMILIES
from rocm_rl.models.known_types import class_name_of, with_defaults
from rocm_rl.models.miniature.any_model import shrink_text_config
from rocm_rl.models.shape import Config, ModelShape, is_hub_id, shape_of, text_config

# Raise this when the task or the warm-up changes, so that cached miniatures are made again.
RECIPE = 3
VOCAB = 384
MAX_POSITIONS = 2048
# With this entry in its config, a miniature learns to answer few-shot questions correctly.
QUESTIONS_TASK = {"miniature_task": "questions"}
# With this key in its config, a miniature has other weights, but the same shape and tokenizer.
SEED_KEY = "miniature_seed"

END = "<|end|>"
PAD = "<|pad|>"
USER = "<|user|>"
ASSISTANT = "<|assistant|>"
VISION_TOKENS = {
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
}
SPECIAL_TOKENS = [PAD, END, USER, ASSISTANT, *VISION_TOKENS.values()]
TOKEN_IDS = {
    "bos_token_id": None,
    "pad_token_id": SPECIAL_TOKENS.index(PAD),
    "eos_token_id": SPECIAL_TOKENS.index(END),
}

# These describe the real model's layers, code or weights.
DROPPED_KEYS = (
    "layer_types",
    "mlp_layer_types",
    "auto_map",
    "quantization_config",
    "torch_dtype",
    "dtype",
)
# A miniature states these even if the real config does not, because `layer_types` is dropped.
ADDED_KEYS = ("full_attention_interval",)


def vision_token_ids() -> dict[str, int]:
    """Return a config's entries for the vision tokens, as a miniature's tokenizer numbers them."""
    return {key: SPECIAL_TOKENS.index(token) for key, token in VISION_TOKENS.items()}


def _text_sizes(shape: ModelShape, splits: MiniatureSplits, stages: int) -> dict[str, int]:
    blocks = ModelBlocks(shape).kinds
    fewest_layers = max(block.miniature_layers for block in blocks)
    sizes = {
        "num_hidden_layers": max(fewest_layers, stages),
        "vocab_size": VOCAB,
        "max_position_embeddings": MAX_POSITIONS,
    }
    for block in blocks:
        sizes |= block.miniature_sizes(splits)
    return sizes


def _vision_sizes(heads: int, text_hidden: int) -> Config:
    return {
        "depth": 1,
        "hidden_size": 16 * heads,
        "intermediate_size": 16 * heads,
        "num_heads": heads,
        "num_position_embeddings": 16,
        "out_hidden_size": text_hidden,
        "deepstack_visual_indexes": [],
        "patch_size": 4,
    }


def has_known_blocks(config: Config) -> bool:
    """Say whether this is a model of one of our families, or has a vision tower like Qwen3.5's."""
    has_deepstack = "deepstack_visual_indexes" in (config.get("vision_config") or {})
    return shape_of(config).family in FAMILIES or has_deepstack


def needs_its_tower(config: Config) -> bool:
    """Say whether transformers builds the model only with a tower, which cannot be shrunk."""
    if has_known_blocks(config) or not config.get("vision_config"):
        return False
    if not class_name_of(config["model_type"]):  # it brings its own classes
        return False
    return not class_name_of(text_config(with_defaults(config))["model_type"])


def _shrink_any_model(config: Config, splits: MiniatureSplits) -> Config:
    text = text_config(with_defaults(config))
    miniature = shrink_text_config(text, shape_of(text), splits, VOCAB, MAX_POSITIONS)
    for key in ("quantization_config", "torch_dtype", "dtype"):
        miniature.pop(key, None)
    class_name = class_name_of(miniature["model_type"])
    if class_name:
        miniature["architectures"] = [class_name]
    # The plan asks for --trust-remote-code only if transformers lacks the whole model's type.
    if class_name or class_name_of(config["model_type"]):
        miniature.pop("auto_map", None)
    # Some of these models insist on a first token.
    return miniature | TOKEN_IDS | {"bos_token_id": SPECIAL_TOKENS.index(PAD)}


def with_code_of(model: str, miniature: Config) -> Config:
    """Let the miniature of a model that brings its own classes find them in that folder or repo."""
    if not miniature.get("auto_map"):
        return miniature
    source = model if is_hub_id(model) else Path(model).absolute()
    classes = {}
    for auto_class, reference in miniature["auto_map"].items():
        if auto_class in ("AutoConfig", "AutoModel", "AutoModelForCausalLM"):
            classes[auto_class] = reference if "--" in reference else f"{source}--{reference}"
    return miniature | {"auto_map": classes}


def shrink_config(
    config: Config, ways: int = 1, stages: int = 1, expert_ways: int = 1, engine_ways: int = 1
) -> Config:
    """Return the config of a miniature that allows a job's layout.

    The other arguments are the job's tensor, pipeline, expert and engine parallel sizes. What
    selects a kernel stays as in the real model: the sizes of heads and latents, and the top-k.
    """
    shape = shape_of(config)
    splits = MiniatureSplits(tp=ways, ep=expert_ways, engine_tp=engine_ways)
    if not has_known_blocks(config):
        return _shrink_any_model(config, splits)
    miniature = copy.deepcopy(config)
    text = text_config(miniature)

    for key, size in _text_sizes(shape, splits, stages).items():
        if key in text or key in ADDED_KEYS:
            text[key] = size
    if "sliding_window" in text or "max_window_layers" in text:
        text["max_window_layers"] = text["num_hidden_layers"]

    for section in (miniature, text):
        for key in DROPPED_KEYS:
            section.pop(key, None)
        section.update(TOKEN_IDS)
    miniature.setdefault("architectures", [shape.traits.architecture])

    if miniature.get("vision_config"):
        miniature["vision_config"].update(_vision_sizes(splits.heads, text["hidden_size"]))
        miniature.update(vision_token_ids())
    return miniature


def miniature_folder(config: Config) -> Path:
    """Return the place in the cache of the miniature that has this config."""
    key = json.dumps([RECIPE, config], sort_keys=True)
    digest = hashlib.sha256(key.encode()).hexdigest()[:12]
    return cache_dir() / "miniatures" / f"{config['model_type']}-{digest}"


def teacher_of(miniature: Config) -> Config:
    """Return the config of a second miniature, which differs only in its weights."""
    return miniature | {SEED_KEY: 1}
