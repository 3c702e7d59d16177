"""Forecast the trainer's passes over a rollout, and its optimizer steps."""

import math

from rocm_rl.plan.forecast.hardware import Group, Hardware
from rocm_rl.plan.forecast.job import Job
from rocm_rl.plan.fsdp_memory import is_compiled, shard_ranks
from rocm_rl.plan.placement import data_parallel_size, pipeline_stages
from rocm_rl.plan.trainer_memory import BYTES, optimizer_bytes

PACKING = 0.9  # the share of --max-tokens-per-gpu that micro-batches of whole samples fill
ADAM_BYTES = 40  # that a step reads and writes for each parameter, with the gradient's norm
DISK_RATE = 2e9  # bytes a second for each rank, assumed
ADAPTER_COPIES = 5  # reads and writes of a linear layer's activations, to add an adapter's output
# GatedDeltaNet takes as long as so many multiply-adds, for each token and each byte of its state.
# Fitted to Qwen3.5-9B's shape on an H100.
RECURRENCE_COST = 30
ROUTING_COPIES = 6  # reads and writes of a routed token, to sort it by expert and back
EXPERT_PADDING_ROWS = 64  # an expert's last tile of 128 rows is half empty on average
WEIGHT_GRADIENT_BYTES = 8  # a micro-batch reads and writes each weight's fp32 gradient
EXPERT_IMBALANCE = 0.1  # the busiest rank's extra tokens for each doubling of EP, assumed
UNCOMPILED_SLOWDOWN = 1.3  # of transformers' layers, whose small kernels are not fused. Assumed
FSDP_COPIES = 3  # reads and writes of each byte that FSDP gathers or reduces


