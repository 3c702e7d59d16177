"""rocm-rl plan: what a command would run, and the known faults that it meets."""

import argparse
from pathlib import Path

from rocm_rl.cli.suite import add_folder_options
from rocm_rl.errors import UsageError
from rocm_rl.plan.build import make_plan
from rocm_rl.plan.model import Plan
from rocm_rl.report import plan_text
from rocm_rl.rocm.detect import PACKAGES, detect_host
from rocm_rl.rocm.host import Host, representative_targets, target_host
from rocm_rl.suites.planning import Options, plan_suite
from rocm_rl.suites.registry import find_suites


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


def show(plan: Plan, as_json: bool) -> int:
    print(plan.model_dump_json(indent=1, by_alias=True) if as_json else plan_text.in_full(plan))
    return int(bool(plan.blocking))


def train_flags(command: list[str]) -> list[str]:
    from rocm_rl.cli.train import launch_options

    for index, word in enumerate(command[:4]):
        name = Path(word).name
        if name in ("train.py", "train_async.py") or (word == "train" and index):
            return ["--async"] * (name == "train_async.py") + launch_options(command[index + 1 :])[1]
    raise UsageError(
        "Give a command after --: `rocm-rl train ...`, `python train.py ...` or `python train_async.py ...`."
    )


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser("rocm-rl plan", description=__doc__)
    add_target_options(parser)
    add_folder_options(parser)
    parser.add_argument("--suite", help="plan this suite")
    parser.add_argument("command", nargs="*", help="after --, the training command, or further flags for the suite")
    options = parser.parse_args(argv)
    host = chosen_host(options)
    if not options.suite:
        return show(make_plan(train_flags(options.command), host), options.json)
    meant_for = target_host(representative_targets("rocm")[-1]) if host.platform == "cpu" else host
    settings = Options(options.model_dir, options.data_dir, options.command)
    return show(plan_suite(find_suites([options.suite])[0], host, meant_for, settings), options.json)
