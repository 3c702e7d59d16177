"""What the trainer allocates on its fullest GPU, in bytes."""

from collections.abc import Sequence
from functools import lru_cache

from rocm_rl.algorithms.choice import needs_reference
from rocm_rl.config.settings import OptimizerSettings, Settings
from rocm_rl.models.blocks import LayerSpec, ModelBlocks
from rocm_rl.models.lora.targets import adapter_parameters
from rocm_rl.models.shape import ModelShape
from rocm_rl.plan.attention_kernels import OWN_ATTENTION, possible_backends
from rocm_rl.plan.named_files import teacher_shape
from rocm_rl.plan.placement import data_parallel_size, pipeline_stages

PROMPT_TOKENS = 512  # assumed without --rollout-max-prompt-len
PIXELS_PER_TOKEN = 32 * 32  # as in Qwen's vision models
CONVERSATION_TOKENS = 2048  # assumed for SFT if no flag limits a row
CHUNK_LOGITS = 1 << 28  # the most logits that the output head holds at once
TE_ATTENTION_WORKSPACE = 3  # times the size of the queries. Measured on an H100
UNCHUNKED_LOGIT_BYTES = 10  # per logit, in a framework that holds all of a micro-batch's logits
# The peak of a layer's backward pass beyond the saved activations, as a multiple of the layer's
# own. A recomputed layer first computes its activations again.
BACKWARD_FACTOR = 0.5
RECOMPUTED_BACKWARD_FACTOR = 1.5
BYTES = {"fp32": 4, "bf16": 2, "fp16": 2}


def optimizer_bytes(optimizer: OptimizerSettings) -> int:
    """Return the bytes per parameter of the master weight and both moments."""
    return sum(BYTES[dtype] for dtype in optimizer.state_types.values())


