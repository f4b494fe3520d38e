import base64
import pickle
import re
import xml.etree.ElementTree as ET
from math import log

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from dbs_hf import NGramDiversity, draw_tree
from tests.markov import build_markov_model

EOS_TOKEN_ID, START, A, B, C = range(5)
TABLE = [
    [1.0, 0, 0.0, 0.0, 0.0],
    [0.0, 0, 0.6, 0.3, 0.1],  # after START
    [0.7, 0, 0.0, 0.1, 0.2],  # after A
    [0.8, 0, 0.15, 0.0, 0.05],  # after B
    [0.9, 0, 0.06, 0.04, 0.0],  # after C
]
TRACED = {"output_trace": True, "return_dict_in_generate": True, "max_new_tokens": 4}


def get_texts(tree, classes="token"):
    return [text.text for text in ET.fromstring(tree.svg).findall(".//{*}text") if text.get("class") == classes]


def get_tooltips(tree):
    return [title.text for title in ET.fromstring(tree.svg).findall(".//{*}title")]


def run_search(*starts, **options):
    return build_markov_model(TABLE).generate(torch.tensor(starts).view(-1, 1), **TRACED | options)


@pytest.fixture
def letter_tokenizer(build_stub_tokenizer):
    return build_stub_tokenizer("$", "^", "a", "b", "c")


def test_tree_matches_worked_example(letter_tokenizer):
    # log 0.6 − 1 < log 0.3, so the second group leaves "a" for "b".
    tree = draw_tree(run_search(START, num_beams=2, num_return_sequences=2, diversity=1.0), letter_tokenizer)
    assert get_texts(tree) == ["a", "$", "b", "$"]
    assert get_texts(tree, "token score") == [f"−{-log(probability) / 2:.3f}" for probability in (0.6 * 0.7, 0.3 * 0.8)]
    assert get_texts(tree, "note number")[:2] == ["0", "1"]
    assert get_texts(tree, "note faint")[0] == "a"
    assert get_tooltips(tree) == ["a$", "Group 1's penalty displaced: a", "b$"]


def test_dropped_branches_show_only_on_request(letter_tokenizer):
    output = run_search(START, num_beams=2, max_new_tokens=2)
    assert get_texts(draw_tree(output, letter_tokenizer), "token faint") == []
    tree = draw_tree(output, letter_tokenizer, dropped=True)
    assert get_texts(tree) == ["a", "$"]
    assert get_texts(tree, "token faint") == ["c", "b", "b", "$"]  # ac, ab, b$


def test_index_selects_the_input_of_both_searches(letter_tokenizer):
    diverse, plain = run_search(START, C, num_beams=2, diversity=1.0), run_search(START, C, num_beams=2)
    tree = draw_tree(diverse, letter_tokenizer, 1, beside=plain)
    assert get_texts(tree, "heading") == ["Beam search", "Diverse beam search"]
    assert get_texts(tree, "note setting faint") == ["2 beams", "hamming, λ = 1, 2 beams in 2 groups"]
    assert get_tooltips(tree) == ["$", "$"]


def test_duplicates_and_backfill_hypotheses_each_have_a_leaf(letter_tokenizer):
    options = {"num_beams": 2, "num_return_sequences": 2, "diversity": 0.01}
    duplicates = draw_tree(run_search(START, **options, unique_sequences=False), letter_tokenizer)
    assert (get_texts(duplicates), get_tooltips(duplicates)) == (["a", "$"], ["a$", "a$"])
    backfilled = draw_tree(run_search(START, **options), letter_tokenizer)
    assert get_tooltips(backfilled) == ["a$", "b$"]
    assert "backfill" in get_texts(backfilled, "note faint")


def test_a_long_sequence_and_an_empty_list_are_drawn(build_output, letter_tokenizer):
    assert len(get_texts(draw_tree(build_output([A] * 1200), letter_tokenizer))) == 1200
    assert get_texts(draw_tree(build_output(), letter_tokenizer)) == []


