"""Fix two things that SGLang 0.5.17 gets wrong about images. 1.0.1 has neither fault."""

import hashlib
import importlib.metadata
import os
from functools import wraps
from typing import Any

from rocm_rl.cluster.compat import import_hooks
from rocm_rl.rocm.sglang_versions import IMAGES_VARIABLE, is_release


def _keep_rows_and_columns(qwen3_5: Any) -> None:
    """Make Qwen3.5 take HIP's path on NVIDIA too.

    The fused kernel there reads only the first of a token's three positions.
    """
    layer = qwen3_5.Qwen3_5AttentionDecoderLayer
    layer.forward_prepare_cuda_fused = layer.forward_prepare_fused_gate


def _hash_grid_with_pixels(schedule_batch: Any) -> None:
    """Tell apart images that have the same patches in another grid, such as two blank pages.

    SGLang hashes only the patches, and runs the vision tower once for each hash in a batch.
    """
    item_class = schedule_batch.MultimodalDataItem
    original = item_class.set_pad_value

    @wraps(original)
    def set_pad_value(item: Any) -> None:
        is_new = item.pad_value is None
        original(item)
        grid = item.model_specific_data.get("image_grid_thw")
        if is_new and grid is not None:
            digest = hashlib.sha256(f"{item.hash} {grid.tolist()}".encode()).digest()
            item.set_hash(int.from_bytes(digest[:8], "big"))

    item_class.set_pad_value = set_pad_value


def install() -> None:
    """Call this in each of the server's processes."""
    has_images = bool(os.environ.get(IMAGES_VARIABLE))
    if not has_images or not is_release(importlib.metadata.version("sglang"), "0.5.17"):
        return
    import_hooks.after_import("sglang.srt.models.qwen3_5", _keep_rows_and_columns)
    import_hooks.after_import("sglang.srt.managers.schedule_batch", _hash_grid_with_pixels)
