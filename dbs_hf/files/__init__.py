"""File readers and writers shared by the command and the evaluation. This package does not import torch."""

from dbs_hf.errors import DataError
from dbs_hf.files.delimited import CsvFormat, read_csv_format
from dbs_hf.files.header import normalize_column_name
from dbs_hf.files.segments import MARKUP_SUFFIXES, read_segments
from dbs_hf.files.tables import TABLE_SUFFIXES, Row, get_cell, is_delimited, read_csv, read_rows
from dbs_hf.files.text import DEFAULT_ENCODING, get_suffix, read_json, read_json_rows, read_text
from dbs_hf.files.writing import escape_csv_formula, unescape_csv_formula, write_atomic
