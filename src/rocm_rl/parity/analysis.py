"""Which side is further from the referee than rounding explains, and then where."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from rocm_rl.parity.observe import Observed
from rocm_rl.parity.referee import Referee
from rocm_rl.plan.model import Run

FP32_NOISE = 2e-4  # times 1 + the size of the log-probs
MARGIN = 3  # over the referee's own distance from fp32 when it runs in bf16
SIDES = {"decode": "engine", "prefill": "engine", "trainer": "trainer"}
Series = list[np.ndarray]


@dataclass(frozen=True)
class Finding:
    side: str
    kind: str
    place: str
    detail: str


@dataclass(frozen=True)
class Rounded:
    """The referee's results in bf16."""

    scores: Series
    outputs: dict[str, np.ndarray]


def temperatures(run: Run) -> list[float]:
    return [run.settings.rollout.rollout_temperature, 1.0]


def _errors(ours: Series, theirs: Series) -> Series:
    """Where one is shorter, it is the other's end."""
    pairs = ((one, other, min(len(one), len(other))) for one, other in zip(ours, theirs, strict=True))
    return [np.nan_to_num(abs(one[-length:] - other[-length:]), nan=99) for one, other, length in pairs]


def _gap(ours: Series, theirs: Series) -> float:
    return float(np.concatenate(_errors(ours, theirs)).mean())


