"""Build this rank's part of a language model, on Transformer Engine's layers or on ours."""

import os
from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.common.embeddings import RotaryEmbedding
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_mtp_block_spec_for_backend
from megatron.core.transformer.mlp import MLP
from megatron.core.transformer.transformer_block import (
    TransformerBlockSubmodules,
    get_num_layers_to_build,
)
from megatron.core.transformer.transformer_layer import get_transformer_layer_offset
from torch import Tensor

from rocm_rl.config.settings import Settings
from rocm_rl.plan.trainer_memory import CHUNK_LOGITS, chunk_logits
from rocm_rl.trainer.family import Family
from rocm_rl.trainer.microbatch import MicroBatch, Predictions
from rocm_rl.trainer.model.attention import Attention
from rocm_rl.trainer.model.config import megatron_config
from rocm_rl.trainer.model.head import candidate_log_probs, token_log_probs
from rocm_rl.trainer.model.layers import FusedMlp, OwnSpecProvider
from rocm_rl.trainer.model.rope import scaled_frequencies


class LanguageModel(GPTModel):
    """A GPTModel whose forward pass stops at the hidden states.

    `log_probs` applies the head afterwards, so no logits are computed for prompts or padding.
    """

    chunk_logits = CHUNK_LOGITS  # the most logits that the head computes at once

    def _postprocess(
        self, hidden_states: Tensor, rotary_pos_emb: Tensor | None, **unused: Any
    ) -> Any:
        return hidden_states, rotary_pos_emb

    def _head_inputs(self, hidden: Tensor, predictions: Predictions) -> tuple[Tensor, Tensor]:
        """Return the hidden states that predict a trained token, and the head's weight."""
        # Either way, the backward pass sums the gradients from the shards of the vocabulary.
        if self.config.sequence_parallel:
            hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden)
        else:
            hidden = tensor_parallel.copy_to_tensor_model_parallel_region(hidden)
        if self.share_embeddings_and_output_weights:
            weight = self.shared_embedding_or_output_weight()
        else:
            weight = self.output_layer.weight
        return hidden.flatten(0, 1).index_select(0, predictions.rows), weight

    def log_probs(
        self,
        hidden: Tensor,
        predictions: Predictions,
        temperature: Tensor | float,
        frozen_head: bool = False,
    ) -> tuple[Tensor, Tensor]:
        """Return the log-prob of each predicted token, and the entropy at its position."""
        rows, weight = self._head_inputs(hidden, predictions)
        if frozen_head:
            weight = weight.detach()
        return token_log_probs(
            rows, weight, predictions.targets, temperature, self.pg_collection.tp, self.chunk_logits
        )

    def candidate_log_probs(
        self, hidden: Tensor, predictions: Predictions, candidates: Tensor
    ) -> Tensor:
        """Return the log-probs, at temperature 1, of several tokens at each predicted position."""
        rows, weight = self._head_inputs(hidden, predictions)
        tp_group = self.pg_collection.tp
        return candidate_log_probs(rows, weight, candidates, tp_group, self.chunk_logits)

    def mtp_hidden(
        self, hidden: Tensor, rotary: Tensor | None, batch: MicroBatch, zero_first: bool
    ) -> Tensor:
        """Run the MTP layer. `zero_first` gives each sequence's first position a zero embedding.

        Megatron's own MTP forward pass would train the embedding too, and shift tokens across
        ranks.
        """
        with torch.no_grad():
            embeddings = self.embedding(batch.tokens_ahead(1), batch.positions)
            if zero_first:
                mask = (batch.positions.T > 0)[..., None]
                num_shards = len(mask) // len(embeddings)  # 1 without sequence parallelism
                shard = self.pg_collection.tp.rank() % num_shards
                embeddings = embeddings * mask.chunk(num_shards)[shard]
        layer = self.mtp.layers[0]
        return layer._proj_and_transformer_layer(
            hidden, embeddings, rotary_pos_emb=rotary, packed_seq_params=batch.packing
        )


def _spec_provider(settings: Settings) -> Any:
    """Return the object that tells Megatron which class implements each kind of module."""
    if settings.layers.transformer_impl != "transformer_engine":
        return OwnSpecProvider()
    from megatron.core.extensions.transformer_engine_spec_provider import TESpecProvider

    provider = TESpecProvider()
    if settings.layers.uses_own_attention:
        provider.core_attention = lambda: Attention
    if settings.lora.lora_rank:
        # An adapter reads its linear layer's input, which a norm fused into the layer would hide.
        provider.fuse_layernorm_and_linear = lambda: False
        provider.column_parallel_layer_norm_linear = lambda: None
    return provider


def decoder_layers(chunks: list[LanguageModel]) -> dict[int, Any]:
    """Return this rank's layers, by their index in the whole model."""
    return {layer.layer_number - 1: layer for chunk in chunks for layer in chunk.decoder.layers}


def build_model(
    settings: Settings, family: Family, trained: bool, vp_stage: int | None = None
) -> LanguageModel:
    """Return this rank's part of the model, or one virtual stage of it, with its weights unset.

    A reference model or a teacher is not `trained`.
    """
    shape = family.shape
    config = megatron_config(settings, family, trained)
    provider = _spec_provider(settings)
    # Megatron sets these variables from the flag, and fails if an image has preset them.
    for kernel in ("FLASH", "FUSED", "UNFUSED"):
        os.environ.pop(f"NVTE_{kernel}_ATTN", None)

    first_layer = get_transformer_layer_offset(config, vp_stage)
    layer_indices = range(first_layer, first_layer + get_num_layers_to_build(config, vp_stage))
    layer_specs = [family.layer_spec(index, provider, config) for index in layer_indices]
    mtp_block_spec = None
    if config.mtp_num_layers:
        mtp_layer_spec = family.layer_spec(shape.layers, provider, config)
        mtp_block_spec = get_gpt_mtp_block_spec_for_backend(
            config, mtp_layer_spec, provider, vp_stage
        )

    model = LanguageModel(
        config,
        TransformerBlockSubmodules(layer_specs, provider.layer_norm()),
        vocab_size=shape.vocab,
        max_sequence_length=shape.max_positions,
        pre_process=parallel_state.is_pipeline_first_stage(ignore_virtual=False, vp_stage=vp_stage),
        post_process=parallel_state.is_pipeline_last_stage(ignore_virtual=False, vp_stage=vp_stage),
        share_embeddings_and_output_weights=shape.tied,
        position_embedding_type="rope",
        rotary_percent=shape.rotary_percent,
        rotary_base=shape.rope_theta,
        rope_scaling=shape.rope["rope_type"] == "llama3",
        rope_scaling_factor=shape.rope.get("factor", 1.0),
        mtp_block_spec=mtp_block_spec,
        vp_stage=vp_stage,
    )
    # Each layer of latent attention has a rotary embedding of its own.
    for module in model.modules():
        if isinstance(module, RotaryEmbedding):
            module.inv_freq = scaled_frequencies(module.inv_freq, shape)
    model.chunk_logits = chunk_logits(settings, shape)
    # The spec cannot name FusedMlp: Megatron gives process groups only to classes that it knows.
    for layer in model.decoder.layers:
        if type(layer.mlp) is MLP:
            layer.mlp.__class__ = FusedMlp
    for module in model.modules():
        if isinstance(module, Attention):
            module.backend = settings.layers.attention_backend
    return model.cuda()
