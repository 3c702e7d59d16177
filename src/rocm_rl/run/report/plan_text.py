"""Format a plan as text: briefly before a run, and in full for `rocm-rl plan`."""

import shlex

from rocm_rl.config.secrets import HIDDEN
from rocm_rl.models.parameters import format_parameters
from rocm_rl.plan.model import Command, CommandPlan, Memory, Needs, Plan, PlanBase, Run
from rocm_rl.plan.needs import format_gb
from rocm_rl.rocm.catalogue import ApplicableFault
from rocm_rl.rocm.host import GIB
from rocm_rl.run.report import forecast_text

HIDDEN_NOTE = f"Keys, tokens and variables that are not known to be harmless are shown as {HIDDEN}."


def headline(plan: PlanBase) -> str:
    """Say at which scale the job runs, on what, and with which model."""
    parameters = plan.model.parameters
    size = f"{format_parameters(parameters)} parameters" if parameters else "of unknown size"
    model = f"{plan.model.name} ({size})"
    if plan.scale == "rehearsal":
        return f"REHEARSAL on {plan.host.describe()}: a miniature of {model}. It qualifies no GPU."
    return f"Full scale on {plan.host.describe()}: {model}."


def brief_lines(plan: PlanBase) -> list[str]:
    """Return the lines that are printed before every run."""
    lines = []
    for fault in plan.faults:
        lines.append(f"{fault.action}: {fault.id}. {fault.fix}")
    for note in plan.notes:
        lines.append(f"note: {note}")
    if plan.scale == "full":
        for need in _needs_lines(plan.needs):
            lines.append(f"needs: {need}")
    forecast = plan.runs[0].forecast if isinstance(plan, Plan) else None
    if forecast:
        lines.append(f"forecast: {forecast_text.summary(forecast)}. --dry-run says on what basis.")
    if isinstance(plan, Plan) and plan.without_effect:
        flags = " ".join(plan.without_effect)
        lines.append(f"without effect: {flags}")
    return lines


def section(title: str, lines: list[str]) -> list[str]:
    """Return the lines indented under a title, or nothing if there are none."""
    if not lines:
        return []
    indented = [f"  {line}" for line in lines]
    return ["", title, *indented]


def fault_lines(faults: list[ApplicableFault]) -> list[str]:
    """List each fault with its cause, fix and source."""
    lines = []
    for fault in faults:
        fix = fault.fix if fault.confirmed else f"{fault.fix} (Not confirmed.)"
        lines += [
            f"{fault.id} ({fault.action})",
            f"  {fault.cause}",
            f"  {fix}",
            f"  {fault.source}",
        ]
    return lines


def _labelled(entries: dict[str, str]) -> list[str]:
    return [f"{label}: {text}" for label, text in entries.items()]


def _assignments(env: dict[str, str]) -> list[str]:
    return [f"{name}={shlex.quote(value)}" for name, value in env.items()]


def _needs_lines(needs: Needs) -> list[str]:
    lines = []
    if needs.download_bytes:
        download = format_gb(needs.download_bytes)
        lines.append(f"{download} of disk for the model, which is downloaded first")
    checkpoint_bytes = needs.disk_bytes - needs.download_bytes
    if checkpoint_bytes > 0:
        lines.append(f"{format_gb(checkpoint_bytes)} of disk for checkpoints")
    if needs.host_bytes:
        lines.append(f"{format_gb(needs.host_bytes)} of the host's memory")
    return lines


def _memory_line(role: str, bytes_by_use: dict[str, int]) -> str:
    parts = []
    for use, size in bytes_by_use.items():
        if size:
            label = use.replace("_", " ")
            parts.append(f"{label} {size / GIB:.1f}")
    return f"{role}: {', '.join(parts)}"


