"""Run a plan's trials, pick each one's winner, and give the plan those kernels."""

import json
import shlex
from pathlib import Path
from typing import Any

from rocm_rl.cluster.candidate_processes import Measurement
from rocm_rl.config import secrets
from rocm_rl.config.errors import RunError
from rocm_rl.config.flags import Flags, render
from rocm_rl.config.hub import folder_of
from rocm_rl.plan.forecast.trial_rates import remember_rate, trial_flops
from rocm_rl.plan.kernel_trials import SHARED_PROMPTS, Trial, trials_of, with_kernels
from rocm_rl.plan.model import Plan, Run
from rocm_rl.rocm.host import GIB
from rocm_rl.run.launch import resume
from rocm_rl.run.report.run_folder import RunFolder
from rocm_rl.run.report.screen import Screen
from rocm_rl.run.trials import cache
from rocm_rl.run.trials.cache import Measurements
from rocm_rl.run.trials.placing import measure_on_trainer_gpu
from rocm_rl.trainer.checkpoint import store

FILE = "kernels.json"
TIE = 0.02  # times that differ by less than this share count as equal
LAST_RESORT: Flags = {"attention_backend": "sdpa"}
MEMORY_MARGIN = GIB  # of what the plan sets aside for each process's runtime


def _correct(measurements: Measurements) -> Measurements:
    return {name: result for name, result in measurements.items() if result.status == "correct"}


def fastest(measurements: Measurements) -> str:
    """Return the fastest correct candidate. The earlier one wins a tie; the vendor's is first."""
    times = {name: result.seconds or 0 for name, result in _correct(measurements).items()}
    limit = min(times.values()) * (1 + TIE)
    return next(name for name, seconds in times.items() if seconds <= limit)


def _within_planned_memory(trial: Trial, measurements: Measurements) -> Measurements:
    """Rule out candidates that take far more memory than planned, unless all correct ones do."""
    if trial.planned_bytes is None:
        return measurements
    correct = _correct(measurements)
    too_large = {}
    for name, result in correct.items():
        excess = (result.peak_bytes or 0) - trial.planned_bytes
        if excess > MEMORY_MARGIN:
            detail = f"{excess / GIB:.1f} GiB more than was planned"
            too_large[name] = result.model_copy(update={"status": "too large", "detail": detail})
    if len(too_large) == len(correct):
        return measurements
    return measurements | too_large


def _kernels_of_checkpoint(run: Run, run_dir: Path) -> Flags:
    """Return the kernel flags of the job that this one resumes."""
    settings = run.settings.checkpoints
    load = folder_of(settings.load, run_dir)
    checkpoint = store.find(load, settings.ckpt_step) if load else None
    if not checkpoint:
        return {}
    try:
        stored = json.loads((checkpoint / resume.RECORD_FILE).read_bytes())
    except (OSError, ValueError):  # loading the checkpoint reports any damage
        return {}
    return stored.get("kernels", {})


def _describe(name: str, result: Measurement) -> str:
    text = f"{name} {result.status}"
    if result.status == "correct" and result.seconds:
        text = f"{name} {1000 * result.seconds:.2f} ms"
    if result.detail:
        text += f" ({result.detail})"
    return text


def _describe_all(measurements: Measurements) -> str:
    return "; ".join(_describe(name, result) for name, result in measurements.items())


def _last_resort(
    trial: Trial, measurements: Measurements, folder: RunFolder, screen: Screen
) -> Flags:
    """When no candidate is correct, return the flags of plain SDPA, or raise if that was one."""
    problem = (
        f"No kernel for the trainer's {trial.kind} passed its trial: "
        f"{_describe_all(measurements)}. See {folder.path / FILE}"
    )
    if trial.kind != "attention" or LAST_RESORT in trial.candidates.values():
        raise RunError(
            f"{problem}\n--transformer-impl local --no-fused-kernels trains on plain torch."
        )
    screen.warn(
        f"{problem}\n"
        "The job runs on torch's SDPA, which is slower and takes more memory than was planned."
    )
    return LAST_RESORT


