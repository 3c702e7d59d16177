"""Make the `Plan` of a training job.

parse -> resolve (defaults, layout, workarounds, rules) -> tune -> shrink, in a rehearsal -> Plan
"""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from rocm_rl.config import flags as flag_io
from rocm_rl.config import plugin_flags
from rocm_rl.config.errors import Problems, UsageError
from rocm_rl.config.flags import Flags
from rocm_rl.config.settings import Settings
from rocm_rl.models.families import FAMILIES
from rocm_rl.models.parameters import known_parameters
from rocm_rl.models.shape import is_hub_id, read_config
from rocm_rl.plan import blockers, notes, processes, rehearsal, rehearsal_layout, tuning
from rocm_rl.plan.engines import plan_engines
from rocm_rl.plan.eval_engines import eval_engine_faults, plan_eval_engines
from rocm_rl.plan.fixes import does_not_fit
from rocm_rl.plan.forecast.ranges import forecast_of
from rocm_rl.plan.fsdp import window_warnings
from rocm_rl.plan.job_warnings import job_warnings
from rocm_rl.plan.kernel_trials import kernel_notes
from rocm_rl.plan.layout import MEMORY_FRACTION, Layout, evaluate
from rocm_rl.plan.model import ModelSummary, Plan, Run
from rocm_rl.plan.needs import download_bytes, needs_of
from rocm_rl.plan.residency import RESIDENT, resident_flags, stays_resident
from rocm_rl.plan.resolve import ResolvedJob, resolve_job
from rocm_rl.plan.search.advice import what_would_fit
from rocm_rl.plan.search.choice import LayoutChoice
from rocm_rl.plan.self_test import self_test_flags
from rocm_rl.plan.unused_flags import flags_without_effect
from rocm_rl.rocm import shared_gpu
from rocm_rl.rocm.catalogue import ApplicableFault
from rocm_rl.rocm.host import Host
from rocm_rl.rocm.probes import gpu_sharing_error

COMMAND = ["rocm-rl", "train"]


@dataclass(frozen=True)
class _MainRun:
    """The job's own run, at either scale, with what the plan says about it."""

    layout: Layout  # fitted to this host, and still with the real model
    run: Run
    faults: list[ApplicableFault]
    notes: list[str]
    dropped: list[str] = field(default_factory=list)


def make_plan(
    argv: Sequence[str],
    host: Host,
    *,
    recipe: Sequence[str] = (),
    rehearse_for: Host | None = None,
    env: Mapping[str, str] = os.environ,
    from_launcher: bool = False,
    run_dir: Path | None = None,
) -> Plan:
    """Plan a training job, or raise a `UsageError` with all that is wrong with it.

    `argv` is the user's, and overrides a workaround. `recipe` is a suite's, and yields to one.
    A rehearsal runs the job as it would be planned for `rehearse_for`, with its workarounds.
    `run_dir` is the run's folder, in which --load may name a checkpoint.
    """
    is_validated = from_launcher or bool(recipe)
    problems = Problems()
    user_flags = plugin_flags.parse(argv, problems)
    resolve = partial(
        resolve_job,
        recipe_flags=flag_io.parse(recipe),
        user_flags=user_flags,
        host=host,
        rehearse_for=rehearse_for,
        env=env,
        problems=problems,
        is_validated=is_validated,
        run_dir=run_dir,
    )
    with problems.collecting():
        job = resolve()
    problems.raise_if_any()

    keeps_fraction = MEMORY_FRACTION in user_flags
    layout = Layout(job.flags, job.config, job.target, keeps_memory_fraction=keeps_fraction)
    tuned_flags = tuning.tuned_flags(layout, is_validated)
    if stays_resident(tuned_flags):  # the workarounds for offloading no longer apply
        job = resolve(chosen_flags=RESIDENT, layout_choice=job.layout_choice)
        layout = replace(layout, flags=job.flags)
    layout = layout.with_flags(tuned_flags)
    if is_validated and resident_flags(layout):
        # Its config.yaml is planned as a user's job, which offloads only if a flag speaks of it.
        job = replace(job, rerun_flags=job.rerun_flags | {"offload_train_target": "cpu"})
    if job.is_full_scale:
        return _assemble_plan(job, _full_scale_run(job, layout, tuned_flags))
    return _assemble_plan(job, _rehearsal_run(job, layout))


