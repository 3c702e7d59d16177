"""Save and load the trained models' weights, optimizer state and random state, under any layout."""

from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from megatron.core import tensor_parallel
from megatron.core.dist_checkpointing.mapping import ShardedTensor, is_main_replica
from megatron.core.dist_checkpointing.strategies.cached_metadata_filesystem_reader import (
    CachedMetadataFileSystemReader,
)
from megatron.core.dist_checkpointing.strategies.checkpointable import CheckpointableShardedTensor
from safetensors.torch import load_file, save_file

from rocm_rl.config.settings import MomentType, Settings
from rocm_rl.models.weight_files import with_default_mode
from rocm_rl.trainer.checkpoint import store
from rocm_rl.trainer.checkpoint.hashing import CRITIC_PREFIX, OPTIMIZER_PREFIX, hash_state
from rocm_rl.trainer.checkpoint.writer import CheckpointWriter
from rocm_rl.trainer.compat.megatron_save import plan_save
from rocm_rl.trainer.model.config import DTYPES
from rocm_rl.trainer.model_role import TrainedRole
from rocm_rl.trainer.optimizer.sharded import HostState, ShardedOptimizer, empty_host_state
from rocm_rl.trainer.optimizer.state_format import STATE_NAMES, convert
from rocm_rl.trainer.weights.shards import (
    SHARDING_METADATA,
    Entry,
    all_shards,
    in_buckets,
    shards_of,
)

LOAD_BUCKET_SIZE = 1 << 27  # parameters whose optimizer state is read at once
Moments = dict[str, MomentType]  # the type of each optimizer state that is not fp32


def _state_dtypes(moments: Moments) -> dict[str, torch.dtype]:
    return {name: DTYPES[moments.get(name, "fp32")] for name in STATE_NAMES}


def _optimizer_shards(host_state: HostState) -> list[ShardedTensor]:
    """Shard each state of a parameter as the parameter is, so that any layout can load it."""
    shards = []
    for entry, tensors in host_state:
        for name, tensor in tensors.items():
            shards += shards_of(entry, tensor, prefix=f"{OPTIMIZER_PREFIX}{name}.")
    return shards


def _read_into(shards: list[ShardedTensor], reader: dcp.FileSystemReader) -> None:
    """Fill shards with no collective. A rank has one region of the tensor of each key."""
    regions = {shard.key: CheckpointableShardedTensor.from_sh_ten(shard) for shard in shards}
    planner = dcp.DefaultLoadPlanner(flatten_state_dict=False)
    dcp.load(regions, storage_reader=reader, planner=planner, no_dist=True)


def _as_critics(entries: list[Entry]) -> list[Entry]:
    """Return the entries under the keys that the critic has in a checkpoint."""
    return [replace(entry, key=CRITIC_PREFIX + entry.key) for entry in entries]


def load_critic_weights(checkpoint: Path, entries: list[Entry]) -> None:
    """Fill the critic's entries from a checkpoint."""
    _read_into(all_shards(_as_critics(entries)), CachedMetadataFileSystemReader(checkpoint))


