"""Our own attention, for hosts without Transformer Engine and also for use inside its layers."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer.attention import SelfAttention
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from rocm_rl.trainer.kernels import HAS_TRITON, use_fused_kernel
from rocm_rl.trainer.kernels.causal import lower_right_causal_attention
from rocm_rl.trainer.kernels.plain import plain_qkv
from rocm_rl.trainer.kernels.plain_attention import sequences_with_prompts

if HAS_TRITON:
    from rocm_rl.trainer.kernels.packed_attention import can_share_prompts, select_attention_kernel
    from rocm_rl.trainer.kernels.qkv import Qkv

# torch's attention kernels whose memory is linear in the length of the sequence.
LINEAR_MEMORY_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]


@dataclass
class Packing(PackedSeqParams):
    """Megatron's description of packed sequences, with what our layers need in addition."""

    # The sequences' lengths on the host, so that no layer waits for the GPU to read cu_seqlens.
    lengths: list[int] = field(default_factory=list)
    # The position in its sequence of each token of this rank.
    positions: Tensor | None = None
    # If any prompts are shared: for each sequence, the index of the prompt that it continues.
    prompts: list[int | None] = field(default_factory=list)
    # `prompts` in the form that the kernel reads.
    links: Tensor | None = None


class Attention(nn.Module):
    """Causal attention on fused kernels, in the place of Megatron's `core_attention`.

    Under context parallelism, each rank gathers all keys and values.
    """

    backend: str | None = None  # the value of --attention-backend

    def __init__(
        self, config: Any, pg_collection: Any, softmax_scale: float | None = None, **unused: Any
    ) -> None:
        super().__init__()
        self.scale = softmax_scale
        self.dropout = config.attention_dropout
        self.cp_group = pg_collection.cp

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: None,
        packed_seq_params: Any = None,
        **unused: Any,
    ) -> Tensor:
        """Map [tokens, batch, heads, head_dim] to [tokens, batch, heads * head_dim].

        Packed input has no batch axis, and its output is [tokens, heads, head_dim].
        """
        value_dim = v.shape[-1]
        if value_dim < k.shape[-1]:  # as in DeepSeek-V3. Flash kernels take only one head size
            v = F.pad(v, (0, k.shape[-1] - value_dim))
        if packed_seq_params is None:
            out = self._attend_each(q, k, v, lengths=[len(q)], prompts=[])
            return out[..., :value_dim].flatten(2)
        return self._attend_packed(q, k, v, packed_seq_params)[..., :value_dim]

    def _attend_packed(self, q: Tensor, k: Tensor, v: Tensor, packing: Any) -> Tensor:
        cp_size = self.cp_group.size()
        if use_fused_kernel(q) and not self.dropout and cp_size == 1 and k.shape == v.shape:
            kernel = select_attention_kernel(self.backend, q, k, shared=bool(packing.prompts))
            if kernel:
                return kernel(
                    q, k, v, packing.cu_seqlens_q, packing.max_seqlen_q, self.scale, packing.links
                )
        lengths = [length // cp_size for length in packing.lengths]
        out = self._attend_each(q[:, None], k[:, None], v[:, None], lengths, packing.prompts)
        return out[:, 0]

    def _attend_each(
        self, q: Tensor, k: Tensor, v: Tensor, lengths: list[int], prompts: list[int | None]
    ) -> Tensor:
        """Attend one sequence at a time, on torch's kernels."""
        with ExitStack() as stack:
            if q.is_cuda:
                stack.enter_context(sdpa_kernel(LINEAR_MEMORY_BACKENDS))
            if self.dropout:
                stack.enter_context(tensor_parallel.get_cuda_rng_tracker().fork())

            if prompts:
                blocks = sequences_with_prompts(q, k, v, lengths, prompts)
            elif self.cp_group.size() > 1:
                blocks = self._context_parallel_blocks(q, k, v, lengths)
            else:
                blocks = zip(q.split(lengths), k.split(lengths), v.split(lengths), strict=True)
            return torch.cat([self._attend(*block) for block in blocks])

    def _context_parallel_blocks(
        self, q: Tensor, k: Tensor, v: Tensor, lengths: list[int]
    ) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Yield each chunk of queries, with its sequence's keys and values up to the chunk's end.

        A sequence has 2 * cp_size chunks, of which rank r holds chunks r and 2 * cp_size - 1 - r.
        """
        cp_size = self.cp_group.size()
        cp_rank = self.cp_group.rank()
        chunks_visible = (cp_rank + 1, 2 * cp_size - cp_rank)
        all_keys = self._gather_by_sequence(k, lengths)
        all_values = self._gather_by_sequence(v, lengths)
        for queries, keys, values in zip(q.split(lengths), all_keys, all_values, strict=True):
            chunk_size = len(queries) // 2
            keys = _in_sequence_order(keys, chunk_size)
            values = _in_sequence_order(values, chunk_size)
            for query_chunk, num_chunks in zip(queries.chunk(2), chunks_visible, strict=True):
                end = num_chunks * chunk_size
                yield query_chunk, keys[:end], values[:end]

    def _gather_by_sequence(self, x: Tensor, lengths: list[int]) -> tuple[Tensor, ...]:
        """Return a tensor of [cp_size, length, ...] for each sequence."""
        # Megatron's gather sums over the ranks in its backward pass. torch's own gather gives
        # wrong gradients here.
        gathered = tensor_parallel.gather_from_sequence_parallel_region(
            x.contiguous(), group=self.cp_group
        )
        return gathered.unflatten(0, (self.cp_group.size(), -1)).split(lengths, dim=1)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Attend with queries that are the last positions of the keys' sequence."""
        q, k, v = (x.permute(1, 2, 0, 3) for x in (q, k, v))  # [batch, heads, tokens, head_dim]
        heads_per_kv_head = q.shape[1] // k.shape[1]
        if heads_per_kv_head > 1:  # not every fused kernel takes grouped heads
            k = k.repeat_interleave(heads_per_kv_head, dim=1)
            v = v.repeat_interleave(heads_per_kv_head, dim=1)
        dropout = self.dropout if self.training else 0.0
        return lower_right_causal_attention(q, k, v, dropout, self.scale).permute(2, 0, 1, 3)


def _in_sequence_order(by_rank: Tensor, chunk_size: int) -> Tensor:
    """Put [cp_size, 2 * chunk_size, ...] into the order of the sequence's tokens."""
    first_half = by_rank[:, :chunk_size]
    second_half = by_rank[:, chunk_size:].flip(0)
    return torch.cat([first_half, second_half]).flatten(0, 1)


class FusedSelfAttention(SelfAttention):
    """Self-attention in which one kernel splits Q, K and V, and applies the norms and RoPE.

    It serves heads that have no output gate, and whose RoPE is full and not interleaved.
    """

    def forward(
        self,
        hidden_states: Tensor,
        rotary_pos_emb: Tensor,
        packed_seq_params: Any = None,
        **unused: Any,
    ) -> tuple[Tensor, None]:
        qkv, _ = self.linear_qkv(hidden_states)
        length, batch_size, _ = qkv.shape
        num_kv_heads = self.num_query_groups_per_partition
        head_dim = self.hidden_size_per_attention_head
        qkv = qkv.view(length * batch_size, num_kv_heads, -1, head_dim)

        is_packed = packed_seq_params is not None
        if is_packed:
            positions = packed_seq_params.positions
        else:
            positions = torch.arange(len(qkv), device=qkv.device) // batch_size
        split_qkv: Any = Qkv.apply if use_fused_kernel(qkv) else plain_qkv
        q, k, v = split_qkv(
            qkv,
            rotary_pos_emb.flatten(1),
            positions,
            getattr(self.q_layernorm, "weight", None),
            getattr(self.k_layernorm, "weight", None),
            self.config.layernorm_epsilon,
        )
        if not is_packed:
            q, k, v = (x.unflatten(0, (length, batch_size)) for x in (q, k, v))

        out = self.core_attention(q, k, v, None, packed_seq_params=packed_seq_params)
        return self.linear_proj(out.reshape(length, batch_size, -1))

    def can_share_prompts(self) -> bool:
        """Return whether this layer can attend over shared prompts.

        On a GPU that needs our kernel: one call for each sequence would cost more than is saved.
        """
        weight = self.linear_proj.weight
        if not weight.is_cuda:
            return True
        return use_fused_kernel(weight) and can_share_prompts(
            self.core_attention.backend,
            self.num_attention_heads_per_partition,
            self.num_query_groups_per_partition,
            self.hidden_size_per_attention_head,
            weight.dtype,
        )
