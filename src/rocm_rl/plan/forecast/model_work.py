"""The sums over a model's layers that a forecast needs."""

from dataclasses import dataclass
from functools import lru_cache

from rocm_rl.models.blocks import ModelBlocks
from rocm_rl.models.blocks.base import SoftmaxAttentionSpec
from rocm_rl.models.parameters import text_parameters
from rocm_rl.models.shape import ModelShape


@dataclass(frozen=True)
class ModelWork:
    """A model's parameters, by how a token meets them. Each is one multiply-add for that token."""

    parameters: int  # all of them
    dense: int  # in the layers, outside the routed experts
    experts: int  # of all routed experts
    expert_share: float  # the share of the experts that one token visits
    head: int
    mlp_width: int  # that one token meets in most layers
    per_token_pair: int  # attention's multiply-adds, as a factor of the length squared
    attention_layers: int  # those that have a KV cache
    expert_layers: int
    state_bytes: int  # of one request's recurrent state

    @property
    def active_experts(self) -> float:
        return self.experts * self.expert_share


def work_of(shape: ModelShape) -> ModelWork:
    # A shape holds a dict, so it cannot be the cache's key itself.
    return _work_of(shape.model_dump_json())


@lru_cache(maxsize=16)
def _work_of(shape_json: str) -> ModelWork:
    shape = ModelShape.model_validate_json(shape_json)
    layers = ModelBlocks(shape).layers
    experts = sum(layer.mlp.expert_parameters for layer in layers)
    expert_share = 0.0
    if shape.experts:
        expert_share = shape.experts.num_experts_per_tok / shape.experts.n_routed_experts
    return ModelWork(
        parameters=text_parameters(shape),
        dense=sum(layer.parameters for layer in layers) - experts,
        experts=experts,
        expert_share=expert_share,
        mlp_width=ModelBlocks(shape).mlp.active_width,
        head=shape.vocab * shape.hidden,
        per_token_pair=sum(layer.attention.multiply_adds_per_token_pair() for layer in layers),
        attention_layers=sum(isinstance(layer.attention, SoftmaxAttentionSpec) for layer in layers),
        expert_layers=sum(layer.mlp.expert_parameters > 0 for layer in layers),
        state_bytes=sum(layer.attention.recurrent_state_bytes() for layer in layers),
    )
