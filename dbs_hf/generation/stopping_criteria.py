"""Converts stopping criteria to the search's `StopConditions`: EOS ids, limits, and per-sequence or per-batch tests."""

import inspect
import io
import pickle
from collections.abc import MutableMapping, MutableSequence, MutableSet
from contextlib import suppress
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedTokenizerBase, ProcessorMixin, StoppingCriteria
from transformers.generation import EosTokenCriteria, MaxLengthCriteria, MaxTimeCriteria, StopStringCriteria

from dbs_hf.errors import UsageError
from dbs_hf.generation.layout import HFBeamLayout
from dbs_hf.generation.outputs import StepOutputCollector
from dbs_hf.search import StopConditions

_BUILTIN_CRITERIA = (EosTokenCriteria, MaxLengthCriteria, MaxTimeCriteria)
#: Code, and objects that are too large to copy. A snapshot assumes that they are constant, and its copies share them.
_SHARED_TYPES = (type, FunctionType, ModuleType, torch.nn.Module, PreTrainedTokenizerBase, ProcessorMixin)
_MUTABLE_TYPES = (MutableSequence, MutableMapping, MutableSet, torch.Tensor, np.ndarray)


class StoppingCriteriaAdapter:
    """The stopping criteria of one call."""

    def __init__(self, criteria: list[StoppingCriteria], layout: HFBeamLayout, collector: StepOutputCollector) -> None:
        eos, limits, self._timers = ([c for c in criteria if type(c) is cls] for cls in _BUILTIN_CRITERIA)
        self.custom_criteria = [_CustomCriterion(c, collector) for c in criteria if type(c) not in _BUILTIN_CRITERIA]
        self.max_new_tokens: int = max(min(limit.max_length for limit in limits) - layout.prompt_length, 1)
        self.eos_token_ids = frozenset(i for criterion in eos for i in criterion.eos_token_id.flatten().tolist())
        self._layout = layout
        #: [batch_size × num_beams, num_generated]: the token ids of the groups' beams. Finished beams are padded.
        self._beam_token_ids = np.empty((layout.batch_size * layout.num_beams, 0), np.int64)
        #: The criteria that stopped the batch.
        self._triggered: list[_CustomCriterion] = []

    def build_conditions(self) -> StopConditions:
        stops_sequence = self._stops_sequence if self.custom_criteria else None
        stops_batch = self._stops_batch if self.custom_criteria or self._timers else None
        return StopConditions(self.eos_token_ids, stops_sequence, stops_batch, self._backfill_may_stop)

    def _stops_sequence(self, batch_indices: np.ndarray, token_ids: np.ndarray) -> np.ndarray:
        """Evaluate the criteria on candidates, in chunks of `num_beams` per input."""
        layout, is_stopped = self._layout, np.zeros(len(batch_indices), bool)
        chunks = (np.arange(len(batch_indices)) - batch_indices.searchsorted(batch_indices)) // layout.num_beams
        for chunk in range(chunks.max() + 1):
            rows = chunks == chunk
            indices = batch_indices[rows]
            input_ids = layout.expand_input_ids(indices, layout.prepend_prompts(token_ids[rows], indices))
            for criterion in self.custom_criteria:
                is_stopped[rows] |= criterion.stops_sequences(input_ids, layout.map_rows(indices)[1])
        return is_stopped

    def _stops_batch(self, slots: np.ndarray, token_ids: np.ndarray) -> bool:
        if scalar_criteria := [criterion for criterion in self.custom_criteria if criterion.is_scalar]:
            self._beam_token_ids = self._pad_beams(token_ids.shape[1])
            self._beam_token_ids[slots] = token_ids
            input_ids = self._layout.prepend_prompts(self._beam_token_ids)
            self._triggered = [criterion for criterion in scalar_criteria if criterion.stops_batch(input_ids)]
        return bool(self._triggered) or self._is_timed_out()

    def _backfill_may_stop(self, batch_indices: np.ndarray, token_ids: np.ndarray) -> bool:
        """Whether a criterion that stopped the groups would also stop the backfill beams, which it has not seen."""
        if not self._triggered or self._is_timed_out():
            return True
        num_steps = token_ids.shape[1]
        groups, backfill = self._pad_beams(num_steps), self._pad_beams(num_steps)
        backfill[self._layout.map_rows(batch_indices)[1]] = token_ids
        group_ids, backfill_ids = map(self._layout.prepend_prompts, (groups, backfill))
        # If a replay does not stop the groups' beams either, then the criterion does not depend on the tokens alone.
        return any(c.replay(backfill_ids, num_steps) or not c.replay(group_ids, num_steps) for c in self._triggered)

    def _pad_beams(self, length: int) -> np.ndarray:
        padding = (0, 0), (0, length - self._beam_token_ids.shape[1])
        return np.pad(self._beam_token_ids, padding, constant_values=self._layout.pad_token_id)

    def _is_timed_out(self) -> bool:
        return any(timer(torch.empty(1, 0, device="cpu"), None) for timer in self._timers)


