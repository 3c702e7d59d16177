"""Send the trainer's weights, or its LoRA adapter, to the engines.

The driver calls the three public functions on every rank at once. They are collective.
"""

from pathlib import Path
from typing import TYPE_CHECKING

import ray

from rocm_rl.cluster.calls import Actor
from rocm_rl.engine.protocol import Engine
from rocm_rl.plan.model import Placement, Run
from rocm_rl.trainer.weight_update.transforms import apply_transforms
from rocm_rl.trainer.worker import TrainerWorker

if TYPE_CHECKING:
    from rocm_rl.trainer.weight_update.transports import Transport


def connect_engines(worker: TrainerWorker, engines: list[Actor[Engine]], run: Run) -> None:
    """Open the transport that `send_weights` uses. `run` has these engines' placement."""
    from rocm_rl.trainer.weight_update.transports import open_transport  # it imports torch

    worker.transports[run.placement.engine_role] = open_transport(worker, engines, run)


def send_weights(
    worker: TrainerWorker, placement: Placement, include_untrained: bool, checkpoint: Path | None
) -> None:
    """Send the trained tensors, and return once every engine has loaded them.

    `include_untrained` adds the other tensors, for engines that have lost theirs. With
    `checkpoint`, the weights come from its files and not from the trainer.
    """
    transport: Transport = worker.transports[placement.engine_role]
    buckets = worker.trainer.weight_buckets(include_untrained, checkpoint)
    for bucket in apply_transforms(buckets, worker.run):
        transport.send(bucket)
    transport.flush()


def send_adapter(worker: TrainerWorker, engines: list[Actor[Engine]]) -> int:
    """Send the whole adapter from rank 0, under PEFT's names. Return the bytes that were sent."""
    from rocm_rl.models.lora.files import as_arrays  # it imports torch

    adapter = {}
    # Every rank must go through the buckets, because gathering them is collective.
    for bucket in apply_transforms(worker.trainer.weight_buckets(), worker.run):
        if worker.rank == 0:
            for name, tensor in bucket:
                adapter[name] = tensor.to("cpu", copy=True)
    if worker.rank != 0:
        return 0

    arrays = ray.put(as_arrays(adapter))
    loads = [engine.call(Engine.load_adapter, arrays, perturbed=False) for engine in engines]
    ray.get([load.reference for load in loads])
    return sum(tensor.nbytes for tensor in adapter.values())
