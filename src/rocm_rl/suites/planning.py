"""A suite and a host -> its plan."""

import os
import shlex
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

from rocm_rl.errors import RunError, UsageError
from rocm_rl.plan.build import make_plan
from rocm_rl.plan.model import Plan
from rocm_rl.rocm.catalogue import found_fault
from rocm_rl.rocm.host import Host
from rocm_rl.suites.registry import checkout
from rocm_rl.suites.suite import Suite

DATA_SETS = {
    "dapo": "zhuzilin/dapo-math-17k/dapo-math-17k.jsonl",
    "aime": "zhuzilin/aime-2024/aime-2024.jsonl",
}


@dataclass(frozen=True)
class Options:
    """Where models and data are, and the user's own flags for every run."""

    model_dir: Path | None = None
    data_dir: Path | None = None
    flags: list[str] = field(default_factory=list)

    def model(self, hub_id: str) -> str:
        """DIR/OWNER/NAME or DIR/NAME; what is in neither comes from the hub, into its cache."""
        return _local(self.model_dir, hub_id) or hub_id

    def data(self, name: str) -> str:
        return _local(self.data_dir, DATA_SETS[name]) or f"hf://datasets/{DATA_SETS[name]}"


def _local(folder: Path | None, name: str) -> str | None:
    if folder and not folder.is_dir():
        raise UsageError(f"{folder} is not a folder.")
    parts = name.split("/")
    places = [folder.absolute().joinpath(*parts[start:]) for start in range(len(parts))] if folder else []
    return next((str(place) for place in places if place.exists()), None)


def launcher_call(suite: Suite, options: Options, arguments: list[str]) -> tuple[list[str], dict[str, str]]:
    """The command and the environment. The launcher uses our own Python, which is already set up."""
    places = {
        "MODEL": options.model(suite.model),
        "PROMPTS": options.data("dapo"),
        "EVAL_PROMPTS": options.data("aime"),
    }
    env = {**places, **os.environ, "ROCM_RL_PYTHON": sys.executable}
    return ["bash", str(checkout() / suite.launcher), *arguments, *options.flags], env


def _launcher_flags(suite: Suite, options: Options) -> list[str]:
    command, env = launcher_call(suite, Options(options.model_dir, options.data_dir), ["--print-flags"])
    shown = subprocess.run(command, env=env, capture_output=True, text=True)
    if shown.returncode:
        raise RunError(f"{suite.launcher} failed: {shown.stderr.strip()}")
    return shown.stdout.split("\0")[:-1]


def _recipe(suite: Suite, platform: str, options: Options) -> list[str]:
    variant = suite.variants[platform].flags if platform in suite.variants else ""
    words = shlex.split(" ".join([suite.flags, *(switch.flags() for switch in suite.switches), variant]))
    places = {f"{{{name}}}": options.data(name) for name in DATA_SETS}
    return ["--hf-checkpoint", options.model(suite.model), *(places.get(word, word) for word in words)]


def plan_suite(suite: Suite, host: Host, meant_for: Host, options: Options) -> Plan:
    """At full scale where `host` is of the platform that the suite is `meant_for`; else that one's rehearsal."""
    flags = ["--full" if host.platform == meant_for.platform else "--rehearse", *options.flags]
    if suite.launcher:
        return make_plan([*_launcher_flags(suite, options), *flags], host, rehearse_for=meant_for)
    recipe = _recipe(suite, meant_for.platform, options)
    plans = {
        name: make_plan(flags, host, recipe=[*recipe, *shlex.split(more)], rehearse_for=meant_for)
        for name, more in suite.runs.items()
    }
    first = next(iter(plans.values()))
    variant = suite.variants.get(meant_for.platform)
    return first.model_copy(
        update={
            "runs": [plan.runs[0].model_copy(update={"name": name}) for name, plan in plans.items()],
            "faults": ([found_fault(variant.because, "applied")] if variant else []) + first.faults,
            "without_effect": {flag: why for plan in plans.values() for flag, why in plan.without_effect.items()},
        }
    )
