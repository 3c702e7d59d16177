"""One rank of the Megatron backend: its model roles, scoring passes and optimizer steps."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from megatron.core import tensor_parallel
from torch import Tensor

from rocm_rl.algorithms.choice import needs_reference
from rocm_rl.config.settings import Settings
from rocm_rl.models.shape import ModelShape, read_config, shape_of
from rocm_rl.rollout.sample import Metrics
from rocm_rl.trainer import kernels
from rocm_rl.trainer.checkpoint.checkpointer import MegatronCheckpointer
from rocm_rl.trainer.checkpoint.reader import CheckpointReader
from rocm_rl.trainer.critic import MegatronCritic
from rocm_rl.trainer.critic_role import CriticRole
from rocm_rl.trainer.forward_backward import ForwardBackward, join_context_parallel
from rocm_rl.trainer.inspector import MegatronInspector
from rocm_rl.trainer.last_stage import ActorLoss, MicroBatchResult, score_tokens
from rocm_rl.trainer.microbatch import TokenLayout
from rocm_rl.trainer.model.attention import FusedSelfAttention
from rocm_rl.trainer.model.attention_log import AttentionLog
from rocm_rl.trainer.model.gpt import decoder_layers
from rocm_rl.trainer.model.permute_fusion import check_permute_fusion
from rocm_rl.trainer.model.routing import RoutingReplay
from rocm_rl.trainer.model_role import FrozenRole, LoraBaseRole, ModelRole, TrainedRole
from rocm_rl.trainer.offload import Offloader
from rocm_rl.trainer.protocol import Bucket, RoleName
from rocm_rl.trainer.record import MicroBatches, Scores
from rocm_rl.trainer.step_results import loss_metrics, require_finite_loss, split_by_sample
from rocm_rl.trainer.weights.conversion import hf_buckets, stored_buckets
from rocm_rl.trainer.weights.hf_folder import HfFolder


@dataclass
class _EarlierPasses:
    """What a step's metrics need of the passes whose gradients it has accumulated."""

    sums: list[dict[str, Tensor]] = field(default_factory=list)  # of each micro-batch
    routing_counts: list[Tensor] = field(default_factory=list)


