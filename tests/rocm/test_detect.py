import json

import pytest

from rocm_rl.config.errors import RunError
from rocm_rl.plan.build import make_plan
from rocm_rl.rocm import detect, doctor
from rocm_rl.rocm.catalogue import holds
from tests import jobs

ARGV = ["--hf-checkpoint", jobs.QWEN3, *jobs.JOB.split(), "--scale", "auto"]


def write(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


@pytest.fixture
def node(tmp_path, monkeypatch):
    """KFD's files for one CPU and four MI300X, of which the second is in use."""
    monkeypatch.setattr(detect, "torch_build", lambda: {"rocm": "7.2.0"})
    nodes = tmp_path / "sys/class/kfd/kfd/topology/nodes"
    write(tmp_path / "dev/kfd")
    write(nodes / "0/properties", "cpu_cores_count 96\nsimd_count 0\n")
    for index in range(4):
        facts = (
            "simd_count 1216\ngfx_target_version 90402\n"
            f"device_id {0x74A1}\ndrm_render_minor {128 + index}\n"
        )
        write(nodes / f"{index + 8}/properties", facts)
        write(
            nodes / f"{index + 8}/mem_banks/0/properties",
            "heap_type 1\nsize_in_bytes 206141652992\n",
        )
        write(tmp_path / f"dev/dri/renderD{128 + index}")
        write(
            tmp_path / f"sys/class/drm/renderD{128 + index}/device/mem_info_vram_used",
            str((index == 1) << 36),
        )
    return tmp_path


def test_busy_gpus_are_passed_over(node):
    host = detect.detect_host({}, node)
    assert (host.gpu.name, host.gpu.arch, host.free_gpus, host.busy_gpus) == (
        "mi300x",
        "gfx942",
        ("0", "2", "3"),
        ("1",),
    )
    plan = make_plan(ARGV, host)
    assert plan.scale == "full"
    assert plan.runs[0].env["HIP_VISIBLE_DEVICES"] == "0,2,3"


def describe_first_gpu(node, facts):
    write(
        node / "sys/class/kfd/kfd/topology/nodes/8/properties", f"drm_render_minor 128\n{facts}\n"
    )
    return detect.detect_host({}, node)


def test_a_cpx_partition_is_not_taken_for_a_whole_gpu(node):
    host = describe_first_gpu(
        node, f"simd_count 152\nnum_xcc 1\ngfx_target_version 90402\ndevice_id {0x74A1}"
    )
    assert (host.gpu.memory, host.describe()) == (24 << 30, "3 x 1/8 of mi300x")
    assert {"gpu-partitioned", "does-not-fit"} <= {
        fault.id for fault in make_plan([*ARGV, "--no-layout-search"], host).faults
    }
    assert "gpu-partitioned" in {fault.id for fault in doctor.examine(host, {})[1]}


@pytest.mark.parametrize(
    ("device", "name", "arch"),
    [
        *((device, "mi300x", "gfx942") for device in (0x74A9, 0x74BD)),
        (0x74B9, "mi325x", "gfx942"),
        (0x75B0, "mi350x", "gfx950"),
        (0x75B3, "mi355x", "gfx950"),
        (0x66AF, "unknown", "unknown"),
    ],
)
def test_a_gpu_is_known_by_its_pci_id_even_without_an_architecture(node, device, name, arch):
    gpu = describe_first_gpu(node, f"simd_count 1216\ndevice_id {device}").gpu
    assert (gpu.name, gpu.arch, gpu.partitions) == (name, arch, 1)


def test_busy_gpus_are_taken_on_request(node):
    assert len(detect.detect_host({"ROCM_RL_USE_BUSY_GPUS": "1"}, node).free_gpus) == 4


def test_masks_stack(node):
    host = detect.detect_host({"ROCR_VISIBLE_DEVICES": "3,1,2", "HIP_VISIBLE_DEVICES": "1,2"}, node)
    assert (host.free_gpus, host.busy_gpus) == (("2",), ("1",))


def test_an_amd_host_that_shows_no_gpu_never_rehearses_unasked(node):
    (node / "dev/kfd").unlink()
    host = detect.detect_host({}, node)
    with pytest.raises(RunError, match="should have GPUs and shows none"):
        make_plan(ARGV, host)
    assert make_plan([*ARGV, "--rehearse"], host).runs[0].platform == "cpu"


def test_kfd_beside_another_torch_is_an_error(node, monkeypatch):
    monkeypatch.setattr(detect, "torch_build", dict)
    with pytest.raises(RunError, match="not a ROCm build"):
        make_plan(ARGV, detect.detect_host({}, node))


@pytest.mark.parametrize(
    ("value", "test", "verdict"),
    [
        ("7.2", ">=7.2.0,<7.3", True),
        ("2.10.0+abc", "<2.5", False),
        (None, "<2.5", False),
        (None, {"not": ">1"}, True),
        ("none", [False, "none"], True),
        (8, ">=8", True),
        ("1", 1, True),
    ],
)
def test_conditions(value, test, verdict):
    assert holds(value, test) is verdict


def test_doctor_names_what_is_wrong_with_a_node(node, monkeypatch):
    def examined(**env):
        findings, faults = doctor.examine(detect.detect_host(env, node), env)
        return {finding.name: finding for finding in findings}, {fault.id for fault in faults}

    smi = {"gpu_data": [{"asic": {"market_name": "AMD Instinct OAM", "device_id": "0x74A1"}}] * 4}
    write(node / "bin/amd-smi", f"#!/bin/sh\necho '{json.dumps(smi)}'")
    (node / "bin/amd-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(node / "bin"))
    findings, faults = examined()
    assert findings["amd-smi"].detail == "4 x mi300x"
    assert "GPU 1 in use" in findings["GPUs"].detail
    assert {
        findings[name].status for name in ("amd-smi", "devices", "masks", "NUMA balancing")
    } == {"ok"}
    assert findings["SGLang rope"].status == "warning"
    assert "rocm720-watchdog-breaks-capture" in faults

    write(node / "proc/sys/kernel/numa_balancing", "1\n")
    write(node / "sys/class/drm/renderD128/device/fw_version/mec_fw_version", "0x000000a0\n")
    findings, faults = examined(
        ROCR_VISIBLE_DEVICES="2", CUDA_VISIBLE_DEVICES="2", GPU_ARCHS="gfx950"
    )
    assert (findings["masks"].status, findings["NUMA balancing"].status) == ("problem", "warning")
    assert {"rccl-needs-no-scratch-reclaim", "gfx950-build-on-gfx942"} <= examined(
        GPU_ARCHS="gfx950"
    )[1]
    (node / "dev/kfd").unlink()
    assert examined()[0]["devices"].status == "problem"
    assert "kfd-not-in-container" in examined()[1]