class Analysis:
    def __init__(self, run: Run, seen: Observed, referee: Referee, rounded: Rounded | None) -> None:
        self.run, self.seen, self.referee, self.rounded = run, seen, referee, rounded
        self.scores = self._scores()
        self.gaps = {path: _gap(getattr(seen, path), self._expected(path, self.scores)) for path in SIDES}
        self.bounds = {path: self._bound(path) for path in SIDES}
        self.off = [path for path in SIDES if self.gaps[path] > self.bounds[path]]

    def _scores(self, count: int | None = None) -> Series:
        return [self.referee.scores(sample.tokens, temperatures(self.run)) for sample in self.seen.samples[:count]]

    def _expected(self, path: str, scores: Series, plain: bool = False) -> Series:
        """What `path` should give; with `plain`, at temperature 1."""
        pairs = zip(scores, getattr(self.seen, path), strict=False)
        return [one[int(plain or path == "prefill"), 0, -len(own) :] for one, own in pairs]

    def _bound(self, path: str) -> float:
        expected = self._expected(path, self.scores)
        noise = FP32_NOISE * (1 + float(abs(np.concatenate(expected)).mean()))
        return (
            10 * noise + MARGIN * _gap(self._expected(path, self.rounded.scores), expected) if self.rounded else noise
        )

    def _weights(self) -> Iterator[Finding]:
        unexplained = [] if self.seen.changed_in_trainer else self.seen.changed_in_engine
        for side, names, how in (
            ("trainer", self.seen.changed_in_trainer, "would be pushed otherwise than the model's folder holds them"),
            ("engine", unexplained, "differ from the trainer's after a push"),
        ):
            if names:
                yield Finding(side, "weights", names[0], f"{len(names)} of its tensors {how}: {', '.join(names[:5])}")

    def _temperature(self, path: str) -> Iterator[Finding]:
        if _gap(getattr(self.seen, path), self._expected(path, self.scores, plain=True)) <= self.bounds[path]:
            detail = f"its log-probs are those of temperature 1, and not of {temperatures(self.run)[0]}"
            yield Finding(SIDES[path], "temperature", "temperature", detail)

    def _setting(self, path: str) -> Iterator[Finding]:
        """Give the referee a wrong setting, and see whether it then agrees."""
        base, referee, count = self.run.shape.rope_theta, self.referee, 2
        trials: dict[tuple[str, float], Callable[[], AbstractContextManager[None]]] = {}
        for value in {1e4, *(base * 10.0**power for power in (-3, -2, -1, 1, 2))} - {base}:
            trials["rope base", value] = lambda value=value: referee.rope_base(base, value)  # type: ignore[misc]
        for value in {10.0**power for power in range(-6, -1)} - {self.run.shape.norm_eps}:
            trials["norm epsilon", value] = lambda value=value: referee.norm_epsilon(value)  # type: ignore[misc]
        own, gaps = getattr(self.seen, path)[:count], {}
        for trial, wrong in trials.items():
            with wrong():
                gaps[trial] = _gap(own, self._expected(path, self._scores(count)))
        (name, value), best = min(gaps.items(), key=lambda item: item[1])
        if best <= min(self.bounds[path], _gap(own, self._expected(path, self.scores[:count])) / 4):
            real = base if name == "rope base" else self.run.shape.norm_eps
            yield Finding(
                SIDES[path], "setting", name, f"it computes as if the {name} were {value:g}, and not {real:g}"
            )

    def _module(self) -> Iterator[Finding]:
        """In bf16 a few tokens change experts by rounding alone, so there the median token counts."""

        def distance(ours: np.ndarray, theirs: np.ndarray) -> float:
            by_token = np.linalg.norm(ours - theirs, axis=1) / np.linalg.norm(theirs, axis=1).clip(1e-9)
            return float((np.median if self.rounded else np.mean)(np.nan_to_num(by_token, nan=99)))

        for name, expected in self.referee.outputs(self.seen.traced).items():
            allowed = 0.01 + MARGIN * distance(self.rounded.outputs[name], expected) if self.rounded else FP32_NOISE
            if name in self.seen.outputs and (off := distance(self.seen.outputs[name], expected)) > allowed:
                yield Finding("trainer", "module", name, f"the first output to depart from the referee's, by {off:.1%}")
                return

    def _position(self, path: str) -> Iterator[Finding]:
        errors = sorted(_errors(getattr(self.seen, path), self._expected(path, self.scores)), key=len)
        half = len(errors) // 2
        splits = {
            "position": ([one[: len(one) // 4 + 1] for one in errors], [one[-len(one) // 4 :] for one in errors]),
            "length": (
                [one[: len(errors[0])] for one in errors[:half]],
                [one[: len(errors[0])] for one in errors[half:]],
            ),
        }
        for name, parts in splits.items():
            low, high = (float(np.concatenate(part).mean()) for part in parts)
            if high > max(4 * low, self.bounds[path]):
                yield Finding(
                    SIDES[path], name, name, f"its {path} error grows with {name}, from {low:.1e} to {high:.1e}"
                )
                return

    def _greedy(self) -> Iterator[Finding]:
        rollout, pairs = self.run.settings.rollout, zip(self.scores, self.seen.decode, strict=True)
        chosen, best = np.concatenate([scores[0, :, -len(own) :] for scores, own in pairs], 1)
        slack = 0.2 if self.rounded else 1e-3  # rounding reorders near ties
        responses = [
            {tuple(one.completion.tokens) for one in self.seen.samples if one.prompt_tokens == sample.prompt_tokens}
            for sample in self.seen.samples
        ]
        alike = max(map(len, responses)) == 1 or not (chosen < best - 1e-6).any()
        if (
            rollout.rollout_top_p == 1
            and rollout.rollout_top_k < 0
            and alike
            and (chosen > best - slack).all()
            and best.sum() < -14
        ):
            detail = f"all {len(best)} tokens are the likeliest, a chance of 10^{best.sum() / np.log(10):.0f}"
            yield Finding("engine", "sampling", "greedy sampling", detail)

    def routing(self) -> dict[str, float] | None:
        if not self.seen.routing_mismatch:
            return None
        without, with_replay = (_gap(scores, self.seen.decode) for scores in (self.seen.trainer, self.seen.replayed))
        return {
            **dict(zip(("mismatch", "mismatch_with_replay"), self.seen.routing_mismatch, strict=True)),
            "gap_with_replay": with_replay,
            "share_of_gap": max(0.0, 1 - with_replay / without) if without else 0.0,
        }

    def _narrowed(self, path: str, found: list[Finding]) -> list[Finding]:
        causes = [*self._temperature(path)] or [*(self._module() if path == "trainer" else ()), *self._setting(path)]
        if causes or any(finding.side == SIDES[path] for finding in found):
            return causes
        detail = f"it is {self.gaps[path]:.1e} from the referee, where rounding explains {self.bounds[path]:.1e}"
        place = "head" if path == "trainer" else "prefill and decode" if {"decode", "prefill"} <= {*self.off} else path
        return [Finding(SIDES[path], "path", place, detail), *self._position(path)]

    def result(self) -> dict[str, Any]:
        findings = [*self._weights(), *self._greedy()]
        for path in ("trainer", "prefill" if "prefill" in self.off else "decode"):
            findings += self._narrowed(path, findings) if path in self.off else []
        sides = {finding.side for finding in findings}
        return {
            "side": "both" if len(sides) == 2 else next(iter(sides), None),
            "gap": _gap(self.seen.trainer, self.seen.decode),
            "from_referee": {path: {"gap": self.gaps[path], "rounding_explains": self.bounds[path]} for path in SIDES},
            "routing": self.routing(),
            "findings": [asdict(finding) for finding in findings],
        }
