"""Examine a host for `rocm-rl doctor`: what it has, and which known faults apply to it."""

import json
import shutil
import subprocess
from collections.abc import Mapping
from typing import Literal

from pydantic import BaseModel

from rocm_rl.rocm import sglang_patches
from rocm_rl.rocm.catalogue import Action, ApplicableFault, Fault, catalogue, describe_fault, holds
from rocm_rl.rocm.health import MASKS, machine_facts
from rocm_rl.rocm.host import GIB, Host, gpu_model_with_id

Status = Literal["ok", "warning", "problem"]

# The packages that a job needs, and the versions that this release is written for.
SUPPORTED_VERSIONS = {
    "torch": ">=2.6",
    "megatron": ">=0.16.1,<=0.16.1",
    "ray": ">=2.55",
    "transformers": ">=5.3",
    "sglang": ">=0.5.17",
}
SUPPORTED_GPU_VERSIONS = {"te": ">=2.4", "fla": ">=0.4.2"}
OPTIONAL_PACKAGES = {"sglang", *SUPPORTED_GPU_VERSIONS}

# The doctor has no job, so it tests the catalogue's conditions with the facts of a typical one.
TYPICAL_JOB = {
    "layers": "transformer_engine",
    "flag.attention_backend": "auto",
    "engine.tp": 2,
    "engine.graphs": True,
}
HOST_FACT_PREFIXES = (
    "host.",
    "masks.",
    "env.",
    "build.",
    "allocator.",
    "stack.rocm",
    "gpu.",
    "proxy.",
)
FAULTS_THAT_STOP_EVERY_JOB = {
    "kfd-not-in-container",
    "stacked-rocr-and-cuda-masks",
    "gfx950-build-on-gfx942",
    "sgl-kernel-missing",
}
MASK_FAULTS = {
    "stacked-rocr-and-cuda-masks",
    "ray-rejects-rocr-visible-devices",
    "verl-hip-cuda-mask-mismatch",
}
PATCH_NAMES = {
    "sglang_rope": "SGLang rope",
    "sglang_eagle": "SGLang EAGLE",
    "sglang_expert_scale": "SGLang experts",
    "sglang_router": "SGLang router",
    "sglang_first_log_prob": "SGLang log-probs",
    "sglang_state_cache": "SGLang states",
}


class HostFinding(BaseModel, frozen=True):
    """One line of the doctor's report."""

    name: str
    status: Status
    detail: str


def _gpu_finding(host: Host) -> HostFinding:
    gpu = host.gpu
    if not gpu and host.is_amd:
        return HostFinding(name="GPUs", status="problem", detail="none, though this is an AMD host")
    if not gpu:
        return HostFinding(name="GPUs", status="ok", detail="none: jobs rehearse on the CPU")
    count = len(host.free_gpus) + len(host.busy_gpus)
    detail = f"{count} x {gpu.label} ({gpu.arch}, {gpu.memory / GIB:.0f} GiB)"
    if host.busy_gpus:
        detail += f"; GPU {', '.join(host.busy_gpus)} in use"
    return HostFinding(name="GPUs", status="warning" if host.busy_gpus else "ok", detail=detail)


def _amd_smi_gpu_names() -> list[str]:
    query = subprocess.run(["amd-smi", "static", "--json"], capture_output=True, timeout=60)
    output = json.loads(query.stdout)
    entries = output["gpu_data"] if isinstance(output, dict) else output
    names = []
    for entry in entries:
        asic = entry["asic"]
        model = gpu_model_with_id(int(asic["device_id"], 16))
        names.append(model.name if model else asic["market_name"])
    return names


def _amd_smi_finding(host: Host) -> HostFinding:
    """Compare our GPU count with amd-smi's, which includes GPUs that masks and permissions hide."""
    if not shutil.which("amd-smi"):
        return HostFinding(name="amd-smi", status="warning", detail="amd-smi is not installed")
    try:
        names = _amd_smi_gpu_names()
    except (OSError, subprocess.TimeoutExpired, ValueError, LookupError, TypeError) as error:
        detail = f"amd-smi gave no list of GPUs ({type(error).__name__})"
        return HostFinding(name="amd-smi", status="warning", detail=detail)
    agrees = len(names) == len(host.free_gpus) + len(host.busy_gpus)
    detail = f"{len(names)} x {', '.join(sorted(set(names)))}"
    return HostFinding(name="amd-smi", status="ok" if agrees else "warning", detail=detail)


