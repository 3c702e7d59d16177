"""How fast each GPU is on paper, and how much of that a job reaches. The forecast reads both."""

from dataclasses import dataclass, replace

from rocm_rl.rocm.host import GpuModel, Platform

GB = 1e9


@dataclass(frozen=True)
class PublishedRates:
    """A GPU's rates from its data sheet. All but `flops` are bytes a second, in one direction."""

    flops: float  # dense bf16
    memory: float
    all_links: float  # to the other GPUs of its node, together
    one_link: float  # to one of them. Behind a switch that is as much as to all
    network: float = 50 * GB  # one 400 Gbit/s adapter for each GPU is assumed
    host: float = 64 * GB  # PCIe 5.0 x16


# Memory, all links and one link, in GB/s. AMD's eight GPUs are a mesh with one link for each pair.
BANDWIDTHS = {
    "mi300x": (5300, 448, 64),
    "mi325x": (6000, 448, 64),
    "mi350x": (8000, 538, 76.8),
    "mi355x": (8000, 538, 76.8),
    "h100": (3350, 450, 450),
    "h200": (4800, 450, 450),
}


@dataclass(frozen=True)
class Efficiency:
    """The shares of the published rates that a job reaches, and its latencies in seconds."""

    # An engine's decode step
    layer_latency: float  # of a layer's kernels, beyond the time to read its weights
    lora_layer_latency: float  # what an adapter adds to that
    attention_latency: float  # for each layer and each token of the longest request
    weight_bandwidth: float
    kv_bandwidth: float
    scheduler_step: float  # the host's work, which runs beside the GPU's
    request_latency: float  # of each request in a step: sampling and bookkeeping
    engine_flops: float
    prefill_pass: float
    # The trainer
    trainer_flops: float
    expert_flops: float  # the experts' rate, as a share of the other layers'
    layer_launch: float  # the host's time to launch a layer's forward and backward pass
    collective_stall: float  # what each collective in a layer costs a pass, whatever its size
    # Transfers
    link_bandwidth: float
    host_bandwidth: float
    collective_latency: float  # within a node
    network_latency: float  # of a collective between nodes
    update_latency: float  # of a weight update
    bucket_latency: float
    offload_latency: float  # of releasing an engine's memory and taking it back


# From runs of `python -m benchmarks` on one GPU. `scripts/fit_forecast.py` fits them again.
# Those of a decode step are fitted to the steps in tests/plan/forecast/test_measured_steps.py.
# One GPU says nothing of links and collectives, so their constants are assumed.
NVIDIA = Efficiency(
    layer_latency=24.6e-6,
    lora_layer_latency=80e-6,
    attention_latency=1e-9,
    weight_bandwidth=0.89,
    kv_bandwidth=0.8,
    scheduler_step=1.7e-3,
    request_latency=4.4e-6,
    engine_flops=0.45,
    prefill_pass=0.11,
    trainer_flops=0.46,
    expert_flops=0.6,
    layer_launch=6e-3,
    collective_stall=0,
    link_bandwidth=0.7,
    host_bandwidth=0.7,
    collective_latency=15e-6,
    network_latency=50e-6,
    update_latency=0.025,
    bucket_latency=0.005,
    offload_latency=0.3,
)
# We have measured no AMD GPU.
AMD = replace(
    NVIDIA,
    # Our trainer reaches 69% of an H200's sustained matmul rate. AMD gives that rate as 708 of an
    # MI300X's 1,307 TFLOP/s, in its blog post "Measuring Max-Achievable FLOPs, Part 2".
    trainer_flops=0.37,
    # These two are fitted to another framework's step on eight MI300X (RL-Align/RL-Kernel #400), in
    # tests/plan/forecast/test_published_runs.py.
    layer_latency=188e-6,
    collective_stall=0.83e-3,
    # These are from an H200 with SGLang's own kernels, and stay when NVIDIA's are fitted again.
    attention_latency=11.8e-9,
    weight_bandwidth=0.89,
    kv_bandwidth=0.65,
    scheduler_step=2e-3,
    expert_flops=0.6,
)

EFFICIENCIES: dict[Platform, Efficiency] = {"cuda": NVIDIA, "rocm": AMD}
# A forecast that rests on these constants may be off by this factor.
ERROR_FACTORS: dict[Platform, float] = {"cuda": 1.25, "rocm": 1.5}


def published_rates(gpu: GpuModel) -> PublishedRates | None:
    """Return the rates of a GPU or of its partition, or None if we do not know the GPU."""
    if gpu.name not in BANDWIDTHS or not gpu.bf16_tflops:
        return None
    memory, all_links, one_link = BANDWIDTHS[gpu.name]
    return PublishedRates(
        flops=gpu.bf16_tflops * 1e12,
        memory=memory * GB / gpu.partitions,
        all_links=all_links * GB,
        one_link=one_link * GB,
    )
