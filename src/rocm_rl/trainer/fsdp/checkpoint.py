"""Save and load the trained models in torch's distributed format, on any number of ranks.

A checkpoint holds the master weights under transformers' own names, and Adam's moments.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from megatron.core.dist_checkpointing.strategies.cached_metadata_filesystem_reader import (
    CachedMetadataFileSystemReader,
)
from safetensors.torch import load_file, save_file
from torch import Tensor

from rocm_rl.config.settings import MomentType
from rocm_rl.models.weight_files import with_default_mode
from rocm_rl.trainer.checkpoint import store
from rocm_rl.trainer.checkpoint.hashing import (
    CRITIC_PREFIX,
    OPTIMIZER_PREFIX,
    hash_by_layer,
    hash_tensor,
)
from rocm_rl.trainer.checkpoint.writer import CheckpointWriter
from rocm_rl.trainer.fsdp.optimizer import FsdpOptimizer
from rocm_rl.trainer.fsdp.weights import gather, local_shard
from rocm_rl.trainer.model.config import DTYPES
from rocm_rl.trainer.optimizer.state_format import convert

Moments = dict[str, MomentType]  # the type of each moment that is not fp32


def _on_host(parameter: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Return a copy in host memory, which is sharded as the parameter is."""
    return parameter.detach().to("cpu", dtype, copy=True)


def _moment_key(moment: str, name: str) -> str:
    return f"{OPTIMIZER_PREFIX}{moment}.{name}"


def _key(optimizer: FsdpOptimizer, name: str) -> str:
    return CRITIC_PREFIX + name if optimizer.model.role == "critic" else name


def _read_like(parameter: Tensor, dtype: torch.dtype, key: str, reader: Any) -> Tensor:
    """Read this rank's part of a tensor that is sharded as the parameter is."""
    state = {key: _on_host(parameter, dtype)}
    dcp.load(state, storage_reader=reader, no_dist=True)
    return local_shard(state[key])


def load_master_weights(checkpoint: Path, optimizer: FsdpOptimizer) -> None:
    reader = CachedMetadataFileSystemReader(checkpoint)
    for name, parameter in optimizer.parameters.items():
        stored = _read_like(parameter, torch.float32, _key(optimizer, name), reader)
        local_shard(parameter).copy_(stored)


class FsdpCheckpointer:
    """Implements `protocol.Checkpointer`. Every method is collective."""

    def __init__(self, actor: FsdpOptimizer, critic: FsdpOptimizer | None = None) -> None:
        self._actor = actor
        self._critic = critic
        self._optimizers = [actor, critic] if critic else [actor]
        self._settings = actor.model.settings
        self._device = actor.model.device
        self._layout = {
            "ranks": dist.get_world_size(),
            "device": self._device.type,
            "dtype": self._settings.model.dtype,
        }
        state_types = self._settings.optimizer.state_types
        self._moments: Moments = {
            name: type_name for name, type_name in state_types.items() if type_name != "fp32"
        }
        self._random_state_file = f"random_{dist.get_rank()}.safetensors"
        self._writer = CheckpointWriter(self._settings.checkpoints)

    def _host_state(self, moments: Moments) -> Iterator[tuple[str, Tensor]]:
        """Yield each key of a checkpoint, with a host copy of its tensor."""
        for optimizer in self._optimizers:
            for name, parameter in optimizer.parameters.items():
                yield _key(optimizer, name), _on_host(parameter)
                for moment, values in optimizer.moments(name).items():
                    host_copy = _on_host(parameter, DTYPES[moments.get(moment, "fp32")])
                    convert(moment, values, local_shard(host_copy).view(-1))
                    yield _moment_key(moment, _key(optimizer, name)), host_copy

    def hashes(self, moments: Moments | None = None) -> dict[str, str]:
        state = self._host_state(self._moments if moments is None else moments)
        return hash_by_layer(
            {key: hash_tensor(key, gather(tensor, self._device)) for key, tensor in state}
        )

    def save(
        self,
        folder: Path,
        manifest_fields: dict[str, Any],
        archive: bool = False,
        files: dict[str, bytes] | None = None,
    ) -> None:
        settings = self._settings
        draft = self._writer.start_draft(folder, manifest_fields["iteration"])
        manifest = store.Manifest(
            **manifest_fields,
            version=store.FSDP_VERSION,
            backend="fsdp",
            lora=settings.lora if settings.lora.lora_rank else None,
            moments=self._moments,
            optimizer_steps=self._actor.steps,
            critic_steps=self._critic.steps if self._critic else None,
            mtp=False,
            layout=self._layout,
            hashes=self.hashes() if settings.checks.ci_save_model_hash else None,
        )
        with with_default_mode(draft / self._random_state_file) as path:
            save_file({"device": self._generator().get_state()}, path)
        state = dict(self._host_state(self._moments))

        def write_shards(group: dist.ProcessGroup) -> None:
            # To copy ahead, this thread would open the first GPU, which may be another rank's.
            writer = dcp.FileSystemWriter(draft, per_thread_copy_ahead=0)
            dcp.save(state, storage_writer=writer, process_group=group)

        self._writer.finish_draft(manifest, write_shards, files or {}, archive)

    def wait(self) -> None:
        self._writer.wait()

    def load(self, checkpoint: Path) -> None:
        manifest = store.read_manifest(checkpoint)
        reader = CachedMetadataFileSystemReader(checkpoint)
        for optimizer in self._optimizers:
            load_master_weights(checkpoint, optimizer)
            for name, parameter in optimizer.parameters.items():
                for moment, values in optimizer.moments(name).items():
                    key = _moment_key(moment, _key(optimizer, name))
                    dtype = DTYPES[manifest.moments.get(moment, "fp32")]
                    convert(moment, _read_like(parameter, dtype, key, reader).view(-1), values)
        self._actor.steps = manifest.optimizer_steps
        if self._critic:
            self._critic.steps = manifest.critic_steps or 0
        # Under another layout, the saved random streams do not correspond to these ranks.
        if manifest.layout == self._layout:
            self._generator().set_state(load_file(checkpoint / self._random_state_file)["device"])

    def _generator(self) -> torch.Generator:
        """Return the source of dropout's random numbers."""
        if self._device.type == "cpu":
            return torch.default_generator
        return torch.cuda.default_generators[self._device.index]