def _amd_findings(host: Host) -> list[HostFinding]:
    devices = host.facts["devices"]
    rocm_version = host.stack.get("rocm")
    return [
        _amd_smi_finding(host),
        HostFinding(
            name="devices",
            status="ok" if devices == "usable" else "problem",
            detail=f"/dev/kfd, /dev/dri: {devices}",
        ),
        HostFinding(
            name="ROCm",
            status="ok" if rocm_version else "problem",
            detail=rocm_version or "torch is not a ROCm build",
        ),
    ]


def _version_finding(package: str, version: str | None, supported: str) -> HostFinding:
    if not version:
        status: Status = "warning" if package in OPTIONAL_PACKAGES else "problem"
        return HostFinding(name=package, status=status, detail="not installed")
    if holds(version, supported):
        return HostFinding(name=package, status="ok", detail=version)
    return HostFinding(name=package, status="warning", detail=f"{version}; written for {supported}")


def _version_findings(host: Host) -> list[HostFinding]:
    packages = dict(SUPPORTED_VERSIONS)
    if host.gpu:
        packages.update(SUPPORTED_GPU_VERSIONS)
    return [
        _version_finding(package, host.stack.get(package), supported)
        for package, supported in packages.items()
    ]


def _patch_finding(host: Host, patch: str) -> HostFinding:
    name = PATCH_NAMES[patch]
    detail = host.facts[patch] or "no SGLang"
    if detail == sglang_patches.FIXED_UPSTREAM:
        return HostFinding(name=name, status="ok", detail="fixed upstream")
    affects_nvidia = patch in ("sglang_router", "sglang_first_log_prob", "sglang_state_cache")
    is_needed = host.is_amd or (affects_nvidia and host.gpu)
    if detail == "patched" or not is_needed:
        return HostFinding(name=name, status="ok", detail=detail)
    if detail == "unpatched":
        detail += ": our jobs patch it as they start; for others, run `rocm-rl patch`"
    return HostFinding(name=name, status="warning", detail=detail)


def _depends_on_host(fault: Fault) -> bool:
    for condition in fault.when:
        if any(name.startswith(HOST_FACT_PREFIXES) for name in condition):
            return True
    return False


def _host_faults(host: Host, env: Mapping[str, str]) -> list[ApplicableFault]:
    """Return the faults that a job would meet on this host, whatever its flags."""
    facts = machine_facts(host, env) | TYPICAL_JOB
    faults = []
    for fault in catalogue().values():
        if fault.applies(facts) and _depends_on_host(fault):
            action: Action = "blocking" if fault.id in FAULTS_THAT_STOP_EVERY_JOB else "advised"
            faults.append(describe_fault(fault.id, action))
    return faults


def _worst_status(faults: list[ApplicableFault], ids: set[str]) -> Status:
    actions = [fault.action for fault in faults if fault.id in ids]
    if "blocking" in actions:
        return "problem"
    return "warning" if actions else "ok"


def _setup_findings(
    host: Host, env: Mapping[str, str], faults: list[ApplicableFault]
) -> list[HostFinding]:
    masks = [f"{name}={env[name]}" for name in MASKS if name in env]
    return [
        HostFinding(
            name="/dev/shm",
            status=_worst_status(faults, {"dev-shm-too-small"}),
            detail=f"{host.facts['shm_free_mib']} MiB free",
        ),
        HostFinding(
            name="NUMA balancing",
            status=_worst_status(faults, {"numa-balancing-enabled"}),
            detail=host.facts["numa_balancing"] or "not in this kernel",
        ),
        HostFinding(
            name="masks",
            status=_worst_status(faults, MASK_FAULTS),
            detail=" ".join(masks) or "none set",
        ),
    ]


def examine(host: Host, env: Mapping[str, str]) -> tuple[list[HostFinding], list[ApplicableFault]]:
    """Return the lines of the doctor's report, and the known faults that apply to the host."""
    faults = _host_faults(host, env)
    findings = [_gpu_finding(host)]
    if host.is_amd:
        findings += _amd_findings(host)
    findings += _version_findings(host)
    findings += _setup_findings(host, env, faults)
    findings += [_patch_finding(host, patch) for patch in PATCH_NAMES]
    return findings, faults
