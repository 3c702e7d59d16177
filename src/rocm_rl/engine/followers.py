"""The further nodes of an engine that spans nodes.

SGLang runs one server on each node. The first, the leader, takes all requests and passes them on to
the ranks of the others, its followers. So the rest of rocm-rl calls only the leader's actor.

    driver --> leader's actor --> SGLang, --node-rank 0
                    | starts and watches      | RCCL and gloo
               follower's actor --> SGLang, --node-rank 1

When a follower dies, the leader ends its own server, and the engine is dead like any other. The
driver then replaces the actors of all its nodes.
"""

import math
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

from rocm_rl.cluster.calls import Actor
from rocm_rl.config.errors import RunError
from rocm_rl.engine.server import Rendezvous, ServerProcess

POLL_SECONDS = 0.5


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Follower:
    """Runs the SGLang server of one further node. It lives in an actor on that node."""

    def __init__(
        self, module: str, model: Path, args: list[str], scratch: Path, rendezvous: Rendezvous
    ) -> None:
        self.server = ServerProcess(module, model, args, scratch, rendezvous=rendezvous)

    def raise_when_dead(self) -> None:
        """Block for as long as the server and all its ranks live, and then raise `EngineDied`."""
        self.server.wait_until_ready(math.inf)  # the driver's watchdog ends a hang
        # A follower's server waits for its ranks in order, so it notices only the first one's end.
        ranks = psutil.Process(self.server.process.pid).children()
        while self.server.is_running() and all(map(_is_alive, ranks)):
            time.sleep(POLL_SECONDS)
        if self.server.is_running():
            self.server.kill("one of its ranks has ended.")
        raise self.server.died("on this node")


@dataclass(frozen=True)
class Followers:
    """The actors on an engine's further nodes, as its leader gets them."""

    actors: list[Actor[Follower]]
    shared_folder: Path  # for the files that every node reads

    def start(
        self, leader: ServerProcess, module: str, model: Path, args: list[str], scratch: Path
    ) -> None:
        """Start a server on each node, and end the leader's as soon as one of them dies."""

        def start_and_watch(actor: Actor[Follower], node_rank: int) -> None:
            assert leader.rendezvous
            node_args = [*args, "--node-rank", str(node_rank)]
            try:
                actor.create(
                    Follower, module, model, node_args, scratch, leader.rendezvous
                ).result()
                actor.call(Follower.raise_when_dead).result()
            except RunError as error:
                leader.kill(str(error))

        for node_rank, actor in enumerate(self.actors, start=1):
            threading.Thread(target=start_and_watch, args=(actor, node_rank), daemon=True).start()
