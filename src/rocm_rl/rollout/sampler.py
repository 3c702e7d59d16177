"""Generate responses on the engines, across any aborts, until a stop or a limit ends them."""

import asyncio
import copy
import json
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np

from rocm_rl.config.errors import RunError
from rocm_rl.config.eval_sets import EvalSet
from rocm_rl.config.settings import Settings
from rocm_rl.models.shape import ModelShape, text_config
from rocm_rl.rollout.completion import Affinity, Completion, Engines, Request, Sampling
from rocm_rl.rollout.data.prompts import Prompt
from rocm_rl.rollout.sample import Group, Sample

# With stop strings, a response is requested in chunks, and searched after each. A chunk has this
# many tokens, or a quarter of the response so far if that is more.
MIN_CHUNK_TOKENS = 64


def stop_tokens(model: Path, tokenizer: Any) -> tuple[int, ...]:
    """Return every EOS token that the tokenizer or the model's config files name."""
    token_ids = {tokenizer.eos_token_id}
    for file in (model / "config.json", model / "generation_config.json"):
        if not file.exists():
            continue
        config = text_config(json.loads(file.read_text(encoding="utf-8-sig")))
        eos = config.get("eos_token_id")
        token_ids.update(eos if isinstance(eos, list) else [eos])
    token_ids.discard(None)
    return tuple(sorted(token_ids))


def new_group(prompt: Prompt, index: int, size: int, evaluation: bool = False) -> Group:
    """Return `size` samples of one prompt, with no response yet. `index` numbers the group."""
    return [
        Sample(
            prompt=prompt.prompt,
            label=prompt.label,
            stored_label=prompt.stored_label,
            metadata=copy.copy(prompt.metadata),
            row=prompt.row,
            tools=prompt.tools,
            evaluation=evaluation,
            group_index=index,
            index=index * size + number,
            tokens=list(prompt.tokens),
            images=prompt.images,
        )
        for number in range(size)
    ]


def _training_sampling(settings: Settings, model_stops: tuple[int, ...]) -> Sampling:
    rollout = settings.rollout
    return Sampling(
        max_new_tokens=rollout.rollout_max_response_len,
        temperature=rollout.rollout_temperature,
        top_p=rollout.rollout_top_p,
        top_k=rollout.rollout_top_k,
        stop_token_ids=(*model_stops, *rollout.rollout_stop_token_ids),
        stop=tuple(rollout.rollout_stop),
        top_log_probs=settings.algorithm.opd_log_prob_top_k,
    )


def _evaluation_sampling(settings: Settings, training: Sampling) -> Sampling:
    """Return the training parameters, overridden by the --eval-* flags that are set."""
    evaluation = settings.evaluation
    flags: dict[str, Any] = {
        "max_new_tokens": evaluation.eval_max_response_len,
        "temperature": evaluation.eval_temperature,
        "top_p": evaluation.eval_top_p,
        "top_k": evaluation.eval_top_k,
    }
    overrides = {name: value for name, value in flags.items() if value is not None}
    return replace(training, top_log_probs=0, **overrides)


