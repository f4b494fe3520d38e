import csv
import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dbs_hf.files import (
    DataError,
    escape_csv_formula,
    get_cell,
    read_rows,
    read_segments,
    unescape_csv_formula,
    write_atomic,
)
from dbs_hf.files.text import iter_stripped_lines

WMT = """<?xml version="1.0"?><dataset id="t"><collection id="general">
<doc id="a"><src lang="en"><p><seg id="1">R &amp; D</seg><seg id="2">two
  lines</seg></p></src>
<ref translator="A"><p><seg id="1">R et D</seg><seg id="2">deux</seg></p></ref>
<ref translator="B"><p><seg id="2">2</seg></p></ref><hyp system="x"><p><seg id="1">no</seg></p></hyp></doc>
<doc id="b"><src lang="en"><p><seg id="1">alone</seg></p></src></doc></collection></dataset>"""
IWSLT = """<?xml version="1.0" encoding="UTF-8"?><mteval><refset><doc docid="1"><url>u</url><title>A talk</title>
<seg id="1"> café </seg></doc><doc docid="2"><seg id="1">thé</seg></doc></refset></mteval>"""


def read_values(path, *required, **options):
    return [list(row.cells.values()) for row in read_rows(path, required, **options)]


def test_wmt_xml_yields_sources_and_all_references(write_file):
    expected = [("R & D", ("R et D",)), ("two lines", ("deux", "2")), ("alone", ())]
    assert [segment[:2] for segment in read_segments(write_file("t.xml.gz", WMT))] == expected


def test_iwslt_xml_yields_segments_without_titles(write_file):
    segments = read_segments(write_file("t.xml", IWSLT))
    assert [segment[:2] for segment in segments] == [("café", ("café",)), ("thé", ("thé",))]


@pytest.mark.parametrize(("text", "message"), [("<a>\n<seg>R & D</seg></a>", "XML.*line 2"), ("<a/>", "no <seg>")])
def test_invalid_xml_is_rejected(write_file, text, message):
    with pytest.raises(DataError, match=message):
        read_segments(write_file("t.xml", text))


def test_truncated_gzip_error_names_the_file(write_file):
    path = write_file("a.txt.gz", "one\n\ntwo\n\n")
    assert list(iter_stripped_lines(path)) == ["one", "", "two"]
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(DataError, match=r"cannot read .*a\.txt\.gz"):
        list(iter_stripped_lines(path))


@pytest.mark.parametrize("required", [(), ("text",)])
@pytest.mark.parametrize(
    ("name", "text", "line"),
    [
        ("t.csv.gz", 'id,text\n007,"Hi, you"\n', 2),
        ("t.csv", 'id, text\n007, "Hi, you"\n', 2),
        ("t.csv", "\ufeffMy data;;\r\n\r\nid;text;\r\n007;Hi, you;\r\n;;\r\n", 4),
        ("t.csv", "sep=;\nid;text\n007;Hi, you\n", 3),
        ("t.tsv", '"id"\t"text"\n"007"\t"Hi, you"\n', 2),
        ("t.jsonl.gz", '\n{"id": "007", "text": "Hi, you"}\n', 2),
        ("t.json", '[\n{"id": "007", "text": "Hi, you"}]', 1),
    ],
)
def test_table_format_and_header_are_detected(write_file, name, text, line, required):
    assert list(read_rows(write_file(name, text), required)) == [(line, {"id": "007", "text": "Hi, you"})]


def test_commas_are_literal_in_single_column_table(write_file):
    path = write_file("t.csv", 'text\nHi, you\n"a ""b"""\nc; d\n')
    assert read_values(path) == read_values(path, "text") == [["Hi, you"], ['a "b"'], ["c; d"]]


def test_headerless_table_has_numbered_columns(write_file):
    path = write_file("t.tsv", "1\tone, two\n2\tthree\n")
    assert [row.cells for row in read_rows(path, header=False)] == [
        {"1": "1", "2": "one, two"},
        {"1": "2", "2": "three"},
    ]
    with pytest.raises(DataError, match="no header row"):
        read_values(path, "2")


@pytest.mark.parametrize("name", ["t.csv", "t.tsv"])
def test_blank_line_is_empty_cell_in_single_column_table(write_file, name):
    rows = read_rows(write_file(name, "\ntext\none\n\n \ntwo\n\n"))
    assert [(row.line, row.cells["text"]) for row in rows] == [(3, "one"), (4, ""), (5, ""), (6, "two")]
    assert read_values(write_file(name, "\none\nYes, two\nNo, three\n"), header=False, titles=False) == [
        [""],
        ["one"],
        ["Yes, two"],
        ["No, three"],
    ]


def test_pandas_header_is_not_skipped_as_title(write_file):
    assert [row.cells for row in read_rows(write_file("t.csv", ",text\n0,a\n1,b\n"))] == [
        {"": "0", "text": "a"},
        {"": "1", "text": "b"},
    ]


def test_duplicate_column_names_get_a_suffix(write_file):
    assert next(read_rows(write_file("t.csv", ",a,a,text\n0, 1,2,x\n"))).cells == {
        "": "0",
        "a": " 1",
        "a.1": "2",
        "text": "x",
    }


