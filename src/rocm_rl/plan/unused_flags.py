"""Report or refuse the flags that nothing in a job reads.

Each optional part of a job declares the flags that it reads, as a `Component`. If that part is off,
its flags are reported as having no effect. A flag that should change training is refused instead.
A user's algorithm declares nothing, so algorithms/flag_reads.py finds what it reads in its code.
"""

from collections.abc import Iterator

from rocm_rl.algorithms.base import Algorithm
from rocm_rl.algorithms.choice import algorithm_of
from rocm_rl.algorithms.flag_reads import flags_read_by_function, flags_read_by_methods
from rocm_rl.algorithms.grpo import has_built_in_advantages
from rocm_rl.algorithms.ppo import apply_gae
from rocm_rl.algorithms.terms import add_loss_terms, terms_applied_by
from rocm_rl.config.flags import Flags, is_passthrough, option
from rocm_rl.config.foreign import MODEL_SWITCHES, MODEL_VALUES, WITHOUT_EFFECT
from rocm_rl.config.settings import AlgorithmSettings, Component, Settings
from rocm_rl.config.settings.algorithm_rules import unused_option_problems
from rocm_rl.config.settings.layers import NO_TRANSFORMER_ENGINE
from rocm_rl.config.user_code import load_function
from rocm_rl.models.families import FAMILIES
from rocm_rl.plan.attention_kernels import OWN_ATTENTION
from rocm_rl.plan.model import Run

POST_PROCESS = "--custom-reward-post-process-path"
NORMALISATION_FLAGS = ("disable_grpo_std_normalization", "disable_rewards_normalization")
# Only an algorithm's own methods can apply these.
ALGORITHM_FLAGS = (
    *NORMALISATION_FLAGS,
    "gamma",
    "eps_clip",
    "eps_clip_high",
    "eps_clip_c",
    "use_rollout_logprobs",
    "calculate_per_token_loss",
)
DROP_OR_READ = "Drop the flag, or read it from `self.settings`."


def _host_components(flags: Flags, run: Run) -> Iterator[Component]:
    """Yield the components for which the settings alone do not say whether they are on."""
    layers = run.settings.layers
    on_gpu = bool(run.placement.devices)
    on_sglang = run.engine.kind == "sglang"
    selects_our_kernel = on_gpu and layers.attention_backend in OWN_ATTENTION
    yield Component(
        reads=["attention_backend"],
        is_on=layers.transformer_impl != "local" or selects_our_kernel,
        why_off=NO_TRANSFORMER_ENGINE,
    )
    yield Component(
        reads=[name for name in flags if is_passthrough(name)],
        is_on=on_sglang,
        why_off="the engine is not SGLang",
    )
    yield Component(
        reads=["fast_engine"],
        is_on=on_sglang and on_gpu,
        why_off="it is for SGLang on a GPU",
    )
    yield Component(
        reads=["offload_train_target"],
        is_on=run.placement.offload_trainer,
        why_off="the trainer stays on its GPUs",
    )


def flags_without_effect(flags: Flags, run: Run) -> dict[str, str]:
    """Return each of the given flags that has no effect on the run, with the reason."""
    model_flags: tuple[str, ...] = MODEL_SWITCHES
    if run.shape.family not in FAMILIES:  # for a family, the values are checked against the model
        model_flags += MODEL_VALUES
    reasons = dict.fromkeys(model_flags, "config.json describes the model") | WITHOUT_EFFECT
    if flags.get("num_iters_per_train_update", 1) > 1:
        reasons["num_iters_per_train_update"] = "a global batch is fetched whole"
    for component in [*_host_components(flags, run), *run.settings.components()]:
        if not component.is_on:
            for name in component.reads:
                reasons.setdefault(name, component.why_off)

    without_effect = {}
    for name, reason in reasons.items():
        if name in flags:
            spelling = f"no_{name}" if flags[name] is False else name
            without_effect[option(spelling)] = reason
    return without_effect


def unread_flag_problems(settings: Settings) -> Iterator[str]:
    """Yield a problem for each flag that should change RL training, and that nothing would read."""
    flags = settings.algorithm
    if flags.is_supervised:  # `AlgorithmSettings` refuses what SFT does not read
        return
    algorithm = algorithm_of(flags)
    read = flags_read_by_methods(type(algorithm), "advantages", "token_weights", "loss")
    if flags.has_critic:
        read |= flags_read_by_function(apply_gae)
    changed = flags.changed_flags()

    post_process = settings.plugins.custom_reward_post_process_path
    if post_process:
        yield from _post_process_problems(post_process, algorithm, flags)
        changed = [name for name in changed if name not in NORMALISATION_FLAGS]

    unread = [name for name in changed if name not in read]
    yield from _algorithm_flag_problems(unread, algorithm, flags)
    yield from _loss_term_problems(algorithm, flags)

    # The built-in loss terms name all of their parameters, but read them only when they are on.
    uses_built_in_terms = "correction" in read
    if uses_built_in_terms:
        read -= flags_read_by_function(add_loss_terms)
    yield from unused_option_problems(flags, set(changed) - read)


def _post_process_problems(
    path: str, algorithm: Algorithm, flags: AlgorithmSettings
) -> Iterator[str]:
    """Check the user's function that replaces a built-in algorithm's normalisation."""
    if not has_built_in_advantages(algorithm):
        yield (
            f"{POST_PROCESS} and your algorithm's `advantages` would each set the advantages. "
            "Give one."
        )
    for name in NORMALISATION_FLAGS:
        if not getattr(flags, name):
            continue
        read = flags_read_by_function(load_function(path, POST_PROCESS))
        name_in_miles = name.removeprefix("disable_")
        if name not in read and name_in_miles not in read:
            yield (
                f"{POST_PROCESS} normalises the rewards, and does not read {option(name)}. "
                "Drop that flag."
            )


def _algorithm_flag_problems(
    unread: list[str], algorithm: Algorithm, flags: AlgorithmSettings
) -> Iterator[str]:
    """Refuse those of the `unread` flags that only the algorithm itself could apply."""
    for name in unread:
        if flags.custom_algorithm_path and name in (*ALGORITHM_FLAGS, "advantage_estimator"):
            class_name = type(algorithm).__name__
            yield f"Your algorithm {class_name} does not read {option(name)}. {DROP_OR_READ}"
        elif name in ALGORITHM_FLAGS:
            yield (
                f"--advantage-estimator {flags.advantage_estimator} does not read {option(name)}. "
                "Drop the flag."
            )


def _loss_term_problems(algorithm: Algorithm, flags: AlgorithmSettings) -> Iterator[str]:
    """Require that a loss which applies a term itself also reads the term's parameters."""
    algorithm_class = type(algorithm)
    read = flags_read_by_methods(algorithm_class, "loss")
    changed = flags.changed_flags()
    for term in terms_applied_by(algorithm_class):
        if not getattr(flags, term.switch):
            continue
        for name in term.parameters:
            if name in changed and name not in read:
                yield (
                    f"Your algorithm {algorithm_class.__name__} applies {option(term.switch)} "
                    f"itself, and does not read {option(name)}. {DROP_OR_READ}"
                )
