"""Translation segments from plain text (one per line), WMT SGML, or WMT, NIST and IWSLT XML."""

import html
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from dbs_hf.errors import DataError
from dbs_hf.files.text import DEFAULT_ENCODING, get_suffix, iter_stripped_lines, open_bytes, read_text

MARKUP_SUFFIXES = (".xml", ".sgm", ".sgml")

_SGML_TAG = re.compile(r"<(/?seg|doc|srcset|refset|tstset)(?=[\s/>])([^<>]*)>", re.IGNORECASE)
_SGML_ATTRIBUTE = re.compile(r"""\b(\w+)\s*=\s*(?:"([^"]*)"|'([^']*)'|([^\s/]+))""")
_ENTITY = re.compile(r"&#?\w{1,32};")  # WMT leaves a bare "&" unescaped, so "R&not" must not be unescaped
_SET_TAGS = ("srcset", "refset", "tstset")  # NIST's layout: these contain documents
_PART_TAGS = ("src", "ref", "hyp", "supplemental")  # WMT's layout: documents contain these

type _Element = tuple[str, Mapping[str, str], str]  # (tag, attributes, text of a <seg>)


class SegmentKey(NamedTuple):
    """An id that is absent is empty. The occurrence counts distinguish equal ids, and start at 1."""

    document_id: str
    document_occurrence: int
    segment_id: str
    segment_occurrence: int

    def __str__(self) -> str:
        return f"segment {self.segment_id!r} of document {self.document_id!r}"


class Segment(NamedTuple):
    """A source sentence and its references. In a monolingual file, both are the same text."""

    source: str
    references: tuple[str, ...]
    key: SegmentKey | None = None  # None in plain text


class _TaggedText(NamedTuple):
    role: str  # the enclosing one of `_SET_TAGS` and `_PART_TAGS`, or else empty
    system: str
    key: SegmentKey
    text: str


def read_segments(path: Path, encoding: str = DEFAULT_ENCODING) -> Iterator[Segment]:
    """Read all segments in order, including empty ones. The suffix of `path` selects the format."""
    if get_suffix(path) not in MARKUP_SUFFIXES:
        return (Segment(text, (text,)) for text in iter_stripped_lines(path, encoding))
    items = _read_tagged_texts(path, encoding)
    roles = {item.role for item in items}
    sources = _group_texts(item for item in items if item.role in ("src", "srcset"))
    if not sources or roles == {"srcset"}:
        texts = _group_texts(item for item in items if item.role in ("ref", "refset")) or _group_texts(items)
        return (Segment(variants[0], variants, key) for key, variants in texts.items())
    references = _group_texts(item for item in items if item.role in ("ref", "refset"))
    if unpaired := [key for key in references if key not in sources]:
        raise DataError(f"{path} has a reference but no source for {unpaired[0]}")
    return (Segment(variants[0], references.get(key, ()), key) for key, variants in sources.items())


def read_system_output(path: Path, encoding: str = DEFAULT_ENCODING) -> dict[SegmentKey, str]:
    """Read one system's output from SGML or XML, which may also contain the source and the references."""
    items = _read_tagged_texts(path, encoding)
    outputs = [item for item in items if item.role in ("hyp", "tstset")]
    if not outputs and len({item.role for item in items}) == 1 and items[0].role != "src":
        outputs = items
    systems = {item.system for item in outputs}
    texts = {item.key: item.text for item in outputs}
    if len(systems) != 1 or len(texts) < len(outputs):
        system_count = max(len(systems), 2) if outputs else 0
        raise DataError(f"{path} must contain the output of one system, but has {system_count} systems")
    return texts


def align_segments(
    keys: Sequence[SegmentKey | None], other_keys: Sequence[SegmentKey | None], other_path: Path
) -> list[int] | None:
    """Return the index in `other_keys` of each of `keys`, or None if the ids do not suffice for pairing."""
    indices = {key: index for index, key in enumerate(other_keys)}
    if None in keys or None in indices:
        return None
    if not all(key and key.document_id for key in (*keys, *other_keys)) and set(keys) != indices.keys():
        return None
    if missing := [key for key in keys if key not in indices]:
        raise DataError(f"{other_path} lacks {len(missing)} of the {len(keys)} segments, such as {missing[0]}")
    return [indices[key] for key in keys]


def _group_texts(items: Iterable[_TaggedText]) -> dict[SegmentKey, tuple[str, ...]]:
    texts: dict[SegmentKey, tuple[str, ...]] = defaultdict(tuple)
    for item in items:
        texts[item.key] += (item.text,)
    return texts


def _read_tagged_texts(path: Path, encoding: str) -> list[_TaggedText]:
    elements = _iter_xml(path, encoding) if get_suffix(path) == ".xml" else _iter_sgml(path, encoding)
    items = []
    set_role = role = set_system = system = document_id = ""
    document_counts: Counter[tuple[str, str]] = Counter()
    segment_counts: Counter[str] = Counter()
    document_occurrence = 1
    for tag, attributes, text in elements:
        if tag == "seg":
            segment_id = attributes.get("id", "").strip()
            segment_counts[segment_id] += 1
            key = SegmentKey(document_id, document_occurrence, segment_id, segment_counts[segment_id])
            items.append(_TaggedText(role, system, key, " ".join(text.split())))
            continue
        segment_counts.clear()
        if tag in _SET_TAGS:
            set_role = role = tag
            set_system = system = attributes.get("sysid", "")
            document_counts.clear()
        elif tag == "doc":
            role, system = set_role, attributes.get("sysid", set_system)
            document_id = attributes.get("docid", attributes.get("id", "")).strip()
            document_counts[system, document_id] += 1
            document_occurrence = document_counts[system, document_id]
        else:
            role, system = tag, attributes.get("system", "")
    if not items:
        raise DataError(f"{path} has no <seg> element, so it is not in the format of WMT or IWSLT")
    return items


def _iter_sgml(path: Path, encoding: str) -> Iterator[_Element]:
    content = read_text(path, encoding)
    tags = _SGML_TAG.finditer(content)
    for tag in tags:
        name, text = tag[1].lower(), ""
        if name == "/seg" or (name == "seg" and not tag[2].endswith("/")):
            end_tag = next(tags, None)
            if name == "/seg" or end_tag is None or end_tag[1].lower() != "/seg":
                line = content.count("\n", 0, tag.start()) + 1
                raise DataError(f"{path}, line {line}: <seg> and </seg> must alternate")
            text = _unescape_entities(content[tag.end() : end_tag.start()])
        pairs = _SGML_ATTRIBUTE.findall(tag[2])
        yield name, {key.lower(): _unescape_entities("".join(values)) for key, *values in pairs}, text


def _unescape_entities(text: str) -> str:
    return _ENTITY.sub(lambda match: html.unescape(match[0]), text)


def _iter_xml(path: Path, encoding: str) -> Iterator[_Element]:
    """XML declares its own encoding, which only an `encoding` other than the default overrides."""
    with open_bytes(path) as file:
        content = file.read() if encoding == DEFAULT_ENCODING else read_text(path, encoding)
    try:
        root = ElementTree.fromstring(content)
    except (ElementTree.ParseError, ValueError, LookupError) as error:  # the last two for a declared encoding
        raise DataError(f"{path} is not well-formed XML, or needs --encoding: {error}") from error
    for element in root.iter():
        if element.tag in ("seg", "doc", *_SET_TAGS, *_PART_TAGS):
            yield element.tag, element.attrib, "".join(element.itertext()) if element.tag == "seg" else ""
