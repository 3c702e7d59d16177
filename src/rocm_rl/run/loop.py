"""The training loop, for RL and SFT alike.

The `RolloutSource` decides where the samples come from, and how far generation runs ahead of
training. A phase does nothing if the job lacks its part: SFT has no engines whose weights to
update, and --debug-rollout-only has no trainer. Under --train-during-rollout, `generate` already
accumulates the gradients of finished groups, and `train` adds the rest and steps.
"""

from rocm_rl.run.launch.save_schedule import SaveSchedule
from rocm_rl.run.phases import Phases


def run_loop(phases: Phases) -> None:
    """Run the rollouts that remain. Weights of version n have been trained on n rollouts."""
    settings = phases.settings
    first_rollout = phases.state.trained_rollouts
    eval_interval = settings.evaluation.eval_interval
    save_schedule = SaveSchedule(settings)

    phases.update_eval_weights(version=first_rollout)
    phases.update_weights(version=first_rollout)
    if eval_interval and first_rollout == 0 and not settings.evaluation.skip_eval_before_train:
        phases.evaluate(0)
    # A stop comes between a rollout's save and its evaluation, which the resume then makes up for.
    last_saved = first_rollout - 1
    if first_rollout and _is_due(last_saved, eval_interval) and phases.lacks_evaluation(last_saved):
        phases.evaluate(last_saved)

    for rollout_id in range(first_rollout, settings.num_rollouts):
        rollout = phases.generate(rollout_id)
        phases.train(rollout_id, rollout)
        if save_schedule.is_due(rollout_id):
            phases.save(rollout_id, temporary=save_schedule.is_temporary(rollout_id))
        phases.raise_if_terminated()

        if _is_due(rollout_id, eval_interval):
            phases.update_eval_weights(version=rollout_id + 1)
        is_last = rollout_id == settings.num_rollouts - 1
        if is_last or _is_due(rollout_id, settings.loop.update_weights_interval):
            phases.update_weights(version=rollout_id + 1)
        if _is_due(rollout_id, eval_interval):
            phases.evaluate(rollout_id)
        phases.collect_evaluation(wait=False)
        phases.log_timings(rollout_id)

    phases.collect_evaluation(wait=True)
    phases.run_final_checks()


def _is_due(rollout_id: int, interval: int | None) -> bool:
    return interval is not None and (rollout_id + 1) % interval == 0
