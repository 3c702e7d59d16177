"""rocm-rl train: RL on Ray, Megatron-Core and SGLang. Takes the flags of Miles, slime and Relax."""

import argparse
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from rocm_rl.cli.import_warnings import with_import_warnings
from rocm_rl.cli.options import chosen_host, launch_options, show_plan
from rocm_rl.config.errors import UsageError
from rocm_rl.config.job_file.reading import END_OF_DEFAULTS, with_job_files
from rocm_rl.plan.build import make_plan, plan_for_this_host
from rocm_rl.plan.model import Plan
from rocm_rl.rocm.host import Host, target_host
from rocm_rl.run.checks.record import CheckRecord
from rocm_rl.run.report.run_folder import Result, RunFolder, new_run_dir
from rocm_rl.run.report.streams import unfailing_copy

FinalChecks = Callable[[RunFolder, CheckRecord], None]


def _planner(
    options: argparse.Namespace, flags: list[str], recipe: Sequence[str], from_launcher: bool
) -> Callable[[Host], Plan]:
    rehearse_for = target_host(options.rehearse_for) if options.rehearse_for else None
    return partial(
        make_plan,
        flags,
        recipe=recipe,
        rehearse_for=rehearse_for,
        from_launcher=from_launcher,
        run_dir=options.run_dir,
    )


def run_job(
    argv: list[str],
    recipe: Sequence[str] = (),
    final_checks: FinalChecks | None = None,
    from_launcher: bool = False,
) -> Result:
    """Plan the job and run it. `recipe` has default flags, which those in `argv` override."""
    # A dry run does without these imports.
    from rocm_rl.cluster.launches import clear_leftovers
    from rocm_rl.qualify.hooks import JOB_HOOKS
    from rocm_rl.run.job import execute
    from rocm_rl.run.report.screen import Screen

    options, flags = launch_options(argv)
    joins_cluster = any(word.startswith("--ray-address") for word in flags)
    if (options.target or options.stack) and not joins_cluster:
        raise UsageError(
            "--target and --stack describe another machine, "
            "so they need --dry-run or --ray-address."
        )
    plan_on = _planner(options, flags, recipe, from_launcher)
    screen = Screen(sys.stderr if options.json else sys.stdout)
    # This comes before the host is read, since leftovers would make its GPUs look busy.
    clear_leftovers(screen.say)
    plan = plan_for_this_host(plan_on, chosen_host(options))
    plan = plan.with_launch_options(
        rehearse_for=options.rehearse_for, target=options.target, stack=options.stack
    )
    run_dir = options.run_dir or new_run_dir(Path(plan.model.name).name)
    return execute(plan, run_dir, screen, replace(JOB_HOOKS, final_checks=final_checks))


def main(
    argv: list[str], recipe: Sequence[str] = (), final_checks: FinalChecks | None = None
) -> int:
    from_launcher = END_OF_DEFAULTS in argv
    argv = with_job_files(argv)  # only once, since the file may be a pipe
    options, flags = launch_options(argv)
    if options.dry_run:
        plan_on = _planner(options, flags, recipe, from_launcher)
        return show_plan(with_import_warnings(plan_on(chosen_host(options))), options.json)
    result = run_job(argv, recipe, final_checks, from_launcher)
    if options.json:
        with unfailing_copy(sys.stdout) as output:  # a closed pipe must not change the exit status
            print(result.model_dump_json(indent=1), file=output)
    return result.exit_status
