"""The driver's pool of engines, which balances requests over them.

When an engine dies, its requests go to the others, or wait until it has been replaced. When one is
idle, it gets a share of a busy engine's long responses, as `moves.py` explains.
"""

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from rocm_rl.cluster.actors import ConcurrentActor
from rocm_rl.cluster.calls import Actor, ActorContext, ActorGroup, Call, as_ended
from rocm_rl.cluster.watchdog import Deadline
from rocm_rl.config.errors import EngineDied, RunError
from rocm_rl.engine.followers import Follower
from rocm_rl.engine.load import EngineLoad, SentBatch
from rocm_rl.engine.moves import MovePolicy, moves_responses
from rocm_rl.engine.protocol import Engine
from rocm_rl.rollout.completion import Affinity, Completion, Request
from rocm_rl.rollout.event_loop import EventLoop

NOT_SENT = Completion([], [], truncated=False, weight_version=-1, aborted="before it was sent")
ABORT_AGAIN_SECONDS = 0.05
BALANCE_EVERY_SECONDS = 0.1
SPARE_CALLS = 8  # an engine's actor accepts this many calls beside its requests


class EnginePool(ActorGroup[Engine]):
    """Presents all engines as one.

    The async methods run on the event loop, and the others in the training loop's thread.
    """

    def __init__(self, site: ActorContext, loop: EventLoop) -> None:
        self.site = site
        self.loop = loop
        self.concurrency = site.run.settings.engine.sglang_server_concurrency
        count = len(site.run.placement.engines)
        self.actors = [self._new_actor(index) for index in range(count)]
        self.followers = [self._new_followers(index) for index in range(count)]

        self.dead: dict[int, EngineDied] = {}
        self._awaiting_weights: set[int] = set()  # replacements, which get no request yet
        self._is_frozen = False
        self._abort_count = 0
        self._aborting = asyncio.Lock()

        # For each engine:
        self.served = [0] * count  # the responses that it has finished
        self._loads = [EngineLoad() for _ in range(count)]

        self.prefilled_tokens = 0
        self.moves_responses = moves_responses(site.run)
        self.moved = 0  # the responses that were sent to another engine
        self._move_policy = MovePolicy(site.run)
        self._balancing: asyncio.Task[None] | None = None

        # Batches wait for an engine in order, and only the first is woken when one has room.
        self._queue = asyncio.Lock()
        self._room_changed = asyncio.Event()
        self._waiting_batches = 0

        self._deadline = Deadline(site.watchdog, "generation")
        self._replies = 0
        self._replies_at_last_check = 0

    def _new_actor(self, index: int) -> Actor[Engine]:
        run = self.site.run
        return Actor(
            ConcurrentActor,
            name=f"{run.placement.engine_role} {index}",
            site=self.site,
            slot=run.placement.engines[index][0],
            env=run.engine.env[index],
            died=EngineDied,
            max_concurrency=self.concurrency + SPARE_CALLS,
        )

    def _new_followers(self, index: int) -> list[Actor[Follower]]:
        """Return an actor for each of an engine's nodes but the first."""
        run = self.site.run
        slots_by_node = run.placement.by_node(run.placement.engines[index])
        return [
            Actor(
                ConcurrentActor,
                name=f"{run.placement.engine_role} {index} part {node_rank}",
                site=self.site,
                slot=slots[0],
                env=run.engine.env[index],
                died=EngineDied,
            )
            for node_rank, slots in enumerate(slots_by_node[1:], start=1)
        ]

    def _kill(self, index: int) -> None:
        self.actors[index].kill()
        for follower in self.followers[index]:
            follower.kill()

    def stop(self) -> None:
        for index in range(len(self.actors)):
            self._kill(index)

    # Generation

    async def generate(self, requests: list[Request], affinity: Affinity) -> list[Completion]:
        """Send the requests to one engine as a batch, and to another if that one dies."""
        abort_count = self._abort_count
        while True:
            batch = await self._reserve_engine(requests, affinity, abort_count)
            if batch is None:
                return [NOT_SENT] * len(requests)
            self._start_balancing()
            # The engine stays busy even if the caller is cancelled, so the reply is still awaited.
            reply = asyncio.ensure_future(self._send(batch))
            completions = await asyncio.shield(reply)
            if completions is not None:
                break

        abort_reasons = [completion.aborted for completion in completions if completion.aborted]
        was_asked_to_abort = batch.is_interrupted or abort_count != self._abort_count
        if abort_reasons and not was_asked_to_abort:
            raise RunError(f"SGLang aborted a request: {abort_reasons[0]}")
        for request, completion in zip(requests, completions, strict=True):
            if completion.tokens:
                self.prefilled_tokens += len(request.tokens) - completion.cached_tokens
        self.served[batch.engine] += len(completions) - len(abort_reasons)
        if batch.is_interrupted:
            return await self._end_interruption(batch, completions)
        return completions

    async def _reserve_engine(
        self, requests: list[Request], affinity: Affinity, abort_count: int
    ) -> SentBatch | None:
        """Wait for an engine with room for the requests. Return None if an abort comes first."""
        self._waiting_batches += 1
        try:
            async with self._queue:
                while abort_count == self._abort_count:
                    engine = self._choose_engine(requests, affinity)
                    if engine is not None:
                        return self._assign(requests, affinity, engine)
                    self._room_changed.clear()
                    await self._room_changed.wait()
            return None
        finally:
            self._waiting_batches -= 1

    def _usable_loads(self) -> dict[int, EngineLoad]:
        """Return the load of each engine that may get requests."""
        unusable = {*self.dead, *self._awaiting_weights}
        return {engine: load for engine, load in enumerate(self._loads) if engine not in unusable}

    def _choose_engine(self, requests: list[Request], affinity: Affinity) -> int | None:
        """Return the engine that has the prefix cached, or else the least busy one with room."""
        with_room = []
        for engine, load in self._usable_loads().items():
            # An idle engine takes a batch of any size.
            if load.in_flight == 0 or load.in_flight + len(requests) <= self.concurrency:
                with_room.append(engine)

        is_moving = affinity.is_loose and all(map(self._move_policy.can_pay_back, requests))
        if affinity.engine in with_room and not is_moving:
            return affinity.engine

        def cost(engine: int) -> tuple[int, bool]:
            needs_prefill = engine != affinity.engine
            return self._loads[engine].in_flight, needs_prefill

        return min(with_room, key=cost, default=None)

    def _assign(self, requests: list[Request], affinity: Affinity, engine: int) -> SentBatch:
        if affinity.is_loose and engine != affinity.engine:
            self.moved += len(requests)
        affinity.engine = engine
        affinity.is_loose = False
        batch = SentBatch(engine, requests)
        self._loads[engine].add(batch)
        return batch

    async def _send(self, batch: SentBatch) -> list[Completion] | None:
        """Return the engine's completions, or None if it dies."""
        engine = batch.engine
        actor = self.actors[engine]
        try:
            # The actor awaits the coroutine, so the call's result is the completions.
            call: Call[Any] = actor.call(Engine.generate, batch.requests)
            return await call.awaited()
        except EngineDied as error:
            if actor is self.actors[engine]:  # it has not been replaced yet
                self.dead.setdefault(engine, error)
            return None
        finally:
            self._replies += 1
            self._loads[engine].remove(batch)
            self._room_changed.set()

    def _busy_actors(self, among: list[EngineLoad]) -> list[Actor[Engine]]:
        pairs = zip(self.actors, self._loads, strict=True)
        return [actor for actor, load in pairs if load.in_flight and load in among]

    # Moving responses

    async def _end_interruption(
        self, batch: SentBatch, completions: list[Completion]
    ) -> list[Completion]:
        """Wait for the last abort, which would hit whatever the caller sends to the engine next."""
        async with self._aborting:
            if not self._move_policy.is_old_enough(batch):
                return completions
            return [replace(completion, may_move=True) for completion in completions]

    def _start_balancing(self) -> None:
        self._raise_if_balancing_failed()
        is_running = self._balancing is not None and not self._balancing.done()
        if self.moves_responses and not is_running:
            self._balancing = asyncio.ensure_future(self._balance())

    def _raise_if_balancing_failed(self) -> None:
        task = self._balancing
        if task and task.done() and not task.cancelled():
            task.result()

    async def _balance(self) -> None:
        """Interrupt a busy engine whenever another is idle, until all are idle.

        Meanwhile `_queue` holds new requests back, so that the abort does not hit them. And
        `_aborting` holds the aborted ones back until the engine is empty, when its load is exact.
        """
        while any(load.in_flight for load in self._loads):
            await asyncio.sleep(BALANCE_EVERY_SECONDS)
            async with self._queue, self._aborting:
                donor = self._move_policy.choose_donor(list(self._usable_loads().values()))
                if donor and not self._waiting_batches:  # those would fill the idle engine
                    for batch in donor.batches:
                        batch.is_interrupted = True
                    await self._abort([donor])

    # Pausing

    async def abort_all(self) -> None:
        """Make every request return with the tokens that it has, and wait until all have."""
        self._abort_count += 1
        self._room_changed.set()
        async with self._aborting:  # so that no move's abort can reach an engine afterwards
            await self._abort(self._loads)

    async def _abort(self, loads: list[EngineLoad]) -> None:
        """Abort the requests of these engines, and wait until they are idle."""

        async def all_idle() -> None:
            for load in loads:
                await load.is_idle.wait()

        # One abort is not enough, because a request may still be on its way to the engine.
        while any(load.in_flight for load in loads):
            aborts = [actor.call(Engine.abort) for actor in self._busy_actors(among=loads)]
            for abort in aborts:
                with contextlib.suppress(EngineDied):  # the engine's requests report that
                    await abort.awaited()
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(all_idle(), ABORT_AGAIN_SECONDS)

    def freeze(self) -> None:
        """Pause the running requests in place until `thaw`. A second call reaches new engines."""
        self._set_frozen(True)
        self.run_on_living(Engine.freeze)

    def thaw(self) -> None:
        if self._is_frozen:
            self.run_on_living(Engine.thaw)
            self._deadline.restart()
            self._set_frozen(False)

    def _set_frozen(self, is_frozen: bool) -> None:
        self._is_frozen = is_frozen
        for load in self._loads:
            load.set_frozen(is_frozen)

    # Dead engines

    def find_dead(self) -> dict[int, EngineDied]:
        """Return the error of each dead engine, also of those that died while they were idle."""
        for call in as_ended(self.begin(Engine.require_alive)):
            try:
                call.result()
            except EngineDied as error:
                engine = self.actors.index(call.actor)
                self.dead.setdefault(engine, error)
        return dict(self.dead)

    def run_on_living(self, method: Callable[[Engine], None]) -> None:
        dead = self.find_dead()
        living = [actor for engine, actor in enumerate(self.actors) if engine not in dead]
        self.wait([actor.call(method) for actor in living])

    def replace(self, index: int) -> None:
        """Give a dead engine a new actor, which gets no request until `admit_replaced`."""
        self._awaiting_weights.add(index)
        self._kill(index)
        self.actors[index] = self._new_actor(index)
        self.followers[index] = self._new_followers(index)
        del self.dead[index]

    def admit_replaced(self) -> None:
        """Send requests to the new engines too. Call it once they have the current weights."""
        self._awaiting_weights = set()
        self.loop.call_soon(self._room_changed.set)

    # Monitoring

    def require_progress(self) -> None:
        """Raise if requests are waiting and every engine is dead, or if the engines hang."""
        if self._waiting_batches and len(self.dead) == len(self.actors):
            raise next(iter(self.dead.values()))
        self._raise_if_balancing_failed()

        busy_names = [actor.name for actor in self._busy_actors(among=self._loads)]
        has_new_reply = self._replies != self._replies_at_last_check
        if not busy_names or self._is_frozen or has_new_reply:
            self._replies_at_last_check = self._replies
            self._deadline.restart()
        else:
            self._deadline.check(busy_names)

    def kv_pools(self) -> list[int]:
        """Return the tokens of each engine's KV pool, or nothing if episodes are not admitted."""
        if not self.site.run.settings.admits_episodes:
            return []
        pools = self.run(Engine.kv_pool_tokens)
        return pools if all(pools) else []

    def idle_seconds(self) -> float:
        """Return the time so far in which an average engine had no request, or was frozen."""
        total = sum(load.idle_seconds() for load in self._loads)
        return total / max(1, len(self.actors))
