"""Read a checkpoint in one process, with no GPU, and write it as a Hugging Face folder."""

import tempfile
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor

from rocm_rl.config.lora_settings import Lora
from rocm_rl.config.peft import adapter_config, flags_of
from rocm_rl.config.shape import ModelShape, read_config, shape_of
from rocm_rl.errors import UsageError
from rocm_rl.lora.files import write_adapter
from rocm_rl.lora.merge import merged
from rocm_rl.lora.stacked import stacked
from rocm_rl.trainer import store
from rocm_rl.trainer.family import Family
from rocm_rl.trainer.hf_folder import HfFolder, write_folder
from rocm_rl.trainer.lora.names import adapter_rules, in_peft_form, read_adapter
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
    shape = shape_of(manifest.config)
    rules = Family(shape, source).rules(manifest.mtp)
    copies = {name: original for name, original in shape.copies().items() if name in source}
    untrained = stored_buckets(source, untrained_names(shape, rules, source), SHARD_BYTES)
    for bucket in chain(hf_buckets(CheckpointReader(checkpoint), rules, SHARD_BYTES), untrained):
        tensors = dict(bucket)
        yield bucket + [(name, tensors[original]) for name, original in copies.items() if original in tensors]


def _adapter(checkpoint: Path, shape: ModelShape, lora: Lora) -> dict[str, Tensor]:
    rules = adapter_rules(shape, lora)
    return in_peft_form(CheckpointReader(checkpoint).gather([rule.keys[0] for rule in rules]), rules)


def _merged_buckets(adapter: dict[str, Tensor], scale: float, source: HfFolder) -> Iterator[Bucket]:
    for bucket in stored_buckets(source, sorted(source), SHARD_BYTES):
        yield [(name, merged(name, tensor, adapter, scale).to(tensor.dtype)) for name, tensor in bucket]


def _write(checkpoint: Path, manifest: store.Manifest, source: Path, merge: bool, draft: Path) -> int:
    shape, lora = shape_of(manifest.config), manifest.lora
    if lora and not merge:
        adapter = _adapter(checkpoint, shape, lora)
        config = adapter_config(shape, lora, manifest.source_name)
        if shape.traits.moe and shape.traits.moe.stacked:
            adapter, config = stacked(adapter, config, shape, shares_a=lora.lora_type == "lora")
        write_adapter(draft, adapter, config)
        return len(adapter)
    stored = HfFolder(source)
    if lora:
        buckets = _merged_buckets(_adapter(checkpoint, shape, lora), lora.scale, stored)
    else:
        buckets = _buckets(checkpoint, manifest, stored)
    shards = ({name: tensor.to(stored[name].dtype, copy=True) for name, tensor in bucket} for bucket in buckets)
    return write_folder(draft, shards, source)


def merge_peft(adapter: Path, source: Path, out: Path) -> None:
    """`out` is an empty folder."""
    shape = shape_of(read_config(str(source)))
    lora = Lora(**flags_of(adapter, shape), lora_type="canonical_lora")
    rules = adapter_rules(shape, lora)
    tensors = in_peft_form(dict(read_adapter(adapter, shape, rules)), rules)
    write_folder(out, map(dict, _merged_buckets(tensors, lora.scale, HfFolder(source))), source)


def export(checkpoint: Path, source: Path, out: Path, merge: bool = False) -> int:
    """`source` supplies the tokenizer, the tensors' types and whatever was not trained. Returns the tensor count.

    Adapters become a PEFT folder, which needs no `source`, or with `merge` a whole model.
    """
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise UsageError(f"{out} already exists and is not empty. Name a new folder.")
    manifest = store.verify(checkpoint)
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out.parent, prefix=f".{out.name}-") as scratch:
        draft = Path(scratch) / "model"
        draft.mkdir()
        count = _write(checkpoint, manifest, source, merge, draft)
        draft.replace(out)
    return count
