"""Both engines give the log-probs of transformers' whole model, token for token."""

import asyncio
import importlib.metadata
import os
import signal
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import PIL.Image
import pytest

from rocm_rl.config.settings import ImageSettings
from rocm_rl.engine.sglang import SglangEngine
from rocm_rl.engine.transformers_engine import TransformersEngine
from rocm_rl.rollout.completion import Request, Sampling
from rocm_rl.rollout.data.image_reader import load_images
from tests import jobs
from tests.images.vision_models import IMAGE_TOKEN, Reference, noise, template_of, user

SAMPLING = Sampling(
    max_new_tokens=6, temperature=1.0, top_p=1.0, top_k=-1, stop_token_ids=(IMAGE_TOKEN, 262)
)
WIDE = noise(50, 22, seed=1)  # no side is a multiple of a patch, so the processor resizes
TALL = noise(16, 40, seed=2)


class Comparison:
    def __init__(self, engine, folder):
        self.engine = engine
        self.template = template_of(folder)
        self.reference = Reference(folder)
        self.loop = asyncio.new_event_loop()

    def request(self, pictures, more_tokens=()):
        messages = [user("Look", *pictures[:1], " and ", *pictures[1:], "?")]
        reader = self.template.images
        images = load_images(messages, reader.settings, Path())
        text = self.template.render_prompt(messages)
        tokens, placed = reader.place(self.template.encode(text), images)
        if pictures:
            assert tokens == self.reference.prompt(messages)
        return Request([*tokens, *more_tokens], SAMPLING, placed)

    def generate(self, requests):
        return self.loop.run_until_complete(self.engine.generate(requests))

    def gap(self, request, completion, pictures, prompt=None):
        tokens = request.tokens + completion.tokens
        inputs = (prompt or request.tokens) + completion.tokens
        expected = self.reference.log_probs(tokens, pictures, len(completion.tokens), inputs)
        return float(np.abs(expected.detach().numpy() - completion.log_probs).max())

    def largest_gap(self, *batch):
        requests = [self.request(pictures) for pictures in batch]
        return max(map(self.gap, requests, self.generate(requests), batch))

    def check(self):
        gap = self.largest_gap([WIDE, TALL], [WIDE, TALL])
        print(f"two images: {gap:.1e}")
        assert gap < 1e-4
        # The same tokens with other images. A cache would answer with those of the last request.
        assert self.largest_gap([noise(50, 22, seed=3), TALL]) < 1e-4
        # Text, after a prompt that has moved M-RoPE's positions.
        assert self.largest_gap([], [TALL], []) < 1e-4
        # The same patches in two grids.
        blank = PIL.Image.new("RGB", (48, 16), "red")
        assert self.largest_gap([blank], [blank.rotate(90, expand=True)]) < 1e-4

        request = self.request([WIDE, TALL])
        [completion] = self.generate([request])
        swapped = self.gap(request, completion, [TALL, WIDE], self.request([TALL, WIDE]).tokens)
        print(f"swapped: {swapped:.1e}")
        assert swapped > 0.01

        # A lone byte changes if it is decoded and tokenised again. The model has also sampled an
        # image's token, and reads token 0 in its place.
        [lone_byte] = self.template.tokenizer.convert_tokens_to_ids(["ä"])
        request = self.request([WIDE], more_tokens=[lone_byte, IMAGE_TOKEN, 70])
        [completion] = self.generate([request])
        assert self.gap(request, completion, [WIDE], [*request.tokens[:-2], 0, 70]) < 1e-4


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_vl", "idefics3"])
def test_the_transformers_engine(family, model_folder):
    folder = model_folder(family)
    engine = TransformersEngine(folder, "fp32", 0, "cpu", images=ImageSettings(use_images=True))
    Comparison(engine, folder).check()


@contextmanager
def running_sglang(folder, scratch):
    installed = {"sglang": importlib.metadata.version("sglang")}
    run = jobs.plan("--use-images --full", model=folder, stack=installed).runs[0]
    with pytest.MonkeyPatch.context() as patch:
        for name, value in (run.env | run.engine.env[0]).items():
            patch.setenv(name, value)
        engine = SglangEngine(run, folder, seed=0, scratch=scratch)
    try:
        yield engine
    finally:
        os.killpg(engine.server.process.pid, signal.SIGKILL)  # it leads its own process group


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_vl"])
def test_sglang(family, model_folder, tmp_path):
    folder = model_folder(family)
    with running_sglang(folder, tmp_path) as engine:
        Comparison(engine, folder).check()


@pytest.mark.slow
class TestWhileSglangReadsTheImagesOfABatch:
    """SGLang sends each request to its scheduler before it reads the next one's images."""

    GROUP_SIZE = 64

    @pytest.fixture(scope="class")
    def comparison(self, model_folder, tmp_path_factory):
        folder = model_folder("qwen3_vl")
        with running_sglang(folder, tmp_path_factory.mktemp("engine")) as engine:
            comparison = Comparison(engine, folder)
            comparison.largest_gap([WIDE, TALL])  # a server's first request is slow
            yield comparison

    def test_the_first_response_may_end(self, comparison):
        request = comparison.request([WIDE, TALL])
        request = replace(request, sampling=replace(SAMPLING, max_new_tokens=1))
        for completion in comparison.generate([request] * self.GROUP_SIZE):
            assert len(completion.tokens) == 1
            assert comparison.gap(request, completion, [WIDE, TALL]) < 1e-4

    def test_an_abort_may_arrive(self, comparison):
        engine = comparison.engine
        request = comparison.request([WIDE, TALL])

        async def abort_as_the_pool_does():
            generation = asyncio.ensure_future(engine.generate([request] * self.GROUP_SIZE))
            while not generation.done():
                await asyncio.to_thread(engine.abort)
                await asyncio.sleep(0.005)
            return await generation

        completions = comparison.loop.run_until_complete(abort_as_the_pool_does())
        assert any(completion.aborted for completion in completions)
        for completion in completions:
            if completion.tokens:
                assert comparison.gap(request, completion, [WIDE, TALL]) < 1e-4
