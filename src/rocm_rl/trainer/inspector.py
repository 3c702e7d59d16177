"""What `rocm-rl parity` asks of the trainer beyond log-probs. Every method is collective."""

from functools import partial
from typing import Any

import numpy as np
import torch.distributed as dist
from megatron.core.transformer.identity_op import IdentityOp

from rocm_rl.rl.sample import Sample
from rocm_rl.trainer.microbatch import MicroBatch
from rocm_rl.trainer.routing import own_share
from rocm_rl.trainer.trainer import Trainer
from rocm_rl.trainer.weights import hf_buckets

# Megatron's modules of a layer, under the names that the referee gives them.
POINTS = {
    "input_layernorm": "input_layernorm",
    "self_attention": "attention",
    "pre_mlp_layernorm": "post_attention_layernorm",
    "mlp.router": "router",
    "mlp": "mlp",
}


class Inspector:
    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer

    def enforce_routing(self, enforced: bool) -> None:
        self.trainer.replay.enforced = enforced

    def routing_mismatch(self) -> float:
        return self.trainer.replay.mismatch(self.trainer.device)

    def changed_tensors(self) -> list[str]:
        """Those that a push would send otherwise than they are stored."""
        trainer, changed = self.trainer, []
        for bucket in hf_buckets(trainer.gatherer, trainer.rules, trainer.settings.resources.update_weight_buffer_size):
            if dist.get_rank() == 0:
                changed += [name for name, ours in bucket if not ours.cpu().equal(trainer.stored[name].to(ours.dtype))]
        return changed

    def _points(self) -> dict[str, Any]:
        policy = self.trainer.policy
        points = {"embedding": getattr(policy, "embedding", None), "final norm": policy.decoder.final_layernorm}
        for layer in policy.decoder.layers:
            modules = dict(layer.named_modules())
            points |= {f"layer {layer.layer_number - 1} {name}": modules.get(path) for path, name in POINTS.items()}
        return {name: module for name, module in points.items() if module and not isinstance(module, IdentityOp)}

    def outputs(self, sample: Sample) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """Of each module on this rank: the positions of the tokens that it saw, and what it made of them."""

        def keep(name: str, module: Any, inputs: Any, output: Any) -> None:
            values = (output[0] if isinstance(output, tuple) else output).float()
            numbers = own_share(tokens, len(values), self.trainer.replay.tp_rank)
            seen[name] = numbers[numbers >= 0].numpy(), values.flatten(1).cpu()[numbers >= 0].numpy()

        seen: dict[str, tuple[np.ndarray, np.ndarray]] = {}
        tokens = MicroBatch([sample], self.trainer.layout).token_numbers()
        hooks = [module.register_forward_hook(partial(keep, name)) for name, module in self._points().items()]
        self.trainer.score([[sample]])
        for hook in hooks:
            hook.remove()
        return seen