def plan_for_this_host(make: Callable[[Host], Plan], host: Host) -> Plan:
    """Make a plan that is about to run. Whether ranks can share a GPU shows only when two try."""
    plan = make(host)
    if not plan.runs[0].placement.shares_gpu:
        return plan
    refusal = gpu_sharing_error(host)
    if not refusal:
        return plan
    facts = host.facts | {shared_gpu.REFUSAL: refusal}
    return make(host.model_copy(update={"facts": facts}))


def _gpus_if_colocated(run: Run) -> int | None:
    """Return the GPUs that the job would take with --colocate, if it could have that flag."""
    if run.settings.loop.asynchronous or run.placement.nodes > 1:
        return None
    engine_gpus = sum(map(len, run.placement.engines))
    return max(len(run.placement.trainer), engine_gpus)


def _full_scale_run(job: ResolvedJob, layout: Layout, tuned_flags: Flags) -> _MainRun:
    _require_installed(layout.settings, job.host)
    run = _make_run(job, layout).model_copy(update={"converted_copies": job.converted_copies})
    faults = blockers.too_few_gpus(job.host, run.placement.per_node, _gpus_if_colocated(run))
    faults += blockers.too_few_nodes(job.host, run.placement.nodes)
    faults += eval_engine_faults(run)
    if not run.memory.fits:
        fix = what_would_fit(job.draft, layout, run.memory, was_searched=bool(job.layout_choice))
        faults.append(does_not_fit(run.memory, fix))
    run_notes = notes.chosen_flag_notes(tuned_flags, layout.flags, run)
    run_notes += notes.idle_gpu_notes(run, job.host)
    return _MainRun(layout=layout, run=run, faults=faults, notes=run_notes)


def _rehearsal_run(job: ResolvedJob, full_layout: Layout) -> _MainRun:
    flags = rehearsal_layout.fit_platform(full_layout.flags, job.host)
    if "dtype" in job.given_flags:
        flags["dtype"] = job.given_flags["dtype"]
    if "ray_address" not in job.given_flags:  # a target of several nodes has implied it
        flags.pop("ray_address", None)
    fitted = rehearsal_layout.fit_parallelism(flag_io.to_settings(flags), job.host)
    layout = replace(
        full_layout, flags=flags | fitted.flags, host=job.host, on_one_gpu=fitted.on_one_gpu
    )

    miniature = _miniature_layout(layout, layout.flags)
    run = _make_run(job, miniature)
    gpus = 1 if fitted.on_one_gpu else run.placement.per_node
    return _MainRun(
        layout=layout,
        run=run,
        faults=blockers.too_few_gpus(job.host, gpus),
        notes=fitted.notes,
        dropped=rehearsal.differences(full_layout.flags, miniature.flags),
    )


def _miniature_layout(layout: Layout, flags: Flags) -> Layout:
    """Return `layout` with these flags, shrunk to the model's miniature."""
    small_flags, miniature = rehearsal.use_miniature(flags, layout.config)
    return replace(layout, flags=small_flags, config=miniature, is_rehearsal=True)


def _self_test_run(job: ResolvedJob, layout: Layout, given: Settings) -> Run | None:
    is_wanted = given.checks.self_test
    if is_wanted is None:
        has_both_roles = given.has_trainer and given.has_engines
        is_wanted = job.is_full_scale and bool(job.host.gpu) and has_both_roles
    if not is_wanted:
        return None
    return _make_run(job, _miniature_layout(layout, self_test_flags(layout.flags)))


