"""A SentencePiece-style tokenizer for the 40 tokens of the models in tests/architectures.py."""

from itertools import product

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tests.architectures import EOS_TOKEN_ID
from tests.teacher_forcing import get_generated_tokens

_PIECES = ["▁", *"abcde01,.-", *("▁" + letter for letter in "abcde"), *map("".join, product("abc", repeat=2))]
_PIECES += ["▁ab", "▁abc", "▁ba", "▁de", "de", "ed", "01", "a.", "▁1", "▁ca", "dd", "▁e."]


def build_tokenizer():
    special = ["<pad>", "<unk>"]
    special.insert(EOS_TOKEN_ID, "</s>")
    backend = Tokenizer(models.Unigram([(piece, -1.0) for piece in special + _PIECES], special.index("<unk>")))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    return PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", eos_token="</s>", unk_token="<unk>")


def decode_lists(tokenizer, output, batch_size):
    """Each input's texts, without the padding rows."""
    texts = [tokenizer.decode(tokens, skip_special_tokens=True) for _, tokens in get_generated_tokens(output)]
    is_finite, count = output.sequences_scores.isfinite().tolist(), len(texts) // batch_size
    return [[texts[i] for i in range(start, start + count) if is_finite[i]] for start in range(0, len(texts), count)]
