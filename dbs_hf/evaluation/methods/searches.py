"""One search function per method kind. Each returns an n-best list per input, ranked by the model's score."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from transformers import LogitsProcessorList

import dbs_hf
from dbs_hf.checkpoint import Candidate, Checkpoint
from dbs_hf.errors import UsageError, require_number
from dbs_hf.evaluation.data import Example
from dbs_hf.evaluation.methods import rescoring
from dbs_hf.evaluation.methods.custom_diversity import build_diversity
from dbs_hf.evaluation.methods.language_model import NGramModel

NBestLists = list[list[Candidate]]


@dataclass(frozen=True)
class SearchInputs:
    checkpoint: Checkpoint
    batch: dict[str, Any]
    examples: Sequence[Example]
    get_language_model: Callable[[int], NGramModel]  # by n-gram order
    forced_bos_token_id: Any = None  # for example, a language code

    @property
    def prompt_length(self) -> int:
        return self.checkpoint.get_prompt_length(self.batch)

    @property
    def remaining_positions(self) -> float:
        return self.checkpoint.max_positions - self.prompt_length


def search_dbs(inputs: SearchInputs, *, search_width: Any = None, **options: Any) -> NBestLists:
    """Call `generate` as users do. `search_width` is the number of beams, or "auto"; `num_beams` are returned."""
    diversity = options.pop("diversity", "hamming")
    if search_width == "auto" and (diversity not in ("auto", {"name": "auto"}) or options.get("num_beam_groups")):
        raise UsageError("search_width: auto needs diversity: auto, and no num_beam_groups")
    if search_width is not None:
        num_beams = None if search_width == "auto" else search_width
        options |= {"num_return_sequences": options["num_beams"], "num_beams": num_beams}
    return inputs.checkpoint.generate(inputs.batch, diversity=build_diversity(diversity), **options)


def search_beam(inputs: SearchInputs, **options: Any) -> NBestLists:
    """Standard beam search, on the same model runner as DBS. Two tokenizations of one text are two hypotheses."""
    defaults = {"custom_generate": dbs_hf.diverse_beam_search, "unique_sequences": False}
    return inputs.checkpoint.generate(inputs.batch, **defaults | options | {"num_beam_groups": 1})


def search_greedy(inputs: SearchInputs, **options: Any) -> NBestLists:
    return search_beam(inputs, **options | {"num_beams": 1, "early_stopping": True})


def search_nucleus(inputs: SearchInputs, **options: Any) -> NBestLists:
    """Draw `num_beams` independent samples, as one-beam groups without a penalty. Duplicates are kept."""
    groups = {"num_beam_groups": options["num_beams"], "diversity_penalty": 0, "unique_sequences": False}
    return search_dbs(inputs, do_sample=True, **groups, **options | {"early_stopping": True})


def search_sibling(inputs: SearchInputs, *, strength: float, **options: Any) -> NBestLists:
    rescore = partial(rescoring.rescore_by_sibling_rank, require_number("strength", strength, 0))
    return _search_rescored(inputs, rescore, options)


def search_mmi(inputs: SearchInputs, *, strength: float, first_tokens: float, order: int, **options: Any) -> NBestLists:
    strength, first_tokens = require_number("strength", strength, 0), require_number("first_tokens", first_tokens, 0)
    rescore = partial(rescoring.rescore_by_mutual_information, strength, inputs.get_language_model(order), first_tokens)
    return _search_rescored(inputs, rescore, options)


def search_divmbest(inputs: SearchInputs, *, strength: float, width: int, num_beams: int, **options: Any) -> NBestLists:
    """Run `num_beams` consecutive searches of `width` beams, and keep the best hypothesis of each."""
    lists: NBestLists = [[] for _ in inputs.examples]
    for search_index in range(num_beams):
        # As in DBS, the EOS token is never penalized.
        solutions = [[item.tokens[:-1] if item.ended else item.tokens for item in n_best] for n_best in lists]
        rescore = partial(rescoring.rescore_by_hamming_distance, require_number("strength", strength, 0), solutions)
        results = _search_rescored(inputs, rescore, options | {"num_beams": width, "num_return_sequences": 1})
        for n_best, result in zip(lists, results, strict=True):
            n_best += [replace(hypothesis, group=search_index) for hypothesis in result]
    return _sort_by_score(lists)


def search_reference(inputs: SearchInputs, *, references: int, **options: Any) -> NBestLists:
    """Score the first `references` references by constrained decoding, which works for every supported model."""
    bos_token_id = inputs.forced_bos_token_id
    prefix = [bos_token_id] if bos_token_id is not None and inputs.prompt_length == 1 else []
    encoded = (inputs.checkpoint.target_tokens(example.references[:references]) for example in inputs.examples)
    targets = [[prefix + token_ids for token_ids in sequences] for sequences in encoded]
    # One extra step, since some models force EOS with log-probability 0 at the last step.
    max_length = max(len(token_ids) for sequences in targets for token_ids in sequences) + 1
    options.setdefault("max_new_tokens", int(min(max_length, inputs.remaining_positions)))
    options |= {"num_beams": max(map(len, targets)), "forced_bos_token_id": bos_token_id, "renormalize_logits": False}
    lists = search_beam(inputs, allowed_sequences=list(map(dbs_hf.Trie, targets)), **options)
    return [[item for item in n_best if list(item.tokens) in targets[index]] for index, n_best in enumerate(lists)]


SEARCH_FUNCTIONS: dict[str, Callable[..., NBestLists]] = {
    "greedy": search_greedy,
    "beam": search_beam,
    "dbs": search_dbs,
    "sibling": search_sibling,
    "mmi": search_mmi,
    "divmbest": search_divmbest,
    "nucleus": search_nucleus,
    "reference": search_reference,
}


def _search_rescored(inputs: SearchInputs, rescore: rescoring.RescoreFunction, options: dict[str, Any]) -> NBestLists:
    """Run beam search on the rescored objective, then restore the model's scores."""
    if options["renormalize_logits"] or options.get("do_sample"):
        raise UsageError("this method supports neither renormalize_logits nor do_sample")
    top_k = options["num_beams"] + len(inputs.checkpoint.get_eos_token_ids(options))
    processor = rescoring.RescoringLogitsProcessor(rescore, options["num_beams"], top_k, inputs.prompt_length)

    def restore_score(batch_index: int, hypothesis: Candidate) -> Candidate:
        log_probability = hypothesis.log_probability - processor.sum_offsets(batch_index, hypothesis.tokens)
        score = log_probability / len(hypothesis.tokens) ** options["length_penalty"]
        return replace(hypothesis, score=score, log_probability=log_probability)

    lists = search_beam(inputs, logits_processor=LogitsProcessorList([processor]), **options)
    return _sort_by_score([[restore_score(index, item) for item in n_best] for index, n_best in enumerate(lists)])


def _sort_by_score(lists: NBestLists) -> NBestLists:
    return [sorted(n_best, key=lambda hypothesis: -hypothesis.score) for n_best in lists]
