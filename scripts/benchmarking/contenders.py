"""How each contender runs one batch of a workload."""

import os
import random
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from unittest import mock

import torch

from benchmarking import models
from benchmarking.peers import CACHE_DIRECTORY
from benchmarking.workloads import CT2, CT2_INT8, DBS_CONTENDERS, DBS_FLOAT32, DBS_INT8, OLD_GROUP, Workload

#: (batch index, options that override the workload's) → the output, on the host
type BatchRunner = Callable[[int, dict[str, Any]], Any]


def get_model(contender: str, workload: Workload, device: str) -> Any:
    if workload.build_dtype:
        return models.build_random_model(workload.model, workload.build_dtype, device)
    return models.load_model(workload.model, device, **({"dtype": torch.float32} if contender == DBS_FLOAT32 else {}))


def build_batch_runner(contender: str, workload: Workload, sentences: list[str], device: str) -> BatchRunner:
    batches = models.build_batches(workload, sentences)
    if contender in (CT2, CT2_INT8):
        return _build_ctranslate2_runner(workload, batches, device, "int8" if contender == CT2_INT8 else "float32")
    model = get_model(contender, workload, device)
    options = _build_options(contender, workload)
    allowed_sequences = _build_item_ids(model.config.eos_token_id) if workload.mode == "trie" else []
    if allowed_sequences:
        options["prefix_allowed_tokens_fn"] = _build_prefix_function(allowed_sequences, workload.prompt_tokens)
    if contender in DBS_CONTENDERS:
        import dbs_hf  # not importable under the old Transformers

        tokenizer = models.load_tokenizer(workload.model) if workload.model in models.TEXT_CHECKPOINTS else None
        enable_options: dict[str, Any] = {"quantization": "int8"} if contender == DBS_INT8 else {}
        dbs_hf.enable(model, tokenizer, plain_beams=workload.num_groups == 1, **enable_options)
        trie = dbs_hf.Trie(allowed_sequences) if allowed_sequences else None

    def run_batch(batch_index: int, overrides: dict[str, Any]) -> Any:
        inputs = {name: tensor.to(device) for name, tensor in batches[batch_index].items()}
        call_options = options | overrides
        if call_options.pop("use_trie", False):
            call_options["allowed_sequences"] = trie
        if call_options["do_sample"]:
            torch.manual_seed(0)
        with ExitStack() as stack:
            if environment := call_options.pop("environment", None):
                stack.enter_context(mock.patch.dict(os.environ, environment))
            if workload.mode == "general":  # a model with a hook gets the general model runner
                stack.enter_context(model.register_forward_hook(lambda module, inputs, output: None))
            return model.generate(**inputs, **call_options).cpu()

    return run_batch


def _build_options(contender: str, workload: Workload) -> dict[str, Any]:
    options: dict[str, Any] = {"num_beams": workload.num_beams, "num_return_sequences": workload.num_beams}
    options |= {"do_sample": False, "max_new_tokens": workload.new_tokens} | workload.options
    if contender in DBS_CONTENDERS and workload.mode == "auto":
        options["diversity"] = "auto"
        del options["num_beams"]
    elif contender in (*DBS_CONTENDERS, OLD_GROUP) and workload.num_groups > 1:
        options |= {"num_beam_groups": workload.num_groups, "diversity_penalty": workload.diversity_penalty}
    return options


def _build_item_ids(eos_token_id: int) -> list[list[int]]:
    """Return semantic ids as recommenders use them: three codes of 256 values each."""
    codes = random.Random(0).sample(range(256**3), 50_000)
    return [[1000 + code % 256, 2000 + code // 256 % 256, 3000 + code // 256**2, eos_token_id] for code in codes]


def _build_prefix_function(sequences: list[list[int]], prompt_length: int) -> Callable[[int, torch.Tensor], list[int]]:
    root: dict[int, Any] = {}
    for sequence in sequences:
        node = root
        for token_id in sequence:
            node = node.setdefault(token_id, {})

    def get_allowed_tokens(batch_index: int, token_ids: torch.Tensor) -> list[int]:
        node = root
        for token_id in token_ids[prompt_length:].tolist():
            node = node.get(token_id, {})
        return list(node) or sequences[0][-1:]  # 4.56.2 rejects an empty list

    return get_allowed_tokens


def _build_ctranslate2_runner(
    workload: Workload, batches: list[models.Batch], device: str, compute_type: str
) -> BatchRunner:
    """Standard beam search with the same `num_beams`. For int8, CTranslate2 quantizes the weights as it loads them."""
    import ctranslate2

    directory = CACHE_DIRECTORY / f"ctranslate2-{workload.model}"
    if not (directory / "model.bin").exists():
        converter = ctranslate2.converters.TransformersConverter(models.resolve_checkpoint(workload.model))
        converter.convert(str(directory), quantization="float32", force=True)
    tokenizer = models.load_tokenizer(workload.model)
    rows = [zip(batch["input_ids"], batch["attention_mask"], strict=True) for batch in batches]
    tokens = [[tokenizer.convert_ids_to_tokens(ids[mask == 1].tolist()) for ids, mask in batch] for batch in rows]
    engine = {"device": device.split(":")[0], "compute_type": compute_type, "intra_threads": torch.get_num_threads()}
    options = {"beam_size": workload.num_beams, "num_hypotheses": workload.num_beams}
    if workload.model == "t5-small":
        translator = ctranslate2.Translator(str(directory), **engine)
        return lambda batch_index, overrides: translator.translate_batch(
            tokens[batch_index], max_decoding_length=workload.new_tokens, **options
        )
    options["min_length"] = workload.options.get("min_new_tokens", 0)
    generator = ctranslate2.Generator(str(directory), **engine)
    return lambda batch_index, overrides: generator.generate_batch(
        tokens[batch_index], max_length=workload.new_tokens, include_prompt_in_result=False, **options
    )
