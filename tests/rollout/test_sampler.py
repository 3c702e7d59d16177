"""The sampler continues aborted responses, finds stop strings, and batches a group."""

import pytest

from rocm_rl.rollout.completion import Completion
from tests.rollout.fakes import STOP, FakeEngines, generation, group_at, settings_of


class Scripted:
    def __init__(self, replies):
        self.replies, self.requests = list(replies), []

    async def generate(self, requests, affinity):
        self.requests += [
            (request.tokens[1:], request.sampling.max_new_tokens) for request in requests
        ]
        tokens, version, aborted = self.replies.pop(0)
        return [Completion(tokens, [-version] * len(tokens), False, version, aborted=aborted)]

    def require_progress(self):
        pass


def written(*replies, flags=""):
    engines = Scripted(replies)
    with generation(settings_of(f"--rollout-max-response-len 5 {flags}"), engines) as job:
        [sample] = job.run(job.finish_group(group_at(0, size=1), job.sampler.training))
    assert not engines.replies
    return sample, engines.requests


def test_it_goes_on_from_its_tokens_with_what_is_left_of_its_budget():
    sample, requests = written(([7, 8], 0, "update"), ([], -1, "unsent"), ([9, STOP], 2, None))
    assert requests == [([], 5), ([7, 8], 3), ([7, 8], 3)]
    assert (sample.status, sample.response, sample.loss_mask.tolist()) == (
        "completed",
        "7 8 9",
        [1] * 4,
    )
    assert sample.weight_versions.tolist() == (-sample.rollout_log_probs).tolist() == [0, 0, 2, 2]


@pytest.mark.parametrize(
    ("tokens", "status", "kept"),
    [([7, STOP, 9], "completed", [7, STOP]), ([*range(1, 8)], "truncated", [1, 2, 3, 4, 5])],
)
def test_an_abort_in_the_step_that_ended_it_adds_nothing(tokens, status, kept):
    """Speculative decoding writes several tokens a step. The engine cuts no aborted step."""
    sample, _ = written((tokens, 0, "update"))
    assert (sample.status, sample.response_tokens) == (status, kept)


class LimitFirstEngines(FakeEngines):
    """As SGLang 0.5.17, these report the token limit even if the last step has a stop token.

    They write four tokens a step, as with speculative decoding.
    """

    async def _complete(self, request, aborts, version):
        completion = await super()._complete(request, aborts, version)
        num_left = request.sampling.max_new_tokens - len(completion.tokens)
        if num_left >= 4:
            return completion
        tokens = completion.tokens + [9] * num_left
        return Completion(tokens, [-1.0] * len(tokens), truncated=True, weight_version=version)


@pytest.mark.parametrize("length", [62, 64])
@pytest.mark.parametrize(
    "flags",
    ["--rollout-max-response-len 64", "--rollout-max-response-len 200 --rollout-stop never"],
    ids=["response", "chunk"],
)
def test_a_stop_token_in_the_step_that_reaches_a_limit_ends_it(flags, length):
    with generation(settings_of(flags), LimitFirstEngines(lambda index: length)) as job:
        [sample] = job.run(job.finish_group(group_at(0, size=1), job.sampler.training))
    assert sample.response_tokens == [*range(1, length), STOP]
    assert sample.status == "completed"


def test_older_tokens_are_masked_on_request_but_not_for_a_mere_evaluation():
    flags = "--partial-rollout --mask-offpolicy-in-partial-rollout"
    sample, _ = written(([7], 0, "update"), ([8], 1, "evaluation"), ([STOP], 1, None), flags=flags)
    assert sample.loss_mask.tolist() == [0, 1, 1]


@pytest.mark.parametrize(
    ("stop", "length"), [("3 4", 4), ("64 65", 65), ("150", 150), ("never", 200)]
)
def test_a_stop_text_ends_it_even_across_two_requests(stop, length):
    settings = settings_of(f"--rollout-max-response-len 200 --rollout-stop '{stop}'")
    with generation(settings, FakeEngines(lambda index: 1000)) as job:
        [sample] = job.run(job.finish_group(group_at(0, size=1), job.sampler.training))
    assert sample.response_tokens == list(range(1, length + 1))
    assert sample.status == ("truncated" if stop == "never" else "completed")


class RecordingEngines(FakeEngines):
    def __init__(self):
        super().__init__(length=lambda index: 3)
        self.batches = []  # the first token of each request

    async def generate(self, requests, affinity):
        self.batches.append([request.tokens[0] for request in requests])
        return await super().generate(requests, affinity)


def test_the_single_turns_of_a_group_reach_the_engines_as_one_batch():
    engines = RecordingEngines()
    groups = [group_at(index, size=4) for index in range(3)]
    with generation(settings_of(""), engines) as job:
        finished = job.run(job.finish_groups(groups, job.sampler.training, lambda: None))
    assert engines.batches == [[1000] * 4, [1001] * 4, [1002] * 4]
    assert finished == groups
    assert all(sample.episode is None for sample in groups[0])
