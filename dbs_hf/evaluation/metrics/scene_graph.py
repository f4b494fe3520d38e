"""A scene-graph F-score for English captions, on spaCy and WordNet. It follows SPICE's idea, and is not SPICE."""

from collections.abc import Iterable
from functools import cache
from importlib.util import find_spec

import numpy as np
from tqdm.auto import tqdm
lazy import spacy

from dbs_hf.evaluation.metrics.propositions import Proposition, extract_propositions
from dbs_hf.evaluation.metrics.scorer import MeanScorer, TextLists
from dbs_hf.evaluation.metrics.wordnet import get_wordnet_directory, has_wordnet, read_synsets
from dbs_hf.evaluation.metrics.words import tokenize_words

_PARSER = "en_core_web_sm"


@cache
def load_parser() -> spacy.Language:
    return spacy.load(_PARSER, exclude=["ner"])


class SceneGraphScorer(MeanScorer):
    """The F-score, from 0 to 1, of a caption's propositions against those of all its references together."""

    @classmethod
    def missing(cls) -> list[str]:
        dependencies = {
            "spaCy (pip install 'dbs-hf[scene-graph]')": find_spec("spacy"),
            f"spaCy's English model (python -m spacy download {_PARSER})": find_spec(_PARSER),
            f"WordNet in {get_wordnet_directory()} (apt install wordnet-base, or set WNSEARCHDIR)": has_wordnet(),
        }
        return [name for name, is_installed in dependencies.items() if not is_installed]

    def prepare_references(self, references: TextLists) -> None:
        self.synsets = read_synsets(get_wordnet_directory())
        self.senses: dict[str, frozenset[str]] = {}
        self.parsed: dict[str, list[Proposition]] = {}
        self._parse_texts(references)
        self.graphs = [{item for text in texts for item in self.parsed[text]} for texts in references]
        self.sizes = [len(self._deduplicate(graph)) for graph in self.graphs]
        self.signature = f"scene-graph F|rules:1|parser:{_PARSER}-{load_parser().meta['version']}"

    def compute_rows(self, candidates: TextLists) -> list[np.ndarray]:
        self._parse_texts(candidates)
        return super().compute_rows(candidates)

    def _parse_texts(self, examples: TextLists) -> None:
        unparsed = list(dict.fromkeys(text for texts in examples for text in texts if text not in self.parsed))
        sentences = load_parser().pipe(" ".join(tokenize_words(text)) for text in unparsed)
        progress = tqdm(sentences, "Parsing captions", total=len(unparsed), leave=False, disable=None, delay=2)
        for text, sentence in zip(unparsed, progress, strict=True):
            self.parsed[text] = extract_propositions(sentence)
            for lemma in {lemma for item in self.parsed[text] for lemma in item} - self.senses.keys():
                self.senses[lemma] = frozenset([lemma, *self.synsets.get(lemma, ())])

    def _contains(self, graph: Iterable[Proposition], item: Proposition) -> bool:
        """Return whether `graph` contains `item`, up to synonyms."""
        return any(
            len(other) == len(item)
            and not any(self.senses[a].isdisjoint(self.senses[b]) for a, b in zip(item, other, strict=True))
            for other in graph
        )

    def _deduplicate(self, items: Iterable[Proposition]) -> list[Proposition]:
        """Deduplicate `items`, up to synonyms."""
        graph: list[Proposition] = []
        for item in sorted(items):  # sorted, so that the order of the references does not matter
            if not self._contains(graph, item):
                graph.append(item)
        return graph

    def score_text(self, text: str, index: int) -> float:
        graph, reference_size = self._deduplicate(self.parsed[text]), self.sizes[index]
        matches = min(sum(self._contains(self.graphs[index], item) for item in graph), reference_size)
        return 2 * matches / (len(graph) + reference_size) if matches else 0.0
