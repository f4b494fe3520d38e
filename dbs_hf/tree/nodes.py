"""A trace as a tree of labelled tokens."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

lazy from dbs_hf.search import RankedHypothesis, Trace

Tokens = tuple[int, ...]
DecodeFunction = Callable[[Tokens], str]
#: Tokenizers decode an incomplete UTF-8 sequence to this character.
INCOMPLETE = "\ufffd"
SPACE_SYMBOL = "␣"
OTHER_PARENT_SYMBOL = "…"


class DisplacedCandidate(NamedTuple):
    """A candidate that `group` would have selected without the diversity penalty of that step."""

    group: int
    #: The candidate's last token, prefixed with "…" if it extends another beam.
    label: str
    #: The candidate's full text.
    text: str


@dataclass(eq=False)
class Node:
    tokens: Tokens
    #: The text that the last token adds. A multi-token character is assigned to its last token.
    label: str = ""
    #: The groups whose sequences have this prefix, and whether one of those is in the n-best list.
    groups: set[int] = field(default_factory=set)
    returned: bool = False
    displaced: list[DisplacedCandidate] = field(default_factory=list)
    #: The returned hypotheses that end at this node.
    results: list[RankedHypothesis] = field(default_factory=list)
    #: The child that leads to the best hypothesis is first.
    children: list[Node] = field(default_factory=list)


def build_tree(trace: Trace, decode: DecodeFunction, dropped: bool) -> Node:
    """Build the prefix tree of the returned hypotheses and, with `dropped`, of all selected candidates."""
    nodes: dict[Tokens, Node] = {(): Node(())}

    def add_node(tokens: Tokens) -> Node:
        if tokens not in nodes:
            nodes[tokens] = Node(tokens)
            nodes[tokens[:-1]].children.append(nodes[tokens])
        return nodes[tokens]

    for result in trace.results:
        for length in range(len(result.tokens) + 1):
            node = add_node(result.tokens[:length])
            node.groups.add(result.group)
            node.returned = True
        node.results.append(result)

    for group, tokens, instead_of in trace.choices:
        if not dropped and not (tokens in nodes and group in nodes[tokens].groups):
            continue
        node = add_node(tokens)
        if not node.returned:
            node.groups.add(group)
        if instead_of:
            label = _make_visible(_decode_last_token(instead_of, decode)).rstrip(INCOMPLETE).lstrip(" ")
            has_other_parent = label and instead_of[:-1] != tokens[:-1]
            node.displaced.append(
                DisplacedCandidate(
                    group, OTHER_PARENT_SYMBOL + label if has_other_parent else label, decode(instead_of)
                )
            )

    for tokens, node in nodes.items():
        label = _decode_last_token(tokens, decode)
        node.label = label.rstrip(INCOMPLETE) if node.children else _make_visible(label)
    return nodes[()]


def _make_visible(label: str) -> str:
    """Replace a label that has only spaces with a visible symbol."""
    return label if label.strip(" ") else SPACE_SYMBOL


def _decode_last_token(tokens: Tokens, decode: DecodeFunction) -> str:
    """Decode the last token in context: alone, it can lose its leading space or be a partial character."""
    end = len(tokens) - 1
    # With byte fallback, one incomplete character corrupts the whole byte run, so look back up to 4 tokens.
    prefixes = [decode(tokens[:length]).rstrip(INCOMPLETE) for length in range(max(end - 3, 0), end + 1)]
    prefix, text = max(prefixes, key=len, default=""), decode(tokens)
    return text[len(prefix) :] if text.startswith(prefix) or not text.endswith(INCOMPLETE) else INCOMPLETE
