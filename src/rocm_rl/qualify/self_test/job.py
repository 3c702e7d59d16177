"""Run the self-test: the miniature on the job's layout and kernels, against transformers in fp32.

1. The engine and the trainer give sampled text the same log-probs as transformers does, and the
   engine really samples.
2. Each parameter has the same gradient as in transformers. PPO's critic is checked too.
3. Step 1 holds again after a weight update that changes every trained weight.
4. The job's own loop runs for two steps.
"""

import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from rocm_rl.config.errors import RunError, Terminated
from rocm_rl.plan.model import Run
from rocm_rl.qualify.injected_bugs.injection import inject_bugs
from rocm_rl.rollout.sample import Sample
from rocm_rl.run.checks.record import CheckRecord
from rocm_rl.run.hooks import Hooks
from rocm_rl.run.launch.services import Services
from rocm_rl.run.report.run_folder import RunFolder
from rocm_rl.run.report.screen import Screen
from rocm_rl.run.report.verdict import Outcome
from rocm_rl.run.training import train

OWN_LAYERS_HINT = (
    "\nTransformer Engine seems to be the cause. --transformer-impl local trains without it."
)
# An error with one of these words is a mismatch in the trainer, or a crashed rank.
TRAINER_ERROR_WORDS = ("Check gradient", "Check critic", "The trainer is off", "process of trainer")
# The end of each check's name, and the same in words.
MOMENTS = {"before_push": "before the weight update", "after_push": "after the weight update"}


def reward(sample: Sample) -> float:
    """Return an arbitrary reward, so that a group has mixed ones whatever the miniature writes."""
    return float(sum(sample.response_tokens) % 2)


def check_log_probs(checks: CheckRecord, parity: dict[str, Any], moment: str) -> None:
    """Record the checks of one parity analysis. `moment` is a key of `MOMENTS`."""
    when = MOMENTS[moment]
    sentences = []
    for finding in parity["findings"]:
        sentences.append(f"The {finding['side']} is off ({finding['place']}): {finding['detail']}.")
    if sentences:
        meaning = f"engine and trainer against transformers, {when}"
        checks.fail(f"parity_{moment}", " ".join(sentences), meaning)
    for path, distance in parity["from_referee"].items():
        meaning = f"the mean distance of {path} log-probs from transformers', {when},"
        checks.below(f"{path}_{moment}", distance["gap"], distance["rounding_explains"], meaning)


def _compare_with_transformers(folder: RunFolder, services: Services) -> None:
    """Carry out steps 1 to 3."""
    # These import torch, and Ray, which had to be prepared first.
    from rocm_rl.qualify.parity.analysis import analyse
    from rocm_rl.qualify.parity.observe import observe
    from rocm_rl.qualify.self_test import critic, gradients
    from rocm_rl.qualify.self_test.changed_adapter import ChangedAdapter
    from rocm_rl.qualify.self_test.changed_weights import write_changed_weights
    from rocm_rl.qualify.self_test.images import check_images
    from rocm_rl.trainer.worker import TrainerWorker

    run = services.roles.run
    checks = services.roles.checks
    trainers = services.roles.trainers
    original = services.roles.sources.weights
    has_adapter = bool(run.settings.lora.lora_rank)

    def check_gradients(weights: Path, adapter: ChangedAdapter | None = None) -> None:
        samples = gradients.fixed_batch(weights, run.settings, trainers.dp_size)
        measured = trainers.gradients(samples)
        gradients.judge(checks, measured, weights, samples, run.settings, adapter)

    def check_critic(
        weights: Path, adapter: ChangedAdapter | None = None, adapter_folder: Path | None = None
    ) -> None:
        if not run.settings.algorithm.has_critic:
            return
        samples = critic.fixed_batch(weights, run.settings, trainers.dp_size)
        measured = trainers.critic_gradients(samples, adapter_folder)
        values = trainers.values(samples)
        critic.judge(checks, values, measured, weights, samples, run.settings, adapter)

    observed = observe(services, version=0)
    check_log_probs(checks, analyse(run, observed, original), "before_push")
    check_images(checks, observed.with_images, original, run.settings, "before_push")

    # Every node can read the run folder.
    with tempfile.TemporaryDirectory(dir=folder.path) as scratch:
        changed = Path(scratch, "model")
        changed.mkdir()
        if has_adapter:
            # A new adapter's B is zero. Then A has no gradient, and no mistake would show.
            adapter_folder = Path(scratch, "adapter")
            adapter_folder.mkdir()
            adapter = ChangedAdapter(run.shape, run.settings.lora)
            adapter.write(original, adapter_folder, changed)
            trainers.run(TrainerWorker.load_weights, adapter_folder)
            check_gradients(changed, adapter)
            check_critic(changed, adapter, adapter_folder)
        else:
            check_gradients(original)
            check_critic(original)
            untrained = trainers.run(TrainerWorker.untrained_tensors)[0]
            write_changed_weights(original, changed, untrained)
            trainers.run(TrainerWorker.load_weights, changed)

        observed = observe(services, version=1)
        check_log_probs(checks, analyse(run, observed, changed, earlier=original), "after_push")
        check_images(checks, observed.with_images, changed, run.settings, "after_push")
    if not has_adapter:
        trainers.run(TrainerWorker.load_weights, original)


def _ends_in_transformer_engine(log: str) -> bool:
    _, marker, last_traceback = log.rpartition("Traceback")
    return bool(marker) and "/transformer_engine/" in last_traceback


def hint(run: Run, error: str, trainer_logs: list[str]) -> str:
    """Suggest our own layers if the failure may be Transformer Engine's."""
    if run.settings.layers.transformer_impl != "transformer_engine":
        return ""
    is_trainer_error = any(words in error for words in TRAINER_ERROR_WORDS)
    is_in_traceback = any(_ends_in_transformer_engine(log) for log in trainer_logs)
    return OWN_LAYERS_HINT if is_trainer_error or is_in_traceback else ""


def self_test(run: Run, parent: RunFolder, screen: Screen, record: CheckRecord) -> None:
    """Run the self-test in a folder within `parent`, and add its checks to `record`."""
    screen.say(
        "Self-test: the miniature on this job's layout, against transformers. "
        "--skip-self-test leaves it out."
    )
    outcome = Outcome()
    with RunFolder.open(parent.path / "self-test") as folder:
        before_loop = partial(_compare_with_transformers, folder)
        hooks = Hooks(inject_bugs=inject_bugs, before_loop=before_loop)
        try:
            train(run, folder, screen, outcome, hooks)
        except Terminated as stop:
            detail = "The self-test was running, so nothing was trained."
            raise Terminated(stop.signal_number, detail) from None
        except RunError as error:
            logs = [log.read_text(errors="replace") for log in folder.logs.glob("trainer-*.log")]
            advice = hint(run, str(error), logs)
            raise RunError(f"The self-test failed. {error}{advice}") from None
        finally:
            for check in outcome.checks.checks.values():
                name = f"self_test/{check.name}"
                record.checks[name] = replace(check, name=name)
    screen.say("Self-test passed.")
