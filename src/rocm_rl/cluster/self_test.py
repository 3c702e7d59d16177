"""Before a full-scale run: train the miniature on the job's own stack, then replay its steps on our own layers."""

from dataclasses import replace
from typing import TYPE_CHECKING

from rocm_rl.cluster.training import train
from rocm_rl.errors import RunError, Terminated
from rocm_rl.plan.model import Run
from rocm_rl.report.run_folder import RunFolder
from rocm_rl.report.screen import Screen
from rocm_rl.report.verdict import Outcome
from rocm_rl.rl.checks import CheckRecord
from rocm_rl.rl.sample import Metrics

if TYPE_CHECKING:
    from rocm_rl.cluster.roles import ClusterRoles

# For the loss, and for the gradient norm as a share of itself.
BOUNDS = {"fp32": (1e-4, 1e-3), "bf16": (0.02, 0.2)}
OWN_LAYERS_HINT = "\nTransformer Engine seems to be the cause. --transformer-impl local trains without it."


def compare_step(checks: CheckRecord, dtype: str, theirs: Metrics, ours: Metrics) -> None:
    loss = abs(theirs["train/loss"] - ours["train/loss"])
    norm = abs(theirs["train/grad_norm"] - ours["train/grad_norm"]) / max(ours["train/grad_norm"], 1e-6)
    checks.below("layers_loss", loss, BOUNDS[dtype][0], "the loss's distance from that of our own layers")
    checks.below("layers_grad_norm", norm, BOUNDS[dtype][1], "the gradient norm's distance from our own layers'")


def _replay(roles: "ClusterRoles") -> None:
    settings = roles.run.settings
    own = settings.layers.model_copy(update={"transformer_impl": "local", "gradient_accumulation_fusion": False})
    roles.hand_to_trainer()
    roles.trainers.each("build", settings.model_copy(update={"layers": own}), roles.sources.weights)
    for samples, theirs in roles.steps or []:
        compare_step(roles.checks, settings.model.dtype, theirs, roles.trainers.step(samples)[0])


def hint(run: Run, error: str, trainer_logs: list[str]) -> str:
    """Transformer Engine is blamed for a mismatch, a crashed rank, or a traceback that passes through its files."""
    traced = any("/transformer_engine/" in log.rpartition("Traceback")[2] for log in trainer_logs if "Traceback" in log)
    suspect = traced or "Check layers_" in error or "The process of trainer" in error
    return OWN_LAYERS_HINT if suspect and run.settings.layers.transformer_impl == "transformer_engine" else ""


def self_test(run: Run, parent: RunFolder, screen: Screen, record: CheckRecord) -> None:
    screen.say("Self-test: two steps of the miniature, on this job's own layout. --skip-self-test leaves it out.")
    outcome = Outcome()
    with RunFolder.open(parent.path / "self-test") as folder:
        try:
            train(run, folder, screen, outcome, _replay)
        except Terminated:
            raise Terminated("Stopped by SIGTERM during the self-test. Nothing was trained.") from None
        except RunError as error:
            logs = [log.read_text(errors="replace") for log in folder.logs.glob("trainer-*.log")]
            raise RunError(f"The self-test failed. {error}{hint(run, str(error), logs)}") from None
        finally:
            for name, check in outcome.checks.checks.items():
                record.checks[f"self_test/{name}"] = replace(check, name=f"self_test/{name}")
    screen.say("Self-test passed.")
