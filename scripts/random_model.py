"""Write a real model's shape with random weights, for measurements.

    python scripts/random_model.py NAME FOLDER

The model has no end-of-text token, so every response runs to its limit. Its prompts are 128 tokens
long.
"""

import json
import random
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file

from rocm_rl.models.miniature.mtp import as_published
from rocm_rl.models.miniature.shrink import vision_token_ids
from rocm_rl.models.miniature.tokenizer import write_processor, write_tokenizer
from rocm_rl.models.miniature.warm_up import plain_model
from rocm_rl.models.shape import Config, ModelShape, read_config, shape_of, text_config
from rocm_rl.models.weight_files import INDEX

VALUES_PER_FILE = 1 << 30
PROMPTS = 512
PROMPT_TOKENS = 128
QWEN3_SMALL = {
    "num_hidden_layers": 28,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_attention_heads": 16,
}
QWEN3_MEDIUM = QWEN3_SMALL | {"hidden_size": 2048, "intermediate_size": 6144}
QWEN25_SMALL = {
    "num_hidden_layers": 28,
    "hidden_size": 1536,
    "intermediate_size": 8960,
    "num_attention_heads": 12,
    "num_key_value_heads": 2,
    "model_type": "qwen2",
    "attention_bias": True,
}
# Shapes that the package does not ship, as their differences from one that it does.
DERIVED = {
    "Qwen/Qwen3-0.6B": ("Qwen/Qwen3-4B", QWEN3_SMALL),
    "Qwen/Qwen3-1.7B": ("Qwen/Qwen3-4B", QWEN3_MEDIUM),
    "Qwen/Qwen2.5-1.5B": ("Qwen/Qwen3-4B", QWEN25_SMALL),
    "Qwen/Qwen3-30B-A3B-4-layers": ("Qwen/Qwen3-30B-A3B", {"num_hidden_layers": 4}),
}


def config_of(name: str) -> Config:
    shipped, differences = DERIVED.get(name, (name, {}))
    config = read_config(shipped) | differences
    text_config(config)["eos_token_id"] = None
    if "vision_config" in config:
        config |= vision_token_ids()
        config["vision_config"]["deepstack_visual_indexes"] = []
    config["architectures"] = [shape_of(config).traits.architecture]
    config["dtype"] = "bfloat16"
    return config


def _mean_of(name: str, shape: ModelShape) -> float:
    """Return 1 for the weight of a norm that scales by it, and 0 for any other tensor."""
    is_norm_weight = "norm" in name and "bias" not in name
    is_zero_centred = shape.traits.zero_centred_norms and "linear_attn" not in name
    return 1.0 if is_norm_weight and not is_zero_centred else 0.0


def _deviation_of(name: str, shape: ModelShape) -> float:
    """Return a tensor's standard deviation.

    With small embeddings, the router sees little but an average of the context. Nearly all tokens
    then go to the same few experts, whereas a trained model spreads them.
    """
    return 1.0 if shape.experts and "embed_tokens" in name else 0.02


def _write_weights(config: Config, folder: Path) -> None:
    shape = shape_of(config)
    with torch.device("meta"):
        placeholders = as_published(dict(plain_model(config).named_parameters()), shape)
    last_name = list(placeholders)[-1]
    device = "cuda" if torch.cuda.is_available() else "cpu"

    weight_map: dict[str, str] = {}
    pending = {}
    file_count = 0
    for name, placeholder in placeholders.items():
        noise = torch.randn(placeholder.shape, device=device)
        values = _mean_of(name, shape) + _deviation_of(name, shape) * noise
        pending[name] = values.bfloat16().cpu()
        is_full = sum(tensor.numel() for tensor in pending.values()) > VALUES_PER_FILE
        if is_full or name == last_name:
            file_count += 1
            file_name = f"model-{file_count:05d}.safetensors"
            save_file(pending, folder / file_name, {"format": "pt"})
            weight_map |= dict.fromkeys(pending, file_name)
            pending = {}
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))


def _write_tokenizer_without_eos(folder: Path) -> None:
    write_tokenizer(folder)
    path = folder / "tokenizer_config.json"
    tokenizer_config = json.loads(path.read_text())
    path.write_text(json.dumps(tokenizer_config | {"eos_token": None}))


def _write_prompts(folder: Path) -> None:
    rng = random.Random(0)
    with (folder / "prompts.jsonl").open("w") as file:
        for _ in range(PROMPTS):
            digits = rng.choices("0123456789", k=PROMPT_TOKENS)  # each digit is one token
            print(json.dumps({"prompt": "".join(digits), "label": "0"}), file=file)


def write_model(name: str, folder: Path) -> Path:
    """Write the model, unless the folder already has it. The config is written last."""
    if (folder / "config.json").exists():
        return folder
    folder.mkdir(parents=True, exist_ok=True)
    config = config_of(name)
    _write_weights(config, folder)
    _write_tokenizer_without_eos(folder)
    write_processor(folder, config)
    _write_prompts(folder)
    (folder / "config.json").write_text(json.dumps(config, indent=1))
    return folder


if __name__ == "__main__":
    write_model(sys.argv[1], Path(sys.argv[2]))
