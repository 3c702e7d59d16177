"""Run micro-batches through Megatron's pipeline schedule."""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor

from rocm_rl.trainer.microbatch import MicroBatch, TokenLayout
from rocm_rl.trainer.model.routing import RoutingReplay
from rocm_rl.trainer.record import MicroBatches

Result = TypeVar("Result")
# It takes a micro-batch, its final hidden states and the rotary table.
# It returns the loss, and a result for the caller.
LastStage = Callable[[MicroBatch, Tensor, Tensor | None], tuple[Tensor, Result]]


def _pad_to_multiple(batches: MicroBatches, multiple: int) -> MicroBatches:
    """Add micro-batches of the shortest sample, until their number is divisible by `multiple`.

    The interleaved schedule needs that. Their loss is multiplied by zero.
    """
    records = [record for batch in batches for record in batch]
    shortest = min(records, key=lambda record: len(record.tokens))
    num_missing = -len(batches) % multiple
    return batches + [[shortest]] * num_missing


class ForwardBackward:
    """Runs forward passes, and backward passes too unless gradients are disabled."""

    def __init__(self, layout: TokenLayout, routing: RoutingReplay) -> None:
        self.layout = layout
        self.routing = routing
        self.micro_batches_run = 0

    def run(
        self,
        chunks: list[Any],
        batches: MicroBatches,
        last_stage: LastStage[Result],
        replay_routing: bool = True,
    ) -> list[Result]:
        """Return the result of each micro-batch. Earlier pipeline stages return an empty list."""

        padded = batches
        if len(chunks) > 1:
            padded = _pad_to_multiple(batches, chunks[0].config.pipeline_model_parallel_size)

        def forward_step(numbers: Iterator[int], model: Any) -> tuple[Tensor, Any]:
            number = next(numbers)
            batch = MicroBatch(padded[number], self.layout)
            self.micro_batches_run += 1
            self.routing.start_micro_batch(number, batch if replay_routing else None)
            hidden, rotary = model(
                batch.input_ids, batch.positions, None, packed_seq_params=batch.packing
            )

            def loss_func(hidden: Tensor) -> tuple[Tensor, Tensor, Result]:
                loss, result = last_stage(batch, hidden, rotary)
                if number >= len(batches):
                    loss = loss * 0
                num_tokens = torch.tensor(0, dtype=torch.int)  # tokens carry their own weights
                return loss, num_tokens, result

            return hidden, loss_func

        self.routing.start_pass(len(batches))
        schedule = get_forward_backward_func()
        results = schedule(
            forward_step_func=forward_step,
            data_iterator=[iter(range(len(padded))) for _ in chunks],
            model=chunks,
            num_microbatches=len(padded),
            seq_length=1,  # with variable lengths, stages tell each other their shapes
            micro_batch_size=1,
            forward_only=not torch.is_grad_enabled(),
        )
        return results[: len(batches)]


def join_context_parallel(scores: list[Tensor], cp_group: dist.ProcessGroup) -> Tensor | None:
    """Join the micro-batches' [rows, response tokens] on the first context-parallel rank."""
    joined = torch.cat(scores, dim=1)
    dist.all_reduce(joined, group=cp_group)
    return joined if cp_group.rank() == 0 else None
