"""One rank of the FSDP backend: its models, scoring passes and optimizer steps."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh

from rocm_rl.algorithms.choice import needs_reference
from rocm_rl.config.settings import Settings
from rocm_rl.models import pretrained
from rocm_rl.models.rope_scaling import with_rope_flags
from rocm_rl.models.shape import Config, read_config
from rocm_rl.rollout.sample import Metrics
from rocm_rl.trainer import kernels
from rocm_rl.trainer.checkpoint.reader import CheckpointReader
from rocm_rl.trainer.fsdp import lora, weights
from rocm_rl.trainer.fsdp.checkpoint import FsdpCheckpointer
from rocm_rl.trainer.fsdp.critic import FsdpCritic
from rocm_rl.trainer.fsdp.inspector import FsdpInspector
from rocm_rl.trainer.fsdp.model import ShardedModel
from rocm_rl.trainer.fsdp.optimizer import FsdpOptimizer
from rocm_rl.trainer.fsdp.trials import run_trials
from rocm_rl.trainer.last_stage import ActorLoss, MicroBatchResult, score_tokens
from rocm_rl.trainer.offload import Offloader
from rocm_rl.trainer.protocol import Bucket, RoleName
from rocm_rl.trainer.record import MicroBatches, Scores
from rocm_rl.trainer.step_results import loss_metrics, require_finite_loss, split_by_sample
from rocm_rl.trainer.weights.conversion import stored_buckets
from rocm_rl.trainer.weights.hf_folder import HfFolder


class FsdpTrainer:
    """Implements `protocol.Trainer`, which documents the methods. Every method is collective."""

    attention_backend = None  # no library chooses a kernel by itself

    def __init__(
        self, settings: Settings, folder: Path, device: torch.device, teacher: Path | None = None
    ) -> None:
        self.settings = settings
        self.folder = folder
        self.device = device
        self.notes: list[str] = []
        kernels.enabled = settings.layers.fused_kernels
        torch.manual_seed(settings.layers.seed)
        replicas = settings.fsdp.dp_replicate_size
        sizes = (replicas, dist.get_world_size() // replicas)
        self.mesh = init_device_mesh(device.type, sizes, mesh_dim_names=("replicate", "shard"))

        config = with_rope_flags(read_config(str(folder)), settings.model)
        self.actor = self._build("actor", folder, config)
        self.optimizer = FsdpOptimizer(self.actor)
        self._optimizers = [self.optimizer]
        self.models: dict[str, ShardedModel] = {"actor": self.actor}
        self.critic = None
        if settings.algorithm.has_critic:
            self.models["critic"] = self._build("critic", folder, config)
            self.critic = FsdpCritic(self.models["critic"])
            self._optimizers.append(self.critic.optimizer)
        if needs_reference(settings) and not self.actor.has_adapters:
            self.models["reference"] = self._build("reference", folder, config)
        if teacher:
            self.models["teacher"] = self._build("teacher", teacher, read_config(str(teacher)))

        self.checkpointer = FsdpCheckpointer(*self._optimizers)
        self.inspector = FsdpInspector(self)
        self._loss: Callable[..., Any] = ActorLoss(settings, self.actor.shape)
        self._offloader = Offloader(device, settings)
        self._stored_in_fp32 = weights.fp32_names(folder)
        self._earlier_sums: list[dict[str, Tensor]] = []  # of the micro-batches in `accumulate`

    def _build(self, role: str, folder: Path, config: Config) -> ShardedModel:
        settings = self.settings.of_critic() if role == "critic" else self.settings
        model = ShardedModel(settings, folder, config, self.mesh, role)
        weights.load_weights(model, folder)
        layers = settings.layers
        may_compile = layers.fused_kernels and not layers.disable_jit_fuser
        self.notes += run_trials(model, compiles=may_compile and self.device.type == "cuda")
        if model.has_adapters and settings.lora.lora_adapter_path:
            weights.load_adapter(model, Path(settings.lora.lora_adapter_path))
        return model

    @property
    def micro_batches_run(self) -> int:
        return sum(model.passes_run for model in self.models.values())

    @torch.no_grad()
    def score(
        self, batches: MicroBatches, role: RoleName = "actor", before_step: bool = False
    ) -> Scores:
        is_base_model = role == "reference" and self.actor.has_adapters
        model: Any = self.actor if is_base_model else self.models[role]
        with lora.adapters_disabled(model.hf) if is_base_model else nullcontext():
            scores = model.run(batches, partial(score_tokens, self.settings, model, rotary=None))
        return split_by_sample(torch.cat(scores, dim=1), batches)

    # Training

    def backward(self, batches: MicroBatches) -> list[MicroBatchResult]:
        """Run forward passes under the loss, and backward passes unless gradients are disabled."""
        return self.actor.run(batches, partial(self._loss, self.actor, rotary=None))

    def accumulate(self, batches: MicroBatches) -> Scores:
        trained_batches = [batch for batch in batches if not batch[0].forward_only]
        results = self.backward(trained_batches)
        require_finite_loss(results, self.optimizer.steps, self.device)
        with torch.no_grad():
            results += self.backward(batches[len(trained_batches) :])
        self._earlier_sums += [result.sums for result in results]
        return split_by_sample(torch.cat([result.scores for result in results], dim=1), batches)

    def step(self, batches: MicroBatches, accumulated_scale: float = 1.0) -> tuple[Metrics, Scores]:
        if self._earlier_sums and accumulated_scale != 1:
            self.optimizer.scale_gradients(accumulated_scale)
            for sums in self._earlier_sums:
                sums.update({name: value * accumulated_scale for name, value in sums.items()})
        scores = self.accumulate(batches)
        micro_batch_sums = self._earlier_sums
        self._earlier_sums = []

        metrics: Metrics = {"step": self.optimizer.steps}
        metrics["grad_norm"], metrics["lr-pg_0"] = self.optimizer.step()
        metrics |= loss_metrics(self.settings, micro_batch_sums, group=None)
        metrics = {f"train/{name}": value for name, value in metrics.items()}
        if self.device.type == "cuda":
            metrics["perf/trainer_peak_bytes"] = torch.cuda.max_memory_allocated()
        return metrics, scores

    # Weight updates

    def _sent_dtype(self, name: str) -> torch.dtype:
        return torch.float32 if name in self._stored_in_fp32 else self.actor.dtype

    def _is_adapted(self, name: str) -> bool:
        return lora.factor_names(name)[0] in self.optimizer.parameters

    def _sizes(self, include_untrained: bool) -> dict[str, int]:
        """Return the bytes of each tensor that a weight update sends."""
        return {
            name: tensor.numel() * self._sent_dtype(name).itemsize
            for name, tensor in lora.base_state(self.actor.hf).items()
            if include_untrained or tensor.requires_grad or self._is_adapted(name)
        }

    def weight_buckets(
        self, include_untrained: bool = False, checkpoint: Path | None = None
    ) -> Iterator[Bucket]:
        state = lora.base_state(self.actor.hf) | self.optimizer.parameters
        reader = CheckpointReader(checkpoint) if checkpoint else None

        def read_whole(name: str, dtype: torch.dtype | None = None) -> Tensor:
            if reader and name in self.optimizer.parameters:
                return reader.gather([name])[name].to(self.device, dtype)
            return weights.gather(state[name], self.device, dtype)

        def read(name: str) -> Tensor:
            if not self._is_adapted(name):
                return read_whole(name, self._sent_dtype(name))
            merged = lora.merged(self.actor.hf, name, read_whole(name), read_whole)
            return lora.rounded(merged, self.actor.dtype)

        bucket_bytes = self.settings.resources.update_weight_buffer_size
        sizes = self._sizes(include_untrained)
        for bucket in weights.module_buckets(sizes, read, bucket_bytes):
            if self.settings.engine.engine != "transformers":  # that one has the very same model
                bucket = pretrained.with_published_names(self.actor.hf, bucket)
            yield list(bucket.items())
        if include_untrained:  # transformers' models have no MTP layer
            stored = HfFolder(self.folder)
            yield from stored_buckets(
                stored, weights.mtp_names(stored, self.actor.shape), bucket_bytes
            )

    def weight_bytes(self) -> int:
        return sum(self._sizes(include_untrained=False).values())

    # Offloading

    def _offload(self, model: ShardedModel) -> None:
        self._offloader.offload(weights.local_shard(weight) for weight in model.parameters())

    def offload_optimizer(self) -> None:
        if not self.settings.optimizer.state_on_host:
            for optimizer in self._optimizers:
                self._offloader.offload(optimizer.all_moments())
        for model in self.models.values():
            if model is not self.actor:
                self._offload(model)

    def offload_weights(self) -> None:
        self._offload(self.actor)

    def reload(self) -> None:
        self._offloader.restore()
