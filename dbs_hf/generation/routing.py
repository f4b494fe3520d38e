"""Loads older pickles of a model whose `generate` was wrapped before `enable`. They name this function."""

from typing import Any

from dbs_hf.generation.dispatch import dispatch_wrapped_generate


def route_through(model: Any, wrapper: Any, unused: None, /, *args: Any, **kwargs: Any) -> Any:
    return dispatch_wrapped_generate(model, wrapper, *args, **kwargs)
