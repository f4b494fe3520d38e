"""The benchmark's contenders and workloads."""

from dataclasses import dataclass, field
from typing import Any, Literal

DBS, DBS_INT8, DBS_FLOAT32 = "dbs_hf", "dbs_hf-int8", "dbs_hf-float32"
#: Group and standard beam search of Transformers 4.56.2, and standard beam search of the installed Transformers.
OLD_GROUP, OLD_PLAIN, PLAIN = "old", "old-plain", "plain"
CT2, CT2_INT8 = "ctranslate2", "ctranslate2-int8"
DBS_CONTENDERS = (DBS, DBS_INT8, DBS_FLOAT32)
CONTENDERS = (*DBS_CONTENDERS, OLD_GROUP, OLD_PLAIN, PLAIN, CT2, CT2_INT8)
#: The variant that generates one token. Subtracting its time leaves the time of the decode steps.
PREFILL = "prefill"
#: All other models have random weights.
HUB_CHECKPOINTS = {
    "t5-small": "google-t5/t5-small",
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "distilgpt2": "distilbert/distilgpt2",
    "smolvlm": "HuggingFaceTB/SmolVLM-256M-Instruct",
    "whisper-tiny": "openai/whisper-tiny",
}


@dataclass(frozen=True)
class Workload:
    name: str
    title: str
    model: str
    num_beams: int
    num_groups: int
    new_tokens: int
    diversity_penalty: float = 0.5
    batch_size: int = 1
    batch_count: int = 1
    sentences_per_text: int = 1
    #: If not 0, each input is this many random tokens.
    prompt_tokens: int = 0
    #: If set, the model is built on the device in this dtype with random weights, and not loaded from a checkpoint.
    build_dtype: str | None = None
    #: Further options of `generate`, for every contender.
    options: dict[str, Any] = field(default_factory=dict)
    #: "auto" lets dbs_hf choose `num_beams`, "trie" constrains the output, and "general" forces the general runner.
    mode: Literal["auto", "trie", "general"] | None = None
    #: The contenders other than dbs_hf at its defaults.
    baselines: tuple[str, ...] = (OLD_GROUP,)
    #: Label → options that dbs_hf is also timed with.
    variants: dict[str, dict[str, Any]] = field(default_factory=dict)
    #: Whether dbs_hf and 4.56.2 get new processes, which the first-call time and the peak memory require.
    cold_start: bool = False

    @property
    def has_random_checkpoint(self) -> bool:
        return self.model not in HUB_CHECKPOINTS and not self.build_dtype


def _define_headline(
    name: str, title: str, model: str, num_beams: int, num_groups: int, new_tokens: int, **fields: Any
) -> Workload:
    return Workload(name, title, model, num_beams, num_groups, new_tokens, cold_start=True, **fields)


def _define_synthetic(
    name: str,
    title: str,
    model: str,
    input_shape: tuple[int, int],
    search_shape: tuple[int, int, int],
    options: dict[str, Any] | None = None,
    **fields: Any,
) -> Workload:
    """Random inputs (batch_size, prompt_tokens), and a search (B, G, new_tokens) that runs to its length limit."""
    (batch_size, prompt_tokens), new_tokens = input_shape, search_shape[2]
    inputs = f"{batch_size} × {prompt_tokens:,} tokens" if prompt_tokens else f"{batch_size} images"
    fields |= {"batch_size": batch_size, "prompt_tokens": prompt_tokens}
    fields["options"] = {"min_new_tokens": new_tokens} | (options or {})
    return Workload(name, f"{title}, {inputs}, {new_tokens} new", model, *search_shape, **fields)


