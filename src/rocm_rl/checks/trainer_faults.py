"""The trainer's share of `--plant-fault`. Each function returns what it is given unless its fault is planted."""

import threading
from dataclasses import replace

import torch
import torch.distributed as dist

from rocm_rl.config.settings import Settings
from rocm_rl.config.shape import ModelShape
from rocm_rl.rollout.sample import Sample
from rocm_rl.trainer.families import Family
from rocm_rl.trainer.mapping import Rule, swap_column_halves

LAYER = 1


def shape(settings: Settings, shape: ModelShape) -> ModelShape:
    return shape.model_copy(update={"norm_eps": 1e-2}) if settings.checks.plant_fault == "trainer-epsilon" else shape


def temperature(settings: Settings) -> float:
    return 1.0 if settings.checks.plant_fault == "no-temperature" else settings.rollout.rollout_temperature


def withheld_tensor(settings: Settings, family: Family) -> str | None:
    return (
        f"{family.trunk}layers.{LAYER}.input_layernorm.weight"
        if settings.checks.plant_fault == "stale-tensor"
        else None
    )


def in_policy(settings: Settings, policy: torch.nn.Module) -> None:
    """Mark weights that every tensor-parallel rank holds whole as split, as Transformer Engine does."""
    if settings.checks.plant_fault != "double-counted-gradient":
        return
    te = settings.layers.transformer_impl == "transformer_engine"
    for name, parameter in policy.named_parameters():
        if ("_down_proj" if te else "kv_layernorm") in name:  # on our own layers, those projections are split
            parameter.tensor_model_parallel = True  # type: ignore[attr-defined]


def before_step(settings: Settings, step: int, batches: list[list[Sample]]) -> None:
    """At the second step, on the last rank."""
    if step == 1 and dist.get_rank() == dist.get_world_size() - 1:
        if settings.checks.plant_fault == "hung-rank":
            threading.Event().wait()
        if settings.checks.plant_fault == "nan-gradient":
            batches[0][0].advantage = float("nan")


def _halves_swapped(rule: Rule) -> Rule:
    return replace(
        rule,
        to_megatron=lambda weight: swap_column_halves(*rule.to_megatron(weight)),
        to_hf=lambda weight: rule.to_hf(*swap_column_halves(weight)),
    )


def _rows_scaled(rule: Rule) -> Rule:
    def scaled(weight: torch.Tensor, factor: float) -> list[torch.Tensor]:
        return [torch.cat([weight[:2] * factor, weight[2:]])]

    return replace(rule, to_megatron=lambda weight: scaled(weight, 2), to_hf=lambda weight: scaled(weight, 0.5))


def rules(settings: Settings, rules: list[Rule]) -> list[Rule]:
    """These are made on the way in and undone on the way out, as a wrong mapping would be."""

    def planted(rule: Rule) -> Rule:
        fault, key = settings.checks.plant_fault, rule.keys[0]
        if fault == "swapped-mtp-halves" and key.endswith("eh_proj.weight"):
            return _halves_swapped(rule)
        if fault == "perturbed-router" and key == f"decoder.layers.{LAYER}.mlp.router.weight":
            return _rows_scaled(rule)
        if fault == "swapped-gate-up" and key.startswith(f"decoder.layers.{LAYER}.mlp.") and key[-2:] in ("_w", "_v"):
            return replace(rule, keys=tuple(one[:-1] + {"w": "v", "v": "w"}[one[-1]] for one in rule.keys))
        return rule

    return [planted(rule) for rule in rules]
