"""A job's algorithm, and what its requirements mean for the job."""

import copy

from rocm_rl.algorithms.base import Algorithm
from rocm_rl.algorithms.grpo import GRPO
from rocm_rl.config.settings import AlgorithmSettings, Settings
from rocm_rl.config.user_code import load_object
from rocm_rl.errors import UsageError

BUILT_IN: dict[str, type[Algorithm]] = {"grpo": GRPO}
FLAG = "--custom-algorithm-path"


def instance_of(given: object, source: str) -> Algorithm:
    """`given` is a subclass of `Algorithm`, or an instance of one. `source` names it in an error."""
    if isinstance(given, Algorithm):
        return copy.copy(given)
    if not (isinstance(given, type) and issubclass(given, Algorithm)):
        raise UsageError(f"{source} must be a subclass of rocm_rl.Algorithm, or an instance of one.")
    try:
        return given()
    except TypeError as error:  # an abstract method is missing, or it takes arguments
        raise UsageError(f"{source}: {error}.") from None


def algorithm_of(settings: AlgorithmSettings) -> Algorithm:
    path = settings.custom_algorithm_path
    if path:
        algorithm = instance_of(load_object(path, FLAG), f"{FLAG} {path}")
    else:
        algorithm = BUILT_IN[settings.advantage_estimator]()
    algorithm.settings = settings
    return algorithm


def needs_reference(settings: Settings) -> bool:
    return algorithm_of(settings.algorithm).requirements().ref_log_probs


def scores_first(settings: Settings) -> bool:
    """Whether a rollout is scored in a pass of its own. Otherwise it is one step, which gives the old log-probs too."""
    if algorithm_of(settings.algorithm).requirements().log_probs_first:
        return True
    dropout = settings.layers.attention_dropout + settings.layers.hidden_dropout > 0
    return settings.checks.ci_test or settings.algorithm.score_first or dropout or settings.steps_per_rollout > 1


def skips_idle_samples(settings: Settings) -> bool:
    """Whether a sample whose advantage is 0 has no gradient, and nothing waits for its figures."""
    required = algorithm_of(settings.algorithm).requirements()
    if required.every_sample or required.log_probs_first or settings.algorithm.enable_mtp_training:
        return False
    return not (settings.checks.ci_test or settings.algorithm.score_first)
