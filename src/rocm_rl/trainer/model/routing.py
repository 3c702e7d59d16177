"""Routing replay: make each MoE layer send a token to experts that were chosen earlier.

Under --use-rollout-routing-replay those are the engine's choices, which the samples carry. Under
--use-routing-replay they are those of the scoring pass before the step.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from rocm_rl.config.errors import RunError
from rocm_rl.models.shape import ModelShape
from rocm_rl.trainer.microbatch import MicroBatch
from rocm_rl.trainer.model.gpt import decoder_layers
from rocm_rl.trainer.record import TrainingRecord

# The experts that a scoring pass chose: (micro-batch, layer) -> [tokens, top-k].
RoutingRecord = dict[tuple[int, int], Tensor]


def sequence_parallel_slice(rows: Tensor, count: int, tp_rank: int) -> Tensor:
    """Return the `count` rows that a layer sees on this rank.

    Without sequence parallelism, those are all the rows.
    """
    num_slices = len(rows) // count
    return rows.split(count)[tp_rank % num_slices]


def _engine_routes(record: TrainingRecord, unknown_row: np.ndarray) -> np.ndarray:
    """Return the engine's experts for each token but the last.

    Masked tokens at the end, which no engine has read, get `unknown_row` and are routed as usual.
    """
    known = record.routed_experts
    if known is None:
        known = unknown_row[:0]
    num_missing = len(record.tokens) - 1 - len(known)
    misses_trained_token = num_missing > 0 and record.loss_mask[-num_missing:].any()
    if num_missing < 0 or misses_trained_token:
        raise RunError("The engine's record of routed experts does not cover every trained token.")
    return np.concatenate([known, unknown_row.repeat(num_missing, axis=0)])


class _LayerReplay:
    """The replay of one MoE layer. Megatron's router asks this object for its top-k."""

    def __init__(self, replay: "RoutingReplay", layer_index: int) -> None:
        self.replay = replay
        self.layer_index = layer_index
        self.num_recomputed = 0  # micro-batches, in this pass
        self._engine_experts: Tensor | None = None  # what `count_mismatches` compares with

    def get_replay_topk(
        self,
        scores: Tensor,
        topk: int,
        num_groups: Any,
        group_topk: Any,
        default_topk: Callable[..., Any],
    ) -> Any:
        """Return the scores and the indices of each token's experts."""
        replay = self.replay
        top_scores, experts = default_topk(scores, topk, num_groups, group_topk)
        # A recomputation runs inside a backward pass. Those run in the order of the forward passes.
        is_recomputation = torch._C._current_graph_task_id() >= 0
        if is_recomputation:
            micro_batch = self.num_recomputed
            self.num_recomputed += 1
        else:
            micro_batch = replay.micro_batch
        self._engine_experts = None
        if micro_batch >= replay.num_micro_batches:  # it only pads the pipeline
            return top_scores, experts

        key = (micro_batch, self.layer_index)
        if replay.new_record is not None:
            replay.new_record[key] = experts.to(torch.int16)
        if key in replay.active_record:
            experts = replay.active_record[key].long()
            return scores.gather(1, experts), experts

        routes = replay.engine_routes[micro_batch]
        if routes is None or self.layer_index >= routes.shape[1]:
            return top_scores, experts
        layer_routes = routes[:, self.layer_index]
        engine_experts = sequence_parallel_slice(layer_routes, len(scores), replay.tp_rank).long()
        if not is_recomputation:
            self._engine_experts = engine_experts
        if replay.enforced:
            experts = torch.where(engine_experts < 0, experts, engine_experts)
        return scores.gather(1, experts), experts

    def count_mismatches(self, router: Any, inputs: Any, outputs: tuple[Tensor, Tensor]) -> None:
        """Count the tokens that go to other experts than the engine's.

        This hook reads the map that the dispatcher will use, so it sees if a replay had no effect.
        """
        if self._engine_experts is None:
            return
        routing_map = outputs[1]
        is_known = self._engine_experts[:, 0] >= 0
        matches = routing_map.gather(1, self._engine_experts.clamp(min=0)).all(1)
        num_mismatched = (is_known & ~matches).sum()
        self.replay.mismatch_counts.append(torch.stack([num_mismatched, is_known.sum()]))


