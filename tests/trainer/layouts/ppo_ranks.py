"""PPO on real trainer ranks, without Ray. Every rank runs the driver's own `PolicyUpdate`.

`python -m tests.trainer.layouts.ppo_ranks FOLDER RANK` runs FOLDER's cases.
"""

import random
import sys
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist

from rocm_rl.models.shape import read_config
from rocm_rl.rollout.sample import Episode, Sample
from rocm_rl.rollout.sources.base import Rollout
from rocm_rl.run.early_training import Accumulated
from rocm_rl.run.policy_update import PolicyUpdate
from rocm_rl.run.report.timings import Timings
from rocm_rl.run.state import LoopState
from rocm_rl.trainer.batching import schedule_samples
from rocm_rl.trainer.record import records_of
from tests import jobs
from tests.trainer.integration.ranks import run_as_rank, run_ranks

EPISODES = 8  # in a rollout
EPISODES_PER_STEP = 4
JOB = (
    f"--advantage-estimator ppo --rollout-batch-size {EPISODES} --n-samples-per-prompt 1 "
    f"--global-batch-size {EPISODES_PER_STEP} --update-weight-buffer-size {1 << 20}"
)


@dataclass(frozen=True)
class Case:
    family: str
    flags: str = ""
    rollouts: range = range(2)
    save: Path | None = None  # after the last rollout
    load: Path | None = None
    critic_load: Path | None = None
    offload: bool = False  # offload and reload after each rollout
    # With the self-test's batch, it returns the critic's values and gradients, and trains nothing.
    fixed_batch: list[Sample] | None = None
    adapter: Path | None = None


def recorded_episodes(rollout_id):
    """Return episodes of random tokens, the same in every process.

    Every third token is masked, as a tool's output would be. One episode has two samples, and one
    has failed.
    """
    rng = random.Random(rollout_id)
    episodes = []
    for number in range(EPISODES):
        episode = Episode()
        reward = rng.uniform(-1, 1)
        samples = []
        for _ in range(2 if number == 2 else 1):
            prompt = [rng.randrange(1, 384) for _ in range(rng.randint(2, 9))]
            response = [rng.randrange(1, 384) for _ in range(rng.randint(2, 24))]
            sample = Sample(tokens=prompt, episode=episode, reward=reward, status="completed")
            sample.append(response, [-1.0] * len(response), weight_version=rollout_id)
            sample.loss_mask[1::3] = 0
            if number == 5:
                sample.mark_failed()
            samples.append(sample)
        episodes.append(samples)
    return episodes


def planned(case, ranks):
    flags = f"--actor-num-gpus-per-node {ranks} {JOB} {case.flags}"
    return jobs.plan(flags, model=jobs.miniature(case.family)).runs[0]


def run_cases(folder, ranks, cases):
    """Run the cases, and return rank 0's result of each by name."""
    for case in cases.values():
        jobs.miniature(case.family)
    fields = {name: vars(case) for name, case in cases.items()}
    return run_ranks("tests.trainer.layouts.ppo_ranks", folder, ranks, fields)


def _from_all_ranks(value):
    """Return the union of the ranks' dictionaries."""
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return {key: item for rank_value in values for key, item in rank_value.items()}


class Ranks:
    """Does what `TrainerGroup` does through Ray. It also keeps each step's gradients."""

    def __init__(self, trainer, settings):
        self.trainer = trainer
        self.batching = settings.batching
        parallel = settings.parallel
        self.dp_size = dist.get_world_size() // parallel.model_ranks
        stride = parallel.tensor_model_parallel_size * parallel.context_parallel_size
        self.dp_rank = dist.get_rank() // stride % self.dp_size
        self.sample_multiple = self.dp_size
        self.gradients = {"actor": [], "critic": []}

    def _indices(self, samples):
        budget = self.batching.max_tokens_per_gpu
        return schedule_samples(samples, self.dp_size, self.batching, budget)[self.dp_rank]

    def batches(self, samples):
        return records_of(samples, self._indices(samples))

    def _in_order(self, samples, results):
        indices = [index for batch in self._indices(samples) for index in batch]
        by_index = _from_all_ranks(dict(zip(indices, results, strict=False)))
        return [by_index[index] for index in range(len(samples))]

    def score(self, samples, role="actor", before_step=False):
        return self._in_order(samples, self.trainer.score(self.batches(samples), role, before_step))

    def values(self, samples):
        return self._in_order(samples, self.trainer.critic.values(self.batches(samples)))

    def step_critic(self, samples):
        self.gradients["critic"].append(self.trainer.critic.gradients(self.batches(samples)))
        return _from_all_ranks(self.trainer.critic.step(self.batches(samples)))

    def step(self, samples, accumulated_scale):
        self.gradients["actor"].append(self.trainer.inspector.gradients(self.batches(samples)))
        metrics, scores = self.trainer.step(self.batches(samples), accumulated_scale)
        return _from_all_ranks(metrics), self._in_order(samples, scores)