class MegatronTrainer:
    """Implements `protocol.Trainer`, which documents the methods. Every method is collective."""

    def __init__(
        self,
        settings: Settings,
        shape: ModelShape,
        weights: Path,
        device: torch.device,
        teacher: Path | None = None,
    ) -> None:
        settings, self.notes = check_permute_fusion(settings, shape, device)
        self.settings = settings
        self.device = device
        kernels.enabled = settings.layers.fused_kernels
        actor_loss = ActorLoss(settings, shape)
        torch.manual_seed(settings.layers.seed)
        tensor_parallel.model_parallel_cuda_manual_seed(settings.layers.seed, force_reset_rng=True)

        self.actor = TrainedRole(settings, shape, HfFolder(weights), actor_loss, device)
        critic = CriticRole(self.actor, device) if settings.algorithm.has_critic else None
        self._trained_roles = [self.actor, critic] if critic else [self.actor]
        self.roles: dict[RoleName, ModelRole] = {"actor": self.actor}
        if self.actor.adapters:
            self.roles["reference"] = LoraBaseRole(self.actor.chunks, self.actor.adapters)
        elif needs_reference(settings):
            self.roles["reference"] = FrozenRole(settings, shape, self.actor.hf_weights)
        if teacher:
            teacher_weights = HfFolder(teacher)
            teacher_shape = shape_of(read_config(str(teacher)))
            self.roles["teacher"] = FrozenRole(settings, teacher_shape, teacher_weights)

        groups = self.actor.last_chunk.pg_collection
        self.layout = TokenLayout(
            packed=settings.batching.qkv_format == "thd",
            tp=groups.tp.size(),
            cp=groups.cp.size(),
            cp_rank=groups.cp.rank(),
            device=device,
            shares_prompts=self._can_share_prompts(),
        )
        self.routing = RoutingReplay(self.actor.chunks, shape)
        self.checkpointer = MegatronCheckpointer(settings, self.actor, critic, device)
        self.inspector = MegatronInspector(self)
        self.critic = MegatronCritic(critic, self.layout) if critic else None
        self._passes = ForwardBackward(self.layout, self.routing)
        self._offloader = Offloader(device, settings)
        self._attention_log = AttentionLog()
        self._earlier: _EarlierPasses | None = None  # None unless gradients await a step
        # Results exist on the last pipeline stage, and are the same on its tensor-parallel ranks.
        self._returns_results = self.actor.last_chunk.post_process and groups.tp.rank() == 0

    def _can_share_prompts(self) -> bool:
        """Return whether samples may share one copy of a prompt. All ranks get the same answer."""
        settings = self.settings
        if not settings.batching.share_prompts or settings.batching.qkv_format != "thd":
            return False
        if settings.parallel.context_parallel_size != 1:
            return False
        layers = settings.layers
        if layers.attention_dropout or layers.hidden_dropout or settings.lora.lora_dropout:
            return False  # each copy of a prompt would have different hidden states

        attentions = []
        for role in self.roles.values():
            attentions += [layer.self_attention for layer in decoder_layers(role.chunks).values()]
        supported_here = all(
            isinstance(attention, FusedSelfAttention) and attention.can_share_prompts()
            for attention in attentions
        )
        supported = torch.tensor(int(supported_here))
        dist.all_reduce(supported, dist.ReduceOp.MIN)
        return bool(supported)

    @property
    def micro_batches_run(self) -> int:
        by_critic = self.critic.passes.micro_batches_run if self.critic else 0
        return self._passes.micro_batches_run + by_critic

    @property
    def attention_backend(self) -> str | None:
        return self._attention_log.backend

    # Scoring

    @torch.no_grad()
    def score(
        self, batches: MicroBatches, role: RoleName = "actor", before_step: bool = False
    ) -> Scores:
        record_routing = before_step and self.settings.algorithm.use_routing_replay
        with self.roles[role].scoring() as chunks, self.routing.recording(record_routing):
            last_stage = partial(score_tokens, self.settings, chunks[-1])
            scores = self._passes.run(chunks, batches, last_stage, replay_routing=role == "actor")
        if not self._returns_results:
            return []
        return self._split_by_sample(scores, batches)

    def _split_by_sample(self, scores: list[Tensor], batches: MicroBatches) -> Scores:
        joined = join_context_parallel(scores, self.actor.last_chunk.pg_collection.cp)
        return [] if joined is None else split_by_sample(joined, batches)

    # Training

    def accumulate(self, batches: MicroBatches) -> Scores:
        with self.actor.without_reduction():
            results = self._run_training_passes(batches)
        self._earlier = self._earlier or _EarlierPasses()
        self._earlier.sums += [result.sums for result in results]
        self._earlier.routing_counts += self.routing.mismatch_counts
        if not self._returns_results:
            return []
        return self._split_by_sample([result.scores for result in results], batches)

    def step(self, batches: MicroBatches, accumulated_scale: float = 1.0) -> tuple[Metrics, Scores]:
        if self._earlier and accumulated_scale != 1:
            self._scale_accumulated(self._earlier, accumulated_scale)
        results = self._run_training_passes(batches)
        earlier = self._earlier or _EarlierPasses()
        self._earlier = None

        metrics: Metrics = {"step": self.actor.optimizer.steps}
        if self.settings.trains_mtp_only:
            metrics |= self._largest_gradients()
        if self.settings.algorithm.use_rollout_routing_replay:
            metrics["routing_mismatch"] = self.routing.mismatch(self.device, earlier.routing_counts)
        grad_norm, lr = self.actor.optimizer.step()
        if not self._returns_results:
            return {}, []

        metrics |= {"grad_norm": grad_norm, "lr-pg_0": lr}
        sums = earlier.sums + [result.sums for result in results]
        metrics |= loss_metrics(self.settings, sums, self.actor.last_chunk.pg_collection.dp_cp)
        metrics = {f"train/{name}": value for name, value in metrics.items()}
        if self.device.type == "cuda":
            metrics["perf/trainer_peak_bytes"] = torch.cuda.max_memory_allocated()
        scores = [result.scores for result in results]
        return metrics, self._split_by_sample(scores, batches)

    def _scale_accumulated(self, earlier: _EarlierPasses, scale: float) -> None:
        self.actor.scale_gradients(scale)
        for sums in earlier.sums:
            for name in sums:
                sums[name] = sums[name] * scale

    def _run_training_passes(self, batches: MicroBatches) -> list[MicroBatchResult]:
        """Return the result of each micro-batch. Those that need no gradient come last."""
        trained_batches = [batch for batch in batches if not batch[0].forward_only]
        forward_only_results = self._forward_only(batches[len(trained_batches) :])
        with self.routing.replaying_record():
            results = self.backward(trained_batches)
        require_finite_loss(results, self.actor.optimizer.steps, self.device)
        return results + forward_only_results

    def backward(self, batches: MicroBatches) -> list[MicroBatchResult]:
        """Run forward and backward passes. The gradients stay in Megatron's buffers."""
        actor = self.actor
        with actor.training(keep_gradients=self._earlier is not None) as chunks:
            return self._passes.run(chunks, batches, partial(actor.loss, actor.last_chunk))

    @torch.no_grad()
    def _forward_only(self, batches: MicroBatches) -> list[MicroBatchResult]:
        """Run the samples that have no gradient, so that the metrics cover the whole step."""
        if not batches:
            return []
        with self.actor.scoring() as chunks:
            return self._passes.run(chunks, batches, partial(self.actor.loss, chunks[-1]))

    def _largest_gradients(self) -> Metrics:
        """Return the largest gradient outside the MTP layer, and the largest inside it."""
        largest = torch.zeros(2, device=self.device)
        for chunk in self.actor.chunks:
            for name, parameter in chunk.named_parameters():
                index = 1 if name.startswith("mtp.") else 0
                largest[index] = largest[index].maximum(parameter.main_grad.abs().max())
        dist.all_reduce(largest, dist.ReduceOp.MAX)
        outside_mtp, in_mtp = largest.tolist()
        return {"max_grad_outside_mtp": outside_mtp, "max_grad_in_mtp": in_mtp}

    # Weight updates

    def weight_buckets(
        self, include_untrained: bool = False, checkpoint: Path | None = None
    ) -> Iterator[Bucket]:
        actor = self.actor
        bucket_bytes = self.settings.resources.update_weight_buffer_size
        actor.optimizer.wait_for_weights()
        source = CheckpointReader(checkpoint) if checkpoint else actor.gatherer
        yield from hf_buckets(source, actor.rules, bucket_bytes)
        if include_untrained:
            yield from stored_buckets(actor.hf_weights, actor.untrained_names, bucket_bytes)

    def weight_bytes(self) -> int:
        gatherer = self.actor.gatherer
        return sum(gatherer.nbytes(key) for key in gatherer.keys)

    # Offloading

    def offload_optimizer(self) -> None:
        for trained in self._trained_roles:
            trained.offload_optimizer(self._offloader)
        if self.critic:  # no weight update needs it
            self.critic.role.offload_weights(self._offloader)
        frozen: list[Tensor] = []
        for role in self.roles.values():
            frozen += role.frozen_parameters()
        self._offloader.offload(frozen)

    def offload_weights(self) -> None:
        self.actor.offload_weights(self._offloader)

    def reload(self) -> None:
        was_offloaded = self._offloader.restore()
        if was_offloaded:
            for trained in self._trained_roles:
                trained.rebuild_weights()
