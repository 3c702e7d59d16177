"""Move weights from a Hugging Face folder into the shards, and from the shards into buckets."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor

from rocm_rl.config.errors import UsageError
from rocm_rl.models import pretrained
from rocm_rl.models.shape import ModelShape
from rocm_rl.models.weight_files import stored_tensors
from rocm_rl.trainer.fsdp import lora
from rocm_rl.trainer.fsdp.model import ShardedModel
from rocm_rl.trainer.weights.hf_folder import HfFolder
from rocm_rl.trainer.weights.shards import in_buckets


def local_shard(tensor: Tensor) -> Tensor:
    """Return this rank's part of a sharded tensor. It is not a copy."""
    return tensor.detach().to_local() if isinstance(tensor, DTensor) else tensor  # type: ignore[attr-defined]


def gather(tensor: Tensor, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Return a sharded tensor in full, on every rank. A buffer is returned as it is."""
    if not isinstance(tensor, DTensor):
        return tensor
    if tensor.device_mesh.size() == 1:  # this saves most of a small model's weight update
        return local_shard(tensor).to(device, dtype)
    return tensor.detach().to(device, dtype).full_tensor()  # type: ignore[attr-defined]


def fp32_names(folder: Path) -> set[str]:
    """Return the tensors that are stored in fp32. Some 16-bit models keep a few in that type."""
    return {name for name, tensor in stored_tensors(folder).items() if tensor.dtype == "F32"}


def mtp_names(stored: HfFolder, shape: ModelShape) -> list[str]:
    """Return the tensors of a folder's MTP layer, which an engine may draft with."""
    return sorted(name for name in stored if name.startswith(shape.mtp_prefix))


def read_model(folder: Path, config: Any, dtype: Any, trust_remote_code: bool) -> Any:
    """Load a model into host memory. The tensors that are stored in fp32 stay in that type."""
    loaded = pretrained.load_model(folder, config, dtype, trust_remote_code)
    state = pretrained.stored_state(loaded)
    stored = HfFolder(folder)
    for name in fp32_names(folder) & stored.keys() & state.keys():
        was_only_rounded = stored[name].to(state[name].dtype).equal(state[name])
        if was_only_rounded:
            state[name].data = stored[name]
    return loaded


@torch.no_grad()
def fill_shards(model: ShardedModel, shards: Mapping[str, Any], full: Mapping[str, Tensor]) -> None:
    """Copy full tensors into the shards of the same names. Only rank 0 needs to have them."""
    for name, shard in shards.items():
        tensor = torch.empty(shard.shape, dtype=shard.dtype, device=model.device)
        if dist.get_rank() == 0:
            tensor.copy_(full[name])
        dist.broadcast(tensor, src=0)
        split = distribute_tensor(tensor, shard.device_mesh, shard.placements, src_data_rank=None)
        local_shard(shard).copy_(split.to_local())


def load_weights(model: ShardedModel, folder: Path) -> None:
    """Fill the model from a folder. Only rank 0 reads it, so a node holds no more than one copy."""
    parameters = {}
    buffers = {}
    if dist.get_rank() == 0:
        trusts_code = model.settings.fsdp.trust_remote_code
        loaded = read_model(folder, model.config, model.dtype, trusts_code)
        model.add_new_parameters(loaded)
        parameters = dict(loaded.named_parameters())
        untied = parameters.keys() - dict(model.hf.named_parameters()).keys()
        if untied:
            raise UsageError(
                f"{folder} holds a {min(untied)} of its own, which its config ties to another "
                "tensor. Set tie_word_embeddings to false in config.json."
            )
        buffers = dict(loaded.named_buffers(remove_duplicate=False))
    fill_shards(model, dict(model.hf.named_parameters()), parameters)

    message = [buffers]
    dist.broadcast_object_list(message, src=0, device=torch.device("cpu"))
    for name, buffer in message[0].items():
        owner, _, attribute = name.rpartition(".")
        setattr(model.hf.get_submodule(owner), attribute, buffer.to(model.device, copy=True))


def load_adapter(model: ShardedModel, folder: Path) -> None:
    """Fill the model's adapters from a PEFT folder."""
    parameters = model.hf.named_parameters()
    factors = {name: shard for name, shard in parameters if lora.FACTOR.fullmatch(name)}
    fill_shards(model, factors, lora.read_factors(folder, list(factors)))


def module_buckets(
    sizes: Mapping[str, int], read: Callable[[str], Tensor], max_bytes: int
) -> Iterator[dict[str, Tensor]]:
    """Read the tensors that `sizes` lists with their bytes, a bucket at a time.

    A module's tensors stay together, since transformers and SGLang both fuse some of them.
    """
    names_by_module = defaultdict(list)
    for name in sizes:
        names_by_module[name.rsplit(".", 2)[0]].append(name)
    sized_modules = [
        (names, sum(sizes[name] for name in names)) for names in names_by_module.values()
    ]
    for modules in in_buckets(sized_modules, max_bytes):
        yield {name: read(name) for name in chain.from_iterable(modules)}
