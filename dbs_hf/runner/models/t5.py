"""T5, Flan-T5 and mT5."""

# PyTorch types every attribute of an `nn.Module` as `Tensor | Module`.
# mypy: disable-error-code="arg-type, attr-defined, list-item, union-attr"

import torch
from torch import nn
from transformers import PreTrainedModel

from dbs_hf.runner.decode_model import UnsupportedModelError
from dbs_hf.runner.models.base import (
    Attention,
    Block,
    DecoderStack,
    build_embedding,
    build_linear,
    build_mlp,
    build_norm,
)
from dbs_hf.runner.ops.packed_weights import PackedWeightCache


def build_stack(model: PreTrainedModel, weight_cache: PackedWeightCache) -> DecoderStack:
    decoder = model.decoder
    if decoder.embed_tokens.weight.dtype == torch.float16:
        raise UnsupportedModelError("in float16, T5 clamps its states and mixes precisions")

    def build_attention(sublayer: nn.Module, module: nn.Module, *projections: nn.Module) -> Attention:
        in_proj, out_proj = build_linear(weight_cache, *projections), build_linear(weight_cache, module.o)
        return Attention(build_norm(sublayer.layer_norm), in_proj, out_proj, module.scaling)

    def build_block(self_layer: nn.Module, cross_layer: nn.Module, mlp_layer: nn.Module) -> Block:
        self_attn, cross_attn, mlp = self_layer.SelfAttention, cross_layer.EncDecAttention, mlp_layer.DenseReluDense
        return Block(
            build_attention(self_layer, self_attn, self_attn.q, self_attn.k, self_attn.v),
            build_attention(cross_layer, cross_attn, cross_attn.q),
            build_norm(mlp_layer.layer_norm),
            build_mlp(weight_cache, [mlp.wi] if hasattr(mlp, "wi") else [mlp.wi_0, mlp.wi_1], mlp.act, mlp.wo),
        )

    # All distances beyond `max_distance` share the last bucket's bias.
    first_attention = decoder.block[0].layer[0].SelfAttention
    max_distance = first_attention.relative_attention_max_distance
    bias = first_attention.compute_bias(1, max_distance + 1, past_seen_tokens=max_distance)
    blocks = [build_block(*layer.layer) for layer in decoder.block]
    embed_tokens = build_embedding(decoder.embed_tokens)
    final_norm, lm_head = build_norm(decoder.final_layer_norm), build_linear(weight_cache, model.lm_head)
    scaled = model.config.model_type == "t5" and model.config.scale_decoder_outputs
    scale = model.model_dim**-0.5 if scaled else 1.0
    return DecoderStack(
        lambda tokens, positions: embed_tokens(tokens),
        blocks,
        lambda x: lm_head(final_norm(x).mul_(scale)),
        position_bias=bias.contiguous(),
        encoder_mask_name="attention_mask",
    )
