"""Present a model's folder to SGLang so that it builds the same model as transformers."""

import json
import tempfile
from pathlib import Path

from rocm_rl.config.settings import ModelSettings
from rocm_rl.models.fp8 import Fp8Format
from rocm_rl.models.rope_scaling import with_rope_flags
from rocm_rl.models.shape import Config, config_for_sglang, is_mxfp4, read_config, read_json_object
from rocm_rl.models.weight_files import INDEX, SINGLE_FILE, weight_files

DEQUANTIZE_KEY = "dequantize_mxfp4"
OLMO3_ROPE_THETA = 500_000.0  # transformers' default


def link_files(source: Path, target: Path, left_out: set[str]) -> None:
    """Link each entry of `source` into `target`, unless that has an entry of the same name."""
    for entry in source.absolute().iterdir():
        link = target / entry.name
        if entry.name not in left_out and not link.exists():
            link.symlink_to(entry)


def _folder_with_config(model: Path, config: Config, scratch: Path) -> Path:
    scratch.mkdir(mode=0o700, exist_ok=True)  # it exists only on the driver's node
    folder = Path(tempfile.mkdtemp(dir=scratch))
    (folder / "config.json").write_text(json.dumps(config, indent=1))
    link_files(model, folder, left_out=set())
    return folder


def folder_with_rope_flags(model: Path, flags: ModelSettings, scratch: Path) -> Path:
    """Return `model`, or a folder of links to it whose config has the flags' RoPE scaling."""
    if flags.rotary_scaling_factor is None:
        return model
    config = with_rope_flags(read_json_object(model / "config.json"), flags)
    return _folder_with_config(model, config, scratch)


def folder_with_fp8_config(model: Path, fp8: Fp8Format, scratch: Path) -> Path:
    """Return a folder of links whose config says FP8. `compat/fp8_loading.py` makes that true."""
    config = fp8.added_to(read_json_object(model / "config.json"))
    return _folder_with_config(model, config, scratch)


def folder_without_mxfp4(model: Path, scratch: Path) -> Path:
    """Return `model`, or a folder of links whose weights `compat/mxfp4_loading.py` dequantises."""
    config = read_json_object(model / "config.json")
    if not is_mxfp4(config):
        return model
    del config["quantization_config"]
    return _folder_with_config(model, config | {DEQUANTIZE_KEY: True}, scratch)


def _with_olmo3_rope(config: Config) -> Config:
    """Return the config with OLMo 3's RoPE in the only form that SGLang reads correctly.

    SGLang's class for that config discards `rope_parameters`, and with them any scaling. 0.5.17
    also cannot start unless `rope_scaling` holds the base.
    """
    if config.get("model_type") != "olmo3":
        return config
    parameters = config.get("rope_parameters") or {}
    rope = {"rope_theta": config.get("rope_theta", OLMO3_ROPE_THETA)}
    rope |= parameters.get("full_attention") or parameters  # sliding layers are never scaled
    rope |= config.get("rope_scaling") or {}
    rope.setdefault("rope_type", rope.get("type", "default"))
    other_keys = {key: value for key, value in config.items() if key != "rope_parameters"}
    return other_keys | {"rope_theta": rope["rope_theta"], "rope_scaling": rope}


def folder_for_sglang(model: Path, scratch: Path) -> Path:
    """Return `model`, or a folder of links to it if its config or its files would mislead SGLang.

    The user's files are never changed.
    """
    config_file = model / "config.json"
    if not config_file.is_file():
        return model

    config = _with_olmo3_rope(config_for_sglang(read_config(str(model))))
    used_files = weight_files(model)
    unused_names = {path.name for path in model.glob("*.safetensors") if path not in used_files}
    if config == read_json_object(config_file) and not unused_names:
        return model
    if used_files == [model / SINGLE_FILE]:
        unused_names.add(INDEX)

    corrected = scratch / "model"
    corrected.mkdir()
    (corrected / "config.json").write_text(json.dumps(config, indent=1))
    link_files(model, corrected, left_out=unused_names)
    return corrected