class _CustomCriterion:
    """`stop_strings`, or a user's criterion, whose return shape is unknown until its first call.

    A per-row criterion is evaluated on candidates. A scalar one gets the selected beams once per step, as in HF's
    group beam search, and stops the batch if it is stateful. Until its state changes, a copy of it is evaluated on
    each candidate alone, so that sequences stop independently.
    """

    def __init__(self, criterion: StoppingCriteria, collector: StepOutputCollector) -> None:
        self._criterion, self._collector = criterion, collector
        self.is_scalar = False
        self._initial_state = _Snapshot(None if type(criterion) is StopStringCriteria else criterion)
        self._is_stateful = False
        #: The first call gets the first step's selected beams, so its result serves for that step's `stops_batch`.
        self._first_result: bool | None = None

    def stops_sequences(self, input_ids: torch.Tensor, rows: np.ndarray) -> np.ndarray:
        """Return whether the criterion stops each of `input_ids[rows]`."""
        if not self.is_scalar:
            result = self._evaluate(self._criterion, input_ids)
            if len(result) == len(input_ids):
                return result[rows]
            if len(result) != 1:
                name = type(self._criterion).__name__
                raise UsageError(f"`stopping_criteria`: {name} returned {len(result)} values for {len(input_ids)} rows")
            self.is_scalar, self._first_result = True, bool(result[0])
        if not self._detect_state():
            copy = self._initial_state.restore()
            snapshot = _Snapshot(copy)
            with suppress(Exception):  # it needs the whole batch; any other error recurs in `stops_batch`
                results = [self._evaluate(copy, input_ids[row, None]).all() for row in rows.tolist()]
                if snapshot.matches(copy):
                    return np.array(results)
            self._is_stateful = True
        return np.zeros(len(rows), bool)

    def stops_batch(self, input_ids: torch.Tensor) -> bool:
        result, self._first_result = self._first_result, None
        if result is None:
            result = bool(self._evaluate(self._criterion, input_ids).all())
        return result and self._detect_state()

    def replay(self, input_ids: torch.Tensor, num_steps: int) -> bool:
        """Whether a fresh copy stops in any of the last `num_steps` steps. True if the criterion cannot be copied."""
        if self._initial_state.data is None:
            return True
        copy, length = self._initial_state.restore(), input_ids.shape[1]
        return any(self._evaluate(copy, input_ids[:, :end]).all() for end in range(length - num_steps + 1, length + 1))

    def _detect_state(self) -> bool:
        self._is_stateful = self._is_stateful or not self._initial_state.matches(self._criterion)
        return self._is_stateful

    def _evaluate(self, criterion: StoppingCriteria, input_ids: torch.Tensor) -> np.ndarray:
        result = criterion(input_ids, self._collector.fields.get("scores"))
        return torch.as_tensor(result).bool().flatten().cpu().numpy()


class _Snapshot:
    """The pickled attributes and closure variables of a callable. `data` is None if it cannot be copied."""

    def __init__(self, criterion: Any) -> None:
        function = criterion if inspect.isroutine(criterion) else type(criterion).__call__
        variables = [cell.cell_contents for cell in getattr(function, "__closure__", None) or ()]
        self._shared_objects: list[Any] = []
        self.data: bytes | None = None
        if any(isinstance(variable, _MUTABLE_TYPES) for variable in variables):  # a copy would mutate these too
            return
        pickler: Any = pickle.Pickler(buffer := io.BytesIO())
        pickler.persistent_id = self._share_object
        with suppress(TypeError, AttributeError, RuntimeError, pickle.PicklingError):  # such as for locks and files
            pickler.dump((criterion, variables))
            self.data = buffer.getvalue()

    def matches(self, criterion: Any) -> bool:
        return self.data is not None and _Snapshot(criterion).data == self.data

    def restore(self) -> Any:
        """Return a new object in the state of the snapshot."""
        unpickler: Any = pickle.Unpickler(io.BytesIO(self.data or b""))
        unpickler.persistent_load = self._shared_objects.__getitem__
        return unpickler.load()[0]

    def _share_object(self, value: Any) -> int | None:
        if not isinstance(value, _SHARED_TYPES):
            return None
        self._shared_objects.append(value)
        return len(self._shared_objects) - 1
