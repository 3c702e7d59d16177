"""Start the engines, say when each role is ready, and replace the engines that die."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from rocm_rl.cluster.calls import ActorContext, Call, as_finished
from rocm_rl.config.errors import RunError
from rocm_rl.engine.followers import Followers
from rocm_rl.engine.pool import EnginePool
from rocm_rl.engine.protocol import start_engine
from rocm_rl.run.launch.sources import Sources
from rocm_rl.run.report.screen import Screen
from rocm_rl.run.weight_sync.offload import GpuHandover


class RoleStarter:
    """Holds what the first start and an engine's restart have in common."""

    # `Roles.begin_start` sets these temporary folders. Only the second is the same on every node.
    scratch: Path
    shared_scratch: Path

    def __init__(
        self,
        site: ActorContext,
        sources: Sources,
        engines: EnginePool,
        handover: GpuHandover,
        screen: Screen,
    ) -> None:
        self.run = site.run
        self.watchdog = site.watchdog
        self.sources = sources
        self.engines = engines
        self.handover = handover
        self.screen = screen
        self.engine_restarts = 0

    @contextmanager
    def starting(self) -> Iterator[None]:
        """Use the start timeout, because loading and compiling show no progress for a long time."""
        resources = self.run.settings.resources
        self.watchdog.seconds = resources.start_timeout
        yield
        self.watchdog.seconds = resources.phase_timeout

    def start_engines(self, indices: Iterable[int]) -> list[Call[None]]:
        """Begin to start these engines, and return the calls to wait for."""
        settings = self.run.settings
        # An engine must not repeat its random numbers after a resume or a restart.
        base_seed = settings.rollout.rollout_seed
        base_seed += 1000 * self.sources.first_rollout
        base_seed += 100 * self.engine_restarts
        # No update replaces a LoRA job's base model, so its engines load the trainer's. FP8 engines
        # do too, so that the first update can be compared with what they have loaded.
        loads_trainers_weights = settings.sends_adapter or self.run.engine.fp8
        model = self.sources.weights if loads_trainers_weights else self.sources.model

        starts = []
        for index in indices:
            actor = self.engines.actors[index]
            seed = base_seed + index
            followers = None
            if self.engines.followers[index]:
                followers = Followers(self.engines.followers[index], self.shared_scratch)
            starts.append(
                actor.create(start_engine, self.run, model, self.scratch, seed, followers)
            )
        return starts

    def wait_until_ready(self, starts: list[Call[None]]) -> None:
        """Wait for the starts, and show a line for each engine and for the trainer."""
        engine = self.run.engine
        places = self.run.placement.describe()
        for call, _ in as_finished(starts):
            name = call.actor.name
            if name in places:
                self.screen.service(name, f"{engine.kind} {engine.version} on {places[name]}")
            elif name == "trainer 0":
                self.screen.service(
                    "trainer", f"{self._describe_trainer()}, on {places['trainer']}"
                )

    def _describe_trainer(self) -> str:
        settings = self.run.settings
        if settings.uses_fsdp:
            return f"FSDP2, transformers' model, {settings.model.dtype}"
        uses_te = settings.layers.transformer_impl == "transformer_engine"
        layers = "Transformer Engine" if uses_te else "own layers"
        return f"Megatron-Core, {layers}, {settings.model.dtype}"

    def replace_dead_engines(self) -> bool:
        """Start each dead engine again, and return whether there was one.

        The GPUs' memory is left as it is after training, which is how a weight update expects it.
        """
        dead = self.engines.find_dead()
        if not dead:
            return False

        max_restarts = self.run.settings.restarts
        if self.engine_restarts + len(dead) > max_restarts:
            first_error = next(iter(dead.values()))
            raise RunError(f"{first_error}\nNo restart is left: --max-restarts is {max_restarts}.")
        for index, error in dead.items():
            self.engine_restarts += 1
            name = self.engines.actors[index].name.capitalize()
            self.screen.warn(f"{name} is started again (restart {self.engine_restarts}). {error}")
            self.engines.replace(index)

        with self.starting():
            self.handover.make_room_for_new_engines()
            self.wait_until_ready(self.start_engines(dead))
            self.handover.offload_new_engines(dead)
            self.handover.make_room_for_training()
        return True
