"""FP8 checkpoints for tests, quantised block by block as the format's description says."""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file


def quantize_by_the_book(weight, block):
    """Return the e4m3fn matrix and its scales. This shares no code with the product."""
    row_starts = range(0, weight.shape[0], block)
    column_starts = range(0, weight.shape[1], block)
    values = torch.empty(weight.shape, dtype=torch.float8_e4m3fn)
    scales = torch.empty(len(row_starts), len(column_starts))
    for i, row in enumerate(row_starts):
        for j, column in enumerate(column_starts):
            region = slice(row, row + block), slice(column, column + block)
            part = weight[region].float()
            scales[i, j] = part.abs().max().clamp(min=1e-10) / 448
            values[region] = (part / scales[i, j]).clamp(-448, 448).to(values.dtype)
    return values, scales


def fp8_copy(source, out, block=128, scale_dtype=torch.float32):
    """Copy a model whose experts are not stacked, with its layers' projections in FP8."""
    shutil.copytree(source, out, ignore=shutil.ignore_patterns("*.safetensors*"))
    tensors = {}
    kept = ["lm_head"]
    for file in source.glob("*.safetensors"):
        for name, tensor in load_file(file).items():
            is_projection = "proj" in name and name.endswith(".weight")
            is_kept = any(word in name for word in ("eh_proj", "input_proj", "visual"))
            if is_projection and not is_kept and min(tensor.shape) >= 64:
                tensors[name], scales = quantize_by_the_book(tensor, block)
                tensors[f"{name}_scale_inv"] = scales.to(scale_dtype)
            else:
                tensors[name] = tensor
                kept.append(name.removesuffix(".weight"))
    save_file(tensors, out / "model.safetensors", {"format": "pt"})

    config = json.loads((out / "config.json").read_text())
    config["quantization_config"] = {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [block, block],
        "modules_to_not_convert": kept,
    }
    (out / "config.json").write_text(json.dumps(config))
    return out


def dequantized_by_transformers(folder):
    """Load an FP8 checkpoint with transformers, as a plain fp32 model."""
    import transformers

    dequantizing = transformers.FineGrainedFP8Config(dequantize=True)
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, quantization_config=dequantizing
    )
