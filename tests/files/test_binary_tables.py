"""Excel workbooks and Parquet."""

import datetime
import subprocess
import sys

import pyarrow.parquet
import pytest
import xlsxwriter

from dbs_hf.files import DataError, get_cell, read_rows


@pytest.fixture
def write_workbook(tmp_path):
    def write(first_column=0, **sheets):
        with xlsxwriter.Workbook(tmp_path / "t.xlsx", {"default_date_format": "yyyy-mm-dd"}) as workbook:
            for name, rows in sheets.items():
                sheet = workbook.add_worksheet(name)
                for index, row in enumerate(rows):
                    sheet.write_row(index, first_column, row)
        return tmp_path / "t.xlsx"

    return write


@pytest.mark.parametrize("required", [(), ["TEXT"]])
@pytest.mark.parametrize("first_column", [0, 2])
def test_workbook_rows_keep_their_values_and_numbers(write_workbook, required, first_column):
    day = datetime.date(2024, 1, 2)
    rows = [["Title"], [], ["id", "text", "extra"], [7, "café", day], [], ["007", "a\nb", 1.5]]
    assert list(read_rows(write_workbook(first_column, Data=rows, Empty=[]), required)) == [
        (4, {"id": 7, "text": "café", "extra": day}),
        (6, {"id": "007", "text": "a\nb", "extra": 1.5}),
    ]


def test_single_column_workbook_keeps_blank_rows(write_workbook):
    path = write_workbook(Data=[["text"], ["a"], [], ["b"]])
    assert [row.cells["text"] for row in read_rows(path)] == ["a", "", "b"]
    assert [row.cells["1"] for row in read_rows(path, header=False)] == ["text", "a", "", "b"]


def test_column_name_selects_the_sheet(write_workbook):
    path = write_workbook(Notes=[["note"], ["n"]], Train=[["text"], ["a"]], Test=[["text"], ["b"]])
    assert [row.cells for row in read_rows(path, ["note"])] == [{"note": "n"}]
    with pytest.raises(DataError, match=r"sheets 'Train', 'Test'.*--column 'Train!text'"):
        read_rows(path, ["text"])
    assert [get_cell(row.cells, "Test!text", "") for row in read_rows(path, ["Test!text"])] == ["b"]
    with pytest.raises(DataError, match="no sheet 'Dev'; it has Notes, Train, Test"):
        read_rows(path, ["Dev!text"])


def test_workbook_data_row_is_not_the_header(write_workbook):
    path = write_workbook(Data=[["id", "type", "content"], ["a", "text", "b"], ["c", "image", "d"]])
    with pytest.raises(DataError, match="starts with 'id, type, content'"):
        list(read_rows(path, ["text"]))


@pytest.mark.parametrize("size", [0, 2, 1000])
def test_truncated_workbook_is_rejected(write_workbook, size):
    path = write_workbook(Data=[["text"], ["a"]])
    path.write_bytes(path.read_bytes()[:size])
    with pytest.raises(DataError, match="as an Excel workbook"):
        read_rows(path)


def test_parquet_nanoseconds_need_no_pandas(tmp_path):
    times = pyarrow.array([1_700_000_000_123_456_789], pyarrow.timestamp("ns"))
    columns = {
        "time": times,
        "nested": pyarrow.StructArray.from_arrays([pyarrow.ListArray.from_arrays([0, 1], times)], ["at"]),
    }
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "t.parquet")
    (tmp_path / "pandas.py").write_text("raise ImportError")
    program = (
        "import pathlib, sys; sys.path.insert(0, sys.argv[1]); from dbs_hf.files import read_rows;"
        "print(next(read_rows(pathlib.Path(sys.argv[1], 't.parquet'))).cells)"
    )
    output = subprocess.check_output([sys.executable, "-c", program, tmp_path], text=True)
    expected = "2023-11-14T22:13:20.123456789"
    assert output.strip() == str({"time": expected, "nested": {"at": [expected]}})


def test_parquet_date_after_year_9999_is_text(tmp_path):
    days = pyarrow.array([2_932_897, 0], pyarrow.date32())
    pyarrow.parquet.write_table(pyarrow.table({"day": days}), tmp_path / "t.parquet")
    assert [row.cells["day"] for row in read_rows(tmp_path / "t.parquet")] == ["10000-01-01", datetime.date(1970, 1, 1)]
