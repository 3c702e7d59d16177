"""Replay a miniature's steps on our own layers, and compare with the layers that the job will use."""

from rocm_rl.cluster.roles import ClusterRoles

# For the loss, and for the gradient norm as a share of itself.
BOUNDS = {"fp32": (1e-4, 1e-3), "bf16": (0.02, 0.2)}
OWN_LAYERS_HINT = "Transformer Engine seems to be the cause. --transformer-impl local trains without it."


def compare_with_own_layers(roles: ClusterRoles) -> None:
    settings = roles.run.settings
    own = settings.layers.model_copy(update={"transformer_impl": "local", "gradient_accumulation_fusion": False})
    roles.hand_to_trainer()
    roles.trainers.each("build", settings.model_copy(update={"layers": own}), roles.sources.weights)
    loss_bound, norm_bound = BOUNDS[settings.model.dtype]
    for samples, theirs in roles.history or []:
        ours = roles.trainers.step(samples)
        loss = abs(theirs["train/loss"] - ours["train/loss"])
        norm = abs(theirs["train/grad_norm"] - ours["train/grad_norm"]) / max(ours["train/grad_norm"], 1e-6)
        roles.checks.below("layers_loss", loss, loss_bound, "the loss's distance from that of our own layers")
        roles.checks.below("layers_grad_norm", norm, norm_bound, "the gradient norm's distance from our own layers'")


def blames_transformer_engine(roles_failed: str, trainer_logs: str) -> bool:
    """A mismatch with our layers does, and so does a traceback that passes through its files."""
    return "Check layers_" in roles_failed or "/transformer_engine/" in trainer_logs.rpartition("Traceback")[2]
