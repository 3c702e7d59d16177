"""The plan's warnings, about a job that is allowed but will probably fail, crawl or not learn."""

from collections.abc import Iterator
from pathlib import Path

from rocm_rl.config.settings import CheckpointSettings, Settings
from rocm_rl.plan.memory import admits_by_length
from rocm_rl.plan.model import Placement, Run
from rocm_rl.plan.named_files import absent_files
from rocm_rl.rocm.host import Host
from rocm_rl.rollout.filters import MIXED_REWARDS

MIN_LR = 1e-9
MAX_LR = 1e-3
LORA_LR_FACTOR = 10  # adapters take learning rates about so many times as high
FP16_SPACING = 1e-5  # about the spacing of fp16 numbers at a typical weight, 0.02
NEARLY_GREEDY = 0.05


def job_warnings(given: Settings, run: Run, host: Host) -> list[str]:
    """Return the warnings. `given` has the job's own flags, some of which a rehearsal replaces."""
    warnings = [
        f"{problem} The plan is made without it, and a run would be refused."
        for problem in absent_files(given)
    ]
    warnings += _missing_load_warnings(run.settings.checkpoints)
    warnings += _network_warnings(run.placement, host)
    if given.has_trainer:
        warnings += _zero_advantage_warnings(given)
        warnings += _learning_rate_warnings(given)
        warnings += _critic_warnings(given)
    warnings += _engine_warnings(run)

    injected_bug = run.settings.checks.plant_fault
    if injected_bug:
        warnings.append(f"The bug {injected_bug} is injected: this run is meant to fail.")
    return warnings


def _missing_load_warnings(checkpoints: CheckpointSettings) -> Iterator[str]:
    """Warn of a --load folder that this machine lacks. The job may be meant for another one."""
    load = checkpoints.load
    if not load or "{run_dir}" in load or Path(load).exists():
        return
    if checkpoints.save and Path(checkpoints.save).resolve() == Path(load).resolve():
        return
    yield f"--load {load} does not exist, so a run would be refused."


def _network_warnings(placement: Placement, host: Host) -> Iterator[str]:
    """Warn if several nodes have no RDMA device. RCCL and NCCL fall back to TCP in silence."""
    if placement.nodes > 1 and placement.devices and host.facts.get("rdma") == "missing":
        yield (
            f"The job spans {placement.nodes} nodes, but this one has no device in "
            "/dev/infiniband, so gradients and weights will go over TCP, which is much slower. "
            "Start each container with "
            "--device /dev/infiniband --network host --ulimit memlock=-1."
        )


def _zero_advantage_warnings(settings: Settings) -> Iterator[str]:
    rollout = settings.rollout
    if rollout.n_samples_per_prompt == 1 and settings.compares_within_groups:
        yield "With one sample a prompt every GRPO advantage is 0. Raise --n-samples-per-prompt."
    filter_path = rollout.dynamic_sampling_filter_path or ""
    if rollout.n_samples_per_prompt == 1 and filter_path.rpartition(".")[2] == MIXED_REWARDS:
        yield (
            f"With one sample a prompt, {MIXED_REWARDS} rejects every group. "
            "Drop --dynamic-sampling-filter-path."
        )

    greedy_flags = []
    if rollout.rollout_top_k == 1:
        greedy_flags.append("--rollout-top-k 1")
    if rollout.rollout_top_p < NEARLY_GREEDY:
        greedy_flags.append(f"--rollout-top-p {rollout.rollout_top_p:g}")
    if rollout.rollout_temperature < NEARLY_GREEDY:
        greedy_flags.append(f"--rollout-temperature {rollout.rollout_temperature:g}")
    outcome = "a group's responses are the same and every advantage is 0"
    if not settings.algorithm.has_group_baseline:
        outcome = "the model never tries another response"
    for flag in greedy_flags:
        yield f"{flag} samples greedily, so {outcome}. Drop it."


def _learning_rate_warnings(settings: Settings) -> Iterator[str]:
    lr = settings.optimizer.lr
    max_lr = MAX_LR * LORA_LR_FACTOR if settings.lora.lora_rank else MAX_LR
    if lr < MIN_LR:
        yield f"The learning rate, --lr {lr:g}, changes no weight. RL usually takes about 1e-6."
    elif lr > max_lr:
        yield (
            f"The learning rate, --lr {lr:g}, will wreck the model in a few steps. "
            "RL usually takes about 1e-6."
        )
    critic_lr = settings.critic.critic_lr
    if critic_lr and critic_lr > max_lr:
        yield f"--critic-lr {critic_lr:g} will wreck the critic. It usually takes about 1e-5."
    if critic_lr == 0 and not settings.critic.critic_load:
        yield "Under --critic-lr 0 the critic never learns. Raise it, or give --critic-load."
    if settings.optimizer.main_params_dtype == "fp16" and lr < FP16_SPACING:
        yield (
            f"--main-params-dtype fp16 is coarser than the steps of --lr {lr:g}. "
            "They are right on average, but noisy."
        )


def _critic_warnings(settings: Settings) -> Iterator[str]:
    rollouts = settings.rollout.num_rollout
    critic_only = settings.critic.num_critic_only_steps
    if rollouts and critic_only >= rollouts:
        yield (
            f"--num-critic-only-steps {critic_only} covers all {rollouts} rollouts, "
            "so the actor never trains."
        )


def _engine_warnings(run: Run) -> Iterator[str]:
    if run.engine.kind == "transformers":
        yield "The engine is the slow transformers reference, not SGLang."
    running = run.memory.max_running_requests
    fitting = run.memory.requests_that_fit
    if not running or fitting is None:
        return
    if running > fitting and not admits_by_length(run.settings, run.shape):
        yield (
            f"The KV pool holds {fitting} requests of full length, "
            f"fewer than the {running} that may run."
        )
