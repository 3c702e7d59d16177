"""rocm-rl train: GRPO on Ray, Megatron-Core and SGLang. Takes the flags of Miles, slime and Relax."""

import argparse
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from rocm_rl.cli.plan import add_target_options, chosen_host, show
from rocm_rl.config.flags import FIELDS, SHORTHANDS, is_switch, option
from rocm_rl.errors import UsageError
from rocm_rl.plan.build import make_plan, plan_for_this_host
from rocm_rl.rocm.host import target_host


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
    parser.add_argument("--rehearse-for", metavar="TARGET", help="rehearse with that machine's workarounds")
    add_target_options(parser)
    return parser.parse_known_args(argv)


def launch(argv: list[str], recipe: Sequence[str] = (), judge: Any = None) -> int:
    options, flags = launch_options(argv)
    meant_for = target_host(options.rehearse_for) if options.rehearse_for else None
    if options.dry_run:
        return show(make_plan(flags, chosen_host(options), recipe=recipe, rehearse_for=meant_for), options.json)
    if (options.target or options.stack) and not any(word.startswith("--ray-address") for word in flags):
        raise UsageError("--target and --stack describe another machine, so they need --dry-run or --ray-address.")
    from rocm_rl.cluster.launches import clear_leftovers
    from rocm_rl.job import execute
    from rocm_rl.report.run_folder import new_run_dir
    from rocm_rl.report.screen import Screen

    screen = Screen(sys.stderr if options.json else sys.stdout)
    clear_leftovers(screen.say)  # before the host is read: what they hold would make its GPUs look busy
    plan = plan_for_this_host(partial(make_plan, flags, recipe=recipe, rehearse_for=meant_for), chosen_host(options))
    result = execute(plan, options.run_dir or new_run_dir(Path(plan.model.name).name), screen, judge)
    if options.json:
        print(result.model_dump_json(indent=1))
    return result.exit_status


def main(argv: list[str]) -> int:
    return launch(argv)
