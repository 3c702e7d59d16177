"""Generate a turn that follows a grammar, and train only on what the policy sampled freely.

A token that is sampled under a grammar's mask is not a sample of the policy, so the gradient of
its log-prob is not a policy gradient. Here the grammar is a part of the environment instead:

    the policy samples freely     {"answer": 7 apples
    the grammar rejects a token               ^ trained, as a sample of one token
    the engine replaces it        {"answer": 7}
                                              ^ sampled under the mask, and not trained
    the policy goes on            {"answer": 7}<|im_end|>

The text has the same distribution as if every token had been sampled under the mask. A rejected
token must be trained too. Otherwise the grammar would select the trained tokens, and any advantage
would move probability between allowed and forbidden tokens, although it cannot change the reward.
"""

from dataclasses import replace

import numpy as np

from rocm_rl.config.errors import RunError
from rocm_rl.rollout.agents.context import Context, next_turn_of
from rocm_rl.rollout.agents.endpoint import RequestRefused
from rocm_rl.rollout.agents.grammar import Grammar
from rocm_rl.rollout.completion import Sampling
from rocm_rl.rollout.sample import Sample

# Each trained rejection costs the trainer a pass over its prompt. After so many, the rest of the
# turn is masked. That selects no token by its own value, but those tokens learn nothing.
MAX_TRAINED_REJECTIONS = 4
# Whatever follows a rejected token is thrown away, so free tokens are requested in growing chunks.
FIRST_CHUNK_TOKENS = 2
CHUNK_GROWTH = 4
MASKING_BIAS = 1000.0  # on the logits


async def write_constrained(
    turn: Sample, sampling: Sampling, grammar: Grammar, context: Context, max_rejections: int
) -> list[Sample]:
    """Generate the response of a sample that has only a prompt.

    Return a sample for each rejected token that is trained. Its response is that token.
    """
    rejections: list[Sample] = []
    while turn.status == "pending":
        is_trained = len(rejections) < max_rejections
        tokens_left = sampling.max_new_tokens - turn.response_length
        run_sampling = replace(sampling, max_new_tokens=tokens_left)
        accepted, rejected = await _sample_freely(turn, run_sampling, grammar, context)

        if is_trained:
            context.ledger.add(accepted)
        else:
            accepted.loss_mask[:] = 0
        turn.extend(accepted)
        if rejected is None:
            turn.status = accepted.status
            break

        if is_trained:
            context.ledger.add(rejected)
            rejections.append(rejected)
        forced = await _sample_under_mask(turn, sampling, grammar, context)
        turn.extend(forced)
        context.episode.forced_tokens += 1
        if forced.status == "completed":
            turn.status = "completed"

    turn.response = context.decode(turn)
    context.episode.turns += 1
    return rejections


async def _sample_freely(
    turn: Sample, sampling: Sampling, grammar: Grammar, context: Context
) -> tuple[Sample, Sample | None]:
    """Sample until the turn ends or the grammar rejects a token.

    Return the accepted tokens, and the rejected one if there is one.
    """
    run = next_turn_of(turn)
    chunk_end = FIRST_CHUNK_TOKENS
    while True:
        checked = run.response_length
        limit = min(chunk_end, sampling.max_new_tokens)
        await context.write_unrecorded(run, replace(sampling, max_new_tokens=limit))

        accepted = checked + grammar.accept(run.response_tokens[checked:])
        if accepted < run.response_length:
            return _part_of(run, 0, accepted), _part_of(run, accepted, accepted + 1)
        only_chunk_ended = run.status == "truncated" and run.response_length == chunk_end
        if not only_chunk_ended:
            return run, None
        run.status = "pending"
        chunk_end *= CHUNK_GROWTH


def _part_of(run: Sample, start: int, stop: int) -> Sample:
    """Return a sample whose response is this slice of the run's, and whose prompt is all before."""
    tokens = run.prompt_tokens + run.response_tokens[:stop]
    part = Sample(tokens=tokens, images=run.images)
    for name, values in run.columns().items():
        setattr(part, name, values[start:stop])
    if run.routed_experts is not None:
        part.routed_experts = run.routed_experts[: len(tokens) - 1]
    return part


async def _sample_under_mask(
    turn: Sample, sampling: Sampling, grammar: Grammar, context: Context
) -> Sample:
    """Sample one token among those that the grammar allows, and mask it in the loss."""
    bias = _logit_bias(grammar.allowed_next())
    forced = next_turn_of(turn)
    await context.write_unrecorded(forced, replace(sampling, max_new_tokens=1, logit_bias=bias))
    if not grammar.accept(forced.response_tokens):
        raise RunError("The engine ignored `logit_bias`, so a grammar cannot be enforced.")
    forced.loss_mask[:] = 0
    return forced


def _logit_bias(allowed: np.ndarray) -> tuple[tuple[int, float], ...]:
    """Return a bias that raises the allowed tokens or lowers the others, whichever are fewer."""
    if not allowed.any():
        raise RequestRefused("The JSON schema cannot be enforced: no token can continue it.")
    if allowed.mean() <= 0.5:
        return tuple((token, MASKING_BIAS) for token in np.flatnonzero(allowed).tolist())
    return tuple((token, -MASKING_BIAS) for token in np.flatnonzero(~allowed).tolist())
