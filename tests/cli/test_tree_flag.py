import errno
import os
import xml.etree.ElementTree as ET

import pytest


def test_tree_scores_match_the_printed_lists(generate_records, tmp_path):
    path = tmp_path / "tree.svg"
    [record] = generate_records("marian", "a <dog>", "--compare", "--tree", path)
    assert [record] == generate_records("marian", "a <dog>", "--compare")

    texts = ET.parse(path).findall(".//{*}text")
    assert texts[0].text == "a <dog>"
    drawn = [float(text.text.replace("−", "-")) for text in texts if "score" in text.get("class")]
    for scores, key in (drawn[:4], "beam_search"), (drawn[4:], "candidates"):
        assert sorted(scores, reverse=True) == pytest.approx([each["score"] for each in record[key]], abs=1e-3)


@pytest.mark.parametrize("model_name", ["blip", "vit-gpt2"])
def test_caption_search_is_saved_as_html(generate_records, images, tmp_path, model_name):
    generate_records(model_name, "--image", images[0], "--tree", tmp_path / "tree.html")
    page = (tmp_path / "tree.html").read_text(encoding="utf-8")
    assert page.startswith("<!doctype html>")
    assert page.count('class="token score"') == 4


@pytest.mark.parametrize(
    ("texts", "file", "message"),
    [
        (["a"], "tree.png", "saved as .svg or .html"),
        (["a", "b"], "tree.svg", "one input, but there are 2"),
        (["a"], "missing/tree.svg", "there is no directory"),
    ],
)
def test_invalid_tree_arguments_are_rejected_before_loading(run_command, tmp_path, texts, file, message):
    status, out, err = run_command(*texts, "--model", tmp_path / "no model", "--tree", tmp_path / file)
    assert (status, out) == (1, "")
    assert message in err


def test_failed_write_keeps_the_old_figure_and_prints_the_candidates(
    run_command, checkpoint_paths, tmp_path, monkeypatch
):
    def raise_disk_full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", raise_disk_full)
    (tmp_path / "tree.svg").write_text("old")
    status, out, err = run_command(
        "a dog", "--model", checkpoint_paths["marian"], "-n", 3, "--tree", tmp_path / "tree.svg"
    )
    assert (status, len(out.strip().splitlines())) == (1, 2 + 3)
    assert "tree.svg: No space left" in err
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
