"""An automaton that tracks which required phrases a sequence contains, and how many more tokens the rest need.

It matches *symbols*. For `required_phrases` a symbol is a byte, so a phrase counts in any tokenization. For
`force_words_ids` it is a token id. Either way a sequence of symbols is held in a `str`.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from dbs_hf.constraints.vocabulary import Vocabulary, is_unspaced, starts_with_boundary
from dbs_hf.diversity import Tokens
from dbs_hf.search.constraint import Progress

#: What each token after its first adds to a phrase's weight of 1. The first is the one that a model does not expect.
_EXTRA_TOKEN_WEIGHT = 0.15


@dataclass(eq=False)
class _Requirement:
    """One phrase, or a set of alternatives."""

    #: Any of these satisfies it.
    patterns: tuple[str, ...]
    #: Whether the end of the output, or a character that is not part of a word, must follow the pattern.
    needs_boundary: bool
    #: The number of tokens that satisfy it after any prefix.
    token_count: int
    #: By the matched part of a pattern: token sequences that complete it.
    completions: defaultdict[str, list[Tokens]] = field(default_factory=lambda: defaultdict(list))

    @property
    def weight(self) -> float:
        return 1 + _EXTRA_TOKEN_WEIGHT * (self.token_count - 1)

    def add_completions(self, matched: str, token_ids: Tokens, get_symbols: Callable[[int], str]) -> None:
        for index, token_id in enumerate(token_ids):
            self.completions[matched].append(token_ids[index:])
            matched += get_symbols(token_id)

    def is_satisfied_by(self, symbols: str) -> bool:
        for pattern in self.patterns:
            start = -1
            while (start := symbols.find(pattern, start + 1)) >= 0:
                if not self.needs_boundary or _starts_with_boundary(symbols[start + len(pattern) :]):
                    return True
        return False


class PhraseState(dict[int, "PhraseState"]):
    """A state of the automaton. Indexing it by a token id gives the next state, which is computed once."""

    __slots__ = ("_matcher", "advancing_tokens", "continuing_tokens", "pending", "progress", "suffix")

    def __init__(self, matcher: PhraseMatcher, pending: tuple[_Requirement, ...], suffix: str) -> None:
        self._matcher = matcher
        #: The unsatisfied requirements, and the longest suffix of the sequence with which one of their patterns begins.
        self.pending, self.suffix = pending, suffix
        unmatched = [each for each in pending if not suffix.endswith(each.patterns)]  # the others lack only a boundary
        totals = [sum(each.token_count for each in requirements) for requirements in (pending, unmatched)]
        counts, advancing, continuing = [], dict[int, None](), set[int]()
        credit = 0.0
        for requirement in unmatched:
            for start in range(len(suffix) + 1):
                for completion in requirement.completions.get(suffix[start:], ()):
                    total = totals[_starts_with_boundary(matcher.get_symbols(completion[0]))]
                    counts.append(total - requirement.token_count + len(completion))
                    advancing[completion[0]] = None
                    if matched_length := len(suffix[start:].removeprefix(matcher.start)):
                        continuing.add(completion[0])
                        rest_length = sum(map(len, map(matcher.get_symbols, completion)))
                        credit = max(credit, requirement.weight * matched_length / (matched_length + rest_length))
        deficit = sum(requirement.weight for requirement in unmatched) - credit
        self.progress = Progress(min(counts, default=0), deficit, 2 * len(unmatched) - (credit > 0))
        #: The tokens that begin or continue a pending phrase, and those of them that continue one.
        self.advancing_tokens, self.continuing_tokens = list(advancing), continuing

    def __missing__(self, token_id: int) -> PhraseState:
        self[token_id] = state = self._matcher.advance_state(self, token_id)
        return state


class PhraseMatcher:
    def __init__(self, requirements: list[_Requirement], get_symbols: Callable[[int], str], start: str) -> None:
        self.get_symbols = get_symbols
        self.start = start
        completions = (ids for each in requirements for lists in each.completions.values() for ids in lists)
        self.highest_token = max(map(max, completions), default=0)
        patterns = [pattern for requirement in requirements for pattern in requirement.patterns]
        self._pattern_prefixes = {pattern[:end] for pattern in ["", *patterns] for end in range(len(pattern) + 1)}
        self._states: dict[tuple[tuple[_Requirement, ...], str], PhraseState] = {}
        self.initial_state = self._get_state(tuple(requirements), start)
        #: The initial state after a prompt that ends in a word, which a phrase must not lengthen.
        self.state_after_word = self._get_state(tuple(requirements), "")

    @staticmethod
    def from_texts(phrases: Sequence[str], vocabulary: Vocabulary) -> PhraseMatcher:
        """A phrase begins after a space or a newline. The start of the output counts as a space."""

        def get_symbols(token_id: int) -> str:
            return vocabulary.get_bytes(token_id).decode("latin-1")

        requirements, phrases = [], list(dict.fromkeys(phrases))
        for phrase in phrases:
            if any(other != phrase and f" {phrase} " in f" {other} " for other in phrases):
                continue
            spaced, unspaced = vocabulary.encode_phrase(phrase, "required_phrases"), vocabulary.encode(phrase.encode())
            separators = ("",) if is_unspaced(phrase[0]) else (" ", "\n")
            patterns = tuple(
                separator + phrase.encode().decode("latin-1") for separator in dict.fromkeys((" ", *separators))
            )
            requirements.append(requirement := _Requirement(patterns, not is_unspaced(phrase[-1]), len(spaced)))
            requirement.add_completions("", spaced, get_symbols)
            for separator in separators:
                requirement.add_completions(separator, unspaced or (), get_symbols)
        return PhraseMatcher(requirements, get_symbols, " ")

    @staticmethod
    def from_token_ids(alternative_lists: Sequence[Sequence[Tokens]]) -> PhraseMatcher:
        requirements = []
        for alternatives in alternative_lists:
            patterns = tuple("".join(map(chr, token_ids)) for token_ids in alternatives)
            requirements.append(_Requirement(patterns, False, min(map(len, alternatives))))
            for token_ids in alternatives:
                requirements[-1].add_completions("", token_ids, chr)
        return PhraseMatcher(requirements, chr, "")

    def advance_state(self, state: PhraseState, token_id: int) -> PhraseState:
        if not state.pending:
            return state
        if not (symbols := self.get_symbols(token_id)):  # a special token interrupts a phrase, but may precede one
            return self._get_state(state.pending, state.suffix if state.suffix == self.start else "")
        symbols = state.suffix + symbols
        pending = tuple([requirement for requirement in state.pending if not requirement.is_satisfied_by(symbols)])
        while symbols not in self._pattern_prefixes:
            symbols = symbols[1:]
        return self._get_state(pending, symbols)

    def _get_state(self, pending: tuple[_Requirement, ...], suffix: str) -> PhraseState:
        if (pending, suffix) not in self._states:
            self._states[pending, suffix] = PhraseState(self, pending, suffix)
        return self._states[pending, suffix]


def _starts_with_boundary(symbols: str) -> bool:
    return starts_with_boundary(symbols[:4].encode("latin-1", errors="replace"))
