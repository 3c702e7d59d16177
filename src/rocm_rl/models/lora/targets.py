"""Which linear layers of a model get an adapter."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import lru_cache

from rocm_rl.config.errors import UsageError
from rocm_rl.config.settings import LoraSettings
from rocm_rl.models.blocks import ModelBlocks
from rocm_rl.models.blocks.moe import EXPERTS_PREFIX
from rocm_rl.models.shape import ModelShape

ALL_LINEAR = ("all-linear", "all")
# Megatron-Bridge's names for the parts of a fused layer.
PART_NAMES = {
    "linear_q": "q_proj",
    "linear_k": "k_proj",
    "linear_v": "v_proj",
    "linear_fc1_gate": "gate_proj",
    "linear_fc1_up": "up_proj",
}

LayerPart = tuple[int, str]  # a layer's index, and the name of a Hugging Face module in it
FactorSize = tuple[int, int, int]  # experts, rows, columns


@dataclass(frozen=True)
class Projection:
    """One of Megatron's linear layers in a model. It fuses one or more Hugging Face modules."""

    layer: int
    module: str  # its name in Megatron's layer
    inputs: int
    parts: dict[str, int]  # the outputs of each Hugging Face module
    experts: int = 0  # the number of routed experts, if it stands for that layer of each one

    def names(self, shape: ModelShape) -> list[list[str]]:
        """Return the full names of its Hugging Face modules: one list, or one for each expert."""
        modules = [f"{shape.trunk}layers.{self.layer}.{part}" for part in self.parts]
        if not self.experts:
            return [modules]
        by_expert = []
        for expert in range(self.experts):
            numbered = f"{EXPERTS_PREFIX}{expert}."
            by_expert.append([module.replace(EXPERTS_PREFIX, numbered) for module in modules])
        return by_expert

    def sizes(self, lora: LoraSettings) -> tuple[FactorSize, FactorSize]:
        """Return the sizes of A and B. The first axis is 1 unless each expert has its own."""
        a_count = b_count = max(1, self.experts)
        if lora.experts_shared_outer_loras:
            # The experts share the factor that faces the hidden state.
            if self.module.endswith("fc1"):
                a_count = 1
            else:
                b_count = 1

        a_rows = lora.lora_rank
        if lora.lora_type == "canonical_lora":
            a_rows *= len(self.parts)  # each part has its own A
        outputs = sum(self.parts.values())
        return (a_count, a_rows, self.inputs), (b_count, outputs, lora.lora_rank)


def projections(shape: ModelShape) -> list[Projection]:
    """Return every linear layer of the model that can have an adapter."""
    candidates = []
    for layer in ModelBlocks(shape).layers:
        for target in layer.lora_targets():
            candidates.append(
                Projection(layer.index, target.module, target.inputs, target.parts, target.experts)
            )
    return candidates


def layer_parts(linear_layers: list[Projection]) -> list[LayerPart]:
    """Return the Hugging Face modules of these linear layers, in order."""
    parts: list[LayerPart] = []
    for projection in linear_layers:
        parts += [(projection.layer, part) for part in projection.parts]
    return parts


def leaf_name(module: str) -> str:
    """Return the last part of a dotted name."""
    return module.rpartition(".")[2]


def patterns(words: list[str]) -> list[str]:
    """Split the value of --target-modules or --exclude-modules at commas and spaces."""
    return re.findall(r"[^,\s]+", " ".join(words))


def _matches(pattern: str, shape: ModelShape, projection: Projection, part: str) -> bool:
    """Return whether the part's Hugging Face name or Megatron name ends with the pattern.

    In a pattern, `*` stands for any text.
    """
    if pattern in ALL_LINEAR:
        return not part.startswith("linear_attn.")
    glob = f"*.{PART_NAMES.get(pattern, pattern)}"
    hf_name = f".{shape.trunk}layers.{projection.layer}.{part}"
    megatron_name = f".language_model.decoder.layers.{projection.layer}.{projection.module}"
    return fnmatchcase(hf_name, glob) or fnmatchcase(megatron_name, glob)


def _named_by_flag(
    flag: str, words: list[str], shape: ModelShape, candidates: list[Projection]
) -> set[LayerPart]:
    """Return the modules that a flag names, and refuse a pattern that matches none."""
    named: set[LayerPart] = set()
    for pattern in patterns(words):
        matching = set()
        for projection in candidates:
            for part in projection.parts:
                if _matches(pattern, shape, projection, part):
                    matching.add((projection.layer, part))
        if not matching:
            leaves = dict.fromkeys(leaf_name(part) for _, part in layer_parts(candidates))
            raise UsageError(
                f"{flag} {pattern} names nothing that can have an adapter. "
                f"These can: {', '.join(leaves)}."
            )
        named |= matching
    return named


@lru_cache(maxsize=16)
def adapted_projections(shape: ModelShape, lora: LoraSettings) -> list[Projection]:
    """Return the linear layers that get an adapter, each with only the parts that get one."""
    candidates = projections(shape)
    targeted = _named_by_flag("--target-modules", lora.target_modules, shape, candidates)
    excluded = _named_by_flag("--exclude-modules", lora.exclude_modules, shape, candidates)
    selected = targeted - excluded
    if not selected:
        raise UsageError("--target-modules and --exclude-modules leave no module to train.")

    with_adapters = []
    for projection in candidates:
        parts = {
            part: outputs
            for part, outputs in projection.parts.items()
            if (projection.layer, part) in selected
        }
        if parts:
            with_adapters.append(replace(projection, parts=parts))
    return with_adapters


@lru_cache(maxsize=1024)
def adapter_parameters(
    shape: ModelShape, lora: LoraSettings, layers: Sequence[int] | None = None
) -> tuple[int, int]:
    """Return the adapter parameters that every rank holds, and those that EP splits.

    `layers` limits the count to some layers.
    """
    dense = 0
    experts = 0
    for projection in adapted_projections(shape, lora):
        if layers is not None and projection.layer not in layers:
            continue
        for count, rows, columns in projection.sizes(lora):
            if count > 1:
                experts += count * rows * columns
            else:
                dense += rows * columns
    return dense, experts
