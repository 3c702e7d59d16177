"""Evaluate on the engines of --eval-num-gpus, while training goes on.

    trainer       | rollout 1 | send | rollout 2 | rollout 3 | wait | send | rollout 4
    eval engines              | load |  evaluate version 1          | load | evaluate version 3

The engines get no weights while they evaluate, so a score belongs to exactly one version.
"""

from concurrent.futures import Future
from dataclasses import dataclass

from rocm_rl.config.errors import EngineDied
from rocm_rl.rollout.sample import Group, Metrics, flatten
from rocm_rl.run.evaluation import Evaluator
from rocm_rl.run.launch.services import Services
from rocm_rl.run.report.recorder import Recorder
from rocm_rl.run.report.signals import StopRequest

GroupsBySet = dict[str, list[Group]]


@dataclass(frozen=True)
class RunningEvaluation:
    rollout_id: int
    version: int  # of the weights that it scores
    groups: "Future[GroupsBySet]"


class BackgroundEvaluator:
    """Runs one evaluation at a time on the event loop. The training loop's thread calls it."""

    def __init__(
        self, services: Services, evaluator: Evaluator, recorder: Recorder, stop: StopRequest
    ) -> None:
        assert services.roles.eval_engines
        assert services.eval_generation
        self.weights = services.roles.eval_engines.weights
        self.generation = services.eval_generation
        self.checks = services.roles.checks
        self.evaluator = evaluator
        self.recorder = recorder
        self.stop = stop
        self._running: RunningEvaluation | None = None

    def update_weights(self, version: int) -> None:
        """Send the trainer's weights, unless an evaluation still needs the old ones."""
        if not self._running:
            self.weights.update(version)

    def start(self, rollout_id: int) -> None:
        """Begin to evaluate the weights that were sent last, unless an evaluation still runs."""
        if self._running:
            self.recorder.warn(
                f"The evaluation of rollout {rollout_id} is skipped, because an earlier one still "
                "runs. Raise --eval-num-gpus or --eval-interval."
            )
            return
        assert self.weights.version is not None
        groups = self.generation.loop.submit(self._generate())
        self._running = RunningEvaluation(rollout_id, self.weights.version, groups)

    async def _generate(self) -> GroupsBySet:
        groups_by_set = {}
        for eval_set, dataset in self.evaluator.eval_sets:
            prompts = dataset.take(0, len(dataset))
            groups_by_set[eval_set.name] = await self.evaluator.generate(
                self.generation, eval_set, prompts, advance=lambda: None
            )
        return groups_by_set

    def collect(self, wait: bool) -> Metrics | None:
        """Return the metrics of an evaluation that has ended since the last call, if one has."""
        running = self._running
        if not running:
            return None
        try:
            if wait:
                with self.recorder.progress("waiting for the evaluation"):
                    self.generation.loop.wait(running.groups, self._poll)
            elif not running.groups.done():
                self._poll()
                return None
        except EngineDied as error:
            # The trainer has moved on, so a new engine could not get the same weights.
            running.groups.cancel()
            self._running = None
            self.recorder.warn(f"The evaluation of rollout {running.rollout_id} is lost. {error}")
            return None

        self._running = None
        groups_by_set = running.groups.result()
        self._check_versions(groups_by_set, running.version)
        metrics = self.evaluator.score(running.rollout_id, groups_by_set)
        return {"eval/step": running.rollout_id, **metrics}

    def _poll(self) -> None:
        self.stop.raise_if_terminated()
        self.generation.require_progress()

    def _check_versions(self, groups_by_set: GroupsBySet, version: int) -> None:
        versions = set()
        for groups in groups_by_set.values():
            for sample in flatten(groups):
                versions.update(sample.trained(sample.weight_versions).tolist())
        meaning = "the number of other weight versions among an evaluation's samples"
        self.checks.equal("eval_weight_version", len(versions - {version}), 0, meaning)
