"""The model's log-probability of each token of the returned hypotheses, before any logits processor.

Without processors these are the increments of the prefix tree's cumulative log-probabilities. With processors, each
step gathers the raw values of its selected tokens on the device, and one transfer reads them all after the search.
"""

from functools import partial

import numpy as np
import torch

from dbs_hf.search.config import SearchConfig
from dbs_hf.search.hypotheses import Hypothesis, HypothesisBuilder
from dbs_hf.search.logprobs import LanguageModel, StepLogProbs
from dbs_hf.search.results import SearchOutput
from dbs_hf.search.state import NULL_NODE, BeamCandidates, BeamState, PrefixTree, encode_edges
from dbs_hf.search.transfers import copy_to_device


class TokenLogProbRecorder(HypothesisBuilder):
    """A builder that tracks the last token of each hypothesis, which has no node in the tree. It needs lockstep."""

    def __init__(self, model: LanguageModel, tree: PrefixTree, config: SearchConfig) -> None:
        super().__init__(tree, config)
        self._has_processors = model.reads_tokens or config.compute_bonus is not None
        #: The model that the search must call in place of `model`.
        self.model = model
        if self._has_processors:
            compute_log_probs = partial(model.compute_log_probs, on_raw_log_probs=self._copy_raw_rows)
            self.model = model._replace(compute_log_probs=compute_log_probs, static_step=None)
        #: [at least the step's rows, vocab_size]: the current step's log-probabilities before the processors.
        self._raw_table = torch.empty(0, 0)
        self._recorded_node_count = tree.size
        #: [hypotheses, 2] each: the parent nodes and last token ids of this step's hypotheses.
        self._pending: list[np.ndarray] = []
        #: For each step, the keys of its (parent node, token) edges, and their raw log-probabilities on the device.
        self._edges: list[np.ndarray] = []
        self._values: list[torch.Tensor] = []

    def build_hypotheses(self, parents: BeamState, candidates: BeamCandidates, lengths: list[int]) -> list[Hypothesis]:
        if self._has_processors:
            self._pending.append(np.column_stack((parents.nodes.take(candidates.beam_indices), candidates.token_ids)))
        return super().build_hypotheses(parents, candidates, lengths)

    def record_step(self, log_probs: StepLogProbs) -> None:
        """Gather the raw values of the tokens that the step of `log_probs` appended to a beam or a hypothesis."""
        if not self._has_processors:
            return
        new_nodes = self._tree.records[self._recorded_node_count : self._tree.size, :2]
        parent_ids, token_ids = np.concatenate((new_nodes, *self._pending)).T
        self._recorded_node_count, self._pending = self._tree.size, []
        table = self._raw_table
        ((indices,),) = copy_to_device([[log_probs.get_rows(parent_ids) * table.shape[1] + token_ids]], table.device)
        self._edges.append(encode_edges(parent_ids, token_ids))
        self._values.append(table.take(indices))

    def build_token_logprobs(self, output: SearchOutput) -> np.ndarray:
        """Return the value of each of `output.tokens` [sequences, max_length], and 0 in padding."""
        nodes = output.prefix_nodes
        is_token = nodes != NULL_NODE
        if self._has_processors:
            edges, values = np.concatenate(self._edges), torch.cat(self._values).cpu().numpy()
            order = edges.argsort()
            indices = edges.searchsorted(np.where(is_token, encode_edges(nodes, output.tokens), 0), sorter=order)
            return np.where(is_token, values[order[indices]], 0)
        totals = np.array([[hypothesis.log_probability] for nbest in output.results for hypothesis in nbest])
        return np.diff(np.where(is_token, self._tree.log_probs[nodes], totals), append=totals)

    def _copy_raw_rows(self, log_probs: torch.Tensor) -> None:
        if len(self._raw_table) < len(log_probs):
            self._raw_table = log_probs.new_empty(log_probs.shape)
        self._raw_table[: len(log_probs)] = log_probs
