"""Make a training suite's plan for a host."""

import os
import shlex
import subprocess
import sys

from rocm_rl.config.errors import RunError
from rocm_rl.plan.build import make_plan
from rocm_rl.plan.model import Plan
from rocm_rl.plan.needs import needs_of
from rocm_rl.qualify.suites.options import DATA_SETS, Options
from rocm_rl.qualify.suites.registry import checkout
from rocm_rl.qualify.suites.suite import Suite, Variant
from rocm_rl.rocm.catalogue import describe_fault
from rocm_rl.rocm.host import Host

ROUTING_THRESHOLD_VARIABLE = "MILES_TEST_R3_THRESHOLD"


def launcher_call(
    suite: Suite, options: Options, arguments: list[str]
) -> tuple[list[str], dict[str, str]]:
    """Return the command and the environment that start the suite's launcher."""
    command = ["bash", str(checkout() / suite.launcher), *arguments, *options.flags]
    env = {
        "MODEL": options.model(suite.model),
        "PROMPTS": options.data("dapo"),
        "EVAL_PROMPTS": options.data("aime"),
        **os.environ,
        "ROCM_RL_PYTHON": sys.executable,  # it is set up already
    }
    return command, env


def _launcher_flags(suite: Suite, options: Options) -> list[str]:
    """Ask the launcher for the flags that it would train with."""
    command, env = launcher_call(suite, options.without_flags(), ["--print-flags"])
    launcher = subprocess.run(command, env=env, capture_output=True, text=True, errors="replace")
    if launcher.returncode:
        raise RunError(f"{suite.launcher} failed: {launcher.stderr.strip()}")
    return launcher.stdout.split("\0")[:-1]


def _declared_flags(suite: Suite, variant: Variant | None, options: Options) -> list[str]:
    """Return the suite's own flags, with the paths of its model and data filled in."""
    words = shlex.split(suite.flags)
    for switch in suite.switches:
        words += shlex.split(switch.flags())
    if variant:
        words += shlex.split(variant.flags)
    routing_threshold = os.environ.get(ROUTING_THRESHOLD_VARIABLE)
    if routing_threshold:
        words += ["--ci-routing-threshold", routing_threshold]

    data_paths = {"{" + name + "}": options.data(name) for name in DATA_SETS}
    words = [data_paths.get(word, word) for word in words]
    return ["--hf-checkpoint", options.model(suite.model), *words]


def _joined(plans: dict[str, Plan], variant: Variant | None) -> Plan:
    """Return one plan that holds the run of each, under that run's name."""
    first = next(iter(plans.values()))
    runs = []
    without_effect = {}
    for name, plan in plans.items():
        runs.append(plan.runs[0].model_copy(update={"name": name}))
        without_effect.update(plan.without_effect)
    faults = first.faults
    if variant:
        faults = [describe_fault(variant.because, "applied"), *faults]
    changes = {
        "runs": runs,
        "needs": needs_of(runs, first.needs.download_bytes),
        "faults": faults,
        "without_effect": without_effect,
    }
    return first.model_copy(update=changes)


def plan_suite(suite: Suite, host: Host, meant_for: Host, options: Options) -> Plan:
    """Plan it at full scale if `host` has the platform of `meant_for`, and else as a rehearsal."""
    scale = "--full" if host.platform == meant_for.platform else "--rehearse"
    user_flags = [scale, *options.flags]
    if suite.launcher:
        flags = _launcher_flags(suite, options) + user_flags
        return make_plan(flags, host, rehearse_for=meant_for, from_launcher=True)

    variant = suite.variants.get(meant_for.platform)
    suite_flags = _declared_flags(suite, variant, options)
    plans = {}
    for name, run_flags in suite.runs.items():
        recipe = suite_flags + shlex.split(run_flags)
        plans[name] = make_plan(user_flags, host, recipe=recipe, rehearse_for=meant_for)
    return _joined(plans, variant)
