"""What each node of a cluster is checked for. `chaos/test_two_nodes.py` has the real run."""

import pytest

from rocm_rl.config.errors import RunError
from rocm_rl.rocm import rdma
from rocm_rl.run.launch.node_checks import NodeReport, find_lack_of_space, judge_nodes
from tests import jobs

# The trainer has node 0, and the engines node 1.
TWO_NODES = (
    "--ray-address auto --actor-num-gpus-per-node 8 --rollout-num-gpus 8 "
    "--optimizer-cpu-offload --no-save"
)
DEVICE = {"dev/infiniband/uverbs0": ""}
PORT = "sys/class/infiniband/mlx5_0/ports/1/state"


def planned(flags=TWO_NODES, target="mi300x"):
    return jobs.plan(flags, target).runs[0]


def write_files(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def test_each_node_needs_the_memory_of_its_own_roles(tmp_path):
    # Eight ranks take 16 GiB, and the optimizer of 4 billion parameters another 48 GB.
    write_files(tmp_path, {"proc/meminfo": f"MemAvailable: {40 << 20} kB"})
    assert "too-little-host-memory" in find_lack_of_space(planned(), 0, tmp_path, tmp_path)
    assert find_lack_of_space(planned(), 1, tmp_path, tmp_path) is None

    write_files(tmp_path, {"proc/meminfo": f"MemAvailable: {10 << 20} kB"})
    assert "too-little-host-memory" in find_lack_of_space(planned(), 1, tmp_path, tmp_path)
    unchecked = planned(f"{TWO_NODES} --skip-space-check")
    assert find_lack_of_space(unchecked, 0, tmp_path, tmp_path) is None


@pytest.mark.parametrize(
    ("files", "env", "verbs_devices", "reason"),
    [
        ({}, {}, 1, "/dev/infiniband"),
        (DEVICE, {"NCCL_IB_DISABLE": "1"}, 1, "NCCL_IB_DISABLE"),
        (DEVICE, {"NCCL_NET": "Socket"}, 1, "NCCL_NET"),
        (DEVICE | {PORT: "1: DOWN"}, {}, 1, "no RDMA port"),
        (DEVICE, {}, None, "libibverbs is missing"),
        (DEVICE, {}, 0, "user-space driver"),
        (DEVICE | {PORT: "4: ACTIVE"}, {"NCCL_IB_DISABLE": "0"}, 1, None),
        ({"dev/cxi0": ""}, {}, None, None),
    ],
)
def test_why_a_node_would_use_tcp(tmp_path, monkeypatch, files, env, verbs_devices, reason):
    write_files(tmp_path, files)
    monkeypatch.setattr(rdma, "count_verbs_devices", lambda: verbs_devices)
    found = rdma.why_tcp(tmp_path, env)
    assert reason in found if reason else found is None


def test_one_warning_names_all_the_nodes_with_the_same_reason():
    reports = [
        NodeReport("node-a", None, "it has no device."),
        NodeReport("node-b", None, None),
        NodeReport("node-c", None, "it has no device."),
    ]
    warnings = []
    judge_nodes(planned(), reports, warnings.append)
    [warning] = warnings
    assert warning.endswith("On node-a, node-c, it has no device.")

    judge_nodes(planned(), reports[:1], warnings.append)
    judge_nodes(planned("", "cpu"), reports, warnings.append)
    assert len(warnings) == 1  # neither one node nor a CPU job uses RDMA


def test_a_lack_of_space_names_its_node():
    reports = [NodeReport("node-a", None, None), NodeReport("node-b", "too-little-disk", None)]
    with pytest.raises(RunError, match="On node node-b: too-little-disk"):
        judge_nodes(planned(), reports, print)
