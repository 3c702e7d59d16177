"""The three ways to move a bucket into the engines: by value, by GPU IPC and by broadcast."""

import base64
import itertools
import pickle
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

import ray
import torch
import torch.distributed as dist

from rocm_rl.cluster.calls import Actor, Call
from rocm_rl.cluster.compat import torch_groups
from rocm_rl.engine.protocol import Engine
from rocm_rl.plan.model import Placement, Run
from rocm_rl.rocm.sglang_versions import broadcast_reaches_draft
from rocm_rl.trainer.protocol import Bucket
from rocm_rl.trainer.weights.shards import aligned

if TYPE_CHECKING:
    from rocm_rl.trainer.worker import TrainerWorker

IPC_PADDING_BYTES = 1 << 20  # room to align the tensors of a bucket
# A new broadcast group is formed whenever an engine has been replaced.
_group_numbers = itertools.count()


class Transport(Protocol):
    """Moves buckets from the trainer's ranks into the engines. Both methods are collective."""

    def send(self, bucket: Bucket) -> None: ...

    def flush(self) -> None:
        """Wait until every engine has loaded all the buckets that were sent."""


def open_transport(worker: "TrainerWorker", engines: list[Actor[Engine]], run: Run) -> Transport:
    """Return the transport that suits the job's engines and their placement."""
    placement = run.placement
    is_sglang = run.engine.kind == "sglang"

    if is_sglang and placement.transfer == "broadcast":
        broadcast = BroadcastTransport(placement, engines, worker.device, worker.address)
        if run.engine.drafts and not broadcast_reaches_draft(run.engine.version):
            by_value = ValueTransport(placement, engines)
            return DraftCopyingTransport(broadcast, by_value, run.shape.mtp_prefix)
        return broadcast

    if is_sglang and placement.devices:
        bucket_limit = run.settings.resources.update_weight_buffer_size
        bucket_bytes = min(worker.trainer.weight_bytes(), bucket_limit)
        return IpcTransport(
            placement,
            engines,
            worker.device,
            min_buffer_bytes=bucket_bytes + IPC_PADDING_BYTES,
            engines_cache_layouts=run.settings.engine.fast_engine,
        )

    return ValueTransport(placement, engines)


def _wait(calls: list[Call[None]]) -> None:
    """Wait, and let Ray's own error through: the driver tells an engine's death from a rank's."""
    for call in calls:
        ray.get(call.reference)


class ValueTransport:
    """Rank 0 puts the bytes into the request. It serves CPU runs and the transformers engine."""

    def __init__(self, placement: Placement, engines: list[Actor[Engine]]) -> None:
        self.placement = placement
        self.engines = engines

    def send(self, bucket: Bucket) -> None:
        if dist.get_rank() != 0:
            return
        copies = [(name, tensor.to("cpu", copy=True)) for name, tensor in bucket]
        # SGLang's own serialiser shares file descriptors, which kills an unrelated server.
        payload = base64.b64encode(pickle.dumps(copies)).decode()
        loads = []
        for engine, slots in zip(self.engines, self.placement.engines, strict=True):
            payloads = [payload] * len(slots)
            loads.append(engine.call(Engine.load_tensors, payloads, None))
        _wait(loads)

    def flush(self) -> None:
        """Do nothing, because `send` has waited already."""


@dataclass(frozen=True)
class BucketLayout:
    """Says where a bucket's tensors lie in the IPC buffer."""

    number: int
    views: list[torch.Tensor]
    metadata: list[Any]  # the same positions, in SGLang's form


