"""Simulated engines for the real pool and sampler, on a clock that skips all waiting.

An engine batches as SGLang does. It admits requests while its KV pool has room, and puts the newest
back in the queue when the pool is full. Its speed is a `StepTimes`.
"""

import asyncio
import selectors
from collections import deque
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

from rocm_rl.engine.pool import EnginePool
from rocm_rl.plan.forecast.decode import StepTimes
from rocm_rl.plan.model import Run
from rocm_rl.rollout.completion import Affinity, Completion, Request
from rocm_rl.rollout.event_loop import cancel
from rocm_rl.rollout.sample import Sample
from rocm_rl.rollout.sampler import Sampler

STOP = 0
MAX_STEPS_AT_ONCE = 16  # an engine notices new requests and aborts after at most so many steps
ADMITTED_SHARE = 0.9  # of the KV pool. The rest lets the running requests grow


class _SkippingSelector(selectors.DefaultSelector):
    """Advances a clock where the event loop would sleep."""

    now = 0.0

    def select(self, timeout: float | None = None) -> list[Any]:
        if timeout is None:
            raise RuntimeError("Deadlock: every task waits for another.")
        self.now += timeout
        return []


class SimulatedTimeLoop(asyncio.SelectorEventLoop):
    def __init__(self) -> None:
        self._clock = _SkippingSelector()
        super().__init__(self._clock)

    def time(self) -> float:
        return self._clock.now


class Workload:
    """The length of each response, by prompt.

    Every token of a prompt is its number, negated. Every token of a response but the last is the
    response's number, so any engine can continue it.
    """

    def __init__(self, lengths: list[list[int]], prompt_tokens: int) -> None:
        self.prompt_tokens = prompt_tokens
        self.length_of: dict[int, int] = {}
        self._not_begun: dict[int, deque[int]] = {}
        self.groups: list[list[Sample]] = []
        for prompt, group_lengths in enumerate(lengths, 1):
            numbered = dict(enumerate(group_lengths, len(self.length_of) + 1))
            self.length_of |= numbered
            self._not_begun[-prompt] = deque(numbered)
            self.groups.append([Sample(tokens=[-prompt] * prompt_tokens) for _ in numbered])

    def response_of(self, tokens: list[int]) -> int:
        """Return the response that these tokens belong to. A bare prompt begins its next one."""
        if len(tokens) > self.prompt_tokens:
            return tokens[-1]
        return self._not_begun[tokens[0]].popleft()


@dataclass(eq=False)
class _Job:
    """One request inside an engine."""

    request: Request
    done: "asyncio.Future[Completion]" = field(default_factory=asyncio.Future)
    response: int = 0  # known once it has been admitted
    generated: int = 0

    @property
    def context(self) -> int:
        return len(self.request.tokens) + self.generated


