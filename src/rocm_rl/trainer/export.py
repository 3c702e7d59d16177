"""Read a checkpoint in one process, with no GPU, and write it as a Hugging Face folder."""

import tempfile
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor

from rocm_rl.config.shape import shape_of
from rocm_rl.errors import UsageError
from rocm_rl.trainer import store
from rocm_rl.trainer.families import family_of
from rocm_rl.trainer.hf_folder import HfFolder, write_folder
from rocm_rl.trainer.weights import Bucket, hf_buckets, stored_buckets, untrained_names

SHARD_BYTES = 4 << 30


class CheckpointReader:
    def __init__(self, checkpoint: Path) -> None:
        self.checkpoint = checkpoint
        self.forms = dcp.FileSystemReader(checkpoint).read_metadata().state_dict_metadata

    def _empty(self, key: str, device: str) -> Tensor:
        form = self.forms[key]
        assert isinstance(form, dcp.TensorStorageMetadata)
        return torch.empty(form.size, dtype=form.properties.dtype, device=device)

    def size(self, key: str) -> int:
        return self._empty(key, "meta").nbytes

    def gather(self, keys: Sequence[str]) -> dict[str, Tensor]:
        whole = {key: self._empty(key, "cpu") for key in keys}
        dcp.load(whole, storage_reader=dcp.FileSystemReader(self.checkpoint), no_dist=True)
        return whole


def _buckets(checkpoint: Path, manifest: store.Manifest, source: HfFolder) -> Iterator[Bucket]:
    family = family_of(shape_of(manifest.config))
    rules = family.rules(manifest.mtp)
    copies = {name: original for name, original in family.copies().items() if name in source}
    untrained = stored_buckets(source, untrained_names(family, rules, source), SHARD_BYTES)
    for bucket in chain(hf_buckets(CheckpointReader(checkpoint), rules, SHARD_BYTES), untrained):
        tensors = dict(bucket)
        yield bucket + [(name, tensors[original]) for name, original in copies.items() if original in tensors]


def export(checkpoint: Path, source: Path, out: Path) -> int:
    """`source` supplies the tokenizer, the tensors' types and whatever was not trained. Returns the tensor count."""
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise UsageError(f"{out} already exists and is not empty. Name a new folder.")
    manifest, stored = store.verify(checkpoint), HfFolder(source)
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out.parent, prefix=f".{out.name}-") as scratch:
        (draft := Path(scratch) / "model").mkdir()
        buckets = _buckets(checkpoint, manifest, stored)
        shards = ({name: tensor.to(stored[name].dtype, copy=True) for name, tensor in bucket} for bucket in buckets)
        count = write_folder(draft, shards, source)
        draft.replace(out)
    return count
