"""The models that a trainer holds: the actor, the reference model and the teacher.

Each is a `ModelRole`, which can score tokens. One that trains is a `TrainedRole`, which also has
a loss and an optimizer, as does PPO's critic in `critic_role.py`. All roles share the ranks and the
parallel layout.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from megatron.core.distributed import finalize_model_grads
from torch import Tensor

from rocm_rl.config.settings import Settings
from rocm_rl.models.shape import ModelShape
from rocm_rl.trainer.data_parallel import DataParallel
from rocm_rl.trainer.family import Family
from rocm_rl.trainer.last_stage import LossFunction
from rocm_rl.trainer.lora.adapters import Adapters
from rocm_rl.trainer.lora.names import random_adapter, read_adapter
from rocm_rl.trainer.model.gpt import LanguageModel, build_model
from rocm_rl.trainer.offload import Offloader, offload_folder
from rocm_rl.trainer.optimizer.sharded import ShardedOptimizer
from rocm_rl.trainer.weights.conversion import load_weights, untrained_names
from rocm_rl.trainer.weights.hf_folder import HfFolder
from rocm_rl.trainer.weights.shards import Entry, Gatherer, all_shards, entries_of


def build_chunks(settings: Settings, family: Family, trained: bool) -> list[LanguageModel]:
    count = settings.parallel.virtual_stages
    if count == 1:
        return [build_model(settings, family, trained, None)]
    return [build_model(settings, family, trained, vp_stage) for vp_stage in range(count)]


class ModelRole(ABC):
    """A model that the trainer can score tokens with."""

    chunks: list[LanguageModel]  # this rank's part of the model: one for each virtual stage

    @property
    def last_chunk(self) -> LanguageModel:
        """Return the chunk that has the output head, if this rank is the last pipeline stage."""
        return self.chunks[-1]

    @contextmanager
    def scoring(self) -> Iterator[list[LanguageModel]]:
        """Yield the chunks, ready for forward passes that train nothing."""
        yield [chunk.eval() for chunk in self.chunks]

    @abstractmethod
    def frozen_parameters(self) -> list[Tensor]:
        """Return the role's own parameters that never change, and that no engine needs."""


class FrozenRole(ModelRole):
    """A reference model or a teacher with weights of its own."""

    def __init__(self, settings: Settings, shape: ModelShape, hf_weights: HfFolder) -> None:
        family = Family(shape, hf_weights)
        self.chunks = build_chunks(settings, family, trained=False)
        load_weights(all_shards(entries_of(self.chunks)), family.rules(mtp=False), hf_weights)

    def frozen_parameters(self) -> list[Tensor]:
        return [parameter for chunk in self.chunks for parameter in chunk.parameters()]


class LoraBaseRole(ModelRole):
    """The reference model of a LoRA job, which is the actor with its adapters disabled."""

    def __init__(self, chunks: list[LanguageModel], adapters: Adapters) -> None:
        self.chunks = chunks
        self._adapters = adapters

    @contextmanager
    def scoring(self) -> Iterator[list[LanguageModel]]:
        with self._adapters.disabled(), super().scoring() as chunks:
            yield chunks

    def frozen_parameters(self) -> list[Tensor]:
        return []  # they belong to the actor


