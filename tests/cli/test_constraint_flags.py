"""Constraints through `Checkpoint` and the command: each input keeps its own, in any batch."""

import json
import re
from pathlib import Path

import pytest

from dbs_hf import Checkpoint
from dbs_hf.cli.constraint_flags import parse_constraint_cell

TEXTS = ["a much longer first text", "hi", "", "a third"]
PHRASES = [["red"], ["to", "ox"], ["no"], []]
AUDIO_PATH = Path(__file__).parents[2] / "docs" / "call.ogg"


def get_texts(records):
    return [[candidate["text"] for candidate in record["candidates"]] for record in records]


def assert_contain_phrases(lists, phrase_lists):
    for texts, phrases in zip(lists, phrase_lists, strict=True):
        assert texts
        assert all(re.search(rf"(?<!\S){phrase}(?!\w)", text) for text in texts for phrase in phrases)


@pytest.mark.parametrize("batch_size", [1, 3])
def test_per_input_constraints_follow_reordered_inputs(checkpoint_paths, batch_size):
    checkpoint = Checkpoint.load(checkpoint_paths["gpt2"])
    options = {"num_beams": 3, "max_new_tokens": 8, "batch_size": batch_size}
    lists = [[each["text"] for each in nbest] for nbest in checkpoint(TEXTS, required_phrases=PHRASES, **options)]
    assert lists.pop(2) == []
    assert_contain_phrases(lists, [*PHRASES[:2], []])
    lists = checkpoint(TEXTS, regex=["a[12]", "b[12]", "c", "d[12]"], **options)
    assert [sorted(each["text"] for each in nbest) for nbest in lists] == [["a1", "a2"], ["b1", "b2"], [], ["d1", "d2"]]
    with pytest.raises(ValueError, match="`hotwords` must have one entry for each input, but has 5"):
        checkpoint(TEXTS, hotwords=[["a"]] * 5, **options)


def test_input_that_cannot_complete_is_named_or_recorded(checkpoint_paths):
    checkpoint = Checkpoint.load(checkpoint_paths["gpt2"])
    options = {"regex": ["a{20}", "b"], "num_beams": 2, "max_new_tokens": 4}
    failed, succeeded = checkpoint(TEXTS[:2], on_error="record", **options)
    assert (failed, succeeded[0]["text"]) == ([], "b")
    assert "`max_new_tokens` (4)" in failed.error
    with pytest.raises(ValueError, match=re.escape(failed.error)):
        checkpoint(TEXTS[:2], **options)


def test_column_gives_each_row_its_phrases(generate_records, tmp_path):
    path = tmp_path / "in.csv"
    path.write_text(
        """text,terms\na much longer first text,red\nhi,to; ox\nthird,\nfourth,"[""a;b""]"\nfifth,['up']\n"""
    )
    arguments = "--input", path, "--column", "text", "--required-phrases-column", "terms", "--required-phrases", "I"
    records = generate_records("gpt2", *arguments, "--max-new-tokens", 10, "--compare")
    assert_contain_phrases(get_texts(records), [["I", "red"], ["I", "to", "ox"], ["I"], ["I", "a;b"], ["I", "up"]])


def test_invalid_row_constraint_is_reported_with_its_line(run_command, checkpoint_paths, tmp_path):
    path = tmp_path / "in.csv"
    path.write_text("text,terms\na dog,grass\ntwo cats,zebra\n")
    arguments = "--model", checkpoint_paths["marian"], "--input", path, "--required-phrases-column", "terms", "--json"
    status, out, err = run_command(*arguments, "--column", "text")
    assert (status, out) == (1, "")
    assert "line 3: `required_phrases` holds 'zebra'" in err
    _, out, _ = run_command(*arguments, "--column", "text", "--on-error", "record", "--max-new-tokens", 4)
    valid, invalid = map(json.loads, out.splitlines())
    assert_contain_phrases(get_texts([valid]), [["grass"]])
    assert "zebra" in invalid["error"]
    assert "--required-phrases-column requires --column" in run_command(*arguments)[2]


def test_grammar_flags_take_files_and_texts(generate_records, tmp_path):
    (tmp_path / "schema.json").write_text('{"enum": [1, 2]}')
    (tmp_path / "digits.lark").write_text('start: "1" | "2"')
    for flag, value in [
        ("--json-schema", tmp_path / "schema.json"),
        ("--json-schema", '{"enum": [1, 2]}'),
        ("--grammar", tmp_path / "digits.lark"),
        ("--regex", "[12]"),
    ]:
        assert sorted(get_texts(generate_records("chat", "hi", flag, value))[0]) == ["1", "2"]


def test_hotword_flags_favour_a_name(generate_records):
    (texts,) = get_texts(generate_records("gpt2", "hi", "--hotwords", "Zoe", "--hotword-bias", 50))
    assert "Zoe" in texts[0]


def test_whisper_takes_text_prompt_or_its_ids(run_command):
    def transcribe(*arguments):
        options = "--model", "openai/whisper-tiny", "--num-beams", 2, "--max-new-tokens", 4, "--language", "en"
        status, out, err = run_command("--audio", AUDIO_PATH, *options, *arguments, "--json")
        assert status == 0, err
        return json.loads(out.splitlines()[0])["candidates"]

    prompted = transcribe("--initial-prompt", "Hello")
    assert transcribe("--option", "prompt_ids=[50361, 2425]") == prompted != transcribe()
    assert not any("<|" in candidate["text"] for candidate in prompted)


def test_regex_cell_keeps_its_leading_space():
    assert parse_constraint_cell("regex", " (yes|no)", "row 1") == " (yes|no)"
