"""Collect all that parity needs from the engine and the trainer, while their cluster is up."""

import math
from dataclasses import dataclass, field

import numpy as np

from rocm_rl.engine.pool import EnginePool
from rocm_rl.engine.protocol import Engine
from rocm_rl.rollout.data.prompts import Prompt
from rocm_rl.rollout.sample import Sample
from rocm_rl.run.launch.services import Services
from rocm_rl.run.scoring import store_scores
from rocm_rl.trainer.group import TrainerGroup
from rocm_rl.trainer.record import TrainingRecord
from rocm_rl.trainer.worker import TrainerWorker

MIN_PROMPTS = 4
SAMPLES_PER_PROMPT = 4
TRACED_TOKENS = 256


@dataclass
class Observed:
    """What the two sides computed for the same samples.

    Log-probs cover every token after a sample's first, except that `decode` has only the response.
    """

    samples: list[Sample]
    decode: list[np.ndarray]
    prefill: list[np.ndarray]  # at temperature 1
    trainer: list[np.ndarray]
    traced: list[int]  # the tokens for which `outputs` was recorded
    outputs: dict[str, np.ndarray]  # of the trainer's modules
    changed_in_trainer: list[str]  # tensors that differ from the model's folder
    changed_in_engine: list[str]  # tensors that a weight update did not restore
    # The trainer's log-probs when it uses the experts that the engine chose.
    replayed: list[np.ndarray] = field(default_factory=list)
    routing_mismatch: tuple[float, float] | None = None  # without replay, and with it
    # Further samples, whose prompts have images. They hold both sides' log-probs.
    with_images: list[Sample] = field(default_factory=list)


def _all_as_response(sample: Sample, length: int | None = None) -> Sample:
    """Return a copy whose response starts at the second token, so the prompt is scored too."""
    routed_experts = None if length else sample.routed_experts
    copy = Sample(tokens=sample.tokens[:1], routed_experts=routed_experts)
    response = sample.tokens[1:length]
    copy.append(response, [0.0] * len(response), weight_version=0)
    return copy


def _prefill_log_probs(engines: EnginePool, samples: list[Sample]) -> list[np.ndarray]:
    """Have the first engine score the samples, one at a time."""
    rows = []
    for sample in samples:
        call = engines.actors[0].call(Engine.prefill, sample.tokens)
        [log_probs] = engines.wait([call])
        rows.append(np.array(log_probs))
    return rows


def _trainer_log_probs(
    trainers: TrainerGroup, samples: list[Sample], replay: bool
) -> list[np.ndarray]:
    trainers.run(TrainerWorker.enforce_routing, replay)
    scores = trainers.score([_all_as_response(sample) for sample in samples])
    return [log_probs for log_probs, _entropy in scores]


def _module_outputs(trainers: TrainerGroup, traced: Sample) -> dict[str, np.ndarray]:
    """Join the positions that each rank holds of each module's output."""
    outputs: dict[str, np.ndarray] = {}
    for rank_outputs in trainers.run(TrainerWorker.outputs, TrainingRecord.of(traced)):
        for name, (positions, values) in rank_outputs.items():
            if name not in outputs:
                outputs[name] = np.zeros((traced.response_length, values.shape[1]), np.float32)
            outputs[name][positions] = values
    return outputs


def _text_of(prompt: Prompt) -> Sample:
    tokens = list(prompt.tokens)
    for placed in reversed(prompt.images):
        del tokens[placed.start : placed.end]
    return Sample(tokens=tokens)


def _generate(services: Services, with_images: bool = False) -> list[Sample]:
    """Generate a number of samples that the trainer's ranks can share evenly."""
    roles = services.roles
    micro_batch_size = roles.run.settings.batching.micro_batch_size
    num_prompts = math.lcm(MIN_PROMPTS, roles.trainers.dp_size * micro_batch_size)
    rows = services.data.prompts.take(0, num_prompts)
    prompts = rows if with_images else [_text_of(prompt) for prompt in rows]
    generation = services.generation
    sampling = generation.sampler.training
    return generation.run(generation.sample(prompts, SAMPLES_PER_PROMPT, sampling))


def observe(services: Services, version: int = 0) -> Observed:
    """Update the engines' weights, generate, and have both sides score the samples.

    The engines' weights are scrambled first, so a tensor that the update misses stands out.
    """
    roles = services.roles
    trainers = roles.trainers
    unrestored = roles.weights.find_unrestored_tensors(version)
    samples = _generate(services)
    prefill = _prefill_log_probs(roles.engines, samples)
    with_images = []
    if roles.run.miniature and roles.run.settings.images.use_images:
        with_images = _generate(services, with_images=True)

    roles.offload_engines_for_training()
    longest = max(samples, key=lambda sample: len(sample.tokens))
    traced = _all_as_response(longest, TRACED_TOKENS)
    observed = Observed(
        samples=samples,
        decode=[sample.rollout_log_probs for sample in samples],
        prefill=prefill,
        outputs=_module_outputs(trainers, traced),
        traced=traced.tokens,
        trainer=_trainer_log_probs(trainers, samples, replay=False),
        changed_in_trainer=trainers.run(TrainerWorker.changed_tensors)[0],
        changed_in_engine=unrestored,
    )
    if with_images:
        store_scores(with_images, trainers.score(with_images))
        observed.with_images = [sample for sample in with_images if sample.images]
    if roles.run.settings.algorithm.use_rollout_routing_replay:
        without_replay = trainers.run(TrainerWorker.routing_mismatch)[0]
        observed.replayed = _trainer_log_probs(trainers, samples, replay=True)
        with_replay = trainers.run(TrainerWorker.routing_mismatch)[0]
        observed.routing_mismatch = (without_replay, with_replay)
    return observed
