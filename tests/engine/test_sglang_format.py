"""A reply whose log-probs do not cover its tokens never becomes a sample."""

import pytest

from rocm_rl.config.errors import RunError
from rocm_rl.engine.sglang_format import parse_completion

ONE_TOKEN = [
    {"output_token_logprobs": [[-0.5, 7, None]]},
    {"log_probs_and_tokens": [[-0.5], [7]]},
]


def reply(finish, generated, log_probs):
    meta = {"finish_reason": {"type": finish}, "weight_version": "1"}
    return meta | {"completion_tokens": generated} | log_probs


@pytest.mark.parametrize("log_probs", ONE_TOKEN)
@pytest.mark.parametrize("finish", ["stop", "length", "abort"])
def test_a_missing_log_prob_is_an_error(finish, log_probs):
    assert parse_completion(reply(finish, 1, log_probs)).tokens == [7]
    with pytest.raises(RunError, match="generated 2 tokens, and sent the log-probs of only 1"):
        parse_completion(reply(finish, 2, log_probs))


def test_only_an_aborted_request_may_have_no_log_probs():
    assert parse_completion(reply("abort", 1, {})).tokens == []
    with pytest.raises(RunError, match="log-probs of only 0"):
        parse_completion(reply("length", 1, {"output_token_logprobs": []}))
