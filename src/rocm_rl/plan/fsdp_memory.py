"""What the FSDP backend allocates on each GPU, in bytes.

A model without a family here is counted as if its layers were Llama's, at the sizes in its config.
"""

from rocm_rl.algorithms.choice import needs_reference
from rocm_rl.config.settings import LoraSettings, Settings
from rocm_rl.models.blocks import ModelBlocks
from rocm_rl.models.lora.targets import adapter_parameters
from rocm_rl.models.parameters import text_parameters
from rocm_rl.models.shape import ModelShape
from rocm_rl.plan.named_files import teacher_shape
from rocm_rl.plan.trainer_memory import (
    BACKWARD_FACTOR,
    BYTES,
    RECOMPUTED_BACKWARD_FACTOR,
    chunk_logits,
    micro_batch_tokens,
    optimizer_bytes,
)

FP32 = BYTES["fp32"]
# What transformers' layers keep for the backward pass, as a multiple of what ours do. Uncompiled,
# each norm keeps its input in fp32, and each step of a gated MLP keeps its own.
COMPILED_ACTIVATIONS = 1.1
UNCOMPILED_ACTIVATIONS = 1.6
GATHERED_LAYERS = 3  # the one that runs, and the next one in both of the gather's buffers


def is_compiled(settings: Settings, shape: ModelShape) -> bool:
    """Say whether the layers will be compiled on a GPU, provided that their trials pass."""
    layers = settings.layers
    packs = settings.batching.qkv_format == "thd" and not shape.delta_net
    return layers.fused_kernels and not layers.disable_jit_fuser and packs and not shape.experts


