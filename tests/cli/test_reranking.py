"""Reranking, embeddings, word probabilities and the two baselines, through `Checkpoint` and the command."""

import csv
import json
import math
import shutil
from pathlib import Path

import pytest
import torch
import transformers as hf
from sentence_transformers import SentenceTransformer

from dbs_hf import Checkpoint
from dbs_hf.checkpoint.words import group_words
from dbs_hf.errors import UsageError
from tests import tiny_checkpoints as tiny
from tests.cli.test_stored_files import ARGUMENTS, STORED
from tests.teacher_forcing import compute_teacher_forced_logprobs

TEXTS = [tiny.SENTENCES[3], "", "a dog", tiny.SENTENCES[1], "two cats sit"]


@pytest.fixture(scope="module")
def marian(checkpoint_paths):
    return Checkpoint.load(checkpoint_paths["marian"])


@pytest.fixture(scope="module")
def encoder_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("encoder")
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *tiny.WORDS]
    hf.BertTokenizer(vocab={token: index for index, token in enumerate(tokens)}).save_pretrained(path)
    torch.manual_seed(0)
    hf.BertModel(hf.BertConfig(vocab_size=len(tokens), initializer_range=0.5, **tiny.LAYERS)).save_pretrained(path)
    return path


def get_texts(candidates):
    return [candidate["text"] for candidate in candidates]


@pytest.mark.parametrize(
    ("name", "options"),
    [("marian", {}), ("gpt2", {"repetition_penalty": 1.3}), ("chat", {"reply_start": "Well,"})],
)
def test_function_gets_the_callers_index_and_the_candidates_texts(checkpoint_paths, name, options):
    """The inputs are sorted by length, split into batches and, for the penalty, partitioned again."""
    seen = {}

    def rerank(index, texts):
        seen[index] = texts
        return [1000 * index + rank for rank in range(len(texts))]

    options |= {"rerank": rerank, "num_return_sequences": 2, "batch_size": 2, "max_new_tokens": 3}
    lists = Checkpoint.load(checkpoint_paths[name])(TEXTS, **options)
    assert (sorted(seen), lists[1]) == ([0, 2, 3, 4], [])
    for index, texts in seen.items():
        assert len(texts) > 15
        assert get_texts(lists[index]) == texts[:-3:-1]
        assert lists[index][0]["rerank_score"] == 1000 * index + len(texts) - 1


def test_words_have_the_teacher_forced_probabilities_under_a_bias(marian):
    batch = marian.encode([tiny.SENTENCES[0]])
    options = {"diversity": "auto", "num_return_sequences": 3, "max_new_tokens": 5, "sequence_bias": [[[4], 6.0]]}
    for candidate in marian.generate(batch, **options, output_token_logprobs=True)[0]:
        prompt = [marian.model.generation_config.decoder_start_token_id]
        expected = compute_teacher_forced_logprobs(marian.model, dict(batch), prompt, list(candidate.tokens))
        assert candidate.log_probability > 0
        assert candidate.token_logprobs == pytest.approx(expected.tolist(), abs=1e-4)
        assert [word.text for word in candidate.words] == candidate.text.split()
        assert [word.probability for word in candidate.words] == pytest.approx(expected[:-1].exp().tolist(), rel=1e-3)


@pytest.mark.parametrize("options", [{}, {"num_beams": 3}, {"num_beams": 3, "diversity": "hamming"}])
def test_blip_reports_words_on_every_route(checkpoint_paths, images, options):
    checkpoint = Checkpoint.load(checkpoint_paths["blip"])
    batch, options = checkpoint.encode(["", ""], images), options | {"max_new_tokens": 4}
    lists = checkpoint.generate(batch, **options, output_token_logprobs=True)
    for candidates, expected in zip(lists, checkpoint.generate(batch, **options), strict=True):
        assert [[word.text for word in one.words] for one in candidates] == [one.text.split() for one in expected]


def test_tokens_of_one_byte_are_grouped_into_words(checkpoint_paths):
    tokenizer = hf.AutoTokenizer.from_pretrained(checkpoint_paths["gpt2"])
    tokens = [*tokenizer.encode("Café au\n lait. 日本"), tokenizer.eos_token_id]
    words = group_words(tokens, [-1.0] * len(tokens), lambda ids: tokenizer.decode(ids, skip_special_tokens=True))
    byte_counts = [(word.text, round(-math.log(word.probability))) for word in words]
    assert byte_counts == [("Café", 5), ("au", 3), ("lait.", 7), ("日", 4), ("本", 3)]


