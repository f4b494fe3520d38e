"""Data source configs: the format to read, and the selection of examples."""

import hashlib
import io
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

from PIL import Image
from pydantic import Field, NonNegativeInt, PositiveInt

from dbs_hf.errors import DataError
from dbs_hf.evaluation.config_part import ConfigPart, OneOrMore
from dbs_hf.evaluation.data.captions import parse_coco, parse_karpathy, read_pascal50s, read_vqg
from dbs_hf.evaluation.data.example import Example, strip_texts
from dbs_hf.evaluation.data.hub import read_hub
from dbs_hf.evaluation.data.parallel import read_parallel
from dbs_hf.evaluation.data.tables import Columns, read_table
from dbs_hf.files import DEFAULT_ENCODING, read_json


class BaseSource(ConfigPart):
    """Selection options apply in field order. The examples for a smaller `limit` are a prefix of a larger one's."""

    skip_missing_images: bool = False
    order: Literal["file", "id", "random"] = "file"
    seed: int = 0
    skip: NonNegativeInt = 0
    limit: PositiveInt | None = None

    def read(self, root: Path) -> list[Example]:
        """Read all examples. Relative paths are resolved against `root`."""
        raise NotImplementedError

    def load(self, root: Path) -> list[Example]:
        """Select examples, and validate their ids, inputs, references and images."""
        examples = self.select(root)
        _reject("duplicate ids", [key for key, count in Counter(e.id for e in examples).items() if count > 1])
        _reject("no input for the ids", [e.id for e in examples if not e.text and e.image is None])
        _reject("no reference for the ids", [e.id for e in examples if not e.references])
        check_images(examples)
        return examples

    def select(self, root: Path) -> list[Example]:
        examples = self.read(root)
        if self.skip_missing_images:
            examples = [example for example in examples if not _is_image_missing(example)]
        if self.order == "id":
            examples.sort(key=lambda example: (len(example.id) if example.id.isdigit() else 0, example.id))
        elif self.order == "random":
            examples.sort(key=lambda example: hashlib.sha256(f"{self.seed} {example.id}".encode()).digest())
        selected = examples[self.skip :][: self.limit]
        if not selected:
            raise DataError(f"no example is selected: the source has {len(examples)} and skip is {self.skip}")
        return selected


class Parallel(BaseSource):
    format: Literal["parallel"]
    source: Path
    references: OneOrMore[Path]
    encoding: str | None = None  # None for UTF-8, so that stored configs stay as they are

    def read(self, root: Path) -> list[Example]:
        return read_parallel(
            root / self.source, [root / path for path in self.references], self.encoding or DEFAULT_ENCODING
        )


class ImageSet(BaseSource):
    format: Literal["coco", "pascal50s", "vqg"]
    path: Path
    images: Path

    def read(self, root: Path) -> list[Example]:
        path = root / self.path
        if self.format == "coco":
            return _resolve_images(parse_coco(read_json(path), path), root / self.images)
        return _resolve_images(read_vqg(path) if self.format == "vqg" else read_pascal50s(path), root / self.images)


class Karpathy(BaseSource):
    format: Literal["karpathy"]
    path: Path
    images: Path
    split: str

    def read(self, root: Path) -> list[Example]:
        return _resolve_images(
            parse_karpathy(read_json(root / self.path), root / self.path, self.split), root / self.images
        )


class TableSource(BaseSource):
    format: Literal["table"]
    path: Path
    columns: Columns
    images: Path | None = None
    header: bool = True  # if false, the columns are named 1, 2, ...
    encoding: str | None = None

    def read(self, root: Path) -> list[Example]:
        path = root / self.path
        examples = read_table(path, self.columns, self.header, self.encoding or DEFAULT_ENCODING)
        return _resolve_images(examples, root / self.images if self.images else path.parent)


class Hub(BaseSource):
    format: Literal["hub"]
    name: str
    split: str
    columns: Columns
    subset: str | None = None
    revision: str | None = None
    images: Path = Path()

    def read(self, root: Path) -> list[Example]:
        return _resolve_images(
            read_hub(self.name, self.subset, self.split, self.revision, self.columns), root / self.images
        )


class Inline(BaseSource):
    """Examples given in the config: each row is an input followed by its references."""

    format: Literal["inline"]
    rows: list[Annotated[list[str], Field(min_length=2)]]

    def read(self, root: Path) -> list[Example]:
        return [Example(str(number), strip_texts(row[1:]), text=row[0]) for number, row in enumerate(self.rows, 1)]


Source = Annotated[Parallel | ImageSet | Karpathy | TableSource | Hub | Inline, Field(discriminator="format")]


def _resolve_images(examples: list[Example], image_directory: Path) -> list[Example]:
    return [replace(e, image=image_directory / e.image) if isinstance(e.image, Path) else e for e in examples]


def _is_image_missing(example: Example) -> bool:
    return isinstance(example.image, Path) and not example.image.is_file()


def check_images(examples: Sequence[Example]) -> None:
    missing = [str(e.image) for e in examples if _is_image_missing(e)]
    _reject("missing images", missing, "; set skip_missing_images: true to skip them", FileNotFoundError())
    _reject("images that do not open", [e.label for e in examples if e.image is not None and not _is_image_valid(e)])


def _is_image_valid(example: Example) -> bool:
    try:
        with Image.open(io.BytesIO(example.image_bytes())) as image:
            image.draft("L", (1, 1))  # decodes a JPEG completely, at reduced resolution
            image.load()
    except OSError, ValueError, SyntaxError, Image.DecompressionBombError:
        return False
    return True


def _reject(message: str, names: Sequence[str], hint: str = "", cause: Exception | None = None) -> None:
    if names:
        overflow = f" and {len(names) - 5} more" if len(names) > 5 else ""
        raise DataError(f"{message}: {', '.join(names[:5])}{overflow}{hint}") from cause
