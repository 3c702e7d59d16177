"""Causal attention over all the sequences of a packed micro-batch in one call: of our flash kernel, or of torch's."""

from collections.abc import Callable
from functools import cache, partial
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor
from triton import TritonError

from rocm_rl.trainer.kernels.flash import Flash
from rocm_rl.trainer.segments import link_table

Kernel = Callable[[Tensor, Tensor, Tensor, Tensor, int, float | None, Tensor | None], Tensor]
SHORT = 4096  # tokens of a sequence, up to which ours was the faster on an H100. At 16,384 they were level


def plain_packed_attention(q: Tensor, k: Tensor, v: Tensor, lengths: list[int], prompts: list[int | None]) -> Tensor:
    """[tokens, heads, size] in and out. `prompts` has, for each sequence, the one that it continues."""
    owners = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
    continued = torch.tensor([-1 if prompt is None else prompt for prompt in prompts])[owners]
    sees = ((owners[:, None] == owners) | (continued[:, None] == owners)).tril().to(q.device)
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    q, k, v = (x.transpose(0, 1) for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, sees).transpose(0, 1)


def torch_flash(
    q: Tensor, k: Tensor, v: Tensor, edges: Tensor, longest: int, scale: float | None, links: Tensor | None
) -> Tensor:
    assert links is None
    return torch.ops.aten._flash_attention_forward(
        q, k, v, edges, edges, longest, longest, 0.0, True, False, scale=scale
    )[0]


def _suits_ours(size: int, dtype: torch.dtype) -> bool:
    return size in (64, 128) and dtype == torch.bfloat16


def can_share_prompts(heads: int, groups: int, size: int, dtype: torch.dtype) -> bool:
    """Only our kernel can."""
    return _suits_ours(size, dtype) and is_sound(Flash.apply, heads, groups, size, dtype, shared=True)


def kernel_for(q: Tensor, k: Tensor, longest: int, shared: bool = False) -> Kernel | None:
    if shared:
        return Flash.apply if can_share_prompts(q.shape[1], k.shape[1], k.shape[2], q.dtype) else None
    ours_first = longest <= SHORT and _suits_ours(q.shape[2], q.dtype)
    candidates: list[Kernel] = [Flash.apply, torch_flash] if ours_first else [torch_flash]
    return next((kernel for kernel in candidates if is_sound(kernel, q.shape[1], *k.shape[1:], q.dtype)), None)


@cache
def is_sound(kernel: Kernel, heads: int, groups: int, size: int, dtype: torch.dtype, shared: bool = False) -> bool:
    """Tried once against the plain version: torch's operator is private, and each backend takes other shapes."""
    lengths = [37, 100, 71]
    prompts: list[int | None] = [None, 0, 0] if shared else [None] * 3
    on_gpu = partial(torch.tensor, dtype=torch.int32, device="cuda")
    edges = on_gpu([0, *accumulate(lengths)])
    links = on_gpu(link_table(lengths, prompts)) if shared else None
    rng = torch.Generator("cuda").manual_seed(0)
    shapes = [(sum(lengths), count, size) for count in (heads, groups, groups)]
    inputs = [torch.randn(shape, device="cuda", generator=rng).requires_grad_() for shape in shapes]
    with torch.enable_grad():
        try:
            q, k, v = (x.to(dtype) for x in inputs)
            outs = (
                kernel(q, k, v, edges, max(lengths), None, links).float(),
                plain_packed_attention(inputs[0], inputs[1], inputs[2], lengths, prompts),
            )
            ours, plain = ([out, *torch.autograd.grad(out.square().sum(), inputs)] for out in outs)
        except (RuntimeError, TritonError):
            return False
    return all((one - other).norm() < 0.03 * other.norm() for one, other in zip(ours, plain, strict=True))
