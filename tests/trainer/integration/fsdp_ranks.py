"""Real FSDP ranks without Ray: `python -m tests.trainer.integration.fsdp_ranks FOLDER RANK`.

A case is a function of this module, with its arguments. The ranks share a GPU if there is one.
"""

import os
import pickle
import shlex
import sys
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

from rocm_rl.config import flags as flag_io
from rocm_rl.models.shape import read_config, shape_of
from rocm_rl.plan.fsdp import with_fsdp_flags
from rocm_rl.plan.named_files import with_named_files
from rocm_rl.rollout.sample import mean_weights
from rocm_rl.trainer.batching import schedule_samples
from rocm_rl.trainer.record import records_of
from tests import jobs
from tests.trainer.integration.ranks import recorded_rollout, run_ranks

FLAGS = "--dtype fp32 --lr 1e-3 --use-dynamic-batch-size --max-tokens-per-gpu 64"
MANIFEST = {"iteration": 0, "prompts_used": 0, "source_name": "tiny"}
device = torch.device("cpu")


def run_cases(folder, ranks, cases):
    """Run each case, which is a function's name and its arguments. Return rank 0's results."""
    return run_ranks("tests.trainer.integration.fsdp_ranks", folder, ranks, cases)


def settings_of(model, flags=""):
    argv = shlex.split(f"--hf-checkpoint {model} {jobs.JOB} {FLAGS} {flags}")
    given = flag_io.parse([*argv, "--train-backend", "fsdp"])
    implied = with_named_files(given, shape_of(read_config(str(model))))
    return flag_io.to_settings(with_fsdp_flags(implied))


def samples_of(step):
    samples = recorded_rollout(step, masked=True)
    for sample, weights in zip(samples, mean_weights(samples, False), strict=True):
        sample.token_weights = weights
    return samples


def build(model, flags="", teacher=None):
    from rocm_rl.trainer.fsdp.trainer import FsdpTrainer

    return FsdpTrainer(settings_of(model, flags), Path(model), device, teacher)


def own_batches(trainer, samples):
    """Return this rank's micro-batches, and the indices of their samples."""
    batching = trainer.settings.batching
    ranks = dist.get_world_size()
    indices = schedule_samples(samples, ranks, batching, batching.max_tokens_per_gpu)
    own = indices[dist.get_rank()]
    return records_of(samples, own), [index for batch in own for index in batch]


def log_probs_of(trainer, samples, role="actor"):
    from rocm_rl.trainer.weights.shards import all_gather_dicts

    batches, indices = own_batches(trainer, samples)
    scores = all_gather_dicts(dict(zip(indices, trainer.score(batches, role), strict=True)))
    return [scores[index][0] for index in range(len(samples))]


def weights_of(trainer, **options):
    buckets = trainer.weight_buckets(**options)
    return {name: tensor.cpu().clone() for bucket in buckets for name, tensor in bucket}


def _force_packing(trainer):
    trainer.actor.packs = True


def _force_chunked_head(trainer):
    from rocm_rl.trainer.fsdp.head import ChunkedHead

    trainer.actor.head = ChunkedHead(trainer.actor.hf, trainer.actor.chunk_logits)


def _compile(trainer):
    from rocm_rl.trainer.fsdp.trials import run_trials

    trainer.notes += run_trials(trainer.actor, compiles=True)


def _compile_and_fail(trainer):
    """Let the second layer raise, in the middle of the trial's forward pass."""

    def broken_compile(forward, **options):
        def fail(*args, **kwargs):
            raise RuntimeError("no compiler")

        return fail if forward.__self__ is trainer.actor.layers[1] else forward

    with mock.patch("torch.compile", broken_compile):
        _compile(trainer)


def one_pass(model, flags="", prepare=None):
    """Return the log-probs and gradients of one batch, and the trials' notes."""
    from torch._dynamo.utils import counters

    trainer = build(model, flags)
    if prepare:
        globals()[f"_{prepare}"](trainer)
    samples = samples_of(0)
    return {
        "log_probs": log_probs_of(trainer, samples),
        "gradients": trainer.inspector.gradients(own_batches(trainer, samples)[0]),
        "weights": weights_of(trainer),
        "notes": trainer.notes,
        "compiled_graphs": counters["stats"]["unique_graphs"],
    }