_TEXT_BASELINES = (OLD_GROUP, CT2, CT2_INT8, DBS_INT8)
TEXT_WORKLOADS = [
    _define_headline("t5", "t5-small, one at a time", "t5-small", 20, 20, 80, batch_count=4, baselines=_TEXT_BASELINES),
    _define_headline(
        "t5-batch", "t5-small, batch of 8", "t5-small", 20, 20, 80, batch_size=8, baselines=_TEXT_BASELINES
    ),
    _define_headline(
        "t5-narrow", "t5-small, one at a time", "t5-small", 4, 2, 80, batch_count=8, baselines=_TEXT_BASELINES
    ),
    _define_headline(
        "smollm2",
        "SmolLM2-135M, prompt of 8 sentences, 32 tokens, λ = 1",
        "smollm2",
        12,
        6,
        32,
        diversity_penalty=1.0,
        sentences_per_text=8,
        baselines=(*_TEXT_BASELINES, DBS_FLOAT32),
    ),
    _define_headline(
        "distilgpt2",
        "distilgpt2, short prompt, 48 tokens, λ = 1",
        "distilgpt2",
        12,
        6,
        48,
        diversity_penalty=1.0,
        batch_count=2,
        options={"min_new_tokens": 48},  # standard beam search would stop after fewer than half as many
        baselines=_TEXT_BASELINES,
    ),
]
HEADLINE_WORKLOADS = [
    *TEXT_WORKLOADS,
    _define_headline("blip", "BLIP base (random weights), one image, 20 tokens", "blip", 20, 20, 20),
    _define_headline("vit-gpt2", "ViT-GPT2 (random weights), one image, 20 tokens", "vit-gpt2", 20, 20, 20),
    _define_headline("marian", "Marian (random weights), batch of 8, 30 tokens", "marian", 20, 20, 30, batch_size=8),
    _define_headline("smolvlm", "SmolVLM-256M, one unsplit image, 20 tokens", "smolvlm", 20, 20, 20),
    _define_synthetic("gemma", "Gemma-3-270M (random weights)", "gemma-270m", (1, 600), (8, 8, 32), cold_start=True),
    _define_synthetic("nllb", "NLLB, 6 + 6 layers (random weights)", "nllb-6", (2, 120), (12, 12, 30), cold_start=True),
]

_BFLOAT16_FIELDS: dict[str, Any] = {"baselines": (OLD_GROUP, DBS_FLOAT32), "cold_start": True}
#: The shortest job and the largest model. Neither counts in a geometric mean.
EXTREME_WORKLOADS = [
    Workload("short", "SmolLM2-135M, 3 tokens", "smollm2", 4, 4, 3, batch_count=4, **_BFLOAT16_FIELDS),
    _define_synthetic("llama-1b", "Llama-3.2-1B (random weights)", "llama-1b", (1, 16), (4, 4, 12), **_BFLOAT16_FIELDS),
]

_OPTION_VARIANTS: dict[str, dict[str, Any]] = {
    **{f'`diversity="{name}"`': {"diversity": name} for name in ("auto", "ngram", "cumulative", "embedding")},
    '`group_schedule="staggered"`': {"group_schedule": "staggered"},
    "`unique_sequences=False`": {"unique_sequences": False},
    "`DBS_HF_KERNELS=pytorch`": {"environment": {"DBS_HF_KERNELS": "pytorch"}},
}


def _define_plain(name: str, title: str, model: str, num_beams: int, new_tokens: int, **fields: Any) -> Workload:
    return Workload(name, title, model, num_beams, num_beams, new_tokens, baselines=(PLAIN,), **fields)


_NO_REPEAT = {"no_repeat_ngram_size": 2, "repetition_penalty": 1.2}
_SAMPLING = {"do_sample": True, "top_p": 0.9}
_WHISPER = {"min_new_tokens": 24, "language": "en", "num_return_sequences": 1}
OPTIONS_WORKLOAD = _define_plain(
    "options", "t5-small, 30 tokens", "t5-small", 20, 30, options={"min_new_tokens": 30}, variants=_OPTION_VARIANTS
)
#: Compared with the installed Transformers. Workloads of one model are adjacent, so that it is loaded once.
PLAIN_WORKLOADS = [
    OPTIONS_WORKLOAD,
    _define_plain("beams-200", "t5-small", "t5-small", 200, 80),
    _define_plain("no-repeat", "t5-small, n-gram ban and repetition penalty", "t5-small", 12, 80, options=_NO_REPEAT),
    _define_plain("general", "t5-small on the general model runner", "t5-small", 12, 80, mode="general"),
    _define_plain("long", "distilgpt2, 250 tokens", "distilgpt2", 6, 250, options={"min_new_tokens": 250}),
    _define_plain("sampling", "distilgpt2, sampling with `top_p=0.9`", "distilgpt2", 12, 32, options=_SAMPLING),
    _define_plain("smollm2-narrow", "SmolLM2-135M (bfloat16), 32 tokens", "smollm2", 4, 32),
    _define_plain("whisper", "whisper-tiny, 24 tokens", "whisper-tiny", 5, 24, options=_WHISPER),
]

AUTO_WORKLOADS = [
    Workload("auto-t5-5", "t5-small", "t5-small", 5, 5, 80, batch_count=2, mode="auto"),
    Workload("auto-t5-20", "t5-small", "t5-small", 20, 20, 80, batch_count=2, mode="auto"),
    Workload("auto-smollm2-5", "SmolLM2-135M, 32 tokens", "smollm2", 5, 5, 32, mode="auto"),
]

TRIE_WORKLOAD = Workload(
    "trie",
    "distilgpt2, a 100-token prompt, 100 plain beams, 50,000 three-token ids",
    "distilgpt2",
    100,
    1,
    4,
    prompt_tokens=100,
    mode="trie",
    variants={"`allowed_sequences`": {"prefix_allowed_tokens_fn": None, "use_trie": True}},
)

