"""Inject the bug that --plant-fault names into the driver, the trainer ranks or the engines."""

import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from rocm_rl.plan.model import Run
from rocm_rl.qualify.injected_bugs.patching import Patch, patched
from rocm_rl.rocm.sglang_versions import IMPORT_VARIABLE
from rocm_rl.rollout.agents.context import Context
from rocm_rl.rollout.sample import Sample
from rocm_rl.rollout.sampler import Sampler

SGLANG_BUGS = ("greedy-eagle", "experts-scaled-twice", "stale-router", "fp8-cast-by-value")
FAULT_VARIABLE = "ROCM_RL_SGLANG_FAULT"

# On a trainer rank, this keeps the patch in place for the life of the process.
_rank_patches = ExitStack()


@contextmanager
def inject_bugs(run: Run) -> Iterator[Run]:
    """Yield the run to launch, with its bug if it has one. Enter this only once Ray is prepared."""
    fault = run.settings.checks.plant_fault
    if not fault:
        yield run
        return
    with ExitStack() as patches:
        patches.enter_context(_inject_into_ranks_before_build())
        if fault in DRIVER_BUGS:
            patches.enter_context(DRIVER_BUGS[fault]())
        yield _with_engine_bug(run, fault)


def _greedy_requests() -> Patch:
    """Make the engines sample greedily, whatever the job asks for."""
    original = Sampler._request

    def request(sampler: Sampler, sample: Any, sampling: Any) -> Any:
        return original(sampler, sample, replace(sampling, top_k=1))

    return patched(Sampler, "_request", request)


def _re_encoded_turns() -> Patch:
    """Replace the tokens of each turn by a new encoding of its text."""
    original = Context.write

    async def write(context: Context, turn: Sample, *args: Any) -> None:
        await original(context, turn, *args)
        tokens = []
        for character in turn.response:  # one at a time, so that the tokens are sure to differ
            tokens += context.tokenizer.encode(character)
        while turn.response_length:
            turn.drop_last_token()
        turn.append(tokens, [0.0] * len(tokens), weight_version=0)

    return patched(Context, "write", write)


def _skipped_weight_updates() -> Patch:
    """After the first weight update, give the engines each new version number but no weights."""
    from rocm_rl.run.weight_sync.update import WeightUpdater  # it imports Ray

    original = WeightUpdater.send_buckets

    def send_buckets(updater: WeightUpdater, *args: Any, **kwargs: Any) -> None:
        if updater.version is None:
            original(updater, *args, **kwargs)

    return patched(WeightUpdater, "send_buckets", send_buckets)


DRIVER_BUGS: dict[str, Callable[[], Patch]] = {
    "engine-greedy": _greedy_requests,
    "re-encoded-turns": _re_encoded_turns,
    "skip-push": _skipped_weight_updates,
}


def _inject_on_rank(worker: Any) -> None:
    from rocm_rl.qualify.injected_bugs.in_trainer import trainer_bug  # it imports Megatron

    _rank_patches.enter_context(trainer_bug(worker.run.settings))


def _inject_into_ranks_before_build() -> Patch:
    from rocm_rl.trainer.group import TrainerGroup  # it imports Ray

    original = TrainerGroup.begin_build

    def begin_build(group: TrainerGroup, *args: Any, **kwargs: Any) -> Any:
        group.run(_inject_on_rank)
        return original(group, *args, **kwargs)

    return patched(TrainerGroup, "begin_build", begin_build)


def _with_engine_bug(run: Run, fault: str) -> Run:
    """Return the run with the engines' command changed, if the bug is in the engines."""
    engine = run.engine
    changes: dict[str, Any] = {}
    if fault == "engine-rope":
        wrong_theta = {"rope_theta": run.shape.rope_theta / 100}
        overrides = wrong_theta | {"rope_parameters": run.shape.rope | wrong_theta}
        changes["args"] = [*engine.args, "--json-model-override-args", json.dumps(overrides)]
    elif fault in SGLANG_BUGS:
        variables = {
            IMPORT_VARIABLE: "rocm_rl.qualify.injected_bugs.in_sglang",
            FAULT_VARIABLE: fault,
        }
        changes["env"] = [env | variables for env in engine.env]
    return run.model_copy(update={"engine": engine.model_copy(update=changes)})
