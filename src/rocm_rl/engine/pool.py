"""All engines as one. The prompts of one that dies go to the others, or wait until it has been replaced."""

import threading
from collections import deque
from collections.abc import Generator
from typing import Any

import ray

from rocm_rl.cluster.actors import EngineActor
from rocm_rl.cluster.calls import Actor, Actors, Calls, Site, ready
from rocm_rl.errors import EngineDied
from rocm_rl.rollout.sample import Completion, Sampling

Requests = list[tuple[list[int], Sampling]]


class Engines(Actors):
    def __init__(self, site: Site) -> None:
        self.site, self.concurrency = site, site.run.settings.engine.sglang_server_concurrency
        self.actors = [self._new(index) for index in range(len(site.run.placement.engines))]
        self.served = [0] * len(self.actors)
        self.dead: dict[int, EngineDied] = {}
        self._cut_short: tuple[Requests, dict[int, list[Completion]]] = [], {}  # by the death of the last engine
        self._generating = threading.Lock()

    def _new(self, index: int) -> Actor:
        slot, env = self.site.run.placement.engines[index][0], self.site.run.engine.env[index]
        return Actor(EngineActor, f"engine {index}", self.site, index, slot, env, max_concurrency=self.concurrency + 1)

    def find_dead(self) -> dict[int, EngineDied]:
        """Also those that died while idle."""
        calls = self.begin("call", "require_alive")
        for call in ready(calls, "a check of the engines"):
            try:
                (actor := calls.pop(call)).result(call)
            except EngineDied as error:
                self.dead.setdefault(self.actors.index(actor), error)
        return self.dead

    def replace(self, index: int) -> None:
        ray.kill(self.actors[index].handle)
        self.actors[index] = self._new(index)
        del self.dead[index]

    def generate(self, requests: Requests, count: int) -> Generator[tuple[int, list[Completion]], None, None]:
        """A group stays on one engine, which then computes its prompt once. Whoever has room takes the next."""
        calls: Calls = {}
        places: dict[Any, tuple[int, int]] = {}

        def fill() -> None:
            load = {engine: 0 for engine in range(len(self.actors)) if engine not in self.dead}
            for _, engine in places.values():
                load[engine] = load.get(engine, self.concurrency) + 1
            while waiting and load and min(load.values()) < max(1, self.concurrency // count):
                index, engine = waiting.popleft(), min(load, key=load.__getitem__)
                call = self.actors[engine].handle.call.remote("generate", *requests[index], count)
                calls[call], places[call], load[engine] = self.actors[engine], (index, engine), load[engine] + 1

        with self._generating:
            done: dict[int, list[Completion]] = {}
            if self._cut_short[0] == requests:
                done, self._cut_short = self._cut_short[1], ([], {})
            waiting = deque(index for index in range(len(requests)) if index not in done)
            fill()
            try:
                yield from list(done.items())
                for call in ready(calls, "generation"):
                    index, engine = places.pop(call)
                    try:
                        done[index] = calls.pop(call).result(call)
                    except EngineDied as error:
                        self.dead.setdefault(engine, error)
                        waiting.appendleft(index)
                    fill()
                    if index in done:
                        self.served[engine] += count
                        yield index, done[index]
            except GeneratorExit:
                self._abort(calls)
                return
            if waiting:
                self._cut_short = (requests, done) if done else self._cut_short
                raise next(iter(self.dead.values()))

    def _abort(self, running: Calls) -> None:
        """Again and again, since a request may still be on its way to the engine."""
        while running:
            aborts = {actor.handle.call.remote("abort"): actor for actor in set(running.values())}
            for call in ready(aborts, "an abort"):
                del aborts[call]
            for call in ray.wait(list(running), num_returns=len(running), timeout=0.05)[0]:
                del running[call]

    def stop(self) -> None:
        """Ray must not shut down under a thread that still waits for a rollout."""
        super().stop()
        if self._generating.acquire(timeout=10):
            self._generating.release()
