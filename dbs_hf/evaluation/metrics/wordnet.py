"""Synonyms from the index files of WordNet 3."""

import os
from functools import cache
from pathlib import Path

_INDEXES = ("index.noun", "index.verb", "index.adj", "index.adv")


def get_wordnet_directory() -> Path:
    """Return WordNet's `WNSEARCHDIR` setting, or else the Debian and Ubuntu default."""
    return Path(os.environ.get("WNSEARCHDIR") or "/usr/share/wordnet").expanduser()


def has_wordnet() -> bool:
    return all((get_wordnet_directory() / name).is_file() for name in _INDEXES)


@cache
def read_synsets(directory: Path) -> dict[str, list[str]]:
    """Read the synsets of each lemma, in any part of speech. Two words are synonyms if they share one."""
    synsets: dict[str, list[str]] = {}
    for name in _INDEXES:
        for line in (directory / name).read_text(encoding="utf-8").splitlines():
            if line and not line.startswith(" "):  # the licence is indented
                lemma, part_of_speech, count, *rest = line.split()
                offsets = rest[-int(count) :]
                synsets.setdefault(lemma.replace("_", " "), []).extend(part_of_speech + offset for offset in offsets)
    return synsets
