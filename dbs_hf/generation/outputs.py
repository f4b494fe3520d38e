"""The return values of `generate`."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel
from transformers.generation import GenerateBeamDecoderOnlyOutput, GenerateBeamEncoderDecoderOutput

from dbs_hf.errors import UsageError
from dbs_hf.generation.layout import HFBeamLayout
from dbs_hf.runner import ModelInputs
from dbs_hf.search import BACKFILL_GROUP_ID, DecodeBatch, SearchConfig, SearchOutput, Trace


class _SearchMetadata:
    """Attributes, not dataclass fields: code that iterates over an output's fields expects tensors."""

    decoder: str
    schedule: str
    traces: list[Trace] | None


@dataclass
class DiverseDecoderOnlyOutput(GenerateBeamDecoderOnlyOutput, _SearchMetadata):
    """The output of a decoder-only model's `generate` with `return_dict_in_generate=True`.

    It has the fields of HF's beam search output, but no KV cache. Each input has `num_return_sequences` sequences,
    best first.

    Args:
        sequences: Token ids [num_sequences, seq_len]: the prompt, then the generated tokens, then padding.
        sequences_scores: [num_sequences], the log-probability / length ** `length_penalty`, with no diversity
            penalty. If an input has too few hypotheses, the rest are padding, scored −inf.
        group_ids: [num_sequences], the group of each sequence. −1 marks one that replaces a duplicate, and padding.
        beam_indices: [num_sequences, num_steps], each token's row in `scores` and `logits`, and −1 after the end.
        rerank_scores: With `rerank`, [num_sequences]: the score by which each input's sequences are sorted instead.
        token_logprobs: With `output_token_logprobs=True`, [num_sequences, num_steps]: the model's log-probability of
            each generated token, before any logits processor, and 0 after the end.

    Attributes:
        decoder: The model runner: "shared" (shared KV cache) or "general" (HF's cache).
        schedule: The schedule that ran: "lockstep" or "staggered".
        traces: With `output_trace=True`, each input's trace of the search, for `draw_tree`.

    Example:
        >>> out = model.generate(**inputs, diversity="auto", num_return_sequences=5, return_dict_in_generate=True)
        >>> replies = out.sequences[out.sequences_scores.isfinite(), inputs.input_ids.shape[1] :]
    """

    group_ids: torch.Tensor | None = None
    rerank_scores: torch.Tensor | None = None
    token_logprobs: torch.Tensor | None = None


@dataclass
class DiverseEncoderDecoderOutput(GenerateBeamEncoderDecoderOutput, _SearchMetadata):
    """The output of an encoder-decoder model's `generate` with `return_dict_in_generate=True`.

    `DiverseDecoderOnlyOutput` describes the fields and attributes. Here the prompt is the decoder's start token.

    Example:
        >>> out = model.generate(**inputs, diversity="auto", num_return_sequences=5, return_dict_in_generate=True)
        >>> tokenizer.batch_decode(out.sequences[out.sequences_scores.isfinite()], skip_special_tokens=True)
    """

    group_ids: torch.Tensor | None = None
    rerank_scores: torch.Tensor | None = None
    token_logprobs: torch.Tensor | None = None


