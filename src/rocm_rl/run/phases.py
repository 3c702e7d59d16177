"""The phases that the loop calls: generate, train, save, update weights and evaluate."""

from rocm_rl.algorithms.shaping import penalise_overlong
from rocm_rl.config.settings import Settings
from rocm_rl.models.vision.image import images_before
from rocm_rl.rollout.miles.dumps import Dumps
from rocm_rl.rollout.miles.post_process import PostProcess
from rocm_rl.rollout.rewards.teacher import Teacher
from rocm_rl.rollout.sample import Group, Sample, flatten, graded
from rocm_rl.rollout.sources.base import Rollout
from rocm_rl.run.background_evaluation import BackgroundEvaluator
from rocm_rl.run.checks.checkers import Checkers
from rocm_rl.run.checks.learning_watch import LearningWatch
from rocm_rl.run.early_training import EarlyTrainer
from rocm_rl.run.evaluation import Evaluator
from rocm_rl.run.final_probe import probe_last_weight_update
from rocm_rl.run.launch.services import Services
from rocm_rl.run.policy_update import PolicyUpdate
from rocm_rl.run.report.recorder import Recorder
from rocm_rl.run.report.signals import StopRequest
from rocm_rl.run.report.time_left import TimeLeft
from rocm_rl.run.report.timings import Timings
from rocm_rl.run.source_choice import make_source
from rocm_rl.run.state import LoopState
from rocm_rl.run.supervisor import EngineSupervisor


