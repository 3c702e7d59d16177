"""A small, slow engine on plain transformers, for hosts without SGLang."""

import asyncio
import base64
import hashlib
import itertools
import pickle
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rocm_rl.cluster.compat import mkl_first_call
from rocm_rl.config.settings import ImageSettings, LoraSettings
from rocm_rl.engine.turn_caches import TurnCaches
from rocm_rl.models import pretrained
from rocm_rl.models.families import FAMILIES
from rocm_rl.models.fp8 import stored_format, without_quantization
from rocm_rl.models.lora import files
from rocm_rl.models.lora.merge import merge_adapter
from rocm_rl.models.lora.peft import tensor_name
from rocm_rl.models.miniature.latent_norms import with_configured_epsilon
from rocm_rl.models.miniature.mtp import one_tensor_per_expert
from rocm_rl.models.shape import read_config, shape_of, text_config
from rocm_rl.models.transformers_classes import transformers_class_and_config
from rocm_rl.models.vision.config import without_stray_media_tokens
from rocm_rl.models.vision.processor import ImageProcessor
from rocm_rl.models.vision.tower import forget_positions, use_linear_patch_embedding
from rocm_rl.rollout.completion import Completion, Request, Sampling

GPU_KERNEL_PACKAGES = ("fla", "causal_conv1d")


@contextmanager
def _without_gpu_kernels() -> Iterator[None]:
    """Hide packages that transformers uses wherever they are installed, even for CPU tensors.

    It looks for them as it imports a model. Megatron may have imported them before that.
    """
    imported = {name: sys.modules[name] for name in GPU_KERNEL_PACKAGES if name in sys.modules}
    for name in GPU_KERNEL_PACKAGES:
        sys.modules[name] = None  # type: ignore[assignment]  # importing it now fails
    try:
        yield
    finally:
        for name in GPU_KERNEL_PACKAGES:
            del sys.modules[name]
        sys.modules.update(imported)


@_without_gpu_kernels()
def load_plain_model(folder: Path, dtype: torch.dtype, trust_remote_code: bool = False) -> Any:
    """Load a model with transformers, so that it runs on plain torch alone."""
    mkl_first_call.install()
    stored_config = read_config(str(folder))
    if shape_of(stored_config).family not in FAMILIES:
        config = pretrained.parse_config(folder, stored_config, trust_remote_code)
        model = pretrained.load_model(folder, config, dtype, trust_remote_code)
        if text_config(stored_config).get("attn_logit_softcapping"):  # SDPA would leave it out
            model.get_decoder().config._attn_implementation = "eager"
        return model
    model_class, config = transformers_class_and_config(without_quantization(stored_config))
    if stored_format(stored_config):
        weights = pretrained.dequantized_weights(folder, dtype)
        model = model_class.from_pretrained(None, config=config, dtype=dtype, state_dict=weights)
    else:
        model = model_class.from_pretrained(folder, config=config, dtype=dtype)
    return with_configured_epsilon(model.eval())


def _sample_tokens(log_probs: Tensor, sampling: Sampling) -> Tensor:
    """Draw a token for each row under top-p and top-k, and return them as [rows, 1]."""
    probs, token_ids = log_probs.exp().sort(-1, descending=True)
    mass_before = probs.cumsum(-1) - probs
    probs = probs.masked_fill(mass_before >= sampling.top_p, 0)
    if sampling.temperature == 0:
        probs = probs[:, :1]
    elif sampling.top_k > 0:
        probs = probs[:, : sampling.top_k]
    return token_ids.gather(1, probs.multinomial(1))


def _log_probs(logits: Tensor, sampling: Sampling) -> Tensor:
    logits = logits.float()
    if sampling.logit_bias:
        tokens, biases = zip(*sampling.logit_bias, strict=True)
        logits[:, list(tokens)] += logits.new_tensor(biases)
    return (logits / (sampling.temperature or 1)).log_softmax(-1)


def _likeliest(log_probs: Tensor, count: int) -> list[Any]:
    """Return [rows, count, 2], whose last axis is a log-prob and its token."""
    values, tokens = log_probs.topk(count)
    return torch.stack([values.double(), tokens.double()], dim=-1).tolist()


