"""Give SGLang's plain torch attention what its GPU kernels have: soft-capping and sinks.

On a CPU, SGLang would otherwise ignore soft-capping, and refuse a model that has sinks.
"""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

from rocm_rl.cluster.compat import import_hooks

BACKEND_MODULE = "sglang.srt.layers.attention.torch_native_backend"
# The modules of 0.5.17 and of 1.0.1 that list the backends which have sinks.
CHECKING_MODULES = ("sglang.srt.server_args", "sglang.srt.arg_groups.model_hook")
LIST_OF_BACKENDS = r'(supported_backends = \[)(?=\s*"triton",\s*"trtllm_mha",)'


def _attend(
    q: Any,
    k: Any,
    v: Any,
    *,
    softcap: float,
    sinks: Any,
    scale: float,
    attn_mask: Any = None,
    is_causal: bool = False,
    enable_gqa: bool = False,
) -> Any:
    """Do as torch's SDPA does for [1, heads, tokens, head_dim]."""
    k = k.repeat_interleave(q.shape[1] // k.shape[1], dim=1)
    v = v.repeat_interleave(q.shape[1] // v.shape[1], dim=1)
    scores = (q @ k.transpose(2, 3)).float() * scale
    if softcap:
        scores = softcap * (scores / softcap).tanh()
    if is_causal:
        attn_mask = scores.new_ones(scores.shape[2:]).tril().bool()
    if attn_mask is not None:
        scores = scores.masked_fill(~attn_mask, float("-inf"))
    log_sum = scores.logsumexp(-1, keepdim=True)
    if sinks is not None:
        log_sum = log_sum.logaddexp(sinks.float().view(-1, 1, 1))
    return (scores - log_sum).exp().to(v.dtype) @ v


def _extend_backend(module: Any) -> None:
    sdpa = module.scaled_dot_product_attention

    def with_layer_features(original: Callable[..., Any]) -> Callable[..., Any]:
        def forward(
            self: Any, q: Any, k: Any, v: Any, layer: Any, *args: Any, sinks: Any = None, **kw: Any
        ) -> Any:
            module.scaled_dot_product_attention = sdpa
            if layer.logit_cap or sinks is not None:
                attend = partial(_attend, softcap=layer.logit_cap, sinks=sinks)
                module.scaled_dot_product_attention = attend
            kw.pop("positions", None)  # for backends that apply RoPE themselves
            return original(self, q, k, v, layer, *args, **kw)

        return forward

    backend = module.TorchNativeAttnBackend
    backend.forward_extend = with_layer_features(backend.forward_extend)
    backend.forward_decode = with_layer_features(backend.forward_decode)


def install() -> None:
    import_hooks.after_import(BACKEND_MODULE, _extend_backend)
    for module in CHECKING_MODULES:
        import_hooks.edit_source(module, partial(re.sub, LIST_OF_BACKENDS, r'\1"torch_native",'))
