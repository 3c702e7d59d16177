"""Run one suite into its own folder."""

import subprocess
import time
from pathlib import Path

from rocm_rl.cluster.job import execute
from rocm_rl.cluster.launches import clear_leftovers
from rocm_rl.cluster.signals import stops_interrupt
from rocm_rl.errors import RunError
from rocm_rl.report.run_folder import Result
from rocm_rl.report.screen import Screen
from rocm_rl.report.summary import Row
from rocm_rl.rocm.detect import detect_host
from rocm_rl.rocm.host import Host, Platform, representative_targets, target_host
from rocm_rl.suites.planning import Options, launcher_call, plan_suite
from rocm_rl.suites.suite import Suite


def _plan_for_the_real_machines(
    suite: Suite, targets: list[str], options: Options, folder: Path, screen: Screen
) -> None:
    """A rehearsal also shows that the full-scale job can be planned."""
    folder.mkdir(parents=True, exist_ok=True)
    for name in targets:
        plan = plan_suite(suite, target_host(name), target_host(name), Options(options.model_dir, options.data_dir))
        (folder / f"plan-{name}.json").write_text(plan.model_dump_json(indent=1, by_alias=True))
        if plan.blocking:
            raise RunError(f"Its plan for {name} is blocked by {plan.blocking[0].id}. {plan.blocking[0].fix}")
        applied = [fault.id for fault in plan.faults if fault.action == "applied"]
        screen.service("planned", f"{name}: {plan.runs[0].placement.slots} GPUs, {len(applied)} workarounds")


def _run_launcher(suite: Suite, arguments: list[str], options: Options, folder: Path, screen: Screen) -> Result:
    command, env = launcher_call(suite, options, [*arguments, "--run-dir", str(folder), "--json"])
    with (
        stops_interrupt(),
        subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=screen.console.file) as job,
    ):
        try:
            output = job.communicate()[0]
        except KeyboardInterrupt:
            job.terminate()
            output = job.communicate()[0]
    if not output:
        raise RunError(f"{suite.launcher} ended with status {job.returncode} before its run began.")
    return Result.model_validate_json(output)


def _run(suite: Suite, platform: Platform, options: Options, folder: Path, screen: Screen) -> Result:
    clear_leftovers(screen.say)
    host: Host = detect_host()
    targets = representative_targets(platform)
    if host.platform != platform and (host.is_amd or "--require-gpu" in options.flags):
        raise RunError(f"This run is meant for {platform} GPUs, and the host has: {host.describe()}.")
    meant_for = host if host.platform == platform and host.gpu else target_host(targets[-1])
    plan = plan_suite(suite, host, meant_for, options)
    if plan.scale == "rehearsal":
        _plan_for_the_real_machines(suite, targets, options, folder, screen)
    if not suite.launcher:
        return execute(plan, folder, screen)
    rehearsal = ["--rehearse", *(["--rehearse-for", targets[-1]] if meant_for is not host else [])]
    return _run_launcher(suite, ["--full"] if plan.scale == "full" else rehearsal, options, folder, screen)


def run_suite(suite: Suite, platform: Platform, options: Options, folder: Path, screen: Screen) -> Row:
    """A suite that cannot even start is a failed row, so that the others still run."""
    started = time.monotonic()
    screen.say(f"\n=== {suite.name}: {suite.proves}", "bold")
    try:
        return Row.of(suite.name, _run(suite, platform, options, folder.absolute(), screen))
    except RunError as error:
        screen.say(f"error: {error}", "red")
        seconds = time.monotonic() - started
        return Row(name=suite.name, status="failed", exit_status=error.exit_status, error=str(error), seconds=seconds)
