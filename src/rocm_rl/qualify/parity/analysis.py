"""Name the cause of a side's distance from the reference model. Each function tests one cause."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rocm_rl.models.shape import ModelShape
from rocm_rl.plan.model import Run
from rocm_rl.qualify.parity.comparison import (
    BF16_MARGIN,
    FP32_NOISE,
    NAN_ERROR,
    SIDE_OF_PATH,
    Bf16Results,
    Comparison,
    mean_gap,
    token_errors,
)
from rocm_rl.qualify.parity.observe import Observed
from rocm_rl.qualify.parity.reference import ReferenceModel, TokenScores

SAMPLES_PER_HYPOTHESIS = 4


@dataclass(frozen=True)
class Finding:
    side: str
    kind: str
    place: str
    detail: str


@dataclass(frozen=True)
class Hypothesis:
    """A mistake that a side may be making. The reference model can be made to make it too."""

    kind: str
    place: str
    detail: str
    applied: Callable[[], AbstractContextManager[None]]


def chance_of_at_least(count: int, chances: np.ndarray) -> float:
    """Return the probability that at least `count` of these independent events happen."""
    distribution = np.ones(1)
    for chance in chances:
        distribution = np.convolve(distribution, [1 - chance, chance])
    return float(distribution[count:].sum())


def _wrong_weights(observed: Observed) -> list[Finding]:
    """Blame the engine only if the trainer sent the right weights."""
    if observed.changed_in_trainer:
        side = "trainer"
        names = observed.changed_in_trainer
        problem = "would be sent otherwise than the model's folder holds them"
    elif observed.changed_in_engine:
        side = "engine"
        names = observed.changed_in_engine
        problem = "differ from the trainer's after a weight update"
    else:
        return []
    detail = f"{len(names)} of its tensors {problem}: {', '.join(names[:5])}"
    return [Finding(side, "weights", names[0], detail)]


def _greedy_sampling(comparison: Comparison, run: Run) -> list[Finding]:
    """Test whether the engine takes the likeliest token far more often than sampling would."""
    rollout = run.settings.rollout
    if rollout.rollout_top_p < 1 or rollout.rollout_top_k > 0:
        return []
    chosen_rows = []
    best_rows = []
    for score, response in zip(comparison.scores, comparison.observed.decode, strict=True):
        # The prefill draws a response's first token, and speculative decoding all the others.
        start = len(score.log_probs) - len(response) + 1
        chosen_rows.append(score.log_probs[start:])
        best_rows.append(score.best_log_probs[start:])
    chosen = np.concatenate(chosen_rows)
    best = np.concatenate(best_rows)

    num_likeliest = int((chosen >= best).sum())
    best_probs = np.exp(best)
    if num_likeliest < 0.9 * len(best) or chance_of_at_least(num_likeliest, best_probs) >= 1e-6:
        return []
    detail = (
        f"{num_likeliest} of {len(best)} tokens after the first are the likeliest, "
        f"where sampling gives about {best_probs.sum():.0f}"
    )
    if run.engine.drafts:
        detail += ": EAGLE verifies greedily"
    return [Finding("engine", "sampling", "greedy sampling", detail)]


def _ignored_temperature(comparison: Comparison, path: str) -> list[Finding]:
    gap = comparison.gap(path, comparison.scores, untempered=True)
    if gap > comparison.bounds[path]:
        return []
    detail = f"its log-probs are those of temperature 1, and not of {comparison.temperature}"
    return [Finding(SIDE_OF_PATH[path], "temperature", "temperature", detail)]


def _first_wrong_module(comparison: Comparison) -> list[Finding]:
    """Find the trainer's first module whose output departs from the reference model's."""
    observed = comparison.observed
    bf16 = comparison.bf16

    def distance(actual: np.ndarray, expected: np.ndarray) -> float:
        sizes = np.linalg.norm(expected, axis=1).clip(1e-9)
        errors = np.linalg.norm(actual - expected, axis=1) / sizes
        errors = np.nan_to_num(errors, nan=NAN_ERROR)
        # In bf16 a few tokens change experts by rounding alone, so the median token counts.
        return float(np.median(errors) if bf16 else np.mean(errors))

    for name, expected in comparison.reference.outputs(observed.traced).items():
        if name not in observed.outputs:
            continue
        bound = FP32_NOISE
        if bf16:
            bound = 0.01 + BF16_MARGIN * distance(bf16.outputs[name], expected)
        error = distance(observed.outputs[name], expected)
        if error > bound:
            detail = f"the first output to depart from transformers', by {error:.1%}"
            return [Finding("trainer", "module", name, detail)]
    return []


def _wrong_setting(
    name: str, wrong: float, right: float, apply: Callable[[float], Any], cause: str = ""
) -> Hypothesis:
    detail = f"it computes as if the {name} were {wrong:g}, and not {right:g}{cause}"
    return Hypothesis("setting", name, detail, partial(apply, wrong))


def _hypotheses(
    shape: ModelShape, reference: ReferenceModel, before_update: ReferenceModel | None
) -> Iterator[Hypothesis]:
    base = shape.rope_theta
    wrong_bases = {base * 10.0**power for power in (-3, -2, -1, 1, 2)} | {1e4}
    if not reference.has_family:  # its rotary embedding may be anywhere, or absent
        wrong_bases.clear()
    for wrong in wrong_bases - {base}:
        yield _wrong_setting("rope base", wrong, base, partial(reference.rope_base, base))

    wrong_epsilons = {10.0**power for power in range(-6, -1)}
    for wrong in wrong_epsilons - {shape.norm_eps}:
        yield _wrong_setting("norm epsilon", wrong, shape.norm_eps, reference.norm_epsilon)

    factor = shape.experts.routed_scaling_factor if shape.experts else 1
    if factor != 1:
        name = "routed scaling factor"
        cause = ": routed experts are scaled twice"
        yield _wrong_setting(name, factor**2, factor, reference.routed_scaling, cause)
        yield _wrong_setting(name, 1, factor, reference.routed_scaling)

    if before_update:
        for kind, tensors in before_update.tensors_by_kind().items():
            detail = f"it still computes with the {kind} from before the weight update"
            if ".mlp.gate." in kind:
                detail += ", the router's"
            yield Hypothesis("weights", kind, detail, partial(reference.holding, tensors))


def _matching_hypothesis(
    comparison: Comparison, path: str, hypotheses: list[Hypothesis]
) -> list[Finding]:
    """Let the reference model make each mistake, and see with which one it matches the path."""
    gaps = {}
    for hypothesis in hypotheses:
        with hypothesis.applied():
            scores = comparison.reference_scores(SAMPLES_PER_HYPOTHESIS)
        gaps[hypothesis] = comparison.gap(path, scores)
    best = min(gaps, key=lambda hypothesis: gaps[hypothesis])
    unexplained_gap = comparison.gap(path, comparison.scores[:SAMPLES_PER_HYPOTHESIS])
    if gaps[best] > min(comparison.bounds[path], unexplained_gap / 3):
        return []
    return [Finding(SIDE_OF_PATH[path], best.kind, best.place, best.detail)]


def _growing_error(comparison: Comparison, path: str) -> list[Finding]:
    """Test whether the error grows along a sequence, or with the sequence's length."""
    expected = comparison.expected(path, comparison.scores)
    errors = sorted(token_errors(comparison.actual(path), expected), key=len)
    first_quarters = [row[: len(row) // 4 + 1] for row in errors]
    last_quarters = [row[-len(row) // 4 :] for row in errors]
    # Short and long sequences are compared at the positions that all of them have.
    starts = [row[: len(errors[0])] for row in errors]
    half = len(errors) // 2
    splits = {
        "position": (first_quarters, last_quarters),
        "length": (starts[:half], starts[half:]),
    }
    for name, (low_rows, high_rows) in splits.items():
        low = float(np.concatenate(low_rows).mean())
        high = float(np.concatenate(high_rows).mean())
        if high > max(4 * low, comparison.bounds[path]):
            detail = f"its {path} error grows with {name}, from {low:.1e} to {high:.1e}"
            return [Finding(SIDE_OF_PATH[path], name, name, detail)]
    return []


def _unexplained(comparison: Comparison, path: str) -> list[Finding]:
    """Describe a gap whose cause no other test has found."""
    place = path
    if path == "trainer":
        place = "head"  # the output of every module before it is right
    elif {"decode", "prefill"} <= set(comparison.wrong_paths):
        place = "prefill and decode"
    detail = (
        f"it is {comparison.gaps[path]:.1e} from transformers, "
        f"where rounding explains {comparison.bounds[path]:.1e}"
    )
    return [Finding(SIDE_OF_PATH[path], "path", place, detail), *_growing_error(comparison, path)]


def _causes(comparison: Comparison, path: str, hypotheses: list[Hypothesis]) -> list[Finding]:
    causes = _ignored_temperature(comparison, path)
    if causes:
        return causes
    if path == "trainer":
        causes += _first_wrong_module(comparison)
    return causes + _matching_hypothesis(comparison, path, hypotheses)


def _findings(comparison: Comparison, run: Run, hypotheses: list[Hypothesis]) -> list[Finding]:
    findings = _wrong_weights(comparison.observed) + _greedy_sampling(comparison, run)
    engine_path = "prefill" if "prefill" in comparison.wrong_paths else "decode"
    for path in ("trainer", engine_path):
        if path not in comparison.wrong_paths:
            continue
        findings += _causes(comparison, path, hypotheses)
        if not any(finding.side == SIDE_OF_PATH[path] for finding in findings):
            findings += _unexplained(comparison, path)
    return findings


def _routing(observed: Observed) -> dict[str, float] | None:
    """Return how much of the gap comes from the two sides choosing different experts."""
    if not observed.routing_mismatch:
        return None
    mismatch, mismatch_with_replay = observed.routing_mismatch
    gap = mean_gap(observed.trainer, observed.decode)
    gap_with_replay = mean_gap(observed.replayed, observed.decode)
    return {
        "mismatch": mismatch,
        "mismatch_with_replay": mismatch_with_replay,
        "gap_with_replay": gap_with_replay,
        "share_of_gap": max(0.0, 1 - gap_with_replay / gap) if gap else 0.0,
    }


def _bf16_results(observed: Observed, reference: ReferenceModel, temperature: float) -> Bf16Results:
    scores = [reference.scores(sample.tokens, temperature) for sample in observed.samples]
    return Bf16Results(scores, reference.outputs(observed.traced))


def _fp8_scores(run: Run, observed: Observed, weights: Path, device: str) -> list[TokenScores]:
    """Score the samples with the rounding that the job's FP8 engines cannot avoid."""
    if not run.engine.fp8_error:
        return []
    dtype = torch.bfloat16 if run.settings.model.dtype == "bf16" else torch.float32
    reference = ReferenceModel(weights, dtype, device)
    if run.engine.fp8:
        reference.round_like_fp8(run.engine.fp8)
    if run.engine.fp8_cache:
        reference.round_like_fp8_cache(run.engine.fp8_cache)
    temperature = run.settings.rollout.rollout_temperature
    return [reference.scores(sample.tokens, temperature) for sample in observed.samples]


def analyse(
    run: Run, observed: Observed, weights: Path, device: str = "cpu", earlier: Path | None = None
) -> dict[str, Any]:
    """Return the `parity` object of result.json.

    `earlier` is the folder of the weights from before the last weight update.
    """
    if run.miniature:
        # Tensors this small gain nothing from more threads, and lose much on a busy host.
        torch.set_num_threads(1)
    temperature = run.settings.rollout.rollout_temperature
    load = partial(
        ReferenceModel, device=device, trust_remote_code=run.settings.fsdp.trust_remote_code
    )
    bf16 = None
    if run.settings.model.dtype == "bf16":
        bf16 = _bf16_results(observed, load(weights, torch.bfloat16), temperature)
    fp8_scores = _fp8_scores(run, observed, weights, device)
    before_update = load(earlier, torch.float32) if earlier else None
    reference = load(weights, torch.float32)

    comparison = Comparison(observed, reference, temperature, bf16, fp8_scores)
    hypotheses = list(_hypotheses(run.shape, reference, before_update))
    findings = _findings(comparison, run, hypotheses)

    wrong_sides = {finding.side for finding in findings}
    distances = {}
    for path, gap in comparison.gaps.items():
        distances[path] = {"gap": gap, "rounding_explains": comparison.bounds[path]}
    return {
        "side": "both" if len(wrong_sides) == 2 else next(iter(wrong_sides), None),
        "gap": mean_gap(observed.trainer, observed.decode),
        "from_referee": distances,
        "routing": _routing(observed),
        "findings": [asdict(finding) for finding in findings],
    }
