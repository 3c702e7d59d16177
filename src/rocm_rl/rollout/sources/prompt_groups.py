"""The run's prompts in training order, as groups of samples that have no response yet."""

from rocm_rl.config.settings import Settings
from rocm_rl.rollout.data.dataset import PromptDataset
from rocm_rl.rollout.data.prompts import Prompt
from rocm_rl.rollout.sample import Group
from rocm_rl.rollout.sampler import new_group


class PromptGroups:
    """Looks up a prompt by its index, which keeps counting across epochs."""

    def __init__(self, prompts: PromptDataset, settings: Settings) -> None:
        self.prompts = prompts
        self.group_size = settings.rollout.n_samples_per_prompt
        self.shuffle_seed = settings.rollout.rollout_seed if settings.data.rollout_shuffle else None

    def row_at(self, index: int) -> int:
        return self.prompts.row_index(index, self.shuffle_seed)

    def prompt_at(self, index: int) -> Prompt:
        [prompt] = self.prompts.take(index, 1, self.shuffle_seed)
        return prompt

    def group_at(self, index: int) -> Group:
        return new_group(self.prompt_at(index), index, self.group_size)
