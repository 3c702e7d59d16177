"""Export a checkpoint as a Hugging Face model or a PEFT adapter, in one process with no GPU."""

import math
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path

import torch
from safetensors import SafetensorError
from torch import Tensor

from rocm_rl.config.errors import RunError
from rocm_rl.config.settings import LoraSettings
from rocm_rl.models.fp8_tensors import FP8
from rocm_rl.models.lora.files import write_adapter
from rocm_rl.models.lora.merge import merge_adapter
from rocm_rl.models.lora.peft import adapter_config, config_for_modules
from rocm_rl.models.lora.stacked import stacked
from rocm_rl.models.shape import ModelShape, shape_of
from rocm_rl.models.weight_files import has_separate_head
from rocm_rl.trainer.checkpoint import side_files
from rocm_rl.trainer.checkpoint.fp8_export import Fp8Export
from rocm_rl.trainer.checkpoint.reader import CheckpointReader
from rocm_rl.trainer.checkpoint.store import Manifest
from rocm_rl.trainer.family import Family
from rocm_rl.trainer.lora.names import adapter_rules, in_peft_form
from rocm_rl.trainer.protocol import Bucket
from rocm_rl.trainer.weights.conversion import hf_buckets, stored_buckets, untrained_names
from rocm_rl.trainer.weights.hf_folder import HfFolder, write_folder

FILE_BYTES = 4 << 30
MAX_ROUNDING_LOSS = 0.1  # the fraction of what training changed that rounding may lose
EMBEDDING_KEY = "embedding.word_embeddings.weight"


@dataclass(frozen=True)
class Exported:
    """What an export wrote."""

    tensors: int
    note: str = ""  # for the user, if rounding matters


@contextmanager
def draft_beside(out: Path) -> Iterator[Path]:
    """Yield an empty folder that can be renamed to `out`. It is deleted if it is not renamed."""
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=out.parent, prefix=f".{out.name}-") as scratch:
            draft = Path(scratch) / "model"
            draft.mkdir()
            yield draft
    except (OSError, SafetensorError) as error:
        raise RunError(
            f"Exporting to {out} failed: {error}. The checkpoint is unchanged."
        ) from None


# A whole model


def write_model(
    checkpoint: Path,
    manifest: Manifest,
    source: Path,
    out: Path,
    dtype: torch.dtype | None = None,
    trust_remote_code: bool = False,
) -> Exported:
    """Write a whole model into the empty folder `out`. An adapter is merged into it.

    `source` supplies whatever was not trained. Without a `dtype` the model keeps the source's type,
    unless that would round away much of what it has learnt.
    """
    shape = shape_of(manifest.config)
    source_weights: Mapping[str, Tensor]
    if manifest.backend == "fsdp":
        from rocm_rl.trainer.fsdp.export import TrainedModel  # it imports transformers' models

        model = TrainedModel(checkpoint, manifest, source, trust_remote_code)
        source_weights = model.source_weights()
        source_dtype = model.source_dtype
        read_buckets = partial(model.buckets, FILE_BYTES)
        trained_dtype = model.dtype
    else:
        source_weights = folder = HfFolder(source)
        source_dtype = folder[f"{shape.trunk}embed_tokens.weight"].dtype
        if manifest.lora:
            adapter = stored_adapter(checkpoint, shape, manifest.lora)
            read_buckets = partial(_merged_buckets, adapter, manifest.lora.scale, folder)
            trained_dtype = torch.float32
        else:
            read_buckets = partial(_trained_buckets, checkpoint, manifest, folder)
            trained_dtype = CheckpointReader(checkpoint).dtype(EMBEDDING_KEY)

    fp8_export = Fp8Export(manifest.config) if dtype == FP8 else None
    if fp8_export:
        dtype = source_dtype  # of the tensors that are not quantised
    cast = _Cast(source_weights, source_dtype, target_dtype=dtype or source_dtype)
    rounding_loss = 0.0
    if not fp8_export and cast.target_dtype not in (trained_dtype, torch.float32):
        rounding_loss = cast.rounding_loss(read_buckets())
    note = ""
    if rounding_loss > MAX_ROUNDING_LOSS:
        type_name = _dtype_name(cast.target_dtype)
        lost = f"{rounding_loss:.0%} of what training changed"
        if dtype:
            note = f"Rounding to {type_name} loses {lost}. --dtype fp32 keeps it."
        else:
            note = (
                f"The model is written in fp32, since {type_name} would lose {lost}. "
                "Load it in fp32. `rocm-rl export --dtype` chooses another type."
            )
            cast = _Cast(source_weights, source_dtype, target_dtype=torch.float32)

    files: Iterable[dict[str, Tensor]] = (cast.apply(bucket) for bucket in read_buckets())
    if fp8_export:
        files = fp8_export.quantize(files)
        note = fp8_export.note
    num_tensors = write_folder(out, files, side_files.tokenizer_folder(manifest, source))
    is_tied = shape.tied and not has_separate_head(out)
    side_files.update_config(out, is_tied, _dtype_name(cast.target_dtype))
    side_files.add_trained_settings(out, manifest)
    if fp8_export:
        fp8_export.update_config(out)
    return Exported(num_tensors, note)


