"""Run a job in TRL's `GRPOTrainer`, with colocated vLLM."""

import random
import sys
import time
from collections.abc import Callable
from statistics import mean
from typing import Any

import torch
import yaml
from datasets import Dataset
from transformers import AutoTokenizer, TrainerCallback, set_seed
from trl import GRPOConfig, GRPOTrainer

import benchmarks.peers.attention  # noqa: F401
from benchmarks import gsm8k
from benchmarks.job import Job, Step, read_rows
from benchmarks.peers.settings import trl_settings


def _now() -> float:
    torch.cuda.synchronize()
    return time.monotonic()


class StepRecorder(TrainerCallback):
    """Computes the rewards, records each step, and ends the run at the target reward."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.started_at = 0.0
        self.phases: dict[str, float] = {}
        self.response_tokens = 0
        self.mean_reward = 0.0

    def rewards(
        self, completions: list[Any], completion_ids: list[list[int]], label: list[str], **_: object
    ) -> list[float]:
        if self.job.workload.learns:
            texts = [messages[0]["content"] for messages in completions]
            rewards = list(map(gsm8k.score, texts, label))
        else:
            rewards = [random.random() for _ in completions]
        self.response_tokens = sum(map(len, completion_ids))
        self.mean_reward = mean(rewards)
        return rewards

    def timed(self, phase: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def timed_function(*args: Any, **kwargs: Any) -> Any:
            started_at = _now()
            result = function(*args, **kwargs)
            self.phases[phase] = _now() - started_at
            return result

        return timed_function

    def on_train_begin(self, *args: object, **kwargs: object) -> None:
        self.started_at = _now()

    def on_step_end(self, args: object, state: object, control: Any, **kwargs: object) -> None:
        ended_at = _now()
        seconds = ended_at - self.started_at
        self.started_at = ended_at
        phases = self.phases | {"training": seconds - sum(self.phases.values())}
        self.phases = {}
        self.job.record_step(Step(seconds, self.response_tokens, self.mean_reward, phases))
        if self.job.workload.is_reached_by(self.mean_reward):
            control.should_training_stop = True


def _force_lengths(job: Job, trainer: GRPOTrainer) -> None:
    """Give each request its own token limit, for which TRL has no setting, and record its end."""
    llm = trainer.vllm_generation.llm
    generate = llm.generate
    engine_step = llm.llm_engine.step

    def generate_with_limits(prompts: list[Any], sampling_params: Any, **kwargs: Any) -> Any:
        each_params = [sampling_params.clone() for _ in prompts]
        for index, params in enumerate(each_params):
            params.max_tokens = job.workload.response_limit(index)
        return generate(prompts, sampling_params=each_params, **kwargs)

    def step_and_record() -> list[Any]:
        outputs = engine_step()
        for output in outputs:
            if output.finished:
                job.record_request_end(trainer.state.global_step, len(output.outputs[0].token_ids))
        return outputs

    llm.generate = generate_with_limits
    llm.llm_engine.step = step_and_record


def _dataset(job: Job) -> Dataset:
    rows = read_rows(job.prompts)
    if job.workload.learns:  # TRL applies the chat template to messages, and not to text
        for row in rows:
            row["prompt"] = [{"role": "user", "content": row["prompt"]}]
    return Dataset.from_list(rows)


def train(job: Job, overrides: list[str]) -> None:
    settings = trl_settings(job)
    for override in overrides:
        name, _, value = override.partition("=")
        settings[name] = yaml.safe_load(value)
    # TRL needs an EOS token, and a random model has none. vLLM reads the model's own tokenizer.
    special_tokens = {} if job.workload.learns else {"eos_token": "<|end|>"}

    recorder = StepRecorder(job)
    trainer = GRPOTrainer(
        model=str(job.model),
        processing_class=AutoTokenizer.from_pretrained(job.model, **special_tokens),
        reward_funcs=recorder.rewards,
        args=GRPOConfig(output_dir=str(job.folder / "run"), **settings),
        train_dataset=_dataset(job),
        callbacks=[recorder],
    )
    generation = trainer.vllm_generation
    generation.generate = recorder.timed("generation", generation.generate)
    generation.sync_weights = recorder.timed("weight update", generation.sync_weights)
    if job.workload.forced_lengths:
        _force_lengths(job, trainer)
    set_seed(job.seed)  # TRL has just seeded vLLM, and with it this process, with 0
    trainer.train()


if __name__ == "__main__":
    train(Job.load(sys.argv[1]), overrides=sys.argv[2:])
