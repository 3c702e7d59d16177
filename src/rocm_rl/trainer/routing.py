"""Routing replay: each MoE layer sends a token to the experts that the engine chose for it."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from rocm_rl.config.shape import ModelShape
from rocm_rl.errors import RunError
from rocm_rl.trainer.microbatch import MicroBatch


def own_share(rows: Tensor, count: int, tp_rank: int) -> Tensor:
    """Under sequence parallelism a layer sees `count` of a rank's tokens, and without it all of them."""
    return rows.split(count)[tp_rank % (len(rows) // count)]


class _Layer:
    """Megatron's router asks this object for its top-k."""

    def __init__(self, replay: "Replay", index: int) -> None:
        self.replay, self.index, self.recomputed = replay, index, 0
        self.wanted: Tensor | None = None

    def get_replay_topk(
        self, scores: Tensor, topk: int, groups: Any, group_topk: Any, usual: Callable[..., Any]
    ) -> Any:
        values, chosen = usual(scores, topk, groups, group_topk)
        # A recomputation runs inside a backward pass, and those come in the order of the forward passes.
        again = torch._C._current_graph_task_id() >= 0
        table = self.replay.tables[self.recomputed if again else -1]
        self.recomputed, self.wanted = self.recomputed + again, None
        if table is None or self.index >= table.shape[1]:
            return values, chosen
        wanted = own_share(table[:, self.index], len(scores), self.replay.tp_rank).long()
        self.wanted = None if again else wanted
        chosen = torch.where(wanted < 0, chosen, wanted) if self.replay.enforced else chosen
        return scores.gather(1, chosen), chosen

    def count(self, router: Any, inputs: Any, outputs: tuple[Tensor, Tensor]) -> None:
        """From the map that the dispatcher will use, so it would see a replay that had no effect."""
        if self.wanted is not None:
            real, followed = self.wanted[:, 0] >= 0, outputs[1].gather(1, self.wanted.clamp(min=0)).all(1)
            self.replay.counts.append(torch.stack([(real & ~followed).sum(), real.sum()]))


class Replay:
    """It acts on samples that carry their experts. The engine records none for an MTP layer; the self-test does."""

    def __init__(self, policy: Any, shape: ModelShape) -> None:
        self.shape, self.tp_rank, self.enforced = shape, policy.pg_collection.tp.rank(), True
        self.tables: list[Tensor | None] = []  # of each micro-batch: [tokens, layers, top-k]
        self.counts: list[Tensor] = []
        self.layers = []
        by_index = {layer.layer_number - 1: layer for layer in policy.decoder.layers}
        if hasattr(policy, "mtp"):
            by_index[shape.layers] = policy.mtp.layers[0].transformer_layer
        for index, layer in by_index.items():
            if router := getattr(layer.mlp, "router", None):
                self.layers.append(_Layer(self, index))
                router.router_replay = self.layers[-1]
                router.register_forward_hook(self.layers[-1].count)

    def reset(self) -> None:
        self.tables, self.counts = [], []
        for layer in self.layers:
            layer.recomputed = 0

    def add(self, batch: MicroBatch) -> None:
        recorded = [sample.completion.experts for sample in batch.samples if sample.completion.experts is not None]
        if not (self.layers and self.shape.experts and recorded):
            self.tables.append(None)
            return
        top_k = self.shape.experts.num_experts_per_tok
        tokens = [len(sample.tokens) - 1 for sample in batch.samples]
        layers = len(recorded[0]) // (tokens[0] * top_k)
        covers_layers = layers - self.shape.layers in (0, self.shape.mtp_layers)
        if not covers_layers or [len(one) for one in recorded] != [count * layers * top_k for count in tokens]:
            raise RunError("The engine's record of routed experts does not cover every token and layer.")
        table = np.concatenate([*recorded, np.full(layers * top_k, -1, np.int16)]).reshape(-1, layers, top_k)
        self.tables.append(torch.from_numpy(table)[batch.token_numbers()].to(batch.layout.device))

    def mismatch(self, device: torch.device) -> float:
        """Collective. The share of the last pass's tokens and layers that went to other experts than the engine's."""
        totals = torch.stack([torch.zeros(2, dtype=torch.long, device=device), *self.counts]).sum(0)
        dist.all_reduce(totals)
        missed, seen = totals.tolist()
        if not seen:
            raise RunError("Routing replay is on, but the engine returned no experts.")
        return missed / seen
