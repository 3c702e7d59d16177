"""--opd-type sglang: an SGLang server at --rm-url scores the student's tokens, at temperature 1."""

import asyncio
from typing import Any

import numpy as np

from rocm_rl.errors import RunError
from rocm_rl.rewards.judge import Judge, JudgeFailed
from rocm_rl.rollout.sample import Sample

WINDOW = 128  # positions of one top-k request. The server scores every token that is named at each of them


class Teacher(Judge):
    role = "teacher"
    largest_reply = 64 << 20

    async def _scores(self, tokens: list[int], count: int, field: str, **wanted: Any) -> list[Any]:
        """That field's entries for the last `count` tokens."""
        body = {
            "input_ids": tokens,
            "sampling_params": {"max_new_tokens": 0, "temperature": 0},
            "return_logprob": True,
            "logprob_start_len": len(tokens) - count - 1,  # the first entry is always empty
        }
        meta = (await self.ask(body | wanted))["meta_info"]
        scored = zip(meta["input_token_logprobs"][-count:], tokens[-count:], strict=True)
        if any(entry[1] not in (token, 0) for entry, token in scored):  # SGLang labels a vocabulary's last token 0
            raise RunError(f"{self.name} scored other tokens than it was sent.")
        return meta[field][-count:]

    async def _of_sampled(self, sample: Sample) -> list[Any]:
        return [entry[0] for entry in await self._scores(sample.tokens, sample.response_length, "input_token_logprobs")]

    async def _of_likeliest(self, sample: Sample, top_tokens: np.ndarray) -> list[Any]:
        rows = []
        for start in range(0, sample.response_length, WINDOW):
            wanted = top_tokens[start : start + WINDOW]
            tokens = sample.tokens[: len(sample.prompt_tokens) + start + len(wanted)]
            named = np.unique(wanted).tolist()
            positions = await self._scores(tokens, len(wanted), "input_token_ids_logprobs", token_ids_logprob=named)
            for entries, own in zip(positions, wanted.tolist(), strict=True):
                by_token = {entry[1]: entry[0] for entry in entries}
                rows.append([by_token[token] for token in own])
        return rows

    async def _score(self, sample: Sample) -> None:
        top = sample.top_tokens
        try:
            values = await (self._of_sampled(sample) if top is None else self._of_likeliest(sample, top))
            sample.teacher_log_probs = np.array(values, np.float32)
        except JudgeFailed as failure:
            raise RunError(str(failure)) from None
        except (LookupError, TypeError, ValueError):
            raise RunError(f"{self.name} did not answer as SGLang's /generate does. Check --rm-url.") from None
        if not np.isfinite(sample.teacher_log_probs).all():
            raise RunError(f"{self.name} gave a log-prob that is not finite.")

    async def score(self, samples: list[Sample]) -> None:
        await asyncio.gather(*(self._score(sample) for sample in samples if sample.trained_length))