def shard_ranks(settings: Settings, gpus: int) -> int:
    """Return the ranks over which one copy of the model is sharded."""
    return max(1, gpus // settings.fsdp.dp_replicate_size)


def most_adapter_parameters(settings: Settings, shape: ModelShape) -> int:
    """Return the size of adapters on all linear layers. Only the trainer knows their names."""
    everywhere = LoraSettings(lora_rank=settings.lora.lora_rank, lora_type="canonical_lora")
    outside_experts, _ = adapter_parameters(shape, everywhere)
    return outside_experts


def _tower_parameters(settings: Settings, shape: ModelShape) -> int:
    """Return the vision tower's parameters. A job without images holds too few to count them."""
    if not (shape.tower and settings.images.use_images):
        return 0
    return shape.tower.parameters(shape.hidden)


def _tower_workspace(settings: Settings, shape: ModelShape, tokens: float) -> float:
    """Return the bytes of the gathered tower, and of a micro-batch that is all images."""
    if not (shape.tower and settings.images.use_images):
        return 0
    dtype_bytes = BYTES[settings.model.dtype]
    is_trained = settings.images.train_vision_tower
    parameter_bytes = 2 * dtype_bytes + FP32 if is_trained else dtype_bytes
    activations = dtype_bytes * shape.tower.activations(tokens, is_trained)
    return parameter_bytes * _tower_parameters(settings, shape) + activations


def sharded_bytes(settings: Settings, shape: ModelShape) -> dict[str, float]:
    """Return the bytes of one copy of the trainer's state, by their use."""
    dtype_bytes = BYTES[settings.model.dtype]
    is_lora = settings.lora.lora_rank > 0
    trained = most_adapter_parameters(settings, shape) if is_lora else text_parameters(shape)
    frozen_model = dtype_bytes * text_parameters(shape)
    weights = FP32 * trained + (frozen_model if is_lora else 0)  # these are the master weights
    tower = _tower_parameters(settings, shape)
    if settings.images.train_vision_tower:
        trained += tower
    weights += tower * (FP32 if settings.images.train_vision_tower else dtype_bytes)
    trained_models = 2 if settings.algorithm.has_critic else 1
    parts: dict[str, float] = {
        "weights": weights,
        "gradients": FP32 * trained * trained_models,
        "optimizer": (optimizer_bytes(settings.optimizer) - FP32) * trained * trained_models,
        "reference": frozen_model if needs_reference(settings) and not is_lora else 0,
    }
    if settings.algorithm.has_critic:
        parts["critic"] = weights
    teacher = teacher_shape(settings, shape)
    if teacher:
        parts["teacher"] = dtype_bytes * text_parameters(teacher)
    return parts


def fsdp_host_bytes(settings: Settings, shape: ModelShape, on_gpu: bool) -> int:
    """Return what a trainer's first node holds: the model as it is loaded, or offloaded shards."""
    loaded = BYTES[settings.model.dtype] * text_parameters(shape)
    if not (on_gpu and settings.fsdp.fsdp_cpu_offload):
        return loaded
    all_copies = sum(sharded_bytes(settings, shape).values()) * settings.fsdp.dp_replicate_size
    return loaded + round(all_copies / settings.resources.actor_num_nodes)


def _activation_bytes(settings: Settings, shape: ModelShape, tokens: float) -> tuple[float, float]:
    """Return what a forward pass keeps, and what one layer's backward pass adds to that."""
    factor = COMPILED_ACTIVATIONS if is_compiled(settings, shape) else UNCOMPILED_ACTIVATIONS
    layers = ModelBlocks(shape).layers
    saved = [factor * layer.saved_activations(1, 1, shape.hidden) for layer in layers]
    flags = settings.layers
    recomputed = 0
    if flags.recompute_granularity == "full":
        is_partial = flags.recompute_method == "block"
        recomputed = min(len(layers), flags.recompute_num_layers) if is_partial else len(layers)
    kept = recomputed * shape.hidden + sum(saved[recomputed:])
    backward = max(saved) * (RECOMPUTED_BACKWARD_FACTOR if recomputed else BACKWARD_FACTOR)
    value_bytes = tokens * BYTES[settings.model.dtype]
    return kept * value_bytes, backward * value_bytes


def fsdp_memory(settings: Settings, shape: ModelShape, gpus: int) -> dict[str, int]:
    """Return the bytes on a GPU, by their use."""
    ranks = shard_ranks(settings, gpus)
    dtype_bytes = BYTES[settings.model.dtype]
    parts = {name: size / ranks for name, size in sharded_bytes(settings, shape).items()}
    if settings.optimizer.state_on_host:
        parts["optimizer"] = 0
    if settings.fsdp.fsdp_cpu_offload:
        parts = dict.fromkeys(parts, 0)

    table = shape.vocab * shape.hidden
    tables = table if shape.tied else 2 * table
    largest_layer = max(layer.parameters for layer in ModelBlocks(shape).layers)
    gathered = tables + GATHERED_LAYERS * largest_layer
    if ranks == 1 and not settings.fsdp.fsdp_cpu_offload:
        gathered = text_parameters(shape)  # it keeps them until the backward pass

    tokens = micro_batch_tokens(settings, shape, gpus)
    activations, layer_backward = _activation_bytes(settings, shape, tokens)
    logits = min(tokens * shape.vocab, chunk_logits(settings, shape))
    head = dtype_bytes * (logits + 3 * tokens * shape.hidden)
    last_reduction = 0.0
    if not settings.lora.lora_rank:
        # A gradient exists in the model's type, and in fp32 before and after its reduction.
        gradient_bytes = dtype_bytes + FP32 + FP32 / ranks
        head += table * (FP32 + dtype_bytes)
        layer_backward += largest_layer * gradient_bytes + table * dtype_bytes
        last_reduction = tables * gradient_bytes - activations  # those are gone by then

    if settings.fsdp.dp_replicate_size > 1:  # their all-reduce keeps its inputs
        layer_backward += parts["gradients"]
    parts["activations"] = activations
    parts["workspace"] = dtype_bytes * gathered + max(head, layer_backward, last_reduction)
    parts["workspace"] += _tower_workspace(settings, shape, tokens)
    if settings.resources.train_memory_margin_bytes:
        parts["margin"] = settings.resources.train_memory_margin_bytes
    return {name: round(size) for name, size in parts.items()}
