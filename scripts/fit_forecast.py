"""Compare the forecast with finished runs on GPUs, and fit its constants to them.

    python scripts/fit_forecast.py RUN_FOLDER...          a table, with today's constants
    python scripts/fit_forecast.py --fit RUN_FOLDER...    new values for src/rocm_rl/rocm/speeds.py

Each run is forecast from its own layout and its own lengths, and from no kernel trial.
"""

import argparse
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from scipy.optimize import least_squares

from rocm_rl.config.settings.forecast import ForecastSettings
from rocm_rl.plan.forecast.hardware import Hardware
from rocm_rl.plan.forecast.job import Job
from rocm_rl.plan.forecast.job_lengths import lengths_of
from rocm_rl.plan.forecast.step import forecast_step
from rocm_rl.plan.model import Plan
from rocm_rl.rocm.speeds import Efficiency
from rocm_rl.run.report.page.run_view import RunView

PHASES = ("rollout", "training", "weight_update")
CONSTANTS = (
    "layer_latency",
    "lora_layer_latency",
    "attention_latency",
    "weight_bandwidth",
    "kv_bandwidth",
    "scheduler_step",
    "trainer_flops",
    "expert_flops",
    "update_latency",
    "bucket_latency",
    "offload_latency",
)
# A constant on which the runs say little stays near its value: doubling it counts as a 7% error.
PRIOR_WEIGHT = 0.1


@dataclass(frozen=True)
class Observation:
    """A job, with the measured seconds of its phases."""

    name: str
    job: Job
    hardware: Hardware
    measured: dict[str, float]

    @classmethod
    def of_folder(cls, folder: Path) -> "Observation":
        plan = Plan.model_validate_json((folder / "plan.json").read_bytes())
        run = plan.runs[0]
        own_lengths = {"forecast": ForecastSettings(forecast_from=str(folder))}
        lengths = lengths_of(run.settings.model_copy(update=own_lengths), run.shape)
        measured = RunView(folder, folder.name).measured_seconds()
        if not measured:
            raise SystemExit(f"{folder} has finished no step.")
        return cls(str(folder), Job.of_run(run, lengths), Hardware.of_host(plan.host), measured)

    def forecast(self, efficiency: Efficiency) -> dict[str, float]:
        """Return the seconds under the names of `measured`."""
        step = forecast_step(self.job, replace(self.hardware, efficiency=efficiency))
        seconds = step.parts | {"step": step.seconds}
        if "weight_update" in seconds:
            seconds["weight_update"] += seconds.pop("offload", 0)
        return seconds


def fit(observations: list[Observation], constants: Sequence[str] = CONSTANTS) -> Efficiency:
    """Return the efficiency whose forecasts have the least squared relative error."""
    start = observations[0].hardware.efficiency

    def scaled(log_factors: Sequence[float]) -> Efficiency:
        changes = {
            name: getattr(start, name) * math.exp(log_factor)
            for name, log_factor in zip(constants, log_factors, strict=True)
        }
        return replace(start, **changes)

    def errors(log_factors: Sequence[float]) -> list[float]:
        result = [PRIOR_WEIGHT * log_factor for log_factor in log_factors]
        for observation in observations:
            forecast = observation.forecast(scaled(log_factors))
            for phase in PHASES:
                if phase in forecast and observation.measured.get(phase):
                    result.append(math.log(forecast[phase] / observation.measured[phase]))
        return result

    return scaled(least_squares(errors, [0.0] * len(constants)).x)


def table(observations: list[Observation], efficiency: Efficiency | None = None) -> str:
    """Return a Markdown table. Each cell has the forecast seconds, and then the measured ones."""
    lines = [
        "| Forecast / measured, s | Rollout | Training | Weight update | Step | Error |",
        "|---|---|---|---|---|---|",
    ]
    for observation in observations:
        forecast = observation.forecast(efficiency or observation.hardware.efficiency)
        measured = observation.measured
        cells = [
            f"{forecast.get(phase, 0):.3g} / {measured[phase]:.3g}" for phase in (*PHASES, "step")
        ]
        error = forecast["step"] / measured["step"] - 1
        lines.append(f"| {observation.name} | {' | '.join(cells)} | {error:+.0%} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folders", nargs="+", type=Path, help="runs on GPUs of one vendor")
    parser.add_argument("--fit", action="store_true", help="fit the constants, and print them")
    options = parser.parse_args()

    observations = [Observation.of_folder(folder) for folder in options.folders]
    print(table(observations))
    if options.fit:
        efficiency = fit(observations)
        print(f"\nWith the constants below:\n\n{table(observations, efficiency)}\n")
        for name in CONSTANTS:
            print(f"    {name}={getattr(efficiency, name):.3g},")


if __name__ == "__main__":
    main()
