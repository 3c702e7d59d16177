"""Parameter counts from a model's shape."""

from rocm_rl.config.shape import Config, ModelShape, shape_of


def attention_parameters(shape: ModelShape, layer: int) -> int:
    if layer in shape.linear_layers and (net := shape.delta_net):
        keys = net.linear_num_key_heads * net.linear_key_head_dim
        values = net.linear_num_value_heads * net.linear_value_head_dim
        projections = shape.hidden * (2 * keys + 3 * values + 2 * net.linear_num_value_heads)
        convolution = (2 * keys + values) * net.linear_conv_kernel_dim
        return projections + convolution + 2 * net.linear_num_value_heads + net.linear_value_head_dim
    if mla := shape.latent:
        query = mla.q_lora_rank * (shape.hidden + 1 + shape.heads * (mla.qk_nope_head_dim + mla.qk_rope_head_dim))
        key_value = mla.kv_lora_rank * (shape.hidden + 1 + shape.heads * (mla.qk_nope_head_dim + mla.v_head_dim))
        return query + key_value + shape.hidden * (mla.qk_rope_head_dim + shape.heads * mla.v_head_dim)
    queries = shape.heads * shape.head_dim
    qkv = queries * (1 + shape.traits.output_gate) + 2 * shape.kv_heads * shape.head_dim
    return (qkv + queries) * shape.hidden + qkv * shape.qkv_bias + 2 * shape.head_dim * shape.traits.qk_norm


def expert_parameters(shape: ModelShape, layer: int) -> int:
    """A layer's routed experts, which expert parallelism splits."""
    if not (shape.experts and shape.has_experts(layer)):
        return 0
    return 3 * shape.hidden * shape.experts.moe_intermediate_size * shape.experts.n_routed_experts


def layer_parameters(shape: ModelShape, layer: int) -> int:
    """Indices past the last layer are MTP layers."""
    mlp = 3 * shape.hidden * shape.ffn
    if shape.experts and shape.has_experts(layer):
        router = shape.experts.n_routed_experts * (shape.hidden + 1)
        mlp = 3 * shape.hidden * shape.experts.shared_size + router + expert_parameters(shape, layer)
    norms = shape.hidden * (4 if shape.traits.sandwich_norms else 2)
    mtp = shape.hidden * (2 * shape.hidden + 3) if layer >= shape.layers else 0
    return attention_parameters(shape, layer) + mlp + norms + mtp


def text_parameters(shape: ModelShape, mtp: bool = False) -> int:
    layers = sum(layer_parameters(shape, layer) for layer in range(shape.layers + shape.mtp_layers * mtp))
    return layers + shape.hidden * (shape.vocab * (1 if shape.tied else 2) + 1)


def training_flops(shape: ModelShape, lengths: list[tuple[int, int]]) -> float:
    """Of the matrix products, forward and backward, for samples of these total and response lengths.

    The head sees responses only, attention is causal, and nothing that is recomputed counts.
    """
    idle = 1 - shape.experts.num_experts_per_tok / shape.experts.n_routed_experts if shape.experts else 0
    trunk = sum(layer_parameters(shape, i) - idle * expert_parameters(shape, i) for i in range(shape.layers))
    width = shape.heads * (shape.latent.v_head_dim if shape.latent else shape.head_dim)
    attention, head = width * (shape.layers - len(shape.linear_layers)), shape.hidden * shape.vocab
    return 6 * sum(length * (trunk + length * attention) + response * head for length, response in lengths)


def stored_parameters(config: Config) -> int:
    """All that the published checkpoint holds, with the parts that are never trained here."""
    shape = shape_of(config)
    total = text_parameters(shape, mtp=True)
    if shape.family == "glm4_moe_lite":  # its MTP layer stores copies of the embedding and the head
        total += shape.mtp_layers * 2 * shape.vocab * shape.hidden
    if shape.latent and (heads := config.get("index_n_heads")):  # the sparse-attention indexer
        size = config["index_head_dim"]
        indexer = shape.latent.q_lora_rank * heads * size + shape.hidden * (size + heads) + 2 * size
        total += (shape.layers + shape.mtp_layers) * indexer
    return total + (_vision_parameters(config["vision_config"]) if "vision_config" in config else 0)


def _vision_parameters(vision: Config) -> int:
    width, ffn = vision["hidden_size"], vision["intermediate_size"]
    block = 4 * width * width + 2 * width * ffn + ffn + 9 * width
    patches = width * (vision["in_channels"] * vision["temporal_patch_size"] * vision["patch_size"] ** 2 + 1)
    merged = width * vision["spatial_merge_size"] ** 2
    merger = (merged + 1) * (merged + vision["out_hidden_size"]) + 2 * width
    return vision["depth"] * block + patches + width * vision["num_position_embeddings"] + merger
