"""Translate requests and completions to and from the JSON of SGLang's /generate route."""

import base64
import math
from typing import Any

import numpy as np

from rocm_rl.config.errors import RunError
from rocm_rl.rollout.completion import Completion, Request, Sampling

# These fields of `Sampling` are not among SGLang's sampling parameters, or have another form.
NOT_SAMPLING_PARAMS = ("stop", "top_log_probs", "logit_bias")


def _sampling_params(sampling: Sampling) -> dict[str, Any]:
    fields = vars(sampling)
    params = {name: value for name, value in fields.items() if name not in NOT_SAMPLING_PARAMS}
    if sampling.logit_bias:
        params["logit_bias"] = {str(token): bias for token, bias in sampling.logit_bias}
    return params


def generate_body(requests: list[Request]) -> dict[str, Any]:
    """Return the body of one request to /generate that carries the whole batch."""
    body: dict[str, Any] = {"input_ids": [request.tokens for request in requests]}
    samplings = [request.sampling for request in requests]
    if len(set(samplings)) == 1:
        body["sampling_params"] = _sampling_params(samplings[0])
    else:
        body["sampling_params"] = [_sampling_params(sampling) for sampling in samplings]
    body["return_logprob"] = True
    if samplings[0].top_log_probs:
        body["top_logprobs_num"] = samplings[0].top_log_probs
    return body


def parse_version(label: str) -> int:
    """Return the weight version in SGLang's label, or -1 before the first weight update."""
    return int(label) if label.isdecimal() else -1


def parse_log_probs(values: list[float | None]) -> list[float]:
    """Return the log-probs with NaN in place of JSON's null."""
    return [math.nan if value is None else value for value in values]


def parse_completion(meta: dict[str, Any]) -> Completion:
    """Return the completion that a reply's `meta_info` describes."""
    if "log_probs_and_tokens" in meta:  # under --fast-engine
        log_probs, tokens = meta["log_probs_and_tokens"]
    else:
        # There are no entries if the request was aborted before its first token.
        entries = meta.get("output_token_logprobs") or []
        log_probs = [entry[0] for entry in entries]
        tokens = [entry[1] for entry in entries]

    finish_reason = meta["finish_reason"]
    abort_reason = None
    if finish_reason["type"] == "abort":
        abort_reason = finish_reason.get("message") or "no reason given"
    if tokens or not abort_reason:  # a refused request counts a token, and has no log-probs
        _require_all_tokens(len(tokens), meta["completion_tokens"])

    # SGLang's releases have different names for these two counts.
    drafts_proposed = meta.get("spec_num_proposed_drafts", meta.get("spec_draft_token_num", 0))
    drafts_accepted = meta.get("spec_num_correct_drafts", meta.get("spec_accept_token_num", 0))

    return Completion(
        tokens=list(tokens),
        log_probs=parse_log_probs(log_probs),
        truncated=finish_reason["type"] == "length",
        weight_version=parse_version(meta["weight_version"]),
        verify_passes=meta.get("spec_verify_ct", 0),
        drafts_proposed=drafts_proposed,
        drafts_accepted=drafts_accepted,
        experts=_parse_routed_experts(meta.get("routed_experts")),
        aborted=abort_reason,
        cached_tokens=meta.get("cached_tokens", 0),
        top=_parse_top_log_probs(meta.get("output_top_logprobs")),
    )


def _require_all_tokens(num_received: int, num_generated: int) -> None:
    """We read the tokens from the log-probs, so a missing log-prob would change the response."""
    if num_received < num_generated:
        raise RunError(
            f"SGLang generated {num_generated} tokens, and sent the log-probs of only "
            f"{num_received}. Use SGLang 0.5.17 or 1.0.1, or give "
            "--sglang-disable-overlap-schedule."
        )


def _parse_routed_experts(encoded: str | None) -> np.ndarray | None:
    if not encoded:
        return None
    experts = np.frombuffer(base64.b64decode(encoded), np.int32)
    return experts.astype(np.int16)


def _parse_top_log_probs(entries_by_token: list[list[Any]] | None) -> np.ndarray | None:
    """Return an array of [tokens, top k, 2], whose last axis is a log-prob and a token id."""
    if not entries_by_token:
        return None
    pairs_by_token = []
    for entries in entries_by_token:
        pairs_by_token.append([entry[:2] for entry in entries])
    return np.array(pairs_by_token)