def test_model_output_is_escaped(build_output, build_stub_tokenizer):
    pieces = build_stub_tokenizer("</text><b>", "&amp;]]>", "\x00\x1b\n", "\ufffe\ud800\u202e")
    tree = draw_tree(build_output([0, 1, 2, 3], [1], instead_of={(1,): (0,)}), pieces, title="<i>\x07")
    assert get_texts(tree) == ["</text><b>", "&amp;]]>", r"\x00\x1b\n", r"\ufffe\ud800\u202e", "&amp;]]>"]
    assert get_texts(tree, "token faint") == [r"<i>\x07"]
    assert "Group 1's penalty displaced: </text><b>" in get_tooltips(tree)
    assert "<bdi>&lt;/text&gt;&lt;b&gt;&amp;amp;]]&gt;" in tree.html and "<i>" not in tree.html
    assert all(line.isprintable() for line in str(tree).splitlines())


def build_byte_fallback():
    """Build a tokenizer that encodes out-of-vocabulary characters as Llama's does."""
    tokenizer = Tokenizer(models.BPE({f"<0x{byte:02X}>": byte for byte in range(256)}, [], byte_fallback=True))
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer)


def build_byte_level():
    """Build a byte-level tokenizer like GPT-2's."""
    tokenizer = Tokenizer(
        models.BPE({byte: n for n, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, [])
    )
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer)


@pytest.mark.parametrize("build_tokenizer", [build_byte_fallback, build_byte_level])
def test_multi_token_characters_are_not_split(build_output, build_tokenizer):
    tokenizer = build_tokenizer()
    for text in ("今天天气很好", "Привет, мир", "a 🙂🙃 é", "नमस्ते"):
        tokens = tokenizer.encode(text)
        assert "".join(get_texts(draw_tree(build_output(tokens), tokenizer))) == text.replace(" ", "")
    truncated = draw_tree(build_output(tokenizer.encode("很好")[:-1]), tokenizer)
    assert "".join(get_texts(truncated)) == "很\ufffd"


def test_suffix_selects_the_format(build_output, letter_tokenizer, tmp_path):
    tree = draw_tree(build_output([A]), letter_tokenizer)
    tree.save(tmp_path / "tree.SVG")
    tree.save(tmp_path / "tree.html")
    assert ET.parse(tmp_path / "tree.SVG").getroot().tag == "{http://www.w3.org/2000/svg}svg"
    page = (tmp_path / "tree.html").read_text(encoding="utf-8")
    assert page.startswith("<!doctype html>") and tree.svg in page
    with pytest.raises(ValueError, match=r"\.svg or \.html.*tree\.png"):
        tree.save(tmp_path / "tree.png")
    assert not (tmp_path / "tree.png").exists()


def test_notebook_repr_is_an_img_with_a_data_url(build_output, letter_tokenizer):
    tree = draw_tree(build_output([A, B]), letter_tokenizer)
    image = re.fullmatch(r'<img src="data:image/svg\+xml;base64,([^"]+)"[^<>]*>', tree._repr_html_())
    assert base64.b64decode(image[1]).decode() == tree.svg


def test_hypotheses_of_only_one_search_are_flagged(build_output, letter_tokenizer):
    tree = draw_tree(build_output([A, B], [C]), letter_tokenizer, beside=build_output([A, B]))
    assert repr(tree).splitlines() == [
        "Beam search: 1 beam",
        "  −1.000  group 0   ab",
        "Diverse beam search: hamming, λ = 0, 2 beams in 2 groups",
        "  −1.000  group 0   ab",
        "  −2.000  group 1   c  [only in this list]",
    ]
    assert re.findall("<bdi>(.*?)</bdi> <small>only", tree.html) == ["c"]


def test_custom_diversity_is_labelled_with_its_class_name(letter_tokenizer):
    class CustomDiversity(NGramDiversity):
        pass

    output = run_search(START, num_beams=2, diversity=CustomDiversity(), diversity_penalty=0.25)
    assert "CustomDiversity, λ = 0.25, 2 beams in 2 groups" in draw_tree(output, letter_tokenizer).html
    assert pickle.loads(pickle.dumps(output.traces)) == output.traces


