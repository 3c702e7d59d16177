"""Run a rollout function that calls the user's code, so that a failure costs only its episode."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import replace
from typing import Any, TypeVar, cast

import numpy as np

from rocm_rl.config.errors import RunError
from rocm_rl.config.settings import Settings
from rocm_rl.rollout.agents.admission import Admission
from rocm_rl.rollout.agents.audit import audit
from rocm_rl.rollout.agents.context import Context, EpisodeOver, StepTimer
from rocm_rl.rollout.agents.env import Step, checked_step
from rocm_rl.rollout.agents.last_turn import last_turn_by_mask
from rocm_rl.rollout.agents.ledger import Ledger
from rocm_rl.rollout.data.messages import CannotRender
from rocm_rl.rollout.failures import ErrorLog
from rocm_rl.rollout.sample import MAX_SAMPLES_PER_EPISODE, Ending, Episode, Sample
from rocm_rl.rollout.sampler import Sampler
from rocm_rl.rollout.user_function import UserCodeFailed, UserCodeTimedOut, as_user_failure

T = TypeVar("T")
# A rollout function whose result is not checked yet. It should be a sample, or a list of them.
UncheckedRollout = Callable[[Sample, Context], Awaitable[Any]]

CLEAN_UP_SECONDS = 3  # how long a cancelled episode is waited for. Its clean-up may go on after it
LEFT_OUT = (
    "Such episodes are not trained, score as wrong in an evaluation, and count in episode_failures."
)


class EpisodeRunner:
    """Wraps a rollout function with the limits on concurrency, the step timeout and the audit."""

    def __init__(
        self,
        settings: Settings,
        sampler: Sampler,
        errors: ErrorLog,
        shared_ledgers: Sequence[Ledger] = (),
    ) -> None:
        """`shared_ledgers` hold the turns of requests that did not name their episode."""
        self._settings = settings
        self._sampler = sampler
        self._errors = errors
        self._shared_ledgers = shared_ledgers
        # Evaluation has its own slots, since the paused episodes of a streaming loop keep theirs.
        self._training_slots = _episode_slots(settings)
        self._evaluation_slots = _episode_slots(settings)
        self._training_admission = Admission(sampler.kv_pools)
        self._evaluation_admission = Admission(sampler.kv_pools)

    async def run(
        self, function: UncheckedRollout, sample: Sample, context: Context
    ) -> list[Sample]:
        """Return the episode's audited samples, or one failed sample if the user's code failed."""
        episode = context.episode
        timeout = self._settings.episodes.step_timeout
        slots = self._evaluation_slots if sample.evaluation else self._training_slots
        admission = self._evaluation_admission if sample.evaluation else self._training_admission
        async with slots:
            context.max_turns = self._settings.episodes.max_turns
            sample.episode = episode
            sample.messages = list(sample.prompt) if isinstance(sample.prompt, list) else []
            try:
                with context.under_admission(admission):
                    work = function(sample, context)
                    returned = await with_step_timeout(work, context.step_timer, timeout)
                samples = _checked_samples(returned)
            except UserCodeTimedOut as failure:
                return self._fail(sample, episode, f"{failure} That is --step-timeout.", "timeout")
            except UserCodeFailed as failure:
                return self._fail(sample, episode, str(failure))
        return self.finish(sample, samples, episode, [context.ledger])

    def finish(
        self, initial: Sample, samples: list[Sample], episode: Episode, ledgers: list[Ledger]
    ) -> list[Sample]:
        """Audit an episode's samples and decode them. `initial` is the sample that began it."""
        for sample in samples:
            if sample.status == "failed":
                cause = sample.failure or "Your code marked the sample as failed."
                return self._fail(sample, episode, cause)

        samples = [sample for sample in samples if sample.response_length]
        if not samples:
            cause = "The episode ended before the model wrote a token."
            if episode.ended_by == "token_limit":
                cause += " Its prompt fills --rollout-max-context-len."
            return self._fail(initial, episode, cause)

        ledgers = [*self._shared_ledgers, *ledgers]  # of two equal turns, the later one counts
        for sample in samples:
            sample.episode = episode
            sample.group_index = initial.group_index
            sample.evaluation = initial.evaluation
            if sample.status == "pending":
                sample.status = "completed"
            self._decode(sample)
            episode.unsampled_tokens += audit(sample, ledgers, self._sampler.tokenizer.decode)
            if self._sampler.masks_older_tokens:
                sample.loss_mask[sample.weight_versions < sample.weight_versions.max()] = 0
        if not episode.turns:
            episode.turns = sum(map(_count_trained_runs, samples))
        return samples

    def _decode(self, sample: Sample) -> None:
        """Fill in the texts that the rollout function has left empty."""
        decode = self._sampler.decode
        sample.response = sample.response or decode(sample)
        is_from_context = sample.messages or sample.last_turn
        if sample.miles_sample is None and not is_from_context:
            sample.last_turn = last_turn_by_mask(sample, sample.loss_mask, decode)

    def _fail(
        self, sample: Sample, episode: Episode, cause: str, ending: Ending = "error"
    ) -> list[Sample]:
        self._errors.add("An episode", LEFT_OUT, cause)
        # Make copies, since code that hangs still holds the originals.
        failed = replace(sample, episode=replace(episode, ended_by=ending))
        failed.response = self._sampler.decode(failed)
        failed.mark_failed(cause)
        return [failed]


