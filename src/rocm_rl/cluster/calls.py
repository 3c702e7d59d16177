"""The driver's side of an actor: starting it, and waiting for calls under the watchdog."""

import os
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from rocm_rl.cluster.watchdog import Watchdog
from rocm_rl.errors import EngineDied, RankDied, RunError, UsageError
from rocm_rl.plan.model import Run

SHARE = 0.4  # of a slot, so that a trainer rank and an engine fit on one
Calls = dict[Any, "Actor"]


@dataclass(frozen=True)
class Site:
    """What all the actors of a launch have in common."""

    run: Run
    group: Any  # Ray's placement group, with a bundle for each node
    logs: Path
    watchdog: Watchdog


class Actor:
    def __init__(self, kind: type, name: str, site: Site, index: int, slot: int, env: dict[str, str], **options: Any):
        self.name, self.log, self.watchdog = name, site.logs / f"{name.replace(' ', '-')}.log", site.watchdog
        site.watchdog.logs[name] = self.log
        inherited = {"PYTHONPATH": os.environ["PYTHONPATH"]} if "PYTHONPATH" in os.environ else {}
        placement = site.run.placement
        gpu_share = SHARE * len(placement.gpus) / placement.per_node
        self.handle = ray.remote(kind).options(
            num_cpus=SHARE,
            num_gpus=gpu_share,
            scheduling_strategy=PlacementGroupSchedulingStrategy(site.group, placement.node_of(slot)),
            runtime_env={"env_vars": inherited | site.run.env | env},  # C libraries read theirs as the process starts
            **options,
        ).remote(site.run, index, self.log)  # fmt: skip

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
            # A rank also fails when the engine that it pushes to dies. Its peers then wait in a collective.
            died = EngineDied if self.name.startswith("engine") else RankDied
            if isinstance(cause, ray.exceptions.RayActorError):
                who = self.name if cause is error else f"an engine that {self.name} pushed to"
                raise died(f"The process of {who} died. See {self.log}") from None
            text = str(cause) if isinstance(cause, RunError) else f"{type(cause).__name__}: {cause}"
            kind = died if isinstance(cause, EngineDied) else RunError
            raise kind(f"{self.name}: {text.strip()[:1000]}\nSee {self.log}") from None


def ready(calls: Calls, phase: str) -> Iterator[Any]:
    """Each call as it ends, until `calls` is empty. The caller takes it out, and may put others in."""
    moved = looked = time.monotonic()
    marks = None
    while calls:
        if ended := ray.wait(list(calls), timeout=0.5)[0]:
            yield ended[0]
            moved = time.monotonic()
        elif time.monotonic() > looked + 1:
            names, watchdog = sorted({actor.name for actor in calls.values()}), next(iter(calls.values())).watchdog
            looked, before, marks = time.monotonic(), marks, watchdog.marks(names)
            moved = looked if before is not None and marks != before else moved
            if looked > moved + watchdog.seconds:
                raise watchdog.stalled(phase, names)


def as_finished(calls: Calls, phase: str) -> Iterator[tuple[Any, Any]]:
    """Each call with its result. The first failure is raised at once: its peers may wait for it for ever."""
    for call in ready(calls, phase):
        try:
            result = calls.pop(call).result(call)
        except RunError as error:
            if type(error) is RunError and calls:  # its cause may be the death of a peer, which Ray reports later
                for other in ray.wait(list(calls), num_returns=len(calls), timeout=3)[0]:
                    try:
                        calls[other].result(other)
                    except RunError as peers:
                        error = peers if isinstance(peers, RankDied) else error
            raise error from None
        yield call, result


class Actors:
    actors: list[Actor]

    def begin(self, method: str, *args: Any) -> Calls:
        return {getattr(actor.handle, method).remote(*args): actor for actor in self.actors}

    def each(self, method: str, *args: Any) -> list[Any]:
        phase = [word for word in (method, *args[:2]) if isinstance(word, str)][-1] if method == "call" else method
        return self.finish(self.begin(method, *args), phase)

    @staticmethod
    def finish(calls: Calls, phase: str) -> list[Any]:
        results = dict(as_finished(dict(calls), phase))
        return [results[call] for call in calls]

    def stop(self) -> None:
        for actor in self.actors:
            ray.kill(actor.handle)