class TrainedRole(ModelRole):
    """A model that trains, in full or through LoRA adapters. Every method is collective."""

    def __init__(
        self,
        settings: Settings,
        shape: ModelShape,
        hf_weights: HfFolder,
        loss: LossFunction,
        device: torch.device,
    ) -> None:
        self.settings = settings
        self.shape = shape
        self.hf_weights = hf_weights
        self.loss = loss
        self._reduces_gradients = True

        self._load_model()
        self.adapters: Adapters | None = None
        if settings.lora.lora_rank:
            self.adapters = self._add_adapters()
            self.rules = self.adapters.rules

        self.ddp_chunks = [self._wrap_in_ddp(chunk) for chunk in self.chunks]
        # DDP has moved the parameters into its buffers, so only now will views of them stay valid.
        self.entries = self._trained_entries()
        self.shards = all_shards(self.entries)
        self.gatherer = Gatherer(self.shards, device)
        self.optimizer = ShardedOptimizer(
            self.ddp_chunks,
            settings.optimizer,
            total_steps=settings.total_steps,
            disk_folder=offload_folder(settings),
        )

    def _load_model(self) -> None:
        family = Family(self.shape, self.hf_weights)
        # `rules` converts what is trained. In a LoRA job the adapters' rules then take its place.
        self.rules = family.rules(self.settings.algorithm.enable_mtp_training)
        self.untrained_names = untrained_names(self.shape, self.rules, self.hf_weights)
        self.chunks = build_chunks(self.settings, family, trained=True)
        load_weights(all_shards(entries_of(self.chunks)), self.rules, self.hf_weights)

    def _trained_entries(self) -> list[Entry]:
        return self.adapters.entries() if self.adapters else entries_of(self.chunks)

    def _add_adapters(self) -> Adapters:
        lora = self.settings.lora
        adapters = Adapters(self.chunks, self.shape, lora, self.rules, self.hf_weights)
        if lora.lora_adapter_path:
            adapters.load(read_adapter(Path(lora.lora_adapter_path), self.shape, adapters.rules))
        else:
            adapters.load(random_adapter(self.shape, lora, self.settings.layers.seed))
        return adapters

    def _wrap_in_ddp(self, chunk: LanguageModel) -> DataParallel:
        chunk.config.finalize_model_grads_func = self._finalize_gradients
        chunk.config.no_sync_func = self._before_last_micro_batch
        return DataParallel(chunk, self.settings.layers)

    @contextmanager
    def _no_sync(self) -> Iterator[None]:
        """Keep --overlap-grad-reduce from starting a reduction."""
        with ExitStack() as stack:
            for ddp in self.ddp_chunks:
                stack.enter_context(ddp.no_sync())
            yield

    def _before_last_micro_batch(self) -> AbstractContextManager[None]:
        # If `training` holds a `_no_sync`, the end of a second one would end that too.
        return self._no_sync() if self._reduces_gradients else nullcontext()

    @contextmanager
    def training(self, keep_gradients: bool) -> Iterator[list[DataParallel]]:
        """Yield the chunks, ready for forward and backward passes."""
        for ddp in self.ddp_chunks:
            ddp.train()
            if not keep_gradients:
                ddp.zero_grad_buffer()  # it would end a `_no_sync`, so it comes first
        with nullcontext() if self._reduces_gradients else self._no_sync():
            yield self.ddp_chunks

    def scale_gradients(self, scale: float) -> None:
        for ddp in self.ddp_chunks:
            ddp.scale_gradients(scale)

    @contextmanager
    def without_reduction(self) -> Iterator[None]:
        """Leave each rank its own gradients. A second reduction would count them twice."""
        self._reduces_gradients = False
        try:
            yield
        finally:
            self._reduces_gradients = True

    def _finalize_gradients(self, model: list[Any], num_tokens: Any, **options: Any) -> None:
        """Reduce the gradients. Tokens carry their own weights, so `num_tokens` is not applied."""
        if not self._reduces_gradients:
            return
        finalize_model_grads(model, **options)
        # Only now is no reduction under way. Tensor-parallel ranks own the same span of a buffer.
        if self.adapters:
            for ddp in self.ddp_chunks:
                self.adapters.sum_gradients(ddp)

    def replace_weights(self, folder: Path) -> None:
        """Load a Hugging Face folder, or in a LoRA job a PEFT one, and reset the master weights."""
        self.optimizer.wait_for_weights()
        if self.adapters:
            self.adapters.load(read_adapter(folder, self.shape, self.rules))
        else:
            self.hf_weights = HfFolder(folder)
            load_weights(self.shards, self.rules, self.hf_weights)
        self.optimizer.reset_master_weights(self.entries)

    def frozen_parameters(self) -> list[Tensor]:
        return self.adapters.frozen_parameters if self.adapters else []

    def _ddp_buffers(self) -> list[Any]:
        buffers = []
        for ddp in self.ddp_chunks:
            buffers += ddp.buffers + ddp.expert_parallel_buffers
        return buffers

    def offload_optimizer(self, offloader: Offloader) -> None:
        """Free the gradients, and offload the optimizer's state if it is on the GPU."""
        gradients = [buffer.grad_data for buffer in self._ddp_buffers()]
        offloader.offload(gradients, keep=False)
        if not self.settings.optimizer.state_on_host:
            offloader.offload(self.optimizer.state_tensors())

    def offload_weights(self, offloader: Offloader) -> None:
        """Offload the trained weights, or only free them if `rebuild_weights` will restore them."""
        self.optimizer.wait_for_weights()
        weights = [buffer.param_data for buffer in self._ddp_buffers()]
        offloader.offload(weights, keep=not self._rebuilds_weights)

    def rebuild_weights(self) -> None:
        """Restore from the master weights what `offload_weights` did not keep."""
        if self._rebuilds_weights:
            self.optimizer.restore_weights()

    @property
    def _rebuilds_weights(self) -> bool:
        if not self.settings.resources.rematerialize_param_from_master_weight:
            return False
        # Until the first step, 16-bit master weights are not exactly the model's weights.
        return self.optimizer.steps > 0 or self.settings.optimizer.main_params_dtype == "fp32"
