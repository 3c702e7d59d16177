"""Evaluate the model: by its rewards, by its loss in SFT, or with a plug-in's own evaluation."""

from rocm_rl.config.eval_sets import EvalSet
from rocm_rl.rollout.data.prompts import Prompt
from rocm_rl.rollout.generation import Generation, ProgressCallback
from rocm_rl.rollout.metrics import eval_metrics, token_mean
from rocm_rl.rollout.miles.dumps import Dumps
from rocm_rl.rollout.rewards.failed_scores import score_failed_as_wrong
from rocm_rl.rollout.sample import Group, Metrics, flatten
from rocm_rl.rollout.sources.base import Waiter
from rocm_rl.rollout.sources.dataset import conversation_sample
from rocm_rl.run.launch.services import Services
from rocm_rl.run.report.recorder import Recorder
from rocm_rl.run.scoring import pad_to_multiple, store_scores


class Evaluator:
    """Runs a job's evaluation sets. The engines must have no other work."""

    def __init__(
        self, services: Services, waiter: Waiter, recorder: Recorder, dumps: Dumps
    ) -> None:
        self.settings = services.roles.run.settings
        self.eval_sets = services.data.eval_sets
        self.generation = services.generation
        self.grader = services.grader
        self.trainers = services.roles.trainers
        self.plugin = services.rollout_plugin
        self.waiter = waiter
        self.recorder = recorder
        self.dumps = dumps

    def evaluate(self, rollout_id: int) -> Metrics:
        """Return the metrics of all sets."""
        if self.plugin:
            return self.waiter.run(self.plugin.evaluation(rollout_id))
        if self.settings.algorithm.is_supervised:
            return self._evaluate_losses()
        return self._evaluate_rewards(rollout_id)

    def _evaluate_rewards(self, rollout_id: int) -> Metrics:
        groups_by_set = {}
        for eval_set, prompts in self.eval_sets:
            with self.recorder.progress(f"evaluating {eval_set.name}", len(prompts)) as advance:
                work = self.generate(
                    self.generation, eval_set, prompts.take(0, len(prompts)), advance
                )
                groups_by_set[eval_set.name] = self.waiter.run(work)
        return self.score(rollout_id, groups_by_set)

    def score(self, rollout_id: int, groups_by_set: dict[str, list[Group]]) -> Metrics:
        """Store the graded groups of each set, and return their metrics."""
        metrics: Metrics = {}
        all_samples = []
        for name, groups in groups_by_set.items():
            samples = flatten(groups)
            self.recorder.store_evaluation(name, rollout_id, groups)
            self.grader.require_rewards(samples, f"the evaluation of {name}")
            score_failed_as_wrong(samples, self.grader)
            metrics |= eval_metrics(name, groups, self.settings.tracking.log_passrate)
            all_samples += samples
        self.dumps.write_rollout(f"eval_{rollout_id}", all_samples)
        return metrics

    async def generate(
        self,
        generation: Generation,
        eval_set: EvalSet,
        prompts: list[Prompt],
        advance: ProgressCallback,
    ) -> list[Group]:
        """Generate and grade one set, on the engines of `generation`."""
        default_size = self.settings.evaluation.n_samples_per_eval_prompt
        group_size = eval_set.n_samples_per_eval_prompt or default_size
        sampling = generation.sampler.sampling_of(eval_set)
        return await generation.evaluate(prompts, group_size, sampling, advance)

    def _evaluate_losses(self) -> Metrics:
        metrics: Metrics = {}
        for eval_set, prompts in self.eval_sets:
            samples = []
            for index, conversation in enumerate(prompts.take(0, len(prompts))):
                sample = conversation_sample(conversation, index, self.generation.sampler)
                if sample.trained_length:
                    samples.append(sample)
            if not samples:
                continue

            batch = pad_to_multiple(samples, self.trainers.sample_multiple)
            with self.recorder.progress(f"evaluating {eval_set.name}"):
                store_scores(batch, self.trainers.score(batch))
            mean_log_prob = token_mean(samples, lambda sample: sample.log_probs, per_token=True)
            metrics[f"eval/{eval_set.name}/loss"] = -(mean_log_prob or 0.0)
        return metrics
