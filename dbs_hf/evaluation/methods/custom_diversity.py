"""A custom diversity class, named in a config as `module:Class`, or as `{name: module:Class, ARGUMENT: VALUE}`."""

import inspect
import pkgutil
from pathlib import Path
from typing import Any

import dbs_hf  # its attributes import torch lazily
from dbs_hf.errors import UsageError


def get_import_path(diversity: Any) -> str:
    """Return the import path in a value of the option `diversity`, or "" for a built-in function."""
    name = diversity.get("name") if isinstance(diversity, dict) else diversity
    return name if isinstance(name, str) and {".", ":"} & set(name) else ""


def build_diversity(diversity: Any) -> Any:
    """Convert a config's `diversity` to the argument of `generate`."""
    if not (path := get_import_path(diversity)):
        return diversity
    kwargs = {key: value for key, value in diversity.items() if key != "name"} if isinstance(diversity, dict) else {}
    return _import_class(path)(**kwargs)


def read_source_files(path: str) -> list[str]:
    """Return the hex-encoded source files of the class and of its user-defined bases."""
    classes = [base for base in _import_class(path).__mro__ if base not in dbs_hf.DiversityLogitsProcessor.__mro__]
    files = [inspect.getfile(base) for base in classes if not base.__module__.startswith("dbs_hf.")]
    return [Path(file).read_bytes().hex() for file in files]


def _import_class(path: str) -> type:
    try:
        cls = pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise UsageError(f"cannot import the diversity class {path}: {error}") from error
    if not (isinstance(cls, type) and issubclass(cls, dbs_hf.DiversityLogitsProcessor)):
        raise UsageError(f"{path} is not a subclass of dbs_hf.DiversityLogitsProcessor")
    return cls
