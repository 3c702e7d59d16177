"""rocm-rl plan: what a command would run, and the known faults that it meets."""

import argparse
import os
import re
from itertools import takewhile
from pathlib import Path

from rocm_rl.cli.suite import add_folder_options
from rocm_rl.errors import UsageError
from rocm_rl.plan.build import make_plan
from rocm_rl.plan.foreign import Given, plan_foreign_job, plan_server
from rocm_rl.plan.model import CommandPlan, Plan
from rocm_rl.report import plan_text
from rocm_rl.rocm.detect import PACKAGES, detect_host
from rocm_rl.rocm.host import Host, representative_targets, target_host
from rocm_rl.suites.options import Options
from rocm_rl.suites.planning import plan_suite
from rocm_rl.suites.registry import find_suites
from rocm_rl.suites.serving import ServingSuite, plan_serving


def add_target_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--target", help="plan for cpu, or a GPU and a count such as mi355x:8 (default: this host)")
    parser.add_argument("--stack", default="", help="its versions, as in rocm=7.2.0,sglang=0.5.17; te= means absent")
    parser.add_argument("--json", action="store_true", help="print JSON alone on standard output")


def chosen_host(options: argparse.Namespace) -> Host:
    stack = {}
    for entry in filter(None, options.stack.split(",")):
        name, equals, version = entry.strip().partition("=")
        if not equals or name not in ("rocm", *PACKAGES):
            raise UsageError(f"--stack takes NAME=VERSION, not {entry!r}. Names: rocm, {', '.join(PACKAGES)}.")
        stack[name] = version
    if options.target:
        return target_host(options.target, stack)
    host = detect_host()
    return host.model_copy(update={"stack": {name: value for name, value in (host.stack | stack).items() if value}})


def show(plan: Plan | CommandPlan, as_json: bool) -> int:
    print(plan.as_json() if as_json else plan_text.in_full(plan))
    return int(bool(plan.blocking))


def plan_command(words: list[str], host: Host, skipped: list[str]) -> Plan | CommandPlan:
    from rocm_rl.cli.train import launch_options

    words = words[words[:1] == ["env"] :]
    assignments = list(takewhile(lambda word: re.match(r"[A-Za-z_]\w*=", word), words))
    own_env, words = dict(word.split("=", 1) for word in assignments), words[len(assignments) :]
    for end, word in enumerate(words, 1):
        name, pair = Path(word).name, (Path(words[end - 2]).name, word)
        given = Given(words[:end], words[end:], os.environ, own_env, skipped)
        if word == "sglang.launch_server" or pair == ("sglang", "serve"):
            return plan_server(given, host)
        script = name in ("train.py", "train_async.py")
        if pair in (("rocm-rl", "train"), ("rocm_rl", "train")) or (script and _is_ours(Path(word))):
            flags = ["--async"] * (name == "train_async.py") + launch_options(given.arguments)[1]
            return make_plan([*flags, *_skipping(skipped)], host, env={**os.environ, **own_env})
        if script:
            return plan_foreign_job(given, host, asynchronous=name == "train_async.py")
    raise UsageError(
        "Give --suite NAME, or a command after --: `rocm-rl train ...`, `python train.py ...`, "
        "`python train_async.py ...` or `python -m sglang.launch_server ...`."
    )


def _is_ours(script: Path) -> bool:
    return script.is_file() and b"rocm_rl" in script.read_bytes()


def _skipping(skipped: list[str]) -> list[str]:
    return ["--skip-workaround", *skipped] if skipped else []


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser("rocm-rl plan", description=__doc__)
    add_target_options(parser)
    add_folder_options(parser)
    parser.add_argument("--suite", help="plan this suite")
    parser.add_argument("--skip-workaround", action="append", default=[], metavar="ID", help="leave this one out")
    parser.add_argument("command", nargs="*", help="after --, the command, or further flags for the suite")
    cut = argv.index("--") if "--" in argv else len(argv)  # argparse would drop a later --, as of `ray job submit`
    options, unknown = parser.parse_known_args(argv[:cut])
    if unknown:
        raise UsageError(
            f"{unknown[0]} is no option of `rocm-rl plan`. A job's flags go after --, as in "
            "`rocm-rl plan --target mi355x:8 -- rocm-rl train ...`."
        )
    host, command = chosen_host(options), options.command + argv[cut + 1 :]
    if not options.suite:
        return show(plan_command(command, host, options.skip_workaround), options.json)
    suite = find_suites([options.suite])[0]
    usual = suite.server.target if isinstance(suite, ServingSuite) else representative_targets("rocm")[-1]
    meant_for = target_host(usual) if host.platform == "cpu" else host
    settings = Options(options.model_dir, options.data_dir, command + _skipping(options.skip_workaround))
    if isinstance(suite, ServingSuite):
        return show(plan_serving(suite, host, meant_for, settings), options.json)
    return show(plan_suite(suite, host, meant_for, settings), options.json)
