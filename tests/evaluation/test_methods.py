"""Compare each method with a reference search that runs the model on one prefix at a time."""

import math
from dataclasses import replace
from functools import cache

import pytest
import torch

from dbs_hf import HammingDiversity
from dbs_hf.checkpoint import Checkpoint
from dbs_hf.evaluation.data import Example
from dbs_hf.evaluation.methods.encoder_cache import cache_encoder_outputs
from dbs_hf.evaluation.methods.language_model import NGramModel
from dbs_hf.evaluation.methods.searches import SEARCH_FUNCTIONS, SearchInputs
from dbs_hf.evaluation.methods.spec import KIND_DEFAULTS, SHARED_DEFAULTS
from tests.tiny_checkpoints import SENTENCES

EXAMPLES = [Example("1", ("a dog", "a dog runs"), text=SENTENCES[0]), Example("2", ("two cats",), text="red sofa")]
NUM_BEAMS, MAX_NEW_TOKENS, EOS_TOKEN_ID = 3, 5, 0


@pytest.fixture(scope="module")
def inputs(marian_directory):
    checkpoint = Checkpoint.load(marian_directory, "cpu")
    checkpoint.model.generation_config.update(forced_eos_token_id=None, bad_words_ids=None)
    with torch.no_grad():
        checkpoint.model.final_logits_bias[0, EOS_TOKEN_ID] = 1.5  # so that sequences end at several lengths
        checkpoint.model.final_logits_bias[0, checkpoint.tokenizer.pad_token_id] = -100
    batch = checkpoint.encode([example.text for example in EXAMPLES])
    return SearchInputs(
        checkpoint, batch, EXAMPLES, lambda order: NGramModel(checkpoint.target_tokens(SENTENCES), order)
    )


@pytest.fixture(scope="module")
def get_next_logprobs(inputs):
    checkpoint = inputs.checkpoint

    @cache
    @torch.no_grad()
    def compute_logprobs(text, prefix):
        start = checkpoint.model.config.decoder_start_token_id
        output = checkpoint.model(**checkpoint.encode([text]), decoder_input_ids=torch.tensor([[start, *prefix]]))
        return output.logits[0, -1].log_softmax(-1)

    return compute_logprobs


def run_search(inputs, kind, **options):
    defaults = (
        SHARED_DEFAULTS | KIND_DEFAULTS.get(kind, {}) | {"num_beams": NUM_BEAMS, "max_new_tokens": MAX_NEW_TOKENS}
    )
    return SEARCH_FUNCTIONS[kind](inputs, **defaults | options)


def run_reference_search(step, num_beams):
    """Beam search on the scores `step(prefix)`, up to the length limit. Return token ids, best first."""
    beams, finished = [(0.0, ())], []
    for _ in range(MAX_NEW_TOKENS):
        candidates = [(s + x, (*prefix, t)) for s, prefix in beams for t, x in enumerate(step(prefix).tolist())]
        candidates.sort(reverse=True)
        finished += [candidate for candidate in candidates[:num_beams] if candidate[1][-1] == EOS_TOKEN_ID]
        beams = [candidate for candidate in candidates if candidate[1][-1] != EOS_TOKEN_ID][:num_beams]
    return [tokens for _, tokens in sorted(finished + beams, reverse=True)[:num_beams]]


def compute_teacher_forced_score(get_next_logprobs, text, tokens):
    return sum(get_next_logprobs(text, tokens[:position])[token].item() for position, token in enumerate(tokens))


@pytest.mark.parametrize("length_penalty", [0.0, 1.0])
@pytest.mark.parametrize("kind", ["greedy", "beam", "dbs", "sibling", "mmi", "divmbest", "nucleus"])
def test_lists_are_ranked_by_model_score(inputs, get_next_logprobs, kind, length_penalty):
    for example, n_best in zip(EXAMPLES, run_search(inputs, kind, length_penalty=length_penalty), strict=True):
        assert len(n_best) == (1 if kind == "greedy" else NUM_BEAMS)
        expected = [
            compute_teacher_forced_score(get_next_logprobs, example.text, candidate.tokens) for candidate in n_best
        ]
        assert [candidate.log_probability for candidate in n_best] == pytest.approx(expected, abs=1e-3)
        ranked = [(kind != "dbs" or bool(c.text), c.score) for c in n_best]  # dbs ranks a blank text last
        assert ranked == sorted(ranked, reverse=True)


def test_greedy_selects_the_argmax(inputs, get_next_logprobs):
    for example, [candidate] in zip(EXAMPLES, run_search(inputs, "greedy"), strict=True):
        tokens = candidate.tokens
        assert tokens == tuple(get_next_logprobs(example.text, tokens[:n]).argmax().item() for n in range(len(tokens)))


@pytest.mark.parametrize("kind", ["sibling", "mmi"])
def test_rescored_searches_match_the_reference(inputs, get_next_logprobs, kind):
    language_model = inputs.get_language_model(3)

    def compute_rescored(text, prefix):
        scores = get_next_logprobs(text, prefix)
        if kind == "sibling":
            return scores - 4 * scores.argsort(descending=True).argsort()
        return scores - 4 * language_model.compute_logprobs(prefix, len(scores)) if len(prefix) < 2 else scores

    lists = run_search(inputs, kind, num_beams=8, strength=4, **{"first_tokens": 2} if kind == "mmi" else {})
    expected = [set(run_reference_search(lambda prefix, e=e: compute_rescored(e.text, prefix), 8)) for e in EXAMPLES]
    assert [{c.tokens for c in n_best} for n_best in lists] == expected
    assert expected != [{c.tokens for c in n_best} for n_best in run_search(inputs, "beam", num_beams=8)]


