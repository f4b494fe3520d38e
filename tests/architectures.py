"""Tiny random models of many architectures, padded inputs for them, and a default search."""

import inspect
from dataclasses import dataclass

import torch
import transformers as hf

import dbs_hf

#: The device of models and inputs. `pytest --device` sets it for tests/runner.
DEVICE = "cpu"
VOCAB_SIZE, PAD, START, EOS_TOKEN_ID, IMAGE = 40, 0, 1, 2, 39
TOKENS = {"vocab_size": VOCAB_SIZE, "pad_token_id": PAD, "bos_token_id": START, "eos_token_id": EOS_TOKEN_ID}
LLAMA = TOKENS | {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 2048,
}
PLAIN = {name: value for name, value in LLAMA.items() if name not in ("num_key_value_heads", "head_dim")}
GPT2 = TOKENS | {"n_embd": 32, "n_layer": 2, "n_head": 4}
BART = TOKENS | {"d_model": 32, "decoder_start_token_id": START, "forced_eos_token_id": None}
BART |= {
    f"{side}_{k}": v
    for side in ("encoder", "decoder")
    for k, v in (("layers", 2), ("attention_heads", 4), ("ffn_dim", 48))
}
T5 = TOKENS | {"d_model": 32, "d_kv": 6, "d_ff": 48, "num_layers": 2, "num_heads": 4, "decoder_start_token_id": PAD}
T5 |= {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 16}
VISION = {"hidden_size": 24, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
VISION |= {"image_size": 16, "patch_size": 4}
WINDOW = {"sliding_window": 4}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 8, "mamba_d_state": 4, "mamba_chunk_size": 8}
GEMMA2 = LLAMA | WINDOW | {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 3.0}
T5_GEMMA = TOKENS | {"encoder": GEMMA2, "decoder": GEMMA2, "attn_implementation": "eager"}
SMOLVLM = {
    "vision_config": VISION,
    "text_config": LLAMA | {"model_type": "llama"},
    "image_token_id": IMAGE,
    "scale_factor": 2,
    "pad_token_id": PAD,
}


@dataclass(frozen=True)
class Architecture:
    model_class: str
    config: dict
    decoder: str
    #: The feature that it exercises, for the table in the docs.
    feature: str = ""
    #: "text", "image", "audio", or a model-specific input format.
    input_type: str = "text"


def shared(model_class, config, feature="", input_type="text"):
    return Architecture(model_class, config, "shared", feature, input_type)


def general(model_class, config, feature="", input_type="text"):
    return Architecture(model_class, config, "general", feature, input_type)


def detect_runner(model_class, config, feature=""):
    """Older releases of Transformers do not use the attention interface in this class."""
    source = inspect.getsource(inspect.getmodule(getattr(hf, model_class)))
    return (shared if "ALL_ATTENTION_FUNCTIONS" in source else general)(model_class, config, feature)


