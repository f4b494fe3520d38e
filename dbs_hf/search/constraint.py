"""What the search asks of a constraint, beyond its mask. A candidate is a node of the current step and a token."""

from typing import NamedTuple, Protocol

import numpy as np


class SequenceValidator(Protocol):
    """A constraint that a mask enforces token by token, but that a sequence may stop short of: a grammar."""

    #: The name of the option, for error messages.
    option: str

    def is_valid(self, node: int, token_id: int) -> bool:
        """Whether a sequence may end with this candidate."""

    def could_continue(self, node: int, token_id: int) -> bool:
        """Whether a length limit that ends the sequence with this valid candidate truncates it."""

    def normalize_text(self, text: str) -> str:
        """The text by which a hypothesis is deduplicated."""

    def find_forced(self, nodes: np.ndarray, token_ids: np.ndarray) -> np.ndarray:
        """True for the candidates that the constraint leaves no alternative to. They get no diversity penalty."""

    def evaluate_candidates(self, nodes: np.ndarray, token_ids: np.ndarray, log_probs: np.ndarray) -> bool:
        """Examine selected candidates, with their last tokens' `log_probs`. Return whether one is redundant."""

    def find_redundant(self, nodes: np.ndarray, token_ids: np.ndarray) -> np.ndarray:
        """True for the candidates that are known to be redundant. The search must select others."""


class Progress(NamedTuple):
    """What a sequence lacks of its required phrases. All fields are 0 exactly if it may end."""

    #: A number of further tokens that suffices.
    tokens_needed: int
    #: About the number of missing phrases, with more for a long one and less for one that has begun.
    deficit: float
    #: Twice the number of missing phrases, less 1 if one has begun.
    level: int


class ProgressTracker(Protocol):
    """A constraint that no mask can enforce in good time: required phrases."""

    option: str

    def get_advancing_tokens(self, nodes: np.ndarray) -> np.ndarray:
        """[nodes, max_count], padded with −1. One of them reduces a node's `tokens_needed`, unless that is 0."""

    def measure_progress(self, nodes: np.ndarray, token_ids: np.ndarray) -> np.ndarray:
        """[nodes, count, 3]: the fields of `Progress` for each of `token_ids` [nodes, count]."""
