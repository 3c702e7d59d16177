"""Run a parity check: the engine and the trainer first, and then the reference model."""

from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from rocm_rl.config.errors import RunError
from rocm_rl.engine.model_folder import folder_with_rope_flags
from rocm_rl.plan.model import Plan
from rocm_rl.qualify.injected_bugs.injection import inject_bugs
from rocm_rl.run.hooks import Hooks
from rocm_rl.run.launch.inputs import check_local_inputs
from rocm_rl.run.launch.services import environment, services
from rocm_rl.run.report.figures import parity_lines
from rocm_rl.run.report.run_folder import Result, RunFolder
from rocm_rl.run.report.screen import Screen
from rocm_rl.run.report.verdict import Outcome, raise_if_blocked, run_and_report
from rocm_rl.run.trials.choice import with_chosen_kernels

REFERENCE_BYTES_PER_PARAMETER = 5  # fp32 weights, and some room for activations


def _reference_device(plan: Plan) -> str:
    """Use the GPU that the cluster has left, if the model fits it."""
    gpu = plan.host.gpu
    if not gpu or plan.runs[0].miniature:
        return "cpu"
    needed_bytes = REFERENCE_BYTES_PER_PARAMETER * (plan.model.parameters or 0)
    return "cuda" if needed_bytes < gpu.memory else "cpu"


def _observe_and_analyse(plan: Plan, screen: Screen, folder: RunFolder, outcome: Outcome) -> None:
    run = with_chosen_kernels(plan, folder, screen).runs[0]
    hooks = Hooks(inject_bugs=inject_bugs)
    with services(run, folder, screen, outcome, hooks) as running, screen.progress("scoring"):
        # This imports Ray, which had to be prepared first.
        from rocm_rl.qualify.parity.observe import observe

        observed = observe(running)
        weights = running.roles.sources.weights

    with (
        screen.library_output_to(folder.logs / "referee.log"),
        screen.progress("scoring with transformers"),
        environment(run.env),
        TemporaryDirectory() as scratch,
    ):
        from rocm_rl.qualify.parity.analysis import analyse  # it imports torch

        weights = folder_with_rope_flags(weights, run.settings.model, Path(scratch))
        parity = analyse(run, observed, weights, _reference_device(plan))
    outcome.parity = parity
    screen.say("\n".join(parity_lines(parity)))

    side = parity["side"]
    if side:
        subject = "Both sides are" if side == "both" else f"The {side} is"
        place = parity["findings"][0]["place"]
        raise RunError(f"{subject} off: {place}.")


def check_parity(plan: Plan, run_dir: Path, screen: Screen) -> Result:
    run = plan.runs[0]
    raise_if_blocked(plan)
    check_local_inputs(run, run_dir.absolute())
    work = partial(_observe_and_analyse, plan, screen)
    return run_and_report(
        work, plan, run_dir, screen, platform=run.platform, engine=run.engine.kind
    )
