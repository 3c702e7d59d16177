"""The flags that tell the plan's forecast how long the samples are."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from pydantic import PositiveInt

from rocm_rl.config.settings.section import Section, flag

if TYPE_CHECKING:
    from rocm_rl.config.settings.job import Settings


class ForecastSettings(Section):
    """The lengths from which the plan forecasts a step. They limit no sample."""

    forecast_response_len: PositiveInt | None = flag(
        None, "mean tokens of a response, for the forecast (default: half of their limit)"
    )
    forecast_prompt_len: PositiveInt | None = flag(
        None,
        "mean tokens of a prompt, for the forecast "
        "(default: half of --rollout-max-prompt-len, or 512 if that is more and fits)",
    )
    forecast_from: str | None = flag(
        None,
        "take the forecast's lengths from this run folder, or from a JSON list of response lengths",
    )

    def find_problems(self, job: "Settings") -> Iterator[str]:
        if self.forecast_response_len and self.forecast_from:
            yield "Give --forecast-response-len or --forecast-from, not both."
