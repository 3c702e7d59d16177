"""What every backend computes from the critic's final hidden states: values, or the value loss."""

from collections.abc import Callable
from typing import Any, Protocol

from torch import Tensor

from rocm_rl.algorithms.ppo import value_loss
from rocm_rl.config.errors import StepRefused
from rocm_rl.rollout.sample import Metrics
from rocm_rl.trainer.last_stage import MicroBatchResult
from rocm_rl.trainer.microbatch import MicroBatch, Predictions

# It takes a model and its final hidden states, and returns the value at each predicting position.
ValueFunction = Callable[[Any, Tensor, Predictions], Tensor]


class Optimizer(Protocol):
    steps: int

    def step(self) -> tuple[float, float]: ...


def score_values(
    values_of: ValueFunction, model: Any, batch: MicroBatch, hidden: Tensor, rotary: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Return a loss of zero, and the values as [1, response tokens]."""
    predictions = batch.predictions()
    values = values_of(model, hidden, predictions)
    return values.new_zeros(()), batch.in_order(predictions, (values,))


class CriticLoss:
    """The critic's `LossFunction`."""

    def __init__(self, values_of: ValueFunction, clip: float) -> None:
        self.values_of = values_of
        self.clip = clip

    def __call__(
        self, model: Any, batch: MicroBatch, hidden: Tensor, rotary: Tensor | None
    ) -> tuple[Tensor, MicroBatchResult]:
        predictions = batch.predictions()
        values = self.values_of(model, hidden, predictions)
        old_values = batch.per_token("critic_values", predictions)
        returns = batch.per_token("returns", predictions)
        weights = batch.per_token("token_weights", predictions)
        terms = value_loss(values, old_values, returns, self.clip)
        sums = {name: term @ weights for name, term in terms.items()}
        result = MicroBatchResult(
            sums={name: value.detach() for name, value in sums.items()},
            scores=batch.in_order(predictions, (values,)),
        )
        return sums["value_loss"], result


def step_critic(optimizer: Optimizer, loss_metrics: Metrics) -> Metrics:
    """Update the critic's weights, and return the step's line of metrics. This is collective."""
    step = optimizer.steps
    try:
        grad_norm, lr = optimizer.step()
    except StepRefused as refusal:
        raise StepRefused(f"The critic cannot step. {refusal}") from None
    metrics = {"step": step, "grad_norm": grad_norm, "lr": lr} | loss_metrics
    return {f"critic/{name}": value for name, value in metrics.items()}
