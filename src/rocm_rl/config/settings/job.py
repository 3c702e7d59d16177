"""All of a job's settings, and the values that follow from several sections."""

import math
from collections.abc import Iterator

from rocm_rl.config.settings.algorithm import AlgorithmSettings
from rocm_rl.config.settings.batching import BatchingSettings
from rocm_rl.config.settings.checkpoints import CheckpointSettings
from rocm_rl.config.settings.checks import CheckSettings, DebuggingSettings, ScaleSettings
from rocm_rl.config.settings.critic import CriticSettings
from rocm_rl.config.settings.engine import EngineSettings
from rocm_rl.config.settings.episodes import DEFAULT_TURNS, EpisodeSettings, PluginSettings
from rocm_rl.config.settings.evaluation import EvaluationSettings
from rocm_rl.config.settings.forecast import ForecastSettings
from rocm_rl.config.settings.fsdp import FsdpSettings
from rocm_rl.config.settings.images import ImageSettings
from rocm_rl.config.settings.inputs import DataSettings, ModelSettings
from rocm_rl.config.settings.layers import LayerSettings
from rocm_rl.config.settings.lora import LoraSettings
from rocm_rl.config.settings.optimizer import OptimizerSettings
from rocm_rl.config.settings.resources import ParallelSettings, ResourceSettings
from rocm_rl.config.settings.reward import RewardSettings
from rocm_rl.config.settings.rollout import LoopSettings, RolloutSettings
from rocm_rl.config.settings.section import Component, FrozenModel
from rocm_rl.config.settings.tracking import TrackingSettings

DEFAULT_RESTARTS = 3
# An episode's default limit on tokens allows for these:
OPENING_TOKENS = 4096  # the prompt, with the tools' descriptions
OBSERVATION_TOKENS = 1024  # in each turn
UNREWARDED_RESPONSE_TOKENS = 128  # responses up to this length usually all earn 0


