"""Top-k over next-token log-probabilities, on the model's device.

A *pool* is a set of beams whose candidates are ranked together, such as one group of one input. Its candidates have
the flat indices member × num_columns + column, and are returned in that order.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch

from dbs_hf.errors import UsageError

#: A NumPy array on the host, and a tensor on any other device.
Array = Any
_FLOAT32_MIN = torch.finfo(torch.float32).min
_MAX_BLOCK_SIZE = 16
#: The block count is a multiple of this, since a CPU reduces any remainder without SIMD.
_VECTOR_SIZE = 64
#: Two rounds are faster than one if a pool has at least this many candidates, in all and per requested candidate.
_TWO_ROUND_MIN_SIZE, _TWO_ROUND_MIN_RATIO = 8192, 64
#: Noise is drawn for about this many tokens at a time, to fit a CPU's cache or to saturate a GPU.
_CPU_NOISE_CHUNK_SIZE, _GPU_NOISE_CHUNK_SIZE = 2**17, 2**23


class TopKResult(NamedTuple):
    """The best candidates of each pool. The first four fields are [pools, top_k]."""

    member_indices: np.ndarray
    token_ids: np.ndarray
    log_probs: np.ndarray
    #: The ranking key: the log-probability, plus the member's offset, plus any noise.
    scores: np.ndarray
    #: [pools]: an upper bound on the scores of the omitted candidates.
    upper_bound: np.ndarray


@dataclass(frozen=True)
class TopKRequest:
    """A request for the `top_k` best candidates of each pool. Arrays are [pools, pool_size]."""

    nodes: np.ndarray
    #: Added to each member's log-probabilities. See `compute_offsets`.
    offsets: np.ndarray
    top_k: int
    #: For sampling: the first RNG counter of each member.
    rng_counters: np.ndarray | None

    def build_arguments(self, rows: np.ndarray) -> list[np.ndarray]:
        """The arrays to upload, given the table `rows` of `nodes`. Pools of one beam need only a per-row top-k."""
        if self.rng_counters is not None:
            return [rows, self.offsets, self.rng_counters]
        return [] if rows.shape[1] == 1 else [rows, self.offsets]

    def build_result(self, outputs: list[np.ndarray], rows: np.ndarray, vocab_size: int) -> TopKResult:
        """Convert the `outputs` of `LogProbTable.run_request`."""
        if len(outputs) == 2:
            log_probs, token_ids = (output.take(rows[:, 0], 0) for output in outputs)
            members, scores = np.zeros(token_ids.shape, np.int64), log_probs + self.offsets
        else:
            log_probs, token_ids, members, *noise = outputs
            scores = sum(noise, log_probs + np.take_along_axis(self.offsets, members, 1))
        validate_scores(log_probs)
        is_complete = token_ids.shape[1] == vocab_size * rows.shape[1]
        upper_bound = np.full(len(scores), -np.inf) if is_complete else scores.min(1)
        return TopKResult(members, token_ids, log_probs, scores.astype(np.float64), upper_bound)


def compute_offsets(scores: np.ndarray) -> np.ndarray:
    """Beam `scores` [pools, pool_size] minus each pool's maximum, which keeps float32 precise at any length."""
    return (scores - scores.max(1, keepdims=True, initial=-1e300)).astype(np.float32)


def validate_scores(top_scores: np.ndarray) -> None:
    """Reject NaN and +inf. They rank first, so the top-k contains them."""
    if not (maximum := top_scores.max()) < np.inf:
        raise UsageError(
            f"The next-token scores contain {'NaN' if np.isnan(maximum) else '+inf'}. Check the model's "
            "weights, its precision (float16 can overflow), the inputs and any custom logits processor."
        )


