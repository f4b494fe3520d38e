"""GPT-2, alone or as the decoder of an image captioner."""

# PyTorch types every attribute of an `nn.Module` as `Tensor | Module`.
# mypy: disable-error-code="arg-type, list-item, union-attr"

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
    decoder = model.decoder if model.config.is_encoder_decoder else model
    if decoder.config.model_type != "gpt2":
        raise UnsupportedModelError(f"the decoder is {decoder.config.model_type}")

    def build_attention(norm: nn.Module, module: nn.Module, projection: nn.Module) -> Attention:
        in_proj, out_proj = build_linear(weight_cache, projection), build_linear(weight_cache, module.c_proj)
        return Attention(build_norm(norm), in_proj, out_proj, module.scaling)

    def build_block(layer: nn.Module) -> Block:
        cross_attn, mlp = getattr(layer, "crossattention", None), layer.mlp
        return Block(
            build_attention(layer.ln_1, layer.attn, layer.attn.c_attn),
            cross_attn and build_attention(layer.ln_cross_attn, cross_attn, cross_attn.q_attn),
            build_norm(layer.ln_2),
            build_mlp(weight_cache, [mlp.c_fc], mlp.act, mlp.c_proj),
        )

    transformer = decoder.transformer
    blocks = [build_block(layer) for layer in transformer.h]
    embed_tokens, embed_positions = build_embedding(transformer.wte), build_embedding(transformer.wpe)
    final_norm, lm_head = build_norm(transformer.ln_f), build_linear(weight_cache, decoder.lm_head)
    return DecoderStack(
        lambda tokens, positions: embed_tokens(tokens) + embed_positions(positions),
        blocks,
        lambda x: lm_head(final_norm(x)),
        encoder_mask_name=None if model.config.is_encoder_decoder else "encoder_attention_mask",
    )
