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
        if table is None:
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
    """It acts on samples that carry their experts. An MTP layer routes for itself."""

    def __init__(self, policy: Any, shape: ModelShape) -> None:
        self.shape, self.tp_rank, self.enforced = shape, policy.pg_collection.tp.rank(), True
        self.tables: list[Tensor | None] = []  # of each micro-batch: [tokens, layers, top-k]
        self.counts: list[Tensor] = []
        self.layers = []
        for layer in policy.decoder.layers:
            if router := getattr(layer.mlp, "router", None):
                self.layers.append(_Layer(self, layer.layer_number - 1))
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
        form = self.shape.layers, self.shape.experts.num_experts_per_tok
        if [len(one) for one in recorded] != [(len(sample.tokens) - 1) * form[0] * form[1] for sample in batch.samples]:
            raise RunError("The engine's record of routed experts does not cover every token and layer.")
        table = np.concatenate([*recorded, np.full(form[0] * form[1], -1, np.int16)]).reshape(-1, *form)
        self.tables.append(torch.from_numpy(table)[batch.token_numbers()].to(batch.layout.device))

    def mismatch(self, device: torch.device) -> float:
        """Collective. The share of the last pass's tokens and layers that went to other experts than the engine's."""
        totals = torch.stack([torch.zeros(2, dtype=torch.long, device=device), *self.counts]).sum(0)
        dist.all_reduce(totals)
        missed, seen = totals.tolist()
        if not seen:
            raise RunError("Routing replay is on, but the engine returned no experts.")
        return missed / seen
