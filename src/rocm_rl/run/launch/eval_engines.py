"""The engines of --eval-num-gpus. They start, take weights and restart as the rollout's do."""

from dataclasses import replace
from pathlib import Path

from rocm_rl.cluster.calls import ActorContext, Call
from rocm_rl.engine.pool import EnginePool
from rocm_rl.rollout.event_loop import EventLoop
from rocm_rl.run.checks.record import CheckRecord
from rocm_rl.run.launch.sources import Sources
from rocm_rl.run.launch.starter import RoleStarter
from rocm_rl.run.report.screen import Screen
from rocm_rl.run.weight_sync.offload import GpuHandover
from rocm_rl.run.weight_sync.update import WeightUpdater
from rocm_rl.run.weight_sync.verification import WeightVerifier
from rocm_rl.trainer.group import TrainerGroup


class EvalEngines:
    """Holds their pool, and the `weights` that update them apart from the rollout's engines."""

    def __init__(
        self,
        job_site: ActorContext,
        sources: Sources,
        trainers: TrainerGroup,
        checks: CheckRecord,
        screen: Screen,
        loop: EventLoop,
    ) -> None:
        run = job_site.run.for_eval_engines()
        site = replace(job_site, run=run)
        self.pool = EnginePool(site, loop)
        handover = GpuHandover(run, trainers, self.pool)  # it has nothing to offload
        self.starter = RoleStarter(site, sources, self.pool, handover, screen)
        self.weights = WeightUpdater(
            run=run,
            trainers=trainers,
            engines=self.pool,
            starter=self.starter,
            handover=handover,
            verifier=WeightVerifier(run, self.pool, checks),
            resumed_from=sources.checkpoint,
        )
        self._starts: list[Call[None]] = []

    def begin_start(self, scratch: Path, shared_scratch: Path) -> None:
        self.starter.scratch = scratch
        self.starter.shared_scratch = shared_scratch
        self._starts = self.starter.start_engines(range(len(self.pool.actors)))

    def finish_start(self) -> None:
        """Wait until the engines are ready for their first weight update."""
        self.starter.wait_until_ready(self._starts)
        self.weights.record_initial_checksums()
        self.weights.connect()
