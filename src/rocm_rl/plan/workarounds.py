"""Hold a job against the catalogue, and apply what it calls for."""

import difflib
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from rocm_rl.config import flags as flag_io
from rocm_rl.config.flags import Flags
from rocm_rl.config.shape import ModelShape
from rocm_rl.errors import UsageError
from rocm_rl.plan.model import FoundFault
from rocm_rl.plan.placement import gpu_counts
from rocm_rl.rocm.catalogue import Action, Fault, catalogue
from rocm_rl.rocm.host import Host


@dataclass
class Workarounds:
    flags: Flags = field(default_factory=dict)
    env: dict[str, str] = field(default_factory=dict)
    faults: list[FoundFault] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def found_fault(fault: Fault, action: Action) -> FoundFault:
    return FoundFault(action=action, **fault.model_dump(include={"id", "cause", "fix", "source"}))


def job_facts(flags: Flags, shape: ModelShape, host: Host, env: Mapping[str, str]) -> dict[str, Any]:
    settings = flag_io.to_settings(flags)
    groups: dict[str, Mapping[str, Any]] = {
        "flag": flag_io.with_defaults(flags),
        "sglang": {name: " ".join(values) or True for name, values in settings.engine.passthrough.items()},
        "model": {**dict(shape), **shape.rope},
        "stack": host.stack,
        "env": env,
    }
    return {f"{group}.{name}": value for group, facts in groups.items() for name, value in facts.items()} | {
        "platform": host.platform,
        "arch": host.gpu and host.gpu.arch,
        "layers": settings.layers.transformer_impl,
        "engine": settings.engine.engine,
        "trainer.gpus": gpu_counts(settings)[0],
    }


def _users_choices(fault: Fault, own: Flags) -> tuple[Flags, dict[str, str]]:
    """The flags and trainer variables where the user asked for something other than the workaround."""
    variables = own.get("train_env_vars", {})
    return (
        {name: own[name] for name, value in flag_io.parse(fault.flags).items() if own.get(name, value) != value},
        {name: variables[name] for name, value in fault.env.items() if str(variables.get(name, value)) != value},
    )


def find_workarounds(flags: Flags, own: Flags, shape: ModelShape, host: Host, env: Mapping[str, str]) -> Workarounds:
    """`own` is the part of `flags` that the user typed. It wins over a workaround; the inherited `env` does not."""
    skipped = flags.get("skip_workaround", [])
    for name in set(skipped) - catalogue().keys():
        nearest = difflib.get_close_matches(name, catalogue(), n=1, cutoff=0)[0]
        raise UsageError(f"--skip-workaround: no fault is called {name!r}. The nearest is {nearest}.")
    found, facts = Workarounds(), job_facts(flags, shape, host, env)
    for fault in catalogue().values():
        if not fault.applies(facts):
            continue
        action = "advised" if fault.id in skipped else fault.action
        if action == "applied":
            kept_flags, kept_env = _users_choices(fault, own)
            found.flags |= flag_io.parse(fault.flags) | kept_flags
            found.env |= fault.env
            if kept := [*flag_io.render(kept_flags), *(f"{name}={value}" for name, value in kept_env.items())]:
                action = "advised"
                found.warnings.append(f"Your {shlex.join(kept)} is kept, though it may meet {fault.id}. {fault.fix}")
        found.faults.append(found_fault(fault, action))
    return found