def _memory_section(memory: Memory) -> list[str]:
    if not memory.capacity:
        return []
    lines = []
    if memory.trainer:
        lines.append(_memory_line("trainer", memory.trainer))
    if memory.engine:
        lines.append(_memory_line("engine", memory.engine))
    peak = f"fullest GPU: {memory.peak / GIB:.1f} of {memory.capacity / GIB:.0f}"
    if not memory.fits:
        peak += ", which does not fit"
    return section("Memory on each GPU, GiB", [*lines, peak])


def _engine_section(run: Run) -> list[str]:
    if run.engine.kind != "sglang":
        return []
    model = run.settings.model.hf_checkpoint
    command = ["python", "-m", run.engine.module, "--model-path", model, *run.engine.args]
    return section("Each engine", [shlex.join(command)])


def _environment_section(run: Run) -> list[str]:
    env_by_process = {"all": run.env, "trainer": run.trainer_env}
    for index, env in enumerate(run.engine.env):
        env_by_process[f"engine {index}"] = env
    lines = []
    for process, env in env_by_process.items():
        assignments = " ".join(_assignments(env))
        lines.append(f"{process}: {assignments}")
    return section("Environment", lines)


def _alternatives_section(run: Run) -> list[str]:
    lines = []
    for alternative in run.alternatives:
        label = f"{alternative.relative_time - 1:+.0%}"
        if alternative.faults:
            label += f", meets {' and '.join(alternative.faults)}"
        if alternative.avoids:
            label += f", avoids {' and '.join(alternative.avoids)}"
        lines.append(f"{label}: {shlex.join(alternative.flags)}")
    return section("Next best layouts, with the change in a step's time", lines)


def _job_sections(plan: Plan) -> list[str]:
    """Describe a job of rocm-rl's own."""
    lines = []
    for run in plan.runs:
        title = f"Command of the run '{run.name}'" if run.name else "Command"
        lines += section(title, [shlex.join(run.argv)])

    first_run = plan.runs[0]  # a plan's runs differ only in their commands
    roles = _labelled(first_run.placement.describe())
    roles.append(f"weights move by {first_run.placement.transfer}")
    lines += _engine_section(first_run)
    lines += _environment_section(first_run)
    lines += section("Roles", roles)
    lines += _memory_section(first_run.memory)
    if first_run.forecast:
        lines += section("Forecast", forecast_text.forecast_lines(first_run.forecast))
    lines += _alternatives_section(first_run)
    if plan.self_test:
        lines += section("Self-test", ["first, the miniature on this layout against transformers"])
    lines += section("Avoided by design", _labelled(plan.avoided))
    lines += section("Without effect", _labelled(plan.without_effect))
    return lines


def _command_sections(command: Command) -> list[str]:
    """Describe a command of another program, such as Miles or SGLang."""
    words = ["env"] if command.unset else []
    for name in command.unset:
        words += ["-u", name]
    words += _assignments(command.env)
    words.append(shlex.join(command.argv))
    return [
        *section("Command", [" ".join(words)]),
        *section("Roles", _labelled(command.roles)),
        *_memory_section(command.memory),
    ]


def full_text(plan: Plan | CommandPlan) -> str:
    """Return the whole plan as text, with its secrets hidden."""
    plan = plan.shown()
    lines = [headline(plan)]
    if isinstance(plan, Plan):
        lines += _job_sections(plan)
    else:
        lines += _command_sections(plan.runs[0])

    blocking_last = sorted(plan.faults, key=lambda fault: fault.action == "blocking")
    lines += section("Needs, at the peak", _needs_lines(plan.needs))
    lines += section("Notes", plan.notes)
    lines += section("Dropped for the rehearsal", plan.dropped)
    lines += section("Known faults", fault_lines(blocking_last))
    lines += section("Warnings", plan.warnings)
    if any(HIDDEN in line for line in lines):
        lines += ["", HIDDEN_NOTE]
    if plan.blocking:
        lines += ["", "BLOCKED: this cannot run as it is."]
    return "\n".join(lines)
