"""Carry a plan out: the self-test, each run, and the verdict."""

import time
import traceback
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

from rocm_rl.cluster.inputs import check_local_inputs
from rocm_rl.cluster.self_test import self_test
from rocm_rl.cluster.signals import INTERRUPTED, stops_interrupt
from rocm_rl.cluster.training import Outcome, train
from rocm_rl.errors import RunError
from rocm_rl.plan.model import Plan
from rocm_rl.report import plan_text
from rocm_rl.report.run_folder import Result, RunFolder
from rocm_rl.report.screen import Screen
from rocm_rl.rl.checks import CheckRecord

Judge = Callable[[RunFolder, CheckRecord], None]


def _carry_out(plan: Plan, folder: RunFolder, screen: Screen, outcome: Outcome, judge: Judge | None) -> None:
    if plan.self_test:
        self_test(plan.self_test, folder, screen, outcome.checks)
    for number, run in enumerate(plan.runs, 1):
        if run.name:
            screen.say(f"Run {number} of {len(plan.runs)}: {run.name}", "bold")
        if number > 1:
            check_local_inputs(run, folder.path)
        train(run, folder.part(run.name), screen, outcome)
    if judge:
        judge(folder, outcome.checks)


def execute(plan: Plan, run_dir: Path, screen: Screen, judge: Judge | None = None) -> Result:
    """Raises what is wrong before anything starts; a later failure is in the result. `judge` adds checks at the end."""
    started, first = time.monotonic(), plan.runs[0]
    if plan.blocking:
        raise RunError("\n".join(f"{fault.id}: {fault.cause} {fault.fix}" for fault in plan.blocking))
    check_local_inputs(first, run_dir.absolute())
    outcome, failure, status = Outcome(), None, 0
    with RunFolder.open(run_dir) as folder, stops_interrupt():
        folder.write("plan.json", plan)
        screen.say(plan_text.headline(plan), "bold")
        for line in plan_text.brief(plan):
            screen.say(line)
        for warning in plan.warnings:
            screen.warn(warning)
        try:
            _carry_out(plan, folder, screen, outcome, judge)
        except RunError as error:
            failure, status = str(error), error.exit_status
        except KeyboardInterrupt:
            failure, status = "Interrupted.", INTERRUPTED
        except Exception as error:
            with (folder.logs / "driver.log").open("a") as log:
                traceback.print_exc(file=log)
            failure, status = f"{type(error).__name__}: {error}\nSee {log.name}", 1
        result = Result(
            status="failed" if failure else "passed",
            exit_status=status,
            error=failure,
            scale=plan.scale,
            platform=first.platform,
            engine=first.engine.kind,
            layers=first.settings.layers.transformer_impl,
            checks=[asdict(check) for check in outcome.checks.checks.values()],
            dropped=plan.dropped,
            warnings=screen.warnings,
            diagnosis=folder.diagnose(failure, plan.model.name) if failure and status != INTERRUPTED else None,
            seconds=round(time.monotonic() - started, 1),
            run_dir=str(folder.path),
            optimizer_steps=len(folder.series("train/step")),
            **outcome.facts,
        )
        folder.write("result.json", result)
    screen.verdict(result)
    return result
