"""Real trainer ranks on gloo, without Ray.

`python -m tests.trainer.integration.ranks FOLDER RANK` runs FOLDER's cases. Starting ranks costs
more than a case does, so a test module starts them once for all of its cases.
"""

import os
import pickle
import random
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from tokenizers import Tokenizer

from rocm_rl.algorithms.choice import needs_reference
from rocm_rl.models.miniature.shrink import ASSISTANT, END, USER
from rocm_rl.models.miniature.task import example
from rocm_rl.rollout.sample import Sample, mean_weights
from rocm_rl.trainer.batching import schedule_samples
from rocm_rl.trainer.record import records_of
from tests import jobs


@dataclass(frozen=True)
class Case:
    family: str
    flags: str = ""
    steps: range = range(4)
    save: Path | None = None  # after the last step
    load: Path | None = None
    offload: bool = False  # offload and reload between steps
    noise: bool = False  # random tokens in place of the miniature's task
    masked: bool = False
    drifted: bool = False  # the old log-probs are not the policy's
    rerouted: bool = False  # after the scoring pass, each router would choose other experts
    grouped: bool = False  # most samples have one of two prompts
    prepare: Callable | None = None  # it changes the samples before they are scored


def recorded_rollout(step, tokenizer=None, masked=False, grouped=False):
    """Return eight samples of uneven lengths, the same in every process.

    They avoid token 0, which pads, and which transformers never trains.
    """
    rng, samples = random.Random(step), []
    for number in range(8):
        prompt, response = (
            [rng.randrange(1, 384) for _ in range(rng.randint(*span))] for span in ((2, 9), (1, 30))
        )
        if tokenizer:
            question, answer = example(number, rng)
            prompt = tokenizer.encode(f"{USER}{question}{ASSISTANT}").ids
            response = tokenizer.encode(answer + END).ids[: len(response)]
        if grouped and number > 1:
            prompt = list(samples[number // 5].prompt_tokens)
        sample = Sample(tokens=prompt)
        sample.append(response, [-rng.random() for _ in response], step)
        sample.advantage = rng.gauss(0, 1)
        if masked:  # as observations would be; and one sample is left out altogether
            sample.loss_mask[1::3] = 0
            sample.rollout_log_probs[1::3] = 50
            if number == 5:
                sample.mark_failed()
        samples.append(sample)
    return samples


def run_cases(folder, ranks, cases):
    """Run the cases, and return rank 0's result of each by name."""
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(jobs.miniature, {case.family for case in cases.values()}))
    return run_ranks(
        "tests.trainer.integration.ranks",
        folder,
        ranks,
        {name: vars(case) for name, case in cases.items()},
    )


def run_ranks(module, folder, ranks, cases):
    folder.mkdir(exist_ok=True)
    (folder / "cases").write_bytes(pickle.dumps((ranks, cases)))
    env = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "TORCHDYNAMO_DISABLE": "1",
    }
    command = [sys.executable, "-W", "ignore", "-m", module, str(folder)]
    processes = [
        subprocess.Popen([*command, str(rank)], env=env, cwd=jobs.ROOT) for rank in range(ranks)
    ]
    try:
        while None in (codes := [process.poll() for process in processes]) and not any(codes):
            time.sleep(0.1)
    finally:
        for process in processes:
            process.kill()
    assert not any(codes), "a rank failed; its traceback is in the captured output"
    return pickle.loads((folder / "results").read_bytes())


def _gather_nonempty(value):
    """Return the value of each rank on which it is not empty."""
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return [value for value in values if value]


def _add_random_routing(samples, shape):
    experts = shape.experts
    for number, sample in enumerate(samples):
        size = (len(sample.tokens) - 1, shape.layers, experts.n_routed_experts)
        ranking = np.random.default_rng(number).random(size).argsort()
        sample.routed_experts = ranking[..., : experts.num_experts_per_tok].astype(np.int16)


def _score(trainer, samples, batches, role):
    """Return the scores of all samples by index, from those of each rank's `batches`."""
    scores = trainer.score(records_of(samples, batches), role, before_step=role == "actor")
    indices = [index for batch in batches for index in batch]
    by_index = {}
    for rank_scores in _gather_nonempty(dict(zip(indices, scores, strict=False))):
        by_index |= rank_scores
    return by_index


def _reroute(model, step):
    for name, buffer in model.named_buffers():
        if name.endswith("expert_bias"):  # it changes the choice, and no probability
            buffer.copy_(torch.arange(len(buffer)) * (-1) ** step)


def _drift(samples):
    for number, sample in enumerate(samples):
        noise = np.random.default_rng(number).normal(0, 0.3, sample.response_length)
        sample.log_probs = sample.log_probs + noise
        if sample.ref_log_probs is not None:
            sample.ref_log_probs = sample.ref_log_probs - 0.2


def _step(trainer, run, step, case):
    """Score and train on one recorded rollout. Return its samples and the step's metrics."""
    from megatron.core import parallel_state

    settings = run.settings
    tokenizer = None
    if not case.noise:
        tokenizer = Tokenizer.from_file(f"{settings.model.hf_checkpoint}/tokenizer.json")
    samples = recorded_rollout(step, tokenizer, case.masked, case.grouped)
    if settings.algorithm.use_rollout_routing_replay:
        _add_random_routing(samples, run.shape)
    if case.prepare:
        case.prepare(samples)

    dp_size = parallel_state.get_data_parallel_world_size()
    batching = settings.batching
    schedule = schedule_samples(samples, dp_size, batching, batching.max_tokens_per_gpu)
    batches = schedule[parallel_state.get_data_parallel_rank()]
    for index, (log_probs, entropy) in _score(trainer, samples, batches, "actor").items():
        samples[index].log_probs = log_probs
        samples[index].entropy = entropy
    if needs_reference(settings):
        for index, (log_probs, _) in _score(trainer, samples, batches, "reference").items():
            samples[index].ref_log_probs = log_probs

    if case.rerouted:
        for chunk in trainer.actor.chunks:
            _reroute(chunk, step)
    if case.drifted:
        _drift(samples)
    weights = mean_weights(samples, settings.algorithm.calculate_per_token_loss)
    for sample, weight in zip(samples, weights, strict=True):
        sample.token_weights = weight
    metrics, _ = trainer.step(records_of(samples, batches))
    return samples, _gather_nonempty(metrics)[0]