class RoutingReplay:
    """Replays routing in all MoE layers of a model. It does nothing for a dense model.

    The engine records no experts for an MTP layer, but the self-test does.
    """

    def __init__(self, chunks: list[Any], shape: ModelShape) -> None:
        self.tp_rank = chunks[0].pg_collection.tp.rank()
        self.enforced = True  # if not, the engine's routing is only compared with the trainer's
        self.num_micro_batches = 0  # of this pass, without padding
        self.micro_batch = 0  # the number of the one whose forward pass runs
        # For each micro-batch of this pass: [tokens, layers, top-k], with -1 where unknown.
        self.engine_routes: dict[int, Tensor | None] = {}
        self.mismatch_counts: list[Tensor] = []  # each is [mismatched, known]
        self.active_record: RoutingRecord = {}  # the one that this step replays
        self.new_record: RoutingRecord | None = None  # the one that this scoring pass writes
        # One for each step to come. A step has the same micro-batches as its scoring pass.
        self._pending_records: deque[RoutingRecord] = deque()

        layers = decoder_layers(chunks)
        if hasattr(chunks[-1], "mtp"):
            layers[shape.layers] = chunks[-1].mtp.layers[0].transformer_layer
        self._layer_replays = []
        for layer_index, layer in layers.items():
            router = getattr(layer.mlp, "router", None)
            if router:
                layer_replay = _LayerReplay(self, layer_index)
                router.router_replay = layer_replay
                router.register_forward_hook(layer_replay.count_mismatches)
                self._layer_replays.append(layer_replay)

    @contextmanager
    def recording(self, enabled: bool) -> Iterator[None]:
        """If `enabled`, record the routing of the pass inside for a later step."""
        self.new_record = {} if enabled else None
        yield
        if self.new_record is not None:
            self._pending_records.append(self.new_record)
        self.new_record = None

    @contextmanager
    def replaying_record(self) -> Iterator[None]:
        """Make the pass inside follow the oldest unused record, if there is one."""
        self.active_record = self._pending_records.popleft() if self._pending_records else {}
        yield
        self.active_record = {}

    def start_pass(self, num_micro_batches: int) -> None:
        self.num_micro_batches = num_micro_batches
        self.engine_routes = {}
        self.mismatch_counts = []
        for layer_replay in self._layer_replays:
            layer_replay.num_recomputed = 0

    def start_micro_batch(self, number: int, batch: MicroBatch | None) -> None:
        """Prepare the engine's routing for the next forward pass. With None, it is not replayed."""
        self.micro_batch = number
        if number in self.engine_routes:  # an earlier virtual stage has run it
            return
        routes = None
        if batch and self._layer_replays:
            routes = self._routes_of(batch)
        self.engine_routes[number] = routes

    def _routes_of(self, batch: MicroBatch) -> Tensor | None:
        recorded = [
            record.routed_experts for record in batch.records if record.routed_experts is not None
        ]
        if not recorded:
            return None
        _, num_layers, topk = recorded[0].shape
        unknown_row = np.full((1, num_layers, topk), -1, np.int16)
        rows = [_engine_routes(record, unknown_row) for record in batch.records]
        rows.append(unknown_row)  # padding has the token number -1, so it reads this row
        table = torch.from_numpy(np.concatenate(rows))
        return table[batch.token_numbers()].to(batch.layout.device)

    def mismatch(self, device: torch.device, earlier_counts: Sequence[Tensor] = ()) -> float:
        """Return the fraction of the last pass's routing that differed from the engine's.

        It counts each token once in each layer, and adds the `mismatch_counts` of earlier passes
        that it is given. This is collective.
        """
        zeros = torch.zeros(2, dtype=torch.long, device=device)
        totals = torch.stack([zeros, *earlier_counts, *self.mismatch_counts]).sum(0)
        dist.all_reduce(totals)
        num_mismatched, num_known = totals.tolist()
        if num_known == 0:
            raise RunError("Routing replay is on, but the engine returned no experts.")
        return num_mismatched / num_known
