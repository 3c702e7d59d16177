"""Ray nodes in network namespaces of their own, joined to each other and to nothing else."""

import contextlib
import json
import secrets
import shutil
import subprocess
import sys

import psutil
import pytest

from rocm_rl.cluster import launches
from tests import jobs
from tests.run.chaos.running import running

pytestmark = pytest.mark.slow

HEAD = "10.77.0.1:6379"
CLUSTER = f"--ray-address {HEAD} --num-gpus-per-node 1"
# Ray's command, without its API server, which asks cloud metadata addresses. It is also told its
# own address, since it would probe the route to a public one even with --node-ip-address.
RAY = """
import sys
from ray._private import node, ray_constants, services
from ray.scripts import scripts

own_address = sys.argv[sys.argv.index("--node-ip-address") + 1]
node.Node.start_api_server = lambda *args, **kwargs: None
services.node_ip_address_from_perspective = lambda *args: own_address
ray_constants.ENABLE_RAY_CLUSTER = True
scripts.main()
"""
ALIVE = (
    "import ray; ray.init('10.77.0.1:6379'); "
    "print(len(ray.nodes()), ray.available_resources()['CPU'])"
)


def ip(words):
    subprocess.run(["ip", *words.split()], check=True)


def mounted(folder, size):
    """Return the prefix that gives a command its own disk. `ip netns exec` keeps mounts private."""
    return ["sh", "-c", f'mount -t tmpfs -o size={size} tmpfs {folder} && exec "$@"', "sh"]


def address_of(node):
    return f"10.77.0.{node + 1}"


@contextlib.contextmanager
def namespaces(count):
    """Yield the command prefix of each namespace. The first has the bridge that joins them."""
    names = [f"rocm-rl-{secrets.token_hex(3)}" for _ in range(count)]
    first = names[0]
    if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", first]).returncode:
        pytest.skip("needs iproute2, and the right to make network namespaces")
    with contextlib.ExitStack() as stack:
        stack.callback(ip, f"netns delete {first}")
        try:
            ip(f"-n {first} link add wire type bridge")
            for node, name in enumerate(names[1:], start=1):
                ip(f"netns add {name}")
                stack.callback(ip, f"netns delete {name}")
                ip(f"-n {first} link add port{node} type veth peer name wire netns {name}")
                ip(f"-n {first} link set port{node} master wire up")
        except subprocess.CalledProcessError:
            pytest.skip("this kernel has no veth or no bridge")
        for node, name in enumerate(names):
            ip(f"-n {name} address add {address_of(node)}/24 dev wire")
            ip(f"-n {name} link set wire up")
            ip(f"-n {name} link set lo up")
        yield [["ip", "netns", "exec", name] for name in names]


@contextlib.contextmanager
def cluster(nodes, full_on_last=None):
    """Start Ray in so many namespaces, and yield the command prefix of the head's.

    The last node sees a disk of 4 KiB at the folder `full_on_last`.
    """
    jobs.miniature("qwen3")
    with namespaces(nodes) as prefixes, launches.launch() as scratch:
        for node, inside in enumerate(prefixes):
            role = ["--address", HEAD]
            if node == 0:
                role = ["--head", "--port", "6379", "--temp-dir", scratch]
            start = ["start", *role, "--node-ip-address", address_of(node)]
            start += ["--num-cpus", "2", "--object-store-memory", "200000000"]
            mounts = mounted("/dev/shm", "1g")  # SGLang takes ranks that share it for one node's
            if full_on_last and node == nodes - 1:
                mounts += mounted(full_on_last, "4k")
            subprocess.run([*inside, *mounts, sys.executable, "-c", RAY, *start], check=True)
        yield prefixes[0]


@pytest.fixture(autouse=True)
def private_ray(monkeypatch):
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # no other process probes either
    monkeypatch.setenv("RAY_AUTH_MODE", "token")
    monkeypatch.setenv("RAY_AUTH_TOKEN", secrets.token_hex(32))


def node_of(folder, actor):
    return json.loads((folder / f"logs/{actor}.progress").read_text())["node"]


def test_trainer_on_one_node_and_engine_on_the_other(tmp_path):
    with cluster(2) as head:
        flags = "--ray-address localhost:6379 --num-gpus-per-node 1 --num-rollout 2"
        with running(tmp_path, flags, head) as job:
            run = job.finish()
        after = subprocess.check_output([*head, sys.executable, "-c", ALIVE], text=True)
    assert after.split()[-2:] == ["2", "4.0"]  # the cluster lives on, and has its CPUs back
    assert node_of(tmp_path, "trainer-0") != node_of(tmp_path, "engine-0")
    assert run.result["engine"] == "sglang"
    assert run.checks["log_prob_gap_after_push"]["status"] == "passed"


def test_a_node_with_a_full_disk_stops_the_job_before_it_starts(tmp_path):
    offloaded = tmp_path / "offloaded"
    offloaded.mkdir()
    run_dir = tmp_path / "run"
    flags = (
        f"{CLUSTER} --colocate --actor-num-nodes 2 --actor-num-gpus-per-node 1 "
        "--rollout-num-gpus-per-engine 2 "  # or the rehearsal would take only one node
        f"--stream-optimizer-state-to-disk --offload-train-disk-dir {offloaded}"
    )
    with cluster(2, full_on_last=offloaded) as head, running(run_dir, flags, head) as job:
        assert job.process.wait(400) == 1
    result = (run_dir / "result.json").read_text()
    assert f"On node {address_of(1)}: too-little-disk" in result
    assert f"On node {address_of(0)}" not in result
    assert not list(run_dir.glob("logs/trainer*"))


def test_an_engine_spans_two_nodes_and_survives_its_follower(tmp_path):
    flags = f"{CLUSTER} --rollout-num-gpus-per-engine 2 --num-rollout 4 --max-restarts 1"
    with cluster(3) as head, running(tmp_path, f"{flags} --check-weight-update-equal", head) as job:
        job.until("perf/step_time", times=2)
        follower = job.actor("engine-0-part-1")
        old_processes = [job.actor("engine-0"), follower]
        for actor in list(old_processes):
            old_processes += actor.children(recursive=True)
        follower.kill()
        run = job.finish()
        _, survivors = psutil.wait_procs(old_processes, timeout=0)
        survivors = [process for process in survivors if process.status() != psutil.STATUS_ZOMBIE]

    actors = ("trainer-0", "engine-0", "engine-0-part-1")
    assert len({node_of(tmp_path, actor) for actor in actors}) == 3
    assert run.result["engine_restarts"] + run.result["restarts"] == 1
    assert not survivors
    for check in ("weight_update_equal", "push_verified", "log_prob_gap_after_push"):
        assert run.checks[check]["status"] == "passed"


def test_a_colocated_engine_spans_two_nodes_with_an_adapter(tmp_path):
    flags = (
        f"{CLUSTER} --colocate --actor-num-nodes 2 --actor-num-gpus-per-node 1 "
        "--rollout-num-gpus-per-engine 2 --lora-rank 4 --num-rollout 2"
    )
    with cluster(2) as head, running(tmp_path, flags, head) as job:
        run = job.finish()
    assert node_of(tmp_path, "engine-0") == node_of(tmp_path, "trainer-0")
    assert node_of(tmp_path, "engine-0-part-1") == node_of(tmp_path, "trainer-1")
    for check in ("adapter_applied", "log_prob_gap_after_push"):
        assert run.checks[check]["status"] == "passed"
    assert not (tmp_path / ".engines").exists()