class StepOutputCollector:
    """Collects the requested per-step outputs in HF's layout, which `beam_indices` indexes."""

    def __init__(self, config: GenerationConfig, model_config: PreTrainedConfig, layout: HFBeamLayout) -> None:
        is_encoder_decoder = model_config.is_encoder_decoder
        prefix = "decoder_" if is_encoder_decoder else ""
        requested = {
            "scores": config.output_scores,
            "logits": config.output_logits,
            f"{prefix}attentions": config.output_attentions,
            "cross_attentions": config.output_attentions and is_encoder_decoder,
            f"{prefix}hidden_states": config.output_hidden_states,
        }
        names = [name for name in requested if requested[name] and config.return_dict_in_generate]
        self.fields: dict[str, tuple[Any, ...]] = dict.fromkeys(names, ())
        self._layout = layout
        #: Gemma 3n stacks its residual streams before the batch axis: [num_streams, num_rows, seq_len, hidden_size].
        self._has_stacked_streams = hasattr(model_config.get_text_config(decoder=True), "altup_num_inputs")

    def add_tensor(self, batch: DecodeBatch, name: str, tensor: torch.Tensor) -> None:
        if name in self.fields:
            self.fields[name] += (tensor[self._layout.map_rows(batch.batch_indices)[0]].float(),)

    def add_model_outputs(self, batch: DecodeBatch, outputs: Any) -> None:
        """Add attentions and hidden states. Only `HFCacheRunner` has them, and its sequence ids are row indices."""
        for name in self.fields.keys() - {"scores", "logits"}:
            rows = batch.sequence_ids[self._layout.map_rows(batch.batch_indices)[0]].tolist()
            layers = outputs.get(name)
            select_rows = partial(self._select_rows, name, rows, len(outputs.logits))
            self.fields[name] += (layers and tuple(layer if layer is None else select_rows(layer) for layer in layers),)

    def _select_rows(self, name: str, rows: list[int], row_count: int, tensor: torch.Tensor) -> torch.Tensor:
        axis = int(self._has_stacked_streams and name == "hidden_states" and tensor.ndim == 4)
        if tensor.shape[axis] != row_count:
            raise UsageError(
                f"The model's `{name}` have the shape {list(tensor.shape)}, whose axis {axis} is not its {row_count} "
                "rows, so they cannot be returned with beam groups"
            )
        return tensor[:, rows] if axis else tensor[rows]


def build_tensors(result: SearchOutput, layout: HFBeamLayout, config: SearchConfig) -> dict[str, Any]:
    """Return `num_return_sequences` rows per input. Rows beyond its n-best list are padding, scored −inf."""
    batch_indices = np.arange(layout.batch_size).repeat([len(nbest) for nbest in result.results])
    source_rows, output_rows = layout.map_rows(batch_indices, config.num_return_sequences)
    hypotheses = [hypothesis for nbest in result.results for hypothesis in nbest]

    def pad_rows(values: Any, fill_value: float, dtype: type) -> np.ndarray:
        array = np.full((len(source_rows), *np.shape(values)[1:]), fill_value, dtype)
        array[output_rows] = values
        return array

    is_padding, pad_id = result.tokens < 0, layout.pad_token_id
    sequences = layout.prepend_prompts(pad_rows(np.where(is_padding, pad_id, result.tokens), pad_id, np.int64))
    beam_indices = np.where(is_padding, -1, result.beam_indices + config.num_beams * batch_indices[:, None])
    arrays = {
        "sequences_scores": pad_rows([hypothesis.score for hypothesis in hypotheses], -np.inf, np.float32),
        "beam_indices": pad_rows(beam_indices, -1, np.int32 if config.plain_beams else np.int64),
        "group_ids": pad_rows([hypothesis.group for hypothesis in hypotheses], BACKFILL_GROUP_ID, np.int64),
    }
    if result.rerank_scores is not None:
        arrays["rerank_scores"] = pad_rows(result.rerank_scores, -np.inf, np.float32)
    if result.token_logprobs is not None:
        arrays["token_logprobs"] = pad_rows(result.token_logprobs, 0, np.float32)
    return {"sequences": sequences} | {name: torch.from_numpy(a).to(sequences.device) for name, a in arrays.items()}


def build_output(
    fields: dict[str, Any], model: PreTrainedModel, inputs: ModelInputs, config: GenerationConfig, plain_beams: bool
) -> DiverseDecoderOnlyOutput | DiverseEncoderDecoderOutput:
    if plain_beams:  # as in HF's output
        fields |= {"group_ids": None, "sequences_scores": fields["sequences_scores"] if config.output_scores else None}
    if not model.config.is_encoder_decoder:
        return DiverseDecoderOnlyOutput(**fields)
    for name in ("attentions", "hidden_states"):
        if getattr(config, f"output_{name}"):
            fields[f"encoder_{name}"] = inputs.model_kwargs["encoder_outputs"].get(name)
    return DiverseEncoderDecoderOutput(**fields)
