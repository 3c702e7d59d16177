"""The driver's side of the actors: all trainer ranks as one, and all engines as one."""

import threading
from collections import deque
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from rocm_rl.cluster.actors import EngineActor, TrainerActor
from rocm_rl.errors import RunError, UsageError
from rocm_rl.plan.model import Run
from rocm_rl.rl.batching import schedule
from rocm_rl.rl.sample import Completion, Metrics, Sample, Sampling, Scores

SHARE = 0.4  # of a slot, so that a trainer rank and an engine fit on one


class Actor:
    def __init__(self, kind: type, name: str, run: Run, index: int, group: Any, slot: int, logs: Path, **options: Any):
        env = run.env | run.trainer_env if kind is TrainerActor else {}
        self.name, self.log = name, logs / f"{name.replace(' ', '-')}.log"
        self.handle = ray.remote(kind).options(
            num_cpus=SHARE,
            num_gpus=SHARE if run.placement.devices else 0,
            scheduling_strategy=PlacementGroupSchedulingStrategy(group, slot),
            runtime_env={"env_vars": env},  # C libraries read some variables once, as the process starts
            **options,
        ).remote(run, index, self.log)  # fmt: skip

    def result(self, call: Any) -> Any:
        try:
            return ray.get(call)
        except ray.exceptions.RayError as error:
            with self.log.open("a") as log:
                print(error, file=log)
            cause: Any = error
            while isinstance(cause, ray.exceptions.RayTaskError):
                cause = cause.cause
            if isinstance(cause, UsageError):
                raise UsageError(str(cause)) from None
            if isinstance(cause, ray.exceptions.RayActorError):
                raise RunError(f"The process of {self.name} died. See {self.log}") from None
            text = str(cause) if isinstance(cause, RunError) else f"{type(cause).__name__}: {cause}"
            raise RunError(f"{self.name}: {text.strip()[:1000]}\nSee {self.log}") from None


def as_finished(calls: dict[Any, Actor]) -> Iterator[tuple[Any, Any]]:
    """Each call with its result. The first failure is raised at once: its peers may wait for it for ever."""
    while calls:
        for call in ray.wait(list(calls), timeout=0.5)[0]:
            yield call, calls.pop(call).result(call)


class Actors:
    actors: list[Actor]

    def begin(self, method: str, *args: Any) -> dict[Any, Actor]:
        return {getattr(actor.handle, method).remote(*args): actor for actor in self.actors}

    def each(self, method: str, *args: Any) -> list[Any]:
        return self.finish(self.begin(method, *args))

    @staticmethod
    def finish(calls: dict[Any, Actor]) -> list[Any]:
        results = dict(as_finished(dict(calls)))
        return [results[call] for call in calls]

    def stop(self) -> None:
        for actor in self.actors:
            ray.kill(actor.handle)


def _in_order(parts: list[tuple[list[int], Scores]]) -> Scores:
    by_index = {
        index: score for indices, scores in parts if scores for index, score in zip(indices, scores, strict=True)
    }
    return [by_index[index] for index in range(len(by_index))]


class Trainers(Actors):
    def __init__(self, run: Run, group: Any, logs: Path) -> None:
        self.settings, slots = run.settings, run.placement.trainer
        self.actors = [Actor(TrainerActor, f"trainer {i}", run, i, group, slot, logs) for i, slot in enumerate(slots)]
        parallel = run.settings.parallel
        self.replicas = len(slots) // parallel.model_ranks
        # Megatron numbers ranks with TP fastest, then CP, DP and PP.
        width = parallel.tensor_model_parallel_size * parallel.context_parallel_size
        self.replica_of = [rank // width % self.replicas for rank in range(len(slots))]

    def _deal(self, method: str, samples: list[Sample], budget: int | None, *args: Any) -> list[tuple[list[int], Any]]:
        """The sample indices and the result of each rank."""
        plan = schedule([len(sample.tokens) for sample in samples], self.replicas, self.settings.batching, budget)
        hands = [ray.put([[samples[index] for index in batch] for batch in batches]) for batches in plan]
        pairs = list(zip(self.actors, self.replica_of, strict=True))
        calls = {actor.handle.call.remote("trainer", method, hands[replica], *args): actor for actor, replica in pairs}
        results = zip(self.replica_of, self.finish(calls), strict=True)
        return [([index for batch in plan[replica] for index in batch], result) for replica, result in results]

    def score(self, samples: list[Sample], reference: bool = False) -> Scores:
        batching = self.settings.batching
        budget = batching.ref_actor_config.get("max_tokens_per_gpu") if reference else None
        return _in_order(self._deal("score", samples, self._tokens(budget), reference))

    def step(self, samples: list[Sample]) -> tuple[Metrics, Scores]:
        results = self._deal("step", samples, self._tokens())
        metrics = next(metrics for _, (metrics, _) in results if metrics)
        return metrics, _in_order([(indices, scores) for indices, (_, scores) in results])

    def _tokens(self, per_gpu: int | None = None) -> int:
        return (
            per_gpu or self.settings.batching.max_tokens_per_gpu or 0
        ) * self.settings.parallel.context_parallel_size


class Engines(Actors):
    def __init__(self, run: Run, group: Any, logs: Path) -> None:
        self.concurrency = run.settings.engine.sglang_server_concurrency
        self.actors = [
            Actor(EngineActor, f"engine {i}", run, i, group, slots[0], logs, max_concurrency=self.concurrency + 1)
            for i, slots in enumerate(run.placement.engines)
        ]
        self.served = [0] * len(self.actors)
        self._generating = threading.Lock()

    def generate(
        self, requests: list[tuple[list[int], Sampling]], count: int
    ) -> Generator[tuple[int, list[Completion]], None, None]:
        """A group stays on one engine, which then computes its prompt once. Whoever has room takes the next."""
        waiting = deque(enumerate(requests))
        calls: dict[Any, Actor] = {}
        places: dict[Any, tuple[int, int]] = {}

        def send(engine: int) -> None:
            if waiting:
                index, (prompt, sampling) = waiting.popleft()
                call = self.actors[engine].handle.call.remote("generate", prompt, sampling, count)
                calls[call], places[call] = self.actors[engine], (index, engine)
                self.served[engine] += count

        with self._generating:
            for turn in range(max(1, self.concurrency // count) * len(self.actors)):
                send(turn % len(self.actors))
            try:
                for call, completions in as_finished(calls):
                    index, engine = places.pop(call)
                    send(engine)
                    yield index, completions
            except GeneratorExit:
                self._abort(list(calls))

    def _abort(self, running: list[Any]) -> None:
        """Again and again, since a request may still be on its way to the engine."""
        while running:
            self.each("call", "abort")
            running = ray.wait(running, num_returns=len(running), timeout=0.05)[1]

    def stop(self) -> None:
        """Ray must not shut down under a thread that still waits for a rollout."""
        super().stop()
        if self._generating.acquire(timeout=10):
            self._generating.release()
