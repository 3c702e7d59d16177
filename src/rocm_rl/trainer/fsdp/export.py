"""Read an FSDP checkpoint for an export, in one process with no GPU."""

from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from rocm_rl.models import pretrained
from rocm_rl.models.shape import shape_of
from rocm_rl.trainer.checkpoint.hashing import CRITIC_PREFIX, OPTIMIZER_PREFIX
from rocm_rl.trainer.checkpoint.reader import CheckpointReader
from rocm_rl.trainer.checkpoint.store import Manifest
from rocm_rl.trainer.fsdp import lora, weights
from rocm_rl.trainer.model.config import DTYPES
from rocm_rl.trainer.protocol import Bucket
from rocm_rl.trainer.weights.hf_folder import HfFolder


def stored_adapter(checkpoint: Path) -> tuple[dict[str, Tensor], list[str]]:
    """Return the actor's adapter under the names of PEFT's file, and the modules that it adapts."""
    reader = CheckpointReader(checkpoint)
    modules = {}
    for key in reader.metadata:
        match = lora.FACTOR.fullmatch(key)
        if match and not key.startswith((OPTIMIZER_PREFIX, CRITIC_PREFIX)):
            modules[key] = match["module"]
    return lora.as_peft_file(reader.gather(list(modules))), sorted(set(modules.values()))


class TrainedModel:
    """A checkpoint's tensors, completed by those of the model that training began from."""

    def __init__(
        self, checkpoint: Path, manifest: Manifest, source: Path, trust_remote_code: bool
    ) -> None:
        self._reader = CheckpointReader(checkpoint)
        self.dtype = DTYPES[manifest.layout["dtype"]]  # of the weights that the job ran
        self._stored_in_fp32 = weights.fp32_names(source)

        config = pretrained.parse_config(source, manifest.config, trust_remote_code)
        with torch.device("meta"):
            self._empty_model = pretrained.new_model(config, self.dtype, trust_remote_code)
            if manifest.lora:
                lora.add_adapters(self._empty_model, manifest.lora)
                self.dtype = torch.float32  # that of a merged weight
        loaded = weights.read_model(source, config, "auto", trust_remote_code)
        self.source_dtype = loaded.get_input_embeddings().weight.dtype
        self._source_state = {
            name: tensor.detach() for name, tensor in pretrained.stored_state(loaded).items()
        }
        stored = HfFolder(source)
        mtp_names = weights.mtp_names(stored, shape_of(manifest.config))
        self._mtp_layer = {name: stored[name] for name in mtp_names}

    def source_weights(self) -> dict[str, Tensor]:
        """Return the starting weights, under the names that `buckets` has."""
        published = pretrained.with_published_names(self._empty_model, self._source_state)
        return published | self._mtp_layer

    def _stored(self, name: str) -> Tensor:
        return self._reader.gather([name])[name]

    def _read(self, name: str) -> Tensor:
        if lora.factor_names(name)[0] in self._reader.metadata:
            return lora.merged(self._empty_model, name, self._source_state[name], self._stored)
        if name not in self._reader.metadata:
            return self._source_state[name]
        master_weight = self._stored(name)
        return master_weight if name in self._stored_in_fp32 else master_weight.to(self.dtype)

    def buckets(self, max_bytes: int) -> Iterator[Bucket]:
        sizes = {name: tensor.nbytes for name, tensor in self._source_state.items()}
        for bucket in weights.module_buckets(sizes, self._read, max_bytes):
            yield list(pretrained.with_published_names(self._empty_model, bucket).items())
        if self._mtp_layer:
            yield list(self._mtp_layer.items())
