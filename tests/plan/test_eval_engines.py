"""The plans of jobs with --eval-num-gpus."""

import pytest

from rocm_rl.config.errors import UsageError
from tests import jobs

EVAL = "--eval-prompt-data aime aime.jsonl --eval-interval 2"


def test_the_engines_get_gpus_and_a_width_of_their_own():
    layout = "--colocate --actor-num-gpus-per-node 4 --rollout-num-gpus-per-engine 1"
    own = "--eval-num-gpus 4 --eval-num-gpus-per-engine 2"
    run = jobs.plan(f"{EVAL} {layout} {own}", "mi300x").runs[0]
    assert run.placement.eval_engines == [[4, 5], [6, 7]]
    assert run.placement.describe()["eval engine 1"] == "GPU 6,7"

    engine = run.eval_engines.engine
    assert engine.args[engine.args.index("--tp-size") + 1] == "2"
    assert "--enable-memory-saver" not in engine.args
    assert engine.env[1]["HIP_VISIBLE_DEVICES"].startswith("6,7,")
    assert run.trainer_env["NCCL_CUMEM_ENABLE"] == "0"  # as in the engines that it broadcasts to


@pytest.mark.parametrize("target", ["mi300x:8", "mi300x:24"])
@pytest.mark.parametrize("colocate", ["", "--colocate"])
def test_the_search_leaves_those_gpus_free(target, colocate):
    plan = jobs.plan(f"{EVAL} --eval-num-gpus 2 {colocate}", target, search=True)
    placement = plan.runs[0].placement
    eval_slots = {slot for slots in placement.eval_engines for slot in slots}
    assert not plan.blocking
    assert len(eval_slots) == 2
    assert eval_slots.isdisjoint(set(placement.trainer).union(*placement.engines))


def test_those_gpus_count_among_the_jobs():
    plan = jobs.plan(f"{EVAL} --colocate --actor-num-gpus-per-node 8 --eval-num-gpus 1", "mi300x")
    assert [fault.id for fault in plan.blocking] == ["too-few-gpus"]


def test_a_model_that_one_gpu_cannot_hold_needs_a_wider_engine():
    flags = f"{EVAL} --eval-num-gpus 8 --lora-rank 8 --colocate"
    model = jobs.public_data("recipes/models/Qwen3-235B-A22B")
    narrow = jobs.plan(flags, "mi300x:32", model, search=True)
    assert "--eval-num-gpus-per-engine" in narrow.blocking[0].fix
    wide = jobs.plan(f"{flags} --eval-num-gpus-per-engine 8", "mi300x:32", model, search=True)
    assert not wide.blocking


def test_without_an_interval_no_gpu_is_taken():
    plan = jobs.plan("--eval-num-gpus 2", "mi300x")
    assert not plan.runs[0].placement.eval_engines
    assert "--eval-num-gpus" in plan.without_effect


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--eval-num-gpus 3 --eval-num-gpus-per-engine 2", "cannot form engines"),
        ("--eval-num-gpus 1 --debug-rollout-only", "both generates and trains"),
        ("--eval-num-gpus 1 --eval-max-in-flight 2", "no evaluation is queued"),
    ],
)
def test_what_cannot_work_is_refused(flags, message):
    with pytest.raises(UsageError, match=message):
        jobs.plan(f"{EVAL} {flags}", "mi300x")


def test_the_search_fills_the_gpus_that_evaluation_leaves():
    plan = jobs.plan(
        f"{EVAL} --eval-num-gpus 1 --rollout-num-gpus-per-engine 1", "mi300x:8", search=True
    )
    assert not plan.blocking
    assert plan.runs[0].placement.gpus_in_use == 7