class Sampler:
    """Turns samples into engine requests, and appends the completions to the samples."""

    def __init__(
        self,
        settings: Settings,
        shape: ModelShape,
        tokenizer: Any,
        stops: tuple[int, ...],
        engines: Engines,
        kv_pools: Sequence[int] = (),
    ) -> None:
        self.shape = shape
        self.tokenizer = tokenizer
        self.engines = engines
        self.kv_pools = kv_pools  # each engine's, in tokens, if episodes are admitted by them
        self.model_stops = stops
        self.context_limit = settings.context_limit(shape.max_positions)
        self.masks_older_tokens = settings.loop.mask_offpolicy_in_partial_rollout
        self.training = _training_sampling(settings, stops)
        self.evaluation = _evaluation_sampling(settings, self.training)

    def sampling_of(self, eval_set: EvalSet) -> Sampling:
        """Return the sampling parameters of one evaluation set."""
        overrides = eval_set.fields_with_values("temperature", "top_p", "top_k")
        if eval_set.max_response_len:
            overrides["max_new_tokens"] = eval_set.max_response_len
        if eval_set.stop is not None:
            overrides["stop"] = tuple(eval_set.stop)
        if eval_set.stop_token_ids is not None:
            overrides["stop_token_ids"] = (*self.model_stops, *eval_set.stop_token_ids)
        return replace(self.evaluation, **overrides)

    async def write(
        self,
        samples: list[Sample],
        sampling: Sampling,
        affinity: Affinity,
        gate: asyncio.Event | None = None,
    ) -> None:
        """Generate until each response has ended. The samples go to one engine, as one batch.

        An aborted response continues from the tokens that it has. No request is sent while `gate`
        is closed.
        """
        if sampling.top_k == 1:
            # Otherwise the temperature of SGLang's log-probs would depend on the rest of its batch.
            sampling = replace(sampling, temperature=0.0)
        while True:
            for sample in samples:
                self._finish_if_ended(sample, sampling)
            pending = [sample for sample in samples if sample.status == "pending"]
            if not pending:
                return
            while gate and not gate.is_set():  # it may close again before this task wakes up
                await gate.wait()
            requests = [self._request(sample, sampling) for sample in pending]
            completions = await self.engines.generate(requests, affinity)
            for sample, completion in zip(pending, completions, strict=True):
                self._append_completion(sample, completion, sampling)
            if any(completion.may_move for completion in completions):
                await self._write_separately(pending, sampling, affinity, gate)

    async def _write_separately(
        self,
        samples: list[Sample],
        sampling: Sampling,
        affinity: Affinity,
        gate: asyncio.Event | None,
    ) -> None:
        """Call `write` for each response by itself, so that each can go to another engine."""

        async def write_one(sample: Sample) -> int | None:
            own_affinity = Affinity(affinity.engine, is_loose=True)
            await self.write([sample], sampling, own_affinity, gate)
            return own_affinity.engine

        engines = await asyncio.gather(*map(write_one, samples))
        if len(samples) == 1:  # it may be an episode's turn, and the next must follow its prefix
            affinity.engine = engines[0]

    def decode(self, sample: Sample) -> str:
        """Return the text of the response, without the model's stop token."""
        tokens = sample.response_tokens
        if tokens and tokens[-1] in self.model_stops:
            tokens = tokens[:-1]
        return self.tokenizer.decode(tokens)

    def segments(self, sample: Sample) -> list[tuple[str, bool]]:
        """Return the whole sample as pieces of text, each with whether it is trained."""
        mask = [0] * len(sample.prompt_tokens) + sample.loss_mask.tolist()
        masked_tokens = list(zip(sample.tokens, mask, strict=True))
        for placed in reversed(sample.images):  # an image's first token stands for them all
            del masked_tokens[placed.start + 1 : placed.end]
        segments = []
        for is_trained, run in groupby(masked_tokens, key=itemgetter(1)):
            text = self.tokenizer.decode([token for token, _ in run])
            segments.append((text, bool(is_trained)))
        return segments

    def _tokens_left(self, sample: Sample, sampling: Sampling) -> int:
        """Return how many tokens the response may still grow by."""
        left_in_response = sampling.max_new_tokens - sample.response_length
        left_in_context = self.context_limit - len(sample.tokens)
        return min(left_in_response, left_in_context)

    def _request(self, sample: Sample, sampling: Sampling) -> Request:
        max_new_tokens = self._tokens_left(sample, sampling)
        if sampling.stop:
            chunk = max(MIN_CHUNK_TOKENS, sample.response_length // 4)
            max_new_tokens = min(max_new_tokens, chunk)
        sampling = replace(sampling, max_new_tokens=max_new_tokens)
        return Request(sample.tokens, sampling, sample.images)

    def _finish_if_ended(self, sample: Sample, sampling: Sampling) -> None:
        """Truncate a response that is out of room, and decode one that has ended."""
        if sample.status == "pending" and self._tokens_left(sample, sampling) <= 0:
            sample.status = "truncated"
        if sample.status != "pending" and not sample.response:
            sample.response = self.decode(sample)

    def _append_completion(
        self, sample: Sample, completion: Completion, sampling: Sampling
    ) -> None:
        tokens = self._accept_tokens(sample, completion, sampling)
        if self.masks_older_tokens and tokens:
            sample.loss_mask[sample.weight_versions < completion.weight_version] = 0

        top_columns = {}
        if completion.top is not None:
            top = completion.top[: len(tokens)]
            top_columns = {"top_log_probs": top[..., 0], "top_tokens": top[..., 1]}
        sample.append(
            tokens,
            completion.log_probs[: len(tokens)],
            completion.weight_version,
            trained=True,
            temperature=sampling.log_prob_temperature,
            **top_columns,
        )
        sample.verify_passes += completion.verify_passes
        sample.drafts_proposed += completion.drafts_proposed
        sample.drafts_accepted += completion.drafts_accepted
        if completion.experts is not None:
            self._append_routes(sample, completion.experts)

    def _accept_tokens(
        self, sample: Sample, completion: Completion, sampling: Sampling
    ) -> list[int]:
        """Return the completion's tokens up to the first stop, and update the sample's status."""
        tokens = completion.tokens
        if completion.aborted:
            # In the step that it aborts, the engine skips the checks that would end the response.
            tokens = tokens[: self._tokens_left(sample, sampling)]
        elif not completion.truncated:
            sample.status = "completed"
        elif not (sampling.stop and tokens):  # with stop strings, only a chunk has ended
            sample.status = "truncated"

        # SGLang 0.5.17 also overlooks a stop token in the step that reaches the token limit.
        if completion.aborted or completion.truncated:
            for position, token in enumerate(tokens):
                if token in sampling.stop_token_ids:
                    tokens = tokens[: position + 1]
                    sample.status = "completed"
                    break

        if sampling.stop:
            length = self._length_up_to_stop_string(sample, tokens, sampling.stop)
            if length:
                tokens = tokens[:length]
                sample.status = "completed"
        return tokens

    def _length_up_to_stop_string(
        self, sample: Sample, tokens: list[int], stops: tuple[str, ...]
    ) -> int | None:
        """Return how many of the new tokens complete a stop string, or None if they do not."""
        # A token has at least one byte.
        longest_stop = max(len(stop.encode(errors="replace")) for stop in stops)
        tokens_before = sample.response_tokens[-longest_stop:]

        def contains_stop(length: int) -> bool:
            text = self.tokenizer.decode(tokens_before + tokens[:length])
            return any(stop in text for stop in stops)

        if not contains_stop(len(tokens)):
            return None
        return bisect_left(range(len(tokens)), True, key=contains_stop)

    def _append_routes(self, sample: Sample, experts: np.ndarray) -> None:
        """Append the routed experts of the new tokens.

        The engine has routed the earlier tokens again, but they keep the routes that gave their
        log-probs.
        """
        layers = self.shape.layers
        top_k = self.shape.experts.num_experts_per_tok if self.shape.experts else 1
        if experts.size % (layers * top_k):
            raise RunError("The engine's record of routed experts does not cover every layer.")
        routes = experts.reshape(-1, layers, top_k)[: len(sample.tokens) - 1]
        if sample.routed_experts is not None:
            new_routes = routes[len(sample.routed_experts) :]
            routes = np.concatenate([sample.routed_experts, new_routes])
        sample.routed_experts = routes
