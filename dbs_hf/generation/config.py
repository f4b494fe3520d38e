"""The only resolver of options: from a call's kwargs and generation configs to its `SearchConfig`.

1. Merge: each option comes from the config source of highest precedence that sets it.
2. Resolve: the search options are validated and their defaults derived, before the model runs.
3. Build: those options and the values that HF's `generate` has prepared make the `SearchConfig`.
"""

from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any

import torch
from transformers import GenerationConfig, PreTrainedModel

from dbs_hf import compat
from dbs_hf.constraints import CONSTRAINT_OPTIONS, GRAMMAR_OPTIONS, SearchConstraints
from dbs_hf.diversity import (
    AutoDiversity,
    CumulativeDiversity,
    DiversityLogitsProcessor,
    EmbeddingDiversity,
    HammingDiversity,
    NGramDiversity,
)
from dbs_hf.errors import UsageError, require_integer, require_number
from dbs_hf.generation.selection import OutputSelector, validate_selection_options
from dbs_hf.generation.texts import build_decode_function, get_special_token_ids, get_tokenizer
from dbs_hf.search import SearchConfig
from dbs_hf.search.coverage import get_auto_num_beams

MAX_BEAMS = 16384
_CHOICES = {
    "group_schedule": ("lockstep", "staggered"),
    "unique_sequences": (True, False),
    "output_trace": (True, False),
    "output_token_logprobs": (True, False),
}
#: The options that `GenerationConfig` does not define.
NEW_OPTIONS: tuple[str, ...] = (
    "diversity",
    "unique_by",
    "rerank",
    "embedding_fn",
    "allowed_sequences",
    "hotword_bias",
    *_CHOICES,
)
NEW_OPTIONS += tuple(name for name in CONSTRAINT_OPTIONS if name != "force_words_ids")
#: `NEW_OPTIONS`, and those that `GenerationConfig` has deprecated.
DBS_OPTIONS = (*NEW_OPTIONS, "num_beam_groups", "diversity_penalty", "force_words_ids")
_BOUNDED_BY_NUM_BEAMS = ("num_beam_groups", "num_return_sequences")
_SEARCH_SHAPE_OPTIONS = ("num_beams", "num_beam_groups", "diversity_penalty")
_DIVERSITY_CLASSES = {
    cls.name: cls for cls in (HammingDiversity, NGramDiversity, CumulativeDiversity, EmbeddingDiversity, AutoDiversity)
}
#: Config sources are ranked by precedence: the kwargs are 0, the call's config is 1, and saved configs start here.
_FIRST_SAVED_RANK = 2
#: The score with which HF's beam search masks a beam.
_HF_MASKED_SCORE = -1e9

Options = Mapping[str, Any]


