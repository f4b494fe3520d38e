"""The mixin that overrides `generate`, and `enable`, which adds it to a loaded model."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from transformers import GenerationMixin

from dbs_hf import compat
from dbs_hf.generation import whisper
from dbs_hf.generation.config import DBS_OPTIONS
from dbs_hf.generation.dispatch import dispatch_generate, dispatch_wrapped_generate, is_hub_name
from dbs_hf.generation.texts import get_tokenizer
from dbs_hf.graphs.cache import clear_workspaces
from dbs_hf.runner.ops.int8 import validate_quantization

#: Pickles that name `routing.route_through` also name this, as its unused argument.
_stock_generate = None


class DiverseBeamSearchMixin(GenerationMixin):
    """Makes `generate` run Diverse Beam Search when a call requests it. List it first among a class's bases.

    The class is built and loaded as before, and `generate` lists the new arguments. For a model that is loaded
    already, `enable` does the same.

    Attributes:
        dbs_tokenizer: With a tokenizer here, hypotheses are deduplicated by text.
        dbs_plain_beams: Whether standard beam search uses the shared KV cache too.
        dbs_cuda_graphs: Whether steps on a GPU are captured as CUDA graphs.
        dbs_quantization: "int8" for int8 matrix products on a CPU, or None.

    Example:
        >>> class Translator(DiverseBeamSearchMixin, MarianMTModel): ...
        >>> Translator.from_pretrained(path).generate(**inputs, diversity="auto", num_return_sequences=5)
    """

    dbs_tokenizer: Any = None
    dbs_plain_beams: bool = False
    dbs_cuda_graphs: bool = True
    dbs_quantization: str | None = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if getattr(cls, "main_input_name", None) in whisper.AUDIO_INPUT_NAMES:
            whisper.patch_asr_pipeline()

    @property
    def dbs_base_generate(self) -> Callable[..., Any]:
        """The bound `generate` that the model has without this mixin."""
        return super().generate

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        """The model's `generate`, with the arguments below. A call that uses none of them is forwarded unchanged.

        Args:
            diversity: "auto", which needs no tuning; "hamming" (the default), "ngram", "cumulative" or "embedding";
                or a `DiversityLogitsProcessor`. A number means Hamming diversity with that λ.
            diversity_penalty: The penalty weight λ, at least 0. The default is 0.5, or 1.1 for "auto".
            num_return_sequences: The number of sequences per input.
            num_beams: The beam size. Without it, "auto" uses more beams than `num_return_sequences`.
            num_beam_groups: The number of groups that share the beams. By default nearly every beam is a group.
            unique_sequences: Whether other hypotheses replace duplicates, as they do by default.
            unique_by: A function from a text to the key by which sequences must differ. It needs a tokenizer.
            rerank: "consensus", or a function (input_index, texts) → scores, where higher is better. It selects from
                all the searched hypotheses, and sorts the output. A function needs a tokenizer.
            embedding_fn: A function from texts to vectors, by which "auto" and "consensus" compare hypotheses.
            allowed_sequences: A `Trie` of the only outputs allowed, or a list with one per input.
            json_schema, regex, grammar: What every output must match: a dict or Pydantic class, a pattern, or a Lark
                grammar. A list gives one per input. They need a tokenizer and the `grammar` extra.
            required_phrases: Strings that every output contains, or one list of them per input. It needs a tokenizer.
            force_words_ids: Token id sequences that every output contains. A nested list gives alternatives.
            hotwords, hotword_bias: Strings to favour, or one list of them per input, and the bonus per token.
            group_schedule: "lockstep" (the default) or "staggered". Both give the same output.
            output_trace: Whether to record the search for `draw_tree`. It needs `return_dict_in_generate=True`.
            output_token_logprobs: Whether to return the model's log-probability of each generated token, before any
                logits processor. It needs `return_dict_in_generate=True`.

        Returns:
            Token ids [batch_size × num_return_sequences, seq_len], with each input's best sequence first. With
            `return_dict_in_generate=True`, an output that also has `sequences_scores` and `group_ids`.

        Example:
            >>> sequences = model.generate(**inputs, diversity="auto", num_return_sequences=5, max_new_tokens=40)
            >>> tokenizer.batch_decode(sequences, skip_special_tokens=True)
        """
        return dispatch_generate(self, args, kwargs)

    def load_custom_generate(self, pretrained_model_name_or_path: Any = None, *args: Any, **kwargs: Any) -> Any:
        """As in Transformers, except that the Hub's group beam search maps to this package, with no download."""
        if not is_hub_name(pretrained_model_name_or_path):
            return super().load_custom_generate(pretrained_model_name_or_path, *args, **kwargs)
        hub_kwargs = {"custom_generate": pretrained_model_name_or_path}
        return lambda model, **call_kwargs: dispatch_generate(model, (), call_kwargs | hub_kwargs)


