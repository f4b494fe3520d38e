"""One input with its references."""

import hashlib
import io
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from PIL import Image

from dbs_hf.errors import DataError
from dbs_hf.evaluation.data.cells import is_blank
from dbs_hf.images import read_image


@dataclass(frozen=True)
class Example:
    """`image` is a file path, or the encoded image for a Hub data set."""

    id: str
    references: tuple[str, ...]
    text: str | None = None
    image: Path | bytes | None = None
    stored_fingerprint: str = ""  # set when the example is loaded from a run directory

    @property
    def label(self) -> str:
        """The display name: the input text, or else the image's file name, or else the id."""
        if self.text is not None:
            return self.text
        return self.image.name if isinstance(self.image, Path) else self.id

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the id, input and references. It does not depend on file paths."""
        fields = json.dumps([self.id, self.text, self.references]).encode()
        return self.stored_fingerprint or hashlib.sha256(fields + self.image_bytes()).hexdigest()[:20]

    def image_bytes(self) -> bytes:
        return self.image.read_bytes() if isinstance(self.image, Path) else self.image or b""

    def open_image(self) -> Image.Image:
        return read_image(Image.open(io.BytesIO(self.image_bytes())))


def is_missing_file_error(error: BaseException | None) -> bool:
    """Return whether `error` was caused by missing data rather than invalid data."""
    return error is not None and (
        isinstance(error, FileNotFoundError | ConnectionError) or is_missing_file_error(error.__cause__)
    )


def normalize_id(value: object) -> str:
    """Convert an id to `str`. Spreadsheets, and data frames with missing values, write the id 1 as 1.0.

    Exactly three zeros are kept, since 1,000 and 1.000 may be one thousand.
    """
    return re.sub(r"^(\d+)[.,](?!000$)0+$", r"\1", str(value).strip())


def normalize_ids(values: Iterable[object], source_name: object) -> list[str]:
    """Normalize the ids of one file, without merging any. A blank id becomes the empty string."""
    texts = ["" if is_blank(value) else str(value).strip() for value in values]
    spellings: dict[str, str] = {}
    for text in dict.fromkeys(texts):
        if (other := spellings.setdefault(normalize_id(text), text)) != text:
            raise DataError(
                f"{source_name} has the ids {other!r} and {text!r}, which can be one id or two: "
                "write each id in one way, or select another column with --id-column"
            )
    return list(map(normalize_id, texts))


def strip_texts(texts: Iterable[object]) -> tuple[str, ...]:
    """Strip each text, and drop blank values."""
    return tuple(str(item).strip() for item in texts if not is_blank(item))
