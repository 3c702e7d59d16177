"""Read a model's `config.json` into a `ModelShape`."""

import json
import re
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, NonNegativeInt, PositiveInt, ValidationError

from rocm_rl.config.errors import UsageError
from rocm_rl.models.config_keys import SYNONYMS, with_common_keys
from rocm_rl.models.families import FAMILIES
from rocm_rl.models.known_types import class_name_of, with_defaults
from rocm_rl.models.parts import FamilySpec
from rocm_rl.models.unsupported import unsupported_settings
from rocm_rl.models.vision.sizes import TowerShape, tower_shape_of
from rocm_rl.models.weight_files import HEAD, has_separate_head

Config = dict[str, Any]  # the content of a `config.json`
YARN_KEYS = ("beta_fast", "beta_slow", "mscale", "mscale_all_dim")  # besides the factor and length


class _Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, protected_namespaces=())


class DeltaNet(_Frozen):
    """The sizes of GatedDeltaNet, under their keys in `config.json`."""

    linear_conv_kernel_dim: PositiveInt
    linear_key_head_dim: PositiveInt
    linear_value_head_dim: PositiveInt
    linear_num_key_heads: PositiveInt
    linear_num_value_heads: PositiveInt

    @property
    def key_width(self) -> int:
        return self.linear_num_key_heads * self.linear_key_head_dim

    @property
    def value_width(self) -> int:
        return self.linear_num_value_heads * self.linear_value_head_dim


class Latent(_Frozen):
    """The sizes of latent attention, under their keys in `config.json`."""

    q_lora_rank: PositiveInt
    kv_lora_rank: PositiveInt
    qk_nope_head_dim: PositiveInt
    qk_rope_head_dim: PositiveInt
    v_head_dim: PositiveInt


class Experts(_Frozen):
    """The sizes of a mixture of experts, under their keys in `config.json`."""

    n_routed_experts: PositiveInt
    n_shared_experts: NonNegativeInt
    num_experts_per_tok: PositiveInt
    moe_intermediate_size: PositiveInt
    routed_scaling_factor: float = 1.0
    first_k_dense_replace: NonNegativeInt = 1
    interleave_moe_layer_step: PositiveInt = 1
    # A token's experts come from its best `topk_group` of `n_group` equal groups.
    n_group: NonNegativeInt = 1
    topk_group: NonNegativeInt = 1

    @property
    def is_group_limited(self) -> bool:
        return self.topk_group < self.n_group

    @property
    def shared_size(self) -> int:
        """The width of the shared experts together."""
        return self.n_shared_experts * self.moe_intermediate_size


class ModelShape(_Frozen):
    """The sizes and features of a text model. `ModelBlocks(shape)` gives its layers.

    The fields are keys of `plan.json`, and facts that the fault catalogue tests.
    """

    family: str
    traits: FamilySpec
    nested: bool  # the text model sits beside a vision tower
    layers: PositiveInt
    hidden: PositiveInt
    ffn: PositiveInt
    heads: PositiveInt
    kv_heads: PositiveInt
    head_dim: PositiveInt
    vocab: PositiveInt
    max_positions: PositiveInt
    norm_eps: float
    rope_theta: float
    rope: dict[str, Any]  # rope_type and its parameters
    rotary_percent: float
    tied: bool  # the output head is the embedding
    fp8: bool  # the weights are block-quantised
    qkv_bias: bool
    mtp_layers: NonNegativeInt
    linear_layers: tuple[int, ...]  # the layers that have GatedDeltaNet in place of attention
    delta_net: DeltaNet | None
    latent: Latent | None
    experts: Experts | None
    unsupported: tuple[str, ...]  # settings that the trainer would silently get wrong
    tower: TowerShape | None = None

    def __hash__(self) -> int:
        """Hash a few fields, since `rope` has no hash. The planner caches sums by shape."""
        return hash((self.family, self.layers, self.hidden))

    def has_experts(self, layer: int) -> bool:
        if not self.experts or layer < self.experts.first_k_dense_replace:
            return False
        return (layer + 1) % self.experts.interleave_moe_layer_step == 0

    @property
    def trunk(self) -> str:
        """The start of the published names of the text model's tensors."""
        return "model.language_model." if self.nested else "model."

    @property
    def mtp_prefix(self) -> str:
        """The start of the published names of the MTP layer's tensors."""
        if not self.traits.mtp:
            return "mtp."
        return self.traits.mtp.prefix.format(layers=self.layers)

    def copies(self) -> dict[str, str]:
        """Map the name of each stored tensor that repeats another one to the original's name."""
        embedding = f"{self.trunk}embed_tokens.weight"
        originals = {}
        if self.tied:
            originals[HEAD] = embedding
        if self.traits.mtp and self.traits.mtp.copies_tables:
            originals[f"{self.mtp_prefix}embed_tokens.weight"] = embedding
            originals[f"{self.mtp_prefix}shared_head.head.weight"] = HEAD
        return originals