class LogProbTable:
    """`log_probs` [rows, num_columns]. A column is a token id, or an index into its row's ascending `token_ids`."""

    def __init__(self, log_probs: torch.Tensor, token_ids: torch.Tensor | None = None) -> None:
        self.log_probs = log_probs
        self.token_ids = token_ids
        self._values = _as_array(log_probs)

    def run_request(self, request: TopKRequest, arguments: list[torch.Tensor]) -> list[torch.Tensor]:
        """`arguments` are those of `request.build_arguments`, on the device."""
        if request.rng_counters is not None:
            return self.sample_pools(request.top_k, *arguments)
        return self.compute_pool_topk(request.top_k, *arguments) if arguments else self.compute_row_topk(request.top_k)

    def compute_row_topk(self, top_k: int) -> list[torch.Tensor]:
        """The log-probabilities and token ids [rows, top_k] of each row's best columns."""
        rows = _arange_like(len(self._values), self._values)[:, None]
        if self._should_use_two_rounds(1, top_k):
            return self._gather_candidates(rows, self._compute_two_round_topk(rows, None, top_k))[:2]
        return self._gather_candidates(rows, _get_unsorted_topk(self._values, top_k))[:2]

    def compute_pool_topk(self, top_k: int, rows: torch.Tensor, offsets: torch.Tensor) -> list[torch.Tensor]:
        """The log-probabilities, token ids and member indices [pools, top_k] of each pool's best candidates."""
        pools, shifts = _as_array(rows), _as_array(offsets)
        if self._should_use_two_rounds(rows.shape[1], top_k):
            return self._gather_candidates(pools, self._compute_two_round_topk(pools, shifts, top_k))
        return self._gather_candidates(pools, _get_unsorted_topk(_flatten_pools(self._values, pools, shifts), top_k))

    def sample_pools(
        self, top_k: int, rows: torch.Tensor, offsets: torch.Tensor, rng_counters: torch.Tensor
    ) -> list[torch.Tensor]:
        """As `compute_pool_topk` after adding Gumbel noise, which is the fourth result.

        Gumbel top-k samples without replacement, also across beams and after penalties. The noise depends only on
        a member's counter and the token id, so a request with a larger `top_k` sees the same noise.
        """
        table = self._sparse_table or self
        columns = torch.arange(table.log_probs.shape[1], device=rows.device)
        chunk_size = _CPU_NOISE_CHUNK_SIZE if rows.is_cpu else _GPU_NOISE_CHUNK_SIZE
        pool_count = max(chunk_size // (rows.shape[1] * len(columns)), 1)
        parts = []
        for pools, shifts, counters in zip(*(x.split(pool_count) for x in (rows, offsets, rng_counters)), strict=True):
            token_ids = columns if table.token_ids is None else table.token_ids[pools]
            noise = _compute_gumbel_noise(counters[:, :, None] + token_ids)
            scores = table.log_probs[pools].add_(shifts[:, :, None]).add_(noise).flatten(1)
            indices = scores.topk(min(top_k, scores.shape[1]), sorted=False).indices.sort().values
            candidates = table._gather_candidates(_as_array(pools), _as_array(indices))
            parts.append([*candidates, noise.flatten(1).gather(1, indices)])
        return [torch.cat(field) for field in zip(*parts, strict=True)]

    @cached_property
    def _sparse_table(self) -> LogProbTable | None:
        """Only the finite entries, if they are few. On an accelerator, counting them would cost a transfer."""
        if not is_host(self.log_probs.device):
            return None
        max_count = max(int(np.count_nonzero(row != -np.inf)) for row in self.log_probs.numpy())
        return LogProbTable(*self.compute_row_topk(max_count + 1)) if 8 * max_count < self.log_probs.shape[1] else None

    def _gather_candidates(self, rows: Array, indices: Array) -> list[torch.Tensor]:
        """The log-probabilities, token ids and member indices at the flat `indices` [pools, n], sorted by index."""
        indices = np.sort(indices) if isinstance(indices, np.ndarray) else indices.sort().values
        num_columns = self.log_probs.shape[1]
        members, columns = indices // num_columns, indices % num_columns
        cells = _gather_columns(rows, members), columns
        token_ids = columns if self.token_ids is None else _as_array(self.token_ids)[cells]
        return [torch.as_tensor(field) for field in (self._values[cells], token_ids, members)]

    def _should_use_two_rounds(self, pool_size: int, top_k: int) -> bool:
        min_size = max(_TWO_ROUND_MIN_RATIO * top_k, _TWO_ROUND_MIN_SIZE)
        return (pool_size > 1 or self.log_probs.is_cpu) and pool_size * self.log_probs.shape[1] >= min_size

    @cached_property
    def _block_maxima(self) -> Array:
        """[rows, num_blocks]. Block j has the columns j, j + num_blocks, and so on."""
        num_rows, num_columns = self.log_probs.shape
        num_blocks = min(-(-num_columns // (_MAX_BLOCK_SIZE * _VECTOR_SIZE)) * _VECTOR_SIZE, num_columns)
        aligned = num_columns - num_columns % num_blocks
        maxima = self.log_probs[:, :aligned].view(num_rows, -1, num_blocks).amax(1)
        maxima[:, : num_columns - aligned].clamp_(min=self.log_probs[:, aligned:])
        return _as_array(maxima)

    def _compute_two_round_topk(self, rows: Array, offsets: Array | None, top_k: int) -> Array:
        """The `top_k` best candidates lie in the `top_k` blocks with the highest maxima, and maxima are cheap."""
        maxima = self._block_maxima
        num_columns, num_blocks = self.log_probs.shape[1], maxima.shape[1]
        blocks = _get_unsorted_topk(maxima if offsets is None else _flatten_pools(maxima, rows, offsets), top_k)
        members, first_columns = blocks // num_blocks, blocks % num_blocks
        block_size = -(-num_columns // num_blocks)
        starts = _gather_columns(rows, members) * num_columns + first_columns
        cells = starts[:, :, None] + num_blocks * _arange_like(block_size, blocks)
        # A block's last column may be past the end of the row. It must rank below even the tokens at −inf.
        is_past_end = first_columns >= num_columns - (block_size - 1) * num_blocks
        cells[:, :, -1] *= ~is_past_end
        scores = self._values.take(cells)
        if offsets is not None:
            scores += _gather_columns(offsets, members)[:, :, None]
        scores = scores.clip(min=_FLOAT32_MIN)
        where: Any = np.where if isinstance(scores, np.ndarray) else torch.where
        scores[:, :, -1] = where(is_past_end, -np.inf, scores[:, :, -1])
        best = _get_unsorted_topk(scores.reshape(len(rows), -1), top_k)
        first_indices = _gather_columns(members * num_columns + first_columns, best // block_size)
        return first_indices + best % block_size * num_blocks


def compute_topk(scores: torch.Tensor, top_k: int) -> tuple[torch.Tensor, torch.Tensor]:
    """`scores.topk(top_k)`, about twice as fast for long rows on a CPU."""
    values, token_ids = LogProbTable(scores.contiguous()).compute_row_topk(top_k)
    values, order = values.sort(descending=True)
    return values, token_ids.gather(1, order)


def is_host(device: torch.device) -> bool:
    """Whether NumPy can read the device's memory without a copy."""
    return device.type == "cpu"


def _as_array(tensor: torch.Tensor) -> Array:
    """On the host, a NumPy view of `tensor`: a NumPy call has a third of the overhead of a PyTorch call."""
    return tensor.numpy() if tensor.is_cpu else tensor


def _arange_like(stop: int, like: Array) -> Array:
    return np.arange(stop) if isinstance(like, np.ndarray) else torch.arange(stop, device=like.device)


def _gather_columns(values: Array, indices: Array) -> Array:
    if isinstance(values, np.ndarray):
        return values[np.arange(len(values))[:, None], indices]
    return values.gather(1, indices)


def _get_unsorted_topk(values: Array, top_k: int) -> Array:
    """The indices of each row's `top_k` highest values, in any order. NaN ranks first."""
    return _as_array(torch.as_tensor(values).topk(min(top_k, values.shape[1]), sorted=False).indices)


def _flatten_pools(values: Array, rows: Array, offsets: Array) -> Array:
    """[pools, pool_size × num_columns]: each pool's `rows` of `values`, plus their `offsets`."""
    scores = values[rows]
    scores += offsets[:, :, None]
    return scores.reshape(len(rows), -1)


def _compute_gumbel_noise(counters: torch.Tensor) -> torch.Tensor:
    """Standard Gumbel noise as a function of int64 `counters`, which it overwrites, by Steele et al.'s SplitMix64."""
    bits = counters.mul_(0x9E3779B97F4A7C15 - 2**64)
    for shift, multiplier in (30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64):
        bits.bitwise_xor_((bits >> shift).bitwise_and_(2 ** (64 - shift) - 1)).mul_(multiplier)
    uniform = bits.float().abs_().mul_(2.0**-63).clamp_(2.0**-63, 1 - 2.0**-24)
    return uniform.neg_().log1p_().neg_().log_().neg_()