def _pick(
    trial: Trial, measurements: Measurements, run: Run, checkpoint_flags: Flags, screen: Screen
) -> tuple[str, str]:
    """Return the winner, and why it won."""
    correct = list(_correct(measurements))
    for name, flags in trial.candidates.items():
        was_trained_with = flags.items() <= checkpoint_flags.items()
        if not was_trained_with:
            continue
        if name in correct:
            return name, "as in the checkpoint"
        screen.warn(
            f"The checkpoint was trained with {name} for {trial.kind}, "
            "which does not pass its trial here."
        )
    if run.settings.layers.deterministic_mode:  # two runs must not differ because their timings did
        return correct[0], "the first correct one"
    return fastest(measurements), "the fastest correct one"


def _measure(
    trials: list[Trial], plan: Plan, folder: RunFolder, screen: Screen
) -> tuple[dict[str, Measurements], dict[str, str]]:
    """Return each kind's measurements, and the files of those that came from the cache."""
    run = plan.runs[0]
    files = {trial.kind: cache.cache_file(trial, run, plan.host) for trial in trials}
    measured: dict[str, Measurements] = {}
    cached_files: dict[str, str] = {}
    uncached = []
    for trial in trials:
        file = files[trial.kind]
        stored = cache.load(file, trial)
        if stored:
            measured[trial.kind] = stored
            cached_files[trial.kind] = str(file)
        else:
            uncached.append(trial)

    if uncached:
        notice = "checking and timing the candidates, once for this GPU and these sizes"
        screen.service("kernels", notice)
        with screen.progress("kernel trials"):
            measured |= measure_on_trainer_gpu(uncached, run, folder.logs, screen)
    for trial in uncached:
        cache.store(files[trial.kind], measured[trial.kind])

    for trial in trials:
        measured[trial.kind] = _within_planned_memory(trial, measured[trial.kind])
    return measured, cached_files


def _remember_rate(plan: Plan, trial: Trial, winner: Measurement) -> None:
    """Keep the winner's FLOP rate for later forecasts. A miniature's would mislead them."""
    if plan.scale == "full" and winner.seconds:
        flops = trial_flops(trial, plan.runs[0], shares_prompts=winner.detail == SHARED_PROMPTS)
        remember_rate(plan.host, trial, flops, winner.seconds)


def _write_report(folder: RunFolder, entries: dict[str, dict[str, Any]]) -> None:
    report = secrets.redact_data({"version": 1, "trials": entries})
    folder.write(FILE, json.dumps(report, indent=1))


def with_chosen_kernels(plan: Plan, folder: RunFolder, screen: Screen) -> Plan:
    """Return the plan with the winners' flags in every run and in the self-test."""
    first_run = plan.runs[0]
    trials = trials_of(first_run)
    if not trials:
        return plan
    measured, cached_files = _measure(trials, plan, folder, screen)

    entries: dict[str, dict[str, Any]] = {}
    for trial in trials:
        candidates = {name: result.model_dump() for name, result in measured[trial.kind].items()}
        entries[trial.kind] = {
            "sizes": trial.sizes.model_dump(),
            "from_cache": cached_files.get(trial.kind),
            "candidates": candidates,
        }
    _write_report(folder, entries)  # already, in case no candidate is correct

    checkpoint_flags = _kernels_of_checkpoint(first_run, folder.path)
    chosen: Flags = {}
    for trial in trials:
        measurements = measured[trial.kind]
        if not _correct(measurements):
            chosen |= _last_resort(trial, measurements, folder, screen)
            continue
        winner, reason = _pick(trial, measurements, first_run, checkpoint_flags, screen)
        _remember_rate(plan, trial, measurements[winner])
        winners_flags = trial.candidates[winner]
        chosen |= winners_flags
        words = shlex.join(render(winners_flags))
        entries[trial.kind].update(chosen=winner, reason=reason, flags=words)
        source = "Cached" if trial.kind in cached_files else "Measured"
        summary = f"{winner} ({words}), {reason}. {source}: {_describe_all(measurements)}"
        screen.service(trial.kind, summary)
    _write_report(folder, entries)

    runs = [with_kernels(run, chosen) for run in plan.runs]
    self_test = with_kernels(plan.self_test, chosen) if plan.self_test else None
    return plan.model_copy(update={"runs": runs, "self_test": self_test})
