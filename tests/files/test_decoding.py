"""Encodings, line terminators and invalid JSON."""

import io

import pytest

from dbs_hf.errors import UsageError
from dbs_hf.files import DataError, read_csv_format, read_rows, read_segments, read_text
from dbs_hf.files.text import decode_lines_or_errors, iter_stripped_lines


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-be", "utf-32", "utf-8-sig"])
def test_every_reader_uses_the_given_encoding(write_file, encoding):
    table = write_file("t.csv.gz", "id;text\r\n1;café €\r\n", encoding)
    assert list(read_rows(table, ["text"], encoding=encoding)) == [(2, {"id": "1", "text": "café €"})]
    assert next(read_rows(write_file("t.jsonl", '{"a": "é"}', encoding), encoding=encoding)).cells == {"a": "é"}
    for name, text in [("t.txt", "café\n"), ("t.sgm", "<seg>café</seg>"), ("t.xml", "<a><seg>café</seg></a>")]:
        assert [segment.source for segment in read_segments(write_file(name, text, encoding), encoding)] == ["café"]


def test_xml_declares_its_own_encoding(write_file):
    path = write_file("t.xml", '<?xml version="1.0" encoding="ISO-8859-1"?><a><seg>café</seg></a>', "latin-1")
    assert next(read_segments(path)).source == "café"


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32-le"])
@pytest.mark.parametrize("text", ["a", "one\ntwo\n", "да\nнет"])
def test_utf16_is_rejected_as_utf8(write_file, text, encoding):
    with pytest.raises(DataError, match="--encoding"):
        read_text(write_file("t.txt", text, encoding))


def test_isolated_nul_is_text(write_file):
    assert read_text(write_file("t.txt", "one\0two\n")) == "one\0two\n"


@pytest.mark.parametrize(("encoding", "message"), [("utf-16", "not UTF-16"), ("utf9", "unknown"), ("hex", "unknown")])
def test_wrong_encoding_is_rejected(write_file, encoding, message):
    with pytest.raises(UsageError, match=message):
        read_text(write_file("t.txt", "odd"), encoding)


def test_invalid_byte_costs_one_line():
    first, error, last = decode_lines_or_errors(io.BytesIO(b"one\nt\xffo\nthree"), "input")
    assert (first, last) == ("one\n", "three")
    assert isinstance(error, DataError) and "input, line 2 is not UTF-8" in str(error)


@pytest.mark.parametrize(
    ("text", "expected"),
    [("a\rb\nc\n", ["a\rb", "c"]), ("a\r\nb\rc\r\n", ["a", "b\rc"]), ("a\r\r\nb", ["a", "b"]), ("a\rb\r", ["a", "b"])],
)
def test_cr_ends_a_line_only_in_a_file_without_lf(write_file, text, expected):
    path = write_file("t.txt", text)
    assert list(iter_stripped_lines(path)) == read_text(path).removesuffix("\n").split("\n") == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("id\ttext\n1\ta\rb\n2\tc\n", ["a\rb", "c"]),
        ('id,text\r\r\n1,"a\rb"\r\r\n2,c\r\r\n', ["a\rb", "c"]),
        ("id,text\r1,a\r2,c\r", ["a", "c"]),
        ('id,text\r1,"a\nb"\r2,c', ["a\nb", "c"]),
    ],
)
def test_cr_inside_a_cell_does_not_end_the_row(write_file, text, expected):
    assert [row.cells["text"] for row in read_rows(write_file("t.csv", text), ["text"])] == expected


@pytest.mark.parametrize(
    ("name", "text", "encoding", "expected"),
    [
        ("t.csv", "id,text\n1,a;b\n", "utf-8", (",", False)),
        ("t.csv.gz", "Title\nid;text\n1;a,b\n", "utf-8-sig", (";", True)),
        ("t.txt", "id\ttext\n1\ta\n", "utf-16", ("\t", True)),
        ("t.csv", "text\na;b\n", "utf-8", (",", False)),
    ],
)
def test_csv_format_has_delimiter_and_byte_order_mark(write_file, name, text, encoding, expected):
    assert read_csv_format(write_file(name, text, encoding), encoding, ["text"]) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [('{"a": 1, "a": 2}', "'a' occurs more than once"), ('{"a": ' + "1" * 5000 + "}", "digits"), ("[" * 10**6, "JSON")],
    ids=["duplicate key", "long integer", "deep nesting"],
)
def test_unreadable_json_is_a_data_error(write_file, text, message):
    with pytest.raises(DataError, match=message):
        list(read_rows(write_file("t.jsonl", text)))