def chunk_logits(settings: Settings, shape: ModelShape) -> int:
    """Return how many logits the output head holds at once on one rank."""
    tokens = settings.batching.log_probs_chunk_size or CHUNK_LOGITS
    tp = settings.parallel.tensor_model_parallel_size
    return min(CHUNK_LOGITS, tokens * shape.vocab // tp)


def image_tokens(settings: Settings) -> int:
    """Return the tokens that are assumed for a prompt's images: those of one at the limit."""
    if not settings.images.use_images:
        return 0
    return settings.images.max_image_pixels // PIXELS_PER_TOKEN


def prompt_tokens(settings: Settings) -> int:
    return settings.data.rollout_max_prompt_len or PROMPT_TOKENS + image_tokens(settings)


def assumes_conversation_length(settings: Settings) -> bool:
    """Return whether this is an SFT job whose rows only the model's context limits.

    The plan reads no rows. Planning for the whole context would refuse most jobs with short rows.
    """
    has_limit = (
        settings.rollout.rollout_max_context_len
        or settings.data.rollout_max_prompt_len
        or settings.multi_turn
    )
    return settings.algorithm.is_supervised and not has_limit


def longest_sample(settings: Settings, shape: ModelShape) -> int:
    """Return the tokens of the longest sample. An episode or an SFT row may fill the context."""
    limit = settings.context_limit(shape.max_positions)
    if assumes_conversation_length(settings):
        return min(CONVERSATION_TOKENS, limit)
    if settings.algorithm.is_supervised:
        # The whole row counts as its prompt.
        return min(settings.data.rollout_max_prompt_len or limit, limit)
    if settings.multi_turn:
        return limit
    one_turn = prompt_tokens(settings) + settings.rollout.rollout_max_response_len
    if settings.rollout.rollout_max_context_len:
        return min(one_turn, limit)
    return one_turn


def micro_batch_tokens(settings: Settings, shape: ModelShape, replicas: int) -> float:
    """Return the tokens of the largest micro-batch, on one context-parallel rank."""
    batching = settings.batching
    longest = longest_sample(settings, shape) / settings.parallel.context_parallel_size
    if not batching.use_dynamic_batch_size:
        return batching.micro_batch_size * longest
    whole_step = longest * settings.step_samples / replicas
    packed = min(batching.max_tokens_per_gpu or 0, whole_step)
    return max(longest, packed)


def _saved_activations(
    layer: LayerSpec, backends: Sequence[str], tp: int, cp: int, hidden_on_rank: float
) -> float:
    """Return the values per token that a layer keeps, with the most costly of the `backends`."""
    saved = layer.saved_activations(tp, cp, hidden_on_rank)
    if "sdpa" in backends:
        saved += layer.attention.saved_by_sdpa(tp, cp)
    return saved


def _attention_workspace(shape: ModelShape, backends: list[str], tp: int) -> float:
    """Return the values per token that Transformer Engine's attention adds in its backward pass."""
    if all(backend in OWN_ATTENTION for backend in backends):
        return 0
    return TE_ATTENTION_WORKSPACE * shape.heads * shape.head_dim / tp


def layer_pass_bytes(settings: Settings, shape: ModelShape, tokens: int) -> int:
    """Return what the plan allows for a forward and backward pass of a one-layer model."""
    layer = ModelBlocks(shape).layer(0)
    backends = possible_backends(settings, shape)
    saved = _saved_activations(layer, backends, tp=1, cp=1, hidden_on_rank=shape.hidden)
    workspace = _attention_workspace(shape, backends, tp=1)
    per_token = (1 + BACKWARD_FACTOR) * saved + workspace
    values = tokens * per_token + layer.parameters
    return round(values * BYTES[settings.model.dtype])


class _Layers:
    """Consecutive layers of a model, with their sums."""

    def __init__(self, shape: ModelShape, indices: Sequence[int], with_mtp: bool) -> None:
        blocks = ModelBlocks(shape)
        self.specs = [blocks.layer(index) for index in indices]
        if with_mtp:
            self.specs.append(blocks.layer(shape.layers))
        self.parameters = sum(layer.parameters for layer in self.specs)
        self.expert_parameters = [layer.mlp.expert_parameters for layer in self.specs]


# The layout search meets the same stages, split in the same ways, thousands of times.
_layers_of = lru_cache(maxsize=1024)(_Layers)


@lru_cache(maxsize=4096)
def _saved_by_layer(
    layers: _Layers, backends: tuple[str, ...], tp: int, cp: int, hidden_on_rank: float
) -> list[float]:
    return [_saved_activations(spec, backends, tp, cp, hidden_on_rank) for spec in layers.specs]


class _Stage:
    """One pipeline stage of one model: its layers, and how its parameters are split."""

    def __init__(
        self,
        settings: Settings,
        shape: ModelShape,
        index: int,
        with_mtp: bool,
        with_head: bool = True,
    ) -> None:
        stages = pipeline_stages(settings, shape)
        self.parallel = settings.parallel
        self.stage_count = len(stages)
        self.is_first = index == 0
        self.is_last = index == len(stages) - 1
        self.layer_indices = stages[index]

        self.layers = _layers_of(shape, self.layer_indices, self.is_last and with_mtp)
        self.parameters = self.layers.parameters
        table = shape.vocab * shape.hidden
        if self.is_first:
            self.parameters += table
        head_is_embedding = shape.tied and self.is_first
        if self.is_last and with_head and not head_is_embedding:
            self.parameters += table

    def experts_on_rank(self, expert_parameters: float) -> float:
        ranks = self.parallel.expert_model_parallel_size * self.parallel.expert_tp_size
        return expert_parameters / ranks

    def parameters_on_rank(self) -> float:
        experts = sum(self.layers.expert_parameters)
        dense = self.parameters - experts
        return dense / self.parallel.tensor_model_parallel_size + self.experts_on_rank(experts)


class _StageMemory:
    """Estimates the memory of one rank of a pipeline stage."""

    def __init__(
        self, settings: Settings, shape: ModelShape, gpus: int, index: int, whole_logits: bool
    ) -> None:
        self.settings = settings
        self.shape = shape
        self.gpus = gpus
        self.index = index
        self.whole_logits = whole_logits
        self.stage = _Stage(settings, shape, index, with_mtp=settings.algorithm.enable_mtp_training)
        self.is_lora = settings.lora.lora_rank > 0
        self.dtype_bytes = BYTES[settings.model.dtype]
        self.tokens = micro_batch_tokens(settings, shape, data_parallel_size(settings, gpus))

        parallel = settings.parallel
        self.tp = parallel.tensor_model_parallel_size
        self.hidden_on_rank = shape.hidden / self.tp if parallel.sequence_parallel else shape.hidden
        # The figures must hold for whichever kernel a trial picks. Other frameworks run
        # Transformer Engine's.
        self.backends = ["auto"] if whole_logits else possible_backends(settings, shape)
        cp = parallel.context_parallel_size
        self.saved_by_layer = _saved_by_layer(
            self.stage.layers, tuple(self.backends), self.tp, cp, self.hidden_on_rank
        )

    def parts(self) -> dict[str, int]:
        settings = self.settings
        held = self.stage.parameters_on_rank()
        trained, trained_in_stage = self._trained_parameters(self.stage)
        if self.is_lora:
            held += trained

        has_fp32_gradients = settings.layers.accumulate_allreduce_grads_in_fp32
        gradient_bytes = BYTES["fp32"] if has_fp32_gradients else self.dtype_bytes
        weights = held * self.dtype_bytes
        # A LoRA job's reference model is its base model.
        has_reference = needs_reference(settings) and not self.is_lora
        reference = weights if has_reference else 0
        optimizer = self._optimizer(trained_in_stage)
        activations = self._activations()

        # Megatron allocates its buffers beside the weights that then move into them. The
        # optimizer, the reference model and the activations do not exist yet.
        building = trained * self.dtype_bytes - optimizer - reference - activations
        # These four peaks come at different times.
        workspace = max(
            building,
            self._head_workspace(),
            self._backward_workspace(),
            self._embedding_workspace() - activations,
        )
        parts = {
            "weights": weights,
            "gradients": trained * gradient_bytes,
            "optimizer": optimizer,
            "reference": reference,
            "activations": activations,
            "workspace": workspace,
        }

        if settings.algorithm.has_critic:
            # The value head is too small to count, and a LoRA job's critic shares the frozen trunk.
            trunk = _Stage(settings, self.shape, self.index, with_mtp=False, with_head=False)
            on_rank, in_stage = self._trained_parameters(trunk)
            parts["critic"] = on_rank * self.dtype_bytes
            parts["gradients"] += on_rank * gradient_bytes
            parts["optimizer"] += self._optimizer(in_stage)

        teacher = teacher_shape(settings, self.shape)
        if teacher:
            teacher_stage = _Stage(settings, teacher, self.index, with_mtp=False)
            parts["teacher"] = self.dtype_bytes * teacher_stage.parameters_on_rank()
        if settings.resources.train_memory_margin_bytes:
            parts["margin"] = settings.resources.train_memory_margin_bytes
        return {name: round(size) for name, size in parts.items()}

    def _trained_parameters(self, stage: _Stage) -> tuple[float, float]:
        """Return the trained parameters on one rank, and on the stage's model-parallel ranks."""
        if not self.is_lora:
            return stage.parameters_on_rank(), stage.parameters
        parallel = self.settings.parallel
        dense, experts = adapter_parameters(self.shape, self.settings.lora, stage.layer_indices)
        # Tensor parallelism does not split an adapter: each rank holds a copy.
        on_rank = dense + experts / parallel.expert_model_parallel_size
        in_stage = dense * self.tp + experts * parallel.expert_tp_size
        return on_rank, in_stage

    def _optimizer(self, trained_in_stage: float) -> float:
        optimizer = self.settings.optimizer
        if optimizer.state_on_host:
            return 0
        # The distributed optimizer spreads the state over all of the stage's GPUs.
        return trained_in_stage * optimizer_bytes(optimizer) * self.stage.stage_count / self.gpus

    def _recomputed_layers(self) -> int:
        """Return how many layers, from the stage's first on, keep only their input."""
        recompute = self.settings.layers
        if recompute.recompute_granularity != "full":
            return 0
        if recompute.recompute_method == "block":
            # So many layers of each virtual stage.
            layers = recompute.recompute_num_layers * self.settings.parallel.virtual_stages
            return min(len(self.stage.layers.specs), layers)
        return len(self.stage.layers.specs)

    def _activations(self) -> float:
        recomputed = self._recomputed_layers()
        per_token = recomputed * self.hidden_on_rank + sum(self.saved_by_layer[recomputed:])
        return self._micro_batches_in_flight() * per_token * self.tokens * self.dtype_bytes

    def _micro_batches_in_flight(self) -> float:
        """Return the most micro-batches whose backward pass is still to come."""
        stages = self.stage.stage_count
        later_stages = stages - 1 - self.index
        chunks = self.settings.parallel.virtual_stages
        if chunks == 1:
            return later_stages + 1
        # Megatron's interleaved schedule runs so many chunks before its steady phase.
        warm_up = 2 * later_stages + (chunks - 1) * stages
        return (warm_up + 1) / chunks

    def _backward_workspace(self) -> float:
        """Return the peak of one layer's backward pass."""
        factor = RECOMPUTED_BACKWARD_FACTOR if self._recomputed_layers() else BACKWARD_FACTOR
        largest_layer = max(self.saved_by_layer, default=0)
        workspace = largest_layer * self.tokens * self.dtype_bytes * factor
        # If SDPA may run, what it keeps is more than this workspace, and is already counted.
        if "sdpa" not in self.backends:
            per_token = _attention_workspace(self.shape, self.backends, self.tp)
            workspace += per_token * self.tokens * self.dtype_bytes
        if not self.is_lora:
            # The gradient of the experts' gate and up weights, before Megatron's buffer takes it.
            experts = max(self.stage.layers.expert_parameters, default=0)
            workspace += self.stage.experts_on_rank(2 / 3 * experts) * self.dtype_bytes
        return workspace

    def _table_gradient(self) -> float:
        """Return the number of values in the gradient of the embedding or the output head."""
        if self.is_lora:
            return 0
        return self.shape.vocab * self.shape.hidden / self.tp

    def _head_workspace(self) -> float:
        if not self.stage.is_last:
            return 0
        logits = self.tokens * self.shape.vocab / self.tp
        if self.whole_logits:
            return UNCHUNKED_LOGIT_BYTES * logits
        chunk = min(logits, chunk_logits(self.settings, self.shape))
        hidden_states = 3 * self.tokens * self.shape.hidden
        return self.dtype_bytes * (chunk + self._table_gradient() + hidden_states)

    def _embedding_workspace(self) -> float:
        if not self.stage.is_first:
            return 0
        return self.dtype_bytes * self._table_gradient()


def trainer_memory(
    settings: Settings, shape: ModelShape, gpus: int, whole_logits: bool = False
) -> dict[str, int]:
    """Return the bytes on a GPU of the fullest pipeline stage, by their use.

    `whole_logits` is for other frameworks, which hold all the logits of a micro-batch.
    """
    stages = [
        _StageMemory(settings, shape, gpus, index, whole_logits).parts()
        for index in range(settings.parallel.pipeline_model_parallel_size)
    ]
    return max(stages, key=lambda parts: sum(parts.values()))