class TrainerTimes:
    """The seconds of the trainer's work on one rollout."""

    def __init__(self, job: Job, hardware: Hardware, with_head: bool = True) -> None:
        """The critic's passes are those of the model without its output head."""
        self.job = job
        self.with_head = with_head
        self.hardware = hardware
        self.settings = settings = job.settings
        self.is_lora = settings.lora.lora_rank > 0
        self.dtype_bytes = BYTES[settings.model.dtype]
        self.flop_rate = hardware.rates.flops * hardware.efficiency.trainer_flops

        # Megatron numbers its ranks by TP, then CP or EP, then DP, then PP.
        parallel = settings.parallel
        gpus = len(job.placement.trainer)
        node_gpus = job.trainer_gpus_per_node
        self.pp = parallel.pipeline_model_parallel_size
        self.dp = data_parallel_size(settings, gpus)
        self.tp = Group.strided(parallel.tensor_model_parallel_size, 1, node_gpus)
        self.cp = Group.strided(parallel.context_parallel_size, self.tp.size, node_gpus)
        self.replicas = Group.strided(self.dp * self.cp.size, self.tp.size, node_gpus)
        self.expert_tp = Group.strided(parallel.expert_tp_size, 1, node_gpus)
        self.ep = Group.strided(parallel.expert_model_parallel_size, self.expert_tp.size, node_gpus)
        self.expert_ranks = self.ep.size * self.expert_tp.size
        self.expert_parameters = job.work.experts / self.expert_ranks  # of a rank, in all stages
        expert_replicas = max(1, gpus // parallel.expert_ranks)
        self.expert_replicas = Group.strided(expert_replicas, self.expert_ranks, node_gpus)
        self.spans_nodes = gpus > node_gpus

        self.stage_layers = [len(stage) for stage in pipeline_stages(settings, job.shape)]
        samples = math.ceil(settings.step_samples / self.dp)  # of one replica, in a step
        self.micro_batches = self._count_micro_batches(samples)
        self.samples = samples / self.micro_batches  # in a micro-batch
        self.tokens = self._micro_batch_tokens() / self.cp.size

    def _count_micro_batches(self, samples: int) -> int:
        batching = self.settings.batching
        if not (batching.use_dynamic_batch_size and batching.max_tokens_per_gpu):
            return math.ceil(samples / batching.micro_batch_size)
        rank_tokens = samples * self.job.lengths.mean_sample / self.cp.size
        budgets = rank_tokens / batching.max_tokens_per_gpu
        if budgets <= 1:
            return 1
        return min(samples, math.ceil(budgets / PACKING))

    def _micro_batch_tokens(self) -> float:
        lengths = self.job.lengths
        prompts = self.samples
        if self.settings.batching.share_prompts and self.cp.size == 1:
            group_on_replica = self.settings.rollout.n_samples_per_prompt / self.dp
            prompts /= max(1, min(self.samples, group_on_replica))
        return prompts * lengths.prompt + self.samples * lengths.mean

    def _compute(self, multiply_adds: float) -> float:
        """Return the seconds of multiply-adds that the TP ranks share."""
        return 2 * multiply_adds / self.tp.size / self.flop_rate

    def _layer_matmuls(self) -> float:
        """Return the seconds of an average layer's linear parts, in a forward pass."""
        all_layers = self._compute(self.tokens * self.job.work.dense) + self._experts()
        return all_layers / self.job.shape.layers + self._adapters()

    def _experts(self) -> float:
        """Return the seconds of all layers' routed experts, in a forward pass.

        The more experts a rank holds, the fewer tokens each gets. Reading their weights and padding
        their tokens then takes a larger part of the time.
        """
        work, hardware = self.job.work, self.hardware
        imbalance = 1 + EXPERT_IMBALANCE * math.log2(self.ep.size)
        products = self._compute(self.tokens * work.active_experts * imbalance)
        padding = 2 * EXPERT_PADDING_ROWS * self.expert_parameters / self.flop_rate
        weight_bytes = self.expert_parameters * self.dtype_bytes
        sorted_bytes = work.expert_layers * ROUTING_COPIES * self._routed_bytes()
        arithmetic = (products + padding) / hardware.efficiency.expert_flops
        return arithmetic + (weight_bytes + sorted_bytes) / hardware.memory_rate

    def _expert_gradients(self) -> float:
        """Return the seconds in which an average layer accumulates its experts' gradients."""
        if self.is_lora:
            return 0
        layer_bytes = WEIGHT_GRADIENT_BYTES * self.expert_parameters / self.job.shape.layers
        return layer_bytes / self.hardware.memory_rate

    def _adapters(self) -> float:
        """Return the seconds of a layer's LoRA adapters, which memory traffic bounds."""
        if not self.is_lora:
            return 0
        width = 4 * self.job.shape.hidden + 3 * self.job.work.mlp_width
        activation_bytes = self.tokens * width / self.tp.size * self.dtype_bytes
        return ADAPTER_COPIES * activation_bytes / self.hardware.memory_rate

    def _routed_bytes(self) -> float:
        """Return the bytes of the tokens that a rank sends to the experts of one layer."""
        shape = self.job.shape
        top_k = shape.experts.num_experts_per_tok if shape.experts else 0
        return self.tokens / self.tp.size * top_k * shape.hidden * self.dtype_bytes

    def _layer_attention(self) -> float:
        token_pairs = self.samples * self.job.lengths.mean_square_sample / self.cp.size
        softmax = token_pairs * self.job.work.per_token_pair
        recurrence = self.tokens * self.job.work.state_bytes * RECURRENCE_COST
        return self._compute(softmax + recurrence) / self.job.shape.layers

    def _layer_collectives(self) -> float:
        """Return the seconds of an average layer's collectives, in a forward pass."""
        hardware, shape = self.hardware, self.job.shape
        hidden_bytes = self.tokens * shape.hidden * self.dtype_bytes
        block = hardware.latency(self.tp) + hardware.all_reduce(hidden_bytes, self.tp)

        kv_width = 2 * shape.kv_heads * shape.head_dim / self.tp.size
        kv_bytes = self.tokens * self.cp.size * kv_width * self.dtype_bytes
        attention = block + hardware.latency(self.cp) + hardware.all_gather(kv_bytes, self.cp)
        if not shape.experts:
            return attention + block

        # Tokens travel to their experts and back.
        routed_bytes = self._routed_bytes()
        one_way = hardware.latency(self.ep) + hardware.all_to_all(routed_bytes, self.ep)
        one_way += hardware.all_gather(routed_bytes * self.expert_tp.size, self.expert_tp)
        share = self.job.work.expert_layers / shape.layers
        return attention + share * 2 * one_way + (1 - share) * block

    def _layer_stalls(self) -> float:
        """Return the seconds that an average layer's collectives cost a pass, beyond their bytes.

        The host prepares each collective, and every rank waits for the slowest to reach it.
        """

        def calls(group: Group, count: int) -> int:
            return count if group.size > 1 else 0

        # A block gathers its input and scatters its output. Experts get tokens and return them.
        attention = calls(self.tp, 2) + calls(self.cp, 1)
        dense_mlp = calls(self.tp, 2)
        experts = calls(self.ep, 2) + calls(self.expert_tp, 2)
        expert_share = self.job.work.expert_layers / self.job.shape.layers
        collectives = attention + expert_share * experts + (1 - expert_share) * dense_mlp
        return collectives * self.hardware.efficiency.collective_stall

    def _under_fsdp(self, layer_seconds: float, bytes_per_parameter: int) -> float:
        """Return a layer's seconds with FSDP's gathers and reductions, which overlap with them."""
        if not self.settings.uses_fsdp:
            return layer_seconds
        job, hardware = self.job, self.hardware
        if not is_compiled(self.settings, job.shape):
            layer_seconds *= UNCOMPILED_SLOWDOWN
        moved_bytes = job.work.parameters / job.shape.layers * bytes_per_parameter
        ranks = shard_ranks(self.settings, len(job.placement.trainer))
        exchange = hardware.all_gather(
            moved_bytes, Group.strided(ranks, 1, job.trainer_gpus_per_node)
        )
        if self.settings.fsdp.fsdp_cpu_offload:
            exchange += moved_bytes / ranks / hardware.host_rate
        copies = FSDP_COPIES * moved_bytes / hardware.memory_rate
        return max(layer_seconds, exchange) + copies

    def _head(self) -> float:
        if not self.with_head:
            return 0
        response_tokens = self.samples * self.job.lengths.mean / self.cp.size
        return self._compute(response_tokens * self.job.work.head)

    def _tower(self) -> float:
        """Return the seconds of the vision tower's forward pass. A prompt counts as one image."""
        shape = self.job.shape
        if not (shape.tower and self.settings.images.use_images):
            return 0
        multiply_adds = shape.tower.multiply_adds(self.job.lengths.prompt, shape.hidden)
        return self._compute(self.samples * multiply_adds)

    def _recomputed_share(self) -> float:
        """Return the share of the layers whose forward pass runs twice."""
        layers = self.settings.layers
        if layers.recompute_granularity != "full":
            return 0
        if layers.recompute_method == "block":
            recomputed = layers.recompute_num_layers * self.settings.parallel.virtual_stages
            return min(1, recomputed / max(self.stage_layers))
        return 1

    def _pipeline(self, layer: float, head: float) -> float:
        """Return the seconds of a step's micro-batches, from those of one layer and of the head."""
        stages = [layers * layer for layers in self.stage_layers]
        stages[-1] += head
        chunks = self.settings.parallel.virtual_stages
        if self.pp > 1:
            hardware = self.hardware
            rate = hardware.network_rate if self.spans_nodes else hardware.link_rate(2)
            hidden_bytes = self.tokens * self.job.shape.hidden * self.dtype_bytes / self.tp.size
            stages = [stage + 2 * chunks * hidden_bytes / rate for stage in stages]
        micro_batches = self.micro_batches
        if chunks > 1:  # the trainer pads them to a multiple of the stages
            micro_batches = math.ceil(micro_batches / self.pp) * self.pp
        # The slowest stage sets the pace. It is idle while one chunk passes each other stage.
        bubble = (sum(stages) - max(stages)) / chunks
        return micro_batches * max(stages) + bubble

    def _wait_for_slowest_replica(self) -> float:
        """Return the factor by which the replica with the most tokens exceeds the average one."""
        lengths = self.job.lengths
        variance = max(0, lengths.mean_square - lengths.mean**2)
        samples = self.samples * self.micro_batches
        deviation = math.sqrt(variance / samples) / lengths.mean_sample
        if self.settings.batching.balance_data:
            deviation /= samples
        return 1 + deviation * math.sqrt(2 * math.log(self.dp))

    def _rollout(self, layer: float, head: float) -> float:
        """Return the seconds of a pass over the rollout, from those of a layer and of the head."""
        step = self._pipeline(layer, head) * self._wait_for_slowest_replica()
        return self.settings.steps_per_rollout * step

    def forward(self) -> float:
        """Return the seconds of a pass that only computes log-probs."""
        on_gpu = self._layer_matmuls() + self._layer_attention() + self._layer_collectives()
        on_gpu += self._layer_stalls()
        on_gpu = self._under_fsdp(on_gpu, self.dtype_bytes)
        launch = self.hardware.efficiency.layer_launch / 3
        return self._rollout(max(on_gpu, launch), self._head() + self._tower())

    def forward_backward(self) -> float:
        """Return the seconds of a pass that computes gradients."""
        recomputed = self._recomputed_share()
        # The backward pass of a linear layer has two products, or one if its weight is frozen.
        linear_passes = 2 if self.is_lora else 3
        on_gpu = (
            (linear_passes + recomputed) * self._layer_matmuls()
            + (3 + recomputed) * self._layer_attention()
            + (2 + recomputed) * self._layer_collectives()
            + (3 + recomputed) * self._layer_stalls()
            + self._expert_gradients()
        )
        reduced_bytes = 0 if self.is_lora else BYTES["fp32"]
        on_gpu = self._under_fsdp(on_gpu, 2 * self.dtype_bytes + reduced_bytes)
        launch = self.hardware.efficiency.layer_launch * (1 + recomputed / 3)
        tower_passes = 4 if self.settings.images.train_vision_tower else 1
        outside_layers = linear_passes * self._head() + tower_passes * self._tower()
        return self._rollout(max(on_gpu, launch), outside_layers)

    def optimizer(self) -> float:
        """Return the seconds to reduce the gradients, run Adam and gather the new weights."""
        if self.is_lora:
            return 0  # an adapter is a few thousandths of the model
        hardware = self.hardware
        work = self.job.work
        settings = self.settings

        dense = (work.parameters - work.experts) / self.tp.size / self.pp
        experts = self.expert_parameters / self.pp
        has_fp32_gradients = settings.layers.accumulate_allreduce_grads_in_fp32
        moved_bytes = self.dtype_bytes + (4 if has_fp32_gradients else self.dtype_bytes)
        seconds = hardware.all_gather(dense * moved_bytes, self.replicas)
        seconds += hardware.all_gather(experts * moved_bytes, self.expert_replicas)
        if settings.uses_fsdp:  # its passes have done both
            seconds = 0

        shard = work.parameters / len(self.job.placement.trainer)
        seconds += shard * ADAM_BYTES / hardware.memory_rate
        if settings.optimizer.state_on_host or settings.fsdp.fsdp_cpu_offload:
            on_disk = settings.optimizer.stream_optimizer_state_to_disk
            rate = DISK_RATE if on_disk else hardware.host_rate
            seconds += 2 * shard * optimizer_bytes(settings.optimizer) / rate
        return settings.steps_per_rollout * seconds
