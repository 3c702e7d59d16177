"""PPO written out on transformers and torch's AdamW. It uses none of the product's algorithm."""

from functools import cache

import torch

from rocm_rl.engine.transformers_engine import load_plain_model
from rocm_rl.models.miniature.mtp import one_tensor_per_expert
from tests import jobs
from tests.trainer.layouts.ppo_ranks import EPISODES_PER_STEP, recorded_episodes

GAMMA = 0.97
LAMBDA = 0.9
KL_COEF = 0.5
VALUE_CLIP = 0.005
EPS_CLIP = 0.05
TEMPERATURE = 0.7
SEED = 7
LEARNING_RATES = {"actor": 5e-5, "critic": 1e-5}
ADAM_EPS = 1e-5
FLAGS = (
    f"--gamma {GAMMA} --lambd {LAMBDA} --kl-coef {KL_COEF} --value-clip {VALUE_CLIP} "
    f"--eps-clip {EPS_CLIP} --rollout-temperature {TEMPERATURE} --seed {SEED} "
    f"--lr {LEARNING_RATES['actor']} --critic-lr {LEARNING_RATES['critic']} "
    f"--adam-eps {ADAM_EPS} --weight-decay 0 --normalize-advantages"
)


def _load(family):
    return load_plain_model(jobs.miniature(family), torch.float32)


def _new_critic(family):
    critic = _load(family)
    hidden = critic.config.hidden_size
    critic.value_head = torch.nn.Linear(hidden, 1)
    generator = torch.Generator().manual_seed(SEED)
    critic.value_head.weight.data = torch.randn(1, hidden, generator=generator) / hidden
    critic.value_head.bias.data.zero_()
    return critic


def _predicting_positions(sample):
    return [len(sample.prompt_tokens) + i - 1 for i, mask in enumerate(sample.loss_mask) if mask]


def _log_probs(model, episode):
    parts = []
    for sample in episode:
        ids = torch.tensor([sample.tokens])
        every = (model(ids).logits[0, :-1] / TEMPERATURE).log_softmax(-1)
        parts.append(every.gather(1, ids[0, 1:, None])[_predicting_positions(sample), 0])
    return torch.cat(parts)


def _values(critic, episode):
    parts = []
    for sample in episode:
        hidden = critic.model(torch.tensor([sample.tokens])).last_hidden_state
        parts.append(critic.value_head(hidden)[0, _predicting_positions(sample), 0])
    return torch.cat(parts)


def _gae(rewards, values):
    """Use the closed form: the sum over k of (gamma * lambda) ** k * delta[t + k]."""
    deltas = rewards - values
    deltas[:-1] += GAMMA * values[1:]
    positions = torch.arange(len(deltas))
    k = positions[None] - positions[:, None]
    return ((GAMMA * LAMBDA) ** k).triu() @ deltas


@torch.no_grad()
def _experience(models, episode):
    log_probs = _log_probs(models["actor"], episode)
    values = _values(models["critic"], episode)
    rewards = -KL_COEF * (log_probs - _log_probs(models["reference"], episode))
    rewards[-1] += episode[-1].reward
    advantages = _gae(rewards, values)
    return {
        "episode": episode,
        "log_probs": log_probs,
        "critic_values": values,
        "advantage": advantages,
        "returns": advantages + values,
    }


def _actor_loss(actor, old):
    ratio = (_log_probs(actor, old["episode"]) - old["log_probs"]).exp()
    clipped = ratio.clamp(1 - EPS_CLIP, 1 + EPS_CLIP)
    return -torch.minimum(ratio * old["advantage"], clipped * old["advantage"]).mean()


def _critic_loss(critic, old):
    values = _values(critic, old["episode"])
    clipped = values.clamp(old["critic_values"] - VALUE_CLIP, old["critic_values"] + VALUE_CLIP)
    return torch.maximum((values - old["returns"]) ** 2, (clipped - old["returns"]) ** 2).mean()


def _step(model, optimizer, loss):
    """Return the step's loss, its gradients by name, and their norm."""
    optimizer.zero_grad()
    loss.backward()
    gradients = {
        name: parameter.grad.clone()
        for name, parameter in model.named_parameters()
        if parameter.grad is not None
    }
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    return {"loss": loss.item(), "gradients": one_tensor_per_expert(gradients), "norm": float(norm)}


@cache
def train(family, rollouts=2):
    """Return each rollout's `experience`, and the steps of the `actor` and of the `critic`."""
    models = {"actor": _load(family), "reference": _load(family), "critic": _new_critic(family)}
    optimizers = {
        role: torch.optim.AdamW(models[role].parameters(), lr, eps=ADAM_EPS, weight_decay=0)
        for role, lr in LEARNING_RATES.items()
    }
    result = {"experience": [], "actor": [], "critic": []}
    for rollout_id in range(rollouts):
        episodes = recorded_episodes(rollout_id)
        experience = {
            number: _experience(models, episode)
            for number, episode in enumerate(episodes)
            if episode[-1].status != "failed"
        }
        result["experience"].append(experience)
        advantages = torch.cat([old["advantage"] for old in experience.values()])
        for old in experience.values():
            old["advantage"] = (old["advantage"] - advantages.mean()) / advantages.std()

        for step in range(len(episodes) // EPISODES_PER_STEP):
            batch = [old for i, old in experience.items() if i // EPISODES_PER_STEP == step]
            for role, loss_of in (("critic", _critic_loss), ("actor", _actor_loss)):
                loss = torch.stack([loss_of(models[role], old) for old in batch]).mean()
                result[role].append(_step(models[role], optimizers[role], loss))
    return result
