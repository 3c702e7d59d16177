"""Single-turn generation: a group's responses are written, across any aborts, and then graded."""

import asyncio
import copy
import json
from collections.abc import Awaitable, Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from rocm_rl.config.settings import Settings
from rocm_rl.config.shape import ModelShape, text_config
from rocm_rl.data.prompts import Prompt
from rocm_rl.errors import RunError
from rocm_rl.rollout.completion import Affinity, Completion, Engines, Request, Sampling
from rocm_rl.rollout.sample import Group, Sample

Grade = Callable[[Sample], Awaitable[None]]


def stop_tokens(model: Path, tokenizer: Any) -> tuple[int, ...]:
    found = {tokenizer.eos_token_id}
    for file in filter(Path.exists, (model / "config.json", model / "generation_config.json")):
        ids = text_config(json.loads(file.read_text(encoding="utf-8-sig"))).get("eos_token_id")
        found.update(ids if isinstance(ids, list) else [ids])
    return tuple(sorted(found - {None}))


def new_group(prompt: Prompt, index: int, size: int) -> Group:
    return [
        Sample(
            prompt=prompt.prompt,
            label=prompt.label,
            metadata=copy.copy(prompt.metadata),
            row=prompt.row,
            group_index=index,
            tokens=list(prompt.tokens),
        )
        for _ in range(size)
    ]


class Sampler:
    def __init__(
        self,
        settings: Settings,
        shape: ModelShape,
        tokenizer: Any,
        stops: tuple[int, ...],
        engines: Engines,
        grade: Grade,
    ) -> None:
        self.shape = shape
        self.tokenizer = tokenizer
        self.engines = engines
        self.grade = grade
        self.masks_older_tokens = settings.loop.mask_offpolicy_in_partial_rollout
        rollout = settings.rollout
        self.training = Sampling(
            max_new_tokens=rollout.rollout_max_response_len,
            temperature=rollout.rollout_temperature,
            top_p=rollout.rollout_top_p,
            top_k=rollout.rollout_top_k,
            stop_token_ids=stops,
        )
        changes: dict[str, Any] = {
            "max_new_tokens": settings.evaluation.eval_max_response_len,
            "temperature": settings.evaluation.eval_temperature,
            "top_p": settings.evaluation.eval_top_p,
            "top_k": settings.evaluation.eval_top_k,
        }
        self.evaluation = replace(self.training, **{key: value for key, value in changes.items() if value is not None})

    async def finish_group(self, group: Group, sampling: Sampling) -> Group:
        """Write the group as one request, so that its prompt is computed once, and grade it."""
        await self.write(group, sampling, Affinity())
        await asyncio.gather(*map(self.grade, group))
        return group

    async def write(
        self, samples: list[Sample], sampling: Sampling, affinity: Affinity, gate: asyncio.Event | None = None
    ) -> None:
        """Generate until each response has ended. After an abort it goes on from the tokens that it has.

        No request is sent while `gate` is closed.
        """
        while pending := [sample for sample in samples if not self._settle_status(sample, sampling)]:
            while gate and not gate.is_set():  # it may have closed again before this task was woken
                await gate.wait()
            requests = [self._request(sample, sampling) for sample in pending]
            completions = await self.engines.generate(requests, affinity)
            for sample, completion in zip(pending, completions, strict=True):
                self._extend(sample, completion, sampling)

    def decode(self, sample: Sample) -> str:
        tokens = sample.response_tokens
        if tokens and tokens[-1] in self.training.stop_token_ids:
            tokens = tokens[:-1]
        return self.tokenizer.decode(tokens)

    def _room(self, sample: Sample, sampling: Sampling) -> int:
        """How many tokens the response may still grow by."""
        in_context = self.shape.max_positions - len(sample.tokens) - 2
        return min(sampling.max_new_tokens - sample.response_length, in_context)

    def _request(self, sample: Sample, sampling: Sampling) -> Request:
        return Request(sample.tokens, replace(sampling, max_new_tokens=self._room(sample, sampling)))

    def _settle_status(self, sample: Sample, sampling: Sampling) -> bool:
        """Whether the response has ended. If so, it gets its text."""
        if sample.status == "pending" and self._room(sample, sampling) <= 0:
            sample.status = "truncated"
        if sample.status != "pending" and not sample.response:
            sample.response = self.decode(sample)
        return sample.status != "pending"

    def _extend(self, sample: Sample, completion: Completion, sampling: Sampling) -> None:
        tokens = completion.tokens
        if completion.aborted:  # an abort overrides the checks that would have ended the response in the same step
            tokens = tokens[: self._room(sample, sampling)]
            stops = [place for place, token in enumerate(tokens) if token in sampling.stop_token_ids]
            if stops:
                tokens = tokens[: stops[0] + 1]
                sample.status = "completed"
        else:
            sample.status = "truncated" if completion.truncated else "completed"
        if self.masks_older_tokens and tokens:
            sample.loss_mask[sample.weight_versions < completion.weight_version] = 0
        sample.append(tokens, completion.log_probs[: len(tokens)], completion.weight_version)
        sample.verify_passes += completion.verify_passes
        sample.drafts_proposed += completion.drafts_proposed
        sample.drafts_accepted += completion.drafts_accepted
        if completion.experts is not None:
            self._extend_routes(sample, completion.experts)

    def _extend_routes(self, sample: Sample, experts: np.ndarray) -> None:
        """Earlier tokens keep the routes that gave their log-probs, though the engine has just routed them anew."""
        top_k = self.shape.experts.num_experts_per_tok if self.shape.experts else 1
        if experts.size % (self.shape.layers * top_k):
            raise RunError("The engine's record of routed experts does not cover every layer.")
        routes = experts.reshape(-1, self.shape.layers, top_k)[: len(sample.tokens) - 1]
        if sample.routed_experts is not None:
            routes = np.concatenate([sample.routed_experts, routes[len(sample.routed_experts) :]])
        sample.routed_experts = routes
