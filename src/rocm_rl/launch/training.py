"""One launch of the cluster: bring everything up, run the loop, and take everything down."""

import gc
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

from rocm_rl.checks.checkers import Checkers
from rocm_rl.checks.record import CheckFailed
from rocm_rl.cluster import launches
from rocm_rl.cluster.ray_cluster import ray_cluster
from rocm_rl.errors import Terminated
from rocm_rl.launch import inputs
from rocm_rl.loop import run_loop
from rocm_rl.miniature.cache import ensure_miniature
from rocm_rl.phases import Inputs, Phases
from rocm_rl.plan.model import Run
from rocm_rl.report.recorder import Recorder
from rocm_rl.report.run_folder import RunFolder, exclusive
from rocm_rl.report.screen import Screen
from rocm_rl.report.signals import stops_interrupt, termination
from rocm_rl.report.verdict import Outcome

if TYPE_CHECKING:
    from rocm_rl.launch.roles import ClusterRoles


@contextmanager
def environment(variables: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in variables.keys() & os.environ.keys()}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(before)


@contextmanager
def cluster(run: Run, folder: RunFolder, screen: Screen, outcome: Outcome) -> "Iterator[tuple[ClusterRoles, Inputs]]":
    """Every service up, and the data read."""
    with ExitStack() as stack:
        gpus = [] if run.settings.resources.ray_address else run.placement.gpus
        scratch = stack.enter_context(launches.launch(gpus, screen.say))
        stack.enter_context(environment(run.env))
        if run.miniature:
            with screen.progress("making the miniature"):
                screen.service("miniature", str(ensure_miniature(run.miniature)))
        sources = inputs.fetch_sources(run, folder.path, screen)
        if run.settings.checkpoints.save and sources.save != folder.path:
            stack.enter_context(exclusive(sources.save))
        stack.enter_context(screen.library_output_to(folder.logs / "driver.log"))
        grader = stack.enter_context(inputs.grader_for(run))

        with screen.progress("starting"):
            data = inputs.read_inputs(run, sources, grader, screen)
            group = stack.enter_context(ray_cluster(run, scratch, folder.logs))
            stack.enter_context(stops_interrupt())  # again: Ray has installed its own handler
            address = run.settings.resources.ray_address
            screen.service("ray", f"{run.placement.nodes} nodes of {address}" if address else "a private cluster")
            from rocm_rl.launch.roles import ClusterRoles  # it imports Ray, which had to be prepared first

            roles = ClusterRoles(run, sources, group, folder.logs, outcome.checks, screen)
            stack.callback(lambda: outcome.facts.update(roles.stop()))
            with roles.starting():
                roles.start(scratch)
            gc.freeze()
            stack.callback(gc.unfreeze)

        yield roles, data


def train(
    run: Run,
    folder: RunFolder,
    screen: Screen,
    outcome: Outcome,
    before_loop: "Callable[[ClusterRoles, Inputs], None] | None" = None,
) -> None:
    with (
        cluster(run, folder, screen, outcome) as (roles, data),
        Recorder(folder, run.settings.tracking, screen) as recorder,
    ):
        if data.first_rollout >= run.settings.rollout.num_rollout:
            screen.warn(f"The checkpoint has done all {run.settings.rollout.num_rollout} rollouts. Nothing is trained.")
        if before_loop:
            before_loop(roles, data)
        try:
            with termination() as terminated:
                run_loop(Phases(run, data, roles, Checkers(run, outcome.checks, screen.warn), recorder, terminated))
        except (CheckFailed, Terminated):  # the ranks are well, so a background save can still finish
            roles.finish_saving()
            raise
        roles.finish_saving()
        if data.sampler.grader.timeouts:
            screen.warn(f"{data.sampler.grader.timeouts} answers took too long to compare, and counted as wrong.")
