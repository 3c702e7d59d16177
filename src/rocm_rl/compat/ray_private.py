"""Keep a private Ray cluster (2.55 to 2.61) on loopback. Call `install` before Ray is imported."""

import os
import secrets


def install() -> None:
    os.environ.pop("RAY_ADDRESS", None)
    os.environ.update(
        RAY_USAGE_STATS_ENABLED="0",
        RAY_worker_niceness="0",  # at Ray's 15, any other process starves a rank, and all its peers wait
        # On Linux too. Without it Ray probes a route to a public address, and listens on what it finds.
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
        # Other users of the host cannot submit work, and Ray writes no token under the home folder.
        RAY_AUTH_MODE="token",
        RAY_AUTH_TOKEN=os.environ.get("RAY_AUTH_TOKEN") or secrets.token_hex(32),
    )
    import ray._private.node

    # This server asks three clouds' metadata addresses where it runs, even with no dashboard and no usage stats.
    ray._private.node.Node.start_api_server = lambda *args, **kwargs: None