def test_no_diversity_is_beam_search(marian):
    batch = marian.encode([TEXTS[0]])
    options = {"num_beams": 4, "num_return_sequences": 4, "max_new_tokens": 5}
    expected = marian.tokenizer.batch_decode(marian.model.generate(**batch, **options), skip_special_tokens=True)
    assert get_texts(marian(TEXTS[0], diversity="none", **options)) == expected
    assert [candidate.text for candidate in marian.generate(batch, diversity="none", **options)[0]] == expected


@pytest.mark.parametrize("options", [{"diversity": "sampling"}, {"do_sample": True, "num_beams": 1}])
def test_plain_sampling_keeps_duplicates(marian, options):
    """With `top_k=1`, every independent sample is the greedy output."""
    [[greedy]] = marian.generate(marian.encode([TEXTS[0]]), max_new_tokens=5)
    samples = marian(TEXTS[0], **options, top_k=1, num_return_sequences=3, max_new_tokens=5)
    assert get_texts(samples) == [greedy.text] * 3
    assert all(math.isfinite(sample["score"]) for sample in samples)


def test_baseline_rejects_a_contradicting_option(marian):
    with pytest.raises(UsageError, match="`diversity='none'` means `num_beam_groups=1`, but `num_beam_groups` is 2"):
        marian(TEXTS, diversity="none", num_beam_groups=2)


def test_command_samples_by_its_seed(run_command, checkpoint_paths):
    arguments = [TEXTS[0], "--model", checkpoint_paths["marian"], "--diversity=sampling", "--top-p=0.9", "--compare"]
    first, same, other = (run_command(*arguments, "--max-new-tokens=4", f"--seed={seed}")[:2] for seed in (1, 1, 2))
    assert (first[0], first == same, first == other) == (0, True, False)


@pytest.mark.parametrize("rerank", [None, "consensus"])
def test_flags_give_the_candidates_of_checkpoint(generate_records, marian, encoder_path, rerank):
    flags = ["--embedding-model", encoder_path, "--output-token-logprobs", *(["--rerank", rerank] if rerank else [])]
    [record] = generate_records("marian", TEXTS[0], "-n", 3, "--num-beams", 12, *flags)
    options = {"num_beams": 12, "num_return_sequences": 3, "max_new_tokens": 6, "rerank": rerank}
    embedding_fn = SentenceTransformer(str(encoder_path)).encode
    assert record["candidates"] == marian(TEXTS[0], **options, embedding_fn=embedding_fn, output_token_logprobs=True)
    assert get_texts(record["candidates"]) != get_texts(marian(TEXTS[0], **options))


def test_missing_embedding_model_is_named(run_command, checkpoint_paths, tmp_path):
    status, _, err = run_command("a dog", "--model", checkpoint_paths["marian"], "--embedding-model", tmp_path / "none")
    assert (status, "cannot load the embedding model" in err) == (1, True)


def test_table_and_csv_show_the_added_fields(run_command, checkpoint_paths, tmp_path):
    arguments = [TEXTS[0], "--model", checkpoint_paths["marian"], "-n", 2, "--max-new-tokens", 4, "--compare"]
    arguments += ["--rerank", "consensus", "--output-token-logprobs"]
    assert run_command(*arguments, "--output", tmp_path / "out.csv")[0] == 0
    rows = list(csv.DictReader((tmp_path / "out.csv").read_text().splitlines()))
    assert [bool(row["rerank_score"]) for row in rows] == [True, True, False, False]
    words, table = json.loads(rows[0]["words"]), run_command(*arguments)[1]
    assert [word["text"] for word in words] == rows[0]["candidate"].split()
    assert f"{float(rows[0]['rerank_score']):.3f}" in table
    assert " ".join("{text} ({probability:.2f})".format_map(word) for word in words) in table


@pytest.mark.parametrize("flag", ["--rerank=consensus", "--output-token-logprobs", "--embedding-model=encoder"])
def test_job_from_before_a_flag_does_not_resume_with_it(run_command, tmp_path, monkeypatch, flag):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "job"))
    status, _, err = run_command(*ARGUMENTS, flag)
    assert (status, f"was started with {flag.partition('=')[0]} unset" in err) == (1, True)
    assert Path("out.jsonl").read_bytes() == (STORED / "out.jsonl").read_bytes()
