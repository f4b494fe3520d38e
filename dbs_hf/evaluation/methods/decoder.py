"""Load a config's model, and decode batches of examples with any `DecodingSpec`."""

import zlib
from collections.abc import Mapping, Sequence
from functools import cache
from importlib.metadata import version

import torch

from dbs_hf.checkpoint import Checkpoint
from dbs_hf.checkpoint.fingerprint import compute_full_fingerprint
from dbs_hf.errors import UsageError
from dbs_hf.evaluation.config.schema import Config
from dbs_hf.evaluation.data import Example
from dbs_hf.evaluation.methods.encoder_cache import cache_encoder_outputs, read_clock
from dbs_hf.evaluation.methods.language_model import NGramModel
from dbs_hf.evaluation.methods.searches import SEARCH_FUNCTIONS, SearchInputs
from dbs_hf.evaluation.methods.spec import SEARCH_REVISION, DecodedResult, DecodingSpec
from dbs_hf.request import PromptTemplate


class BatchDecoder:
    def __init__(self, config: Config, language_model_texts: Sequence[str], device: torch.device) -> None:
        model = config.model
        checkpoint = Checkpoint.load(model.name, device, model.dtype, processor_options=model.processor)
        self._config, self._checkpoint, self._device = config, checkpoint, device
        self._get_language_model = cache(lambda n: NGramModel(checkpoint.target_tokens(language_model_texts), n))
        #: What the results depend on besides the config. It must be the same for all lists of a run.
        self.environment = {
            "checkpoint": compute_full_fingerprint(checkpoint.model, checkpoint.tokenizer, checkpoint.processor),
            "dtype": str(checkpoint.model.dtype).removeprefix("torch."),
            "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
            "search": SEARCH_REVISION,
            **{package: version(package) for package in ("dbs-hf", "transformers", "torch")},
        }

    def decode(self, examples: Sequence[Example], specs: Sequence[DecodingSpec]) -> list[DecodedResult]:
        """Return one n-best list per spec and example. Each spec's time includes the shared encoder pass."""
        inputs, results = self._encode_batch(examples), []
        with cache_encoder_outputs(self._checkpoint.model) as saved_seconds:
            for spec in specs:
                torch.manual_seed(zlib.crc32(f"{self._config.seed} {examples[0].fingerprint}".encode()))
                saved_seconds.clear()
                start_time = read_clock(self._device)
                lists = SEARCH_FUNCTIONS[spec.kind](inputs, **spec.options)
                seconds = (read_clock(self._device) - start_time + sum(saved_seconds.values())) / len(examples)
                for example, n_best in zip(examples, lists, strict=True):
                    candidates = [hypothesis.to_dict() for hypothesis in n_best]
                    record = {"id": example.id, "input": example.label, "candidates": candidates, "seconds": seconds}
                    results.append((spec, example.fingerprint, record))
        return results

    def validate_lengths(self, sets: Mapping[str, Sequence[Example]]) -> None:
        for name, examples in sets.items():
            if prompts := self._build_prompts(examples):
                for example, token_count in zip(examples, self._checkpoint.count_tokens(prompts), strict=True):
                    self._checkpoint.check_length(token_count, f"{name}: the input with id {example.id}")

    def dry_run(self, example: Example, specs: Sequence[DecodingSpec]) -> None:
        """Decode one token with each spec, to validate its options and keep warm-up costs out of the timings."""
        inputs = self._encode_batch([example])
        with cache_encoder_outputs(self._checkpoint.model):
            for spec in specs:
                limit = spec.options.get("max_new_tokens", 1)
                is_valid_limit = isinstance(limit, int) and 0 < limit <= inputs.remaining_positions
                options = spec.options | {"max_new_tokens": 1 if is_valid_limit else limit}
                try:
                    SEARCH_FUNCTIONS[spec.kind](inputs, **options)
                except (TypeError, ValueError) as error:
                    raise UsageError(f"cannot decode with {spec}: {error}") from error

    def _build_prompts(self, examples: Sequence[Example]) -> list[str]:
        template = PromptTemplate(self._config.model.prompt)
        prompts = [str(template.build_prompt(item.text, f"id {item.id}", item.image is not None)) for item in examples]
        return prompts if any(prompts) else []

    def _encode_batch(self, examples: Sequence[Example]) -> SearchInputs:
        images = None if self._config.task == "translation" else [example.open_image() for example in examples]
        batch = self._checkpoint.encode(self._build_prompts(examples), images)
        bos_token_id = self._checkpoint.resolve_config(self._config.generate).get("forced_bos_token_id")
        return SearchInputs(self._checkpoint, batch, examples, self._get_language_model, bos_token_id)