class TransformersEngine:
    """Generates for one prompt at a time. `protocol.Engine` says what each method does."""

    def __init__(
        self,
        model: Path,
        dtype: str,
        seed: int,
        device: str,
        lora: LoraSettings | None = None,
        trust_remote_code: bool = False,
        images: ImageSettings | None = None,
    ) -> None:
        torch.manual_seed(seed)
        torch_dtype = torch.bfloat16 if dtype == "bf16" else torch.float32
        self.model = load_plain_model(model, torch_dtype, trust_remote_code).to(device)
        # The trainer may send the experts stacked or one by one, so both forms are listed.
        self.weights = self.model.state_dict() | one_tensor_per_expert(self.model.state_dict())
        self.version = -1
        self._processor = None
        if images and images.use_images:
            self._processor = ImageProcessor(model, images.image_processor_kwargs)
            use_linear_patch_embedding(self.model)

        self.lora = lora or LoraSettings()
        self._adapter: dict[str, Tensor] = {}
        self._base_weights: dict[str, Tensor] = {}  # the adapted ones, as they were loaded

        self._model_lock = threading.Lock()
        self._queue = asyncio.Lock()  # requests wait here, where they take no thread
        self._abort_count = 0
        self._caches = TurnCaches()

    # Generation

    async def generate(self, requests: list[Request]) -> list[Completion]:
        abort_count = self._abort_count
        completions = []
        async with self._queue:
            for request, copies in itertools.groupby(requests):
                count = len(list(copies))
                completions += await asyncio.to_thread(self._generate, request, count, abort_count)
        return completions

    def _generate(self, request: Request, count: int, abort_count: int) -> list[Completion]:
        """Generate `count` responses to one request, as a batch."""
        sampling = request.sampling
        tokens: list[list[int]] = [[] for _ in range(count)]
        log_probs: list[list[float]] = [[] for _ in range(count)]
        tops: list[list[Any]] = [[] for _ in range(count)]
        running_rows = set(range(count))
        abort_reason = None

        caches = self._caches  # a weight update may replace `self._caches` meanwhile
        uses_caches = count == 1 and not request.images  # a cache is found by its tokens alone
        cache, cached_length = caches.take(request.tokens) if uses_caches else (None, 0)
        prompt = request.tokens

        with self._model_lock, torch.no_grad():
            if self._processor:
                forget_positions(self.model)
                media = self._processor.media_tokens
                prompt = without_stray_media_tokens(prompt, request.images, media)
            if request.images and abort_count == self._abort_count:
                cached_length = len(prompt) - 1
                cache = self._prefill_images(prompt[:cached_length], request, count)
            inputs = torch.tensor([prompt[cached_length:]] * count, device=self.model.device)

            for _ in range(sampling.max_new_tokens):
                if abort_count != self._abort_count:
                    abort_reason = "on request"
                if abort_reason or not running_rows:
                    break
                output = self.model(inputs, past_key_values=cache, use_cache=True, logits_to_keep=1)
                cache = output.past_key_values
                vocab_log_probs = _log_probs(output.logits[:, -1], sampling)
                inputs = _sample_tokens(vocab_log_probs, sampling)

                new_tokens = inputs[:, 0].tolist()
                new_log_probs = vocab_log_probs.gather(1, inputs)[:, 0].tolist()
                new_tops = _likeliest(vocab_log_probs, sampling.top_log_probs)
                for row in list(running_rows):
                    tokens[row].append(new_tokens[row])
                    log_probs[row].append(new_log_probs[row])
                    tops[row].append(new_tops[row])
                    if new_tokens[row] in sampling.stop_token_ids:
                        running_rows.remove(row)

        if uses_caches and tokens[0]:
            # The model has not read the last token, so the cache ends before it.
            caches.keep(request.tokens + tokens[0][:-1], cache)
        return [
            Completion(
                tokens=tokens[row],
                log_probs=log_probs[row],
                truncated=row in running_rows and not abort_reason,
                weight_version=self.version,
                aborted=abort_reason if row in running_rows else None,
                top=np.array(tops[row]) if sampling.top_log_probs and tokens[row] else None,
            )
            for row in range(count)
        ]

    def _prefill_images(self, tokens: list[int], request: Request, count: int) -> Any:
        """Read tokens with the request's images once, and return a cache of `count` copies."""
        assert self._processor
        input_ids = torch.tensor([tokens], device=self.model.device)
        pixels = self._processor.model_inputs(input_ids, request.images)
        cache = self.model(input_ids, **pixels, use_cache=True, logits_to_keep=1).past_key_values
        cache.reorder_cache(input_ids.new_zeros(count))
        return cache

    def abort(self) -> None:
        self._abort_count += 1

    def prefill(self, tokens: list[int]) -> list[float]:
        with self._model_lock, torch.no_grad():
            token_ids = torch.tensor(tokens, device=self.model.device)
            logits = self.model(token_ids[None, :-1]).logits[0]
            log_probs = logits.float().log_softmax(-1)
            return log_probs.gather(1, token_ids[1:, None])[:, 0].tolist()

    def kv_pool_tokens(self) -> int:
        return 0

    def notes(self) -> list[str]:
        return []

    # Weight updates

    def load_tensors(self, payloads: list[str], load_format: str | None) -> None:
        self._drop_caches()
        bucket = pickle.loads(base64.b64decode(payloads[0]))
        for name, tensor in bucket:
            if name in self.weights:  # transformers has no MTP layer
                self.weights[name].copy_(tensor)

    def load_adapter(self, arrays: dict[str, np.ndarray], perturbed: bool) -> None:
        """Merge the adapter into the weights."""
        self._drop_caches()
        if arrays:
            self._adapter = files.from_arrays(arrays)
        adapter = self._adapter
        if perturbed:
            adapter = files.perturbed(adapter, self.lora.scale)

        for name, weight in self.weights.items():
            module = name.removesuffix(".weight")
            if tensor_name(module, "A") not in adapter:
                continue
            if name not in self._base_weights:
                self._base_weights[name] = weight.clone()
            weight.copy_(merge_adapter(name, self._base_weights[name], adapter, self.lora.scale))

    def end_update(self, version: int) -> int:
        self.version = version
        return self.version

    def scramble(self) -> None:
        self._drop_caches()
        # Draw each value only once. The draws move the sampler's random state, so their number
        # decides a seed's later samples.
        for tensor in one_tensor_per_expert(self.model.state_dict()).values():
            tensor.normal_()

    def checksums(self) -> list[dict[str, str]]:
        checksums = {}
        for name, tensor in self.weights.items():
            content = tensor.cpu().flatten().view(torch.uint8).numpy()
            checksums[name] = hashlib.sha256(content.data).hexdigest()
        return [checksums]

    def release(self) -> None:
        self._drop_caches()

    def _drop_caches(self) -> None:
        self._caches = TurnCaches()

    def _do_nothing(self, *args: Any, **kwargs: Any) -> None:
        """This engine never leaves its device or freezes, and takes weights only by value."""

    require_alive = _do_nothing
    freeze = _do_nothing
    thaw = _do_nothing
    resume = _do_nothing
    expect_update = _do_nothing
    begin_update = _do_nothing
    join_group = _do_nothing
    load_broadcast = _do_nothing
