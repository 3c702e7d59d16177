"""Carry a plan out: the self-test, then the run, then the verdict."""

import os
import signal
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from rocm_rl.cluster import inputs, launches
from rocm_rl.cluster.private_ray import private_ray
from rocm_rl.errors import RunError
from rocm_rl.miniature.cache import ensure_miniature
from rocm_rl.plan.model import Plan, Run
from rocm_rl.report.recorder import Recorder
from rocm_rl.report.run_folder import Result, RunFolder, exclusive
from rocm_rl.report.screen import Screen
from rocm_rl.rl.checkers import Checkers
from rocm_rl.rl.checks import CheckFailed, CheckRecord
from rocm_rl.rl.loop import run_loop
from rocm_rl.rl.phases import Phases

STOPS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
INTERRUPTED = 130


def _handle_stops(handler: Any) -> None:
    for number in STOPS:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup stays in force
            signal.signal(number, handler)


def _interrupt(*unused: object) -> None:
    _handle_stops(lambda *unused: None)  # a second Ctrl-C must not cut the clean-up short
    raise KeyboardInterrupt


@contextmanager
def _environment(variables: dict[str, str]) -> Iterator[None]:
    before = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables.keys() - before.keys():
            del os.environ[name]
        os.environ.update({name: before[name] for name in variables.keys() & before.keys()})


def _train(
    run: Run, folder: RunFolder, screen: Screen, checks: CheckRecord, facts: dict[str, Any], replay: bool
) -> None:
    """One launch of the cluster. `facts` is filled for the result, however it ends."""
    with ExitStack() as stack:
        stack.enter_context(_environment(run.env))
        scratch = stack.enter_context(launches.launch())
        if run.miniature:
            with screen.progress("making the miniature"):
                screen.service("miniature", str(ensure_miniature(run.miniature)))
        sources = inputs.fetch_sources(run, folder.path, screen)
        if sources.save and sources.save != folder.path:
            stack.enter_context(exclusive(sources.save))
        stack.enter_context(screen.library_output_to(folder.logs / "driver.log"))
        grader = stack.enter_context(inputs.grader_for(run))
        recorder = stack.enter_context(Recorder(folder, run.settings.tracking, screen))
        with screen.progress("starting"):
            data = inputs.read_inputs(run, sources, grader, screen)
            group = stack.enter_context(private_ray(run.placement, scratch, folder.logs))
            _handle_stops(_interrupt)  # Ray has installed its own
            from rocm_rl.cluster import groups, self_test
            from rocm_rl.cluster.roles import ClusterRoles

            screen.service("ray", f"a private cluster of {run.placement.slots} slots")
            trainers, engines = groups.Trainers(run, group, folder.logs), groups.Engines(run, group, folder.logs)
            roles = ClusterRoles(run, sources, trainers, engines, checks, screen, history=[] if replay else None)
            stack.callback(trainers.stop)
            stack.callback(engines.stop)
            stack.callback(lambda: facts.update(recorder.totals(), samples_by_engine=engines.served))
            stack.callback(lambda: facts.update(weight_version=roles.version, attention=roles.attention_backend))
            roles.start(scratch)
        if sources.first_rollout >= run.settings.rollout.num_rollout:
            screen.warn(f"The checkpoint has done all {run.settings.rollout.num_rollout} rollouts. Nothing is trained.")
        try:
            run_loop(Phases(run, data, roles, Checkers(run, checks, screen.warn), recorder))
        except CheckFailed:  # the ranks are well, so a background save can still finish
            roles.finish()
            raise
        roles.finish()
        if grader.timeouts:
            screen.warn(f"{grader.timeouts} answers took too long to compare, and counted as wrong.")
        if replay:
            self_test.compare_with_own_layers(roles)


def _self_test(run: Run, folder: RunFolder, screen: Screen, record: CheckRecord) -> None:
    screen.say("Self-test: two steps of the miniature, on this job's own layout. --skip-self-test leaves it out.")
    checks = CheckRecord()
    with RunFolder.open(folder.path / "self-test") as own:
        try:
            _train(run, own, screen, checks, {}, replay=True)
        except RunError as error:
            from rocm_rl.cluster import self_test

            logs = "".join(log.read_text(errors="replace") for log in own.logs.glob("trainer-*.log"))
            te = run.settings.layers.transformer_impl == "transformer_engine"
            hint = (
                f"\n{self_test.OWN_LAYERS_HINT}" if te and self_test.blames_transformer_engine(str(error), logs) else ""
            )
            raise RunError(f"The self-test failed. {error}{hint}") from None
        finally:
            for name, check in checks.checks.items():
                record.checks[f"self_test/{name}"] = replace(check, name=f"self_test/{name}")
    screen.say("Self-test passed.")


def execute(
    plan: Plan, run_dir: Path, screen: Screen, judge: Callable[[RunFolder, CheckRecord], None] | None = None
) -> Result:
    """`judge` adds checks of its own once the run has finished."""
    (run,), started = plan.runs, time.monotonic()
    inputs.check_local_inputs(run, run_dir)
    checks, failure, status = CheckRecord(), None, 0
    facts: dict[str, Any] = {}
    with RunFolder.open(run_dir) as folder:
        folder.write("plan.json", plan)
        _handle_stops(_interrupt)
        try:
            if plan.self_test:
                _self_test(plan.self_test, folder, screen, checks)
            _train(run, folder, screen, checks, facts, replay=False)
            if judge:
                judge(folder, checks)
        except RunError as error:
            failure, status = str(error), error.exit_status
        except KeyboardInterrupt:
            failure, status = "Interrupted.", INTERRUPTED
        except Exception as error:
            with (folder.logs / "driver.log").open("a") as log:
                traceback.print_exc(file=log)
            failure, status = f"{type(error).__name__}: {error}\nSee {log.name}", 1
        result = Result(
            status="failed" if failure else "passed",
            exit_status=status,
            error=failure,
            scale=plan.scale,
            platform=run.platform,
            engine=run.engine.kind,
            layers=run.settings.layers.transformer_impl,
            checks=[asdict(check) for check in checks.checks.values()],
            dropped=plan.dropped,
            warnings=list(screen.warnings),
            seconds=round(time.monotonic() - started, 1),
            run_dir=str(folder.path),
            **facts,
        )
        folder.write("result.json", result)
    return result
