"""A policy small enough to enumerate: three tokens, and responses of two.

A policy is a table of logits. Row 0 gives the first token, and row 1 + a the token after a. The
engine's probabilities are ratios of small whole numbers, so a rollout can hold every pair of
responses exactly as often as it is drawn. The gradient on that rollout is the expected gradient,
with no sampling error. It is computed by the product's own update, advantages and losses.
"""

import asyncio
from contextlib import nullcontext
from dataclasses import dataclass, field
from itertools import product
from types import SimpleNamespace

import numpy as np
import torch

from rocm_rl.algorithms.base import Responses, Tokens
from rocm_rl.algorithms.choice import algorithm_of
from rocm_rl.algorithms.diagnostics import diagnostics
from rocm_rl.algorithms.objective import Objective
from rocm_rl.algorithms.shaping import penalise_overlong
from rocm_rl.rollout.miles.post_process import PostProcess
from rocm_rl.rollout.rewards.teacher import Teacher
from rocm_rl.rollout.sample import Sample, flatten, no_conversion
from rocm_rl.rollout.sources.base import Rollout
from rocm_rl.run.early_training import Accumulated
from rocm_rl.run.policy_update import PolicyUpdate
from rocm_rl.run.report.timings import Timings
from rocm_rl.run.state import LoopState
from rocm_rl.trainer.record import TrainingRecord
from tests import jobs

PROMPT = -1  # so that the row after any token is that token plus 1
STOP = 0
COUNTS = torch.tensor([[1, 2, 1], [1, 1, 2], [2, 1, 1], [1, 2, 1]])
ENGINE = COUNTS.double().log()
REWARDS = torch.tensor([[1.0, -0.5, 0.2], [-1.0, 0.7, 0.0], [0.4, -0.3, 1.5]]).double()
TIED = torch.ones(3, 3).double()


def moved(logits, distance, seed):
    generator = torch.Generator().manual_seed(seed)
    return logits + distance * torch.randn(logits.shape, generator=generator, dtype=torch.float64)


REFERENCE = moved(ENGINE, 0.7, seed=1)
TEACHER = moved(ENGINE, 0.7, seed=2)
MOVED = moved(ENGINE, 0.5, seed=3)
MOVED_AGAIN = moved(MOVED, 0.4, seed=4)


@dataclass(frozen=True)
class World:
    """The engine samples by `counts`. The trainer scores with `old`, and steps with `current`."""

    old: torch.Tensor = ENGINE
    current: torch.Tensor | None = None  # by default `old`
    rewards: torch.Tensor = REWARDS
    teacher: torch.Tensor = TEACHER
    counts: torch.Tensor = COUNTS
    stops: tuple[int, ...] = ()  # a response that begins with one of these has no second token
    temperatures: tuple[float, float] | None = None  # of the two tokens, if they are not the job's

    @property
    def start(self):
        return self.old if self.current is None else self.current

    def draws(self):
        """Return each pair of tokens as often as the engine draws it."""
        pairs = []
        for first, second in product(range(3), repeat=2):
            pairs += [(first, second)] * int(self.counts[0, first] * self.counts[1 + first, second])
        return pairs

    def sample(self, first, second):
        response = [first] if first in self.stops else [first, second]
        reward = self.rewards.numpy()[first, 0 if first in self.stops else second]
        counts = self.counts.numpy()[[0, 1 + first]]
        log_probs = np.log(counts[[0, 1], [first, second]] / counts.sum(1))
        sample = Sample(tokens=[PROMPT], reward=float(reward), status="completed")
        sample.append(response, log_probs[: len(response)].tolist(), weight_version=0)
        if self.temperatures:
            sample.temperatures = np.array(self.temperatures[: len(response)], np.float32)
        return sample

    def every_group(self):
        """Return every group of two, as often as it is drawn."""
        return [
            [self.sample(*one), self.sample(*other)]
            for one, other in product(self.draws(), repeat=2)
        ]


def _rows(tokens):
    return torch.as_tensor(tokens[:-1]).long() + 1


class ServedTeacher(Teacher):
    """It answers as SGLang does, which scores a request's own tokens at temperature 1."""

    def __init__(self, logits):
        assert hasattr(Teacher, "post"), "It must replace the method that sends a request."
        super().__init__("http://127.0.0.1/generate", concurrency=1)
        self.table = logits.log_softmax(-1).tolist()

    async def post(self, body):
        tokens = body["input_ids"]
        rows = [self.table[token + 1] for token in tokens[:-1]]
        sampled = [[row[token], token] for row, token in zip(rows, tokens[1:], strict=True)]
        named = [
            [[row[token], token] for token in body.get("token_ids_logprob", [])] for row in rows
        ]
        return {"meta_info": {"input_token_logprobs": sampled, "input_token_ids_logprobs": named}}


@dataclass
class Outcome:
    gradient: torch.Tensor
    metrics: dict = field(default_factory=dict)
    backward_samples: int = 0


