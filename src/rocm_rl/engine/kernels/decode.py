"""Decode attention over the KV pool, with one new token a sequence.

`q` and `out` are [sequences, heads, head_dim], and the pools are [slots, KV heads, head_dim].
Sequence i's tokens lie in the slots `kv_indices[kv_indptr[i]:kv_indptr[i + 1]]`. The pools may be
in FP8, without scales. Queries and probabilities then keep 16 bits, unlike in SGLang's kernel.

One program for each sequence would keep the GPU waiting for the longest, and nearly idle in a
rollout's tail. So the sequences are laid end to end, and cut into as many equal chunks as the GPU
can work on at once. A piece is what sequence i and chunk j have in common, and has the number
i + j. One launch attends to each chunk's pieces, and a second merges each sequence's pieces. The
kernels are in `decode_kernels.py`.

    sequences  |0      |1                      |2  |
    chunks     |0          |1          |2          |
    pieces     |0      |1  |2          |3      |4  |
"""

from dataclasses import dataclass, replace

import torch
import triton
from torch import Tensor

from rocm_rl.engine.kernels import launching
from rocm_rl.engine.kernels.decode_kernels import attend_to_chunk_kernel, merge_pieces_kernel

HEAD_DIMS = (64, 128, 256)
FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2)
MANY_PIECES = 12  # for a batch's average sequence. Fewer are merged by one warp


@dataclass(frozen=True)
class AttentionTiling:
    """A program reads `key_values` values of the keys at once: BLOCK_N * HEAD_DIM."""

    key_values: int
    num_warps: int
    num_stages: int
    programs_per_unit: int
    merge_values: int  # the most values of the pieces' outputs that a program merges at once


# This is the fastest on an H200.
BF16_TILING = AttentionTiling(
    key_values=4096, num_warps=1, num_stages=5, programs_per_unit=4, merge_values=8192
)
# A program reads half the bytes of an FP8 pool. So twice as many run at once, and leave twice the
# pieces.
FP8_TILING = replace(BF16_TILING, programs_per_unit=8, merge_values=16384)


def _read_slots(pool: Tensor, slots: Tensor) -> Tensor:
    """Return the slots' values in fp32. Not every release of torch can index FP8."""
    return pool.view(torch.uint8)[slots].view(pool.dtype).float()


def plain_attend(
    q: Tensor,
    k_pool: Tensor,
    v_pool: Tensor,
    out: Tensor,
    kv_indptr: Tensor,
    kv_indices: Tensor,
    scale: float,
) -> None:
    """Write each sequence's attention output into `out`, in plain torch."""
    num_kv_heads = k_pool.shape[1]
    grouped_q = q.float().unflatten(1, (num_kv_heads, -1))
    for sequence, queries in enumerate(grouped_q):
        slots = kv_indices[kv_indptr[sequence] : kv_indptr[sequence + 1]]
        scores = scale * torch.einsum("ghd,tgd->ght", queries, _read_slots(k_pool, slots))
        probs = scores.softmax(-1)
        grouped_out = torch.einsum("ght,tgd->ghd", probs, _read_slots(v_pool, slots))
        out[sequence] = grouped_out.flatten(0, 1)


def compute_units(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


def _tiling_for(k_pool: Tensor) -> AttentionTiling:
    return FP8_TILING if k_pool.dtype in FP8_DTYPES else BF16_TILING


def _num_chunks(k_pool: Tensor) -> int:
    num_kv_heads = k_pool.shape[1]
    programs_per_unit = _tiling_for(k_pool).programs_per_unit
    return max(1, programs_per_unit * compute_units(k_pool.device) // num_kv_heads)


def is_small_batch(q: Tensor, k_pool: Tensor) -> bool:
    """Say whether the sequences have many pieces. Another build of the kernel then merges them."""
    return _num_chunks(k_pool) > MANY_PIECES * len(q)


def attend(
    q: Tensor,
    k_pool: Tensor,
    v_pool: Tensor,
    out: Tensor,
    kv_indptr: Tensor,
    kv_indices: Tensor,
    scale: float,
) -> None:
    """Compute `plain_attend` in two launches: over the chunks, and then to merge their pieces."""
    batch_size, num_heads, head_dim = q.shape
    num_kv_heads = k_pool.shape[1]
    group_size = num_heads // num_kv_heads
    tiling = _tiling_for(k_pool)
    num_chunks = _num_chunks(k_pool)
    num_pieces = batch_size + num_chunks - 1
    piece_out = q.new_empty(num_pieces, num_heads, head_dim, dtype=torch.float32)
    piece_lse = piece_out.new_empty(num_pieces, num_heads)
    common = {
        "HEAD_DIM": head_dim,
        "BLOCK_N": max(16, tiling.key_values // head_dim),
        "NUM_CHUNKS": num_chunks,
    }

    attend_to_chunk_kernel[num_kv_heads, num_chunks](
        q,
        k_pool,
        v_pool,
        piece_out,
        piece_lse,
        kv_indptr,
        kv_indices,
        scale,
        batch_size,
        stride_q=q.stride(0),
        stride_kv=k_pool.stride(0),
        GROUP_SIZE=group_size,
        BLOCK_H=max(16, triton.next_power_of_2(group_size)),
        num_warps=tiling.num_warps,
        num_stages=launching.pipeline_stages(tiling.num_stages),
        **common,
    )
    has_many_pieces = is_small_batch(q, k_pool)
    merge_pieces_kernel[num_heads, batch_size](
        piece_out,
        piece_lse,
        out,
        kv_indptr,
        batch_size,
        stride_out=out.stride(0),
        BLOCK_PIECES=tiling.merge_values // head_dim if has_many_pieces else 4,
        num_warps=4 if has_many_pieces else 1,
        **common,
    )


def is_supported(q: Tensor, k_pool: Tensor, v_pool: Tensor) -> bool:
    """Return whether the kernels support these tensors."""
    if k_pool.dim() != 3 or k_pool.shape != v_pool.shape:
        return False
    if k_pool.stride() != v_pool.stride() or k_pool.stride()[1:] != q.stride()[1:]:
        return False
    if q.dtype != torch.bfloat16 or k_pool.dtype not in (q.dtype, *FP8_DTYPES):
        return False
    return k_pool.shape[2] in HEAD_DIMS
