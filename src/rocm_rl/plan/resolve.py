"""Turn the flags that a user gave into the complete flags of a valid job, or refuse the job."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from rocm_rl.config.errors import Problems, RunError, UsageError
from rocm_rl.config.flags import Flags, to_settings
from rocm_rl.config.settings import Settings
from rocm_rl.models.rope_scaling import with_rope_flags
from rocm_rl.models.shape import Config, read_config, shape_of
from rocm_rl.plan import blockers, converted, defaults
from rocm_rl.plan.attention_kernels import check_named_attention
from rocm_rl.plan.corrections import with_default_corrections
from rocm_rl.plan.facts import training_facts
from rocm_rl.plan.fp8_rollouts import with_fp8_flags
from rocm_rl.plan.fsdp import fsdp_model_problems, with_backend, with_fsdp_flags
from rocm_rl.plan.images import image_problems, with_image_flags
from rocm_rl.plan.layout import MEMORY_FRACTION, Layout
from rocm_rl.plan.model_flags import model_flag_problems
from rocm_rl.plan.placement import require_gpus
from rocm_rl.plan.rules import family_problems, job_problems
from rocm_rl.plan.saving import default_saving
from rocm_rl.plan.search.choice import LayoutChoice, choose_layout
from rocm_rl.plan.search.draft import Draft
from rocm_rl.plan.start_weights import check_local_weights
from rocm_rl.plan.workarounds import Workarounds, Workload
from rocm_rl.rocm.catalogue import ApplicableFault
from rocm_rl.rocm.host import Host


@dataclass(frozen=True)
class ResolvedJob:
    """A job that has passed the rules, before it is tuned or shrunk."""

    rerun_flags: Flags  # those that a user would give to get this job
    given_flags: Flags  # those of the user and the suite, with what they imply
    flags: Flags  # the same, with the host's defaults, the chosen layout and the workarounds
    config: Config  # the model's config.json
    is_full_scale: bool
    host: Host  # where the job runs
    target: Host  # what the flags are chosen for. A rehearsal may stand in for another host
    inherited_env: Mapping[str, str]
    workarounds: Workarounds
    faults: list[ApplicableFault]
    converted_copies: dict[str, str]
    notes: list[str]
    draft: Draft  # the job before its layout was chosen
    layout_choice: LayoutChoice | None  # None if the plan does not search


def _is_full_scale(settings: Settings, host: Host) -> bool:
    scale = settings.scale.scale
    if settings.scale.require_gpu:
        require_gpus(host)
        if scale == "auto" and not host.is_amd:
            raise RunError(
                "--require-gpu: with no AMD GPU this would be a rehearsal. "
                "Pass --full or --rehearse."
            )
    return host.is_amd if scale == "auto" else scale == "full"


def _as_yielded(recipe_flags: Flags, workarounds: Workarounds) -> Flags:
    """Return a suite's flags as the workarounds have left them. A user's would not have yielded."""
    return {name: workarounds.flags.get(name, value) for name, value in recipe_flags.items()}


def resolve_job(
    *,
    recipe_flags: Flags,
    user_flags: Flags,
    host: Host,
    rehearse_for: Host | None,
    env: Mapping[str, str],
    problems: Problems,
    is_validated: bool = False,
    run_dir: Path | None = None,
    chosen_flags: Flags | None = None,
    layout_choice: LayoutChoice | None = None,
) -> ResolvedJob:
    """Complete and check a job's flags. `problems` holds what parsing has found wrong so far.

    A validated job, which is a suite's or a launcher's, names its own layout.
    `chosen_flags` and `layout_choice` are earlier choices of the plan, on which workarounds depend.
    """
    # Read the model, and what the flags imply.
    given_flags = recipe_flags | user_flags
    model = to_settings(given_flags).model
    config = with_rope_flags(read_config(model.hf_checkpoint), model)
    shape = shape_of(config)
    given_flags, image_notes = with_image_flags(given_flags, config)
    given_flags, backend_notes = with_backend(given_flags, shape)
    if given_flags.get("train_backend") == "fsdp":
        problems.add(fsdp_model_problems(to_settings(given_flags), config))
    else:
        problems.add(family_problems(shape))
    problems.add(model_flag_problems(given_flags, shape))
    given_flags = defaults.with_implied_flags(given_flags, shape)
    given = to_settings(given_flags)
    if (
        "disable_compute_advantages_and_returns" in given_flags
        and not given.algorithm.is_supervised
    ):
        problems.add(["--disable-compute-advantages-and-returns needs --loss-type sft_loss."])

    # Decide the scale, and which host the flags are chosen for.
    is_full_scale = _is_full_scale(given, host)
    target = host
    if not is_full_scale:
        if not host.can_use_gpus:
            host = host.without_gpus()
        target = rehearse_for or host

    # Add that host's defaults, the layout that the flags leave open, and the workarounds.
    flags = defaults.with_host_defaults(given_flags | (chosen_flags or {}), target)
    flags = with_fsdp_flags(flags)
    flags |= default_saving(flags, is_full_scale)
    flags, dispatcher_notes = defaults.with_usable_dispatcher(flags, target)
    flags, fp8_notes = with_fp8_flags(flags, config)
    flags, correction_notes = with_default_corrections(flags)
    workload = Workload(
        flags=flags,
        user_flags=user_flags,
        inherited_env=env,
        user_env=given.layers.trainer_env,
        facts_of=partial(training_facts, shape),
        is_native=True,
        skipped=given.scale.skip_workaround,
    )
    keeps_fraction = MEMORY_FRACTION in user_flags
    draft = Draft(Layout(flags, config, target, keeps_memory_fraction=keeps_fraction), workload)
    searches = given_flags.get("layout_search", not is_validated)
    if searches and target.gpu and not layout_choice and not problems.messages:
        # A rehearsal takes the layout of the full job, whose checkpoints need host memory.
        full_job = draft.with_flags(default_saving(flags, full_scale=True))
        # Whatever keeps the search from evaluating the job is reported with its other problems.
        with suppress(UsageError):
            layout_choice = choose_layout(full_job, run_dir)
    layout_flags = layout_choice.flags if layout_choice else {}
    layout, workarounds = draft.with_flags(layout_flags).with_workarounds()
    flags = layout.flags

    # Check the rules, which assume that TP divides the heads. If it does not, the plan is blocked.
    settings = to_settings(flags)
    problems.add(image_problems(settings, config))
    tp_faults = blockers.job_tp_faults(settings, shape)
    if not tp_faults:
        problems.add(job_problems(settings, shape))
    problems.raise_if_any()

    # Drop the flags that the job does without, and check its weights and kernels.
    copies = converted.take_converted_copies(flags, shape)  # removes them from `flags`
    flags, role_notes = defaults.without_flags_of_missing_role(flags)
    settings = to_settings(flags)
    check_local_weights(settings, shape, copies)
    if target.gpu:
        check_named_attention(settings, shape)

    rerun_flags = _as_yielded(recipe_flags, workarounds) | user_flags
    if not searches:
        rerun_flags["layout_search"] = False
    return ResolvedJob(
        rerun_flags=rerun_flags,
        given_flags=given_flags,
        flags=flags,
        config=config,
        is_full_scale=is_full_scale,
        host=host,
        target=target,
        inherited_env=env,
        workarounds=workarounds,
        faults=workarounds.faults + tp_faults,
        converted_copies=copies,
        notes=[
            *image_notes,
            *backend_notes,
            *dispatcher_notes,
            *fp8_notes,
            *correction_notes,
            *converted.notes_on_copies(copies),
            *role_notes,
        ],
        draft=draft,
        layout_choice=layout_choice,
    )
