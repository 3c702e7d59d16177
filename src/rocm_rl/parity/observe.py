"""All that is asked of the engine and the trainer, while their cluster is up."""

from dataclasses import dataclass, field, replace

import numpy as np

from rocm_rl.launch.roles import ClusterRoles
from rocm_rl.phases import Inputs
from rocm_rl.rollout.metrics import flatten
from rocm_rl.rollout.sample import Sample

GROUP, GROUPS, TRACED_TOKENS = 4, 4, 256


@dataclass
class Observed:
    """Log-probs are of each sample's tokens after the first, prompt included; `decode` has the response's alone."""

    samples: list[Sample]
    decode: list[np.ndarray]
    prefill: list[np.ndarray]  # at temperature 1
    trainer: list[np.ndarray]
    traced: list[int]
    outputs: dict[str, np.ndarray]  # of the trainer's modules, for the traced tokens
    changed_in_trainer: list[str]
    changed_in_engine: list[str]
    replayed: list[np.ndarray] = field(default_factory=list)  # the trainer's, on the engine's experts
    routing_mismatch: tuple[float, float] | None = None  # without replay, and with it


def _whole(sample: Sample, tokens: int | None = None) -> Sample:
    """As a response that begins at the second token, so that the trainer scores the prompt too."""
    experts = None if tokens else sample.completion.experts
    completion = replace(sample.completion, tokens=sample.tokens[1:tokens], experts=experts)
    return replace(sample, prompt_tokens=sample.tokens[:1], completion=completion)


def _scores(roles: ClusterRoles, samples: list[Sample], replay: bool) -> list[np.ndarray]:
    roles.trainers.each("call", "inspector", "enforce_routing", replay)
    return [log_probs for log_probs, _ in roles.score([_whole(sample) for sample in samples])]


def _outputs(roles: ClusterRoles, traced: Sample) -> dict[str, np.ndarray]:
    outputs: dict[str, np.ndarray] = {}
    for seen in roles.trainers.each("call", "inspector", "outputs", traced):
        for name, (positions, values) in seen.items():
            outputs.setdefault(name, np.zeros((traced.response_length, values.shape[1]), np.float32))[positions] = (
                values
            )
    return outputs


def observe(roles: ClusterRoles, inputs: Inputs, version: int = 0) -> Observed:
    """The engines' weights are scrambled before the push, so a tensor that it misses stands out."""
    missed = roles.push_over_scrambled(version)
    batching, sampler = roles.run.settings.batching, inputs.sampler
    groups = int(np.lcm(GROUPS, roles.trainers.replicas * batching.micro_batch_size))
    samples = flatten(
        sampler.sample(roles.engines, inputs.prompts.take(0, groups), GROUP, sampler.training, lambda: None)
    )
    engine = roles.engines.actors[0]
    calls = ({engine.handle.call.remote("prefill", sample.tokens): engine} for sample in samples)  # one at a time
    prefill = [np.array(roles.engines.finish(call, "prefill")[0]) for call in calls]
    roles.hand_to_trainer()
    traced = _whole(max(samples, key=lambda sample: len(sample.tokens)), TRACED_TOKENS)
    observed = Observed(
        samples=samples,
        decode=[sample.rollout_log_probs for sample in samples],
        prefill=prefill,
        outputs=_outputs(roles, traced),
        traced=traced.tokens,
        trainer=_scores(roles, samples, replay=False),
        changed_in_trainer=roles.trainers.each("call", "inspector", "changed_tensors")[0],
        changed_in_engine=missed,
    )
    if roles.run.settings.algorithm.use_rollout_routing_replay:
        before = roles.trainers.each("call", "inspector", "routing_mismatch")[0]
        observed.replayed = _scores(roles, samples, replay=True)
        observed.routing_mismatch = before, roles.trainers.each("call", "inspector", "routing_mismatch")[0]
    return observed
