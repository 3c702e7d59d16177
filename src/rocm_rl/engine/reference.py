"""A small, slow engine on plain transformers, for hosts without SGLang."""

import base64
import hashlib
import pickle
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from rocm_rl.compat import mkl_first_call
from rocm_rl.config.shape import read_config
from rocm_rl.miniature.latent_norms import with_configured_epsilon
from rocm_rl.miniature.mtp import one_tensor_per_expert
from rocm_rl.rollout.sample import Completion, Sampling


@contextmanager
def _without_gpu_kernels() -> Iterator[None]:
    """As it imports a model, transformers picks these wherever they are installed, even for tensors on a CPU."""
    hidden = [name for name in ("fla", "causal_conv1d") if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    try:
        yield
    finally:
        for name in hidden:
            del sys.modules[name]


@_without_gpu_kernels()
def load_plain_model(folder: Path, dtype: torch.dtype) -> Any:
    mkl_first_call.install()
    config = read_config(str(folder))
    name = "Qwen2ForCausalLM" if config["model_type"] == "mimo" else config["architectures"][0]
    return with_configured_epsilon(getattr(transformers, name).from_pretrained(folder, dtype=dtype).eval())


def _draw(log_probs: Tensor, sampling: Sampling) -> Tensor:
    odds, order = log_probs.exp().sort(-1, descending=True)
    odds = odds * (odds.cumsum(-1) - odds < sampling.top_p)
    kept = 1 if sampling.temperature == 0 else sampling.top_k if sampling.top_k > 0 else None
    return order.gather(1, odds[:, :kept].multinomial(1))


class ReferenceEngine:
    def __init__(self, model: Path, dtype: str, seed: int, device: str) -> None:
        torch.manual_seed(seed)
        self.model = load_plain_model(model, torch.bfloat16 if dtype == "bf16" else torch.float32).to(device)
        self.weights = one_tensor_per_expert(self.model.state_dict())
        self.version = -1
        self._turn = threading.Lock()

    def generate(self, prompt: list[int], sampling: Sampling, count: int) -> list[Completion]:
        with self._turn, torch.no_grad():
            last, cache = torch.tensor([prompt] * count, device=self.model.device), None
            tokens: list[Tensor] = []
            log_probs = []
            stops = torch.tensor(sampling.stop_token_ids, device=last.device)
            running = torch.ones_like(last[:, :1], dtype=torch.bool)
            lengths = torch.zeros_like(last[:, :1])
            while running.any() and len(tokens) < sampling.max_new_tokens:
                output = self.model(last, past_key_values=cache, use_cache=True, logits_to_keep=1)
                every = (output.logits[:, -1].float() / (sampling.temperature or 1)).log_softmax(-1)
                last, cache = _draw(every, sampling), output.past_key_values
                tokens.append(last)
                log_probs.append(every.gather(1, last))
                lengths += running
                running &= ~torch.isin(last, stops)
        columns = (torch.cat(tokens, 1), torch.cat(log_probs, 1), lengths[:, 0], running[:, 0])
        rows = zip(*(column.tolist() for column in columns), strict=True)
        return [Completion(ids[:end], values[:end], cut, self.version) for ids, values, end, cut in rows]

    def prefill(self, tokens: list[int]) -> list[float]:
        with self._turn, torch.no_grad():
            ids = torch.tensor(tokens, device=self.model.device)
            return self.model(ids[None, :-1]).logits[0].float().log_softmax(-1).gather(1, ids[1:, None])[:, 0].tolist()

    def load_tensors(self, payloads: list[str], load_format: None) -> None:
        for name, tensor in pickle.loads(base64.b64decode(payloads[0])):
            if name in self.weights:  # transformers has no MTP layer
                self.weights[name].copy_(tensor)

    def end_update(self, version: int) -> int:
        self.version = version
        return self.version

    def scramble(self) -> None:
        for tensor in self.weights.values():
            tensor.normal_()

    def checksums(self) -> list[dict[str, str]]:
        as_bytes = ((name, tensor.cpu().flatten().view(torch.uint8).numpy()) for name, tensor in self.weights.items())
        return [{name: hashlib.sha256(content.data).hexdigest() for name, content in as_bytes}]

    def _nothing(self, *args: Any) -> None:
        """It keeps no cache between requests, and never leaves its device."""

    require_alive = abort = expect_update = begin_update = release = resume = _nothing
