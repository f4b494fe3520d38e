"""Llama, alone or as the text model of SmolVLM."""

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

#: RoPE types that depend only on the position, and not on the longest row of the batch.
_STATIC_ROPE = {"default", "linear", "llama3", "yarn"}


def build_stack(model: PreTrainedModel, weight_cache: PackedWeightCache) -> DecoderStack:
    text_model = getattr(model.model, "text_model", model.model)
    if text_model.config.model_type != "llama" or text_model.rotary_emb.rope_type not in _STATIC_ROPE:
        raise UnsupportedModelError(f"{text_model.config.model_type} with {text_model.rotary_emb.rope_type} RoPE")

    def build_block(layer: nn.Module) -> Block:
        self_attn, mlp = layer.self_attn, layer.mlp
        attention = Attention(
            build_norm(layer.input_layernorm),
            build_linear(weight_cache, self_attn.q_proj, self_attn.k_proj, self_attn.v_proj),
            build_linear(weight_cache, self_attn.o_proj),
            self_attn.scaling,
        )
        feed_forward = build_mlp(weight_cache, [mlp.gate_proj, mlp.up_proj], mlp.act_fn, mlp.down_proj)
        return Block(attention, None, build_norm(layer.post_attention_layernorm), feed_forward)

    blocks = [build_block(layer) for layer in text_model.layers[: text_model.config.num_hidden_layers]]
    embed_tokens = build_embedding(text_model.embed_tokens)
    final_norm, lm_head = build_norm(text_model.norm), build_linear(weight_cache, model.lm_head)
    return DecoderStack(
        lambda tokens, positions: embed_tokens(tokens),
        blocks,
        lambda x: lm_head(final_norm(x)),
        rotary=text_model.rotary_emb,
    )
