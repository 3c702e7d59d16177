"""Tiny random vision models, pictures for them, and transformers as the reference."""

import io
import json

import numpy as np
import PIL.Image
import torch
import transformers

from rocm_rl.config.settings import DataSettings, ImageSettings
from rocm_rl.engine.transformers_engine import _without_gpu_kernels, load_plain_model
from rocm_rl.models.vision.processor import ImageProcessor
from rocm_rl.rollout.data.chat import ChatTemplate
from rocm_rl.rollout.data.dataset import PromptDataset
from rocm_rl.rollout.data.image_reader import ImageReader
from rocm_rl.rollout.data.prompts import ReadOptions
from tests import tiny_models

QWEN_TOKENS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
IDEFICS_TOKENS = ["<fake_token_around_image>", "<global-img>", "<image>", "<end_of_utterance>"]
IMAGE_TOKEN = 261  # in both
QWEN_IDS = {
    "vision_start_token_id": 259,
    "vision_end_token_id": 260,
    "image_token_id": IMAGE_TOKEN,
    "video_token_id": 262,
}
QWEN_PLACEHOLDER = "<|vision_start|><|image_pad|><|vision_end|>"
# Large weights, so that a wrong position or pixel moves the log-probs.
SIZES = tiny_models.SIZES | {"initializer_range": 0.1}
MROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_interleaved": True}
TOWER = {
    "depth": 2,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_heads": 2,
    "out_hidden_size": 64,
    "patch_size": 4,
    "num_position_embeddings": 16,
    "initializer_range": 0.1,
}
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ 'PLACEHOLDER' if part.type == 'image' else part.text }}{% endfor %}{% endif %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def _save(folder, model_class, config, tokens, placeholder, files):
    torch.manual_seed(0)
    tiny_models.save(folder, model_class(config))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(tokens, special_tokens=True)
    tokenizer.chat_template = TEMPLATE.replace("PLACEHOLDER", placeholder)
    tokenizer.eos_token = "<|im_end|>"
    tokenizer.pad_token = "<|endoftext|>"
    tokenizer.save_pretrained(folder)
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return folder


def _save_qwen(folder, model_class, config):
    common = {"processor_class": "Qwen3VLProcessor", "patch_size": 4}
    size = {"shortest_edge": 64, "longest_edge": 1 << 20}
    files = {
        "preprocessor_config.json": common
        | {"image_processor_type": "Qwen2VLImageProcessor", "size": size},
        "video_preprocessor_config.json": common
        | {"video_processor_type": "Qwen3VLVideoProcessor"},
    }
    return _save(folder, model_class, config, QWEN_TOKENS, QWEN_PLACEHOLDER, files)


@_without_gpu_kernels()
def qwen3_5(folder, head_dim=32, linear_head_dim=32):
    sections = [2, 1, 1] if head_dim == 32 else [11, 11, 10]
    text = SIZES | {
        "layer_types": ["linear_attention", "full_attention"],
        "full_attention_interval": 2,
        "head_dim": head_dim,
        "linear_key_head_dim": linear_head_dim,
        "linear_value_head_dim": linear_head_dim,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "rope_parameters": MROPE | {"partial_rotary_factor": 0.25, "mrope_section": sections},
    }
    tower = TOWER | {"deepstack_visual_indexes": []}
    config = transformers.Qwen3_5Config(text_config=text, vision_config=tower, **QWEN_IDS)
    return _save_qwen(folder, transformers.Qwen3_5ForConditionalGeneration, config)


def qwen3_vl(folder):
    text = SIZES | {"rope_parameters": MROPE | {"mrope_section": [6, 5, 5]}}
    tower = TOWER | {"deepstack_visual_indexes": [0]}
    config = transformers.Qwen3VLConfig(text_config=text, vision_config=tower, **QWEN_IDS)
    return _save_qwen(folder, transformers.Qwen3VLForConditionalGeneration, config)


def idefics3(folder):
    """SmolVLM's architecture. It cuts an image into tiles, with text between them."""
    tower = {
        "num_hidden_layers": 1,
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_attention_heads": 2,
        "image_size": 16,
        "patch_size": 4,
    }
    config = transformers.Idefics3Config(
        text_config=SIZES | {"model_type": "llama"},
        vision_config=tower,
        image_token_id=IMAGE_TOKEN,
        pad_token_id=None,
        scale_factor=2,
    )
    files = {
        "preprocessor_config.json": {
            "image_processor_type": "Idefics3ImageProcessor",
            "size": {"longest_edge": 32},
            "max_image_size": {"longest_edge": 16},
        },
        "processor_config.json": {"processor_class": "Idefics3Processor", "image_seq_len": 4},
    }
    model_class = transformers.Idefics3ForConditionalGeneration
    return _save(folder, model_class, config, IDEFICS_TOKENS, "<image>", files)


def noise(width, height, seed=0):
    values = np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8)
    return PIL.Image.fromarray(values)


def file_of(pixels, image_format="png", **options):
    file = io.BytesIO()
    pixels.save(file, image_format, **options)
    return file.getvalue()


def user(*parts):
    """Return a message. A part that is no text is an image's source."""
    content = []
    for part in parts:
        is_text = isinstance(part, str)
        content.append({"type": "text", "text": part} if is_text else image(part))
    return {"role": "user", "content": content}


def image(source):
    return {"type": "image", "image": source}


def template_of(folder, **flags):
    reader = ImageReader(ImageSettings(use_images=True, **flags), ImageProcessor(folder))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return ChatTemplate(tokenizer, DataSettings(prompt_data=""), reader)


def dataset(template, path, max_tokens=1000, **reading):
    data = DataSettings(prompt_data=str(path), apply_chat_template=True)
    options = ReadOptions(images=template.images, **reading)
    return PromptDataset(path, data, template.tokenizer, max_tokens, options)


class Reference:
    """transformers' whole model, and its processor on the whole text, with none of our code."""

    def __init__(self, folder):
        self.model = load_plain_model(folder, torch.float32)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        self.is_qwen = self.model.config.model_type != "idefics3"
        if self.is_qwen:  # the whole processor cannot load without torchvision
            self.processor = transformers.Qwen2VLImageProcessorPil.from_pretrained(folder)
        else:
            self.processor = transformers.AutoProcessor.from_pretrained(folder, backend="pil")

    def prompt(self, messages):
        """Return the tokens of messages whose images are Pillow's."""
        text = self.tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=True
        )
        parts = [part for message in messages for part in message["content"]]
        pictures = [part["image"] for part in parts if part["type"] == "image"]
        if not self.is_qwen:
            return self.processor(text=[text], images=[pictures])["input_ids"][0]
        for grid in self.processor(pictures)["image_grid_thw"]:
            text = text.replace("<|image_pad|>", "\0" * (int(np.prod(grid.tolist())) // 4), 1)
        return self.tokenizer.encode(text.replace("\0", "<|image_pad|>"))

    def log_probs(self, tokens, pictures, count, inputs=None):
        """Return the log-probs of the last `count` tokens. The model reads `inputs`, if given."""
        ids = torch.tensor([(inputs or tokens)[:-1]])
        pixels = {}
        if pictures and self.is_qwen:
            pixels = dict(self.processor(pictures, return_tensors="pt"))
            pixels["mm_token_type_ids"] = (ids == IMAGE_TOKEN).long()
        elif pictures:
            pixels = self.processor.image_processor([pictures], return_tensors="pt")
        logits = self.model(ids, **pixels, use_cache=False).logits[0, -count:]
        return logits.log_softmax(-1).gather(1, torch.tensor(tokens[-count:])[:, None])[:, 0]
