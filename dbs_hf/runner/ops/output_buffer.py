"""A reusable buffer for large matmul outputs, such as the logits of many rows.

malloc maps each block of over 32 MB anew, and the page faults can cost a fifth of a step.
"""

import weakref
from collections.abc import Callable

import numpy as np
import torch

MAX_CHUNK_BYTES = 31 << 20
#: Each chunk reads all the weights, so chunking is slower below this many rows per chunk.
MIN_ROWS = 48


class OutputBuffer:
    """One layer's output buffer for one search. It is reused only when no tensor refers to it."""

    def __init__(self) -> None:
        self._buffer = np.empty(0, np.uint8)
        self._view_ref: Callable[[], np.ndarray | None] = lambda: None

    def matmul(
        self, multiply: Callable[[torch.Tensor], torch.Tensor], x: torch.Tensor, out_features: int
    ) -> torch.Tensor:
        """Return `multiply(x)` (..., out_features), computed in chunks if it exceeds `MAX_CHUNK_BYTES`."""
        num_rows = x.numel() // x.shape[-1]
        num_bytes = num_rows * out_features * x.element_size()
        num_chunks = -(-num_bytes // MAX_CHUNK_BYTES)
        if num_chunks == 1 or num_rows < num_chunks * MIN_ROWS or self._view_ref() is not None:
            return multiply(x)
        if len(self._buffer) < num_bytes:
            self._buffer = np.empty(num_bytes, np.uint8)
        view = self._buffer[:num_bytes]
        self._view_ref = weakref.ref(view)  # the tensor's storage keeps `view` alive
        output = torch.from_numpy(view).view(x.dtype).view(num_rows, out_features)
        x_chunks = x.reshape(num_rows, -1).chunk(num_chunks)
        for x_chunk, output_chunk in zip(x_chunks, output.chunk(num_chunks), strict=True):
            output_chunk.copy_(multiply(x_chunk))
        return output.view(*x.shape[:-1], out_features)
