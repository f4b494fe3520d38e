import io
import json
import sys

import pytest
import transformers

import dbs_hf
from dbs_hf.cli import build_parser
from dbs_hf.cli.search_flags import build_search_options
from tests.tiny_checkpoints import SENTENCES


def get_texts(record, key="candidates"):
    return [candidate["text"] for candidate in record[key]]


def test_json_output_matches_model_generate(generate_records, checkpoint_paths):
    results = generate_records(
        "marian", *SENTENCES[:2], "--num-beam-groups", 2, "--diversity", "ngram", "--diversity-penalty", 2
    )

    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint_paths["marian"])
    model = dbs_hf.enable(transformers.MarianMTModel.from_pretrained(checkpoint_paths["marian"]))
    options = {"num_beam_groups": 2, "diversity": "ngram", "diversity_penalty": 2, "return_dict_in_generate": True}
    for sentence, record in zip(SENTENCES[:2], results, strict=True):
        inputs = tokenizer(sentence, return_tensors="pt")
        out = model.generate(**inputs, num_beams=4, num_return_sequences=4, max_new_tokens=6, **options)
        decoded = tokenizer.batch_decode(out.sequences, skip_special_tokens=True)
        rows = zip(decoded, out.sequences_scores, out.group_ids, strict=True)
        assert (list(record), record["input"]) == (["line", "input", "candidates"], sentence)
        assert [(each["text"], each["score"], each["group"]) for each in record["candidates"]] == [
            (text, pytest.approx(float(score), abs=1e-4), int(group)) for text, score, group in rows
        ]


def test_default_is_diverse_and_baseline_matches_hf_beam_search(generate_records, checkpoint_paths):
    [record] = generate_records("gpt2", "A dog", "--compare")
    assert len({candidate["group"] for candidate in record["candidates"]}) > 1

    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint_paths["gpt2"])
    model = transformers.GPT2LMHeadModel.from_pretrained(checkpoint_paths["gpt2"])
    rows = model.generate(**tokenizer("A dog", return_tensors="pt"), num_beams=4, num_return_sequences=4, max_length=11)
    assert get_texts(record, "beam_search") == tokenizer.batch_decode(rows[:, 5:], skip_special_tokens=True)


def test_sampling_is_opt_in_and_seeded(generate_records):
    searched = generate_records("chat", "hi")
    sampled = generate_records("chat", "hi", "--do-sample")
    assert searched == generate_records("chat", "hi") != sampled
    assert (
        sampled
        == generate_records("chat", "hi", "--do-sample")
        != generate_records("chat", "hi", "--do-sample", "--seed", 1)
    )


def test_the_chat_template_and_the_prefix_are_applied(generate_records):
    [expected] = generate_records("gpt2", "[user]say: hi[bot]")
    for arguments in (["say: hi"], ["hi", "--prefix", "say:"], ["[user]say: hi[bot]", "--no-chat"]):
        [record] = generate_records("chat", *arguments)
        assert record["input"] == arguments[0]
        assert [each["score"] for each in record["candidates"]] == [each["score"] for each in expected["candidates"]]


def test_stop_strings_and_options_apply_to_both_searches(generate_records):
    allowed = [64, 65]  # "a" and "b"
    suppress = f"suppress_tokens={[token for token in range(257) if token not in allowed]}"
    [record] = generate_records("gpt2", "x", "--compare", "--option", suppress, "--stop-strings", "b")
    for text in get_texts(record) + get_texts(record, "beam_search"):
        assert set(text.removesuffix("b")) <= {"a"}


def test_bom_and_crlf_input_gives_one_record_per_line(generate_records, tmp_path, monkeypatch):
    expected = [generate_records("marian", sentence)[0] for sentence in SENTENCES]
    data = ("\ufeff" + " \r\n\r\n".join(SENTENCES)).encode()
    (tmp_path / "in.txt").write_bytes(data)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
    blanks = [{"line": line, "input": "", "candidates": []} for line in (2, 4, 6, 8)]
    for source in (tmp_path / "in.txt", "-"):
        results = generate_records("marian", "--input", source, "--batch-size", 2)
        assert [(each["line"], each["input"], get_texts(each)) for each in results[::2]] == [
            (1 + 2 * index, each["input"], get_texts(each)) for index, each in enumerate(expected)
        ]
        assert results[1::2] == blanks


