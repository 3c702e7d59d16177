"""The bugs that are injected on the trainer ranks, as patches made before the trainer is built."""

import threading
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rocm_rl.config.settings import Settings
from rocm_rl.models.shape import ModelShape
from rocm_rl.plan.model import Run
from rocm_rl.qualify.injected_bugs.patching import Patch, patched
from rocm_rl.trainer import last_stage, model_role
from rocm_rl.trainer.family import Family
from rocm_rl.trainer.mapping import WeightRule, swap_column_halves
from rocm_rl.trainer.model.gpt import LanguageModel, build_model
from rocm_rl.trainer.protocol import Bucket
from rocm_rl.trainer.record import MicroBatches
from rocm_rl.trainer.trainer import MegatronTrainer
from rocm_rl.trainer.value_head import ValueHead
from rocm_rl.trainer.weight_update import transforms

LAYER = 1  # the layer that has the bug, where only one has it


def trainer_bug(settings: Settings) -> Patch:
    """Return the patch of the job's bug. It does nothing if that bug is not in the trainer."""
    make_patch = TRAINER_BUGS.get(settings.checks.plant_fault)
    return make_patch() if make_patch else nullcontext()


# Bugs in the model and the loss


def _wrong_norm_epsilon() -> Patch:
    def make_family(shape: ModelShape, hf_weights: Any) -> Family:
        return Family(shape.model_copy(update={"norm_eps": 1e-2}), hf_weights)

    return patched(model_role, "Family", make_family)


def _ignored_temperature() -> Patch:
    return patched(last_stage, "token_temperatures", lambda *args: 1.0)


def _undetached_mtp_input() -> Patch:
    return patched(last_stage, "mtp_input", lambda hidden: hidden)


def _shifted_values() -> Patch:
    """Read a token's value at its own position, and not at the one that predicts it."""
    original = ValueHead.forward
    return patched(ValueHead, "forward", lambda head, hidden: original(head, hidden).roll(-1, 0))


def _double_counted_gradient() -> Patch:
    """Mark replicated weights as tensor-parallel, as Transformer Engine does."""

    def build(
        settings: Settings, family: Family, trained: bool, vp_stage: int | None
    ) -> LanguageModel:
        model = build_model(settings, family, trained, vp_stage)
        uses_te = settings.layers.transformer_impl == "transformer_engine"
        # On our own layers the down projections really are split, so a norm is marked instead.
        marked = "_down_proj" if uses_te else "kv_layernorm"
        for name, parameter in model.named_parameters():
            if marked in name:
                parameter.tensor_model_parallel = True
        return model

    return patched(model_role, "build_model", build)


# Bugs in the weight update


def _extra_transform(transform: Callable[[Run, Bucket], Bucket]) -> Patch:
    """Pass each bucket of a weight update through one more transform."""
    original = transforms.transforms_for

    def transforms_for(run: Run) -> list[Callable[[Bucket], Bucket]]:
        return [*original(run), partial(transform, run)]

    return patched(transforms, "transforms_for", transforms_for)


def _drop_one_tensor(run: Run, bucket: Bucket) -> Bucket:
    dropped = f"{run.shape.trunk}layers.{LAYER}.input_layernorm.weight"
    return [(name, tensor) for name, tensor in bucket if name != dropped]


def _misname_adapter(run: Run, bucket: Bucket) -> Bucket:
    """Rename an adapter's tensors. An engine silently skips those that it has no module for."""
    if not run.settings.lora.lora_rank:
        return bucket
    return [(name.replace(".layers.", ".blocks."), tensor) for name, tensor in bucket]


# Bugs in a step


def _before_second_step(action: Callable[[MicroBatches], None]) -> Patch:
    """Make the last rank run `action` as its second step begins."""
    original = MegatronTrainer.step

    def step(trainer: MegatronTrainer, batches: MicroBatches, *args: Any) -> Any:
        is_last_rank = dist.get_rank() == dist.get_world_size() - 1
        if is_last_rank and trainer.actor.optimizer.steps == 1:
            action(batches)
        return original(trainer, batches, *args)

    return patched(MegatronTrainer, "step", step)


def _hang(batches: MicroBatches) -> None:
    threading.Event().wait()


def _make_advantage_nan(batches: MicroBatches) -> None:
    columns = batches[0][0].columns
    columns["advantage"] = columns["advantage"] * float("nan")


# Bugs in the weight rules


def _wrong_rules(change: Callable[[WeightRule], WeightRule]) -> Patch:
    """Change the rules. As with a real bug, loading makes the mistake and sending undoes it."""

    def make_family(shape: ModelShape, hf_weights: Any) -> Family:
        family: Any = Family(shape, hf_weights)
        correct_rules = family.rules
        family.rules = lambda mtp: [change(rule) for rule in correct_rules(mtp)]
        return family

    return patched(model_role, "Family", make_family)


def _swap_mtp_halves(rule: WeightRule) -> WeightRule:
    """Swap the embedding's and the hidden state's columns in the MTP layer's projection."""
    if not rule.keys[0].endswith("eh_proj.weight"):
        return rule
    return replace(
        rule,
        to_megatron=lambda weight: swap_column_halves(*rule.to_megatron(weight)),
        to_hf=lambda weight: rule.to_hf(*swap_column_halves(weight)),
    )


def _perturb_router(rule: WeightRule) -> WeightRule:
    """Double the router's scores of two experts."""
    if rule.keys[0] != f"decoder.layers.{LAYER}.mlp.router.weight":
        return rule

    def scale_two_rows(weight: Tensor, factor: float) -> list[Tensor]:
        return [torch.cat([weight[:2] * factor, weight[2:]])]

    return replace(
        rule,
        to_megatron=partial(scale_two_rows, factor=2),
        to_hf=partial(scale_two_rows, factor=0.5),
    )


def _swap_gate_and_up(rule: WeightRule) -> WeightRule:
    """Swap an MLP's gate and up projections, whose keys end in `_w` and `_v`."""
    first_key = rule.keys[0]
    is_in_mlp = first_key.startswith(f"decoder.layers.{LAYER}.mlp.")
    if not is_in_mlp or not first_key.endswith(("_w", "_v")):
        return rule
    other_letter = {"w": "v", "v": "w"}
    swapped_keys = [key[:-1] + other_letter[key[-1]] for key in rule.keys]
    return replace(rule, keys=tuple(swapped_keys))


TRAINER_BUGS: dict[str | None, Callable[[], Patch]] = {
    "trainer-epsilon": _wrong_norm_epsilon,
    "no-temperature": _ignored_temperature,
    "undetached-mtp": _undetached_mtp_input,
    "shifted-values": _shifted_values,
    "double-counted-gradient": _double_counted_gradient,
    "stale-tensor": partial(_extra_transform, _drop_one_tensor),
    "missing-adapter": partial(_extra_transform, _misname_adapter),
    "hung-rank": partial(_before_second_step, _hang),
    "nan-gradient": partial(_before_second_step, _make_advantage_nan),
    "swapped-mtp-halves": partial(_wrong_rules, _swap_mtp_halves),
    "perturbed-router": partial(_wrong_rules, _perturb_router),
    "swapped-gate-up": partial(_wrong_rules, _swap_gate_and_up),
}