@pytest.mark.parametrize(
    "rows",
    [
        [['"Go," he said.', "Va"]],
        [['"It opens here.', "a"], ['It closes here."', "b"]],
        [["a", '"It opens here.'], ["b", 'It closes here."']],
        [['"Never closed.', "a"], ["b", "c"]],
        [['"Yes, all of it."', 'He said "no".']],
        [['"Yes."', "Oui"]],
    ],
)
def test_unquoted_tsv_keeps_literal_quotes(write_file, rows):
    text = "".join("\t".join(row) + "\n" for row in rows)
    assert read_values(write_file("t.tsv", "en\tfr\n" + text), "en") == rows
    if rows != [['"Yes."', "Oui"]]:
        assert read_values(write_file("t.tsv", text), header=False) == rows


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(
    rows=st.lists(st.lists(st.text('a ",;\n', max_size=5).map("x{}".format), min_size=2, max_size=2), max_size=4),
    delimiter=st.sampled_from(",;\t|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_csv_writer_output_round_trips(tmp_path_factory, rows, delimiter, quoting):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, quoting=quoting).writerows([["id", "text"], *rows])
    path = tmp_path_factory.getbasetemp() / "written.csv"
    path.write_bytes(text.getvalue().encode())
    assert read_values(path, "text") == rows


def test_parquet_round_trips_and_invalid_file_is_rejected(tmp_path, write_file):
    import pyarrow.parquet

    rows = [{"id": "007", "pair": {"en": "one"}}, {"id": None, "pair": {"en": "two"}}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "t.parquet")
    assert list(read_rows(tmp_path / "t.parquet")) == list(enumerate(rows, 1))
    with pytest.raises(DataError, match="as Parquet"):
        read_values(write_file("bad.parquet", "id,text\n"))


def test_failed_write_preserves_existing_file(write_file):
    path = write_file("old.svg", "old")
    with pytest.raises(UnicodeEncodeError):
        write_atomic(path, "new \ud800")
    assert [child.read_text() for child in path.parent.iterdir()] == ["old"]


@pytest.mark.parametrize(("content", "expected"), [("é\r\n", b"\xc3\xa9\r\n"), (b"\xff\x00", b"\xff\x00")])
def test_write_atomic_accepts_str_and_bytes(write_file, content, expected):
    path = write_file("old.bin", "old")
    write_atomic(path, content)
    assert path.read_bytes() == expected


def test_formulas_are_escaped_and_numbers_are_not():
    assert list(map(escape_csv_formula, ["=1+1", " @a", "-1+1", "-1.5", "a=b"])) == [
        "'=1+1",
        "' @a",
        "'-1+1",
        "-1.5",
        "a=b",
    ]


@pytest.mark.parametrize("text", ["=1", "'=1", "''-a", "'a", "'-1", "a"])
def test_formula_escaping_round_trips(text):
    assert unescape_csv_formula(escape_csv_formula(text)) == text


@pytest.mark.parametrize(
    "text",
    [
        "id,type,content\na,image,x\nb,text,y\nc,image,z\n",
        ",type\n0,image\n1,text\n2,image\n",
        "id,type,\na,text,x\nb,image,y\n",
        "id,type,content\na,image,x|text|y\nb,image,z|z\n",
        'id,content\na,"one\ntext\ntwo"\n',
        "content\none\ntext\ntwo\n",
        "content\nhello, text\none\ntwo\n",
    ],
)
def test_data_row_is_never_the_header(write_file, text):
    with pytest.raises(DataError, match=f"no header row with the columns text; it starts with '{text.split()[0]}'"):
        read_values(write_file("t.csv", text), "text")


@pytest.mark.parametrize("title", ["Text,,,", "Exported,today,,", "Exported, today", "# one\n# two"])
def test_title_rows_are_skipped(write_file, title):
    assert read_values(write_file("t.csv", f"{title}\nid,text,a,b\n1,text,x,y\n"), "text") == [["1", "text", "x", "y"]]


def test_columns_that_differ_only_in_case_need_the_exact_name():
    assert get_cell({"Text": 1, "TEXT": 2}, "TEXT", "row") == 2
    with pytest.raises(DataError, match="'Text' and 'TEXT'"):
        get_cell({"Text": 1, "TEXT": 2}, "text", "row")


def test_sgml_references_are_grouped_by_document_and_segment_id(write_file):
    document = "<DOC docid={} sysid='{}'><seg id=1>{}</seg><seg id=2/></DOC>"
    rows = [("a", "A", "un"), ("b", "A", "deux"), ("b", "B", "2"), ("a", "B", "1")]
    segments = read_segments(write_file("t.sgm", "".join(document.format(*row) for row in rows)))
    assert [segment.references for segment in segments] == [("un", "1"), ("", ""), ("deux", "2"), ("", "")]


def test_unclosed_sgml_segment_is_rejected(write_file):
    with pytest.raises(DataError, match="line 2: <seg> and </seg> must alternate"):
        read_segments(write_file("t.sgm", "<seg>a</seg>\n<seg>b\n<seg>c</seg>"))
