"""Plan the engines of --eval-num-gpus. They are the rollout's, at another width on other GPUs."""

from collections.abc import Mapping
from dataclasses import replace

from rocm_rl.config.flags import without
from rocm_rl.config.server_flags import ServerFlags
from rocm_rl.plan import blockers
from rocm_rl.plan.engines import plan_engines
from rocm_rl.plan.fixes import does_not_fit
from rocm_rl.plan.layout import Layout, LayoutEvaluation
from rocm_rl.plan.memory import job_memory
from rocm_rl.plan.model import EvalEnginePlan, Placement, Run
from rocm_rl.rocm.catalogue import ApplicableFault

# These say how an engine splits its ranks, so they hold only for the width of the rollout's.
WIDTH_FLAGS = (
    "sglang_ep_size",
    "sglang_expert_parallel_size",
    "sglang_dp_size",
    "sglang_data_parallel_size",
    "sglang_enable_dp_attention",
    "sglang_enable_dp_lm_head",
    "sglang_moe_a2a_backend",
)


def _eval_layout(layout: Layout) -> Layout:
    width = layout.settings.evaluation.eval_num_gpus_per_engine
    if width == layout.settings.resources.rollout_num_gpus_per_engine:
        return layout
    flags = without(layout.flags, WIDTH_FLAGS) | {"rollout_num_gpus_per_engine": width}
    return replace(layout, flags=flags)


def plan_eval_engines(
    job_layout: Layout, job_placement: Placement, inherited: Mapping[str, str], patches: list[str]
) -> EvalEnginePlan | None:
    """Plan the engines, if the job has any."""
    if not job_placement.eval_engines:
        return None
    layout = _eval_layout(job_layout)
    placement = job_placement.for_eval_engines()
    memory = job_memory(
        layout.settings,
        layout.config,
        layout.host,
        placement.model_copy(update={"trainer": []}),
        layout.keeps_memory_fraction,
    )
    evaluation = LayoutEvaluation(placement, placement.per_node, memory, layout)
    engine = plan_engines(layout, evaluation, inherited, patches)
    return EvalEnginePlan(engine=engine, memory=memory)


def eval_engine_faults(run: Run) -> list[ApplicableFault]:
    """Return a fault if the engines cannot split the model, or cannot hold it."""
    if not run.eval_engines:
        return []
    width = run.settings.evaluation.eval_num_gpus_per_engine
    faults = blockers.engine_tp_faults(ServerFlags({"tp_size": [str(width)]}), run.shape)
    if not run.eval_engines.memory.fits:
        fix = "That is an engine for evaluation. Raise --eval-num-gpus-per-engine."
        faults.append(does_not_fit(run.eval_engines.memory, fix))
    return faults
