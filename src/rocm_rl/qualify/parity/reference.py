"""Score tokens with transformers' own model, which shares no code with the trainer or SGLang."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rocm_rl.engine.transformers_engine import load_plain_model
from rocm_rl.models.families import FAMILIES
from rocm_rl.models.fp8 import Fp8Format
from rocm_rl.models.fp8_tensors import dequantize, plain_quantize
from rocm_rl.models.shape import read_config, shape_of

HEAD_CHUNK = 512  # tokens whose logits are held at once
FP8_ERROR = 0.027  # the root mean square of e4m3's relative rounding error
# The projections whose outputs an FP8 KV cache rounds. SGLang's kernels round the queries too.
CACHED_PROJECTIONS = (".q_proj", ".k_proj", ".v_proj", ".q_b_proj", ".kv_a_proj_with_mqa")
# The points of a layer whose outputs are compared. Each is the first of these modules that the
# layer has, since GLM-4 normalises a block's output once more.
TRACED_POINTS = {
    "input_layernorm": ("input_layernorm",),
    "attention": ("post_self_attn_layernorm", "self_attn", "linear_attn"),
    "post_attention_layernorm": ("post_attention_layernorm",),
    "router": ("mlp.experts",),
    "mlp": ("post_mlp_layernorm", "mlp"),
}


class TokenScores(NamedTuple):
    """Each array has one value for each token after the sequence's first."""

    log_probs: np.ndarray
    best_log_probs: np.ndarray  # of the likeliest token at that position
    untempered_log_probs: np.ndarray  # at temperature 1


class ReferenceModel:
    """transformers' model. Its context managers make it compute wrongly in one known way."""

    def __init__(
        self, folder: Path, dtype: torch.dtype, device: str, trust_remote_code: bool = False
    ) -> None:
        model = load_plain_model(folder, dtype, trust_remote_code)
        self.model = model.to(device).requires_grad_(False)
        self.trunk = self.model.get_decoder()
        self.has_family = shape_of(read_config(str(folder))).family in FAMILIES

    def _logit_chunks(self, ids: Tensor) -> Iterator[Tensor]:
        if self.has_family:
            hidden = self.trunk(ids, use_cache=False).last_hidden_state[0]
            return map(self.model.lm_head, hidden.split(HEAD_CHUNK))
        # Another model may scale or cap its logits.
        return iter(self.model(input_ids=ids, use_cache=False).logits[0].split(HEAD_CHUNK))

    def scores(self, tokens: list[int], temperature: float) -> TokenScores:
        ids = torch.tensor(tokens, device=self.model.device)
        targets = ids[1:, None]
        chunks = []
        for number, logits in enumerate(self._logit_chunks(ids[None, :-1])):
            rows = slice(number * HEAD_CHUNK, (number + 1) * HEAD_CHUNK)
            logits = logits.float()
            tempered = (logits / temperature).log_softmax(-1)
            untempered = logits.log_softmax(-1)
            columns = [
                tempered.gather(1, targets[rows])[:, 0],
                tempered.amax(-1),
                untempered.gather(1, targets[rows])[:, 0],
            ]
            chunks.append(torch.stack(columns))
        return TokenScores(*torch.cat(chunks, -1).cpu().numpy())

    def _traced_modules(self) -> dict[str, torch.nn.Module]:
        traced = {"embedding": self.model.get_input_embeddings()}
        if not self.has_family:
            return traced
        traced["final norm"] = self.trunk.norm
        for index, layer in enumerate(self.trunk.layers):
            modules = dict(layer.named_modules())
            for point, paths in TRACED_POINTS.items():
                present = [modules[path] for path in paths if path in modules]
                if present:
                    traced[f"layer {index} {point}"] = present[0]
        return traced

    def outputs(self, tokens: list[int]) -> dict[str, np.ndarray]:
        """Return each traced module's output, in the order in which the modules run.

        A router's output is its weight for every expert.
        """
        outputs: dict[str, np.ndarray] = {}

        def record(name: str, module: Any, inputs: Any, output: Any) -> None:
            values = output[0] if isinstance(output, tuple) else output
            if name.endswith("router"):
                _, expert_ids, weights = inputs
                num_experts = len(module.down_proj)
                values = weights.new_zeros(len(expert_ids), num_experts)
                values.scatter_(1, expert_ids, weights)
            outputs[name] = values.flatten(0, -2).float().cpu().numpy()

        hooks = []
        for name, module in self._traced_modules().items():
            hooks.append(module.register_forward_hook(partial(record, name)))
        self.scores(tokens, temperature=1.0)
        for hook in hooks:
            hook.remove()
        return outputs

    def tensors_by_kind(self) -> dict[str, dict[str, Tensor]]:
        """Group the text model's tensors by their name without the layer's number."""
        kinds: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for name, tensor in self.model.state_dict().items():
            if "visual" not in name:
                kind = re.sub(r"\.\d+\.", ".N.", name)
                kinds[kind][name] = tensor
        return kinds

    @contextmanager
    def holding(self, tensors: dict[str, Tensor]) -> Iterator[None]:
        """Compute with these tensors in place of the model's own."""
        state = self.model.state_dict()
        originals = {name: state[name].clone() for name in tensors}
        self.model.load_state_dict(tensors, strict=False)
        yield
        self.model.load_state_dict(originals, strict=False)

    def round_like_fp8(self, fp8: Fp8Format) -> None:
        """Give the model, for good, errors of the size that an FP8 engine makes.

        The engine also rounds each matrix's input. As much noise on the weights stands in for that.
        """
        generator = torch.Generator(self.model.device).manual_seed(0)
        for name, weight in self.model.named_parameters():
            if fp8.quantizes(name):
                noise = torch.randn(weight.shape, generator=generator, device=weight.device)
                weight.copy_(dequantize(*plain_quantize(weight, fp8)) * (1 + FP8_ERROR * noise))

    def round_like_fp8_cache(self, cache_type: str) -> None:
        """Give the model, for good, errors of the size that this --kv-cache-dtype makes."""
        dtype = torch.float8_e5m2 if cache_type == "fp8_e5m2" else torch.float8_e4m3fn
        largest = torch.finfo(dtype).max

        def rounded(module: Any, inputs: Any, output: Tensor) -> Tensor:
            return output.clamp(-largest, largest).to(dtype).to(output.dtype)

        for name, module in self.trunk.named_modules():
            if name.endswith(CACHED_PROJECTIONS):
                module.register_forward_hook(rounded)

    @contextmanager
    def rope_base(self, right: float, wrong: float) -> Iterator[None]:
        rotary = self.trunk.rotary_emb
        original = rotary.inv_freq
        rotary.inv_freq = original ** (math.log(wrong) / math.log(right))
        yield
        rotary.inv_freq = original

    @contextmanager
    def routed_scaling(self, wrong: float) -> Iterator[None]:
        with self._overriding(("routed_scaling_factor",), wrong):
            yield

    @contextmanager
    def norm_epsilon(self, wrong: float) -> Iterator[None]:
        with self._overriding(("variance_epsilon", "eps"), wrong):
            yield

    @contextmanager
    def _overriding(self, attributes: tuple[str, ...], value: float) -> Iterator[None]:
        """Set these attributes on every module that has them."""
        originals = []
        for module in self.trunk.modules():
            for name in attributes:
                if hasattr(module, name):
                    originals.append((module, name, getattr(module, name)))
                    setattr(module, name, value)
        yield
        for module, name, original in originals:
            setattr(module, name, original)
