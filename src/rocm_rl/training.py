"""One launch of a run: its services, and the loop on them."""

from collections.abc import Callable

from rocm_rl.checks.checkers import Checkers
from rocm_rl.checks.learning_watch import LearningWatch
from rocm_rl.errors import RunError, Terminated
from rocm_rl.launch.services import Services, services
from rocm_rl.loop import run_loop, run_rollouts_only
from rocm_rl.phases import Phases
from rocm_rl.plan.model import Run
from rocm_rl.report.recorder import Recorder
from rocm_rl.report.run_folder import RunFolder
from rocm_rl.report.screen import Screen
from rocm_rl.report.signals import termination
from rocm_rl.report.verdict import Outcome
from rocm_rl.supervised import SupervisedPhases


def _save_before_failing(phases: Phases, screen: Screen) -> None:
    """The failure that ends the run stays the one that is reported."""
    try:
        if phases.save_last_round():
            screen.warn(phases.what_is_saved())
    except (RunError, OSError, TimeoutError) as error:
        screen.warn(f"The last trained round could not be saved: {error}")


def train(
    run: Run,
    folder: RunFolder,
    screen: Screen,
    outcome: Outcome,
    before_loop: Callable[[Services], None] | None = None,
    saves_on_failure: bool = True,
) -> None:
    with services(run, folder, screen, outcome) as up, Recorder(folder, run.settings.tracking, screen) as recorder:
        run = up.roles.run
        rounds = run.settings.rounds
        if up.data.first_rollout >= rounds:
            screen.warn(f"The checkpoint has done all {rounds} rollouts. Nothing is trained.")
        if before_loop:
            before_loop(up)
        loop = run_loop if run.settings.has_trainer else run_rollouts_only
        with termination() as terminated:
            checkers = Checkers(run, outcome.checks, screen.warn)
            watch = (
                None if before_loop else LearningWatch(run, up.data.first_rollout, screen.warn)
            )  # not in a self-test
            kind = SupervisedPhases if run.settings.algorithm.is_supervised else Phases
            phases = kind(up, checkers, watch, recorder, terminated)
            try:
                loop(phases)
            except Terminated:
                phases.save_last_round()
                raise Terminated(f"Stopped by SIGTERM. {phases.what_is_saved()}") from None
            except Exception:
                if saves_on_failure:
                    _save_before_failing(phases, screen)
                raise
            up.roles.finish_saving()
