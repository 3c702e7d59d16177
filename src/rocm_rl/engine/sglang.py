"""The rollout engine on an SGLang server. `protocol.Engine` says what each method does."""

import asyncio
import base64
import contextlib
import math
import os
import pickle
import threading
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import tenacity

from rocm_rl.config.errors import RunError
from rocm_rl.engine import sglang_format, sglang_images
from rocm_rl.engine.client import SglangClient
from rocm_rl.engine.protocol import MemoryTag
from rocm_rl.engine.server import ServerProcess
from rocm_rl.models.shape import read_config
from rocm_rl.models.vision.config import media_tokens
from rocm_rl.plan.model import Run
from rocm_rl.rocm.sglang_versions import BEGIN_FP8_UPDATE, END_FP8_UPDATE, has_update_sessions
from rocm_rl.rollout.completion import Completion, Request

if TYPE_CHECKING:
    from rocm_rl.engine.followers import Followers  # it imports Ray

SERVER_ENV = {
    # By default /health generates a token too, and sleeps for a second.
    "SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION": "0",
    # For gpt-oss, SGLang would download a vocabulary for /v1/responses, which we never call.
    "TIKTOKEN_ENCODINGS_BASE": os.devnull,
}
FLUSH_ATTEMPTS = 50
FLUSH_RETRY_SECONDS = 0.1