@dataclass(frozen=True)
class _Cast:
    """Converts trained tensors to the type of an export."""

    source_weights: Mapping[str, Tensor]
    source_dtype: torch.dtype  # of most of the source's tensors
    target_dtype: torch.dtype

    def dtype_of(self, name: str) -> torch.dtype:
        source = self.source_weights
        stored_dtype = (
            source.as_stored(name) if isinstance(source, HfFolder) else source[name]
        ).dtype
        if stored_dtype in (self.source_dtype, FP8):
            return self.target_dtype
        # Some 16-bit models are published with a few fp32 tensors. Those stay in fp32.
        return torch.promote_types(stored_dtype, self.target_dtype)

    def apply(self, bucket: Bucket) -> dict[str, Tensor]:
        return {name: tensor.to(self.dtype_of(name), copy=True) for name, tensor in bucket}

    def rounding_loss(self, buckets: Iterable[Bucket]) -> float:
        """Return the norm of the rounding error, divided by the norm of what training changed."""
        squared_change = 0.0
        squared_error = 0.0
        for name, trained in chain.from_iterable(buckets):
            exact = trained.float()
            change = float((exact - self.source_weights[name]).norm())
            if change:
                error = float((exact - exact.to(self.dtype_of(name))).norm())
                squared_change += change**2
                squared_error += error**2
        return math.sqrt(squared_error / squared_change) if squared_change else 0.0


def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _trained_buckets(checkpoint: Path, manifest: Manifest, source: HfFolder) -> Iterator[Bucket]:
    """Yield the checkpoint's tensors, and then the source's untrained ones."""
    shape = shape_of(manifest.config)
    rules = Family(shape, source).rules(manifest.mtp)
    copies = _copies_to_refresh(shape, source, manifest.mtp)
    independent = [name for name in shape.copies() if name in source and name not in copies]
    untrained = sorted(untrained_names(shape, rules, source) + independent)

    trained_buckets = hf_buckets(CheckpointReader(checkpoint), rules, FILE_BYTES)
    untrained_buckets = stored_buckets(source, untrained, FILE_BYTES)
    for bucket in chain(trained_buckets, untrained_buckets):
        tensors = dict(bucket)
        for name, original in copies.items():
            if original in tensors:
                bucket.append((name, tensors[original]))
        yield bucket


def _copies_to_refresh(shape: ModelShape, source: HfFolder, trained_mtp: bool) -> dict[str, str]:
    """Return the source's tensors that are copies of a trained one, each with that one's name.

    An untrained MTP layer keeps its embedding or head, if that differs from the model's.
    """
    originals = shape.copies()
    copies = {}
    for name, original in originals.items():
        if name not in source:
            continue
        if name.startswith(shape.mtp_prefix) and not trained_mtp:
            is_copy = original in source and torch.equal(source[name], source[original])
            if not is_copy:
                continue
        copies[name] = originals.get(original, original)  # the original may be a copy too
    return copies


def _merged_buckets(adapter: dict[str, Tensor], scale: float, source: HfFolder) -> Iterator[Bucket]:
    max_bytes = FILE_BYTES // 2  # a merged tensor is in fp32, which is twice the size
    for bucket in stored_buckets(source, sorted(source), max_bytes):
        yield [(name, merge_adapter(name, tensor, adapter, scale)) for name, tensor in bucket]


# An adapter


def stored_adapter(checkpoint: Path, shape: ModelShape, lora: LoraSettings) -> dict[str, Tensor]:
    """Return a checkpoint's adapter under PEFT's names, with a pair of tensors for each expert."""
    rules = adapter_rules(shape, lora)
    tensors = CheckpointReader(checkpoint).gather([rule.keys[0] for rule in rules])
    return in_peft_form(tensors, rules)


def write_peft(
    checkpoint: Path,
    manifest: Manifest,
    out: Path,
    base: str | None = None,
    dtype: torch.dtype | None = None,
) -> Exported:
    """Write the adapter into the empty folder `out`.

    Its config names `base` as the base model, or else the model that it was trained on.
    """
    shape = shape_of(manifest.config)
    lora = manifest.lora
    assert lora
    base_name = base or _base_model_name(manifest)
    if manifest.backend == "fsdp":
        from rocm_rl.trainer.fsdp import export as fsdp_export  # it imports transformers' models

        adapter, modules = fsdp_export.stored_adapter(checkpoint)
        config = config_for_modules(modules, lora, base_name)
    else:
        adapter = stored_adapter(checkpoint, shape, lora)
        config = adapter_config(shape, lora, base_name)
        if shape.traits.moe and shape.traits.moe.stacked:
            adapter, config = stacked(adapter, config, shape, shares_a=lora.lora_type == "lora")
    if dtype:
        adapter = {name: tensor.to(dtype) for name, tensor in adapter.items()}
    write_adapter(out, adapter, config, manifest.fingerprints.get("base"))

    if manifest.chat_template is not None or manifest.stop_tokens:
        tokenizer = side_files.tokenizer_folder(manifest, Path(base or manifest.source))
        if tokenizer.is_dir():
            side_files.copy_side_files(tokenizer, out)
            # A config.json would mark the folder as a whole model.
            (out / side_files.CONFIG).unlink(missing_ok=True)
        side_files.add_trained_settings(out, manifest)
    return Exported(len(adapter))


def _base_model_name(manifest: Manifest) -> str:
    """Return the base model's name on the hub if it came from there, and otherwise its folder."""
    is_in_hub_cache = Path(manifest.source).parent.name == "snapshots"
    if is_in_hub_cache and not Path(manifest.source_name).exists():
        return manifest.source_name
    return manifest.source