class ResolvedGenerationConfig:
    """A call's options. Its `keywords` override the config `given` in it, which overrides the `saved` configs."""

    def __init__(
        self, keywords: Options, given: GenerationConfig | None, saved: Iterable[GenerationConfig | None]
    ) -> None:
        self._values: dict[str, Any] = {}
        #: The rank of the source of each option that is set. Only a keyword can be None, which unsets the option.
        self._ranks: dict[str, int] = {}
        for rank, source in enumerate([keywords, *map(compat.get_explicit_fields, (given, *saved))]):
            new_values = {name: value for name, value in source.items() if name not in self._values}
            conflicts = _find_conflicts(new_values, self._values, is_saved=rank >= _FIRST_SAVED_RANK)
            self._values |= {name: None if name in conflicts else value for name, value in new_values.items()}
            self._ranks |= {name: rank for name in new_values if self._values[name] is not None}
        if self._selects_outputs() and not self.get("do_sample") and not any(map(self.get, _SEARCH_SHAPE_OPTIONS)):
            self._values["diversity"] = self.get("diversity", "auto")  # one beam would leave nothing to select from

    def get(self, name: str, default: Any = None) -> Any:
        value = self._values.get(name)
        return default if value is None else value

    def requests_diversity(self) -> bool:
        """Raises for an invalid penalty or group count, so that it never passes as "no diversity"."""
        penalty = require_number("diversity_penalty", self.get("diversity_penalty", 0), minimum=0)
        return self._get_count("num_beam_groups") > 1 or penalty > 0 or self.get("diversity") is not None

    def requires_search(self) -> bool:
        """Whether the call uses a feature that HF's `generate` lacks."""
        output_trace = self._resolve_choices()["output_trace"]
        deduplicates = self._resolve_unique_by() is not None and self._get_count("num_return_sequences") > 1
        return self.requests_diversity() or output_trace or deduplicates or self._compares_texts()

    def has_text_constraint(self, names: Iterable[str] = CONSTRAINT_OPTIONS) -> bool:
        """Whether the call sets one of the options `names`. An empty list of phrases or hotwords is unset."""
        return any(_is_constraint_set(name, self.get(name)) for name in names)

    def needs_verbatim_text(self) -> bool:
        """Whether a constraint applies to the exact text, so that decoding must not clean up spaces."""
        return self.has_text_constraint((*GRAMMAR_OPTIONS, "required_phrases"))

    def is_plain_sampling(self) -> bool:
        """Whether the call samples with one beam and no penalty, so that its sequences are independent draws."""
        if not self.get("do_sample") or self._get_count("num_beam_groups") > 1:
            return False
        if self.requests_diversity() or self.get("unique_by") is not None:  # these widen an unset `num_beams`
            return self.get("num_beams") == 1 and self._resolve_diversity()[1] == 0
        return self._get_count("num_beams") == 1

    def resolve_search_options(self, plain_beams: bool = False) -> Options:
        """Return the validated options for `build_search_config`. `plain_beams` selects standard beam search."""
        is_diverse = self.requests_diversity()
        diversity, diversity_penalty = self._resolve_diversity()
        num_beams, num_return_sequences = self._resolve_num_beams(), self._get_count("num_return_sequences")
        # Without `num_beam_groups`, each group has one beam, and the diversity function may give group 0 more.
        extra_beams = 0 if self.get("num_beam_groups") else int(diversity.first_group_share * (num_beams - 1))
        unique_by = None if plain_beams else self._resolve_unique_by()
        decodes_text = (is_diverse or unique_by or self._compares_texts()) and self.get("tokenizer") is not None
        is_auto, rerank, embedding_fn = (
            isinstance(diversity, AutoDiversity),
            self.get("rerank"),
            self.get("embedding_fn"),
        )
        validate_selection_options(rerank, embedding_fn, is_auto, self.get("tokenizer") is not None)
        early_stopping = self.get("early_stopping", False)
        if early_stopping not in (True, False, "never"):
            raise UsageError(f"`early_stopping` must be True, False or 'never', but is {early_stopping!r}")
        options = self._resolve_choices() | {
            "num_beams": num_beams,
            "num_beam_groups": int(self.get("num_beam_groups", num_beams - extra_beams if is_diverse else 1)),
            "num_return_sequences": num_return_sequences,
            "diversity": diversity,
            "diversity_penalty": diversity_penalty,
            "first_group_extra": extra_beams,
            "length_penalty": require_number("length_penalty", self.get("length_penalty", 1.0), -50, 50),
            "early_stopping": early_stopping if early_stopping == "never" else bool(early_stopping),
            "tokenizer": get_tokenizer(self.get("tokenizer")) if decodes_text else None,
            "is_verbatim": self.needs_verbatim_text(),
            "unique_by": unique_by,
            "selects_for_coverage": is_auto and num_beams > num_return_sequences > 1,
            "rerank": rerank,
            "embedding_fn": embedding_fn,
            "plain_beams": plain_beams,
        }
        if self.is_plain_sampling():  # each sample is a group of one beam, which is done at its first hypothesis
            options |= {"num_beam_groups": num_beams, "diversity_penalty": 0.0, "early_stopping": True}
            options["unique_sequences"] = self.get("unique_sequences", unique_by is not None)
        return options

    def _compares_texts(self) -> bool:
        return self._selects_outputs() or self.has_text_constraint()

    def _selects_outputs(self) -> bool:
        return self.get("rerank") is not None or self.get("embedding_fn") is not None

    def _resolve_diversity(self) -> tuple[DiversityLogitsProcessor, float]:
        """Return the diversity function and λ. A number as `diversity` means Hamming diversity with that λ."""
        value, penalty = self.get("diversity", "hamming"), self.get("diversity_penalty")
        if not isinstance(value, Real):
            diversity = _parse_diversity(value)
            return diversity, float(diversity.default_strength if penalty is None else penalty)
        number = require_number("diversity", value, minimum=0)
        if penalty is None or self._has_precedence("diversity", "diversity_penalty"):
            return HammingDiversity(), number
        if penalty != number and not self._has_precedence("diversity_penalty", "diversity"):
            raise UsageError(f"`diversity` ({value}) and `diversity_penalty` ({penalty}) give different penalties")
        return HammingDiversity(), float(penalty)

    def _resolve_num_beams(self) -> int:
        """`num_beams` grows to fit a group or sequence count that has precedence over it."""
        if self.is_plain_sampling():
            return self._get_count("num_return_sequences")
        minimums = [self._get_count(name) for name in _BOUNDED_BY_NUM_BEAMS if self._has_precedence(name, "num_beams")]
        num_beams = max([self._get_count("num_beams"), *minimums])
        if _is_auto_without_groups(self._values) and num_beams != self.get("num_beams"):
            return get_auto_num_beams(self._get_count("num_return_sequences"), self.get("rerank") is not None)
        is_set_by_call = self._ranks.get("num_beams", _FIRST_SAVED_RANK) < _FIRST_SAVED_RANK
        if num_beams == 1 and self.requests_diversity() and not is_set_by_call:
            raise UsageError("Diversity needs several beams, but `num_beams` is 1. Set it, or `num_beam_groups`.")
        for name in _BOUNDED_BY_NUM_BEAMS:
            if self._get_count(name) > num_beams:
                raise UsageError(f"`{name}` must be at most `num_beams` ({num_beams}), but is {self.get(name)}")
        return num_beams

    def _has_precedence(self, name: str, other: str) -> bool:
        """Whether option `name` is set, by a source that outranks any source of option `other`."""
        return name in self._ranks and (other not in self._ranks or self._ranks[name] < self._ranks[other])

    def _get_count(self, name: str) -> int:
        return require_integer(name, self.get(name, 1), 1, MAX_BEAMS)

    def _resolve_choices(self) -> dict[str, Any]:
        choices = {name: self.get(name, getattr(SearchConfig, name)) for name in _CHOICES}
        for name, value in choices.items():
            if value not in _CHOICES[name]:
                raise UsageError(f"`{name}` must be one of {_CHOICES[name]}, but is {value!r}")
            if name.startswith("output_") and value and not self.get("return_dict_in_generate"):
                raise UsageError(f"`{name}` (True) needs `return_dict_in_generate=True`")
        if choices["output_token_logprobs"]:  # the staggered schedule keeps no full rows; its output is the same
            choices["group_schedule"] = "lockstep"
        return choices

    def _resolve_unique_by(self) -> Any:
        if (unique_by := self.get("unique_by")) is None:
            return None
        if not callable(unique_by):
            raise UsageError(f"`unique_by` must be a function from a text to its key, but is {unique_by!r}")
        if self.get("tokenizer") is None:
            raise UsageError("`unique_by` needs a tokenizer: call `dbs_hf.enable(model, tokenizer)`")
        if not self.get("unique_sequences", True):
            raise UsageError("`unique_by` cannot be used with `unique_sequences=False`, which keeps duplicates")
        return unique_by


