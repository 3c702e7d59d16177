"""Turn on importance sampling if samples may come from another policy than the trainer's."""

from rocm_rl.algorithms.choice import algorithm_of
from rocm_rl.algorithms.grpo import has_built_in_loss
from rocm_rl.config.flags import Flags, to_settings
from rocm_rl.config.server_flags import ServerFlags
from rocm_rl.config.settings import Settings
from rocm_rl.config.settings.engine import has_fp8_rollouts

UNQUANTISED_CACHES = ("", "auto", "bf16", "bfloat16")


def _flag_that_allows_stale_samples(settings: Settings) -> str | None:
    """Return the flag under which older weights may have sampled what is trained, if any."""
    loop = settings.loop
    if loop.streams and loop.staleness > 0:
        return "--fully-async" if loop.fully_async else "--partial-rollout"
    if loop.async_ and (loop.max_rollouts_ahead > 0 or loop.update_weights_interval > 1):
        return "--async"
    if settings.plugins.rollout_function_path:  # it may keep samples for a later rollout
        return "--rollout-function-path"
    if settings.debugging.load_debug_rollout_data:
        return "--load-debug-rollout-data"
    return None


def _has_quantised_cache(settings: Settings) -> bool:
    cache_type = ServerFlags(settings.engine.passthrough).text("kv_cache_dtype")
    return settings.engine.engine == "sglang" and cache_type not in UNQUANTISED_CACHES


def _with_tis(flags: Flags, settings: Settings, reason: str) -> tuple[Flags, list[str]]:
    algorithm = settings.algorithm
    user_has_decided = "use_tis" in flags or algorithm.correction or algorithm.use_rollout_logprobs
    if user_has_decided:
        return flags, []
    if not has_built_in_loss(algorithm_of(algorithm)):
        note = f"{reason}. Your own loss gets no correction for that, unless you give --use-tis."
        return flags, [note]
    note = f"{reason}, so the plan chose --use-tis. --no-use-tis turns it off."
    return flags | {"use_tis": True}, [note]


def with_default_corrections(flags: Flags) -> tuple[Flags, list[str]]:
    """Return the flags with the corrections that the job needs, and notes on those."""
    settings = to_settings(flags)
    if settings.algorithm.is_supervised or not settings.has_trainer:
        return flags, []

    stale_flag = _flag_that_allows_stale_samples(settings)
    if not stale_flag:
        if has_fp8_rollouts(settings):
            return _with_tis(flags, settings, "The engine samples from FP8 weights")
        if _has_quantised_cache(settings):
            return _with_tis(flags, settings, "The engine samples from a quantised KV cache")
        return flags, []

    flags, notes = _with_tis(flags, settings, f"Samples can be stale under {stale_flag}")
    if settings.algorithm.use_opsm and "opsm_from_engine" not in flags:
        flags = flags | {"opsm_from_engine": True}
        notes.append("The plan chose --opsm-from-engine, so that OPSM sees how stale a sample is.")
    return flags, notes
