"""On real SGLang, a stop token ends a response even if it is the last token that was asked for."""

import asyncio
from dataclasses import replace
from types import SimpleNamespace

import pytest

from rocm_rl.rollout import sampler as sampler_module
from rocm_rl.rollout.completion import Affinity
from rocm_rl.rollout.sample import Sample
from tests.engine.loops.real_engine import running_engine

STOP = 40


@pytest.mark.slow
def test_a_response_does_not_go_on_after_a_chunk_that_ends_in_a_stop_token(tmp_path, monkeypatch):
    monkeypatch.setattr(sampler_module, "MIN_CHUNK_TOKENS", 1)
    flags = "--rollout-max-response-len 4 --rollout-stop never"
    with running_engine(flags, tmp_path) as engine:
        pool = SimpleNamespace(generate=lambda requests, affinity: engine.generate(requests))
        tokenizer = SimpleNamespace(decode=str)
        run = engine.run
        sampler = sampler_module.Sampler(run.settings, run.shape, tokenizer, (STOP,), pool)
        always_stops = replace(sampler.training, logit_bias=((STOP, 50.0),))
        sample = Sample(tokens=[10, 11])
        asyncio.run(sampler.write([sample], always_stops, Affinity()))

    assert sample.response_tokens == [STOP]
    assert sample.status == "completed"
