"""Free the trainer's GPU memory while colocated engines need it."""

import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import torch
from torch import Tensor

from rocm_rl.config.settings import Settings


def offload_folder(settings: Settings) -> Path | None:
    """Create and return the folder for offloading to disk, if the job uses one.

    The files in it have no names, so none outlives its process.
    """
    name = settings.resources.offload_train_disk_dir
    if not name or not settings.uses_offload_folder:
        return None
    folder = Path(name)
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def _as_bytes(storage: torch.UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


@dataclass(frozen=True)
class _OffloadedStorage:
    storage: torch.UntypedStorage
    nbytes: int
    is_kept: bool
    host_copy: Tensor | None  # None if the contents are in the file, or were not kept


class Offloader:
    """Moves tensors to host memory or to a file, and back.

    It resizes a tensor's storage in place, so every view of the tensor stays valid.
    """

    def __init__(self, device: torch.device, settings: Settings) -> None:
        self._device = device
        self._chunk_bytes = settings.resources.offload_train_disk_chunk_mb << 20
        self._file: IO[bytes] | None = None
        if settings.resources.offload_train_target == "disk":
            self._file = tempfile.TemporaryFile(dir=offload_folder(settings))  # noqa: SIM115
        self._offloaded: list[_OffloadedStorage] = []

    def offload(self, tensors: Iterable[Tensor], keep: bool = True) -> None:
        """Free the tensors' device memory. Without `keep`, they come back as zeros."""
        for tensor in tensors:
            if tensor.device.type != self._device.type:
                continue
            storage = tensor.untyped_storage()
            nbytes = storage.nbytes()
            if nbytes == 0:
                continue  # it was offloaded through another view
            host_copy = self._save(_as_bytes(storage)) if keep else None
            self._offloaded.append(_OffloadedStorage(storage, nbytes, keep, host_copy))
            storage.resize_(0)
        torch.cuda.empty_cache()

    def restore(self) -> bool:
        """Bring everything back to the device. Return whether anything had been offloaded."""
        offloaded = self._offloaded
        self._offloaded = []
        self._rewind_file()
        for item in offloaded:
            contents = _as_bytes(item.storage.resize_(item.nbytes))
            if not item.is_kept:
                contents.zero_()
            elif item.host_copy is not None:
                contents.copy_(item.host_copy)
            else:
                self._read_from_file(contents)
        self._rewind_file()
        return bool(offloaded)

    def _save(self, contents: Tensor) -> Tensor | None:
        """Return a copy in pinned host memory, or append to the file and return None."""
        if not self._file:
            host_copy = torch.empty(len(contents), dtype=torch.uint8, pin_memory=contents.is_cuda)
            return host_copy.copy_(contents)
        for chunk in contents.split(self._chunk_bytes):
            self._file.write(chunk.to("cpu", copy=True).numpy().data)
        return None

    def _read_from_file(self, contents: Tensor) -> None:
        assert self._file
        for chunk in contents.split(self._chunk_bytes):
            data = bytearray(self._file.read(len(chunk)))
            chunk.copy_(torch.frombuffer(data, dtype=torch.uint8))

    def _rewind_file(self) -> None:
        if self._file:
            self._file.seek(0)
