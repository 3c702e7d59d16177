"""What runs inside Ray's workers. Heavy imports wait until the actor's environment is set."""

import faulthandler
import gc
import os
import sys
from collections.abc import Callable
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import psutil
import ray

from rocm_rl.cluster.progress import blocks_read_and_written, report_progress
from rocm_rl.config.settings import Settings
from rocm_rl.config.sglang_versions import broadcast_reaches_draft
from rocm_rl.errors import UsageError
from rocm_rl.plan.model import Run


def _set_up(actor: Any, env: dict[str, str], log: Path) -> None:
    os.environ.update(env)  # again: Ray rewrites the masks after the process has started
    address = ray.util.get_node_ip_address()
    os.environ.setdefault("SGLANG_HOST_IP", address)
    for interface, addresses in psutil.net_if_addrs().items():
        if address in (one.address for one in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)
    if not log.parent.is_dir():
        raise UsageError(f"The node {address} cannot see {log.parent}. The run folder must be on a shared file system.")
    with log.open("a") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    sys.stdout = sys.stderr = log.open("a", buffering=1)
    faulthandler.enable()
    report_progress(log, actor)


class EngineActor:
    def __init__(self, run: Run, index: int, log: Path) -> None:
        self.run, self.index = run, index
        self.engine: Any = None
        _set_up(self, run.env | run.engine.env[index], log)

    def position(self) -> int:
        return getattr(self.engine, "progress", 0)

    def start(self, model: Path, scratch: Path, seed: int) -> None:
        if self.run.engine.kind == "sglang":
            from rocm_rl.engine.sglang import SglangEngine

            self.engine = SglangEngine(self.run.engine, model, seed, scratch)
        else:
            from rocm_rl.engine.reference import ReferenceEngine

            device = "cuda" if self.run.placement.devices else "cpu"
            self.engine = ReferenceEngine(model, self.run.settings.model.dtype, seed, device)
        gc.freeze()
        gc.set_threshold(50_000)  # a reply holds a short-lived list for each token

    def call(self, method: str, *args: Any) -> Any:
        return getattr(self.engine, method)(*args)


class TrainerActor:
    def __init__(self, run: Run, rank: int, log: Path) -> None:
        _set_up(self, run.env | run.trainer_env, log)
        self.run, self.rank = run, rank
        self.address = ray.util.get_node_ip_address()
        self.store: Any = None

    def position(self) -> int:
        micro_batches = self.trainer.micro_batches if hasattr(self, "trainer") else 0
        return micro_batches + blocks_read_and_written()

    def notes(self) -> list[str]:
        return self.trainer.notes

    def meeting_point(self) -> tuple[str, int] | None:
        """Rank 0 opens the store where the others meet it. They spend the wait on their imports."""
        from rocm_rl.compat.torch_groups import open_store

        self.store = open_store(self.address) if self.rank == 0 else None
        return self.store and (self.address, self.store.port)

    def join(self, address: str, port: int) -> None:
        from torch.distributed import TCPStore

        from rocm_rl.trainer.distributed import join

        self.device = join(self.run, self.rank, self.store or TCPStore(address, port))

    def build(self, settings: Settings, weights: Path) -> None:
        from rocm_rl.trainer.checkpoint import Checkpointer
        from rocm_rl.trainer.inspector import Inspector
        from rocm_rl.trainer.trainer import Trainer

        self.trainer = Trainer(settings, self.run.shape, weights, self.device)
        self.checkpointer, self.inspector = Checkpointer(self.trainer), Inspector(self.trainer)
        gc.freeze()  # a full collection over all that was imported would stall a step, and every peer with it

    def call(self, part: str, method: str, *args: Any) -> Any:
        return getattr(getattr(self, part), method)(*args)

    def attention_backend(self) -> str | None:
        return self.trainer.attention.backend

    def connect(self, engines: list[Any]) -> None:
        from rocm_rl.weight_sync import transports as push

        def link(engine: int, method: str, *args: Any) -> Callable[[], Any]:
            return partial(ray.get, engines[engine].call.remote(method, *args))

        placement, engine = self.run.placement, self.run.engine
        self.sender: push.ByValue | push.ByIpc | push.ByBroadcast = push.ByValue(placement, link)
        self.draft_sender = None
        if engine.kind == "sglang" and placement.transfer == "broadcast":
            self.sender = push.ByBroadcast(placement, link, self.device, self.address)
            if engine.drafts and not broadcast_reaches_draft(engine.version):
                self.draft_sender = push.ByValue(placement, link)
        elif engine.kind == "sglang" and placement.devices:
            self.sender = push.ByIpc(placement, link, self.device)

    def push(self, everything: bool, checkpoint: Path | None = None) -> None:
        """`everything` adds the untrained tensors, for engines that have lost theirs.

        With `checkpoint` the weights come from its files and not from the trainer.
        """
        from rocm_rl.checks import trainer_faults as planted
        from rocm_rl.trainer.export import CheckpointReader
        from rocm_rl.trainer.weights import hf_buckets, stored_buckets

        trainer, limit = self.trainer, self.run.settings.resources.update_weight_buffer_size
        withheld = planted.withheld_tensor(self.run.settings, trainer.family)
        trained = hf_buckets(CheckpointReader(checkpoint) if checkpoint else trainer.gatherer, trainer.rules, limit)
        for bucket in chain(trained, stored_buckets(trainer.stored, trainer.untrained if everything else [], limit)):
            self.sender.send([(name, tensor) for name, tensor in bucket if name != withheld])
            drafts = [(name, tensor) for name, tensor in bucket if name.startswith(trainer.family.mtp_prefix())]
            if self.draft_sender and drafts:
                self.draft_sender.send(drafts)
