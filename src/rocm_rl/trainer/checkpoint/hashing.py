"""Hash a model's state by layer, in a way that does not depend on the parallel layout."""

import hashlib
import re
from collections import defaultdict
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.dist_checkpointing.mapping import ShardedTensor
from torch import Tensor

from rocm_rl.trainer.weights.shards import Gatherer, all_gather_dicts, in_buckets

OPTIMIZER_PREFIX = "optimizer.state."  # of the keys of the optimizer's state in a checkpoint
CRITIC_PREFIX = "critic."  # comes before the key of each of the critic's parameters


def hash_state(
    shards: list[ShardedTensor], device: torch.device, bucket_bytes: int
) -> dict[str, str]:
    """Return a SHA-256 for each layer, over its full tensors. This is collective."""
    gatherer = Gatherer(shards, device)
    sized_keys = ((key, gatherer.nbytes(key)) for key in sorted(gatherer.keys))
    buckets = list(in_buckets(sized_keys, bucket_bytes))

    # The ranks gather one bucket for each of them, and then all hash at the same time.
    world_size = dist.get_world_size()
    tensor_hashes = {}
    for start in range(0, len(buckets), world_size):
        own_tensors: dict[str, Tensor] = {}
        for rank, keys in enumerate(buckets[start : start + world_size]):
            tensors = gatherer.gather(keys)
            if rank == dist.get_rank():
                own_tensors = tensors
        for key, tensor in own_tensors.items():
            tensor_hashes[key] = hash_tensor(key, tensor)
    return hash_by_layer(all_gather_dicts(tensor_hashes))


def hash_by_layer(tensor_hashes: dict[str, str]) -> dict[str, str]:
    """Join the hashes of each layer's tensors into one."""
    layer_digests: dict[str, Any] = defaultdict(hashlib.sha256)
    for key, tensor_hash in sorted(tensor_hashes.items()):
        layer_digests[_layer_name(key)].update(tensor_hash.encode())
    return {layer: digest.hexdigest() for layer, digest in sorted(layer_digests.items())}


def hash_tensor(key: str, tensor: Tensor) -> str:
    """Hash the tensor's key, shape, type and bytes."""
    digest = hashlib.sha256(f"{key} {tuple(tensor.shape)} {tensor.dtype}".encode())
    host_copy = tensor.to("cpu", copy=True).contiguous()
    digest.update(host_copy.view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _layer_name(key: str) -> str:
    """Return the name under which a manifest lists the hash that covers this key."""
    name = "non_layer"
    match = re.search(r"(?P<stack>decoder|mtp|model)\.layers\.(?P<index>\d+)", key)
    if match:
        prefix = "mtp_" if match["stack"] == "mtp" else ""
        name = f"{prefix}layer_{int(match['index']):04d}"
    if CRITIC_PREFIX in key:
        name = f"critic/{name}"
    if key.startswith(OPTIMIZER_PREFIX):
        return f"optimizer/{name}"
    return name
