"""BLIP's text decoder."""

# PyTorch types every attribute of an `nn.Module` as `Tensor | Module`.
# mypy: disable-error-code="arg-type, list-item, operator, union-attr"

from torch import nn
from transformers import PreTrainedModel

from dbs_hf.runner.models.base import (
    Attention,
    Block,
    DecoderStack,
    build_activation,
    build_linear,
    build_mlp,
    build_norm,
)
from dbs_hf.runner.ops.packed_weights import PackedWeightCache


def build_stack(model: PreTrainedModel, weight_cache: PackedWeightCache) -> DecoderStack:
    embeddings, predictions = model.bert.embeddings, model.cls.predictions

    def build_attention(module: nn.Module, *names: str) -> Attention:
        in_proj = build_linear(weight_cache, *(getattr(module.self, name) for name in names))
        out_proj = build_linear(weight_cache, module.output.dense)
        return Attention(build_norm(module.output.LayerNorm), in_proj, out_proj, module.self.attention_head_size**-0.5)

    def build_block(layer: nn.Module) -> Block:
        up, down = layer.intermediate, layer.output
        return Block(
            build_attention(layer.attention, "query", "key", "value"),
            build_attention(layer.crossattention, "query"),
            build_norm(down.LayerNorm),
            build_mlp(weight_cache, [up.dense], up.intermediate_act_fn, down.dense),
        )

    blocks = [build_block(layer) for layer in model.bert.encoder.layer]
    embedding_norm, final_norm = build_norm(embeddings.LayerNorm), build_norm(predictions.transform.LayerNorm)
    dense = build_linear(weight_cache, predictions.transform.dense)
    act = build_activation(predictions.transform.transform_act_fn)
    lm_head = build_linear(weight_cache, predictions.decoder)
    word_embeddings, position_embeddings = embeddings.word_embeddings, embeddings.position_embeddings
    return DecoderStack(
        lambda tokens, positions: embedding_norm(word_embeddings(tokens) + position_embeddings(positions)),
        blocks,
        lambda x: lm_head(final_norm(act(dense(x)))),
        norm_first=False,
        encoder_mask_name="encoder_attention_mask",
    )
