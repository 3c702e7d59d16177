"""Free tensors' device memory while the engines need it. Storage is resized in place, so every view stays valid."""

from collections.abc import Iterable

import torch
from torch import Tensor


def _bytes_of(storage: torch.UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


class Offloader:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._offloaded: list[tuple[torch.UntypedStorage, int, Tensor | None]] = []

    def offload(self, tensors: Iterable[Tensor], keep: bool = True) -> None:
        """Without `keep` the contents are lost, and come back as zeros."""
        for storage in (tensor.untyped_storage() for tensor in tensors if tensor.device.type == self.device.type):
            if size := storage.nbytes():  # zero when it was offloaded through another view
                copy = torch.empty(size, dtype=torch.uint8, pin_memory=True).copy_(_bytes_of(storage)) if keep else None
                self._offloaded.append((storage, size, copy))
                storage.resize_(0)
        torch.cuda.empty_cache()

    def restore(self) -> bool:
        """Whether anything had been offloaded."""
        offloaded, self._offloaded = self._offloaded, []
        for storage, size, copy in offloaded:
            contents = _bytes_of(storage.resize_(size))
            contents.zero_() if copy is None else contents.copy_(copy)
        return bool(offloaded)
