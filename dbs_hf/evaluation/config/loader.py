"""Load a YAML file, apply command-line overrides, and validate the result as a `Config`."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from dbs_hf.errors import UsageError, require_integer
from dbs_hf.evaluation.config.schema import CONFIG_VERSION, Config
from dbs_hf.evaluation.metrics import QUALITY_METRICS, References, check_metrics
from dbs_hf.evaluation.tuning import apply_tuning_from_run
from dbs_hf.files import read_text


class _Loader(yaml.SafeLoader):
    """Rejects duplicate keys, of which PyYAML silently keeps the last."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen_keys = set()
        for key, _ in node.value:
            if str(key.value) in seen_keys:
                raise yaml.MarkedYAMLError(problem=f"duplicate key {key.value}", problem_mark=key.start_mark)
            seen_keys.add(str(key.value))
        return super().construct_mapping(node, deep)


class _Dumper(yaml.SafeDumper):
    """Quotes strings that `_Loader` would parse as floats."""


for _class in _Loader, _Dumper:  # PyYAML follows YAML 1.1, in which 5e-1 is a string
    _class.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), None)


def dump_config(config: Config) -> str:
    content = config.model_dump(mode="json", exclude_none=True)
    return yaml.dump(content, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def load_config(
    path: Path, overrides: Sequence[str] = (), data_directory: Path | None = None, limit: int | None = None
) -> Config:
    """`overrides` are `dotted.key=value` strings, and `limit` caps the size of each validation and test set.

    `data.root` becomes the first of: `data_directory`; the config's value, relative to the config file; `DBS_HF_DATA`;
    the working directory. The value in a run directory's config is skipped if that path no longer exists.
    """
    content = _parse_yaml(read_text(path), str(path))
    if not isinstance(content, dict):
        raise UsageError(f"{path} is not a config: expected a YAML mapping")
    for override in overrides:
        content = _apply_override(content, override)
    if isinstance(version := content.get("format_version"), int) and version > CONFIG_VERSION:
        raise UsageError(f"{path} has format_version {version}, which needs a later release of dbs-hf")
    try:
        config = Config.model_validate(content)
    except ValidationError as error:
        raise UsageError(f"{path}: {'; '.join(_format_error(item, content) for item in error.errors())}") from error

    metrics = [*config.metrics, config.tuning_metric]
    if unknown := [name for name in metrics if name not in QUALITY_METRICS]:
        raise UsageError(f"{path}: unknown metric {unknown[0]!r}; choose from {', '.join(QUALITY_METRICS)}")
    check_metrics(metrics)
    if config.scoring.language and "bleu" in metrics:
        References([["a"]], config.scoring.language).scorer("bleu")  # raises if that tokenizer is not installed

    root = path.parent / config.data.root.expanduser() if config.data.root else None
    if root and is_run_config(path) and not root.is_dir():
        root = None
    root = Path(data_directory or root or os.environ.get("DBS_HF_DATA", "")).expanduser().resolve()
    data: dict[str, Any] = config.data.model_dump() | {"root": root}
    if limit is not None:
        require_integer("--limit", limit, 1)
        for source in filter(None, [data["validation"], *data["test"].values()]):
            source["limit"] = min(limit, source["limit"] or limit)
    return apply_tuning_from_run(config.model_copy(update={"data": config.data.model_validate(data)}))


def is_run_config(path: Path) -> bool:
    """Whether `path` is the config that a run wrote to its run directory."""
    return path.name == "config.yaml" and path.with_name("run.json").exists()


def _parse_yaml(text: str, location: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UsageError(f"{location}{line}: {error.problem}") from error
    except yaml.YAMLError as error:
        raise UsageError(f"{location}: {error}") from error


def _apply_override(content: dict[str, Any], override: str) -> dict[str, Any]:
    """Return a copy of `content` with one key replaced. The value `null` removes the key."""
    dotted_key, separator, text = override.partition("=")
    if not separator:
        raise UsageError(f"--set takes KEY=VALUE, got {override!r}")
    key, _, subkey = dotted_key.partition(".")
    section = content.get(key) or {}
    if subkey and not isinstance(section, dict):
        raise UsageError(f"--set {override}: {key} is not a mapping")
    value = _apply_override(section, f"{subkey}={text}") if subkey else _parse_yaml(text, f"--set {override}")
    return {name: item for name, item in (content | {key: value}).items() if name != key or value is not None}


def _format_error(error: ErrorDetails, content: Any) -> str:
    keys = []
    for key in error["loc"]:
        if isinstance(content, dict) and key not in content and key == content.get("format"):
            continue  # Pydantic includes the tag of a discriminated union in the location
        keys.append(str(key))
        content = content.get(key) if isinstance(content, dict) else None
    location = ".".join(keys)
    if error["type"] == "extra_forbidden":
        return f"unknown key {location}"
    if error["type"] == "missing":
        return f"{location} is missing"
    message = error["msg"].removeprefix("Value error, ")
    return f"{location}: {message}" if location else message
