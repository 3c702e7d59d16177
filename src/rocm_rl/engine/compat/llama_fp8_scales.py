"""Let the Llama of SGLang 0.5.17 and 1.0.1 load block-wise FP8.

Its loader renames every `weight_scale_inv` to `weight_scale`, for Mistral's per-tensor format. A
block-wise model has no such parameter, so its scales are skipped and its output is garbage.
"""

from rocm_rl.cluster.compat import import_hooks

MODEL_MODULE = "sglang.srt.models.llama"
ALWAYS = 'if name.endswith(".weight_scale_inv"):'
UNLESS_BLOCK_WISE = (
    'if name.endswith(".weight_scale_inv") '
    'and not any(key.endswith(".weight_scale_inv") for key in params_dict):'
)


def install() -> None:
    """Call this in each of the server's processes."""
    import_hooks.edit_source(MODEL_MODULE, lambda source: source.replace(ALWAYS, UNLESS_BLOCK_WISE))
