"""GatedDeltaNet: linear attention with a recurrent state."""

from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from megatron.core.ssm.gated_delta_net import GatedDeltaNet, GatedDeltaNetSubmodules
from megatron.core.transformer import ModuleSpec
from torch import Tensor, nn

from rocm_rl.config.shape import ModelShape
from rocm_rl.trainer.mapping import Rule, rename, stacked


class HeadNorm(nn.Module):
    """GatedDeltaNet's output norm: the one that scales by its plain weight, which is published in fp32."""

    def __init__(self, config: Any, hidden_size: int, eps: float) -> None:
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.empty(hidden_size))

    def forward(self, x: Tensor) -> Tensor:
        # Each tensor-parallel rank applies this one weight to other heads, so its gradient is a sum over them.
        weight = tensor_parallel.copy_to_tensor_model_parallel_region(self.weight)
        return F.rms_norm(x.float(), x.shape[-1:], weight, self.eps)


class DeltaNet(GatedDeltaNet):
    """Under context parallelism each rank runs the recurrence over the whole sequence, and projects only its part."""

    A_log: nn.Parameter
    sp_size: int

    def __init__(self, *args: Any, cp_comm_type: Any = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.A_log.data = self.A_log.data.float()  # it is exponentiated twice, so bf16 would shift every decay
        self.cp = self.pg_collection.cp
        if self.cp.size() > 1:
            self.sp_size *= self.cp.size()  # Megatron takes a sequence to be this many times as long as its input
            self.in_proj.register_forward_hook(self._whole_sequence)
            self.out_proj.register_forward_pre_hook(self._own_chunks)

    def _whole_sequence(self, module: Any, inputs: Any, output: tuple[Tensor, None]) -> tuple[Tensor, None]:
        """Rank r holds chunks r and 2 x ranks - 1 - r of a sequence."""
        gathered = tensor_parallel.gather_from_sequence_parallel_region(output[0].contiguous(), group=self.cp)
        early, late = gathered.unflatten(0, (self.cp.size(), 2, -1)).unbind(1)
        return torch.cat([early, late.flip(0)]).flatten(0, 1), None

    def _own_chunks(self, module: Any, inputs: tuple[Tensor]) -> tuple[Tensor]:
        chunks = inputs[0].chunk(2 * self.cp.size())
        return (torch.cat([chunks[self.cp.rank()], chunks[-1 - self.cp.rank()]]),)


def spec(shape: ModelShape, backend: Any, config: Any) -> ModuleSpec:
    parts = GatedDeltaNetSubmodules(backend.column_parallel_linear(), HeadNorm, backend.row_parallel_linear())
    return ModuleSpec(DeltaNet, submodules=parts)


def rules(shape: ModelShape) -> list[Rule]:
    net = shape.delta_net
    assert net
    keys = net.linear_num_key_heads * net.linear_key_head_dim
    sizes = [keys, keys, net.linear_num_value_heads * net.linear_value_head_dim]
    joined = [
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
    return [rule.under("self_attention.", "linear_attn.") for rule in (*joined, *rename(pairs))]
