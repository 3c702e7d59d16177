"""The Triton kernels of decode attention. `decode.py` explains the pieces, and launches them.

A program holds the GROUP_SIZE query heads of one KV head, padded to BLOCK_H, and reads BLOCK_N
tokens of the KV pool at a time. Scores are in base 2.
"""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
# Starting on a sequence takes as long as reading about so many tokens. So the sequences are laid
# out with this gap between them, and a chunk of many short ones holds fewer tokens.
GAP = tl.constexpr(64)
BLOCK_BATCH = tl.constexpr(256)


@triton.jit
def _load_even_and_odd(
    v_ptr, slots, kv_head, stride_kv, dtype: tl.constexpr, HEAD_DIM: tl.constexpr
):
    """Return the even columns of a KV head's FP8 values, and the odd ones.

    The product needs the values transposed. Hopper does that to a tile of 16-bit numbers in one
    instruction, and to 8-bit ones byte by byte. So two neighbours are loaded as one number.
    """
    fp8_type: tl.constexpr = v_ptr.dtype.element_ty
    columns = kv_head * (HEAD_DIM // 2) + tl.arange(0, HEAD_DIM // 2)
    pair_ptr = v_ptr.to(tl.pointer_type(tl.uint16))
    pairs = tl.load(pair_ptr + slots[:, None] * (stride_kv // 2) + columns[None, :])
    even = pairs.to(tl.uint8).to(fp8_type, bitcast=True)
    odd = (pairs >> 8).to(tl.uint8).to(fp8_type, bitcast=True)
    return even.to(dtype), odd.to(dtype)


@triton.jit
def _attend(
    q_ptr,
    k_ptr,
    v_ptr,
    kv_indices,
    kv_start,
    kv_end,
    scale,
    stride_kv,
    GROUP_SIZE: tl.constexpr,
    BLOCK_H: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    """Return one group's outputs over `kv_indices[kv_start:kv_end]`, and their log-sum-exp."""
    # Neighbouring programs read the KV heads of the same slots, which lie side by side.
    kv_head = tl.program_id(0)
    offs_h = tl.arange(0, BLOCK_H)[:, None]
    offs_d = tl.arange(0, HEAD_DIM)[None, :]
    heads = kv_head * GROUP_SIZE + offs_h
    q = tl.load(q_ptr + heads * HEAD_DIM + offs_d, mask=offs_h < GROUP_SIZE, other=0)
    IS_FP8: tl.constexpr = k_ptr.dtype.element_ty.is_fp8()
    if IS_FP8 and q.dtype == tl.bfloat16:
        # FP8 widens to fp16 in one instruction, and to bf16 in several.
        q = q.to(tl.float16)

    # The online softmax: the running maximum, the running sum, and the weighted values.
    m_i = tl.full((BLOCK_H,), -1e30, tl.float32)
    l_i = tl.zeros((BLOCK_H,), tl.float32)
    # FP8 values come as their even and their odd columns, and each half has its own sum.
    acc = tl.zeros((BLOCK_H, HEAD_DIM // 2 if IS_FP8 else HEAD_DIM), tl.float32)
    odd_acc = tl.zeros_like(acc)
    for start_n in range(kv_start, kv_end, BLOCK_N):
        offs_n = start_n + tl.arange(0, BLOCK_N)
        # Past the end the last token is read again, so that no load needs a mask.
        slots = tl.load(kv_indices + tl.minimum(offs_n, kv_end - 1)).to(tl.int64)
        kv_offsets = slots[:, None] * stride_kv + kv_head * HEAD_DIM + offs_d
        k = tl.load(k_ptr + kv_offsets).to(q.dtype)
        if IS_FP8:
            v, odd_v = _load_even_and_odd(v_ptr, slots, kv_head, stride_kv, q.dtype, HEAD_DIM)
        else:
            v = tl.load(v_ptr + kv_offsets).to(q.dtype)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * (scale * LOG2_E)
        scores = tl.where(offs_n[None, :] < kv_end, scores, -1e30)
        m_new = tl.maximum(m_i, tl.max(scores, 1))
        probs = tl.exp2(scores - m_new[:, None])
        rescale = tl.exp2(m_i - m_new)
        acc = tl.dot(probs.to(v.dtype), v, acc * rescale[:, None], input_precision="ieee")
        if IS_FP8:
            odd_acc *= rescale[:, None]
            odd_acc = tl.dot(probs.to(v.dtype), odd_v, odd_acc, input_precision="ieee")
        l_i = l_i * rescale + tl.sum(probs, 1)
        m_i = m_new
    if IS_FP8:
        acc = tl.interleave(acc, odd_acc)
    return acc / l_i[:, None], m_i + tl.log2(l_i)


@triton.jit
def _chunk_length(kv_indptr, batch_size, NUM_CHUNKS: tl.constexpr, BLOCK_N: tl.constexpr):
    """Return the length of a chunk, gaps included, which is a whole number of blocks."""
    total_length = tl.load(kv_indptr + batch_size) + GAP * (batch_size - 1)
    return BLOCK_N * tl.maximum(1, tl.cdiv(total_length, NUM_CHUNKS * BLOCK_N))


@triton.jit
def _sequences_in(chunk_start, chunk_end, kv_indptr, batch_size):
    """Return the first sequence that ends after the chunk's start, and the first after its end."""
    num_ended = 0
    num_begun = 0
    for first in range(0, batch_size, BLOCK_BATCH):
        sequences = first + tl.arange(0, BLOCK_BATCH)
        exists = sequences < batch_size
        starts = tl.load(kv_indptr + sequences, mask=exists) + GAP * sequences
        ends = tl.load(kv_indptr + sequences + 1, mask=exists) + GAP * sequences
        num_ended += tl.sum((exists & (ends <= chunk_start)).to(tl.int32))
        num_begun += tl.sum((exists & (starts < chunk_end)).to(tl.int32))
    return num_ended, num_begun


@triton.jit(do_not_specialize=["batch_size"])
def attend_to_chunk_kernel(
    q_ptr,
    k_ptr,
    v_ptr,
    piece_out_ptr,
    piece_lse_ptr,
    kv_indptr,
    kv_indices,
    scale,
    batch_size,
    stride_q,
    stride_kv,
    GROUP_SIZE: tl.constexpr,
    BLOCK_H: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_N: tl.constexpr,
    NUM_CHUNKS: tl.constexpr,
):
    """Attend over each piece of one chunk. The grid is (KV heads, chunks)."""
    kv_head = tl.program_id(0)
    chunk = tl.program_id(1)
    chunk_length = _chunk_length(kv_indptr, batch_size, NUM_CHUNKS, BLOCK_N)
    chunk_start = chunk * chunk_length
    chunk_end = chunk_start + chunk_length
    first_sequence, end_sequence = _sequences_in(chunk_start, chunk_end, kv_indptr, batch_size)

    offs_h = tl.arange(0, BLOCK_H)
    offs_d = tl.arange(0, HEAD_DIM)
    for sequence in range(first_sequence, end_sequence):
        gaps = GAP * sequence
        kv_start = tl.maximum(tl.load(kv_indptr + sequence), chunk_start - gaps)
        kv_end = tl.minimum(tl.load(kv_indptr + sequence + 1), chunk_end - gaps)
        out, lse = _attend(
            q_ptr + sequence * stride_q, k_ptr, v_ptr, kv_indices, kv_start, kv_end, scale,
            stride_kv, GROUP_SIZE, BLOCK_H, HEAD_DIM, BLOCK_N,
        )  # fmt: skip

        piece = sequence + chunk
        rows = (piece * tl.num_programs(0) + kv_head) * GROUP_SIZE + offs_h
        out_ptrs = piece_out_ptr + rows[:, None] * HEAD_DIM + offs_d[None, :]
        tl.store(out_ptrs, out, mask=offs_h[:, None] < GROUP_SIZE)
        tl.store(piece_lse_ptr + rows, lse, mask=offs_h < GROUP_SIZE)


@triton.jit(do_not_specialize=["batch_size"])
def merge_pieces_kernel(
    piece_out_ptr,
    piece_lse_ptr,
    out_ptr,
    kv_indptr,
    batch_size,
    stride_out,
    BLOCK_PIECES: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_N: tl.constexpr,
    NUM_CHUNKS: tl.constexpr,
):
    """Merge the outputs of a sequence's pieces. The grid is (heads, sequences)."""
    head = tl.program_id(0)
    sequence = tl.program_id(1)
    chunk_length = _chunk_length(kv_indptr, batch_size, NUM_CHUNKS, BLOCK_N)
    start = tl.load(kv_indptr + sequence) + GAP * sequence
    end = tl.load(kv_indptr + sequence + 1) + GAP * sequence
    first_piece = sequence + start // chunk_length
    end_piece = sequence + tl.cdiv(end, chunk_length)
    offs_d = tl.arange(0, HEAD_DIM)

    m_i = -1e30
    l_i = 0.0
    acc = tl.zeros((HEAD_DIM,), tl.float32)
    for first in range(first_piece, end_piece, BLOCK_PIECES):
        pieces = first + tl.arange(0, BLOCK_PIECES)
        exists = pieces < end_piece
        rows = pieces * tl.num_programs(0) + head
        lse = tl.load(piece_lse_ptr + rows, mask=exists, other=-float("inf"))
        out_ptrs = piece_out_ptr + rows[:, None] * HEAD_DIM + offs_d[None, :]
        outs = tl.load(out_ptrs, mask=exists[:, None], other=0)
        m_new = tl.maximum(m_i, tl.max(lse))
        weights = tl.exp2(lse - m_new)
        rescale = tl.exp2(m_i - m_new)
        acc = acc * rescale + tl.sum(weights[:, None] * outs, 0)
        l_i = l_i * rescale + tl.sum(weights)
        m_i = m_new
    tl.store(out_ptr + sequence * stride_out + head * HEAD_DIM + offs_d, acc / l_i)
