"""All trainer ranks as one."""

from typing import Any

import ray

from rocm_rl.cluster.actors import TrainerActor
from rocm_rl.cluster.calls import Actor, Actors, Site
from rocm_rl.rollout.sample import Gradients, Metrics, Sample, Scores
from rocm_rl.trainer.batching import schedule


def _in_order(parts: list[tuple[list[int], Scores]]) -> Scores:
    by_index = {
        index: score for indices, scores in parts if scores for index, score in zip(indices, scores, strict=True)
    }
    return [by_index[index] for index in range(len(by_index))]


class Trainers(Actors):
    def __init__(self, site: Site) -> None:
        run = site.run
        self.settings, slots = run.settings, run.placement.trainer
        self.actors = [
            Actor(TrainerActor, f"trainer {i}", site, i, slot, run.trainer_env) for i, slot in enumerate(slots)
        ]
        parallel = run.settings.parallel
        self.replicas = len(slots) // parallel.model_ranks
        # Megatron numbers ranks with TP fastest, then CP, DP and PP.
        width = parallel.tensor_model_parallel_size * parallel.context_parallel_size
        self.replica_of = [rank // width % self.replicas for rank in range(len(slots))]

    def _deal(
        self, method: str, samples: list[Sample], budget: int | None, *args: Any, part: str = "trainer"
    ) -> list[tuple[list[int], Any]]:
        """The sample indices and the result of each rank."""
        plan = schedule([len(sample.tokens) for sample in samples], self.replicas, self.settings.batching, budget)
        hands = [ray.put([[samples[index] for index in batch] for batch in batches]) for batches in plan]
        pairs = list(zip(self.actors, self.replica_of, strict=True))
        calls = {actor.handle.call.remote(part, method, hands[replica], *args): actor for actor, replica in pairs}
        results = zip(self.replica_of, self.finish(calls, method), strict=True)
        return [([index for batch in plan[replica] for index in batch], result) for replica, result in results]

    def score(self, samples: list[Sample], reference: bool = False) -> Scores:
        batching = self.settings.batching
        budget = batching.ref_actor_config.get("max_tokens_per_gpu") if reference else None
        return _in_order(self._deal("score", samples, self._tokens(budget), reference))

    def step(self, samples: list[Sample]) -> tuple[Metrics, Scores]:
        results = self._deal("step", samples, self._tokens())
        metrics = next(metrics for _, (metrics, _) in results if metrics)
        return metrics, _in_order([(indices, scores) for indices, (_, scores) in results])

    def gradients(self, samples: list[Sample]) -> Gradients:
        return self._deal("gradients", samples, self._tokens(), part="inspector")[0][1]

    def _tokens(self, per_gpu: int | None = None) -> int:
        return (
            per_gpu or self.settings.batching.max_tokens_per_gpu or 0
        ) * self.settings.parallel.context_parallel_size
