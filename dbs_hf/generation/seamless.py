"""SeamlessM4T's speech models, whose `generate` runs a text stage and then a speech stage.

It routes a keyword by its prefix, `text_` or `speech_`, and passes one without a prefix to both stages. The text stage
calls Transformers' `generate` directly, so the mixin must dispatch it from outside.
"""

import inspect
from collections.abc import Callable
from typing import Any

from transformers import PreTrainedModel

from dbs_hf.generation.config import DBS_OPTIONS, omit_keys

#: Without a prefix, these apply to the text stage alone.
_TEXT_STAGE_OPTIONS = (*DBS_OPTIONS, "num_return_sequences", "generation_config", "custom_generate", "tokenizer")


def has_speech_stage(model: PreTrainedModel) -> bool:
    return model.config.model_type.startswith("seamless_m4t") and hasattr(model, "t2u_model")


def get_text_stage_kwargs(kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return the keywords of the text stage without their prefix, and the other keywords unchanged."""
    prefixed = [name for name in kwargs if name.startswith("text_")]
    return omit_keys(kwargs, *prefixed) | {name.removeprefix("text_"): kwargs[name] for name in prefixed}


def bind_speech_stage(
    model: PreTrainedModel, hf_generate: Callable[..., Any], kwargs: dict[str, Any]
) -> Callable[..., Any]:
    """Return `hf_generate` such that the speech stage follows the caller's `kwargs`, whatever the text stage gets."""
    parameter_names = inspect.signature(model.dbs_base_generate).parameters

    def add_prefix(prefix: str, values: dict[str, Any]) -> dict[str, Any]:
        return {
            name if name in parameter_names or name.startswith("speech_") else prefix + name: value
            for name, value in values.items()
        }

    shared = omit_keys(kwargs, *_TEXT_STAGE_OPTIONS, *(name for name in kwargs if name.startswith("text_")))
    speech_kwargs = add_prefix("speech_", shared)
    return lambda *args, **text_kwargs: hf_generate(*args, **speech_kwargs | add_prefix("text_", text_kwargs))