def train(model, flags="", steps=range(3), load=None, save=None, early=False):
    """Train, and return each step's metrics and the final state."""
    trainer = build(model, flags)
    if load:
        trainer.checkpointer.load(load)
    metrics = []
    for step in steps:
        samples = samples_of(step)
        if "--use-kl-loss" in flags:
            reference = log_probs_of(trainer, samples, "reference")
            for sample, log_probs in zip(samples, reference, strict=True):
                sample.ref_log_probs = log_probs
        scale = 1.0
        if early:  # half of the step comes first, with weights that prove to be too large
            first_half, samples, scale = samples[:4], samples[4:], 0.5
            for sample in first_half:
                sample.token_weights = sample.token_weights / scale
            trainer.accumulate(own_batches(trainer, first_half)[0])
        metrics.append(trainer.step(own_batches(trainer, samples)[0], scale)[0])
        trainer.offload_optimizer()
        trainer.offload_weights()
        trainer.reload()
    if save:
        source = {"config": read_config(str(model)), "source": str(model)}
        trainer.checkpointer.save(save, MANIFEST | source)
        trainer.checkpointer.wait()
    return {
        "metrics": metrics,
        "weights": weights_of(trainer),
        "log_probs": log_probs_of(trainer, samples_of(0)),
        "hashes": trainer.checkpointer.hashes(),
    }


def with_adapter(model, adapter, flags=""):
    """Start from a PEFT folder. Return log-probs with and without it, and the merged weights."""
    trainer = build(model, f"--lora-adapter-path {adapter} --use-kl-loss {flags}")
    return {
        "actor": log_probs_of(trainer, samples_of(0)),
        "reference": log_probs_of(trainer, samples_of(0), "reference"),
        "weights": weights_of(trainer),
    }


def critic_checks(model, folder):
    """Run the self-test's checks of the critic, and then step, save and resume it."""
    from rocm_rl.qualify.self_test import critic
    from rocm_rl.run.checks.record import CheckRecord
    from rocm_rl.trainer.weights.shards import all_gather_dicts

    trainer = build(model, "--advantage-estimator ppo")
    samples = critic.fixed_batch(model, trainer.settings, dist.get_world_size())
    batches, indices = own_batches(trainer, samples)
    values = all_gather_dicts(dict(zip(indices, trainer.critic.values(batches), strict=True)))
    values = [values[index] for index in range(len(samples))]
    measured = trainer.critic.gradients(batches)
    record = CheckRecord()
    if measured:
        critic.judge(record, values, measured, model, samples, trainer.settings)

    losses = [trainer.critic.step(batches)["critic/value_loss"] for _ in range(2)]
    source = {"config": read_config(str(model)), "source": str(model)}
    trainer.checkpointer.save(folder, MANIFEST | source)
    resumed = build(model, "--advantage-estimator ppo")
    resumed.checkpointer.load(folder / "iter_0000000")
    hashes = [each.checkpointer.hashes() for each in (trainer, resumed)]
    return {"checks": record.checks, "losses": losses, "hashes": hashes}


def on_megatron(model):
    """Return what `one_pass` and `train` do, from the other backend. Run it as the last case."""
    from rocm_rl.trainer.compat import megatron_cpu
    from rocm_rl.trainer.trainer import MegatronTrainer

    megatron_cpu.install()
    shape = shape_of(read_config(str(model)))
    trainer = MegatronTrainer(settings_of(model), shape, model, device)
    batches = [own_batches(trainer, samples_of(step))[0] for step in range(3)]
    gradients = trainer.inspector.gradients(batches[0])
    metrics = [trainer.step(step_batches)[0] for step_batches in batches]
    log_probs = log_probs_of(trainer, samples_of(0))
    return {"gradients": gradients, "metrics": metrics, "log_probs": log_probs}


def taught(model, teacher):
    trainer = build(model, teacher=teacher)
    return log_probs_of(trainer, samples_of(0), "teacher")


def main(folder, rank):
    global device
    from rocm_rl.plan.build import make_plan
    from rocm_rl.rocm.detect import detect_host
    from rocm_rl.trainer import distributed

    ranks, cases = pickle.loads((folder / "cases").read_bytes())
    layout = f"--train-backend fsdp --no-layout-search --colocate --actor-num-gpus-per-node {ranks}"
    argv = shlex.split(f"--hf-checkpoint {jobs.QWEN3} {jobs.JOB} --rehearse {layout}")
    [run] = make_plan(argv, detect_host()).runs
    os.environ.update(run.env | run.trainer_env | {"OMP_NUM_THREADS": "1"})
    del os.environ["TORCHDYNAMO_DISABLE"]  # only the cases that ask for it compile
    device = distributed.join(run, rank, dist.FileStore(str(folder / "store"), ranks))

    results = {}
    for name, (function, arguments) in cases.items():
        print(f"case {name}", flush=True)
        results[name] = globals()[function](**arguments)
    if rank == 0:
        (folder / "results").write_bytes(pickle.dumps(results))
    dist.barrier()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
