"""Keep SGLang 0.5.17 and 1.0.1 from scrambling the buffers of a model that has no family here.

SGLang skips only the constants that it knows by name. No weight update could restore another one,
such as the scale of Gemma's embedding. No buffer is ever trained, so the check loses nothing.
"""

from typing import Any

from rocm_rl.cluster.compat import import_hooks
from rocm_rl.models.families import FAMILIES

CHECKER_MODULES = ("sglang.srt.utils.weight_checker", "sglang.srt.model_executor.weight_checker")
FAMILY_CLASSES = {family.architecture for family in FAMILIES.values()}


def _keep_buffers(weight_checker: Any) -> None:
    original = weight_checker.WeightChecker._reset_tensors

    def reset_tensors(checker: Any, *args: Any, **kwargs: Any) -> None:
        model = checker._get_model()
        buffers = [] if type(model).__name__ in FAMILY_CLASSES else list(model.buffers())
        copies = [buffer.clone() for buffer in buffers]
        original(checker, *args, **kwargs)
        for buffer, copy in zip(buffers, copies, strict=True):
            buffer.copy_(copy)

    weight_checker.WeightChecker._reset_tensors = reset_tensors


def install() -> None:
    for module in CHECKER_MODULES:
        import_hooks.after_import(module, _keep_buffers)
