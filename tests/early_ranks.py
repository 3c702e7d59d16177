"""Train one rollout in chunks and then whole, on real trainer ranks, without Ray or an engine.

`python -m tests.early_ranks FOLDER RANK` runs FOLDER's cases. Every rank also runs the driver's
code, on the same samples.
"""

import pickle
import random
import sys
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch.distributed as dist

from rocm_rl.algorithms.shaping import penalise_overlong
from rocm_rl.rollout.sample import Episode, Sample, flatten, graded
from rocm_rl.rollout.sources.base import Rollout
from rocm_rl.run.early_training import EarlyTrainer
from rocm_rl.run.policy_update import PolicyUpdate
from rocm_rl.run.report.timings import Timings
from rocm_rl.run.state import LoopState
from rocm_rl.trainer.batching import schedule_samples
from rocm_rl.trainer.inspector import _under_hf_names
from rocm_rl.trainer.record import records_of
from tests import jobs
from tests.trainer.integration.ranks import _add_random_routing, _gather_nonempty

GROUPS, GROUP_SIZE, LIMIT = 6, 4, 32
SIZES = f"--rollout-batch-size {GROUPS} --n-samples-per-prompt {GROUP_SIZE}"
SIZES += f" --rollout-max-response-len {LIMIT}"
TIED_GROUP, FAILED_GROUP = 1, 3
# The groups that finish together. What is left over ends the rollout.
USUAL_ARRIVALS = ([4, 2, FAILED_GROUP], [0], [TIED_GROUP])


@dataclass(frozen=True)
class Case:
    family: str
    flags: str = ""
    arrivals: tuple = USUAL_ARRIVALS
    bug: str | None = None


def make_groups(run):
    """Return uneven groups, with masked tokens, failed samples and an episode of two samples."""
    rng = random.Random(0)

    def tokens(most):
        return [rng.randrange(1, 384) for _ in range(rng.randint(3, most))]

    def make_sample(prompt, group_index):
        sample = Sample(tokens=prompt, group_index=group_index, status="completed")
        response = tokens(LIMIT)
        sample.append(response, [-8 - rng.random() for _ in response], 0)
        sample.loss_mask[1::4] = 0
        sample.reward = 1.0 if group_index == TIED_GROUP else rng.random()
        return sample

    groups = []
    for group_index in range(GROUPS):
        prompt = tokens(9)
        groups.append([make_sample(prompt, group_index) for _ in range(GROUP_SIZE)])
    for sample in [*groups[FAILED_GROUP], groups[2][0]]:
        sample.mark_failed()
    later_turn = make_sample(tokens(9), 0)
    later_turn.reward = groups[0][-1].reward
    later_turn.episode = groups[0][-1].episode = Episode()
    groups[0].append(later_turn)
    if run.settings.algorithm.use_rollout_routing_replay:
        _add_random_routing(flatten(groups), run.shape)
    return groups


class LocalTrainers:
    """Stands for `TrainerGroup`: it gives this rank its share, and gathers the results."""

    def __init__(self, trainer):
        from megatron.core import parallel_state

        self.trainer = trainer
        self.batching = trainer.settings.batching
        self.dp_size = parallel_state.get_data_parallel_world_size()
        self.dp_rank = parallel_state.get_data_parallel_rank()
        self.sample_multiple = self.dp_size
        if not self.batching.use_dynamic_batch_size:
            self.sample_multiple *= self.batching.micro_batch_size
        self.chunk_count = 0

    def _run(self, samples, call):
        budget = self.batching.max_tokens_per_gpu
        batches = schedule_samples(samples, self.dp_size, self.batching, budget)[self.dp_rank]
        scores = call(records_of(samples, batches))
        by_index = {}
        for rank_scores in _gather_nonempty(dict(zip(flatten(batches), scores, strict=False))):
            by_index |= rank_scores
        return [by_index[index] for index in range(len(samples))]

    def score(self, samples, role="actor", before_step=False):
        return self._run(samples, lambda records: self.trainer.score(records, role, before_step))

    def accumulate(self, samples):
        self.chunk_count += 1
        return self._run(samples, self.trainer.accumulate)

    def step(self, samples, accumulated_scale):
        metrics = {}

        def call(records):
            rank_metrics, scores = self.trainer.step(records, accumulated_scale)
            metrics.update(_gather_nonempty(rank_metrics)[0])
            return scores

        return metrics, self._run(samples, call)


