"""Find the trainer's attention kernels that can serve a job, by their --attention-backend."""

from rocm_rl.config.errors import UsageError
from rocm_rl.config.settings import Settings
from rocm_rl.models.blocks import blocks_of
from rocm_rl.models.shape import ModelShape

TRITON_HEAD_SIZES = (64, 128)
# The kernels of our attention layer. Every other backend but `local` is Transformer Engine's.
OWN_ATTENTION = {
    "torch": "torch's flash kernel",
    "sdpa": "torch's SDPA",
    "triton": "our Triton kernel",
}


def _obstacle_to_packed_attention(settings: Settings, shape: ModelShape) -> str | None:
    """Return what keeps a job from attending to all its sequences in one call, if anything."""
    attention = blocks_of(shape).attention
    if settings.batching.qkv_format != "thd":
        return "--qkv-format bshd"
    if settings.parallel.context_parallel_size > 1:
        return "context parallelism"
    if settings.layers.attention_dropout:
        return "--attention-dropout"
    if settings.model.dtype != "bf16":
        return f"--dtype {settings.model.dtype}"
    if not settings.layers.fused_kernels:
        return "--no-fused-kernels"
    if attention.key_dim < attention.value_dim:
        return "values that are larger than the keys"
    return None


def _unsupported_feature(backend: str, settings: Settings, shape: ModelShape) -> str | None:
    """Return a feature of the job that this kernel of our attention layer lacks, if any."""
    if backend == "sdpa":
        return None
    head_size = blocks_of(shape).attention.key_dim
    if backend == "triton" and head_size not in TRITON_HEAD_SIZES:
        return f"heads of size {head_size}"
    return _obstacle_to_packed_attention(settings, shape)


def possible_backends(settings: Settings, shape: ModelShape) -> list[str]:
    """Return the kernel that the flags name, or else a trial's candidates, the vendor's first."""
    named = settings.layers.attention_backend
    uses_te = settings.layers.transformer_impl != "local"
    if named in OWN_ATTENTION:
        return [named]
    if uses_te and named and named != "local":
        return [named]

    backends = []
    if uses_te and named is None:
        backends.append("auto")
    # SDPA takes one call for each sequence, so it serves only where the flash kernel cannot.
    if _obstacle_to_packed_attention(settings, shape):
        backends.append("sdpa")
    else:
        backends.append("torch")
    if not _unsupported_feature("triton", settings, shape):
        backends.append("triton")
    return backends


def check_named_attention(settings: Settings, shape: ModelShape) -> None:
    """Refuse an --attention-backend that cannot serve the job."""
    backend = settings.layers.attention_backend
    if backend not in OWN_ATTENTION:
        return
    feature = _unsupported_feature(backend, settings, shape)
    if feature:
        raise UsageError(
            f"--attention-backend {backend} does not support {feature}. "
            "Leave it out, and a trial picks a kernel."
        )
