"""Prompts in, graded groups out."""

import json
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from rocm_rl.config.settings import Settings
from rocm_rl.config.shape import text_config
from rocm_rl.data.prompts import Prompt
from rocm_rl.errors import RunError
from rocm_rl.rewards.grader import Grader, load_function
from rocm_rl.rollout.roles import Engines
from rocm_rl.rollout.sample import Completion, Group, Sample, Sampling


def stop_tokens(model: Path, tokenizer: Any) -> tuple[int, ...]:
    found = {tokenizer.eos_token_id}
    for file in (model / "config.json", model / "generation_config.json"):
        ids = (
            text_config(json.loads(file.read_text(encoding="utf-8-sig"))).get("eos_token_id") if file.exists() else None
        )
        found.update(ids if isinstance(ids, list) else [ids])
    return tuple(sorted(found - {None}))


def group_filter(path: str | None) -> Callable[[Any, Group], Any]:
    """The built-in one goes by its last name, so that its path in Miles or slime names it too."""
    if not path:
        return lambda args, group: True
    if path.rpartition(".")[2] == "check_reward_nonzero_std":
        return lambda args, group: len({sample.reward for sample in group}) > 1
    return load_function(path, "--dynamic-sampling-filter-path")


class Sampler:
    def __init__(self, settings: Settings, tokenizer: Any, stops: tuple[int, ...], positions: int, grader: Grader):
        self.tokenizer, self.positions, self.grader = tokenizer, positions, grader
        rollout, evaluation = settings.rollout, settings.evaluation
        self.seconds = settings.resources.phase_timeout
        self.greedy = settings.checks.plant_fault == "engine-greedy"
        self.filter = group_filter(rollout.dynamic_sampling_filter_path)
        self.training = Sampling(
            rollout.rollout_max_response_len,
            rollout.rollout_temperature,
            rollout.rollout_top_p,
            rollout.rollout_top_k,
            stops,
        )
        changes: dict[str, Any] = {
            "max_new_tokens": evaluation.eval_max_response_len,
            "temperature": evaluation.eval_temperature,
            "top_p": evaluation.eval_top_p,
            "top_k": evaluation.eval_top_k,
        }
        self.evaluation = replace(self.training, **{key: value for key, value in changes.items() if value is not None})

    def shortened(self, tokens: int) -> Sampling:
        return replace(self.training, max_new_tokens=min(tokens, self.training.max_new_tokens))

    def sample(
        self, engines: Engines, prompts: list[Prompt], count: int, sampling: Sampling, advance: Callable[[], None]
    ) -> list[Group]:
        """Each group is graded while the others are still being written."""
        groups: list[Group] = [[] for _ in prompts]
        rewards = []
        for index, completions in engines.generate(self._requests(prompts, sampling), count):
            groups[index] = [self._sample(prompts[index], completion) for completion in completions]
            rewards += [(sample, self.grader.submit(sample)) for sample in groups[index]]
            advance()
        self._collect(rewards)
        return groups

    def sample_until(
        self, engines: Engines, prompts: list[Prompt], count: int, wanted: int, advance: Callable[[], None]
    ) -> tuple[list[Group], list[Group]]:
        """DAPO's dynamic sampling: the groups that passed the filter, and those that did not. The rest are aborted."""
        passed: list[Group] = []
        refused: list[Group] = []
        with closing(engines.generate(self._requests(prompts, self.training), count)) as finished:
            for index, completions in finished:
                group = [self._sample(prompts[index], completion) for completion in completions]
                self._collect([(sample, self.grader.submit(sample)) for sample in group])
                verdict = self.filter(self.grader.args, group)
                if not getattr(verdict, "keep", verdict):  # Miles' filters return an object
                    refused.append(group)
                    continue
                passed.append(group)
                advance()
                if len(passed) == wanted:
                    break
        return passed, refused

    def _collect(self, rewards: "list[tuple[Sample, Future[float]]]") -> None:
        for sample, reward in rewards:
            if not wait([reward], self.seconds).done:
                raise RunError(
                    f"The reward function did not return within {self.seconds:.0f} s, for {sample.response[:80]!r}."
                )
            sample.reward = reward.result()

    def _requests(self, prompts: list[Prompt], sampling: Sampling) -> list[tuple[list[int], Sampling]]:
        rooms = (min(sampling.max_new_tokens, self.positions - len(prompt.tokens) - 2) for prompt in prompts)
        sampling = replace(sampling, top_k=1) if self.greedy else sampling
        return [(p.tokens, replace(sampling, max_new_tokens=room)) for p, room in zip(prompts, rooms, strict=True)]

    def _sample(self, prompt: Prompt, completion: Completion) -> Sample:
        stopped = completion.tokens[-1] in self.training.stop_token_ids
        text = self.tokenizer.decode(completion.tokens[:-1] if stopped else completion.tokens)
        return Sample(prompt.prompt, prompt.label, text, prompt.tokens, completion, dict(prompt.metadata))
