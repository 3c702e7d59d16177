"""The self-test's gradient check on real trainer ranks, without Ray or an engine.

`python -m tests.gradient_ranks FOLDER RANK` runs FOLDER's cases. Each is the flags of a rehearsal.
The ranks share a GPU if there is one.
"""

import os
import pickle
import shlex
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import torch.distributed as dist

from rocm_rl.models.miniature.cache import ensure_miniature
from rocm_rl.plan.build import make_plan
from rocm_rl.rocm.detect import detect_host
from rocm_rl.rocm.host import target_host
from rocm_rl.run.checks.record import CheckFailed, CheckRecord
from rocm_rl.trainer.batching import schedule
from rocm_rl.trainer.record import records_of
from tests import jobs
from tests.trainer.integration.ranks import run_ranks


def check_gradients(folder, ranks, cases):
    """Run the cases, and return each one's checks by name."""
    host = detect_host()
    runs = {}
    for name, flags in cases.items():
        layout = f"--no-layout-search --colocate --actor-num-gpus-per-node {ranks}"
        argv = shlex.split(f"{jobs.JOB} --rehearse --self-test {layout} {flags}")
        runs[name] = make_plan(argv, host, rehearse_for=target_host("mi355x")).self_test
        assert len(runs[name].placement.trainer) == ranks
    miniatures = {run.settings.model.hf_checkpoint: run.miniature for run in runs.values()}
    with ThreadPoolExecutor(host.cores) as pool:
        list(pool.map(ensure_miniature, miniatures.values()))
    return run_ranks("tests.gradient_ranks", folder, ranks, runs)


def _check(run, device):
    from megatron.core import parallel_state

    from rocm_rl.qualify.self_test import gradients
    from rocm_rl.trainer.trainer import MegatronTrainer

    settings, folder = run.settings, Path(run.settings.model.hf_checkpoint)
    trainer = MegatronTrainer(settings, run.shape, folder, device)
    replicas = parallel_state.get_data_parallel_world_size()
    samples = gradients.fixed_batch(folder, settings, replicas)
    lengths = [len(sample.tokens) for sample in samples]
    batches = schedule(lengths, replicas, settings.batching, settings.batching.max_tokens_per_gpu)
    records = records_of(samples, batches[parallel_state.get_data_parallel_rank()])
    measured = trainer.inspector.gradients(records)
    record = CheckRecord()
    if measured:
        with suppress(CheckFailed):
            gradients.judge(record, measured, folder, samples, settings)
        print(
            *record.checks.values(), trainer.attention_backend, *trainer.notes, sep="\n", flush=True
        )
    return record.checks


def main(folder, rank):
    ranks, runs = pickle.loads((folder / "cases").read_bytes())
    # The set-up of a process is made once, so it is that of the case which needs the most.
    first = max(
        runs.values(),
        key=lambda run: (
            run.settings.layers.transformer_impl != "local",
            bool(run.shape.delta_net),
        ),
    )
    os.environ.update(first.env | first.trainer_env | {"OMP_NUM_THREADS": "1"})
    from rocm_rl.engine.transformers_engine import load_plain_model
    from rocm_rl.trainer import distributed

    # transformers must import each model before Megatron has imported FLA.
    for run in runs.values():
        load_plain_model(Path(run.settings.model.hf_checkpoint), "auto")
    device = distributed.join(first, rank, dist.FileStore(str(folder / "store"), ranks))
    from rocm_rl.qualify.injected_bugs.in_trainer import trainer_bug

    results = {}
    for name, run in runs.items():
        if rank == 0:
            print(f"case {name}", flush=True)
        distributed.init_model_parallel(run.settings.parallel)
        with trainer_bug(run.settings):
            results[name] = _check(run, device)
    if rank == 0:
        (folder / "results").write_bytes(pickle.dumps(results))
    dist.barrier()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
