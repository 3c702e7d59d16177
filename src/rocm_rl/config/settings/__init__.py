"""A job's settings. Each field is the flag of the same name: `eps_clip` is `--eps-clip`.

`Settings`, in job.py, holds one section for each topic. A section has its flags with their help
texts, the rules that they must obey (`find_problems`), and the components that read them
(`components`). Start with section.py, which is short and says how to add each of the three.
"""

from rocm_rl.config.settings.algorithm import AlgorithmSettings, Estimator, Level
from rocm_rl.config.settings.batching import MAX_SAMPLES, BatchingSettings
from rocm_rl.config.settings.checkpoints import CheckpointSettings
from rocm_rl.config.settings.checks import (
    CheckSettings,
    DebuggingSettings,
    InjectedBug,
    ScaleSettings,
)
from rocm_rl.config.settings.critic import CriticSettings
from rocm_rl.config.settings.engine import EngineSettings
from rocm_rl.config.settings.episodes import DEFAULT_TURNS, EpisodeSettings, PluginSettings
from rocm_rl.config.settings.evaluation import EvaluationSettings
from rocm_rl.config.settings.images import ImageSettings
from rocm_rl.config.settings.inputs import DataSettings, ModelSettings
from rocm_rl.config.settings.job import Settings
from rocm_rl.config.settings.layers import LayerSettings
from rocm_rl.config.settings.lora import LoraSettings
from rocm_rl.config.settings.optimizer import MomentType, OptimizerSettings
from rocm_rl.config.settings.resources import ParallelSettings, ResourceSettings
from rocm_rl.config.settings.reward import RewardSettings, RuleName
from rocm_rl.config.settings.rollout import LoopSettings, RolloutSettings
from rocm_rl.config.settings.section import Component, Section
from rocm_rl.config.settings.tracking import TrackingSettings

__all__ = [
    "DEFAULT_TURNS",
    "MAX_SAMPLES",
    "AlgorithmSettings",
    "BatchingSettings",
    "CheckSettings",
    "CheckpointSettings",
    "Component",
    "CriticSettings",
    "DataSettings",
    "DebuggingSettings",
    "EngineSettings",
    "EpisodeSettings",
    "Estimator",
    "EvaluationSettings",
    "ImageSettings",
    "InjectedBug",
    "LayerSettings",
    "Level",
    "LoopSettings",
    "LoraSettings",
    "ModelSettings",
    "MomentType",
    "OptimizerSettings",
    "ParallelSettings",
    "PluginSettings",
    "ResourceSettings",
    "RewardSettings",
    "RolloutSettings",
    "RuleName",
    "ScaleSettings",
    "Section",
    "Settings",
    "TrackingSettings",
]
