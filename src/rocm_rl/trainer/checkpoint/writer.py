"""Write a checkpoint from a thread, and make it the latest one only once it is complete."""

import re
import shutil
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import torch.distributed as dist
from torch.distributed.checkpoint.api import CheckpointException

from rocm_rl.cluster.compat.torch_groups import TIMEOUT
from rocm_rl.config.errors import RunError
from rocm_rl.config.settings import CheckpointSettings
from rocm_rl.trainer.checkpoint import store
from rocm_rl.trainer.weights.shards import all_gather_dicts

# It writes host copies of a rank's shards into the draft, with collectives on the given group.
WriteShards = Callable[[dist.ProcessGroup], object]


def _cause_of(error: BaseException) -> str:
    """Return the operating system's error from within a long message, or else the last line."""
    message = str(error)
    os_error = re.search(r"\[Errno \d+\][^\n]*", message)
    if os_error:
        return os_error[0]
    return message.strip().rpartition("\n")[2]


class CheckpointWriter:
    """The steps of a save that are the same in every backend. Every method is collective."""

    def __init__(self, settings: CheckpointSettings) -> None:
        self._settings = settings
        # The thread has a group of its own, so that its collectives cannot mix with a step's.
        self._group = dist.new_group(backend="gloo", timeout=TIMEOUT)
        self._thread = ThreadPoolExecutor(max_workers=1)
        self._pending_write: Future[None] | None = None

    def start_draft(self, folder: Path, iteration: int) -> Path:
        """Wait for the last save, and return the empty folder of the next one."""
        self.wait()
        self._draft = store.draft_folder(folder, iteration)
        if dist.get_rank() == 0:
            store.start_draft(folder, iteration)
        dist.barrier(self._group)
        return self._draft

    def finish_draft(
        self,
        manifest: store.Manifest,
        write_shards: WriteShards,
        files: dict[str, bytes],
        archive: bool,
    ) -> None:
        """Complete and publish the draft. Under --async-save this returns before that is done."""
        self._pending_write = self._thread.submit(
            self._write_and_publish, manifest, write_shards, files, archive
        )
        if not self._settings.async_save:
            self.wait()

    def wait(self) -> None:
        pending_write = self._pending_write
        self._pending_write = None
        if not pending_write:
            return
        try:
            pending_write.result()
        # CheckpointException is not an Exception, and would end the process.
        except (OSError, CheckpointException) as error:
            shutil.rmtree(self._draft, ignore_errors=True)
            raise RunError(
                f"Saving to {self._draft.parent} failed: {_cause_of(error)}. "
                "Is the disk full? Earlier checkpoints are whole."
            ) from None

    def _write_and_publish(
        self,
        manifest: store.Manifest,
        write_shards: WriteShards,
        files: dict[str, bytes],
        archive: bool,
    ) -> None:
        for name, content in files.items():
            (self._draft / name).write_bytes(content)
        write_shards(self._group)
        dist.barrier(self._group)

        rank = dist.get_rank()
        own_paths = sorted(self._draft.iterdir())[rank :: dist.get_world_size()]
        own_checksums = {path.name: store.checksum(path) for path in own_paths}
        checksums = all_gather_dicts(own_checksums, self._group)
        if rank == 0:
            store.publish(
                self._draft.parent,
                manifest.model_copy(update={"files": checksums}),
                keep=self._settings.max_actor_ckpt_to_keep,
                archive=archive,
                retain=self._settings.save_retain_interval,
            )