@pytest.mark.parametrize("model_name", ["blip", "vit-gpt2"])
def test_batched_captions_match_single_image_captions(generate_records, images, model_name):
    batched = generate_records(model_name, "--image", *images)
    assert [record["input"] for record in batched] == list(map(str, images))
    scores = [[candidate["score"] for candidate in record["candidates"]] for record in batched]
    [single] = generate_records(model_name, "--image", images[1])
    assert scores[0] != scores[1] == pytest.approx([each["score"] for each in single["candidates"]], abs=1e-4)


def test_prompts_pair_with_images(generate_records, images):
    def get_pairs(prompts, files):
        return [(each["prompt"], each["input"]) for each in generate_records("blip", *prompts, "--image", *files)]

    first, second = map(str, images)
    assert get_pairs(["a dog"], images) == [("a dog", first), ("a dog", second)]
    assert get_pairs(["a dog", "a man"], images) == [("a dog", first), ("a man", second)]
    assert get_pairs(["a dog", "a man"], images[:1]) == [("a dog", first), ("a man", first)]


def test_table_lists_every_candidate_and_messages_go_to_stderr(run_command, checkpoint_paths):
    status, out, err = run_command(
        "hi", "--model", checkpoint_paths["chat"], "--num-beams", 3, "--min-new-tokens", 51, "--verbose"
    )
    assert status == 0
    assert out.startswith("hi\n  score  group  text\n")
    assert len(out.strip().splitlines()) == 2 + 3
    assert "the default length limit truncated 3 of the candidates" in err
    assert "shared decoder" in err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "there is no input"),
        ([" "], "TEXT 1 is empty"),
        (["caf\udce9"], "TEXT 1 is not UTF-8"),
        (["--input", "missing.txt"], "missing.txt: No such file"),
        (["--input", "blank.txt"], "blank.txt has no text"),
        (["--input", "latin.txt"], "latin.txt, line 2 is not UTF-8"),
        (["--image", "missing.png"], "missing.png: No such file"),
        (["--image", "latin.txt"], "latin.txt is not an image"),
        (["--image", "half.png"], "cannot read the image half.png"),
        (["a", "b", "c", "--image", "0.png", "1.png"], "3 prompts do not match 2 images"),
        (["--input", "two.csv"], "select the text column with --column. It has 'id', 'text'"),
        (["--input", "two.csv", "--column", "txt"], "no header row with the columns txt; it starts with 'id,text'"),
        (["--input", "rows.jsonl", "--column", "txt"], "rows.jsonl, line 1 has no column 'txt'; it has text"),
        (["--input", "rows.jsonl"], "rows.jsonl, line 2: a message needs a"),
        (["a", "--column", "text"], "--column and --no-header require"),
        (["a", "--output", "out.txt"], "--output must end in .jsonl, .csv or .parquet"),
        (["a", "--output", "two.csv"], "two.csv exists, and two.csv.job has no record"),
        (["--audio", "latin.txt"], "cannot read the audio latin.txt"),
        (["a", "--audio", "a.wav"], "--audio cannot be combined"),
        (["a", "--temperature", 2], "--temperature has no effect without --do-sample"),
        (["a", "--device", "abacus"], "cannot use the device 'abacus'"),
        (["a"], "cannot load the checkpoint './no-model'"),
    ],
)
def test_invalid_input_gives_one_error_line_before_loading(
    run_command, images, tmp_path, monkeypatch, arguments, message
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "blank.txt").write_text("\n \n")
    (tmp_path / "latin.txt").write_bytes("tea\ncafé\n".encode("latin-1"))
    (tmp_path / "two.csv").write_text("id,text\n1,a\n")
    (tmp_path / "rows.jsonl").write_text('{"text": "a"}\n{"text": [{"from": "human"}]}\n')
    (tmp_path / "half.png").write_bytes(images[0].read_bytes()[:60])
    status, out, err = run_command(*arguments, "--model", "./no-model")
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert message in err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--diversity", "colour"], "colour"),
        (["--diversity", '{"name": "ngram", "size": 3}'], "unknown argument"),
        (["--diversity-penalty", -1], "diversity_penalty"),
        (["--num-beams", 2, "--num-beam-groups", 3], "num_beam_groups"),
        (["--option", "colour=1"], "colour"),
        (["--repetition-penalty", -1], "penalty"),  # Transformers rejects these three
        (["--do-sample", "--temperature", -1], "temperature"),
        (["--option", "bad_words_ids=[[9999]]"], "9999"),
        (["--system", "Be brief."], "need a chat template"),
        (["dog " * 64, "--batch-size", 1], "TEXT 2 has 65 tokens"),
    ],
)
def test_invalid_option_is_named_before_any_output(run_command, checkpoint_paths, arguments, message):
    status, out, err = run_command("a dog", *arguments, "--model", checkpoint_paths["marian"])
    assert (status, out) == (1, "")
    assert message in err.splitlines()[-1]


