"""Describe a model as Megatron's sharded tensors, and gather full tensors from them.

An *entry* is one parameter or buffer in the model's sharded state dict. It has one *shard*, or
several if it is fused from parts. A shard is this rank's region of the full tensor of its key.
"""

import math
from collections.abc import Iterable, Iterator, KeysView, Sequence
from dataclasses import replace
from typing import Any, TypeAlias, TypeVar

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import (
    ShardedTensor,
    ShardedTensorFactory,
    is_main_replica,
)
from torch import Tensor

Item = TypeVar("Item")
Entry: TypeAlias = ShardedTensor | ShardedTensorFactory  # its `data` is the parameter or buffer

# With this, each layer, each expert and each half of a gated projection gets a key of its own.
SHARDING_METADATA = {"singleton_local_shards": True}
ALIGNMENT = 256  # bytes, of each tensor in a shared buffer


def entries_of(chunks: Iterable[Any]) -> list[Entry]:
    """Return an entry for each parameter and buffer of the model's chunks."""
    group = parallel_state.get_data_parallel_group(with_context_parallel=True)
    metadata = {**SHARDING_METADATA, "dp_cp_group": group}
    states = [chunk.sharded_state_dict(metadata=metadata) for chunk in chunks]
    return [entry for entry in nested_values(states) if isinstance(entry, Entry)]


def shards_of(entry: Entry, data: Tensor | None = None, prefix: str = "") -> list[ShardedTensor]:
    """Return the entry's shards, as views into its own tensor or into `data` of the same shape."""
    if data is None:
        data = entry.data
    data = data.detach()
    key = prefix + entry.key
    if isinstance(entry, ShardedTensorFactory):
        return list(replace(entry, key=key, data=data).build())
    return [replace(entry, key=key, data=data, dtype=data.dtype)]


def all_shards(entries: Iterable[Entry]) -> list[ShardedTensor]:
    return [shard for entry in entries for shard in shards_of(entry)]


def region(shard: ShardedTensor) -> tuple[slice, ...]:
    """Return the index of the shard in its full tensor."""
    bounds = zip(shard.global_offset, shard.local_shape, strict=True)
    return tuple(slice(start, start + size) for start, size in bounds)


def aligned(nbytes: int) -> int:
    """Round up to a multiple of `ALIGNMENT`."""
    return (nbytes + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT


def in_buckets(sized_items: Iterable[tuple[Item, int]], limit: int) -> Iterator[list[Item]]:
    """Group consecutive items whose sizes add up to at most `limit`. A larger item goes alone."""
    bucket: list[Item] = []
    bucket_size = 0
    for item, size in sized_items:
        if bucket and bucket_size + size > limit:
            yield bucket
            bucket = []
            bucket_size = 0
        bucket.append(item)
        bucket_size += size
    if bucket:
        yield bucket


def all_gather_objects(value: Item, group: dist.ProcessGroup | None = None) -> list[Item]:
    """Return every rank's value. `group` must hold all ranks."""
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value, group)
    return values


def all_gather_dicts(
    values: dict[str, Item], group: dist.ProcessGroup | None = None
) -> dict[str, Item]:
    """Return the union of every rank's dictionary."""
    merged: dict[str, Item] = {}
    for rank_values in all_gather_objects(values, group):
        merged |= rank_values
    return merged


class Gatherer:
    """Gathers full tensors from the ranks' shards, under any parallel layout.

    Each element has one owner, which writes it into a buffer of zeros. An integer sum over the
    ranks then joins the buffers exactly. The constructor and `gather` are collective.
    """

    def __init__(self, shards: list[ShardedTensor], device: torch.device) -> None:
        self._device = device
        self._owned = {shard.key: shard for shard in shards if is_main_replica(shard.replica_id)}
        self._shapes_and_dtypes: dict[str, tuple[tuple[int, ...], torch.dtype]] = all_gather_dicts(
            {key: (shard.global_shape, shard.dtype) for key, shard in self._owned.items()}
        )

    @property
    def keys(self) -> KeysView[str]:
        """The keys of all ranks' tensors."""
        return self._shapes_and_dtypes.keys()

    def nbytes(self, key: str) -> int:
        shape, dtype = self._shapes_and_dtypes[key]
        return math.prod(shape) * dtype.itemsize

    def gather(self, keys: Sequence[str]) -> dict[str, Tensor]:
        """Return the full tensors on every rank. With one rank they are views, not copies."""
        if dist.get_world_size() == 1:
            return {key: self._owned[key].data for key in keys}

        sizes = [aligned(self.nbytes(key)) for key in keys]
        buffer = torch.zeros(sum(sizes), dtype=torch.uint8, device=self._device)
        tensors = {}
        for key, space in zip(keys, buffer.split(sizes), strict=True):
            shape, dtype = self._shapes_and_dtypes[key]
            tensor = space[: self.nbytes(key)].view(dtype).view(shape)
            if key in self._owned:
                shard = self._owned[key]
                tensor[region(shard)] = shard.data
            tensors[key] = tensor
        dist.all_reduce(buffer.view(torch.int32))
        return tensors
