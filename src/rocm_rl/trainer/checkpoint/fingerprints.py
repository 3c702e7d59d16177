"""Fingerprint the weights that a checkpoint depends on and does not hold.

A checkpoint of adapters needs its base model. One of a whole model still needs the tensors that
were not trained. A job that resumes also needs the reference model and the teacher that it had.
"""

import hashlib
from collections.abc import Iterable
from pathlib import Path

from rocm_rl.config.errors import UsageError
from rocm_rl.models.fp8 import SCALE_SUFFIX
from rocm_rl.models.shape import ModelShape, read_config, shape_of
from rocm_rl.trainer.checkpoint import store
from rocm_rl.trainer.weights.hf_folder import HfFolder

# A model with more values is sampled, so that a fingerprint takes seconds at any size.
MAX_VALUES = 1 << 26
BLOCKS_PER_TENSOR = 4
# The keys of a manifest's `fingerprints`, and what messages call those weights.
ROLES = {
    "base": "base weights",
    "vision": "vision weights",
    "mtp": "MTP weights",
    "reference": "reference weights",
    "teacher": "teacher weights",
}


def _fingerprint(folder: HfFolder, names: Iterable[str]) -> str:
    """Hash the tensors' names, shapes and values. Their files and their dtype do not count."""
    names = sorted(names)
    # Dequantising a whole model would take long, so its FP8 values and its scales are sampled.
    names += [name + SCALE_SUFFIX for name in names if folder.is_quantized(name)]
    values_per_tensor = MAX_VALUES // max(1, len(names))
    values_per_block = values_per_tensor // BLOCKS_PER_TENSOR
    digest = hashlib.sha256()
    for name in names:
        tensor = folder.as_stored(name)
        digest.update(f"{name} {tuple(tensor.shape)}".encode())
        for block in tensor.flatten().tensor_split(BLOCKS_PER_TENSOR):
            values = block[:values_per_block].float()
            digest.update(values.numpy().tobytes())
    return digest.hexdigest()


def base_fingerprint(weights: Path) -> str:
    """Return the fingerprint of a whole Hugging Face model."""
    folder = HfFolder(weights)
    shape = shape_of(read_config(str(weights)))
    return _fingerprint(folder, folder.keys() - shape.copies().keys())


def source_fingerprints(
    weights: Path, shape: ModelShape, lora: bool, trains_mtp: bool
) -> dict[str, str]:
    """Return, by role, the fingerprints of the starting weights that a checkpoint will not hold."""
    if lora:
        return {"base": base_fingerprint(weights)}
    folder = HfFolder(weights)
    prefixes = {"vision": "model.visual."}
    if not trains_mtp:
        prefixes["mtp"] = shape.mtp_prefix
    fingerprints = {}
    for role, prefix in prefixes.items():
        names = [name for name in folder if name.startswith(prefix)]
        if names:
            fingerprints[role] = _fingerprint(folder, names)
    return fingerprints


def changed_roles(manifest: store.Manifest, current: dict[str, str]) -> list[str]:
    """Return the roles whose weights differ from those that the checkpoint was trained with."""
    saved = manifest.fingerprints
    source = Path(manifest.source)
    if manifest.lora and not saved and (source / "config.json").exists():
        # This checkpoint has no fingerprint, but it names its base model.
        saved = {"base": base_fingerprint(source)}
    comparable = [role for role in ROLES if role in saved and role in current]
    return [role for role in comparable if saved[role] != current[role]]


def require_same_source(checkpoint: Path, weights: Path) -> None:
    """Refuse to complete a checkpoint with other weights than those that it was trained with."""
    manifest = store.read_manifest(checkpoint)
    shape = shape_of(manifest.config)
    current = source_fingerprints(weights, shape, lora=bool(manifest.lora), trains_mtp=manifest.mtp)
    changed = changed_roles(manifest, current)
    if changed:
        raise UsageError(
            f"{weights} has other {ROLES[changed[0]]} than those that {checkpoint} was trained "
            f"with. They came from {manifest.source_name}. Give that model as --hf-checkpoint."
        )
