"""A model's first layers, as a folder of their own."""

import json
import re
import shutil
from pathlib import Path

from safetensors.torch import save_file

from rocm_rl.config.shape import read_config, shape_of, text_config
from rocm_rl.errors import UsageError
from rocm_rl.trainer.hf_folder import INDEX, HfFolder

LAYER = re.compile(r"model\.(?:language_model\.)?layers\.(\d+)\.")


def cut_model(source: Path, layers: int, out: Path) -> Path:
    config, stored = read_config(str(source)), HfFolder(source)
    shape, text = shape_of(config), text_config(config)
    least = next(index for index in range(shape.layers) if index not in shape.linear_layers) + 1
    if not least <= layers <= shape.layers:
        raise UsageError(f"--layers lies between {least} and {shape.layers} for this model.")
    for file in source.iterdir():
        if file.suffix in (".json", ".txt", ".jinja", ".model", ".py") and file.name != INDEX:
            shutil.copyfile(file, out / file.name)
    text.update({key: text[key][:layers] for key in ("layer_types", "mlp_layer_types") if text.get(key)})
    text.update({key: 0 for key in ("num_nextn_predict_layers", "mtp_num_hidden_layers") if key in text})
    text["num_hidden_layers"] = layers
    (out / "config.json").write_text(json.dumps(config, indent=1))

    files: dict[int, list[str]] = {}
    for name in (name for name in stored if "mtp" not in name):
        files.setdefault(int(match[1]) if (match := LAYER.match(name)) else -1, []).append(name)
    for layer in range(-1, layers):
        save_file(
            {name: stored[name] for name in files[layer]}, out / f"model-{layer + 1:05d}.safetensors", {"format": "pt"}
        )
    weight_map = {name: f"model-{layer + 1:05d}.safetensors" for layer in range(-1, layers) for name in files[layer]}
    (out / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    return out