class Settings(FrozenModel):
    """A job's settings, with one section for each topic."""

    model: ModelSettings
    data: DataSettings
    images: ImageSettings = ImageSettings()
    rollout: RolloutSettings
    episodes: EpisodeSettings = EpisodeSettings()
    plugins: PluginSettings = PluginSettings()
    reward: RewardSettings
    evaluation: EvaluationSettings
    algorithm: AlgorithmSettings
    critic: CriticSettings = CriticSettings()
    lora: LoraSettings = LoraSettings()
    batching: BatchingSettings
    optimizer: OptimizerSettings
    parallel: ParallelSettings
    layers: LayerSettings
    fsdp: FsdpSettings = FsdpSettings()
    resources: ResourceSettings
    loop: LoopSettings
    engine: EngineSettings
    checkpoints: CheckpointSettings
    checks: CheckSettings
    tracking: TrackingSettings
    forecast: ForecastSettings = ForecastSettings()
    debugging: DebuggingSettings = DebuggingSettings()
    scale: ScaleSettings

    def find_problems(self) -> Iterator[str]:
        """Yield the problems that show without a look at the model or the host."""
        for _, section in self:
            yield from section.find_problems(self)

    def components(self) -> Iterator[Component]:
        """Yield the job's optional parts, each with the flags that it reads."""
        for _, section in self:
            yield from section.components(self)

    def of_critic(self) -> "Settings":
        """Return the settings from which a trainer builds the critic, as it builds the actor."""
        sections = {
            "algorithm": self.algorithm.model_copy(update={"enable_mtp_training": False}),
            "critic": self.critic.model_copy(update={"num_critic_only_steps": 0}),
            "optimizer": self.critic.optimizer_from(self.optimizer),
        }
        return self.model_copy(update=sections)

    # What the job consists of

    @property
    def has_trainer(self) -> bool:
        return not self.debugging.debug_rollout_only

    @property
    def uses_fsdp(self) -> bool:
        return self.fsdp.train_backend == "fsdp"

    @property
    def sends_adapter(self) -> bool:
        """Say whether the engines apply a LoRA adapter. FSDP merges it into what it sends."""
        return self.lora.lora_rank > 0 and not self.uses_fsdp

    @property
    def has_engines(self) -> bool:
        if self.debugging.debug_train_only or self.debugging.load_debug_rollout_data:
            return False
        return not self.algorithm.is_supervised

    @property
    def balances_engines(self) -> bool:
        return self.engine.balance_engines and not self.engine.why_not_balanced(self)

    @property
    def admits_episodes(self) -> bool:
        return self.episodes.admit_episodes and not self.episodes.why_not_admitted(self)

    @property
    def multi_turn(self) -> bool:
        """Say whether anything but the built-in single turn generates the samples."""
        episodes = self.episodes
        return bool(episodes.chats or episodes.custom_rollout_path or self.plugins.generates)

    @property
    def rollout_code_sets_reward(self) -> bool:
        """Say whether the user's code that generates a sample may also set its reward."""
        return bool(
            self.episodes.env
            or self.episodes.custom_agent_function_path
            or self.episodes.custom_rollout_path
            or self.plugins.generates
        )

    @property
    def compares_within_groups(self) -> bool:
        """Say whether a group of one sample would have an advantage of 0, and so teach nothing."""
        if self.algorithm.custom_algorithm_path or self.plugins.custom_reward_post_process_path:
            return False
        return self.has_trainer and self.algorithm.has_group_baseline

    @property
    def uses_offload_folder(self) -> bool:
        if self.resources.offload_train_target == "disk":
            return True
        return self.optimizer.stream_optimizer_state_to_disk

    @property
    def has_dropout(self) -> bool:
        layers = self.layers
        return bool(layers.attention_dropout or layers.hidden_dropout or self.lora.lora_dropout)

    @property
    def trains_mtp_only(self) -> bool:
        """Say whether all rewards will probably be 0, so that only the MTP loss has a gradient."""
        is_too_short = self.rollout.rollout_max_response_len <= UNREWARDED_RESPONSE_TOKENS
        return self.algorithm.enable_mtp_training and is_too_short

    @property
    def restarts(self) -> int:
        """Return the limit on restarts. Under --ci-test a crash must fail the run."""
        if self.resources.max_restarts is not None:
            return self.resources.max_restarts
        return 0 if self.checks.ci_test else DEFAULT_RESTARTS

    # Sizes

    @property
    def num_rollouts(self) -> int:
        """Return the number of rollouts.

        --num-epoch becomes --num-rollout once the data has been read. Until then an epoch counts
        as one rollout.
        """
        return self.rollout.num_rollout or self.rollout.num_epoch or 0

    @property
    def rollout_samples(self) -> int:
        """Return how many samples of a rollout are trained."""
        return self.rollout.rollout_batch_size * self.rollout.n_samples_per_prompt

    @property
    def can_over_sample(self) -> bool:
        """Say whether the job has a use for more groups than a rollout trains."""
        return self.loop.streams or bool(self.rollout.dynamic_sampling_filter_path)

    @property
    def started_prompts(self) -> int:
        """Return how many prompts are generated at once."""
        if self.rollout.over_sampling_batch_size and self.can_over_sample:
            return self.rollout.over_sampling_batch_size
        if self.loop.partial_rollout:  # it gains nothing unless it starts more than it trains
            return 2 * self.rollout.rollout_batch_size
        return self.rollout.rollout_batch_size

    @property
    def started_samples(self) -> int:
        return self.started_prompts * self.rollout.n_samples_per_prompt

    @property
    def step_samples(self) -> int:
        """Return the global batch size: the samples in an optimizer step."""
        if self.batching.global_batch_size:
            return self.batching.global_batch_size
        steps = self.batching.num_steps_per_rollout or 1
        return max(1, self.rollout_samples // steps)

    @property
    def steps_per_rollout(self) -> int:
        return math.ceil(self.rollout_samples / self.step_samples)

    @property
    def total_steps(self) -> int:
        """Return the optimizer steps of the whole job, over which the learning rate decays."""
        rollouts = max(0, self.num_rollouts - self.critic.num_critic_only_steps)
        return rollouts * self.steps_per_rollout

    def context_limit(self, positions: int) -> int:
        """Return the limit on a sample's tokens, for a model with so many positions."""
        limit = self.rollout.rollout_max_context_len
        if limit is None and self.multi_turn:
            limit = self._default_episode_tokens()
        return min(limit or positions, positions - 2)

    def _default_episode_tokens(self) -> int:
        prompt = self.data.rollout_max_prompt_len or OPENING_TOKENS
        eval_response = self.evaluation.eval_max_response_len or 0
        response = max(self.rollout.rollout_max_response_len, eval_response)
        turns = self.episodes.max_turns or DEFAULT_TURNS
        return prompt + turns * (response + OBSERVATION_TOKENS)
