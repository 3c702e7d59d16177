"""Keep a private Ray cluster (2.55 to 2.61) on loopback, and away from the terminal's signals.

Call `install` before Ray is imported.
"""

import os
import secrets
import subprocess
from typing import Any


class _PopenInOwnSession(subprocess.Popen[bytes]):
    """Starts a process that neither a hang-up nor a signal to our process group reaches.

    The ranks must survive such signals to save a checkpoint. Ray still makes the kernel end its
    processes when the driver ends.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        kwargs["start_new_session"] = True
        super().__init__(*args, **kwargs)


def turn_off_probes() -> None:
    """Keep this process from reporting usage, and from probing the route to a public address.

    Ray probes it to replace `localhost` by this host's address, to which it then listens or
    connects. A driver that joins a cluster needs only this function.
    """
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # despite its name, on Linux too
    import ray._private.ray_constants

    # Ray reads that variable only as it is imported, and a user's file may have imported it.
    ray._private.ray_constants.ENABLE_RAY_CLUSTER = False


def install() -> None:
    os.environ.pop("RAY_ADDRESS", None)
    os.environ.update(
        # At Ray's default of 15, any other process can starve a rank, and all the ranks then wait.
        RAY_worker_niceness="0",
        # A token keeps the host's other users from submitting work. Since we supply it, Ray writes
        # none into the home folder.
        RAY_AUTH_MODE="token",
        RAY_AUTH_TOKEN=os.environ.get("RAY_AUTH_TOKEN") or secrets.token_hex(32),
    )
    turn_off_probes()
    import ray._private.node
    import ray._private.services

    # The API server queries the metadata addresses of three clouds to learn where it runs. It does
    # so even without a dashboard and without usage statistics.
    ray._private.node.Node.start_api_server = lambda *args, **kwargs: None
    ray._private.services.ConsolePopen = _PopenInOwnSession
