"""`output_token_logprobs` for greedy decoding and plain sampling. HF's loop runs them, so their output is unchanged."""

import copy
from functools import partial
from typing import Any

import torch
from transformers import PreTrainedModel, StoppingCriteriaList

from dbs_hf import compat
from dbs_hf.errors import UsageError
from dbs_hf.runner import generate_on_copy


def generate_with_token_logprobs(model: PreTrainedModel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Return the output of HF's `generate`, with the field `token_logprobs` added."""
    recorder, model = _LoopRecorder(), copy.copy(model)
    compat.intercept_decoding_loop(model, recorder.store_logits, recorder.wrap_criteria)
    generate = partial(generate_on_copy, model) if model.dbs_quantization else model.dbs_base_generate
    output = generate(*args, **kwargs)
    if recorder.loop_count != 1:
        raise UsageError(
            f"`output_token_logprobs` needs one run of HF's decoding loop, but this call to {type(model).__name__} "
            f"made {recorder.loop_count}. For long audio, `dbs_hf.Checkpoint` decodes one segment at a time."
        )
    output["token_logprobs"] = recorder.build_token_logprobs()
    return output


class _LoopRecorder(StoppingCriteriaList):
    """Sees each step's logits as the first logits processor, and its selected tokens as the stopping criteria."""

    def __init__(self) -> None:
        super().__init__()
        self.loop_count = 0
        self._log_probs: torch.Tensor | None = None
        #: For each step [rows]: the selected tokens' log-probabilities, and which rows were unfinished before it.
        self._values: list[torch.Tensor] = []
        self._is_open: list[torch.Tensor] = []

    def wrap_criteria(self, criteria: StoppingCriteriaList) -> StoppingCriteriaList:
        self[:], self._values, self._is_open = criteria, [], []
        self.loop_count += 1
        return self

    def store_logits(self, input_ids: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        self._require_single_steps(self._log_probs is None)
        self._log_probs = logits.log_softmax(-1)
        return logits

    def __call__(self, input_ids: torch.Tensor, scores: Any, **kwargs: Any) -> torch.Tensor:
        log_probs, self._log_probs = self._log_probs, None
        self._require_single_steps(log_probs is not None)
        assert log_probs is not None
        # The pad token of a finished row may lie outside the vocabulary.
        self._values.append(log_probs.gather(1, input_ids[:, -1:].clamp(0, log_probs.shape[1] - 1))[:, 0])
        is_done = super().__call__(input_ids, scores, **kwargs)
        self._is_open = self._is_open or [torch.ones_like(is_done)]
        self._is_open.append(self._is_open[-1] & ~is_done)
        return is_done

    def build_token_logprobs(self) -> torch.Tensor:
        """HF's loop may run a step past the end and then discard it, so steps with no open row are dropped."""
        is_open = torch.stack(self._is_open[:-1], dim=1)
        return torch.stack(self._values, dim=1).where(is_open, 0)[:, is_open.any(0)]

    def _require_single_steps(self, is_in_order: bool) -> None:
        if not is_in_order:
            raise UsageError("`output_token_logprobs` cannot be used with assisted decoding")