def _make_run(job: ResolvedJob, layout: Layout) -> Run:
    """Turn a layout into a run, with the command and the environment of each process."""
    host = layout.host
    flags = flag_io.without(layout.flags, ["scale"])
    has_family = layout.shape.family in FAMILIES  # --fast-engine has been tested only on these
    if has_family and tuning.supports_fast_engine(layout.settings, host):
        flags.setdefault("fast_engine", True)
    # The layout is settled by now. Only the command still needs the search's switch.
    layout = replace(layout, flags=flag_io.without(flags, ["layout_search"]))
    settings = layout.settings

    evaluation = evaluate(layout)
    placement = evaluation.placement
    engine = plan_engines(layout, evaluation, job.inherited_env, job.workarounds.patches)
    shims = []
    if not placement.devices:
        if not settings.uses_fsdp:
            shims.append(processes.CPU_TRAINER)
        if engine.module:
            shims.append(engine.module)

    trainer_env = processes.trainer_env(settings, host, placement, job.inherited_env)
    return Run(
        argv=COMMAND + flag_io.render(flags),
        env=job.workarounds.env | processes.shared_env(settings, host, placement),
        trainer_env=job.workarounds.trainer_env | trainer_env,
        scale="rehearsal" if layout.is_rehearsal else "full",
        platform=host.platform,
        peak_tflops=host.gpu.bf16_tflops if host.gpu else None,
        placement=placement,
        memory=evaluation.memory,
        engine=engine,
        eval_engines=plan_eval_engines(
            layout, placement, job.inherited_env, job.workarounds.patches
        ),
        shims=shims,
        settings=settings,
        shape=layout.shape,
        miniature=layout.config if layout.is_rehearsal else None,
    )


def _require_installed(settings: Settings, host: Host) -> None:
    if settings.layers.transformer_impl == "transformer_engine" and "te" not in host.stack:
        need = "--transformer-impl transformer_engine needs Transformer Engine"
    elif settings.engine.engine == "sglang" and "sglang" not in host.stack:
        need = "--engine sglang needs sglang"
    elif settings.layers.gradient_accumulation_fusion and "wgrad_extension" not in host.stack:
        need = "--gradient-accumulation-fusion needs Apex's fused_weight_gradient_mlp_cuda"
    elif settings.uses_fsdp and settings.lora.lora_rank and host.facts and not find_spec("peft"):
        need = "LoRA under FSDP needs peft"
    else:
        return
    raise UsageError(f"{need}, which is not installed.")


def _model_download_bytes(job: ResolvedJob) -> int:
    if not job.is_full_scale:
        return 0
    names = [job.flags["hf_checkpoint"], job.flags.get("ref_load")]
    total = download_bytes(names, job.config, job.host)
    teacher = job.flags.get("opd_teacher_load")
    if teacher and is_hub_id(teacher):
        total += download_bytes([teacher], read_config(teacher), job.host)
    return total


def _assemble_plan(job: ResolvedJob, main: _MainRun) -> Plan:
    choice = job.layout_choice or LayoutChoice()
    run = main.run.model_copy(update={"alternatives": choice.alternatives})
    faults = job.faults + main.faults
    if not any(fault.action == "blocking" for fault in faults):
        run = run.model_copy(update={"forecast": forecast_of(run, job.host)})
    given = flag_io.to_settings(job.given_flags)
    dropped = list(main.dropped)
    if run.placement.transfer == "ipc" and not given.resources.colocate:
        dropped.append("separate GPUs for trainer and engines: they share, and weights move by IPC")
    model = ModelSummary(
        name=given.model.hf_checkpoint,
        family=main.layout.shape.family,
        parameters=known_parameters(job.config),
    )
    lacks_gpus = any(fault.id == "too-few-gpus" for fault in faults)  # for its self-test too
    plan_notes = job.notes + choice.notes + main.notes
    plan_notes += notes.run_notes(job.given_flags, run) + kernel_notes(run)
    warnings = job_warnings(given, run, job.host) + window_warnings(run, job.config)
    return Plan(
        command=COMMAND + flag_io.render(job.given_flags),
        scale=run.scale,
        host=job.host,
        model=model,
        runs=[run],
        needs=needs_of([run], _model_download_bytes(job)),
        self_test=None if lacks_gpus else _self_test_run(job, main.layout, given),
        faults=faults,
        avoided=job.workarounds.avoided,
        warnings=job.workarounds.warnings + warnings,
        notes=plan_notes,
        without_effect=flags_without_effect(job.given_flags, run),
        dropped=dropped,
        job_flags=job.rerun_flags,
    )
