"""Qwen3.5: GatedDeltaNet layers between gated attention layers, and norms that scale by 1 + weight."""

from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from megatron.core.ssm.gated_delta_net import GatedDeltaNet, GatedDeltaNetSubmodules
from megatron.core.transformer import ModuleSpec
from torch import Tensor, nn

from rocm_rl.config.shape import ModelShape
from rocm_rl.trainer.families import llama
from rocm_rl.trainer.mapping import Rule, rename, stacked


class HeadNorm(nn.Module):
    """GatedDeltaNet's output norm: the one that scales by its plain weight, which is published in fp32."""

    def __init__(self, config: Any, hidden_size: int, eps: float) -> None:
        super().__init__()
        self.eps, self.weight = eps, nn.Parameter(torch.empty(hidden_size))

    def forward(self, x: Tensor) -> Tensor:
        # Each tensor-parallel rank applies this one weight to other heads, so its gradient is a sum over them.
        weight = tensor_parallel.copy_to_tensor_model_parallel_region(self.weight)
        return F.rms_norm(x.float(), x.shape[-1:], weight, self.eps)


class DeltaNet(GatedDeltaNet):
    A_log: nn.Parameter

    def __init__(self, *args: Any, cp_comm_type: Any = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.A_log.data = self.A_log.data.float()  # it is exponentiated twice, so bf16 would shift every decay


class Family(llama.Family):
    untrained = (*llama.Family.untrained, "model.visual.")

    def __init__(self, shape: ModelShape) -> None:
        super().__init__(shape)
        self.trunk = "model.language_model." if shape.nested else "model."
        assert shape.delta_net
        self.net = shape.delta_net

    def config(self) -> dict[str, Any]:
        return {"layernorm_zero_centered_gamma": True, **self.net.model_dump()}

    def plain_attention(self, index: int) -> bool:
        return index not in self.shape.linear_layers

    def attention_spec(self, index: int, backend: Any) -> ModuleSpec:
        if self.plain_attention(index):
            return super().attention_spec(index, backend)
        parts = GatedDeltaNetSubmodules(backend.column_parallel_linear(), HeadNorm, backend.row_parallel_linear())
        return ModuleSpec(DeltaNet, submodules=parts)

    def attention_rules(self, index: int) -> list[Rule]:
        if self.plain_attention(index):
            return super().attention_rules(index)
        keys = self.net.linear_num_key_heads * self.net.linear_key_head_dim
        sizes = [keys, keys, self.net.linear_num_value_heads * self.net.linear_value_head_dim]
        rules = [
            stacked(tuple(f"{key}.weight.{part}" for part in ("query", "key", "value")), f"{name}.weight", sizes)
            for key, name in (("in_proj", "in_proj_qkv"), ("conv1d", "conv1d"))
        ]
        pairs = {
            "in_proj.weight.z": "in_proj_z.weight",
            "in_proj.weight.beta": "in_proj_b.weight",
            "in_proj.weight.alpha": "in_proj_a.weight",
            "A_log": "A_log",
            "dt_bias": "dt_bias",
            "out_norm.weight": "norm.weight",
            "out_proj.weight": "out_proj.weight",
        }
        return [rule.under("self_attention.", "linear_attn.") for rule in (*rules, *rename(pairs))]