def enable[Model](
    model: Model,
    tokenizer: Any = None,
    plain_beams: bool = False,
    *,
    cuda_graphs: bool = True,
    quantization: str | None = None,
) -> Model:
    """Add Diverse Beam Search to `model`, in place, and return it. `help(model.generate)` then lists the options.

    Args:
        model: A model that can generate, perhaps wrapped, as by PEFT or `torch.compile`; or a pipeline.
        tokenizer: A tokenizer or processor, for deduplication by text, `unique_by` and `stop_strings`. The model keeps
            it, also in copies and pickles. A pipeline's tokenizer is the default.
        plain_beams: Whether standard beam search uses the shared KV cache too, which is faster with the same results.
            Enabling a model again resets this, and keeps the tokenizer unless another is given.
        cuda_graphs: Whether steps on a GPU are captured as CUDA graphs, which later calls replay. False also frees
            the graphs that the model has cached.
        quantization: "int8" runs the linear layers in `generate` in int8, on a CPU only. It is faster, and changes the
            scores slightly. The model's weights stay as they are. Enabling a model again resets this.

    Example:
        >>> model = enable(AutoModelForSeq2SeqLM.from_pretrained(name), AutoTokenizer.from_pretrained(name))
        >>> model.generate(**inputs, diversity="auto", num_return_sequences=5)
    """
    root_module: Any = model
    if not isinstance(model, torch.nn.Module) and hasattr(model, "model"):  # a pipeline
        root_module = model.model
        tokenizer = getattr(model, "tokenizer", None) if tokenizer is None else tokenizer
    modules = root_module.modules() if isinstance(root_module, torch.nn.Module) else ()
    generators: list[Any] = [module for module in modules if isinstance(module, GenerationMixin)]
    if not generators:
        raise TypeError(
            f"{type(root_module).__name__} is not a Transformers model that can generate. Load one with a head, "
            "such as AutoModelForCausalLM or AutoModelForSeq2SeqLM."
        )
    for name, value in ("plain_beams", plain_beams), ("cuda_graphs", cuda_graphs):
        if not isinstance(value, bool):
            raise TypeError(f"`{name}` must be True or False, but is {value!r}")
    validate_quantization(quantization, (weight.device for weight in root_module.parameters()))
    attributes = {"dbs_plain_beams": plain_beams, "dbs_cuda_graphs": cuda_graphs, "dbs_quantization": quantization}
    if tokenizer is not None:
        attributes["dbs_tokenizer"] = get_tokenizer(tokenizer)

    for module in generators:
        compat.keep_custom_fields(module, DBS_OPTIONS)
        if not isinstance(module, DiverseBeamSearchMixin):
            module.__class__ = _create_enabled_class(module.__class__)
            if "generate" in vars(module):  # a third-party wrapper, which shadows the mixin's
                module.generate = functools.partial(dispatch_wrapped_generate, module, module.generate)
        vars(module).update(attributes)
        if not cuda_graphs:
            clear_workspaces(module)
    return model


@functools.cache
def _create_enabled_class(base: type) -> type:
    """Subclass `base` with the mixin, under the same names, since HF saves and loads a model by them."""

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        return _new_enabled, (base,), self.__getstate__()

    names = {name: getattr(base, name) for name in ("__module__", "__qualname__", "__doc__")}
    return type(base.__name__, (DiverseBeamSearchMixin, base), names | {"__reduce_ex__": reduce})


def _new_enabled(base: type) -> Any:
    """Pickles of enabled models refer to this function by name, so it must stay here."""
    return object.__new__(_create_enabled_class(base))
