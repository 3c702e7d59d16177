"""Joining a Ray cluster looks up no route to a public address."""

import os
import subprocess
import sys

# Ray's own code resolves the address. Its probe is replaced, and so is the connection.
JOIN = """
import ray
from ray._private import services
from rocm_rl.cluster import ray_cluster

services.node_ip_address_from_perspective = lambda *args: "probed"
ray.init = lambda address, **options: print(services.canonicalize_bootstrap_address(address))
ray_cluster._join_cluster("localhost:6379")
"""


def test_localhost_stays_on_loopback():
    env = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    address = subprocess.check_output([sys.executable, "-c", JOIN], env=env, text=True)
    assert address.strip() == "127.0.0.1:6379"
