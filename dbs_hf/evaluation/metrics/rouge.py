"""ROUGE-L (Lin, 2004), as coco-caption defines it for several references."""

from dbs_hf.evaluation.metrics.scorer import MeanScorer, TextLists
from dbs_hf.evaluation.metrics.words import tokenize_words

_BETA = 1.2


class RougeLScorer(MeanScorer):
    """F-score of the best precision and the best recall of the longest common subsequence, from 0 to 1."""

    signature = f"ROUGE-L|tok:ptb|beta:{_BETA}"

    def prepare_references(self, references: TextLists) -> None:
        self.references = [[tokenize_words(text) for text in texts] for texts in references]

    def score_text(self, text: str, index: int) -> float:
        tokens, references = tokenize_words(text), self.references[index]
        lengths = compute_lcs_lengths(tokens, references)
        if not any(lengths):
            return 0.0
        precision = max(lengths) / len(tokens)
        recall = max(length / len(reference) for length, reference in zip(lengths, references, strict=True) if length)
        return (1 + _BETA**2) * precision * recall / (recall + _BETA**2 * precision)


def compute_lcs_lengths(tokens: list[str], others: list[list[str]]) -> list[int]:
    """Return the length of the longest common subsequence of `tokens` and each of `others`.

    Bit-parallel: one integer encodes a row of the DP table, with a zero bit at each increment (Hyyrö, 2004).
    """
    positions: dict[str, int] = {}
    for position, token in enumerate(tokens):
        positions[token] = positions.get(token, 0) | 1 << position
    mask = (1 << len(tokens)) - 1
    lengths = []
    for other in others:
        row = mask
        for token in other:
            if matches := row & positions.get(token, 0):
                row = ((row + matches) | (row - matches)) & mask
        lengths.append(len(tokens) - row.bit_count())
    return lengths
