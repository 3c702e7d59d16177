"""Make the `Forecast` that a plan shows: the step's range, the GPU hours, and what they rest on."""

from dataclasses import replace

from rocm_rl.plan.forecast.hardware import Hardware
from rocm_rl.plan.forecast.job import Job
from rocm_rl.plan.forecast.job_lengths import knows_lengths, lengths_of, response_limit
from rocm_rl.plan.forecast.lengths import Lengths, log_normal
from rocm_rl.plan.forecast.step import forecast_step
from rocm_rl.plan.forecast.trial_rates import refined_by_trials
from rocm_rl.plan.model import Forecast, Range, Run
from rocm_rl.rocm.host import Host
from rocm_rl.rocm.speeds import ERROR_FACTORS, NVIDIA, published_rates

SHORTEST_MEAN_SHARE = 0.25  # of the limit on a response, at the low end for unknown lengths
UNMEASURED_ON_AMD = (
    "AMD's constants are unmeasured. They come from published MI300X figures, and the low end "
    "assumes the shares of peak that we reach on NVIDIA."
)


def _rounded(value: float) -> float:
    return float(f"{value:.3g}")


def _extreme_lengths(run: Run, lengths: Lengths) -> tuple[Lengths, Lengths]:
    """Return the lengths for the low and the high end of the range."""
    if knows_lengths(run.settings):
        return lengths, lengths
    limit = response_limit(run.settings, run.shape)
    shortest = log_normal(SHORTEST_MEAN_SHARE * limit, limit, lengths.prompt)
    return shortest, Lengths([limit], lengths.prompt)


def _lengths_sentence(run: Run, lengths: Lengths) -> str:
    sizes = f"Prompts of {lengths.prompt:,.0f} tokens and responses of {lengths.mean:,.0f}"
    if knows_lengths(run.settings):
        longest = lengths.longest_of(run.settings.rollout_samples)
        return f"{sizes} on average, and {longest:,.0f} for a rollout's longest."
    return (
        f"{sizes} are assumed. The range runs from half of that to every response at its limit. "
        "--forecast-response-len or --forecast-from narrows it."
    )


def _basis(run: Run, lengths: Lengths, has_trials: bool) -> list[str]:
    settings = run.settings
    sentences = [_lengths_sentence(run, lengths)]
    if run.platform == "rocm":
        sentences.append(UNMEASURED_ON_AMD)
    elif run.placement.gpus_in_use > 1:
        sentences.append("The constants are from one GPU, so those of collectives are unmeasured.")
    if has_trials:
        sentences.append("The trainer's FLOP rate is from this host's kernel trials.")

    left_out = ["the start", "saving", "evaluation", "slow rewards"]
    if settings.multi_turn:
        left_out.append("tools and environments")
    if settings.rollout.dynamic_sampling_filter_path:
        left_out.append("replacing the groups that the filter rejects")
    sentences.append(f"Not counted: {', '.join(left_out)}.")
    return sentences


def forecast_of(run: Run, host: Host) -> Forecast | None:
    """Return the forecast of a full-scale run that fits on a GPU whose rates we know."""
    lengths = lengths_of(run.settings, run.shape)  # first, so that a wrong file is always refused
    has_rates = host.gpu and published_rates(host.gpu)
    has_other_engine = run.placement.engines and run.engine.kind != "sglang"
    if run.scale != "full" or not has_rates or not run.memory.fits or has_other_engine:
        return None

    usual = Hardware.of_host(host)
    fastest = replace(usual, efficiency=NVIDIA)
    measured = refined_by_trials(usual.efficiency, run, host)
    if measured:
        usual = replace(usual, efficiency=measured)
        fastest = replace(usual, efficiency=refined_by_trials(NVIDIA, run, host) or NVIDIA)

    shortest, longest = _extreme_lengths(run, lengths)
    central = forecast_step(Job.of_run(run, lengths), usual)
    low = forecast_step(Job.of_run(run, shortest), fastest)
    high = forecast_step(Job.of_run(run, longest), usual)

    def range_of(*estimates: float) -> Range:
        low_end = min(estimates) / ERROR_FACTORS["cuda"]
        high_end = max(estimates) * ERROR_FACTORS[run.platform]
        return _rounded(low_end), _rounded(high_end)

    step_seconds = range_of(low.seconds, central.seconds, high.seconds)
    gpu_hours = None
    rollouts = run.settings.rollout.num_rollout  # --num-epoch needs the data, which no plan reads
    if rollouts:
        gpus = run.placement.gpus_in_use + run.settings.evaluation.own_gpus
        gpu_steps = rollouts * gpus
        low_hours, high_hours = (gpu_steps * seconds / 3600 for seconds in step_seconds)
        gpu_hours = (_rounded(low_hours), _rounded(high_hours))
    return Forecast(
        step_seconds=step_seconds,
        expected_seconds=_rounded(central.seconds),
        parts={phase: _rounded(seconds) for phase, seconds in central.parts.items()},
        part_ranges={
            phase: range_of(low.parts[phase], seconds, high.parts[phase])
            for phase, seconds in central.parts.items()
        },
        gpu_hours=gpu_hours,
        bound=central.bound,
        basis=_basis(run, lengths, has_trials=bool(measured)),
    )