def test_line_without_enough_positions_is_rejected_before_any_search(run_command, checkpoint_paths, tmp_path):
    (tmp_path / "in.txt").write_text("ok\n" * 600 + "x" * 60)
    status, out, err = run_command(
        "--input", tmp_path / "in.txt", "--model", checkpoint_paths["gpt2"], "--max-new-tokens", 6
    )
    assert (status, out) == (1, "")
    assert "in.txt, line 601 has 60 tokens, which leaves 4 of the model's 64 positions for 6 new tokens" in err


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ([], (None, 8)),
        (["-n", "3"], (None, 3)),
        (["-n", "3", "--num-beams", "5"], (5, 3)),
        (["--num-beams", "5"], (5, 5)),
        (["-n", "3", "--diversity", "ngram"], (8, 3)),
        (["--num-beam-groups", "10"], (10, 10)),
    ],
)
def test_default_num_beams_and_num_return_sequences(arguments, expected):
    options = build_search_options(build_parser().parse_args(["generate", "a", "--model", "m", *arguments]))
    assert (options.get("num_beams"), options["num_return_sequences"]) == expected


def test_system_message_and_reply_prefix_apply_to_texts_and_message_columns(generate_records, tmp_path):
    [expected] = generate_records("gpt2", "[system]Be brief.[user]hi[assistant]Sure,", "--diversity", "hamming")
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "hi"}]
    (tmp_path / "chat.jsonl").write_text(json.dumps({"messages": messages}))
    (tmp_path / "chat.csv").write_text(f'messages\n"{messages}"\n')  # as pandas writes it
    sources = [["--input", tmp_path / name, "--system", "Unused."] for name in ("chat.jsonl", "chat.csv")]
    for arguments in (["hi", "--system", "Be brief."], *sources):
        [record] = generate_records("chat", *arguments, "--reply-start", "Sure,", "--diversity", "hamming")
        assert get_texts(record) == [f"Sure,{text}".rstrip() for text in get_texts(expected)]


def test_xml_is_read_as_segments(generate_records, tmp_path):
    (tmp_path / "t.xml").write_text("<mteval><srcset><doc><url>u</url><seg>a dog</seg></doc></srcset></mteval>")
    assert generate_records("marian", "--input", tmp_path / "t.xml") == generate_records("marian", "a dog")


def test_quantization_flag_changes_scores_slightly(generate_records):
    expected, actual = (
        generate_records("gpt2", "a man", *flags)[0]["candidates"][0]["score"]
        for flags in ([], ["--quantization=int8"])
    )
    assert 0 < abs(actual - expected) < 0.2


@pytest.mark.parametrize("option", ["forced_bos_token_id=250008", 'forced_eos_token_id=["x"]'])
def test_forced_token_outside_the_vocabulary_is_a_usage_error(run_command, checkpoint_paths, option):
    status, _, err = run_command("a dog", "--model", checkpoint_paths["marian"], "--option", option)
    assert (status, f"`{option.partition('=')[0]}` must be an integer from 0 to" in err) == (1, True)
