"""Examples from a data set that `datasets.load_dataset` opens."""

from pathlib import Path
from typing import Any

lazy import datasets
lazy from datasets.packaged_modules.cache.cache import Cache
lazy from huggingface_hub import constants

from dbs_hf.errors import DataError
from dbs_hf.evaluation.data.example import Example
from dbs_hf.evaluation.data.tables import Columns, parse_rows
from dbs_hf.files.tables import find_column


def read_hub(name: str, subset: str | None, split: str, revision: str | None, columns: Columns) -> list[Example]:
    try:
        builder = datasets.load_dataset_builder(name, subset, revision=revision)
        if revision and isinstance(builder, Cache):
            builder = _select_cached_revision(builder, name, revision)
        builder.download_and_prepare()
        rows = builder.as_dataset(split)
    except (OSError, ValueError, RuntimeError, datasets.exceptions.DatasetsError) as error:
        reason = str(error)
        if "scripts are no longer supported" in reason:
            reason = (
                "it has a loading script, which is never executed. Try its Parquet copy: revision: refs/convert/parquet"
            )
        raise DataError(f"cannot load the data set {name}: {reason}") from error
    # Decoding an unused audio or video column would need further libraries.
    rows = rows.select_columns(list({_find_top_level_column(rows.column_names, item, name) for item in columns.names}))
    for column, feature in rows.features.items():
        if isinstance(feature, datasets.Image):
            rows = rows.cast_column(column, datasets.Image(decode=False))
    return parse_rows(rows, columns, name)


def _find_top_level_column(names: list[str], name: str, data_set_name: str) -> str:
    if column := find_column(names, name, data_set_name) or find_column(names, name.partition(".")[0], data_set_name):
        return column
    raise DataError(f"{data_set_name} has no column {name!r}; it has {', '.join(names)}")


def _select_cached_revision(builder: Any, name: str, revision: str) -> Any:
    """Without the Hub, `datasets` ignores `revision` and opens the most recently cached commit.

    Its cache is CONFIG/VERSION/COMMIT. The cache of `huggingface_hub` maps a branch or a tag to its commit.
    """
    ref_path = Path(constants.HF_HUB_CACHE, f"datasets--{name.replace('/', '--')}", "refs", revision)
    commit = ref_path.read_text().strip() if ref_path.is_file() else revision
    directories = sorted(Path(builder.cache_dir).parents[1].glob("*/*/"))
    directory = next((path for path in directories if path.name == commit), None)
    if directory is None:
        cached = ", ".join(path.name for path in directories)
        raise ConnectionError(
            f"the Hub is unreachable and the revision {revision} is not cached; the cache has {cached}"
        )
    return Cache(
        repo_id=name,
        dataset_name=builder.dataset_name,
        config_name=builder.config.name,
        version=directory.parent.name,
        hash=commit,
    )
