"""Loads a sentence encoder as an `embedding_fn`."""

from collections.abc import Callable
from functools import partial
from os import PathLike
from typing import Any

import torch
lazy from sentence_transformers import SentenceTransformer

from dbs_hf.errors import UsageError


def load_embedding_fn(name: str | PathLike[str], device: str | torch.device) -> Callable[[list[str]], Any]:
    """Load a Hub name or a directory with Sentence Transformers. Remote code is never run."""
    try:
        encoder = SentenceTransformer(str(name), device=str(device), trust_remote_code=False)
    except ImportError as error:
        raise UsageError(
            f'an embedding model needs the extra "embeddings": pip install ".[embeddings]" ({error})'
        ) from error
    except Exception as error:  # each file format and Hub client has its own exception classes
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise UsageError(f"cannot load the embedding model {str(name)!r}: {reason}") from error
    return partial(encoder.encode, show_progress_bar=False)