ARCHITECTURES = {
    "Marian": shared("MarianMTModel", BART | {"scale_embedding": True, "activation_function": "swish"}),
    "BART": shared("BartForConditionalGeneration", BART | {"scale_embedding": True}),
    "mBART": shared("MBartForConditionalGeneration", BART | {"scale_embedding": True}),
    "Pegasus": shared("PegasusForConditionalGeneration", BART | {"scale_embedding": True}),
    "T5": shared("T5ForConditionalGeneration", T5, "relative position bias"),
    "Flan-T5": shared(
        "T5ForConditionalGeneration",
        T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False},
        "gated feed-forward",
    ),
    "mT5": shared("MT5ForConditionalGeneration", T5, "relative position bias"),
    "Whisper": shared(
        "WhisperForConditionalGeneration",
        BART | {"num_mel_bins": 8, "max_source_positions": 10, "begin_suppress_tokens": None, "scale_embedding": True},
        "audio",
        "audio",
    ),
    "Moonshine": shared(
        "MoonshineForConditionalGeneration",
        TOKENS
        | {"hidden_size": 32, "intermediate_size": 48, "partial_rotary_factor": 0.5}
        | {f"{side}_num_hidden_layers": 2 for side in ("encoder", "decoder")}
        | {f"{side}_num_attention_heads": 4 for side in ("encoder", "decoder")},
        "padded audio, whose mask the encoder shortens",
        "waveform",
    ),
    "Speech2Text": shared(
        "Speech2TextForConditionalGeneration",
        BART | {"input_feat_per_channel": 8, "conv_channels": 16},
        "padded audio, whose mask the decoder shortens",
        "spectrogram",
    ),
    "BLIP": shared(
        "BlipForConditionalGeneration",
        {"text_config": PLAIN | {"sep_token_id": EOS_TOKEN_ID}, "vision_config": VISION},
        "image",
        "blip",
    ),
    "ViT-GPT2": shared(
        "VisionEncoderDecoderModel",
        {
            "encoder": VISION | {"model_type": "vit", "hidden_size": 32},
            "decoder": GPT2 | {"model_type": "gpt2", "add_cross_attention": True},
            "decoder_start_token_id": START,
        },
        "image",
        "image",
    ),
    "GPT-2": shared("GPT2LMHeadModel", GPT2 | {"scale_attn_by_inverse_layer_idx": True}),
    "Llama": shared("LlamaForCausalLM", LLAMA | {"attention_bias": True}, "grouped queries"),
    "Llama, YaRN": shared(
        "LlamaForCausalLM",
        LLAMA
        | {
            "rope_parameters": {
                "rope_type": "yarn",
                "factor": 4.0,
                "rope_theta": 100.0,
                "original_max_position_embeddings": 512,
            }
        },
        "scaled rotary positions",
    ),
    "Mistral": shared("MistralForCausalLM", LLAMA, "window longer than the output"),
    "Mixtral": shared("MixtralForCausalLM", LLAMA | {"num_local_experts": 4}, "mixture of experts"),
    "Qwen2": shared("Qwen2ForCausalLM", LLAMA),
    "Qwen3": shared("Qwen3ForCausalLM", LLAMA, "query and key norms"),
    "Qwen3-MoE": shared("Qwen3MoeForCausalLM", LLAMA | EXPERTS | {"num_experts": 4}, "mixture of experts"),
    "Idefics3": shared("Idefics3ForConditionalGeneration", SMOLVLM, "image; the class of SmolVLM", "smolvlm"),
    "SmolVLM2": shared("SmolVLMForConditionalGeneration", SMOLVLM, "image", "smolvlm"),
    "BLIP-2, T5": shared(
        "Blip2ForConditionalGeneration",
        {
            "vision_config": VISION,
            "qformer_config": PLAIN | {"encoder_hidden_size": 24},
            "text_config": T5 | {"model_type": "t5"},
            "num_query_tokens": 4,
            "image_token_index": IMAGE,
        },
        "image",
        "blip2",
    ),
    "BLIP-2, OPT": shared(
        "Blip2ForConditionalGeneration",
        {
            "vision_config": VISION,
            "qformer_config": PLAIN | {"encoder_hidden_size": 24},
            "text_config": PLAIN | {"model_type": "opt", "ffn_dim": 48},
            "num_query_tokens": 4,
            "image_token_index": IMAGE,
        },
        "image",
        "blip2",
    ),
    "Mistral, short window": shared("MistralForCausalLM", LLAMA | WINDOW, "window shorter than the output"),
    "Qwen2, short window": shared(
        "Qwen2ForCausalLM",
        LLAMA | WINDOW | {"use_sliding_window": True, "max_window_layers": 1},
        "window shorter than the output",
    ),
    "Llama, dynamic positions": shared(
        "LlamaForCausalLM",
        LLAMA | {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 100.0}},
        "rotary positions that follow the length",
    ),
    "Gemma 2": shared(
        "Gemma2ForCausalLM",
        GEMMA2 | {"attn_implementation": "eager"},
        "soft caps, short window",
    ),
    "Gemma 3": shared("Gemma3ForCausalLM", LLAMA | WINDOW, "short window"),
    "GPT-OSS": shared(
        "GptOssForCausalLM",
        LLAMA | WINDOW | {"num_local_experts": 4, "num_experts_per_tok": 2},
        "attention sinks, experts",
    ),
    "Gemma 3n": shared(
        "Gemma3nForCausalLM",
        LLAMA
        | WINDOW
        | {
            "num_hidden_layers": 4,
            "num_kv_shared_layers": 2,
            "layer_types": ["sliding_attention", "full_attention"] * 2,
        }
        | {"vocab_size_per_layer_input": VOCAB_SIZE, "hidden_size_per_layer_input": 4, "laurel_rank": 4}
        | {"activation_sparsity_pattern": [0.0] * 4},
        "layers that reuse keys",
    ),
    "Gemma 4": shared(
        "Gemma4ForCausalLM",
        LLAMA
        | WINDOW
        | {"layer_types": ["sliding_attention", "full_attention"], "global_head_dim": 16}
        | {"vocab_size_per_layer_input": VOCAB_SIZE, "hidden_size_per_layer_input": 4},
        "heads of two widths",
    ),
    "Llama 4": shared(
        "Llama4ForCausalLM",
        LLAMA
        | {"attention_chunk_size": 4, "no_rope_layers": [1, 0]}
        | {"intermediate_size_mlp": 48, "num_local_experts": 2},
        "chunked attention",
    ),
    "DeepSeek-V3": shared(
        "DeepseekV3ForCausalLM",
        PLAIN
        | {"num_key_value_heads": 4, "kv_lora_rank": 8, "q_lora_rank": 8, "first_k_dense_replace": 2}
        | {"qk_rope_head_dim": 4, "qk_nope_head_dim": 6, "v_head_dim": 8},
        "compressed keys, values of another width",
    ),
    "T5Gemma": shared("T5GemmaForConditionalGeneration", T5_GEMMA, "soft caps in cross-attention, short window"),
    "T5Gemma 2": shared(
        "T5Gemma2ForConditionalGeneration",
        {
            "encoder": {"text_config": LLAMA | WINDOW, "vision_config": VISION, "mm_tokens_per_image": 4},
            "decoder": LLAMA | WINDOW | {"layer_types": ["sliding_attention", "full_attention"]},
        },
        "self- and cross-attention in one",
    ),
    "UMT5": shared("UMT5ForConditionalGeneration", T5, "a position bias in each layer"),
    "Qwen3.5": shared(
        "Qwen3_5ForCausalLM",
        LLAMA
        | {"layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 4, "linear_value_head_dim": 4}
        | {"linear_num_key_heads": 2, "linear_num_value_heads": 4},
        "hybrid",
    ),
    "Falcon-H1": shared("FalconH1ForCausalLM", LLAMA | MAMBA | {"mamba_d_ssm": 64}, "hybrid within each layer"),
    "BLOOM": general("BloomForCausalLM", TOKENS | {"hidden_size": 32, "n_layer": 2, "n_head": 4}, "ALiBi"),
    "MPT": general("MptForCausalLM", TOKENS | {"d_model": 32, "n_layers": 2, "n_heads": 4, "use_cache": True}, "ALiBi"),
    "Falcon": detect_runner("FalconForCausalLM", PLAIN, "one key head"),
    "GPT-NeoX": shared("GPTNeoXForCausalLM", PLAIN, "partial rotary positions"),
    "GPT-J": detect_runner("GPTJForCausalLM", GPT2 | {"rotary_dim": 4}),
    "OPT": shared("OPTForCausalLM", PLAIN | {"ffn_dim": 48}),
    "Phi-3": shared("Phi3ForCausalLM", LLAMA),
    "OLMo 2": shared("Olmo2ForCausalLM", LLAMA),
    "Mamba": general("MambaForCausalLM", PLAIN | {"state_size": 4}, "recurrent"),
    "Mamba-2": general(
        "Mamba2ForCausalLM",
        PLAIN | {"state_size": 4, "num_heads": 8, "head_dim": 8, "n_groups": 1, "chunk_size": 8},
        "recurrent",
    ),
    "RWKV": general("RwkvForCausalLM", PLAIN, "recurrent, state that cannot be reordered", "unpadded"),
    "RecurrentGemma": general(
        "RecurrentGemmaForCausalLM",
        LLAMA | {"num_hidden_layers": 3, "lru_width": 32},
        "recurrent and attention layers",
        "unpadded",
    ),
    "Jamba": shared(
        "JambaForCausalLM",
        LLAMA | {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 4, "use_mamba_kernels": False},
        "hybrid, experts",
    ),
    "Bamba": shared("BambaForCausalLM", LLAMA | MAMBA | {"attn_layer_indices": [1]}, "hybrid"),
    "LFM2": shared(
        "Lfm2ForCausalLM", LLAMA | {"layer_types": ["conv", "full_attention"]}, "convolution and attention layers"
    ),
    "M2M-100, NLLB": shared("M2M100ForConditionalGeneration", BART),
    "LongT5": shared("LongT5ForConditionalGeneration", T5),
    "LLaVA": shared(
        "LlavaForConditionalGeneration",
        {
            "vision_config": VISION | {"model_type": "clip_vision_model", "patch_size": 8},
            "text_config": LLAMA | {"model_type": "llama"},
            "image_token_index": IMAGE,
            "vision_feature_layer": -1,
        },
        "image",
        "llava",
    ),
    "Qwen2-VL": shared(
        "Qwen2VLForConditionalGeneration",
        {
            "vision_config": {"depth": 1, "embed_dim": 16, "hidden_size": 32, "num_heads": 2, "patch_size": 2},
            "text_config": LLAMA
            | {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}},
            "image_token_id": IMAGE,
            "vision_start_token_id": 38,
        },
        "image, multi-axis positions",
        "qwen-vl",
    ),
}


