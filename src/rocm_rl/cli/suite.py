"""rocm-rl suite: list or run the workloads that qualify a stack."""

import argparse
import json
import os
import sys
from itertools import takewhile
from pathlib import Path

from rocm_rl.config import flags as flag_io
from rocm_rl.suites.planning import Options
from rocm_rl.suites.registry import all_suites, find_suites


def add_folder_options(parser: argparse.ArgumentParser) -> None:
    for kind, variable in (("model", "ROCM_RL_MODELS"), ("data", "ROCM_RL_DATA")):
        meaning = f"folder of local copies (default: ${variable}); what it lacks is downloaded"
        parser.add_argument(f"--{kind}-dir", type=Path, default=os.environ.get(variable) or None, help=meaning)


def _list(options: argparse.Namespace) -> int:
    rows = [
        {"name": suite.name, "kind": suite.kind, "gpus": suite.gpus_on(options.platform), "proves": suite.proves}
        for suite in all_suites().values()
    ]
    lines = ("{name:<20}{kind:<10}{gpus} GPUs  {proves}".format(**row) for row in rows)
    print(json.dumps(rows, indent=1) if options.json else "\n".join(lines))
    return 0


def _run(options: argparse.Namespace, flags: list[str]) -> int:
    from rocm_rl.cluster.signals import INTERRUPTED
    from rocm_rl.report import summary
    from rocm_rl.report.run_folder import new_run_dir
    from rocm_rl.report.screen import Screen
    from rocm_rl.suites.runner import run_suite

    flag_io.parse(flags)
    suites = find_suites(options.names) or [suite for suite in all_suites().values() if suite.kind == "training"]
    folder, rows = options.run_dir or new_run_dir(f"e2e-{options.platform}"), []
    stream, settings = sys.stderr if options.json else sys.stdout, Options(options.model_dir, options.data_dir, flags)
    for suite in suites:
        rows.append(run_suite(suite, options.platform, settings, folder / suite.name, Screen(stream)))
        if rows[-1].exit_status == INTERRUPTED:
            break
    summary.publish(rows, folder)
    print(f"\n{summary.table(rows)}\nResults and junit.xml: {folder}", file=stream)
    if options.json:
        print(json.dumps([row.model_dump() for row in rows], indent=1))
    return max(row.exit_status for row in rows)


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser("rocm-rl suite", description=__doc__)
    actions = parser.add_subparsers(dest="action", required=True)
    listing = actions.add_parser("list")
    running = actions.add_parser("run", allow_abbrev=False, epilog="Any other flag goes to each training run.")
    for action in (listing, running):
        action.add_argument(
            "--platform", choices=["rocm", "cuda"], default="rocm", help="whose variant (default: rocm)"
        )
        action.add_argument("--json", action="store_true")
    running.usage = "%(prog)s [NAME ...] [options]   (with no name: every training suite)"
    running.add_argument("--run-dir", type=Path, help="each suite gets a folder of its name in it")
    add_folder_options(running)
    if argv[:1] != ["run"]:
        return _list(parser.parse_args(argv))
    # Names are taken out by hand, since argparse would mistake a training flag's value for one.
    options, rest = parser.parse_known_args(argv)
    leading, suites = list(takewhile(lambda word: not word.startswith("-"), rest)), all_suites()
    options.names = leading + [word for word in rest if word in suites]
    return _run(options, [word for word in rest[len(leading) :] if word not in suites])
