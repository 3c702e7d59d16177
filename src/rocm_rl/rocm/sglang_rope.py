"""Make SGLang's deepseek_v2.py relabel a rope as deepseek_yarn only when the model declares yarn.

SGLang 0.5.10 to 1.0.1 relabel any rope_scaling, and transformers 5 gives one to every model (plain-rope-tagged-yarn).
This file needs only the standard library, so it also runs alone: `python3 sglang_rope.py [deepseek_v2.py]`.
"""

import importlib.util
import shutil
import sys
from pathlib import Path

ORIGINAL = """
        if rope_scaling:
            rope_scaling["rope_type"] = "deepseek_yarn"
"""
# The constructor goes on to take any rope_scaling for yarn, so a plain one must become None.
PATCHED = """
        if rope_scaling:  # rocm-rl: only a declared yarn is deepseek_yarn
            declared = rope_scaling.get("rope_type") or rope_scaling.get("type") or "default"
            if declared in ("yarn", "deepseek_yarn"):
                rope_scaling["rope_type"] = "deepseek_yarn"
            elif declared == "default":
                rope_scaling = None
"""


def installed() -> Path | None:
    spec = importlib.util.find_spec("sglang")
    return Path(spec.origin).parent / "srt/models/deepseek_v2.py" if spec and spec.origin else None


def state(source: str) -> str:
    counts = source.count(ORIGINAL), source.count(PATCHED)
    return {(1, 0): "unpatched", (0, 1): "patched"}.get(counts, "unknown")


def apply(path: Path | None = None) -> str:
    """Says what it did. Raises ValueError or OSError, and then has changed nothing."""
    if not (path := path or installed()):
        raise ValueError("SGLang is not installed. Name its deepseek_v2.py.")
    path = path.resolve()
    source = path.read_text(encoding="utf-8")
    if state(source) == "unknown":
        raise ValueError(f"{path} does not hold the lines that this patch knows, so it was left as it is.")
    if state(source) == "patched":
        return f"{path} is already patched."
    draft = path.with_suffix(".patched")
    draft.write_text(source.replace(ORIGINAL, PATCHED), encoding="utf-8")
    shutil.copymode(path, draft)
    draft.replace(path)
    return f"Patched {path}."


if __name__ == "__main__":
    try:
        print(apply(*map(Path, sys.argv[1:2])))
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
