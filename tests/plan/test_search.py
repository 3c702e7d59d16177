"""The layout search, against brute force and against the job's own validation."""

import json
import random
import re
import shlex
from contextlib import suppress
from itertools import product

import pytest

from rocm_rl.cli import main
from rocm_rl.config import flags as flag_io
from rocm_rl.config.errors import Problems, UsageError
from rocm_rl.plan.blockers import job_tp_faults
from rocm_rl.plan.build import make_plan
from rocm_rl.plan.resolve import resolve_job
from rocm_rl.plan.rules import layout_problems
from rocm_rl.plan.search.choice import _alternatives
from rocm_rl.plan.search.ranking import ranked_layouts
from rocm_rl.plan.search.rating import Rating, rate
from rocm_rl.qualify.parity.planning import plan_job_parity
from rocm_rl.rocm.host import target_host
from rocm_rl.run.launch.run_record import layout_record
from rocm_rl.run.report import plan_text
from tests import jobs

BATCH = "--rollout-batch-size 32 --n-samples-per-prompt 8 --rollout-max-response-len 8192"
SFT = "--loss-type sft_loss --n-samples-per-prompt 1"
RELEASED = jobs.ROOT / "tests" / "released"


def plan(flags="", target="mi300x:8", model=jobs.QWEN3, **options):
    return jobs.plan(f"{BATCH} {flags}", target, model, search=True, **options)


def argv_of(flags, model):
    return shlex.split(f"--hf-checkpoint {model} {jobs.JOB} {BATCH} {flags}")


def used_gpus(run):
    return len(set(run.placement.trainer).union(*run.placement.engines))


def layout_of(run):
    return run.placement.trainer, run.placement.engines, run.settings.parallel


def pasted_flags(searched):
    """Return the flags that the plan's note offers to paste, if it has changed the job."""
    match = re.search(r"chose this layout: (.*?)\. A flag", " ".join(searched.notes))
    return match[1] if match else ""


def check_valid(searched):
    """Check the job by the rules, and its self-test, which is a miniature on the same layout."""
    assert not searched.blocking
    for run in filter(None, (searched.runs[0], searched.self_test)):
        assert not job_tp_faults(run.settings, run.shape)
        assert not list(layout_problems(run.settings, run.shape))


def random_job(rng):
    model = rng.choice([jobs.QWEN3, jobs.QWEN35, jobs.MIMO, jobs.QWEN3_MOE, jobs.GLM47])
    gpus = rng.choice([2, 4] if model in (jobs.QWEN3_MOE, jobs.GLM47) else [2, 3, 4, 6, 8])
    target = f"{rng.choice(['mi300x', 'mi355x', 'h100'])}:{gpus}"
    flags = [
        rng.choice(["", "--colocate", "--colocate", "--async", "--fully-async"]),
        f"--rollout-batch-size {rng.choice([3, 16, 64])}",
        f"--rollout-max-response-len {rng.choice([512, 4096, 12000])}",
        rng.choice(["", "", "--lora-rank 16", "--use-kl-loss", "--micro-batch-size 1"]),
        rng.choice(["", "", "--tensor-model-parallel-size 2", "--rollout-num-gpus-per-engine 2"]),
    ]
    return model, target, " ".join(flags)