def build_search_config(
    options: Options,
    model: PreTrainedModel,
    config: GenerationConfig,
    max_new_tokens: int,
    eos_token_ids: frozenset[int],
    has_step_outputs: bool,
    constraints: SearchConstraints | None,
) -> SearchConfig:
    """Combine the result of `resolve_search_options` with the `config` and stop conditions that HF has prepared."""
    fields = omit_keys(options, "constraints") | (constraints.config_fields if constraints else {})
    tokenizer, special_token_ids = fields.pop("tokenizer"), get_special_token_ids(config)
    # Large finite masks forbid tokens. A low temperature scales the scores, and so this threshold too.
    forbidden_score = SearchConfig.forbidden_score / ((config.do_sample and config.temperature) or 1.0)
    skipped_ids = special_token_ids | eos_token_ids | get_special_token_ids(config, ["forced_bos"])  # a language code
    is_verbatim = fields.pop("is_verbatim")
    decode_tokens = None if tokenizer is None else build_decode_function(tokenizer, skipped_ids, is_verbatim)
    selector = OutputSelector(fields.pop("rerank"), fields.pop("embedding_fn"), decode_tokens, max_new_tokens)
    return SearchConfig(
        select_outputs=selector.select_outputs if fields.pop("selects_for_coverage") else None,
        compute_rerank_scores=None if selector.rerank is None else selector.compute_rerank_scores,
        diversity=fields.pop("diversity").for_model(model),
        max_new_tokens=max_new_tokens,
        decode_tokens=decode_tokens,
        unknown_token=getattr(tokenizer, "unk_token", None) or "",
        # One group is standard beam search, whose hypotheses may differ in special tokens alone.
        special_token_ids=special_token_ids | eos_token_ids if fields["num_beam_groups"] > 1 else frozenset(),
        keep_done_inputs=fields["plain_beams"] and has_step_outputs,
        forbidden_score=_HF_MASKED_SCORE if fields["plain_beams"] else forbidden_score,
        seed=int(torch.randint(2**62, (), device="cpu")) if config.do_sample else None,
        **fields,
    )


