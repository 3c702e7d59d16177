"""The Ray actor of one trainer rank. It builds the backend, and forwards the driver's calls."""

import gc
import importlib
from pathlib import Path
from typing import Any

import numpy as np
import ray

from rocm_rl.cluster.progress import blocks_read_and_written
from rocm_rl.config.settings import MomentType
from rocm_rl.plan.model import Run
from rocm_rl.rollout.sample import Metrics
from rocm_rl.trainer.protocol import Critic, Gradients, ModuleOutputs, RoleName, Trainer
from rocm_rl.trainer.record import MicroBatches, Scores, TrainingRecord


class TrainerWorker:
    """One trainer rank. `protocol.py` documents the methods that it forwards.

    torch and Megatron are imported inside the methods, once the actor's environment is set.
    """

    trainer: Trainer  # it exists after `build`

    def __init__(self, run: Run, rank: int) -> None:
        self.run = run
        self.rank = rank
        self.address = ray.util.get_node_ip_address()
        self.transports: dict[str, Any] = {}  # of weight_update/sender.py, by the engines' role
        self._rendezvous_store: Any = None

    @property
    def progress(self) -> int:
        """A number that grows while the rank works. The watchdog reads it."""
        micro_batches = self.trainer.micro_batches_run if hasattr(self, "trainer") else 0
        return micro_batches + blocks_read_and_written()

    # Starting

    def open_rendezvous(self) -> tuple[str, int]:
        """Open the store on rank 0, and return its address and port. Other ranks only import."""
        from rocm_rl.cluster.compat.torch_groups import open_store

        if self.rank != 0:
            return self.address, 0
        self._rendezvous_store = open_store(self.address)
        return self.address, self._rendezvous_store.port

    def join(self, address: str, port: int) -> None:
        """Join the other ranks in their process groups."""
        from torch.distributed import TCPStore

        from rocm_rl.trainer import distributed

        store = self._rendezvous_store or TCPStore(address, port)
        self.device = distributed.join(self.run, self.rank, store)
        # Import the backend now, while the engines start: `build` may have to wait for them.
        backend = "fsdp.trainer" if self.run.settings.uses_fsdp else "trainer"
        importlib.import_module(f"rocm_rl.trainer.{backend}")

    def build(self, weights: Path, teacher: Path | None) -> None:
        """Build the backend, with its models loaded from Hugging Face folders."""
        settings = self.run.settings
        if settings.uses_fsdp:
            from rocm_rl.trainer.fsdp.trainer import FsdpTrainer

            self.trainer = FsdpTrainer(settings, weights, self.device, teacher)
        else:
            from rocm_rl.trainer.trainer import MegatronTrainer

            self.trainer = MegatronTrainer(settings, self.run.shape, weights, self.device, teacher)
        # A full collection over all that was imported would stall a step, on every rank.
        gc.freeze()

    def notes(self) -> list[str]:
        return self.trainer.notes

    def attention_backend(self) -> str | None:
        return self.trainer.attention_backend

    # Training

    def score(self, batches: MicroBatches, role: RoleName, before_step: bool) -> Scores:
        return self.trainer.score(batches, role, before_step)

    def accumulate(self, batches: MicroBatches) -> Scores:
        return self.trainer.accumulate(batches)

    def step(self, batches: MicroBatches, accumulated_scale: float) -> tuple[Metrics, Scores]:
        return self.trainer.step(batches, accumulated_scale)

    def offload_optimizer(self) -> None:
        self.trainer.offload_optimizer()

    def offload_weights(self) -> None:
        self.trainer.offload_weights()

    def reload(self) -> None:
        self.trainer.reload()

    # PPO's critic

    @property
    def _critic(self) -> Critic:
        assert self.trainer.critic
        return self.trainer.critic

    def values(self, batches: MicroBatches) -> list[np.ndarray]:
        return self._critic.values(batches)

    def step_critic(self, batches: MicroBatches) -> Metrics:
        return self._critic.step(batches)

    def start_critic_from(self, checkpoint: Path) -> None:
        self._critic.start_from(checkpoint)

    def critic_gradients(self, batches: MicroBatches, adapter: Path | None) -> Gradients | None:
        return self._critic.gradients(batches, adapter)

    # Checkpoints

    def save(
        self, folder: Path, manifest_fields: dict[str, Any], archive: bool, files: dict[str, bytes]
    ) -> None:
        self.trainer.checkpointer.save(folder, manifest_fields, archive, files)

    def finish_saving(self) -> None:
        self.trainer.checkpointer.wait()

    def load(self, checkpoint: Path) -> None:
        self.trainer.checkpointer.load(checkpoint)

    def hashes(self, moments: dict[str, MomentType]) -> dict[str, str]:
        return self.trainer.checkpointer.hashes(moments)

    # For parity, the self-test and the checks

    def enforce_routing(self, enforced: bool) -> None:
        self.trainer.inspector.enforce_routing(enforced)

    def perturb_rounding(self, enabled: bool) -> None:
        self.trainer.inspector.perturb_rounding(enabled)

    def routing_mismatch(self) -> float:
        return self.trainer.inspector.routing_mismatch()

    def untrained_tensors(self) -> list[str]:
        return self.trainer.inspector.untrained_tensors()

    def changed_tensors(self) -> list[str]:
        return self.trainer.inspector.changed_tensors()

    def load_weights(self, folder: Path) -> None:
        self.trainer.inspector.load_weights(folder)

    def gradients(self, batches: MicroBatches) -> Gradients | None:
        return self.trainer.inspector.gradients(batches)

    def outputs(self, record: TrainingRecord) -> ModuleOutputs:
        return self.trainer.inspector.outputs(record)