def every_layout(gpus, shape, colocated):
    """Yield all flags on one node, valid or not. This shares no code with the search's lists."""
    sizes = range(1, gpus + 1)
    expert_sizes = sizes if shape.experts else [1]
    for trainer, tp, pp, ep, width in product(sizes, sizes, sizes, expert_sizes, (1, 2, 4, 8)):
        rollout = (trainer if colocated else gpus - trainer) // width * width
        if trainer % (tp * pp) or trainer % (ep * pp) or not rollout:
            continue
        flags = {
            "actor_num_gpus_per_node": trainer,
            "tensor_model_parallel_size": tp,
            "sequence_parallel": tp > 1,
            "pipeline_model_parallel_size": pp,
            "expert_model_parallel_size": ep,
            "expert_tensor_parallel_size": 1,
            "balance_data": True,
            "rollout_num_gpus": rollout,
            "rollout_num_gpus_per_engine": width,
        }
        if shape.layers % pp:
            earlier_stages = (shape.layers // pp + 1) * (pp - 1)
            flags["decoder_last_pipeline_num_layers"] = shape.layers - earlier_stages
        yield flags
        yield flags | {"optimizer_cpu_offload": True}


@pytest.mark.parametrize("seed", range(16))
def test_the_search_is_as_good_as_brute_force_and_its_choice_is_valid(seed):
    model, target, flags = random_job(random.Random(seed))
    host = target_host(target)
    given = flag_io.parse(argv_of(flags, model))
    job = resolve_job(
        recipe_flags={},
        user_flags=given,
        host=host,
        rehearse_for=None,
        env={},
        problems=Problems(),
    ).draft
    ratings = []
    for layout in every_layout(len(host.free_gpus), job.layout.shape, "colocate" in given):
        if all(given.get(name, value) == value for name, value in layout.items()):
            ratings.append(rate(job, layout))
    fitting = [rating for rating in ratings if rating and rating.fits]

    if not fitting:
        with suppress(UsageError):
            assert plan(flags, target, model).blocking
        return
    searched = plan(flags, target, model)
    check_valid(searched)
    brute_force = min(fitting, key=lambda rating: rating.rank)
    chosen = ranked_layouts(job)[0]
    assert chosen.has_margin >= brute_force.has_margin
    if chosen.has_margin == brute_force.has_margin:
        assert chosen.cost <= 1.02 * brute_force.cost
    assert given.items() <= flag_io.parse(searched.runs[0].argv[2:]).items()

    pasted = plan(f"{flags} --no-layout-search {pasted_flags(searched)}", target, model)
    assert not pasted.blocking
    assert layout_of(pasted.runs[0]) == layout_of(searched.runs[0])


@pytest.mark.parametrize("flags", ["", "--colocate", "--debug-rollout-only", SFT])
def test_a_job_takes_all_free_gpus_with_a_margin_and_learns_the_same(flags):
    host = target_host("mi300x:8").model_copy(
        update={"free_gpus": ("1", "2", "5", "7"), "busy_gpus": ("0", "3", "4", "6")}
    )
    [run] = make_plan(argv_of(flags, jobs.QWEN3), host, env={}).runs
    assert run.placement.devices == ["1", "2", "5", "7"]
    assert used_gpus(run) == 4
    assert run.memory.peak <= 0.95 * run.memory.capacity

    [default] = make_plan(argv_of(f"{flags} --no-layout-search", jobs.QWEN3), host, env={}).runs
    assert used_gpus(default) <= 2
    for section in ("model", "rollout", "algorithm", "loop", "lora"):
        assert getattr(run.settings, section) == getattr(default.settings, section)
    assert run.settings.step_samples == default.settings.step_samples


def test_each_alternative_can_be_pasted_and_is_as_slow_as_it_says():
    [run] = plan("--colocate", model=jobs.QWEN35).runs
    assert len(run.alternatives) == 3
    for alternative in run.alternatives:
        other = plan(f"--colocate {shlex.join(alternative.flags)}", model=jobs.QWEN35)
        assert not other.blocking
        ratio = other.runs[0].forecast.expected_seconds / run.forecast.expected_seconds
        assert ratio == pytest.approx(alternative.relative_time, rel=0.05)


def test_a_layout_that_meets_a_fault_is_not_listed_for_a_trifling_gain():
    def rating(gpus, seconds, faults):
        return Rating(
            flags={"actor_num_gpus_per_node": gpus},
            fits=True,
            has_margin=True,
            peak=0,
            seconds=seconds,
            faults=faults,
            has_serious_fault=bool(faults),
            idle_gpus=0,
            cost=seconds * 3 ** len(faults),
        )

    def listed_faults(seconds_with_fault):
        best, *next_best = [rating(gpus, 100 + gpus, []) for gpus in range(1, 5)]
        alternatives = _alternatives(best, [*next_best, rating(8, seconds_with_fault, ["hang"])])
        return [alternative.faults for alternative in alternatives]

    assert listed_faults(100) == [[], [], []]
    assert listed_faults(80) == [[], [], ["hang"]]


def test_a_layout_with_a_known_fault_is_passed_over():
    hang = "rccl-8-rank-param-groups-hang"  # MiMo's, on eight trainer ranks of gfx950
    on_mi355x = plan("--colocate", "mi355x:8", jobs.MIMO)
    assert hang not in [fault.id for fault in on_mi355x.faults]
    assert len(on_mi355x.runs[0].placement.trainer) < 8
    assert len(plan("--colocate", "mi300x:8", jobs.MIMO).runs[0].placement.trainer) == 8


def test_gpus_stay_idle_rather_than_meet_a_hang_and_the_plan_says_so():
    planned = plan("--colocate", "mi355x:16", jobs.MIMO)
    assert len(planned.runs[0].placement.trainer) < 8
    assert "Using more would meet rccl-8-rank-param-groups-hang." in " ".join(planned.notes)
    assert "idle" not in " ".join(plan("--colocate").notes)


def test_a_small_gain_does_not_buy_a_fault_and_a_large_one_lists_the_way_around_it():
    capture = "rocm720-watchdog-breaks-capture"  # of an engine on several GPUs
    assert capture not in [fault.id for fault in plan("--colocate", model=jobs.QWEN35).faults]

    planned = plan("--colocate --rollout-batch-size 128", model=jobs.QWEN3_MOE)
    assert capture in [fault.id for fault in planned.faults]
    assert f"avoids {capture}: " in plan_text.full_text(planned)
    [safe] = [other for other in planned.runs[0].alternatives if capture in other.avoids]
    flags = f"--colocate --rollout-batch-size 128 {shlex.join(safe.flags)}"
    assert capture not in [fault.id for fault in plan(flags, model=jobs.QWEN3_MOE).faults]


@pytest.mark.parametrize(
    "flags", ["--sglang-ep-size 4", "--sglang-enable-dp-attention --sglang-dp-size 4"]
)
def test_an_engine_is_wide_enough_for_sglangs_own_parallelism(flags):
    [run] = plan(f"--colocate {flags}", "mi355x:8", jobs.QWEN3_MOE).runs
    assert run.settings.resources.rollout_num_gpus_per_engine % 4 == 0


@pytest.mark.parametrize("target", ["mi300x:8", "mi355x:8", "mi355x:32"])
def test_experts_are_spread_over_one_node(target):
    [run] = plan("--colocate", target, jobs.QWEN3_MOE).runs
    assert run.settings.parallel.expert_model_parallel_size == 8


@pytest.mark.parametrize(("flags", "target"), [("", "h200:1"), ("--rollout-num-gpus 8", "h200:8")])
def test_a_job_with_no_gpu_left_for_a_role_is_told_to_colocate(flags, target):
    [fault] = plan(flags, target).blocking
    assert "Add --colocate" in fault.fix
    assert not plan(f"{flags} --colocate", target).blocking
    [fault] = plan(f"{flags} --fully-async", target).blocking
    assert "--colocate" not in fault.fix


def test_a_users_algorithm_sees_whole_samples_unless_its_user_asks_for_cp():
    def cp(flags):
        few = "--rollout-batch-size 1 --rollout-max-response-len 32768"
        unsplit = "--tensor-model-parallel-size 1 --pipeline-model-parallel-size 1"
        [run] = plan(f"--colocate --n-samples-per-prompt 2 {few} {unsplit} {flags}", "h200:8").runs
        return run.settings.parallel.context_parallel_size

    own = "--custom-algorithm-path rocm_rl.algorithms.grpo:GRPO"
    assert cp("") > 1
    assert cp(own) == 1
    assert cp(f"{own} --context-parallel-size 2") == 2


def test_several_nodes_are_planned_without_an_address_and_none_beyond_them():
    [run] = plan("--colocate", "mi355x:32").runs
    assert (run.placement.nodes, run.placement.per_node, used_gpus(run)) == (4, 8, 32)
    [fault] = plan("--actor-num-nodes 4 --actor-num-gpus-per-node 8", "mi355x:32").blocking
    assert "needs 5 nodes, and the target has 4" in fault.cause


def test_on_a_cluster_of_unknown_size_a_job_fills_only_the_nodes_that_it_names():
    [run] = plan("--ray-address auto --actor-num-nodes 2 --actor-num-gpus-per-node 8").runs
    assert (run.placement.nodes, len(run.placement.trainer), used_gpus(run)) == (3, 16, 24)


def test_a_rehearsal_has_the_chosen_layout_and_joins_no_cluster():
    flags = "--colocate --rollout-batch-size 8"
    [full] = plan(flags, "mi355x:16", jobs.QWEN3_MOE).runs
    meant_for = target_host("mi355x:16")
    [small] = plan(f"{flags} --rehearse", "h200:1", jobs.QWEN3_MOE, rehearse_for=meant_for).runs
    assert small.placement.engines == full.placement.engines
    last_stage = {"decoder_last_pipeline_num_layers"}  # a miniature has fewer layers
    sizes = [run.settings.parallel.model_dump(exclude=last_stage) for run in (small, full)]
    assert sizes[0] == sizes[1]
    assert len(small.placement.trainer) == 16
    assert small.settings.resources.ray_address is None


def test_a_rehearsal_allows_for_the_checkpoints_that_only_the_full_job_saves():
    # Offloading, which two GPUs need, fits in this host's memory only without a checkpoint's copy.
    facts = {"memory_bytes": 500 * 10**9}
    host = target_host("mi300x:2").model_copy(update={"facts": facts})
    offloads = {}
    for flags in ("", "--rehearse", "--no-save"):
        [run] = make_plan(argv_of(f"--colocate {flags}", jobs.QWEN3_MOE), host, env={}).runs
        offloads[flags] = run.settings.optimizer.optimizer_cpu_offload
    assert offloads == {"": False, "--rehearse": False, "--no-save": True}


def test_parity_checks_the_layout_that_the_job_would_have():
    flags = flag_io.parse(argv_of("--colocate", jobs.QWEN3_MOE))
    [check] = plan_job_parity(flags, 64, target_host("mi300x:8")).runs
    [job] = plan("--colocate", model=jobs.QWEN3_MOE).runs
    assert layout_of(check) == layout_of(job)


def save_checkpoint(folder, run):
    """Write the parts of a checkpoint that the plan reads."""
    checkpoint = folder / "iter_0000003"
    checkpoint.mkdir(parents=True)
    (folder / "latest_checkpointed_iteration.txt").write_text("3")
    trainer = {"ranks": len(run.placement.trainer), "device": "cuda", **dict(run.settings.parallel)}
    (checkpoint / "manifest.json").write_text(json.dumps({"layout": trainer}))
    (checkpoint / "run.json").write_text(json.dumps({"layout": layout_record(run.settings)}))


def test_a_resume_keeps_its_layout_unless_it_is_told_otherwise_or_cannot(tmp_path):
    slow = "--actor-num-gpus-per-node 2 --pipeline-model-parallel-size 2 --rollout-num-gpus 2"
    [first] = plan(f"{slow} --rollout-num-gpus-per-engine 2 --optimizer-cpu-offload").runs
    save_checkpoint(tmp_path / "checkpoints", first)
    for load in (tmp_path, tmp_path / "checkpoints/iter_0000003", "{run_dir}/checkpoints"):
        [resumed] = plan(f"--load {load}", run_dir=tmp_path).runs
        assert layout_of(resumed) == layout_of(first)
        assert resumed.settings.optimizer.optimizer_cpu_offload

    [new_engines] = plan(f"--load {tmp_path} --rollout-num-gpus-per-engine 1").runs
    assert new_engines.settings.parallel == first.settings.parallel
    assert len(new_engines.placement.engines) == 6
    [told] = plan(f"--load {tmp_path} --pipeline-model-parallel-size 1").runs
    assert used_gpus(told) == 8
    [one_engine] = plan(f"--load {tmp_path}", "mi300x:3").runs
    assert one_engine.settings.parallel == first.settings.parallel
    smaller_host = plan(f"--load {tmp_path}", "mi300x:2")
    assert not smaller_host.blocking
    assert "cannot keep the checkpoint's layout" in " ".join(smaller_host.notes)


@pytest.mark.parametrize("folder", ["01371fa/checkpoints", "3b87562/master/checkpoints"])
def test_a_released_checkpoint_resumes_on_the_gpus_that_it_had(folder):
    [run] = plan(f"--load {RELEASED / folder}").runs
    assert (run.placement.trainer, run.placement.engines) == ([0], [[1]])


def test_a_damaged_checkpoint_is_left_for_the_launch_to_report(tmp_path):
    (tmp_path / "manifest.json").write_text('{"layout": {"ranks": "many"}}')
    assert used_gpus(plan(f"--load {tmp_path}").runs[0]) == 8


def test_a_job_with_other_problems_is_refused_for_those():
    with pytest.raises(UsageError, match="--use-routing-replay needs a model with experts"):
        plan("--use-routing-replay")


def test_layout_flags_that_do_not_fit_are_answered_with_some_that_do():
    flags = "--colocate --actor-num-gpus-per-node 1"
    [fault] = plan(flags, model=jobs.QWEN3_MOE).blocking
    better = re.fullmatch(r"It fits with (.*)\.", fault.fix)[1]
    assert not plan(f"{flags} {better}", model=jobs.QWEN3_MOE).blocking


def check_statement(fix, kind, gpus, flags, model):
    """Plan each job that the fix of a job that does not fit says would."""
    assert f"no layout that fits on {gpus} GPU" in fix
    on_more_gpus = re.findall(r"(?:It|With (--[\w-]+ \d+) it) fits on (\d+) GPUs", fix)
    on_these_gpus = re.findall(r"with (--[\w-]+(?: \d+)?)", fix)
    too_few = re.findall(r"none on up to (\d+)", fix)
    assert on_more_gpus or too_few, fix
    for change, needed in on_more_gpus:
        assert int(needed) > gpus
        assert not plan(f"{flags} {change}", f"{kind}:{needed}", model).blocking
    for change in on_these_gpus:
        assert not plan(f"{flags} {change}", f"{kind}:{gpus}", model).blocking
    for most in too_few:
        assert plan(flags, f"{kind}:{most}", model).blocking


def test_a_job_that_cannot_fit_is_told_what_would():
    [fault] = plan("", "h100:2", jobs.QWEN3_MOE).blocking
    assert "--lora-rank" in fault.fix
    assert "It fits on" in fault.fix
    check_statement(fault.fix, "h100", 2, "", jobs.QWEN3_MOE)
    [fault] = plan("--colocate", "h100:1", jobs.QWEN3_MOE).blocking  # two would not do either
    check_statement(fault.fix, "h100", 1, "--colocate", jobs.QWEN3_MOE)


def check_public_models(kind, gpus, flags):
    trainable = 0
    for model in sorted(jobs.public_data("recipes/models").iterdir()):
        try:
            jobs.plan("", "cpu", model)
        except UsageError:
            continue
        trainable += 1
        planned = plan(flags, f"{kind}:{gpus}", model)
        if planned.blocking:
            [fault] = planned.blocking
            check_statement(fault.fix, kind, gpus, flags, model)
        else:
            check_valid(planned)
            avoids_fault = "Using more would meet" in " ".join(planned.notes)
            assert avoids_fault or used_gpus(planned.runs[0]) >= gpus / 2, model.name
    assert trainable >= 15


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["", "--colocate"])
@pytest.mark.parametrize("gpus", [8, 16, 32])
@pytest.mark.parametrize("kind", ["mi300x", "mi355x"])
def test_every_trainable_public_model_gets_a_layout_or_a_true_statement(kind, gpus, flags):
    check_public_models(kind, gpus, flags)


