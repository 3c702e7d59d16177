"""What unsharded transformers computes for the batches of `fsdp_ranks.py`, from its own logits."""

import torch
import transformers
from safetensors.torch import load_file

from tests.trainer.integration.fsdp_ranks import samples_of


def load(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", **options
    ).eval()


def log_probs(model, sample):
    tokens = torch.tensor(sample.tokens)
    length = sample.response_length
    logits = model(tokens[None, :-1], use_cache=False).logits[0, -length:]
    values = logits.log_softmax(-1).gather(1, tokens[-length:, None])[:, 0]
    return values * torch.from_numpy(sample.loss_mask)


def backward(model, step=0):
    """Compute the policy gradient of a step's batch, and return its log-probs."""
    all_log_probs = []
    for sample in samples_of(step):
        values = log_probs(model, sample)
        (-sample.advantage * values * torch.as_tensor(sample.token_weights)).sum().backward()
        all_log_probs.append(values.detach())
    return all_log_probs


def as_saved(model, scratch):
    """Return the weights under the names that transformers saves them with."""
    model.save_pretrained(scratch)
    return {
        name: tensor.clone() for name, tensor in load_file(scratch / "model.safetensors").items()
    }


def gradients(folder, scratch, **options):
    """Return the first batch's log-probs, and its gradients under the weights' saved names."""
    model = load(folder, **options)
    all_log_probs = backward(model)
    for parameter in model.parameters():
        parameter.data = parameter.grad if parameter.grad is not None else parameter * 0
    return all_log_probs, as_saved(model, scratch)


def train(model, steps=3):
    """Train with torch's AdamW under the job's defaults, and return each gradient norm."""
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    decayed = [weight for weight in trained.values() if weight.ndim > 1]
    undecayed = [weight for weight in trained.values() if weight.ndim == 1]
    groups = [{"params": decayed}, {"params": undecayed, "weight_decay": 0}]
    optimizer = torch.optim.AdamW(groups, lr=1e-3, weight_decay=0.01)
    norms = []
    for step in range(steps):
        optimizer.zero_grad()
        backward(model, step)
        norms.append(float(torch.nn.utils.clip_grad_norm_(trained.values(), 1.0)))
        optimizer.step()
    return norms


def distance(actual, expected):
    """Return the largest relative error of a tensor. Tensors near zero count by the total norm."""
    assert actual.keys() == expected.keys()
    floor = 1e-3 * torch.stack([tensor.norm() for tensor in expected.values()]).norm()
    errors = [
        (torch.as_tensor(actual[name]) - tensor).norm() / tensor.norm().clamp(min=floor)
        for name, tensor in expected.items()
    ]
    return float(torch.stack(errors).max())


def gap(actual, expected):
    """Return the largest difference between two batches' log-probs."""
    pairs = zip(actual, expected, strict=True)
    return max(float((torch.as_tensor(ours) - theirs).abs().max()) for ours, theirs in pairs)
