"""The driver's handle on all trainer ranks. It splits samples among them, and joins the results."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import ray

from rocm_rl.cluster.actors import OrderedActor
from rocm_rl.cluster.calls import Actor, ActorContext, ActorGroup, Call
from rocm_rl.config.errors import RankDied, StepRefused
from rocm_rl.rollout.sample import Metrics, Sample
from rocm_rl.trainer.batching import schedule_samples
from rocm_rl.trainer.protocol import Gradients, RoleName
from rocm_rl.trainer.record import Scores, records_of
from rocm_rl.trainer.worker import TrainerWorker

Result = TypeVar("Result")


def _in_sample_order(
    indices_by_rank: list[list[int]], scores_by_rank: list[list[Result]]
) -> list[Result]:
    """Join the ranks' scores. Only one rank of each data-parallel replica has any."""
    by_index: dict[int, Result] = {}
    for indices, scores in zip(indices_by_rank, scores_by_rank, strict=True):
        if scores:
            by_index.update(zip(indices, scores, strict=True))
    return [by_index[index] for index in range(len(by_index))]


class TrainerGroup(ActorGroup[TrainerWorker]):
    """All trainer ranks, called as one."""

    def __init__(self, site: ActorContext) -> None:
        run = site.run
        self.settings = run.settings
        self.healthy = True  # no call has failed or been interrupted
        self.actors = [
            Actor(OrderedActor, f"trainer {rank}", site, slot, run.trainer_env, RankDied)
            for rank, slot in enumerate(run.placement.trainer)
        ]
        self._creation_calls = [
            actor.create(TrainerWorker, run, rank) for rank, actor in enumerate(self.actors)
        ]

        parallel = run.settings.parallel
        batching = run.settings.batching
        self.dp_size = len(self.actors) // parallel.model_ranks
        # The number of samples in a pass must be a multiple of this.
        self.sample_multiple = self.dp_size
        if not batching.use_dynamic_batch_size:
            self.sample_multiple *= batching.micro_batch_size
        # Megatron numbers ranks with TP fastest, then CP, DP and PP.
        tp_cp_size = parallel.tensor_model_parallel_size * parallel.context_parallel_size
        self._dp_ranks = [(rank // tp_cp_size) % self.dp_size for rank in range(len(self.actors))]

    def wait(self, calls: Sequence[Call[Result]]) -> list[Result]:
        try:
            return super().wait(calls)
        except StepRefused:
            raise  # all ranks refuse a step together, so they can still be called
        except BaseException:
            self.healthy = False
            raise

    def join(self) -> None:
        """Wait for the ranks to start, and connect them to each other."""
        if not self.actors:
            return
        self.wait(self._creation_calls)
        address, port = self.run(TrainerWorker.open_rendezvous)[0]
        self.run(TrainerWorker.join, address, port)

    def begin_build(self, weights: Path, teacher: Path | None) -> list[Call[None]]:
        """Start to build the models on every rank, and return the calls to wait for."""
        return self.begin(TrainerWorker.build, weights, teacher)

    def save(
        self, folder: Path, manifest_fields: dict[str, Any], archive: bool, files: dict[str, bytes]
    ) -> None:
        """Save a checkpoint. Only rank 0 gets `files`, and writes them."""
        calls = []
        for rank, actor in enumerate(self.actors):
            rank_files = files if rank == 0 else {}
            calls.append(
                actor.call(TrainerWorker.save, folder, manifest_fields, archive, rank_files)
            )
        self.wait(calls)

    def score(
        self, samples: list[Sample], role: RoleName = "actor", before_step: bool = False
    ) -> Scores:
        """Return the log-probs and entropy of each response.

        `before_step` promises that a step on the same samples will follow.
        """
        if role == "actor" and not before_step:
            # These may be any samples, so a step's split by `forward_only` does not apply.
            samples = [replace(sample, forward_only=False) for sample in samples]
        max_tokens_per_gpu = None
        if role == "reference":
            max_tokens_per_gpu = self.settings.batching.ref_actor_config.get("max_tokens_per_gpu")
        indices, scores = self._scatter(
            samples,
            lambda actor, batches: actor.call(TrainerWorker.score, batches, role, before_step),
            max_tokens_per_gpu,
        )
        return _in_sample_order(indices, scores)

    def accumulate(self, samples: list[Sample]) -> Scores:
        """Add the samples' gradients to the next step, and return the forward pass's scores."""
        indices, scores = self._scatter(
            samples, lambda actor, batches: actor.call(TrainerWorker.accumulate, batches)
        )
        return _in_sample_order(indices, scores)

    def step(self, samples: list[Sample], accumulated_scale: float = 1.0) -> tuple[Metrics, Scores]:
        """Run one optimizer step. Samples without old log-probs use the step's own as those."""
        indices, results = self._scatter(
            samples,
            lambda actor, batches: actor.call(TrainerWorker.step, batches, accumulated_scale),
        )
        metrics = next(rank_metrics for rank_metrics, _ in results if rank_metrics)
        scores = [rank_scores for _, rank_scores in results]
        return metrics, _in_sample_order(indices, scores)

    def gradients(self, samples: list[Sample]) -> Gradients:
        """Return the gradients of one backward pass. No weight changes."""
        _, results = self._scatter(
            samples, lambda actor, batches: actor.call(TrainerWorker.gradients, batches)
        )
        gradients = results[0]
        assert gradients
        return gradients

    def values(self, samples: list[Sample]) -> list[np.ndarray]:
        """Return the critic's value of each response token."""
        indices, values = self._scatter(
            samples, lambda actor, batches: actor.call(TrainerWorker.values, batches)
        )
        return _in_sample_order(indices, values)

    def step_critic(self, samples: list[Sample]) -> Metrics:
        """Run one optimizer step of the critic."""
        _, results = self._scatter(
            samples, lambda actor, batches: actor.call(TrainerWorker.step_critic, batches)
        )
        return next(metrics for metrics in results if metrics)

    def critic_gradients(self, samples: list[Sample], adapter: Path | None) -> Gradients:
        """Return the gradients of one backward pass of the critic."""
        _, results = self._scatter(
            samples,
            lambda actor, batches: actor.call(TrainerWorker.critic_gradients, batches, adapter),
        )
        gradients = results[0]
        assert gradients
        return gradients

    def _scatter(
        self,
        samples: list[Sample],
        call: Callable[[Actor[TrainerWorker], Any], Call[Result]],
        max_tokens_per_gpu: int | None = None,
    ) -> tuple[list[list[int]], list[Result]]:
        """Call each rank with the micro-batches of its data-parallel replica.

        Return the indices of the samples that each rank got, and each rank's result.
        """
        batching = self.settings.batching
        max_tokens_per_gpu = max_tokens_per_gpu or batching.max_tokens_per_gpu or 0
        token_budget = max_tokens_per_gpu * self.settings.parallel.context_parallel_size
        schedule = schedule_samples(samples, self.dp_size, batching, token_budget)
        batch_refs = [ray.put(records_of(samples, batches)) for batches in schedule]

        calls = []
        indices = []
        for actor, dp_rank in zip(self.actors, self._dp_ranks, strict=True):
            calls.append(call(actor, batch_refs[dp_rank]))
            indices.append([index for batch in schedule[dp_rank] for index in batch])
        return indices, self.wait(calls)
