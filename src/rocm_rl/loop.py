"""The RL loop. Synchronous is the case in which generation leads training by zero rounds."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from functools import partial

from rocm_rl.errors import EngineDied
from rocm_rl.phases import Phases, Rollout


def run_loop(phases: Phases) -> None:
    settings = phases.settings
    rounds = range(phases.inputs.first_rollout, settings.rollout.num_rollout)
    saves, evaluation = settings.checkpoints, settings.evaluation

    phases.push(version=rounds.start)
    if evaluation.eval_interval and not evaluation.skip_eval_before_train and rounds.start == 0:
        phases.surviving(partial(phases.evaluate, 0))
    with Rollouts(phases.generate, rounds, settings.loop.lead, phases.obey_termination) as rollouts:
        for i in rounds:
            last = i == rounds[-1]
            phases.start_round()
            phases.train(i, phases.surviving(partial(rollouts.take, i)))
            if saves.save and (last or _due(i, saves.save_interval)):
                phases.save(i)
            phases.obey_termination()
            if last or _due(i, settings.loop.update_weights_interval):
                rollouts.settle(i)
                phases.push(version=i + 1)
            if _due(i, evaluation.eval_interval):
                rollouts.settle(i)
                phases.surviving(partial(phases.evaluate, i))
            phases.end_round(i)
    phases.surviving(phases.finish)


def _due(rollout_id: int, interval: int | None) -> bool:
    return interval is not None and (rollout_id + 1) % interval == 0


class Rollouts:
    """Generates one rollout at a time, up to `lead` rounds ahead of the one in training."""

    def __init__(
        self, generate: Callable[[int], Rollout], rounds: range, lead: int, meanwhile: Callable[[], None]
    ) -> None:
        self.generate, self.rounds, self.lead, self.meanwhile = generate, rounds, lead, meanwhile
        self._worker = ThreadPoolExecutor(1)
        self._ordered: dict[int, Future[Rollout]] = {}

    def __enter__(self) -> "Rollouts":
        return self

    def __exit__(self, *error: object) -> None:
        self._worker.shutdown(wait=False, cancel_futures=True)

    def take(self, rollout_id: int) -> Rollout:
        for ahead in range(rollout_id, min(rollout_id + self.lead + 1, self.rounds.stop)):
            if ahead not in self._ordered:
                self._ordered[ahead] = self._worker.submit(self.generate, ahead)
        self._await(rollout_id)
        return self._ordered.pop(rollout_id).result()

    def _await(self, rollout_id: int) -> None:
        """When the engines have died under it, it and all later ones are dropped, to be ordered again."""
        while not wait([self._ordered[rollout_id]], 0.5).done:
            self.meanwhile()
        if isinstance(error := self._ordered[rollout_id].exception(), EngineDied):
            wait([self._ordered.pop(later) for later in list(self._ordered) if later >= rollout_id])
        if error:
            raise error

    def settle(self, trained: int) -> None:
        """Leave the engines idle. The running rollout ends; later ones are put off, to start on fresher weights."""
        for ahead in sorted(self._ordered, reverse=True):
            if ahead > trained + 1 and self._ordered[ahead].cancel():
                del self._ordered[ahead]
        with suppress(EngineDied):  # whatever next needs the engines replaces them
            for running in sorted(self._ordered):
                self._await(running)
