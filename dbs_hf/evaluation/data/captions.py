"""Image data sets in their original formats. `Example.image` is a path relative to the image directory."""

from collections import defaultdict
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
lazy from scipy.io import loadmat

from dbs_hf.errors import DataError
from dbs_hf.evaluation.data.example import Example, normalize_id, strip_texts
from dbs_hf.files import DEFAULT_ENCODING, read_csv


def parse_coco(content: Any, path: Path) -> list[Example]:
    """Parse COCO caption annotations. The `images` list may be absent when only references are needed."""
    captions = defaultdict(list)
    try:
        for annotation in content["annotations"]:
            captions[normalize_id(annotation["image_id"])].append(annotation["caption"])
        images = {
            normalize_id(image["id"]): Path(image["file_name"]) if image.get("file_name") else None
            for image in content.get("images", [])
        }
        return [
            Example(image_id, _strip_captions(captions[image_id]), image=images.get(image_id))
            for image_id in images | captions
            if image_id in captions
        ]
    except (KeyError, TypeError, AttributeError) as error:
        raise DataError(f"{path} is not in COCO's caption format ({error!r})") from error


def parse_karpathy(content: Any, path: Path, split: str | None = None) -> list[Example]:
    """Parse Karpathy and Fei-Fei's `dataset_coco.json`, or its Flickr counterparts."""
    try:
        examples = [
            Example(
                str(image["cocoid"] if "cocoid" in image else image["imgid"]),
                _strip_captions([sentence["raw"] for sentence in image["sentences"]]),
                image=Path(image.get("filepath", ""), image["filename"]),
            )
            for image in content["images"]
            if split in (None, image["split"])
        ]
    except (KeyError, TypeError, AttributeError) as error:
        raise DataError(f"{path} is not in Karpathy's format ({error!r})") from error
    if split and not examples:
        splits = sorted({str(image["split"]) for image in content["images"]})
        raise DataError(f"{path} has no split {split!r}; it has {', '.join(splits)}")
    return examples


def read_pascal50s(path: Path) -> list[Example]:
    """Read either published layout: `refs` (image, sent) and `train_sent_final` (name, sentences)."""
    try:
        content = loadmat(str(path), simplify_cells=True)
    except Exception as error:  # SciPy raises many types for a corrupt file
        raise DataError(f"cannot read {path} as a MATLAB file: {error}") from error
    for variable, image, sentences in (("refs", "image", "sent"), ("train_sent_final", "name", "sentences")):
        if variable in content:
            try:  # `simplify_cells` unwraps every array of one element
                rows = [content[variable]] if isinstance(content[variable], dict) else content[variable]
                pairs = [(PurePosixPath(row[image]).name, np.atleast_1d(row[sentences])) for row in rows]
            except (LookupError, TypeError) as error:
                raise DataError(f"{path} is not PASCAL-50S: {variable} needs {image} and {sentences}") from error
            return [Example(name, strip_texts(texts), image=Path(name)) for name, texts in pairs]
    raise DataError(f"{path} is not PASCAL-50S: it has no variable refs or train_sent_final")


def read_vqg(path: Path, encoding: str = DEFAULT_ENCODING) -> list[Example]:
    """Read the VQG CSV (Mostafazadeh et al.). An image's file name is the last path component of its URL."""
    return [
        Example(
            normalize_id(row["image_id"]),
            strip_texts(row["questions"].split("---")),
            image=Path(PurePosixPath(row["image_url"]).name),
        )
        for row in read_csv(path, ["image_id", "image_url", "questions"], encoding)
    ]


def _strip_captions(captions: list[Any]) -> tuple[str, ...]:
    if any(isinstance(caption, list | dict) for caption in captions):
        raise TypeError(f"a caption must be a text, got {captions!r:.60}")
    return strip_texts(captions)
