import csv
import datetime
import io
import json
import math
from dataclasses import replace

import pytest

from dbs_hf.checkpoint import Candidate
from dbs_hf.cli.display import format_table
from dbs_hf.cli.parsing import Input
from dbs_hf.cli.records import CsvLayout, format_json_line

ITEM = Input("TEXT 1", "a\tb", line=1, fields={"input": "a\tb"})
DIVERSE = [Candidate("猫が好き", -0.25, 0, ()), Candidate("\x1b[2J\n", -1.5, -1, (7, 8), False, True, -3.0)]
PLAIN = [Candidate("one", -0.25, 0, ()), Candidate("two\u2028", -0.5, 0, ())]
LISTS = {"candidates": DIVERSE, "beam_search": PLAIN}


def test_the_table_escapes_control_characters_and_aligns_wide_ones():
    assert format_table(ITEM, LISTS, math.inf).rstrip().splitlines() == [
        r"a\tb",
        r"Diverse beam search              |  Plain beam search",
        r"  score  group  text             |    score  text",
        r" -0.250      0  猫が好き         |   -0.250  one",
        r" -1.500  spare  \x1b[2J\n [...]  |   -0.500  two\u2028",
    ]


def test_narrow_terminal_stacks_the_lists_vertically():
    assert format_table(ITEM, LISTS, 40).splitlines()[5:8] == ["Plain beam search", "  score  text", " -0.250  one"]


def test_json_keeps_the_text_exactly_on_one_line():
    [line] = format_json_line(ITEM, LISTS).splitlines()
    expected = {"text": "\x1b[2J\n", "score": -1.5, "group": -1, "cut": True, "tokens": 2, "log_probability": -3.0}
    assert json.loads(line)["candidates"][1] == expected
    assert "猫が好き" in line


def test_colliding_column_names_get_a_prefix():
    columns = {"line": "B", "input": "other", "score": "007", "day": datetime.date(2024, 1, 2)}
    item = replace(ITEM, columns=columns)
    assert json.loads(format_json_line(item, {"candidates": []})) == {
        "line": 1,
        "input": "a\tb",
        "source_line": "B",
        "source_input": "other",
        "score": "007",
        "day": "2024-01-02",
        "candidates": [],
    }
    layout = CsvLayout(list(columns), [], [], compare=False)
    [row] = csv.DictReader(io.StringIO(layout.header + layout.format_rows(item, {"candidates": PLAIN[:1]})))
    assert (row["line"], row["score"], row["dbs_line"], row["dbs_score"]) == ("B", "007", "1", "-0.25")


@pytest.mark.parametrize("text", ["=1+1", " +A1", "-A1", "@SUM(A1)", "\t=1", "\r=1"])
def test_csv_formulas_are_escaped(text):
    layout = CsvLayout([], [], ["input"], compare=True)
    rows = layout.format_rows(replace(ITEM, fields={"input": text}), {"candidates": [Candidate(text, -1.0, 0, ())]})
    [row] = csv.DictReader(io.StringIO(layout.header + rows, newline=""))
    assert (row["input"], row["candidate"], row["search"], row["score"]) == ("'" + text, "'" + text, "diverse", "-1.0")
