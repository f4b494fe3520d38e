"""Runs one call that HF's `generate` has prepared: config → search ⇄ model runner → output."""

import logging
from collections.abc import Callable
from contextlib import closing, nullcontext
from functools import partial
from typing import Any

import torch
from transformers import GenerationConfig, LogitsProcessor, PreTrainedModel, StoppingCriteria

from dbs_hf import compat
from dbs_hf.constraints import SearchConstraints
from dbs_hf.generation.config import Options, build_search_config
from dbs_hf.generation.constraints import may_override_bans
from dbs_hf.generation.inplace_processors import has_inplace_version
from dbs_hf.generation.layout import HFBeamLayout
from dbs_hf.generation.logits_processors import LogitsProcessorAdapter
from dbs_hf.generation.outputs import StepOutputCollector, build_output, build_tensors
from dbs_hf.generation.static_step import StaticLogProbStep
from dbs_hf.generation.stopping_criteria import StoppingCriteriaAdapter
from dbs_hf.runner import ModelInputs, ModelRunner, create_model_runner
from dbs_hf.runner.wrappers import AdapterNames, SyncedRunner
from dbs_hf.search import (
    BeamAllocationSearch,
    DecodeBatch,
    DiverseBeamSearch,
    LanguageModel,
    SearchConfig,
    StaggeredBeamSearch,
)

logger = logging.getLogger("dbs_hf")


def run_search(
    model: PreTrainedModel,
    inputs: ModelInputs,
    logits_processors: list[LogitsProcessor],
    stopping_criteria: list[StoppingCriteria],
    config: GenerationConfig,
    options: Options,
    synced_gpus: bool | None = None,
) -> Any:
    """Return the result of `generate`, for both the mixin and the `custom_generate` callable."""
    layout = HFBeamLayout(inputs, options["num_beams"], compat.get_pad_token_id(config, options["plain_beams"]))
    processors = LogitsProcessorAdapter(logits_processors, layout)
    collector = StepOutputCollector(config, model.config, layout)
    stopping = StoppingCriteriaAdapter(stopping_criteria, layout, collector)
    conditions = stopping.build_conditions()
    eos_token_ids, max_new_tokens = stopping.eos_token_ids, stopping.max_new_tokens
    if processors.trie_constraint and not stopping.custom_criteria:
        processors.trie_constraint.require_termination(eos_token_ids, max_new_tokens)
    compiled = options["constraints"]
    constraints = compiled and compiled.start_search(
        layout.prompt_ids, eos_token_ids, max_new_tokens, may_override_bans(logits_processors)
    )
    search_config = build_search_config(
        options, model, config, max_new_tokens, eos_token_ids, bool(collector.fields), constraints
    )
    can_stagger = processors.is_rowwise and not (conditions.stops_batch or collector.fields or constraints)
    is_synced = compat.requires_synced_gpus(model) if synced_gpus is None else synced_gpus

    with AdapterNames(model, inputs) as adapter_names:
        runner, schedule = _create_runner_and_schedule(model, inputs, config, search_config, can_stagger)
        runner = adapter_names.wrap_runner(runner)
        with (
            closing(runner),
            SyncedRunner(runner, inputs.input_ids.device) if is_synced else nullcontext(runner) as runner,
        ):
            compute_log_probs = partial(_compute_log_probs, runner, processors, collector, constraints)
            static_step = None
            is_static = not (collector.fields or constraints) and all(map(has_inplace_version, logits_processors))
            if runner.workspace and is_static:
                static_step = StaticLogProbStep(
                    runner.workspace, logits_processors, layout, search_config.forbidden_score
                )
            language_model = LanguageModel(runner, compute_log_probs, bool(logits_processors), static_step)
            lockstep_class = BeamAllocationSearch if search_config.progress_tracker else DiverseBeamSearch
            search_class = StaggeredBeamSearch if schedule == "staggered" else lockstep_class
            result = search_class(language_model, inputs.batch_size, conditions, search_config).run()

    tensors = build_tensors(result, layout, search_config)
    if not config.return_dict_in_generate:
        return tensors["sequences"]
    output = build_output(tensors | collector.fields, model, inputs, config, search_config.plain_beams)
    output.decoder, output.schedule = runner.name, schedule
    stop_settings = eos_token_ids, max_new_tokens, config.forced_eos_token_id is not None
    output.traces = result.traces and [trace.mark_truncated(*stop_settings) for trace in result.traces]
    return output


def _create_runner_and_schedule(
    model: PreTrainedModel, inputs: ModelInputs, config: GenerationConfig, search: SearchConfig, can_stagger: bool
) -> tuple[ModelRunner, str]:
    """The schedule is staggered if it is requested, the call allows it, and the runner supports it."""
    stagger = can_stagger and search.group_schedule == "staggered"
    runner = create_model_runner(model, inputs.expand_cache(model), config, search.num_beams, mixed_lengths=stagger)
    schedule = "staggered" if stagger and runner.mixed_lengths else "lockstep"
    if schedule != search.group_schedule:
        logger.info("This call needs all rows at one step, so its groups run in lockstep. The output is the same.")
    return runner, schedule


def _compute_log_probs(
    runner: ModelRunner,
    processors: LogitsProcessorAdapter,
    collector: StepOutputCollector,
    constraints: SearchConstraints | None,
    batch: DecodeBatch,
    logits: torch.Tensor,
    on_raw_log_probs: Callable[[torch.Tensor], None] | None = None,
) -> torch.Tensor:
    logits = logits.float()
    collector.add_tensor(batch, "logits", logits)
    collector.add_model_outputs(batch, runner.outputs)
    log_probs = torch.log_softmax(logits, dim=-1, out=logits)
    if on_raw_log_probs:
        on_raw_log_probs(log_probs)
    scores = constraints.process_scores(batch, log_probs, processors) if constraints else processors(batch, log_probs)
    collector.add_tensor(batch, "scores", scores)
    return constraints.add_bias(batch, scores) if constraints else scores