@pytest.mark.parametrize(
    ("options", "truncated_count"),
    [
        ({"max_new_tokens": 1}, 2),
        ({"max_new_tokens": 2}, 0),
        ({"max_new_tokens": 2, "forced_eos_token_id": EOS_TOKEN_ID}, 2),
    ],
)
def test_truncated_hypotheses_are_flagged(letter_tokenizer, options, truncated_count):
    tree = draw_tree(run_search(START, num_beams=2, num_return_sequences=2, diversity=1.0, **options), letter_tokenizer)
    assert get_texts(tree, "note faint").count("… truncated") == tree.html.count("<small>truncated") == truncated_count


def test_no_two_groups_share_a_colour(build_output, letter_tokenizer):
    tree = draw_tree(build_output(*([A] * length for length in range(1, 101))), letter_tokenizer)
    colours = dict(re.findall(r"\.(c\d+)\{color:(#\w+)", tree.svg))
    badges = re.findall(r'<g class="(c\d+)"><rect', tree.svg)
    assert len({colours[badge] for badge in badges}) == 100


def test_a_long_row_wraps_and_loses_no_token(build_output, build_stub_tokenizer):
    words = [f" word{number}" for number in range(60)]
    tree = draw_tree(build_output(range(60)), build_stub_tokenizer(*words))
    assert get_texts(tree) == [word.strip() for word in words]
    assert tree.width < 1000 and "↳" in get_texts(tree, "note faint")


def test_a_row_does_not_wrap_for_its_last_word_or_before_its_first(build_output, build_stub_tokenizer):
    words = build_stub_tokenizer(*[f" word{number}" for number in range(10, 50)])
    assert "↳" not in get_texts(draw_tree(build_output(range(16)), words), "note faint")
    root = ET.fromstring(draw_tree(build_output(range(16), [*range(15), *range(20, 30)]), words).svg)
    labels = [text.text for text in root.findall(".//{*}text")]
    assert labels[labels.index("word30") + 1] == "↳"


def test_row_too_indented_to_wrap_continues_in_a_subtree(build_output, build_stub_tokenizer):
    words = [f" word{number}" for number in range(21)]
    tree = draw_tree(build_output(range(20), [*range(12), 20]), build_stub_tokenizer(*words))
    fork_index = get_texts(tree).index("word20")
    assert get_texts(tree)[:fork_index] + get_texts(tree)[fork_index + 1 :] == [word.strip() for word in words[:20]]
    assert 12 < fork_index < 20 and get_texts(tree, "note faint")[:2] == ["→ A", "A →"]


def test_legend_lists_exactly_the_symbols_in_use(build_output, build_stub_tokenizer, letter_tokenizer):
    assert get_texts(draw_tree(build_output([A]), letter_tokenizer), "note symbol") == []
    words = build_stub_tokenizer(*[f" word{number}" for number in range(21)], " ")
    output = build_output(range(20), [*range(12), 21], [20] * 30, instead_of={(20, 20): (1, 2)})
    output.traces[0].cut = {(20,) * 30}
    assert get_texts(draw_tree(output, words), "note symbol") == ["…", "␣", "↳", "→ A", "… truncated"]


def test_errors_name_the_argument(letter_tokenizer):
    traced, untraced = run_search(START, num_beams=2), run_search(START, num_beams=2, output_trace=False)
    with pytest.raises(ValueError, match=r"`output` has no trace.*output_trace=True"):
        draw_tree(traced.sequences, letter_tokenizer)
    with pytest.raises(ValueError, match="`beside` has no trace"):
        draw_tree(traced, letter_tokenizer, beside=untraced)
    with pytest.raises(ValueError, match=r"`index`.*\(1\), but is 1"):
        draw_tree(traced, letter_tokenizer, 1)