class MegatronCheckpointer:
    """Implements `protocol.Checkpointer` in Megatron's distributed format.

    A save copies the state to the host, and a thread writes it from there. Every method is
    collective.
    """

    def __init__(
        self,
        settings: Settings,
        actor: TrainedRole,
        critic: TrainedRole | None,
        device: torch.device,
    ) -> None:
        self._settings = settings
        self._actor = actor
        self._critic = critic
        self._entries_of: dict[ShardedOptimizer, list[Entry]] = {actor.optimizer: actor.entries}
        if critic:
            self._entries_of[critic.optimizer] = _as_critics(critic.entries)
        self._weight_shards = all_shards(chain(*self._entries_of.values()))
        self._device = device
        # A job without virtual stages has the same layout as its checkpoints of earlier releases.
        parallel = {
            name: value for name, value in settings.parallel if value or "virtual" not in name
        }
        self._layout = {
            "ranks": dist.get_world_size(),
            "device": device.type,
            **parallel,
        }
        state_types = settings.optimizer.state_types
        self._moments: Moments = {
            name: type_name for name, type_name in state_types.items() if type_name != "fp32"
        }
        self._random_state_file = f"random_{dist.get_rank()}.safetensors"
        self._writer = CheckpointWriter(settings.checkpoints)

    def hashes(self, moments: Moments | None = None) -> dict[str, str]:
        if moments is None:
            moments = self._moments
        self._wait_for_weights()
        return self._hash(self._weight_shards + self._gather_optimizer_shards(moments))

    def _wait_for_weights(self) -> None:
        for optimizer in self._entries_of:
            optimizer.wait_for_weights()

    def _hash(self, shards: list[ShardedTensor]) -> dict[str, str]:
        bucket_bytes = self._settings.resources.update_weight_buffer_size
        return hash_state(shards, self._device, bucket_bytes)

    def _gather_optimizer_shards(self, moments: Moments) -> list[ShardedTensor]:
        host_state: HostState = []
        for optimizer, entries in self._entries_of.items():
            host_state += optimizer.gather_to_host(entries, _state_dtypes(moments))
        return _optimizer_shards(host_state)

    # Saving

    def save(
        self,
        folder: Path,
        manifest_fields: dict[str, Any],
        archive: bool = False,
        files: dict[str, bytes] | None = None,
    ) -> None:
        draft = self._writer.start_draft(folder, manifest_fields["iteration"])
        shards = self._copy_state_to_host()
        manifest = self._manifest(manifest_fields, shards)
        self._save_random_state(draft)
        state = {shard.key: shard for shard in shards}
        write_shards = plan_save(state, draft, SHARDING_METADATA)
        self._writer.finish_draft(manifest, write_shards, files or {}, archive)

    def wait(self) -> None:
        self._writer.wait()

    def _copy_state_to_host(self) -> list[ShardedTensor]:
        """Return host copies of the shards that this rank must write."""
        self._wait_for_weights()
        shards = []
        for shard in self._weight_shards:
            if is_main_replica(shard.replica_id):
                shards.append(replace(shard, data=shard.data.to("cpu", copy=True)))
        for shard in self._gather_optimizer_shards(self._moments):
            if is_main_replica(shard.replica_id):
                shards.append(shard)
        return shards

    def _manifest(self, fields: dict[str, Any], shards: list[ShardedTensor]) -> store.Manifest:
        """Return the manifest, still without the checksums of the files."""
        settings = self._settings
        lora = settings.lora if settings.lora.lora_rank else None
        return store.Manifest(
            **fields,
            version=store.version_for(self._moments, lora),
            lora=lora,
            moments=self._moments,
            optimizer_steps=self._actor.optimizer.steps,
            critic_steps=self._critic.optimizer.steps if self._critic else None,
            mtp=settings.algorithm.enable_mtp_training,
            layout=self._layout,
            hashes=self._hash(shards) if settings.checks.ci_save_model_hash else None,
        )

    def _save_random_state(self, draft: Path) -> None:
        states = {
            "host": torch.get_rng_state(),
            "device": torch.cuda.get_rng_state(),
            **tensor_parallel.get_cuda_rng_tracker().get_states(),
        }
        with with_default_mode(draft / self._random_state_file) as path:
            save_file({name: state.clone() for name, state in states.items()}, path)

    # Loading

    def load(self, checkpoint: Path) -> None:
        manifest = store.read_manifest(checkpoint)
        reader = CachedMetadataFileSystemReader(checkpoint)
        self._wait_for_weights()
        _read_into(self._weight_shards, reader)
        self._load_optimizer_state(reader, _state_dtypes(manifest.moments))
        self._actor.optimizer.steps = manifest.optimizer_steps
        if self._critic:
            self._critic.optimizer.steps = manifest.critic_steps or 0
        # Under another layout, the saved random streams do not correspond to these ranks.
        if manifest.layout == self._layout:
            self._load_random_state(checkpoint)

    def _load_optimizer_state(
        self, reader: dcp.FileSystemReader, stored_dtypes: dict[str, torch.dtype]
    ) -> None:
        """Read the state of only those parameters that this rank has a part of, a few at a time."""
        local_states = []
        for optimizer, entries in self._entries_of.items():
            local_states += optimizer.local_states(entries)
        sized_states = ((state, state.entry.data.numel()) for state in local_states)
        for states in in_buckets(sized_states, LOAD_BUCKET_SIZE):
            host_state = [
                (state.entry, empty_host_state(state.entry, stored_dtypes)) for state in states
            ]
            _read_into(_optimizer_shards(host_state), reader)
            for state, (_, loaded) in zip(states, host_state, strict=True):
                for name, tensor in state.tensors.items():
                    convert(name, loaded[name].view(-1)[state.span], tensor)

    def _load_random_state(self, checkpoint: Path) -> None:
        states = load_file(checkpoint / self._random_state_file)
        torch.set_rng_state(states.pop("host"))
        tensor_parallel.random._set_cuda_rng_state(states.pop("device"))
        tensor_parallel.get_cuda_rng_tracker().set_states(states)