def custom_rollout(function: UncheckedRollout) -> UncheckedRollout:
    """Adapt --custom-rollout-path: the reward of its last sample counts like an environment's."""

    async def rollout(sample: Sample, context: Context) -> list[Sample]:
        returned = await _with_user_errors(function(sample, context))
        samples = _checked_samples(returned)
        step = checked_step(Step(reward=samples[-1].reward))
        context.episode.step_reward = step.reward
        return samples

    return rollout


async def with_step_timeout(work: Awaitable[T], timer: StepTimer, seconds: float) -> T:
    """Await the user's code, and raise `UserCodeFailed` if it fails.

    That is `UserCodeTimedOut` if the code runs for `seconds` without waiting for the job.
    """
    task = asyncio.ensure_future(_with_user_errors(work))
    started_at = time.monotonic()
    try:
        while not task.done():
            # The timer may be older than this task.
            elapsed = min(timer.elapsed(), time.monotonic() - started_at)
            if elapsed >= seconds:
                raise UserCodeTimedOut(
                    f"Your code went {seconds:g} s without asking for a turn or ending."
                )
            await asyncio.wait([task], timeout=seconds - elapsed)
    finally:
        if not task.done():
            task.cancel()
            await asyncio.wait([task], timeout=CLEAN_UP_SECONDS)
    if task.cancelled():
        raise UserCodeFailed("Your code let a CancelledError out.")
    return task.result()


async def _with_user_errors(work: Awaitable[T]) -> T:
    """Await a rollout function, and turn what it raises into `UserCodeFailed`."""
    try:
        return await work
    except CannotRender as error:
        raise UserCodeFailed(f"The episode's messages cannot be used: {error}.") from None
    except EpisodeOver as over:
        return cast(T, over.sample)
    except RunError:  # an error of the engines or the job ends the run
        raise
    except (Exception, SystemExit) as error:
        raise as_user_failure(error) from None


def _checked_samples(returned: Any) -> list[Sample]:
    samples = list(returned) if isinstance(returned, list | tuple) else [returned]
    if not samples or not all(isinstance(sample, Sample) for sample in samples):
        raise UserCodeFailed(
            f"A rollout function must return a Sample or a list of them, not {returned!r:.200}."
        )
    if len(samples) > MAX_SAMPLES_PER_EPISODE:
        raise UserCodeFailed(
            f"An episode may have {MAX_SAMPLES_PER_EPISODE:,} samples, "
            f"and this one has {len(samples):,}."
        )
    for sample in samples:
        if sample.response_length and sample.response_length >= len(sample.tokens):
            raise UserCodeFailed(
                "A sample's tokens must hold its prompt and then its whole response."
            )
    return samples


def _episode_slots(settings: Settings) -> AbstractAsyncContextManager[Any]:
    """Return what limits the number of episodes that run at once."""
    limit = settings.episodes.max_concurrent_episodes
    if not limit and settings.episodes.on_openenv:
        limit = 1
    if limit:
        return asyncio.Semaphore(limit)
    return contextlib.nullcontext()


def _count_trained_runs(sample: Sample) -> int:
    run_starts = np.diff(sample.loss_mask, prepend=0) > 0
    return int(run_starts.sum())
