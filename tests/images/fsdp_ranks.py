"""Real FSDP ranks on samples with images: `python -m tests.images.fsdp_ranks FOLDER RANK`."""

import sys
from pathlib import Path

import numpy as np
import PIL.Image

from rocm_rl.rollout.data.image_reader import load_images
from rocm_rl.rollout.sample import Sample, mean_weights
from tests.images.vision_models import IMAGE_TOKEN, noise, template_of, user
from tests.trainer.integration import fsdp_ranks

WIDE = noise(50, 22, seed=1)
TALL = noise(16, 40, seed=2)
# Samples go to the two ranks in turn, so the second rank has no image at all.
PICTURES: list[list[PIL.Image.Image]] = [[WIDE, TALL], [], [TALL, WIDE], [], [], [], [TALL], []]
RESPONSE = [70, 71, 72, IMAGE_TOKEN, 73, 74]  # the policy has sampled an image's token


def samples_for(model):
    template = template_of(model)
    samples = []
    for index, pictures in enumerate(PICTURES):
        messages = [user("Look", *pictures[:1], " and ", *pictures[1:], "?" * (index // 4 + 1))]
        images = load_images(messages, template.images.settings, Path())
        text = template.render_prompt(messages)
        tokens, placed = template.images.place(template.encode(text), images)
        sample = Sample(tokens=tokens, images=placed, advantage=index - 2.5)
        sample.append(RESPONSE, [np.nan] * len(RESPONSE), weight_version=0)
        samples.append(sample)
    for sample, weights in zip(samples, mean_weights(samples, False), strict=True):
        sample.token_weights = weights
    return samples


def one_pass(model, flags=""):
    trainer = fsdp_ranks.build(model, f"--use-images --max-tokens-per-gpu 400 {flags}")
    samples = samples_for(model)
    batches, _ = fsdp_ranks.own_batches(trainer, samples)
    return {
        "log_probs": fsdp_ranks.log_probs_of(trainer, samples),
        "gradients": trainer.inspector.gradients(batches),
        "sent": list(fsdp_ranks.weights_of(trainer)),
        "packs": trainer.actor.packs,
    }


if __name__ == "__main__":
    fsdp_ranks.one_pass = one_pass
    fsdp_ranks.main(Path(sys.argv[1]), int(sys.argv[2]))