def build_model(name, enabled=True, **overrides):
    """Build the model with weights large enough that attention and positions matter, and random norms and biases."""
    architecture = ARCHITECTURES[name]
    model_class = getattr(hf, architecture.model_class)
    torch.manual_seed(0)
    settings = {key: dict(value) if isinstance(value, dict) else value for key, value in architecture.config.items()}
    model = model_class(model_class.config_class(**settings | overrides)).eval()
    for weight_name, weight in model.state_dict().items():
        if weight.is_floating_point() and "embed_positions" not in weight_name:
            weight.normal_(0, 0.2) if weight.ndim > 1 else weight.add_(torch.randn_like(weight) * 0.2)
    model.generation_config.update(pad_token_id=PAD, eos_token_id=EOS_TOKEN_ID)
    if architecture.input_type in (
        "smolvlm",
        "blip2",
        "llava",
        "qwen-vl",
    ):  # teacher forcing would read this token as an image
        getattr(model, "language_model", model).generation_config.suppress_tokens = [IMAGE]
    if architecture.input_type == "spectrogram":  # teacher forcing gives padding no position
        model.generation_config.suppress_tokens = [PAD]
    return (dbs_hf.enable(model) if enabled else model).to(DEVICE)


def build_inputs(name, model, length=6):
    """Three different inputs, of different lengths where the model allows it."""
    return {key: value.to(DEVICE) for key, value in _build_cpu_inputs(name, model, length).items()}