class IpcTransport:
    """Each rank shares a buffer on its GPU with the engine rank that is on the same GPU.

    `send` does not wait for the engines, so the next bucket is gathered while they load this one.
    The buffer grows past `min_buffer_bytes` only for a tensor that is larger. Under --fast-engine
    the engines cache each bucket's layout, so it is described to them only once.
    """

    def __init__(
        self,
        placement: Placement,
        engines: list[Actor[Engine]],
        device: torch.device,
        min_buffer_bytes: int,
        engines_cache_layouts: bool,
    ) -> None:
        from sglang.srt.utils.patch_torch import monkey_patch_torch_reductions

        # Handles then name a GPU by its UUID. Its index differs with each process's device mask.
        monkey_patch_torch_reductions()
        self.placement = placement
        self.engines = engines
        self.min_buffer_bytes = min_buffer_bytes
        self.engines_cache_layouts = engines_cache_layouts
        # One buffer serves the whole run, because HIP does not reclaim exported memory.
        self.buffer = torch.empty(0, dtype=torch.uint8, device=device)
        self.layouts: dict[tuple[str, ...], BucketLayout] = {}  # by the names in a bucket
        # This is None while no engine is reading any rank's buffer.
        self._pending_loads: list[Call[None]] | None = None

    def send(self, bucket: Bucket) -> None:
        self.flush()  # no rank may refill its buffer while an engine reads one
        own_slot = self.placement.trainer[dist.get_rank()]
        has_engine_rank = any(own_slot in slots for slots in self.placement.engines)
        own_handle = self._fill_buffer(bucket) if has_engine_rank else ""

        handles = [own_handle] * dist.get_world_size()
        if len(handles) > 1:
            dist.all_gather_object(handles, own_handle)
        handle_by_slot = dict(zip(self.placement.trainer, handles, strict=True))

        # The rank on an engine's first GPU sends it the handles of all its GPUs.
        loads = []
        for engine, slots in zip(self.engines, self.placement.engines, strict=True):
            if slots[0] == own_slot:
                payloads = [handle_by_slot[slot] for slot in slots]
                loads.append(engine.call(Engine.load_tensors, payloads, "flattened_bucket"))
        self._pending_loads = loads

    def flush(self) -> None:
        if self._pending_loads is None:
            return
        _wait(self._pending_loads)
        self._pending_loads = None
        if dist.get_world_size() > 1:
            dist.all_reduce(torch.zeros(1))  # a barrier on the CPU

    def _fill_buffer(self, bucket: Bucket) -> str:
        """Copy the bucket into the buffer, and return the serialised handle that SGLang opens."""
        from sglang.srt.utils import MultiprocessingSerializer

        names = tuple(name for name, _ in bucket)
        is_new_layout = names not in self.layouts
        if is_new_layout:
            self.layouts[names] = self._new_layout(bucket)
        layout = self.layouts[names]

        tensors = [tensor.to(self.buffer.device) for _, tensor in bucket]
        torch._foreach_copy_(layout.views, tensors)

        message = {"flattened_tensor": self.buffer, "layout": layout.number}
        if is_new_layout or not self.engines_cache_layouts:
            message["metadata"] = layout.metadata
        handle = MultiprocessingSerializer.serialize(message, True)  # as a string
        torch.cuda.synchronize()
        return handle

    def _new_layout(self, bucket: Bucket) -> BucketLayout:
        from sglang.srt.weight_sync.tensor_bucket import FlattenedTensorMetadata

        needed_bytes = sum(aligned(tensor.nbytes) for _, tensor in bucket)
        if needed_bytes > len(self.buffer):
            self.buffer = self.buffer.new_empty(max(needed_bytes, self.min_buffer_bytes))
            self.layouts.clear()  # they are views of the old buffer

        views = []
        metadata = []
        start = 0
        for name, tensor in bucket:
            end = start + tensor.nbytes
            space = self.buffer[start:end]
            views.append(space.view(tensor.dtype).view(tensor.shape))
            metadata.append(
                FlattenedTensorMetadata(name, tensor.shape, tensor.dtype, start, end, tensor.nbytes)
            )
            start = aligned(end)
        return BucketLayout(number=len(self.layouts), views=views, metadata=metadata)


class BroadcastTransport:
    """Rank 0 broadcasts to a process group of itself and every engine rank."""

    def __init__(
        self, placement: Placement, engines: list[Actor[Engine]], device: torch.device, address: str
    ) -> None:
        self.engines = engines
        self.device = device
        if dist.get_rank() == 0:
            self._form_group(placement, address)

    def _form_group(self, placement: Placement, address: str) -> None:
        backend = "nccl" if placement.devices else "gloo"
        ranks_per_engine = len(placement.engines[0])
        world_size = 1 + ranks_per_engine * len(self.engines)
        self.store = torch_groups.open_store(address)
        self.group_name = f"rocm_rl_weights_{next(_group_numbers)}"

        joins = []
        for index, engine in enumerate(self.engines):
            request = {
                "master_address": address,
                "master_port": self.store.port,
                "world_size": world_size,
                "backend": backend,
                "group_name": self.group_name,
                "rank_offset": 1 + index * ranks_per_engine,
            }
            joins.append(engine.call(Engine.join_group, request))
        self.group = torch_groups.lead_side_group(self.store, self.group_name, backend, world_size)
        _wait(joins)

    def send(self, bucket: Bucket) -> None:
        if dist.get_rank() != 0:
            return
        request = {
            "group_name": self.group_name,
            "names": [name for name, _ in bucket],
            "dtypes": [str(tensor.dtype).removeprefix("torch.") for _, tensor in bucket],
            "shapes": [list(tensor.shape) for _, tensor in bucket],
        }
        loads = [engine.call(Engine.load_broadcast, request) for engine in self.engines]
        broadcasts = [
            dist.broadcast(tensor.to(self.device), src=0, group=self.group, async_op=True)
            for _, tensor in bucket
        ]
        _wait(loads)  # first, because an engine's error says more than a hang
        for broadcast in broadcasts:
            broadcast.wait()

    def flush(self) -> None:
        """Do nothing, because `send` has waited already."""


class DraftCopyingTransport:
    """Sends the MTP layer by value too, since SGLang 0.5.17's broadcast skips the EAGLE draft."""

    def __init__(
        self, broadcast: BroadcastTransport, by_value: ValueTransport, mtp_prefix: str
    ) -> None:
        self.broadcast = broadcast
        self.by_value = by_value
        self.mtp_prefix = mtp_prefix

    def send(self, bucket: Bucket) -> None:
        self.broadcast.send(bucket)
        draft = [(name, tensor) for name, tensor in bucket if name.startswith(self.mtp_prefix)]
        if draft:
            self.by_value.send(draft)

    def flush(self) -> None:
        """Do nothing, because `send` has waited already."""