def text_config(config: Config) -> Config:
    """Return the part of a config that describes the text model. It is not a copy."""
    return config.get("text_config") or config


def shape_of(config: Config) -> ModelShape:
    """Return the model's shape, or raise a `UsageError` that says what is wrong with the config."""
    try:
        return _shape_of_json(json.dumps(config))
    except KeyError as error:
        problem = f"lacks {error}"
    except ValidationError as error:
        first = error.errors()[0]
        problem = f"has a bad {first['loc'][0]}: {first['msg'].lower()}"
    except (TypeError, AttributeError, ZeroDivisionError, IndexError) as error:
        problem = f"has a value of the wrong kind: {error}"
    raise UsageError(f"The model's config.json {problem}.")


@lru_cache(maxsize=32)
def _shape_of_json(text: str) -> ModelShape:
    """Parse a config only once. The layout search asks for its shape thousands of times."""
    config = json.loads(text)
    try:
        return _parse_shape(config)
    except KeyError:
        model_type = config["model_type"]
        if model_type.removesuffix("_text") in FAMILIES or not class_name_of(model_type):
            raise
    # Some publishers leave out the sizes that are transformers' defaults.
    complete = with_defaults(config)
    stated = text_config(complete)
    if not {"num_attention_heads", *SYNONYMS["num_attention_heads"]} & stated.keys():
        stated["num_attention_heads"] = 1  # a recurrent model may have none
    return _parse_shape(complete)


def _parse_shape(config: Config) -> ModelShape:
    family = config["model_type"].removesuffix("_text")
    text = with_common_keys(config, family)
    traits = FAMILIES.get(family, FamilySpec(architecture=""))
    if "use_qk_norm" in text:
        traits = traits.model_copy(update={"qk_norm": bool(text["use_qk_norm"])})

    # transformers 5 nests the RoPE settings. Older files have them at the top, beside
    # rope_scaling. A rope_scaling that someone added to a newer file replaces the nested settings.
    nested_rope = text.get("rope_scaling") or text.get("rope_parameters") or {}
    with_rope = text | nested_rope

    delta_net = DeltaNet.model_validate(text) if "linear_num_key_heads" in text else None
    layers = range(text["num_hidden_layers"])
    layer_types = text.get("layer_types") or _default_layer_types(text)
    heads = text["num_attention_heads"]
    quantization = config.get("quantization_config") or {}
    return ModelShape(
        family=family,
        traits=traits,
        nested="text_config" in config,
        layers=len(layers),
        hidden=text["hidden_size"],
        ffn=text["intermediate_size"],
        heads=heads,
        kv_heads=text.get("num_key_value_heads") or heads,
        head_dim=text.get("head_dim") or text["hidden_size"] // heads,
        vocab=text["vocab_size"],
        max_positions=text["max_position_embeddings"],
        norm_eps=text["rms_norm_eps"],
        rope_theta=with_rope.get("rope_theta", 10000),
        rope=_rope_scaling(with_rope),
        rotary_percent=with_rope.get("partial_rotary_factor", traits.rotary_percent),
        tied=config.get("tie_word_embeddings", text.get("tie_word_embeddings", False)),
        fp8="fp8" in str(quantization.get("quant_method")),
        qkv_bias=text.get("attention_bias", traits.qkv_bias),
        mtp_layers=text.get("num_nextn_predict_layers") or text.get("mtp_num_hidden_layers") or 0,
        linear_layers=_linear_layers(layers, layer_types) if delta_net else (),
        delta_net=delta_net,
        latent=Latent.model_validate(text) if "kv_lora_rank" in text else None,
        experts=Experts.model_validate(text) if "n_routed_experts" in text else None,
        unsupported=unsupported_settings(family, traits, with_rope),
        tower=tower_shape_of(config),
    )