class SimulatedEngine:
    """Has the `generate` and `abort` of an engine."""

    def __init__(
        self, workload: Workload, times: StepTimes, kv_tokens: int, caches_prefixes: bool
    ) -> None:
        self.workload = workload
        self.times = times
        self.kv_tokens = kv_tokens
        self.caches_prefixes = caches_prefixes
        self.prefilled_tokens = 0
        self.abort_calls = 0
        self.interruptions = 0  # one can take several calls
        self._waiting: deque[_Job] = deque()
        self._running: list[_Job] = []
        self._cached: dict[int, int] = {}  # the cached tokens of each prompt and response
        self._must_abort = False
        self._scheduler: asyncio.Future[None] | None = None

    async def generate(self, requests: list[Request]) -> list[Completion]:
        jobs = [_Job(request) for request in requests]
        self._waiting += jobs
        if self._scheduler is None or self._scheduler.done():
            self._must_abort = False
            self._scheduler = asyncio.ensure_future(self._schedule())
        return await asyncio.gather(*(job.done for job in jobs))

    async def abort(self) -> None:
        self.abort_calls += 1
        self._must_abort = True

    async def _schedule(self) -> None:
        while self._waiting or self._running:
            if self._must_abort:
                self.interruptions += 1
                for job in [*self._running, *self._waiting]:
                    self._reply(job, aborted="on request")
                self._running.clear()
                self._waiting.clear()
                return
            await self._prefill()
            await self._decode()
            self._retract()

    def _used_tokens(self) -> int:
        return sum(job.context for job in self._running)

    async def _prefill(self) -> None:
        """Admit the waiting requests that fit, and compute what is not cached of them."""
        seconds = 0.0
        room = ADMITTED_SHARE * self.kv_tokens - self._used_tokens()
        while self._waiting and (self._waiting[0].context <= room or not self._running):
            job = self._waiting.popleft()
            job.response = job.response or self.workload.response_of(job.request.tokens)
            prompt = job.request.tokens[0]
            cached = self._cached.get(job.response) or self._cached.get(prompt, 0)
            seconds = seconds or self.times.prefill_pass
            seconds += (job.context - cached) * self.times.per_prefilled_token
            self.prefilled_tokens += job.context - cached
            if self.caches_prefixes:
                self._cached[prompt] = self.workload.prompt_tokens
            self._running.append(job)
            room -= job.context
        await asyncio.sleep(seconds)

    def _steps_to_stop(self, job: _Job) -> int:
        full_length = self.workload.prompt_tokens + self.workload.length_of[job.response]
        return full_length - job.context

    def _steps_left(self, job: _Job) -> int:
        return min(self._steps_to_stop(job), job.request.sampling.max_new_tokens - job.generated)

    async def _decode(self) -> None:
        steps = min(MAX_STEPS_AT_ONCE, *map(self._steps_left, self._running))
        mean_contexts = [job.context + steps / 2 for job in self._running]
        await asyncio.sleep(steps * self.times.decode_step(mean_contexts))
        for job in list(self._running):
            job.generated += steps
            if self._steps_left(job) == 0:
                self._running.remove(job)
                self._reply(job)

    def _retract(self) -> None:
        """Put the newest requests back in the queue, without their KV cache, until the rest fit."""
        while self._used_tokens() > self.kv_tokens and len(self._running) > 1:
            job = self._running.pop()
            self._cached.pop(job.response, None)
            self._waiting.appendleft(job)

    def _reply(self, job: _Job, aborted: str | None = None) -> None:
        tokens = [job.response] * job.generated
        has_stopped = bool(tokens) and self._steps_to_stop(job) == 0
        if has_stopped:
            tokens[-1] = STOP
        if self.caches_prefixes and job in self._running:
            self._cached[job.response] = job.context
        is_truncated = not (has_stopped or aborted)
        log_probs = [-1.0] * len(tokens)
        job.done.set_result(Completion(tokens, log_probs, is_truncated, 0, aborted=aborted))


class EvictingEngine(SimulatedEngine):
    """Keeps finished turns cached, and evicts the least recently used when its pool is full.

    No two responses may share a prompt.
    """

    def _reply(self, job: _Job, aborted: str | None = None) -> None:
        super()._reply(job, aborted)
        self._cached.pop(job.request.tokens[0], None)
        self._cached.pop(job.response, None)  # the dictionary's order is that of the last uses
        self._cached[job.response] = job.context

    async def _decode(self) -> None:
        await super()._decode()
        running = {job.response for job in self._running}
        idle = [response for response in self._cached if response > 0 and response not in running]
        excess = self._used_tokens() + sum(map(self._cached.__getitem__, idle)) - self.kv_tokens
        for response in idle:
            if excess <= 0:
                return
            excess -= self._cached.pop(response)


class _SimulatedActor:
    """Calls its engine as `cluster.calls.Actor` does."""

    def __init__(self, name: str, engine: SimulatedEngine) -> None:
        self.name = name
        self.engine = engine

    def call(self, method: Any, *args: Any) -> Any:
        task = asyncio.ensure_future(getattr(self.engine, method.__name__)(*args))
        return SimpleNamespace(awaited=lambda: task)


class SimulatedPool(EnginePool):
    """The product's pool, with simulated engines in place of Ray's actors."""

    def __init__(self, run: Run, engines: list[SimulatedEngine]) -> None:
        self.engines = engines
        super().__init__(SimpleNamespace(run=run, watchdog=None), loop=None)

    def _new_actor(self, index: int) -> Any:
        return _SimulatedActor(f"engine {index}", self.engines[index])


def sampler_of(run: Run, pool: SimulatedPool) -> Sampler:
    tokenizer = SimpleNamespace(decode=lambda tokens: "text")
    return Sampler(run.settings, run.shape, tokenizer, (STOP,), pool)


async def generate_groups(sampler: Sampler, groups: list[list[Sample]]) -> float:
    """Start the groups in their order, and return the seconds until all have ended."""
    loop = asyncio.get_running_loop()
    started = loop.time()
    await asyncio.gather(*(sampler.write(group, sampler.training, Affinity()) for group in groups))
    return loop.time() - started


def simulate(work: Any) -> Any:
    """Run a coroutine in simulated time, and return its result."""
    loop = SimulatedTimeLoop()
    try:
        return loop.run_until_complete(work)
    finally:
        loop.run_until_complete(cancel(asyncio.all_tasks(loop)))
        loop.close()