class TabularTrainer:
    """It takes the place of the trainer's ranks, with a table for a model."""

    sample_multiple = 1

    def __init__(self, settings, world, outcome):
        self.world = world
        self.outcome = outcome
        self.temperature = settings.rollout.rollout_temperature
        self.flags = settings.algorithm
        self.objective = Objective(algorithm_of(settings.algorithm))

    def _forward(self, logits, records):
        """Return each token's row of logits, its log-prob and its entropy."""
        rows = logits[np.concatenate([record.tokens[:-1] for record in records]) + 1]
        targets = torch.from_numpy(np.concatenate([record.tokens[1:] for record in records])).long()
        temperatures = self._column(records, "temperatures")
        every = (
            rows / (self.temperature if temperatures is None else temperatures[:, None])
        ).log_softmax(-1)
        return rows, every.gather(1, targets[:, None])[:, 0], -(every.exp() * every).sum(-1)

    @staticmethod
    def _column(records, name):
        if name not in records[0].columns:
            return None
        return torch.from_numpy(
            np.concatenate([record.columns[name] for record in records])
        ).double()

    @staticmethod
    def _by_sample(records, log_probs, entropy):
        ends = np.cumsum([record.response_length for record in records])[:-1]
        parts = (np.split(values.detach().numpy(), ends) for values in (log_probs, entropy))
        return list(zip(*parts, strict=True))

    def score(self, samples, role="actor", before_step=False):
        tables = {"actor": self.world.old, "reference": REFERENCE, "teacher": self.world.teacher}
        logits = tables[role]
        records = list(map(TrainingRecord.of, samples))
        _, log_probs, entropy = self._forward(logits, records)
        return self._by_sample(records, log_probs, entropy)

    def _tokens(self, logits, records):
        rows, log_probs, entropy = self._forward(logits, records)
        old_log_probs = self._column(records, "log_probs")
        masks = torch.ones(len(log_probs)).split([record.response_length for record in records])
        top_k = {}
        if "top_tokens" in records[0].columns:
            top_k["top_log_probs"] = rows.log_softmax(-1).gather(
                1, self._column(records, "top_tokens").long()
            )
            top_k["teacher_top_log_probs"] = self._column(records, "teacher_top_log_probs")
        return Tokens(
            log_probs=log_probs,
            entropy=entropy,
            advantages=self._column(records, "advantage"),
            old_log_probs=log_probs.detach() if old_log_probs is None else old_log_probs,
            rollout_log_probs=self._column(records, "rollout_log_probs"),
            ref_log_probs=self._column(records, "ref_log_probs"),
            responses=Responses(list(masks), torch.arange(len(log_probs))),
            columns={name: self._column(records, name) for name in records[0].columns},
            **top_k,
        )

    def step(self, samples, accumulated_scale):
        records = list(map(TrainingRecord.of, samples))
        logits = self.world.start.clone().requires_grad_()
        tokens = self._tokens(logits, records)
        terms = self.objective(tokens) | diagnostics(tokens, self.flags)
        weights = self._column(records, "token_weights")
        has_backward = [not getattr(record, "forward_only", False) for record in records]
        lengths = [record.response_length for record in records]
        loss = terms["loss"] @ (weights * torch.from_numpy(np.repeat(has_backward, lengths)))
        loss.backward()
        self.outcome.gradient += logits.grad
        self.outcome.backward_samples += sum(has_backward)
        metrics = {
            f"train/{name}": float(term.detach().double() @ weights) for name, term in terms.items()
        }
        return metrics, self._by_sample(records, tokens.log_probs, tokens.entropy)


def _ask_served_teacher(samples, world, top_k):
    if top_k:
        likeliest = world.old.topk(top_k)
        for sample in samples:
            rows = _rows(sample.tokens)
            sample.top_tokens = likeliest.indices[rows].int().numpy()
            sample.top_log_probs = (likeliest.values - world.old.logsumexp(1, keepdim=True))[
                rows
            ].numpy()
    asyncio.run(ServedTeacher(world.teacher).score(samples))


def _ignore(*args, **kwargs):
    pass


def train_once(flags, world, groups=None):
    """Plan a job with those flags, and train one rollout of it. By default that is every group."""
    groups = groups or world.every_group()
    sizes = f"--rollout-batch-size {len(groups)} --n-samples-per-prompt {len(groups[0])}"
    run = jobs.plan(f"{sizes} --rollout-max-response-len 2 {flags}").runs[0]
    settings = run.settings
    samples = flatten(groups)
    penalise_overlong(samples, settings.algorithm, settings.rollout.rollout_max_response_len)
    if settings.algorithm.teacher == "sglang":
        _ask_served_teacher(samples, world, settings.algorithm.opd_log_prob_top_k)

    outcome = Outcome(gradient=torch.zeros_like(world.old))
    trainer = TabularTrainer(settings, world, outcome)
    path = settings.plugins.custom_reward_post_process_path
    update = PolicyUpdate(
        roles=SimpleNamespace(
            run=run, trainers=trainer, step=trainer.step, offload_engines_for_training=_ignore
        ),
        checkers=SimpleNamespace(rollout=_ignore, step=_ignore),
        state=LoopState.starting_at(0),
        learning_watch=None,
        recorder=SimpleNamespace(
            progress=lambda *args: nullcontext(_ignore), log=outcome.metrics.update
        ),
        timings=Timings(run),
        post_process=PostProcess(path, settings.algorithm, no_conversion) if path else None,
    )
    update.train(0, Rollout(groups, seconds=0), Accumulated())
    return outcome