def _rope_scaling(settings: Config) -> dict[str, Any]:
    rope = {"rope_type": settings.get("rope_type") or settings.get("type") or "default"}
    for key, value in settings.items():
        if "factor" in key or key.startswith("original_") or key in YARN_KEYS:
            rope[key] = value
    if rope["rope_type"] == "yarn":
        rope.setdefault("original_max_position_embeddings", settings["max_position_embeddings"])
    return rope


def _default_layer_types(text: Config) -> list[str]:
    """Return the layer types of a model with GatedDeltaNet whose config does not list them."""
    interval = text.get("full_attention_interval", 4)
    numbers = range(1, text["num_hidden_layers"] + 1)
    return ["linear_attention" if number % interval else "full_attention" for number in numbers]


def _linear_layers(layers: range, layer_types: list[str]) -> tuple[int, ...]:
    return tuple(index for index in layers if layer_types[index] == "linear_attention")


def is_hub_id(model: str) -> bool:
    if Path(model).exists():
        return False
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", model))


def shipped_shapes() -> dict[str, Path]:
    """Return the configs that ship with the package, by hub id."""
    folder = Path(__file__).with_name("shapes")
    paths = {path.stem.replace("--", "/"): path for path in folder.glob("*.json")}
    paths["zai-org/GLM-5-FP8"] = paths["zai-org/GLM-5.1-FP8"]
    return paths


def is_mxfp4(config: Config) -> bool:
    """Say whether the model's experts are stored in MXFP4. A job runs them dequantised."""
    return (config.get("quantization_config") or {}).get("quant_method") == "mxfp4"


def with_tied_head(config: Config, tied: bool) -> Config:
    """Return a copy of the config that says whether the output head is the embedding."""
    setting = {"tie_word_embeddings": tied}
    changed: Config = config | setting
    if config.get("text_config"):
        changed["text_config"] = config["text_config"] | setting
    return changed


def config_for_sglang(config: Config) -> Config:
    """Add the keys that SGLang needs, and that transformers does not save."""
    text = text_config(config)
    needed = {}
    layer_types = text.get("layer_types") or []
    if "linear_attention" in layer_types and "full_attention" in layer_types:
        needed["full_attention_interval"] = layer_types.index("full_attention") + 1
    if "hidden_activation" in text:
        needed["hidden_act"] = text["hidden_activation"]
    rope_by_layer_type = text.get("rope_parameters") or {}
    if isinstance(rope_by_layer_type.get("full_attention"), dict):
        needed["rope_theta"] = rope_by_layer_type["full_attention"].get("rope_theta")
    if needed.keys() <= text.keys():
        return config
    text = text | {key: value for key, value in needed.items() if key not in text}
    if config.get("text_config"):
        return config | {"text_config": text}
    return text


def _config_path(model: str) -> Path:
    if not is_hub_id(model):
        return Path(model) / "config.json"
    if model in shipped_shapes():
        return shipped_shapes()[model]
    from rocm_rl.config.hub import fetch_file

    return fetch_file(f"hf://{model}/config.json")


def read_config(model: str) -> Config:
    """Return the config of a folder or a hub id. Those that ship with the package need no network.

    As in transformers, a stored head that differs from the embedding overrules a config that ties
    the two.
    """
    path = _config_path(model)
    config = read_json_object(path)
    text = text_config(config)
    text_is_tied = isinstance(text, dict) and text.get("tie_word_embeddings")
    is_tied = config.get("tie_word_embeddings", text_is_tied)
    # A damaged weight file is reported by the code that needs the weights.
    with suppress(UsageError):
        if is_tied and has_separate_head(path.parent):
            return with_tied_head(config, tied=False)
    return config


def read_json_object(path: Path) -> Config:
    """Return the content of one of a model's JSON files."""
    try:
        content = json.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise UsageError(
            f"Cannot read {path}: {error.strerror}. A model is a folder or a hub id."
        ) from None
    except ValueError as error:
        raise UsageError(f"{path} is not JSON: {error}.") from None
    if not isinstance(content, dict):
        raise UsageError(f"{path} does not hold a JSON object.")
    return content
