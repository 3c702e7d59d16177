"""The interface of a rollout engine, and the function that starts one."""

import gc
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Protocol

import numpy as np

from rocm_rl.engine.model_folder import (
    folder_with_fp8_config,
    folder_with_rope_flags,
    folder_without_mxfp4,
)
from rocm_rl.plan.model import Run
from rocm_rl.rollout.completion import Completion, Request

if TYPE_CHECKING:
    from rocm_rl.engine.followers import Followers  # it imports Ray

MemoryTag = Literal["weights", "kv_cache"]


class Engine(Protocol):
    """An engine lives in a Ray actor, and its methods may be called at the same time."""

    # Generation

    async def generate(self, requests: list[Request]) -> list[Completion]: ...

    def prefill(self, tokens: list[int]) -> list[float]:
        """Return the log-prob of each token after the first, at temperature 1."""

    def abort(self) -> None:
        """Make each running request return with the tokens that it has."""

    def freeze(self) -> None:
        """Pause the running requests in place, with their KV cache, until `thaw`."""

    def thaw(self) -> None: ...

    # Status

    def notes(self) -> list[str]:
        """Return lines for the user about whatever runs differently from the plan."""

    def kv_pool_tokens(self) -> int:
        """Return how many tokens the KV pool holds. It is 0 if episodes need not be admitted."""

    def require_alive(self) -> None:
        """Raise `EngineDied` if the engine has died."""

    # Offloading

    def release(self) -> None:
        """Free the GPU's memory for the trainer. The weights are lost."""

    def resume(self, tag: MemoryTag) -> None:
        """Allocate one part of the released memory again."""

    # Weight updates

    def expect_update(self) -> None:
        """Do a part of the next update early, while the engine is idle."""

    def begin_update(self) -> None: ...

    def join_group(self, request: dict[str, Any]) -> None:
        """Join the process group in which the trainer broadcasts."""

    def load_broadcast(self, request: dict[str, Any]) -> None:
        """Receive a bucket by broadcast, and load it."""

    def load_tensors(self, payloads: list[str], load_format: str | None) -> None:
        """Load a serialised bucket. There is one payload for each of the engine's ranks."""

    def load_adapter(self, arrays: dict[str, np.ndarray], perturbed: bool) -> None:
        """Load a LoRA adapter that has PEFT's names. Without arrays, load the last one again.

        With `perturbed`, a changed copy is loaded, for the check that the adapter has an effect.
        """

    def end_update(self, version: int) -> int:
        """Drop every cached prefix, and return the version that the engine then reports."""

    # Verification

    def scramble(self) -> None:
        """Overwrite the weights with random values."""

    def checksums(self) -> list[dict[str, str]]:
        """Return, for each rank, the checksum of each tensor."""


def start_engine(
    run: Run, model: Path, scratch: Path, seed: int, followers: "Followers | None" = None
) -> Engine:
    """Start the kind of engine that the plan names. This runs in the engine's actor."""
    on_every_node = followers.shared_folder if followers else scratch
    model = folder_with_rope_flags(model, run.settings.model, on_every_node)
    if run.engine.fp8:
        model = folder_with_fp8_config(model, run.engine.fp8, on_every_node)
    engine: Engine
    if run.engine.kind == "sglang":
        from rocm_rl.engine.sglang import SglangEngine

        if run.settings.has_trainer:
            model = folder_without_mxfp4(model, on_every_node)
        engine = SglangEngine(run, model, seed, scratch, followers)
    else:
        from rocm_rl.engine.transformers_engine import TransformersEngine

        device = "cuda" if run.placement.devices else "cpu"
        engine = TransformersEngine(
            model,
            run.settings.model.dtype,
            seed,
            device,
            run.settings.lora,
            run.settings.fsdp.trust_remote_code,
            run.settings.images,
        )

    # Collect garbage less often, because a reply holds a short-lived list for each token.
    gc.freeze()
    gc.set_threshold(50_000)
    return engine