def _build_cpu_inputs(name, model, length):
    input_type = ARCHITECTURES[name].input_type
    generator = torch.Generator().manual_seed(1)
    ids = torch.randint(3, 38, (3, length), generator=generator)
    images = torch.randn(3, 3, 16, 16, generator=generator)
    extra = {}
    if input_type in ("image", "blip"):
        return {"pixel_values": images}
    if input_type == "audio":
        return {"input_features": torch.randn(3, 8, 20, generator=generator)}
    if input_type in ("waveform", "spectrogram"):
        name, shape = ("input_values", (3, 4000)) if input_type == "waveform" else ("input_features", (3, 40, 8))
        mask = torch.arange(shape[1]) < shape[1] * torch.tensor([[0.5], [1], [0.8]])
        return {name: torch.randn(shape, generator=generator), "attention_mask": mask.long()}
    if input_type != "text" and input_type != "unpadded":
        ids = torch.cat((ids[:, :3], torch.tensor([[38] + [IMAGE] * 4] * 3), ids[:, 3:]), dim=1)
        extra = {"pixel_values": images[:, None] if input_type == "smolvlm" else images}
    if input_type == "qwen-vl":
        extra = {
            "pixel_values": torch.randn(48, 24, generator=generator),
            "image_grid_thw": torch.tensor([[1, 4, 4]] * 3),
        }
        extra["mm_token_type_ids"] = (ids == IMAGE).int()
    mask = torch.ones_like(ids)
    if input_type != "unpadded":
        mask[0, :2] = mask[2, :1] = 0
        mask = mask.flip(1) if model.config.is_encoder_decoder else mask
    return {"input_ids": ids * mask, "attention_mask": mask} | extra


def generate_diverse(model, inputs, **options):
    """A search with five beams in three groups, all returned."""
    defaults = {"num_beams": 5, "num_beam_groups": 3, "max_new_tokens": 8, "return_dict_in_generate": True}
    options = defaults | options
    return model.generate(**inputs, **{"num_return_sequences": options["num_beams"]} | options)


def assert_same_output(output, expected):
    assert output.sequences.tolist() == expected.sequences.tolist()
    assert output.group_ids.tolist() == expected.group_ids.tolist()
    torch.testing.assert_close(output.sequences_scores, expected.sequences_scores, atol=1e-4, rtol=0)
