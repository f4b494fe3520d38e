"""Dependency rules that turn a parsed English caption into objects, attributes and relations."""

from collections.abc import Iterator

lazy from spacy.tokens import Doc, Token  # an optional dependency

Proposition = tuple[str, ...]  # (object,), (object, attribute) or (subject, relation, object)

_MODIFIERS = ("amod", "compound", "nummod", "nmod")
_SPATIAL_NOUNS = ("top", "front")  # "on top of" is one preposition
_QUANTITIES = ("bunch", "couple", "lot", "number", "pair", "variety")  # their "of" states no relation


def extract_propositions(sentence: Doc) -> list[Proposition]:
    """Return the distinct propositions of `sentence`, as lemmas."""
    propositions: list[Proposition] = []
    for token in sentence:
        if _is_object(token):
            propositions += _iter_noun_propositions(token)
        elif token.pos_ in ("VERB", "AUX") and token.dep_ not in _MODIFIERS:
            subjects = [member for subject in _find_subjects(token) for member in _resolve_collective(subject)]
            propositions += [(subject.lemma_, *tail) for subject in subjects for tail in _find_predicates(token)]
    return list(dict.fromkeys(propositions))


def _iter_noun_propositions(noun: Token) -> Iterator[Proposition]:
    yield (noun.lemma_,)
    yield from ((noun.lemma_, word.lemma_) for word in _find_dependents(noun, *_MODIFIERS))
    yield from ((possessor.lemma_, "have", noun.lemma_) for possessor in _find_objects(noun, "poss"))
    for preposition, target in _iter_phrases(noun):
        if preposition != "of":
            yield from ((member.lemma_, preposition, target.lemma_) for member in _resolve_collective(noun))
        elif noun.lemma_ not in _SPATIAL_NOUNS + _QUANTITIES:
            yield (noun.lemma_, preposition, target.lemma_)


def _find_predicates(verb: Token) -> list[Proposition]:
    """Return a verb's predicates: relations to objects, or else an attribute."""
    is_copula = verb.lemma_ == "be"
    prefix = "" if is_copula else f"{verb.lemma_} "
    predicates: list[Proposition] = [(verb.lemma_, noun.lemma_) for noun in _find_objects(verb, "dobj")]
    predicates += [(prefix + preposition, noun.lemma_) for preposition, noun in _iter_phrases(verb)]
    predicates += [(word.lemma_,) for word in _find_dependents(verb, "acomp")]
    return predicates if predicates or is_copula or verb.dep_ == "acl" else [(verb.lemma_,)]


def _find_subjects(verb: Token) -> list[Token]:
    if subjects := _find_objects(verb, "nsubj", "nsubjpass"):
        return subjects
    if verb.dep_ in ("acl", "relcl"):
        return [verb.head] if _is_object(verb.head) else []
    return _find_subjects(verb.head) if verb.dep_ in ("conj", "advcl", "xcomp") else []


def _resolve_collective(noun: Token) -> list[Token]:
    """Resolve a collective noun: a predicate of "a herd of cows" applies to "cows"."""
    return [target for preposition, target in _iter_phrases(noun) if preposition == "of"] or [noun]


def _iter_phrases(token: Token) -> Iterator[tuple[str, Token]]:
    """Yield the (preposition, object) pairs that depend on `token`."""
    for preposition in _find_dependents(token, "prep", "agent"):
        for noun in _find_objects(preposition, "pobj"):
            if noun.lemma_ in _SPATIAL_NOUNS:
                yield from ((f"{preposition.lower_} {noun.lemma_}", member) for member in _resolve_collective(noun))
            else:
                yield preposition.lower_, noun


def _is_object(token: Token) -> bool:
    return token.pos_ in ("NOUN", "PROPN") and token.dep_ not in _MODIFIERS


def _find_objects(token: Token, *dependencies: str) -> list[Token]:
    return [word for word in _find_dependents(token, *dependencies) if _is_object(word)]


def _find_dependents(token: Token, *dependencies: str) -> list[Token]:
    """Return the children of `token` that have one of `dependencies`, and their conjuncts."""
    children = [child for child in token.children if child.dep_ in dependencies]
    return [word for child in children for word in (child, *child.conjuncts)]
