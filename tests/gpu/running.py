"""Jobs on one GPU, planned as for an MI355X node. Their run folders are kept, under runs/."""

import json
import shlex

from rocm_rl.run.report.run_folder import new_run_dir
from tests import jobs

FOLDER = new_run_dir("gpu")
# The kernels of SGLang that every GPU has. Few graph sizes make a short start.
PORTABLE = (
    "--sglang-attention-backend triton --sglang-mm-attention-backend triton_attn "
    "--sglang-sampling-backend pytorch --sglang-grammar-backend none "
    "--sglang-disable-prefill-cuda-graph "
    "--sglang-cuda-graph-bs 1 16 --sglang-max-running-requests 16 "
    "--sglang-sleep-on-idle"
)
REHEARSAL = "--rehearse --rehearse-for mi355x --no-layout-search"  # each test names its layout
JOB = f"{jobs.JOB} --num-rollout 2 {REHEARSAL} {PORTABLE}"
TP2 = "--tensor-model-parallel-size 2 --sequence-parallel"
EAGLE = (
    "--sglang-speculative-algorithm EAGLE "
    "--sglang-speculative-num-steps 2 --sglang-speculative-eagle-topk 1 "
    "--sglang-speculative-num-draft-tokens 3 --enable-mtp-training"
)
MIMO = f"--hf-checkpoint {jobs.MIMO} --sglang-trust-remote-code"
# On ROCm, SGLang never fuses GLM's shared expert with the routed ones.
GLM47 = f"--hf-checkpoint {jobs.GLM47} --sglang-disable-shared-experts-fusion"
TRACEBACK_LINES = 100


def print_tracebacks(folder):
    """Print each log's first traceback. The job's own message has only its last line."""
    for log in sorted(folder.rglob("*.log")):
        _, marker, rest = log.read_text(errors="replace").partition("Traceback (most recent")
        if marker:
            print(log, *(marker + rest).splitlines()[:TRACEBACK_LINES], sep="\n")


def run(command, name, flags, status=0):
    done = jobs.cli(command, *shlex.split(f"{JOB} {flags}"), "--run-dir", FOLDER / name)
    print(done.stdout, done.stderr)
    if done.returncode != status:
        print_tracebacks(FOLDER / name)
    assert done.returncode == status
    return jobs.Finished(FOLDER / name)


def planned(finished):
    return json.loads((finished.folder / "plan.json").read_text())["runs"][0]
