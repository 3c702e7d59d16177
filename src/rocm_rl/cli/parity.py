"""rocm-rl parity FLAGS: find whether a job's engine or its trainer departs from transformers.

It takes the flags of `rocm-rl train`, and checks the model that the job starts from. Nothing is
trained or saved.
"""

import argparse
import sys
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from rocm_rl.cli.options import chosen_host, launch_options, positive, show_plan
from rocm_rl.cluster.launches import clear_leftovers
from rocm_rl.config import plugin_flags
from rocm_rl.config.flags import Flags
from rocm_rl.config.hub import cache_dir
from rocm_rl.config.settings import LoraSettings
from rocm_rl.plan.build import plan_for_this_host
from rocm_rl.qualify.parity.job import check_parity
from rocm_rl.qualify.parity.planning import plan_first_layers, plan_job_parity
from rocm_rl.run.report.run_folder import new_run_dir
from rocm_rl.run.report.screen import Screen


def _warn_of_unchecked_weights(flags: Flags, screen: Screen) -> None:
    if "load" in flags:
        screen.warn(
            "--load is not read. "
            "To check a checkpoint, `rocm-rl export` it and give that as --hf-checkpoint."
        )
    if any(name in LoraSettings.model_fields for name in flags):
        screen.warn(
            "Adapters are left out: this checks the model under them. --self-test checks adapters."
        )


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser("rocm-rl parity", description=__doc__, allow_abbrev=False)
    parser.add_argument("--layers", type=positive, help="check only this many of the first layers")
    parser.add_argument(
        "--max-new-tokens", type=positive, default=512, help="limit on a response (default: 512)"
    )
    parity_options, train_argv = parser.parse_known_args(argv)
    options, words = launch_options(train_argv)
    flags = plugin_flags.parse(words)
    plan_on = partial(plan_job_parity, flags, parity_options.max_new_tokens)

    screen = Screen(sys.stderr if options.json else sys.stdout)
    if options.dry_run:
        host = chosen_host(options)
        plan = plan_on(host)
    else:
        clear_leftovers(screen.say)
        host = chosen_host(options)
        plan = plan_for_this_host(plan_on, host)
    _warn_of_unchecked_weights(flags, screen)

    with ExitStack() as stack:
        if parity_options.layers:
            cache_dir().mkdir(parents=True, exist_ok=True)
            scratch = tempfile.TemporaryDirectory(prefix="cut-", dir=cache_dir())
            folder = Path(stack.enter_context(scratch))
            plan = plan_first_layers(plan, parity_options.layers, folder, host, options.dry_run)
        if options.dry_run:
            return show_plan(plan, options.json)
        result = check_parity(plan, options.run_dir or new_run_dir("parity"), screen)
    if options.json:
        print(result.model_dump_json(indent=1))
    return result.exit_status