_EVENT_FIELDS = {name: {"type": "string", "maxLength": 24} for name in ("topic", "place", "date")}
_EVENT_SCHEMA = {"type": "object", "properties": _EVENT_FIELDS, "required": list(_EVENT_FIELDS)}


def _define_constrained(name: str, title: str, model: str, num_beams: int, new_tokens: int, **option: Any) -> Workload:
    variants = {f"`{next(iter(option))}`": option}
    return Workload(name, title, model, num_beams, num_beams, new_tokens, baselines=(), variants=variants)


CONSTRAINT_WORKLOADS = [
    _define_constrained("json-schema", "SmolLM2-135M, up to 48 tokens", "smollm2", 20, 48, json_schema=_EVENT_SCHEMA),
    _define_constrained("phrases", "t5-small, two terms", "t5-small", 5, 80, required_phrases=["municipal", "viaduc"]),
    _define_constrained("hotwords", "t5-small, two names", "t5-small", 5, 80, hotwords=["Pont-Neuf", "Montbéliard"]),
]

#: On a model of negligible cost, so that the search dominates.
SEARCH_WORKLOADS = [
    _define_synthetic(
        f"search-{batch_size}-{num_beams}",
        "Tiny Llama",
        "tiny-llama",
        (batch_size, 8),
        (num_beams, num_beams, 30),
        baselines=(PLAIN,),
        variants={"auto": {"diversity": "auto", "num_beam_groups": None, "diversity_penalty": None}},
    )
    for batch_size, num_beams in ((1, 4), (1, 20), (32, 20), (1, 800))
]


def _define_gpu(
    name: str,
    title: str,
    model: str,
    input_shape: tuple[int, int],
    search_shape: tuple[int, int, int],
    dtype: str,
    **options: Any,
) -> Workload:
    fields: dict[str, Any] = {"build_dtype": dtype, "baselines": (OLD_GROUP, OLD_PLAIN)}
    fields["variants"] = {PREFILL: {"min_new_tokens": 1, "max_new_tokens": 1}}
    return _define_synthetic(f"gpu-{name}", f"{title} in {dtype}", model, input_shape, search_shape, options, **fields)


_PARAPHRASE = {"no_repeat_ngram_size": 2, "repetition_penalty": 10.0}
GPU_WORKLOADS = [
    _define_gpu("marian-one", "Marian", "marian", (1, 28), (20, 20, 30), "float16"),
    _define_gpu("marian-batch", "Marian", "marian", (32, 28), (20, 20, 30), "float16"),
    _define_gpu("t5-paraphrase", "t5-base", "t5-base", (1, 24), (5, 5, 30), "float32", **_PARAPHRASE),
    _define_gpu(
        "bart-summaries", "BART large", "bart-large", (8, 1000), (16, 16, 60), "float16", no_repeat_ngram_size=3
    ),
    _define_gpu("blip-batch", "BLIP base", "blip", (16, 0), (20, 20, 20), "float16"),
    _define_gpu("nllb", "NLLB-600M", "nllb", (8, 30), (8, 4, 30), "float16"),
    _define_gpu("qwen-chat", "Qwen2.5-1.5B", "qwen-1.5b", (1, 200), (8, 8, 96), "bfloat16"),
    _define_gpu("qwen-ids", "Qwen2.5-1.5B", "qwen-1.5b", (16, 300), (50, 10, 4), "bfloat16"),
    _define_gpu("retrieval", "Qwen3-1.7B", "qwen3-1.7b", (1, 1000), (256, 8, 3), "bfloat16"),
    _define_gpu("gemma-chat", "Gemma-3-1B", "gemma-1b", (1, 200), (8, 8, 64), "bfloat16"),
    _define_gpu("llama-chat", "Llama-3-8B", "llama-8b", (1, 512), (12, 6, 64), "bfloat16"),
    _define_gpu("llama-long", "Llama-3-8B", "llama-8b", (2, 4000), (10, 10, 32), "bfloat16"),
]

_OTHER_WORKLOADS = [*PLAIN_WORKLOADS, *AUTO_WORKLOADS, TRIE_WORKLOAD, *CONSTRAINT_WORKLOADS, *SEARCH_WORKLOADS]
CPU_WORKLOADS = [*HEADLINE_WORKLOADS, *EXTREME_WORKLOADS, *_OTHER_WORKLOADS]
SECTIONS = {
    "text": TEXT_WORKLOADS,
    "headline": HEADLINE_WORKLOADS,
    "extremes": EXTREME_WORKLOADS,
    "others": _OTHER_WORKLOADS,
}
WORKLOADS = {workload.name: workload for workload in CPU_WORKLOADS + GPU_WORKLOADS}
