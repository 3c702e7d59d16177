"""Keep the FLOP rates that kernel trials reach on this host, for the forecasts of later plans.

The layout search does not read them, so what is in the cache never changes a job's layout.
"""

import contextlib
import hashlib
import json
from dataclasses import replace
from pathlib import Path

from pydantic import BaseModel, PositiveFloat, TypeAdapter

from rocm_rl.config.files import write_atomically
from rocm_rl.config.hub import cache_dir
from rocm_rl.plan.forecast.model_work import work_of
from rocm_rl.plan.kernel_trials import Trial, trials_of
from rocm_rl.plan.model import Run
from rocm_rl.rocm.host import Host
from rocm_rl.rocm.speeds import Efficiency

# A smaller trial mostly times the host's launches, and so says nothing of the GPU.
FEWEST_FLOPS = 1e12


class TrialRate(BaseModel, frozen=True):
    kind: str
    flops: PositiveFloat  # of one pass
    seconds: PositiveFloat


FORMAT = TypeAdapter(dict[str, TrialRate])  # by the digest of the trial's layer


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _layer_key(trial: Trial) -> str:
    return _digest(trial.layer.model_dump_json())


def _file_of(host: Host) -> Path:
    assert host.gpu
    key = json.dumps([host.gpu.label, host.stack], sort_keys=True)
    return cache_dir() / "trials" / f"rates-{_digest(key)}.json"


def _load(host: Host) -> dict[str, TrialRate]:
    try:
        return FORMAT.validate_json(_file_of(host).read_bytes())
    except (OSError, ValueError):
        return {}


def trial_flops(trial: Trial, run: Run, shares_prompts: bool) -> float:
    """Return the FLOPs of the forward and backward pass that a trial times."""
    work, sizes = work_of(trial.layer), trial.sizes
    linear_passes = 2 if run.settings.lora.lora_rank else 3
    if trial.kind == "experts":
        assert trial.layer.experts
        one_expert = work.experts / trial.layer.experts.n_routed_experts
        return 2 * linear_passes * sizes.expert_rows * one_expert

    tokens: float = sizes.samples * sizes.sample_tokens
    if shares_prompts:
        tokens -= sizes.samples * sizes.prompt_tokens * (1 - 1 / sizes.samples_per_prompt)
    recomputed = 1 if run.settings.layers.recompute_granularity == "full" else 0
    linear = (linear_passes + recomputed) * tokens * work.dense
    attention = (3 + recomputed) * sizes.samples * sizes.sample_tokens**2 * work.per_token_pair
    return 2 * (linear + attention)


def remember_rate(host: Host, trial: Trial, flops: float, seconds: float) -> None:
    """Keep the rate of a trial's winner."""
    if flops < FEWEST_FLOPS:
        return
    rates = _load(host)
    rates[_layer_key(trial)] = TrialRate(kind=trial.kind, flops=flops, seconds=seconds)
    file = _file_of(host)
    with contextlib.suppress(OSError):  # without it, the forecast is only less exact
        file.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(file, FORMAT.dump_json(rates, indent=1))


def _best_known_rate(rates: dict[str, TrialRate], run: Run, kind: str) -> float | None:
    """Return the FLOPs a second of this model's own trial, or else of the largest of its kind."""
    own_layers = [_layer_key(trial) for trial in trials_of(run) if trial.kind == kind]
    known = [rates[layer] for layer in own_layers if layer in rates]
    known = known or [rate for rate in rates.values() if rate.kind == kind]
    if not known:
        return None
    largest = max(known, key=lambda rate: rate.flops)
    return largest.flops / largest.seconds


def refined_by_trials(efficiency: Efficiency, run: Run, host: Host) -> Efficiency | None:
    """Return the efficiency with the trainer's measured rates, or None if the host has none."""
    rates = _load(host)
    layer_rate = _best_known_rate(rates, run, "attention")
    if not (layer_rate and run.peak_tflops and run.placement.trainer):
        return None
    efficiency = replace(efficiency, trainer_flops=layer_rate / (run.peak_tflops * 1e12))
    expert_rate = _best_known_rate(rates, run, "experts")
    if expert_rate:
        efficiency = replace(efficiency, expert_flops=expert_rate / layer_rate)
    return efficiency
