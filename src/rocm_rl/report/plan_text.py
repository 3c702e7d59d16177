"""A plan in words."""

import shlex

from rocm_rl.plan.model import Plan, Run


def headline(plan: Plan) -> str:
    model = f"{plan.model.name} ({plan.model.parameters / 1e9:.3g}B parameters)"
    if plan.scale == "rehearsal":
        return f"REHEARSAL on {plan.host.describe()}: a miniature of {model}. It qualifies no GPU."
    return f"Full scale on {plan.host.describe()}: {model}."


def brief(plan: Plan) -> list[str]:
    """What is worth saying before every run."""
    lines = [f"{fault.action}: {fault.id}. {fault.fix}" for fault in plan.faults]
    lines += [f"note: {note}" for note in plan.notes]
    return lines + [f"without effect: {' '.join(plan.without_effect)}"] * bool(plan.without_effect)


def _section(title: str, lines: list[str]) -> list[str]:
    return ["", title, *(f"  {line}" for line in lines)] if lines else []


def _variables(env: dict[str, str]) -> str:
    return " ".join(f"{name}={shlex.quote(value)}" for name, value in env.items())


def _run(run: Run) -> list[str]:
    places = [f"{role}: {where}" for role, where in run.placement.describe().items()]
    env = [f"all: {_variables(run.env)}", f"trainer: {_variables(run.trainer_env)}"]
    env += [f"engine {index}: {_variables(variables)}" for index, variables in enumerate(run.engine.env)]
    server = ["python", "-m", run.engine.module, "--model-path", run.settings.model.hf_checkpoint, *run.engine.args]
    return [
        *_section(f"Command of the run '{run.name}'" if run.name else "Command", [shlex.join(run.argv)]),
        *_section("Each engine", [shlex.join(server)] if run.engine.kind == "sglang" else []),
        *_section("Environment", env),
        *_section("Roles", [*places, f"weights move by {run.placement.transfer}"]),
    ]


def in_full(plan: Plan) -> str:
    faults = [
        line
        for fault in plan.faults
        for line in (f"{fault.id} ({fault.action})", f"  {fault.cause}", f"  {fault.fix}", f"  {fault.source}")
    ]
    lines = [
        headline(plan),
        *(line for run in plan.runs for line in _run(run)),
        *_section("Self-test", ["two steps of the miniature on this layout come first"] if plan.self_test else []),
        *_section("Known faults", faults),
        *_section("Warnings", plan.warnings),
        *_section("Notes", plan.notes),
        *_section("Without effect", [f"{flag}: {why}" for flag, why in plan.without_effect.items()]),
        *_section("Dropped for the rehearsal", plan.dropped),
    ]
    return "\n".join(lines)
