"""The flags of PPO's critic."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat

from rocm_rl.config.settings.optimizer import OptimizerSettings
from rocm_rl.config.settings.section import Component, Section, flag, option

if TYPE_CHECKING:
    from rocm_rl.config.settings.job import Settings


class CriticSettings(Section):
    """How --advantage-estimator ppo trains its critic, and turns its values into advantages."""

    lambd: Annotated[float, Field(ge=0, le=1)] = flag(
        1.0, "GAE's lambda. At 1 an advantage is the return minus the value"
    )
    value_clip: PositiveFloat = flag(
        0.2, "the value loss clips a value's change within one rollout at this"
    )
    critic_lr: NonNegativeFloat | None = flag(None, "the critic's learning rate (default: --lr)")
    critic_lr_warmup_iters: NonNegativeInt = flag(0, "steps of the critic's linear warm-up")
    num_critic_only_steps: NonNegativeInt = flag(
        0, "rollouts at the start of a job in which only the critic trains"
    )
    critic_load: str | None = flag(
        None, "checkpoint folder of another PPO job, whose critic this job starts from"
    )
    critic_save: str | None = flag(
        None, "accepted for Miles' sake. The critic is always in the checkpoints of --save"
    )

    def optimizer_from(self, actors: OptimizerSettings) -> OptimizerSettings:
        """Return the critic's optimizer: the actor's, with its own learning rate and warm-up."""
        lr = actors.lr if self.critic_lr is None else self.critic_lr
        changes = {
            "lr": lr,
            "min_lr": min(actors.min_lr, lr),
            "lr_warmup_iters": self.critic_lr_warmup_iters,
            "lr_warmup_fraction": 0.0,
        }
        return actors.model_copy(update=changes)

    def find_problems(self, job: "Settings") -> Iterator[str]:
        if not job.algorithm.has_critic:
            for name in self.changed_flags():
                yield f"{option(name)} needs --advantage-estimator ppo."
        elif job.algorithm.custom_algorithm_path:
            yield "An algorithm of your own cannot have a critic. Drop --advantage-estimator ppo."

    def components(self, job: "Settings") -> Iterator[Component]:
        yield Component(
            reads=["critic_save"],
            is_on=False,
            why_off="the critic is saved in the actor's checkpoints",
        )