def override_options(kwargs: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Apply `overrides` to a call's `generation_config` if it has one, since HF warns about kwargs beside a config."""
    if kwargs.get("generation_config") is None:
        return kwargs | overrides
    config = compat.copy_config(kwargs["generation_config"], overrides)
    return omit_keys(kwargs, *overrides) | {"generation_config": config}


def omit_keys(kwargs: Options, *names: str) -> dict[str, Any]:
    return {name: value for name, value in kwargs.items() if name not in names}


def _find_conflicts(source: Options, merged: Options, is_saved: bool) -> set[str]:
    """Return the options of `source` that would cancel the `merged` options, which have precedence."""
    diversity, penalty, num_groups = map(merged.get, ("diversity", "diversity_penalty", "num_beam_groups"))
    is_diverse = diversity is not None or penalty is not None
    names = set()
    # `num_beam_groups=1` on its own disables diversity.
    if num_groups == 1 and not is_diverse:
        names |= {"diversity", "diversity_penalty"}
    # Many checkpoints store the defaults of Transformers 4: one group, and no penalty.
    if is_diverse and source.get("num_beam_groups") == 1:
        names.add("num_beam_groups")
    if (is_diverse or num_groups is not None) and source.get("diversity_penalty") == 0:
        names.add("diversity_penalty")
    # A λ that was tuned for another diversity function does not suit "auto".
    if _is_auto(diversity):
        names.add("diversity_penalty")
    # Nor does the `num_beams` that a checkpoint stores for 1-best decoding.
    needs_alternatives = any(merged.get(name) is not None for name in ("num_return_sequences", "rerank"))
    requests_auto_nbest = _is_auto_without_groups(merged) and needs_alternatives
    if is_saved and requests_auto_nbest and source.get("num_beam_groups") in (None, 1):
        names.add("num_beams")
    return names


def _is_constraint_set(name: str, value: Any) -> bool:
    is_empty = name in ("required_phrases", "hotwords") and isinstance(value, list | tuple) and not value
    return value is not None and not is_empty


def _is_auto_without_groups(options: Options) -> bool:
    return _is_auto(options.get("diversity")) and options.get("num_beam_groups") is None


def _is_auto(value: Any) -> bool:
    return value is not None and not isinstance(value, Real) and isinstance(_parse_diversity(value), AutoDiversity)


def _parse_diversity(value: Any) -> DiversityLogitsProcessor:
    """`value` is a diversity function, its name, or the dict of name and arguments that a saved config holds."""
    if isinstance(value, DiversityLogitsProcessor):
        return value
    arguments = dict(value) if isinstance(value, Mapping) else {"name": value}
    name = arguments.pop("name", None)
    if not isinstance(name, str) or name not in _DIVERSITY_CLASSES:
        raise UsageError(
            f"`diversity` must be one of {tuple(_DIVERSITY_CLASSES)}, a number or a DiversityLogitsProcessor object, "
            f"but is {value!r}"
        )
    try:
        return _DIVERSITY_CLASSES[name](**arguments)
    except TypeError as error:
        raise UsageError(f"`diversity` is {value!r}, which has an unknown argument: {error}") from error