def ready_jobs():
    """Yield each ready job with each target that its opening comment plans it for."""
    for name in ("qwen3-32b", "qwen3-235b-a22b", "glm-4.5"):
        file = jobs.ROOT / "examples" / "large" / f"{name}.yaml"
        targets = re.findall(r"rocm-rl plan .*--target (\S+)", file.read_text())
        assert [target.partition(":")[0] for target in targets] == ["mi300x", "mi355x"]
        for target in targets:
            yield pytest.param(file, target, id=f"{name}-{target}")


@pytest.mark.parametrize(("file", "target"), list(ready_jobs()))
def test_a_ready_job_fills_its_target_with_a_margin(file, target, capsys):
    name = re.search(r"hf_checkpoint: \S+/(\S+)", file.read_text())[1]
    model = jobs.public_data(f"recipes/models/{name}")
    command = ["plan", "--config", str(file), "--target", target, "--json"]
    assert main([*command, "--", "--hf-checkpoint", str(model)]) == 0
    planned = json.loads(capsys.readouterr().out)
    [run] = planned["runs"]
    slots = set(run["placement"]["trainer"]).union(*run["placement"]["engines"])
    assert len(slots) == int(target.partition(":")[2])
    assert run["memory"]["requests_that_fit"] >= 32
    assert "tight" not in " ".join(planned["notes"])
