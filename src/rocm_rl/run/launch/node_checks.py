"""Check each node of a joined cluster before a model is loaded: memory, disk and network."""

import os
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rocm_rl.config.errors import RunError
from rocm_rl.plan import needs
from rocm_rl.plan.model import Run
from rocm_rl.rocm.health import free_memory
from rocm_rl.rocm.rdma import why_tcp

ROOT = Path("/")


@dataclass(frozen=True)
class NodeReport:
    """What one node has found out about itself."""

    address: str
    lack_of_space: str | None
    why_tcp: str | None


def find_lack_of_space(run: Run, node: int, save: Path, root: Path = ROOT) -> str | None:
    """Return why this host has too little memory or disk to be that node of the job, if it has."""
    if run.settings.scale.skip_space_check:
        return None
    try:
        needs.require_host_memory(needs.node_host_bytes(run, node), free_memory(root))
        needs.require_disk(
            needs.node_disk_bytes(run, node, save), "Move --save or --offload-train-disk-dir."
        )
    except RunError as error:
        return str(error)
    return None


def _inspect_node(run: Run, node: int, save: Path) -> NodeReport:
    """Make the report. This runs on the node, in the environment that Ray gives our actors."""
    import ray

    env = os.environ | run.env
    if node < run.placement.trainer_nodes:
        env |= run.trainer_env
    return NodeReport(
        address=ray.util.get_node_ip_address(),
        lack_of_space=find_lack_of_space(run, node, save),
        why_tcp=why_tcp(ROOT, env),
    )


def inspect_nodes(run: Run, group: Any, save: Path) -> list[NodeReport]:
    """Return the report of each node in Ray's placement `group`."""
    import ray
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

    env = {name: value for name, value in os.environ.items() if name == "PYTHONPATH"}
    inspections = []
    for node in range(run.placement.nodes):
        task = ray.remote(_inspect_node).options(
            num_cpus=0,
            scheduling_strategy=PlacementGroupSchedulingStrategy(group, node),
            runtime_env={"env_vars": env},
        )
        inspections.append(task.remote(run, node, save))
    try:
        return ray.get(inspections, timeout=run.settings.resources.start_timeout)
    except ray.exceptions.RayError as error:
        raise RunError(f"A node of the Ray cluster could not be checked: {error}") from None


def judge_nodes(run: Run, reports: list[NodeReport], warn: Callable[[str], None]) -> None:
    """Warn of the nodes that would use TCP, and refuse the job if one lacks space."""
    addresses_by_reason = defaultdict(list)
    for report in reports:
        if report.why_tcp:
            addresses_by_reason[report.why_tcp].append(report.address)
    if run.placement.devices and len(reports) > 1:
        for reason, addresses in addresses_by_reason.items():
            warn(
                "Collectives between nodes will go over TCP, which is much slower than RDMA. "
                f"On {', '.join(addresses)}, {reason}"
            )

    lacks = [
        f"On node {report.address}: {report.lack_of_space}"
        for report in reports
        if report.lack_of_space
    ]
    if lacks:
        raise RunError("\n".join(lacks))
