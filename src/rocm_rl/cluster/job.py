"""Carry a training plan out: the self-test, and each run."""

import shlex
from collections.abc import Callable
from pathlib import Path

from rocm_rl.cluster.inputs import check_local_inputs
from rocm_rl.cluster.self_test import self_test
from rocm_rl.cluster.training import train
from rocm_rl.plan.model import Plan
from rocm_rl.report.run_folder import Result, RunFolder
from rocm_rl.report.screen import Screen
from rocm_rl.report.verdict import Outcome, carry_out, refuse_blocked
from rocm_rl.rl.checks import CheckFailed, CheckRecord

Judge = Callable[[RunFolder, CheckRecord], None]


def execute(plan: Plan, run_dir: Path, screen: Screen, judge: Judge | None = None) -> Result:
    """Raises what is wrong before anything starts; a later failure is in the result. `judge` adds checks at the end."""

    def work(folder: RunFolder, outcome: Outcome) -> None:
        if plan.self_test:
            self_test(plan.self_test, folder, screen, outcome.checks)
        for number, run in enumerate(plan.runs, 1):
            if run.name:
                screen.say(f"Run {number} of {len(plan.runs)}: {run.name}", "bold")
            if number > 1:
                check_local_inputs(run, folder.path)
            try:
                train(run, folder.part(run.name), screen, outcome)
            except CheckFailed as failure:
                if str(failure).startswith("Check log_prob"):
                    outcome.facts["advice"] = shlex.join(["rocm-rl", "parity", *plan.command[2:]])
                raise
        if judge:
            judge(folder, outcome.checks)

    first = plan.runs[0]
    refuse_blocked(plan)
    check_local_inputs(first, run_dir.absolute())
    facts = {"platform": first.platform, "engine": first.engine.kind, "layers": first.settings.layers.transformer_impl}
    return carry_out(work, plan, run_dir, screen, **facts)
