"""rocm-rl train: GRPO on Ray, Megatron-Core and SGLang. Takes the flags of Miles, slime and Relax."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rocm_rl.cli.plan import add_target_options, chosen_host, show
from rocm_rl.config.flags import FIELDS, SHORTHANDS, is_switch, option
from rocm_rl.errors import RunError, UsageError
from rocm_rl.plan.build import make_plan
from rocm_rl.plan.model import Plan
from rocm_rl.report import plan_text
from rocm_rl.report.run_folder import Result, new_run_dir
from rocm_rl.report.screen import Screen


def job_flags_help() -> str:
    lines, current = [], ""
    for name, (section, field) in FIELDS.items():
        if section != current:
            lines.append(f"\n{(current := section)}:")
        default = " (required)" if field.is_required() else f" [{field.default}]" if field.default else ""
        lines.append(f"  {option(name) + ' X' * (not is_switch(name)):<44}{field.description}{default}")
    shorthands = ", ".join(map(option, SHORTHANDS))
    return "\n".join(lines) + f"\n\nA switch has a --no- form. --sglang-NAME goes to SGLang. Also: {shorthands}."


def launch_options(argv: list[str]) -> tuple[argparse.Namespace, list[str]]:
    """The options of this launch, and the job's own flags."""
    parser = argparse.ArgumentParser(
        "rocm-rl train",
        description=__doc__,
        epilog=job_flags_help(),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--run-dir", type=Path, help="where the run's files go (default: a new folder under runs/)")
    parser.add_argument("--dry-run", action="store_true", help="print the plan and stop")
    add_target_options(parser)
    return parser.parse_known_args(argv)


def run_plan(plan: Plan, run_dir: Path, screen: Screen, judge: Any = None) -> Result:
    from rocm_rl.cluster.job import execute

    if plan.blocking:
        raise RunError("\n".join(f"{fault.id}: {fault.cause} {fault.fix}" for fault in plan.blocking))
    screen.say(plan_text.headline(plan), "bold")
    for line in plan_text.brief(plan):
        screen.say(line)
    for warning in plan.warnings:
        screen.warn(warning)
    result = execute(plan, run_dir, screen, judge)
    screen.verdict(result)
    return result


def clear_leftovers(screen: Screen) -> None:
    """Before the host is read: what they hold would make its GPUs look busy."""
    from rocm_rl.cluster import launches

    if ended := launches.clear_leftovers():
        screen.say(f"Ended {ended} processes that an earlier launch left behind.")


def launch(argv: list[str], recipe: Sequence[str] = (), judge: Any = None) -> int:
    options, flags = launch_options(argv)
    if options.dry_run:
        return show(make_plan(flags, chosen_host(options), recipe=recipe), options.json)
    if options.target or options.stack:
        raise UsageError("--target and --stack describe another machine, so they need --dry-run.")
    screen = Screen(sys.stderr if options.json else sys.stdout)
    clear_leftovers(screen)
    plan = make_plan(flags, chosen_host(options), recipe=recipe)
    result = run_plan(plan, options.run_dir or new_run_dir(Path(plan.model.name).name), screen, judge)
    if options.json:
        print(result.model_dump_json(indent=1))
    return result.exit_status


def main(argv: list[str]) -> int:
    return launch(argv)