class Phases:
    """Connects the parts of a run. Calls go one way: no part calls back into this class."""

    def __init__(
        self,
        services: Services,
        checkers: Checkers,
        learning_watch: LearningWatch | None,
        recorder: Recorder,
        stop: StopRequest,
    ) -> None:
        self.services = services
        self.roles = services.roles
        self.settings = services.roles.run.settings
        self.checkers = checkers
        self.recorder = recorder
        self.stop = stop

        self.state = LoopState.starting_at(services.data.first_rollout)
        self.timings = Timings(self.roles.run)
        self.time_left = TimeLeft(self.settings.num_rollouts, recorder.screen)
        self.dumps = Dumps(self.settings.debugging, services.converter)
        self.teacher = _served_teacher(self.settings)
        self.policy_update = PolicyUpdate(
            roles=self.roles,
            state=self.state,
            checkers=checkers,
            learning_watch=learning_watch,
            recorder=recorder,
            timings=self.timings,
            post_process=_reward_post_process(services),
        )
        self.early_trainer = EarlyTrainer(self.settings, self.roles.trainers, self.timings)
        self.supervisor = EngineSupervisor(services, self.state, stop, recorder, self.timings)
        self.source = make_source(services, waiter=self.supervisor, display=recorder)
        self.evaluator = Evaluator(services, self.supervisor, recorder, self.dumps)
        self.background_evaluator = None
        if services.eval_generation:
            self.background_evaluator = BackgroundEvaluator(
                services, self.evaluator, recorder, stop
            )
        self._episode_prompts: list[Sample] = []  # of the latest rollout, for the final probe

    def generate(self, rollout_id: int) -> Rollout:
        """Take the next rollout from the source, record it, and make it ready for training."""
        rollout = self._take_rollout(rollout_id)
        samples = flatten(rollout.groups)
        generation = self.services.generation

        length_limit = self.settings.rollout.rollout_max_response_len
        penalise_overlong(graded(samples), self.settings.algorithm, length_limit)
        self.recorder.store_rollout(rollout_id, rollout.groups, generation.sampler.segments)
        self.dumps.write_rollout(rollout_id, samples)
        self.services.grader.require_rewards(samples, f"rollout {rollout_id}")
        if self.teacher:
            self._score_with_teacher(self.teacher, samples)
        if generation.is_multi_turn:
            self.checkers.episodes(samples)
            self._episode_prompts = _first_prompts(rollout.groups)
        return rollout

    def _take_rollout(self, rollout_id: int) -> Rollout:
        engines = self.roles.engines
        self.timings.start_iteration(engines.idle_seconds())
        if self.settings.loop.train_during_rollout:
            self._train_early_groups(rollout_id)
        with self.timings.timed("trainer_idle"):
            engines.thaw()
            rollout = self.source.take(rollout_id, self.state.weight_version)
            if self.settings.loop.freezes_requests and not self.settings.loop.fully_async:
                engines.freeze()
        self.timings.seconds["rollout"] = rollout.seconds
        return rollout

    def _train_early_groups(self, rollout_id: int) -> None:
        """Start the rollout, and accumulate its finished groups' gradients until it ends."""
        early_groups = self.source.early_groups(rollout_id)
        while True:
            with self.timings.timed("trainer_idle"):
                groups = next(early_groups, None)
            if groups is None:
                return
            self.raise_if_terminated()
            self.early_trainer.add(groups)

    def _score_with_teacher(self, teacher: Teacher, samples: list[Sample]) -> None:
        with self.timings.timed("teacher_log_probs"), self.recorder.progress("asking the teacher"):
            self.supervisor.run(teacher.score(samples))

    def train(self, rollout_id: int, rollout: Rollout) -> None:
        """Run the rollout's optimizer steps. A job without a trainer only logs its metrics."""
        if not self.settings.has_trainer:
            self._report_without_training(rollout_id, rollout)
            return
        self.raise_if_terminated()
        try:
            with self.timings.timed("train"):
                accumulated = self.early_trainer.finish(flatten(rollout.groups))
                self.policy_update.train(rollout_id, rollout, accumulated)
        finally:
            # If a check fails after the last step, the rollout is still saved as trained.
            if self.state.trained_rollouts > rollout_id:
                self.source.mark_trained(rollout_id)
        self.dumps.write_train_data(rollout_id, flatten(rollout.groups))

    def _report_without_training(self, rollout_id: int, rollout: Rollout) -> None:
        metrics = self.policy_update.report_without_training(rollout_id, rollout)
        reward = metrics["rollout/raw_reward"]
        self.recorder.screen.service(f"rollout {rollout_id}", f"mean reward {reward:.3f}")
        self.source.mark_trained(rollout_id)

    def save(self, rollout_id: int, temporary: bool = False) -> None:
        """Save a checkpoint, with the source's position and unfinished groups."""
        if not self.settings.has_trainer:
            return
        with self.timings.timed("save"), self.recorder.progress("saving"):
            snapshot = self.source.snapshot()
            history = self.recorder.checkpoint_files(rollout_id)
            self.roles.save(rollout_id, snapshot, self.services.data.record, history, temporary)
        self.state.saved_rollouts = rollout_id + 1

    def raise_if_terminated(self) -> None:
        self.stop.raise_if_terminated()

    def update_weights(self, version: int) -> None:
        """Send the trainer's weights to the engines, if the job has both."""
        if self.settings.has_trainer and self.settings.has_engines:
            self.supervisor.update_weights(version, self.source)

    def update_eval_weights(self, version: int) -> None:
        """Send the trainer's weights to the engines of --eval-num-gpus, if the job has any.

        Call it before `update_weights`, which may offload the trainer.
        """
        if not self.background_evaluator:
            return
        evaluation = self.settings.evaluation
        is_last = version + (evaluation.eval_interval or 0) > self.settings.num_rollouts
        self.collect_evaluation(wait=is_last or evaluation.eval_overflow_policy == "backpressure")
        with self.timings.timed("eval"):
            self.background_evaluator.update_weights(version)

    def collect_evaluation(self, wait: bool) -> None:
        """Record an evaluation on --eval-num-gpus that has ended, or with `wait` once it has."""
        if not self.background_evaluator:
            return
        with self.timings.timed("eval"):
            metrics = self.background_evaluator.collect(wait)
        if metrics:
            self.recorder.log(metrics)
            self.checkers.evaluation(metrics)

    def evaluate(self, rollout_id: int) -> None:
        """Pause the source and run the evaluation sets, or start them on --eval-num-gpus."""
        if self.background_evaluator:
            self.background_evaluator.start(rollout_id)
            return
        self.roles.engines.thaw()  # a frozen request cannot be aborted
        self.source.pause()
        with self.timings.timed("eval"):
            metrics = self.evaluator.evaluate(rollout_id)
        self.recorder.log({"eval/step": rollout_id, **metrics})
        self.checkers.evaluation(metrics)

    def lacks_evaluation(self, rollout_id: int) -> bool:
        """Say whether the resumed checkpoint's history ends with this rollout, unevaluated."""
        return self.recorder.inherited.lacks_evaluation_after(rollout_id)

    def log_timings(self, rollout_id: int) -> None:
        """Log where the iteration's time went, and refresh the report of the running job."""
        engines = self.roles.engines
        metrics = self.timings.metrics(rollout_id, engines.idle_seconds())
        if self.settings.multi_turn and self.settings.engine.engine == "sglang":
            metrics["perf/prefilled_tokens"] = engines.prefilled_tokens
        if engines.moves_responses:
            metrics["perf/moved_responses"] = engines.moved
        seconds_left = self.time_left.after_rollout(rollout_id, metrics["perf/step_time"])
        if seconds_left is not None:
            metrics["perf/seconds_left"] = seconds_left
        self.recorder.log(metrics)
        if rollout_id + 1 < self.settings.num_rollouts:
            self.recorder.refresh_page()

    def run_final_checks(self) -> None:
        """Run the checks that need the whole run."""
        if not self.settings.has_trainer:
            return
        if self.checkers.probes_last_update and self.settings.has_engines:
            with self.recorder.progress("checking the last weight update"):
                probe_last_weight_update(
                    self.services, self.supervisor, self.checkers, self._episode_prompts
                )
        self.checkers.finish()

    def save_last_rollout(self) -> bool:
        """Save a run that is ending early. Return whether that wrote a new checkpoint."""
        if self.settings.checkpoints.no_save or not self.roles.trainers.healthy:
            return False
        has_unsaved_rollouts = self.state.saved_rollouts < self.state.trained_rollouts
        saves = has_unsaved_rollouts and not self.state.is_mid_rollout
        if saves:
            self.roles.abandon_engines()
            self.save(self.state.trained_rollouts - 1)
        self.roles.finish_saving()
        return saves

    def describe_what_is_saved(self) -> str:
        if not self.state.trained_rollouts:
            return "Nothing was trained."
        return self.services.latest_checkpoint.describe() or "No checkpoint was saved."


def _served_teacher(settings: Settings) -> Teacher | None:
    reward = settings.reward
    if settings.algorithm.teacher == "sglang" and reward.rm_url:
        return Teacher(reward.rm_url, reward.rm_max_concurrency)
    return None


def _reward_post_process(services: Services) -> PostProcess | None:
    path = services.roles.run.settings.plugins.custom_reward_post_process_path
    if not path:
        return None
    return PostProcess(path, services.grader.args, services.converter.adapter_for)


def _first_prompts(groups: list[Group]) -> list[Sample]:
    """Return the prompt of each group's first graded sample."""
    prompts = []
    for group in groups:
        for sample in graded(group)[:1]:
            tokens = sample.prompt_tokens
            prompts.append(Sample(tokens=tokens, images=images_before(sample.images, len(tokens))))
    return prompts
