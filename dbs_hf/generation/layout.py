"""The two row layouts of a step: the search's compact rows, and the batch_size × num_beams rows of HF's beam search."""

from typing import NamedTuple

import numpy as np
import torch

from dbs_hf.runner import ModelInputs
from dbs_hf.search import DecodeBatch


class StepRows(NamedTuple):
    """The search's rows of one sequence length, sorted by batch index. A finished input has none."""

    #: [num_rows], on the host and on the device.
    batch_indices: np.ndarray
    device_batch_indices: torch.Tensor
    #: [num_rows, seq_len]: the prompt, then the generated tokens.
    input_ids: torch.Tensor
    prompt_length: int
    batch_size: int
    #: The sequence length. On static buffers, `input_ids` is longer, with padding on the left.
    length: int
    #: The rows' nodes, except on static buffers.
    batch: DecodeBatch | None = None


class HFBeamLayout:
    """Maps the search's rows to HF's layout, for code that assumes it.

    The unused rows of an input repeat its first row. An input without rows gets its prompt and padding.
    """

    def __init__(self, inputs: ModelInputs, num_beams: int, pad_token_id: int) -> None:
        self.prompt_ids = inputs.input_ids[:: inputs.rows_per_input]
        self.batch_size, self.prompt_length = self.prompt_ids.shape[:2]
        self.num_beams, self.pad_token_id = num_beams, pad_token_id

    def map_rows(self, batch_indices: np.ndarray, rows_per_input: int | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Return the search row behind each HF row, and the HF row of each search row."""
        rows_per_input, rows = rows_per_input or self.num_beams, np.arange(len(batch_indices))
        first_rows = batch_indices.searchsorted(np.arange(self.batch_size))
        hf_rows = batch_indices * rows_per_input + rows - first_rows[batch_indices]
        source_rows = np.minimum(first_rows, len(rows) - 1).repeat(rows_per_input)
        source_rows[hf_rows] = rows
        return source_rows, hf_rows

    def prepend_prompts(self, token_ids: np.ndarray, batch_indices: np.ndarray | None = None) -> torch.Tensor:
        """Return prompts + `token_ids` [num_rows, num_generated]. By default each input has equally many rows."""
        if batch_indices is None:
            batch_indices = np.arange(self.batch_size).repeat(len(token_ids) // self.batch_size)
        generated_ids = torch.from_numpy(token_ids).to(self.prompt_ids.device, torch.int64)
        return torch.cat((self.prompt_ids[batch_indices.tolist()], generated_ids), dim=1)

    def expand_input_ids(self, batch_indices: np.ndarray, input_ids: torch.Tensor) -> torch.Tensor:
        """Expand `input_ids` [num_rows, seq_len] to [batch_size × num_beams, seq_len]."""
        source_rows, _ = self.map_rows(batch_indices)
        hf_batch_indices = np.arange(self.batch_size).repeat(self.num_beams)
        expanded = input_ids[source_rows]
        if len(idle_rows := (batch_indices[source_rows] != hf_batch_indices).nonzero()[0]):
            expanded[idle_rows, : self.prompt_length] = self.prompt_ids[hf_batch_indices[idle_rows]].to(expanded.dtype)
            expanded[idle_rows, self.prompt_length :] = self.pad_token_id
        return expanded
