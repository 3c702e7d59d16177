"""GLM-4: a further norm on the outputs of attention and MLP, and one tensor for the gate and up projections."""

from typing import Any

from megatron.core.transformer.transformer_layer import TransformerLayer

from rocm_rl.trainer.families import llama
from rocm_rl.trainer.layers import Norm
from rocm_rl.trainer.mapping import Rule, rename, stacked

SANDWICH = {"self_attention": "post_self_attn_layernorm", "mlp": "post_mlp_layernorm"}


class SandwichLayer(TransformerLayer):
    def __init__(self, config: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(config, *args, **kwargs)
        for block, name in SANDWICH.items():
            norm = Norm(config, config.hidden_size, config.layernorm_epsilon)
            self.add_module(name, norm)
            # Both blocks return (output, bias), and have no bias.
            getattr(self, block).register_forward_hook(lambda _, inputs, out, norm=norm: (norm(out[0]), out[1]))


class Family(llama.Family):
    layer_class = SandwichLayer

    def layer_rules(self, index: int) -> list[Rule]:
        return super().layer_rules(index) + rename({f"{name}.weight": f"{name}.weight" for name in SANDWICH.values()})

    def mlp_rules(self, index: int) -> list[Rule]:
        halves = ("mlp.linear_fc1.weight_w", "mlp.linear_fc1.weight_v")
        gate_up = stacked(halves, "mlp.gate_up_proj.weight", [self.shape.ffn] * 2)
        return [gate_up, *rename({"mlp.linear_fc2.weight": "mlp.down_proj.weight"})]