def _ignore(*args, **kwargs):
    pass


def train_rollout(run, trainer, arrivals):
    """Return the gradients, metrics and samples of one step, which changes no weight."""
    trainers = LocalTrainers(trainer)
    timings = Timings(run)
    result = SimpleNamespace(metrics={}, gradients={})
    update = PolicyUpdate(
        roles=SimpleNamespace(
            run=run, trainers=trainers, step=trainers.step, offload_engines_for_training=_ignore
        ),
        checkers=SimpleNamespace(rollout=_ignore, step=_ignore),
        state=LoopState.starting_at(0),
        learning_watch=None,
        recorder=SimpleNamespace(
            progress=lambda *args: nullcontext(_ignore), log=result.metrics.update
        ),
        timings=timings,
    )
    optimizer = trainer.actor.optimizer

    def record_gradients():
        gradients = optimizer.gather_gradients(trainer.actor.entries)
        result.gradients = _under_hf_names(gradients, trainer.actor.rules, trainer.device)
        return optimizer.grad_norm(), 0.0

    groups = make_groups(run)
    samples = flatten(groups)
    early_trainer = EarlyTrainer(run.settings, trainers, timings)
    for indices in arrivals:
        early_trainer.add([groups[index] for index in indices])
    penalise_overlong(graded(samples), run.settings.algorithm, LIMIT)
    with patch.object(optimizer, "step", record_gradients):
        update.train(0, Rollout(groups, seconds=0), early_trainer.finish(samples))
    result.columns = [sample.columns() | {"advantage": sample.advantage} for sample in samples]
    result.chunk_count = trainers.chunk_count
    return result


def injected(bug, trainer):
    if bug == "reduced twice":
        return patch.object(trainer.actor, "without_reduction", nullcontext)
    if bug == "not rescaled":
        return patch.object(trainer.actor, "scale_gradients", _ignore)
    return nullcontext()


def gradient_error(whole, chunked):
    """Return the largest error of any parameter's gradient, relative to its size."""
    # Some gradients, such as that of a key's bias, are nothing but rounding.
    floor = 1e-4 * whole.metrics["train/grad_norm"]
    errors = []
    for name, expected in whole.gradients.items():
        distance = np.linalg.norm(chunked.gradients[name] - expected)
        errors.append(distance / max(np.linalg.norm(expected), floor))
    return max(errors)


def main(folder, rank):
    from rocm_rl.trainer import distributed

    ranks, cases = pickle.loads((folder / "cases").read_bytes())
    results = {}
    for name, fields in cases.items():
        case = Case(**fields)
        model = jobs.miniature(case.family)
        flags = f"--train-during-rollout --actor-num-gpus-per-node {ranks} {SIZES} {case.flags}"
        if "--use-opd" in flags:
            flags += f" --opd-teacher-load {model}"
        run = jobs.plan(flags, model=model).runs[0]
        if dist.is_initialized():
            distributed.init_model_parallel(run.settings.parallel)
        else:
            device = distributed.join(run, rank, dist.FileStore(str(folder / "store"), ranks))
        from rocm_rl.trainer.trainer import MegatronTrainer

        teacher = model if run.settings.algorithm.use_opd else None
        trainer = MegatronTrainer(run.settings, run.shape, model, device, teacher)
        if run.settings.layers.overlap_grad_reduce:  # Megatron overlaps from the second step on
            train_rollout(run, trainer, arrivals=())
        # The plain step comes second, so that it would also show anything that the chunks left.
        with injected(case.bug, trainer):
            chunked = train_rollout(run, trainer, case.arrivals)
        results[name] = train_rollout(run, trainer, arrivals=()), chunked
    if rank == 0:
        (folder / "results").write_bytes(pickle.dumps(results))
    dist.barrier()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
