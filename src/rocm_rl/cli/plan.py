"""rocm-rl plan: show what a command would run, and the known faults that it would meet."""

import argparse
import os
import re
from pathlib import Path

from rocm_rl.cli.import_warnings import with_import_warnings
from rocm_rl.cli.options import (
    add_config_option,
    add_folder_options,
    add_skip_workaround_option,
    add_target_options,
    chosen_host,
    launch_options,
    show_plan,
)
from rocm_rl.config.errors import UsageError
from rocm_rl.plan.build import COMMAND, make_plan
from rocm_rl.plan.foreign import ForeignCommand, plan_foreign_job, plan_server
from rocm_rl.plan.model import CommandPlan, Plan
from rocm_rl.qualify.suites.options import Options
from rocm_rl.qualify.suites.planning import plan_suite
from rocm_rl.qualify.suites.registry import find_suites
from rocm_rl.qualify.suites.serving import ServingSuite, plan_serving
from rocm_rl.rocm.host import Host, representative_targets, target_host

ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")
TRAINING_SCRIPTS = ("train.py", "train_async.py")


def _split_off_variables(words: list[str]) -> tuple[dict[str, str], list[str]]:
    """Return the variables that a command line begins with, and the command after them."""
    if words[:1] == ["env"]:
        words = words[1:]
    variables = {}
    while words and ASSIGNMENT.match(words[0]):
        name, _, value = words[0].partition("=")
        variables[name] = value
        words = words[1:]
    return variables, words


def _is_our_script(script: Path) -> bool:
    return script.is_file() and b"rocm_rl" in script.read_bytes()


def _skip_flags(fault_ids: list[str]) -> list[str]:
    return ["--skip-workaround", *fault_ids] if fault_ids else []


def plan_command(words: list[str], host: Host, skipped: list[str]) -> Plan | CommandPlan:
    """Find the first word that names a program we know, and plan it with the words after it."""
    variables, words = _split_off_variables(words)
    previous = ""
    for end, word in enumerate(words, start=1):
        command = ForeignCommand(words[:end], words[end:], os.environ, variables, skipped)
        if word == "sglang.launch_server" or (previous, word) == ("sglang", "serve"):
            return plan_server(command, host)

        file_name = Path(word).name
        is_script = file_name in TRAINING_SCRIPTS
        is_async = file_name == "train_async.py"
        is_our_command = previous in ("rocm-rl", "rocm_rl") and word == "train"
        if is_our_command or (is_script and _is_our_script(Path(word))):
            launch, flags = launch_options(command.arguments)
            if is_async:
                flags.insert(0, "--async")
            flags += _skip_flags(skipped)
            env = {**os.environ, **variables}
            return with_import_warnings(make_plan(flags, host, env=env, run_dir=launch.run_dir))
        if is_script:
            return plan_foreign_job(command, host, asynchronous=is_async)
        previous = file_name
    raise UsageError(
        "Give --config FILE, --suite NAME, or a command after --: `rocm-rl train ...`, "
        "`python train.py ...`, `python train_async.py ...` "
        "or `python -m sglang.launch_server ...`."
    )


def _plan_named_suite(name: str, host: Host, options: Options) -> Plan | CommandPlan:
    """On a host without GPUs, plan the rehearsal for the machine that the suite usually runs on."""
    [suite] = find_suites([name])
    has_gpus = host.platform != "cpu"
    if isinstance(suite, ServingSuite):
        meant_for = host if has_gpus else target_host(suite.server.target)
        return plan_serving(suite, host, meant_for, options)
    meant_for = host if has_gpus else target_host(representative_targets("rocm")[-1])
    return plan_suite(suite, host, meant_for, options)


def _job_flags(options: argparse.Namespace, flags: list[str]) -> list[str]:
    """Add the flags of --config to these. The file's `target` and `stack` are defaults too."""
    config_flags = [f"--config={file}" for file in options.config]
    launch, flags = launch_options(config_flags + flags)
    options.target = options.target or launch.target
    options.stack = options.stack or launch.stack
    return flags


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser("rocm-rl plan", description=__doc__)
    add_config_option(parser)
    add_target_options(parser)
    add_folder_options(parser)
    parser.add_argument("--suite", help="plan this suite")
    add_skip_workaround_option(parser)
    parser.add_argument(
        "command", nargs="*", help="after --, the command, or further flags for the suite"
    )
    # We split at the first -- ourselves. argparse would drop a later one, as in `ray job submit`.
    separator = argv.index("--") if "--" in argv else len(argv)
    options, unknown = parser.parse_known_args(argv[:separator])
    if unknown:
        raise UsageError(
            f"{unknown[0]} is no option of `rocm-rl plan`. A job's flags go after --, as in "
            "`rocm-rl plan --target mi355x:8 -- rocm-rl train ...`."
        )
    command = options.command + argv[separator + 1 :]
    if options.config or options.suite:
        command = _job_flags(options, command)
    host = chosen_host(options)

    if options.suite:
        flags = command + _skip_flags(options.skip_workaround)
        suite_options = Options(options.model_dir, options.data_dir, flags)
        plan = _plan_named_suite(options.suite, host, suite_options)
    elif options.config:
        plan = plan_command([*COMMAND, *command], host, options.skip_workaround)
    else:
        plan = plan_command(command, host, options.skip_workaround)
    return show_plan(plan, options.json)