def _ignore(*args, **kwargs):
    pass


def _policy_update(run, ranks, rows):
    return PolicyUpdate(
        roles=SimpleNamespace(
            run=run, trainers=ranks, step=ranks.step, offload_engines_for_training=_ignore
        ),
        state=LoopState.starting_at(0),
        checkers=SimpleNamespace(rollout=_ignore, step=_ignore),
        learning_watch=None,
        recorder=SimpleNamespace(
            progress=lambda *args: nullcontext(_ignore),
            log=rows.append,
            screen=SimpleNamespace(service=_ignore),
        ),
        timings=Timings(run),
    )


def _weight_storages(role):
    """Return the size of each storage that holds a Megatron role's weights, by its address."""
    storages = [weight.untyped_storage() for chunk in role.chunks for weight in chunk.parameters()]
    return {storage.data_ptr(): storage.nbytes() for storage in storages}


def _build(run):
    from rocm_rl.trainer.fsdp.trainer import FsdpTrainer
    from rocm_rl.trainer.trainer import MegatronTrainer

    folder = Path(run.settings.model.hf_checkpoint)
    if run.settings.uses_fsdp:
        return FsdpTrainer(run.settings, folder, torch.device("cpu"))
    return MegatronTrainer(run.settings, run.shape, folder, torch.device("cpu"))


def _run(case, run):
    folder = run.settings.model.hf_checkpoint
    trainer = _build(run)
    ranks = Ranks(trainer, run.settings)
    if case.fixed_batch:
        gradients = trainer.critic.gradients(ranks.batches(case.fixed_batch), case.adapter)
        return ranks.values(case.fixed_batch), gradients
    if case.load:
        trainer.checkpointer.load(case.load)
    if case.critic_load:
        trainer.critic.start_from(case.critic_load)

    result = {
        "start_hashes": trainer.checkpointer.hashes(),
        "gradients": ranks.gradients,
        "rows": [],
        "episodes": [],
    }
    update = _policy_update(run, ranks, result["rows"])
    for rollout_id in case.rollouts:
        episodes = recorded_episodes(rollout_id)
        update.train(rollout_id, Rollout(episodes, seconds=0), Accumulated())
        result["episodes"].append(episodes)
        if case.offload:
            result["storages"] = [*map(_weight_storages, (trainer.actor, trainer.critic.role))]
            trainer.offload_optimizer()
            result["critic_bytes_left"] = sum(_weight_storages(trainer.critic.role).values())
            trainer.offload_weights()
            trainer.reload()
    result["end_hashes"] = trainer.checkpointer.hashes()

    if case.save:
        buckets = trainer.weight_buckets()
        result["weights"] = {name: tensor.clone() for bucket in buckets for name, tensor in bucket}
        manifest_fields = {
            "config": read_config(folder),
            "source": folder,
            "source_name": folder,
            "prompts_used": 0,
            "iteration": max(case.rollouts),
        }
        trainer.checkpointer.save(case.save, manifest_fields)
    return result


def _run_with_injected_bug(case, run):
    from rocm_rl.qualify.injected_bugs.in_trainer import trainer_bug  # it imports Megatron

    with trainer_bug(run.settings):
        return _run(case, run)


if __name__ == "__main__":
    run_as_rank(Path(sys.argv[1]), int(sys.argv[2]), Case, planned, _run_with_injected_bug)