class SglangEngine:
    """Starts an SGLang server, and turns each call into a request to it."""

    def __init__(
        self, run: Run, model: Path, seed: int, scratch: Path, followers: "Followers | None" = None
    ) -> None:
        self.run = run
        self.version = -1
        self._is_frozen = False
        self._has_update_sessions = has_update_sessions(run.engine.version)
        self._returns_routed_experts = "--enable-return-routed-experts" in run.engine.args
        self._has_cached_prefixes = True
        self._prefix_cache_lock = threading.Lock()
        self._media_tokens: tuple[int, ...] = ()
        if run.settings.images.use_images:
            self._media_tokens = media_tokens(read_config(str(model)))

        args = ["--random-seed", str(seed), *run.engine.args]
        self.adapter = None
        self._adapter_tensors: dict[str, Any] = {}  # as the trainer sent them last
        if run.settings.sends_adapter and run.settings.has_trainer:
            from rocm_rl.engine.sglang_adapter import ServedAdapter  # it imports torch

            adapter_folder = followers.shared_folder if followers else scratch
            self.adapter = ServedAdapter(run.shape, run.settings.lora, adapter_folder)
            args += self.adapter.launch_args()
        has_sampler_trial = run.settings.engine.fast_engine and bool(run.placement.devices)
        if has_sampler_trial:
            args.append("--skip-server-warmup")

        self.server = ServerProcess(run.engine.module, model, args, scratch, SERVER_ENV)
        if followers:
            followers.start(self.server, run.engine.module, model, args, scratch)
        self.server.wait_until_ready(math.inf)  # the driver's watchdog ends a hang
        self.client = SglangClient(self.server)
        if has_sampler_trial:
            self._run_sampler_trial()
        self._kv_pool_tokens = 0
        if run.settings.admits_episodes and "--disable-radix-cache" not in run.engine.args:
            self._kv_pool_tokens = self.client.request("/server_info")["max_total_num_tokens"]
        # A full garbage collection over all that the server has imported would stall decoding.
        self.client.request("/freeze_gc", {})

    def _run_sampler_trial(self) -> None:
        """Generate a little, because --fast-engine tests its sampler on the first sampled token."""
        body = {"input_ids": [0], "sampling_params": {"max_new_tokens": 2}, "return_logprob": True}
        self.client.request("/generate", body)

    # Generation

    async def generate(self, requests: list[Request]) -> list[Completion]:
        version_at_start = self.version
        body = sglang_format.generate_body(requests) | self._weight_selection()
        body["return_routed_experts"] = self._returns_routed_experts
        if self._media_tokens:
            cache_key = body.get("extra_key", "")
            body |= await asyncio.to_thread(
                sglang_images.image_fields, requests, self._media_tokens, cache_key
            )
        with self._filling_prefix_cache():
            outputs = await self.client.request_async("/generate", body)
        for request, output in zip(requests, outputs, strict=True):
            sglang_images.require_same_length(request, output["meta_info"])

        completions = [sglang_format.parse_completion(output["meta_info"]) for output in outputs]
        if not self.run.settings.loop.freezes_requests:
            return completions
        # A request can span an update, and SGLang reports the version under which it ended.
        return [replace(completion, weight_version=version_at_start) for completion in completions]

    def prefill(self, tokens: list[int]) -> list[float]:
        body = {
            "input_ids": tokens,
            "sampling_params": {"max_new_tokens": 1},
            "return_logprob": True,
            "logprob_start_len": 0,
            **self._weight_selection(),
        }
        with self._filling_prefix_cache():
            output = self.client.request("/generate", body)
        entries = output["meta_info"]["input_token_logprobs"]
        return sglang_format.parse_log_probs([entry[0] for entry in entries[1:]])

    def _weight_selection(self) -> dict[str, str]:
        """Return the fields of a request that say which weights serve it."""
        if self.adapter:
            return {"lora_path": self.adapter.name}
        if self.run.settings.loop.freezes_requests:
            # The cache then keeps the prefixes of older weights, which this key hides.
            return {"extra_key": str(self.version)}
        return {}

    def abort(self) -> None:
        self.client.request("/abort_request", {"abort_all": True})

    def freeze(self) -> None:
        self._is_frozen = True
        self.client.request("/pause_generation", {"mode": "in_place"})

    def thaw(self) -> None:
        if self._is_frozen:  # an engine that has just replaced a dead one is not
            # By default SGLang would free memory that its next prefill must allocate again.
            self.client.request("/continue_generation", {"torch_empty_cache": False})
        self._is_frozen = False

    # The prefix cache

    @contextlib.contextmanager
    def _filling_prefix_cache(self) -> Iterator[None]:
        try:
            yield
        finally:
            # Note it only afterwards. A flush could overtake the request, and clear an early note.
            with self._prefix_cache_lock:
                self._has_cached_prefixes = True

    def _flush_prefix_cache(self) -> None:
        """Drop the cached keys and values, which belong to the old weights."""

        def may_succeed_later(error: BaseException) -> bool:
            """The scheduler refuses until it is idle, which can take a moment."""
            return isinstance(error, RunError) and self.server.is_running()

        with self._prefix_cache_lock:
            if not self._has_cached_prefixes:
                return
            with_retries = tenacity.Retrying(
                retry=tenacity.retry_if_exception(may_succeed_later),
                wait=tenacity.wait_fixed(FLUSH_RETRY_SECONDS),
                stop=tenacity.stop_after_attempt(FLUSH_ATTEMPTS),
                reraise=True,
            )
            with_retries(self.client.request, "/flush_cache", {})
            self._has_cached_prefixes = False

    # Status

    @property
    def progress(self) -> int:
        """The watchdog reads this count, which grows while the server works."""
        return self.server.batches_logged

    def notes(self) -> list[str]:
        return self.server.notes

    def kv_pool_tokens(self) -> int:
        return self._kv_pool_tokens

    def require_alive(self) -> None:
        if not self.server.is_running():
            raise self.server.died("while it was idle")

    # Offloading

    def release(self) -> None:
        self._flush_prefix_cache()
        self.client.request("/release_memory_occupation", {"tags": ["kv_cache", "weights"]})

    def resume(self, tag: MemoryTag) -> None:
        self.client.request("/resume_memory_occupation", {"tags": [tag]})
        if tag == "kv_cache":  # its contents are gone, so no cached prefix may point into it
            self._has_cached_prefixes = True
            self._flush_prefix_cache()

    # Weight updates

    def expect_update(self) -> None:
        with contextlib.suppress(RunError):  # the update tries again, and reports the error
            self._flush_prefix_cache()

    def begin_update(self) -> None:
        if self._has_update_sessions:
            self.client.request("/begin_weight_update", {})
        elif self.run.engine.fp8:
            self._call_weight_loader(BEGIN_FP8_UPDATE)

    def _finish_loading(self) -> None:
        if self._has_update_sessions:
            self.client.request("/end_weight_update", {})
        elif self.run.engine.fp8:
            self._call_weight_loader(END_FP8_UPDATE)

    def _call_weight_loader(self, function: str) -> None:
        """Have each rank call the function on its model, and on its draft model."""
        no_tensors = base64.b64encode(pickle.dumps([])).decode()
        ranks = len(self.run.placement.engines[0])
        self.load_tensors([no_tensors] * ranks, load_format=function)

    def join_group(self, request: dict[str, Any]) -> None:
        self.client.request("/init_weights_update_group", request)

    def load_broadcast(self, request: dict[str, Any]) -> None:
        self.client.request("/update_weights_from_distributed", request | {"flush_cache": False})

    def load_tensors(self, payloads: list[str], load_format: str | None) -> None:
        body = {
            "serialized_named_tensors": payloads,
            "load_format": load_format,
            "flush_cache": False,
        }
        self.client.request("/update_weights_from_tensor", body)

    def load_adapter(self, arrays: dict[str, np.ndarray], perturbed: bool) -> None:
        from rocm_rl.models.lora import files  # it imports torch

        assert self.adapter
        settings = self.run.settings
        if arrays:
            self._adapter_tensors = files.from_arrays(arrays)
        tensors = self._adapter_tensors
        if perturbed:
            tensors = files.perturbed(tensors, settings.lora.scale)
        ranks = len(self.run.placement.engines[0])
        self.adapter.load(self.client, tensors, ranks)

    def end_update(self, version: int) -> int:
        if not self.adapter:
            self._finish_loading()
        if not self._is_frozen:  # frozen requests still need their keys and values
            self._flush_prefix_cache()
        self.version = version
        body = {"new_version": str(version), "abort_all_requests": False}
        self.client.request("/update_weight_version", body)
        model_info = self.client.request("/model_info")
        return sglang_format.parse_version(model_info["weight_version"])

    # Verification

    def scramble(self) -> None:
        self.client.request("/weights_checker", {"action": "reset_tensors"})

    def checksums(self) -> list[dict[str, str]]:
        # We compare them ourselves, because SGLang's comparison reports only on the first rank.
        answer = self.client.request("/weights_checker", {"action": "checksum"})
        return [rank["checksums"] for rank in answer["ranks"]]
