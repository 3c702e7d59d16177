"""Attention of one new token a sequence over the KV pool, in one launch, for batches that fill the GPU unsplit.

`q` and `out` are [sequences, heads, size], the pools [slots, groups, size]. Sequence i's tokens lie in the slots
`slots[edges[i]:edges[i + 1]]`.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE = 4096  # values of the keys that a program reads at once
LAUNCH = {"num_warps": 1, "num_stages": 3}  # the fastest on an H200 that spills no register on gfx950


def plain_attend(
    q: Tensor, keys: Tensor, values: Tensor, out: Tensor, edges: Tensor, slots: Tensor, scale: float
) -> None:
    for index, queries in enumerate(q.float().unflatten(1, (keys.shape[1], -1))):
        own = slots[edges[index] : edges[index + 1]]
        weights = (scale * torch.einsum("ghd,tgd->ght", queries, keys[own].float())).softmax(-1)
        out[index] = torch.einsum("ght,tgd->ghd", weights, values[own].float()).flatten(0, 1)


@triton.jit
def _attend(
    q, keys, values, out, edges, slots, scale, q_stride, out_stride, pool_stride,
    PER: tl.constexpr, ROWS: tl.constexpr, SIZE: tl.constexpr, TOKENS: tl.constexpr,
):  # fmt: skip
    # Neighbouring programs read the groups of the same slots, which lie side by side.
    group, sequence = tl.program_id(0), tl.program_id(1)
    rows, columns = tl.arange(0, ROWS)[:, None], tl.arange(0, SIZE)[None, :]
    heads = (group * PER + rows) * SIZE + columns
    queries = tl.load(q + sequence * q_stride + heads, rows < PER, 0)
    top, total = tl.full((ROWS,), -1e30, tl.float32), tl.zeros((ROWS,), tl.float32)
    mixed = tl.zeros((ROWS, SIZE), tl.float32)
    end = tl.load(edges + sequence + 1)
    for start in range(tl.load(edges + sequence), end, TOKENS):
        at = start + tl.arange(0, TOKENS)
        slot = tl.load(slots + tl.minimum(at, end - 1)).to(tl.int64)  # past the end, the last again: no masked loads
        places = slot[:, None] * pool_stride + group * SIZE + columns
        k, v = tl.load(keys + places), tl.load(values + places)
        scores = tl.dot(queries, tl.trans(k), input_precision="ieee") * (scale * 1.4426950408889634)  # to base 2
        scores = tl.where(at[None, :] < end, scores, -1e30)
        higher = tl.maximum(top, tl.max(scores, 1))
        odds, shrink = tl.exp2(scores - higher[:, None]), tl.exp2(top - higher)
        mixed = tl.dot(odds.to(v.dtype), v, mixed * shrink[:, None], input_precision="ieee")
        top, total = higher, total * shrink + tl.sum(odds, 1)
    tl.store(out + sequence * out_stride + heads, mixed / total[:, None], rows < PER)


def attend(q: Tensor, keys: Tensor, values: Tensor, out: Tensor, edges: Tensor, slots: Tensor, scale: float) -> None:
    _, groups, size = keys.shape
    per = q.shape[1] // groups
    constants = per, max(16, triton.next_power_of_2(per)), size, max(16, TILE // size)
    strides = q.stride(0), out.stride(0), keys.stride(0)
    _attend[groups, len(q)](q, keys, values, out, edges, slots, scale, *strides, *constants, **LAUNCH)


def suits(q: Tensor, keys: Tensor, values: Tensor) -> bool:
    """With fewer programs than this, splitting each sequence among several, as SGLang does, is faster."""
    laid_out = keys.dim() == 3 and keys.stride() == values.stride() and keys.stride()[1:] == q.stride()[1:]
    if not (laid_out and keys.shape == values.shape and keys.shape[2] in (64, 128, 256)):
        return False
    units = torch.cuda.get_device_properties(q.device).multi_processor_count
    return q.dtype == keys.dtype == torch.bfloat16 and len(q) * keys.shape[1] >= 3 * units