def test_divmbest_penalizes_each_inputs_previous_solutions(inputs, get_next_logprobs):
    for example, n_best in zip(EXAMPLES, run_search(inputs, "divmbest", strength=3, width=2), strict=True):
        solutions = []
        for _ in range(NUM_BEAMS):
            processor = HammingDiversity().against(
                [[t for t in tokens if t != EOS_TOKEN_ID] for tokens in solutions], 3, 0
            )

            def compute_step_scores(prefix, processor=processor, text=example.text):
                return processor(torch.tensor([prefix], dtype=torch.long), get_next_logprobs(text, prefix)[None])[0]

            solutions.append(run_reference_search(compute_step_scores, 2)[0])
        assert [c.tokens for c in sorted(n_best, key=lambda c: c.group)] == solutions


def test_nucleus_samples_follow_the_truncated_distribution(inputs, get_next_logprobs):
    torch.manual_seed(0)
    n_best = run_search(inputs, "nucleus", num_beams=400, top_p=0.6, max_new_tokens=1)[0]
    probabilities, tokens = get_next_logprobs(EXAMPLES[0].text, ()).exp().sort(descending=True)
    size = int((probabilities.cumsum(0) < 0.6).sum()) + 1
    frequencies = [sum(c.tokens == (token,) for c in n_best) / 400 for token in tokens[:size].tolist()]
    assert sum(frequencies) == pytest.approx(1)
    assert frequencies == pytest.approx((probabilities[:size] / probabilities[:size].sum()).tolist(), abs=0.08)


def test_references_get_teacher_forced_scores(inputs, get_next_logprobs):
    for example, n_best in zip(
        EXAMPLES, SEARCH_FUNCTIONS["reference"](inputs, references=5, length_penalty=0.0), strict=True
    ):
        encoded = inputs.checkpoint.tokenizer(text_target=list(example.references))["input_ids"]
        expected = [compute_teacher_forced_score(get_next_logprobs, example.text, tuple(tokens)) for tokens in encoded]
        assert {c.text: c.score for c in n_best} == pytest.approx(
            dict(zip(example.references, expected, strict=True)), 1e-4
        )


def test_references_start_with_the_forced_bos_token(inputs, get_next_logprobs):
    lists = SEARCH_FUNCTIONS["reference"](replace(inputs, forced_bos_token_id=5), references=1, length_penalty=0.0)
    for example, [candidate] in zip(EXAMPLES, lists, strict=True):
        tokens = (5, *inputs.checkpoint.tokenizer(text_target=example.references[0])["input_ids"])
        forced_logprob = get_next_logprobs(example.text, ())[5].item()  # a forced token has log-probability 0
        assert candidate.score == pytest.approx(
            compute_teacher_forced_score(get_next_logprobs, example.text, tokens) - forced_logprob, 1e-4
        )


def test_witten_bell_matches_a_worked_example():
    model = NGramModel([[0, 1], [0, 2], [0, 1]], order=2)
    unigram = [(count + 3 / 4) / (6 + 3) for count in (3, 2, 1, 0)]  # 6 tokens of 3 types, in a vocabulary of 4
    after_zero = [(count + 2 * p) / (3 + 2) for count, p in zip((0, 2, 1, 0), unigram, strict=True)]
    assert model.compute_logprobs([2, 0], 4).exp().tolist() == pytest.approx(after_zero)
    assert model.compute_logprobs([3], 4).exp().tolist() == pytest.approx(unigram)
    assert model.compute_logprobs([], 4)[0].item() == pytest.approx(math.log((3 + unigram[0]) / (3 + 1)))


def test_encoder_runs_once_and_its_time_counts_once_per_method(inputs):
    model, calls = inputs.checkpoint.model, []
    expected = [run_search(inputs, kind) for kind in ("beam", "dbs")]
    with model.get_encoder().layers[0].register_forward_hook(lambda *_: calls.append(1)):
        with cache_encoder_outputs(model) as saved_seconds:
            assert [run_search(inputs, kind) for kind in ("beam", "dbs")] == expected
            assert saved_seconds == {0: 0}
            saved_seconds.clear()
            run_search(inputs, "divmbest")  # several cache hits
        assert (len(calls), list(saved_seconds)) == (1, [0])
        assert saved_seconds[0] > 0
        run_search(inputs, "beam")
    assert len(calls) == 2


def test_search_width_keeps_the_list_size(inputs):
    wide = run_search(inputs, "beam", num_beams=8)
    narrow = run_search(inputs, "dbs", search_width=8, num_beam_groups=1, unique_sequences=False)
    assert [[c.tokens for c in n_best] for n_best in narrow] == [
        [c.tokens for c in n_best[:NUM_BEAMS]] for n_best in wide
    ]


def test_auto_search_width_matches_generate(inputs):
    options = {
        "diversity": "auto",
        "num_return_sequences": NUM_BEAMS,
        "max_new_tokens": MAX_NEW_TOKENS,
        "length_penalty": 0,
    }
    expected = [[c["text"] for c in n_best] for n_best in inputs.checkpoint([e.text for e in EXAMPLES], **options)]
    wide, narrow = (run_search(inputs, "dbs", diversity="auto", search_width=width) for width in ("auto", None))
    assert [[c.text for c in n_best] for n_best in wide] == expected != [[c.text for c in n_best] for n_best in narrow]
    with pytest.raises(ValueError, match="needs diversity: auto"):
        run_search(inputs, "dbs", search_width="auto")


def test_shared_num_beam_groups_does_not_affect_the_baseline(inputs):
    assert run_search(inputs, "beam", num_beam_groups=NUM_BEAMS) == run_search(inputs, "beam")
