"""Compose verl's config, and run its trainer as `verl.trainer.main_ppo` does."""

import json
import time
from typing import Any

import hydra
import ray
import transfer_queue
from omegaconf import DictConfig, OmegaConf
from verl.trainer.ppo.v1 import AgentLoopManagerTQ, get_trainer_cls
from verl.utils.config import validate_config

from benchmarks.job import Job, Step
from benchmarks.peers.settings import verl_settings
from benchmarks.peers.verl_inputs import write_inputs
from benchmarks.workloads import SAMPLES

POLL_SECONDS = 0.02  # for finished groups. verl's own 2 s would add 1 s to the average step
PHASE_TIMERS = {
    "generation": "gen",
    "log-probs": "old_log_prob",
    "training": "update_actor",
    "weight update": "update_weights",
}


def make_config(job: Job, overrides: list[str]) -> DictConfig:
    settings = verl_settings(job) | write_inputs(job)
    words = [f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in settings.items()]
    with hydra.initialize_config_module("verl.trainer.config", version_base=None):
        config = hydra.compose("ppo_trainer", [*words, *overrides])
    validate_config(config, use_reference_policy=False, use_critic=False)
    config.transfer_queue.enable = True
    OmegaConf.resolve(config)
    return config


def _recording_trainer(job: Job, config: DictConfig) -> Any:
    """Return verl's trainer, extended to record each step and to end at the target reward."""

    class RecordingTrainer(get_trainer_cls(config.trainer.v1.trainer_mode)):
        def on_train_begin(self) -> None:
            self.step_started_at = time.monotonic()
            super().on_train_begin()

        def _compute_metrics(self, batch: Any, metrics: Any, timers: Any, **kwargs: Any) -> None:
            super()._compute_metrics(batch, metrics, timers, **kwargs)
            ended_at = time.monotonic()
            step = Step(
                seconds=ended_at - self.step_started_at,
                response_tokens=SAMPLES * metrics["response_length/mean"],
                reward=metrics["critic/score/mean"],
                phases={phase: timers[timer] for phase, timer in PHASE_TIMERS.items()},
            )
            self.step_started_at = ended_at
            job.record_step(step)
            if job.workload.is_reached_by(step.reward):
                self.total_training_steps = self.global_steps

    return RecordingTrainer(config=config)


def _wait_until_ready(workers: list[Any]) -> None:
    """Wait until the workers have started and made their imports, which is no part of a step."""

    def import_agent_loop(worker: object) -> None:
        import benchmarks.peers.verl_agent_loop  # noqa: F401

    ray.get([worker.__ray_call__.remote(import_agent_loop) for worker in workers])


def train(job: Job, config: DictConfig) -> None:
    transfer_queue.init(config.transfer_queue)
    trainer = _recording_trainer(job, config)
    trainer.replay_buffer.poll_interval = POLL_SECONDS
    trainer.init()
    agent_loops = AgentLoopManagerTQ.create(
        config=config,
        llm_client=trainer.get_llm_client(),
        teacher_client=trainer.get_teacher_client(),
        reward_loop_worker_handles=trainer.get_reward_handles(),
    )
    _wait_until_ready(agent_loops.agent_loop_workers)
    trainer.fit(agent_loops)
