"""BART, and the models that derive from it: Marian, mBART, Pegasus, M2M-100 and NLLB."""

# PyTorch types every attribute of an `nn.Module` as `Tensor | Module`.
# mypy: disable-error-code="arg-type, index, list-item, operator, union-attr"

import math

import torch
from torch import nn
from transformers import PreTrainedModel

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
    decoder = model.model.decoder

    def build_attention(norm: nn.Module, module: nn.Module, *projections: nn.Module) -> Attention:
        in_proj, out_proj = build_linear(weight_cache, *projections), build_linear(weight_cache, module.out_proj)
        return Attention(build_norm(norm), in_proj, out_proj, module.scaling)

    def build_block(layer: nn.Module) -> Block:
        self_attn, cross_attn = layer.self_attn, layer.encoder_attn
        return Block(
            build_attention(
                layer.self_attn_layer_norm, self_attn, self_attn.q_proj, self_attn.k_proj, self_attn.v_proj
            ),
            build_attention(layer.encoder_attn_layer_norm, cross_attn, cross_attn.q_proj),
            build_norm(layer.final_layer_norm),
            build_mlp(weight_cache, [layer.fc1], layer.activation_fn, layer.fc2),
        )

    blocks = [build_block(layer) for layer in decoder.layers]
    embed_tokens, embed_scale = build_embedding(decoder.embed_tokens), getattr(decoder, "embed_scale", 1.0)
    embedding_norm, final_norm = (
        build_norm(getattr(decoder, name, nn.Identity())) for name in ("layernorm_embedding", "layer_norm")
    )
    lm_head, logits_bias = build_linear(weight_cache, model.lm_head), getattr(model, "final_logits_bias", None)
    if logits_bias is not None and logits_bias.is_cpu and not logits_bias.any():
        logits_bias = None  # on an accelerator, a cached graph must follow later edits of it

    def embed(tokens: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        position_embeddings = _embed_positions(decoder.embed_positions, tokens, positions)
        return embedding_norm(embed_tokens(tokens) * embed_scale + position_embeddings)

    def compute_logits(x: torch.Tensor) -> torch.Tensor:
        logits = lm_head(final_norm(x))
        return logits if logits_bias is None else logits.add_(logits_bias)

    # M2M-100's `forward` extends its position table on demand.
    table = decoder.embed_positions
    max_positions = math.inf if isinstance(table, nn.Embedding) else len(table.weights) - table.padding_idx - 1
    # Only the models with a norm before each sublayer have a final norm.
    norm_first = hasattr(decoder, "layer_norm")
    return DecoderStack(
        embed, blocks, compute_logits, norm_first, encoder_mask_name="attention_mask", max_positions=max_positions
    )


def _embed_positions(module: nn.Module, tokens: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    if isinstance(module, nn.Embedding):
        return module.weight.index_select(0, positions + getattr(module, "offset", 0))
    # M2M-100's positions start after `padding_idx`, which is the position of every pad token.
    return module.weights.index_select(0, (positions + 1) * (tokens != module.padding_idx) + module.padding_idx)