class _LateGather:
    """Hides a gather's result until it is waited for, so that an early read always shows."""

    def __init__(self, group):
        group.param_gather_handle.wait()
        self.weights = [bucket.param_data for bucket in group.buckets]
        self.gathered = [weights.clone() for weights in self.weights]
        for weights in self.weights:
            weights.fill_(torch.nan)

    def wait(self):
        for weights, gathered in zip(self.weights, self.gathered, strict=True):
            weights.copy_(gathered)


def _watch_overlap(actor):
    """Count the reductions that start inside a backward pass, and the gathers left running."""
    counts = {"reductions": 0, "gathers": 0}

    def reduce(start, **options):
        counts["reductions"] += torch._C._current_graph_task_id() >= 0
        start(**options)

    def gather(start, group, **options):
        start(**options)
        if group.param_gather_handle is not None:
            counts["gathers"] += 1
            group.param_gather_handle = _LateGather(group)

    for ddp in actor.ddp_chunks:
        for group in ddp.bucket_groups + ddp.expert_parallel_bucket_groups:
            group.start_grad_sync = partial(reduce, group.start_grad_sync)
            group.start_param_sync = partial(gather, group.start_param_sync, group)
    return counts


def _run(case, run):
    from rocm_rl.models.rope_scaling import with_rope_flags
    from rocm_rl.models.shape import read_config
    from rocm_rl.trainer.trainer import MegatronTrainer

    folder = run.settings.model.hf_checkpoint
    trainer = MegatronTrainer(run.settings, run.shape, Path(folder), torch.device("cpu"))
    actor = trainer.actor
    checkpointer = trainer.checkpointer

    def weights():
        buckets = trainer.weight_buckets()
        return {name: tensor.clone() for bucket in buckets for name, tensor in bucket}

    if case.load:
        checkpointer.load(case.load)
    result = {
        "start": weights(),
        "start_hashes": checkpointer.hashes(),
        "samples": [],
        "metrics": [],
        "tokens": [],
        "roles": {name: type(role).__name__ for name, role in trainer.roles.items()},
    }
    actor.chunks[0].register_forward_pre_hook(
        lambda _, inputs: result["tokens"].append(inputs[0].numel())
    )
    if run.settings.layers.overlap_grad_reduce:
        result["overlapped"] = _watch_overlap(actor)
    for step in case.steps:
        samples, metrics = _step(trainer, run, step, case)
        result["samples"].append(samples)
        result["metrics"].append(metrics)
        if case.offload:
            trainer.offload_optimizer()
            trainer.offload_weights()
            result["bytes_left_on_device"] = _resident_bytes(trainer)
            trainer.reload()
    result["end"] = weights()
    result["end_hashes"] = checkpointer.hashes()

    if case.save:
        manifest_fields = {
            "config": with_rope_flags(read_config(folder), run.settings.model),
            "source": folder,
            "source_name": folder,
            "prompts_used": 0,
            "iteration": max(case.steps, default=0),
        }
        checkpointer.save(case.save, manifest_fields)
        if run.settings.checkpoints.async_save:
            # What is saved must be the state at the call, and not the state after this step.
            _step(trainer, run, 99, Case(case.family))
        checkpointer.wait()
    result["fusion"] = actor.last_chunk.config.gradient_accumulation_fusion
    return result


def _resident_bytes(trainer):
    """Return the size of the weights that are on the device, of all roles."""
    total = 0
    for role in trainer.roles.values():
        for chunk in role.chunks:
            total += sum(weight.untyped_storage().nbytes() for weight in chunk.parameters())
    return total


def run_as_rank(folder, rank, case_type, planned, run_case):
    """Run the folder's cases as one rank, each in its own layout, and store the results."""
    from rocm_rl.trainer import distributed

    ranks, cases = pickle.loads((folder / "cases").read_bytes())
    results = {}
    for name, fields in cases.items():
        case = case_type(**fields)
        run = planned(case, ranks)
        if rank == 0:
            print(f"case {name}", flush=True)
        if dist.is_initialized():
            distributed.init_model_parallel(run.settings.parallel)
        else:
            distributed.join(run, rank, dist.FileStore(str(folder / "store"), ranks))
        results[name] = run_case(case, run)
    if rank == 0:
        (folder / "results").write_bytes(pickle.dumps(results))
    dist.barrier()


def _planned(case, ranks):
    flags = f"--actor-num-gpus-per-node {ranks} --rollout-batch-size 2 --lr 1e-4"
    flags += f" --update-weight-buffer-size {1 << 20} {case.flags}"
    return jobs.plan(flags, model=jobs.miniature(case.family)).runs[0]


def series(result, name):
    return np.array([metrics[f"train/{name}"] for metrics in result["metrics"]])


if __name__ == "__main__":
    run_as_rank(Path(sys.argv[1]), int(sys.argv[2]), Case, _planned, _run)
