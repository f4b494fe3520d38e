"""Revisions, CUDA graph flags, TrOCR, and a `Checkpoint` around the caller's own model."""

import logging
import shutil

import huggingface_hub.constants
import peft
import pytest
import torch
import transformers

from dbs_hf.checkpoint import Checkpoint
from dbs_hf.errors import UsageError
from tests import tiny_checkpoints as tiny
from tests.teacher_forcing import compute_teacher_forced_logprobs

SEARCH = {"num_beams": 2, "max_new_tokens": 3}


def test_revision_selects_the_snapshot_and_the_job_stores_it(checkpoint_paths, run_command, tmp_path, monkeypatch):
    """The repository is an offline Hub cache whose `main` is the chat checkpoint, and whose `v1` is not."""
    repository = tmp_path / "models--test--tiny"
    (repository / "refs").mkdir(parents=True)
    for reference, commit, model_name in ("main", "a" * 40, "chat"), ("v1", "b" * 40, "marian"):
        shutil.copytree(checkpoint_paths[model_name], repository / "snapshots" / commit)
        (repository / "refs" / reference).write_text(commit)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    expected = Checkpoint.load(checkpoint_paths["marian"])("a dog", **SEARCH)
    assert Checkpoint.load("test/tiny", revision="v1")("a dog", **SEARCH) == expected
    assert Checkpoint.load("test/tiny").chat
    arguments = ["a dog", "--model=test/tiny", "--max-new-tokens=2", "--output", tmp_path / "out.jsonl"]
    assert run_command(*arguments, "--revision=v1")[0] == 0
    assert 'was started with --revision "v1", not unset' in run_command(*arguments)[2]
    with pytest.raises(UsageError, match="is a directory"):
        Checkpoint.load(checkpoint_paths["gpt2"], revision="v1")


def test_flags_reach_enable(generate_records, monkeypatch):
    settings = []

    def record_settings(self, requests, **options):
        settings.append((self.model.dbs_cuda_graphs, self.model.dbs_quantization))
        return [[] for _ in requests]

    monkeypatch.setattr(Checkpoint, "run_requests", record_settings)
    generate_records("gpt2", "a dog")
    generate_records("gpt2", "a dog", "--no-cuda-graphs", "--quantization=int8")
    assert settings == [(True, None), (False, "int8")]


def test_peft_model_is_enabled_and_scored_with_its_adapter(checkpoint_paths):
    torch.manual_seed(0)
    base = transformers.AutoModelForCausalLM.from_pretrained(checkpoint_paths["gpt2"])
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, fan_in_fan_out=True)
    model = peft.get_peft_model(base, config).eval()
    checkpoint = Checkpoint(model, transformers.AutoTokenizer.from_pretrained(checkpoint_paths["gpt2"]))
    batch = checkpoint.encode(["a dog"])
    for candidate in checkpoint.generate(batch, diversity="hamming", **SEARCH)[0]:
        expected = compute_teacher_forced_logprobs(model, {}, batch["input_ids"][0].tolist(), list(candidate.tokens))
        assert candidate.log_probability == pytest.approx(expected.sum().item(), abs=1e-4)
    assert checkpoint("a dog", **SEARCH) != Checkpoint.load(checkpoint_paths["gpt2"])("a dog", **SEARCH)


def test_trocr_loads_without_a_warning_and_decodes_with_a_cache(
    checkpoint_paths, images, tmp_path, caplog, monkeypatch
):
    """As in Microsoft's checkpoints, the encoder's pooler has no stored weights and `use_cache` is false."""
    path = shutil.copytree(checkpoint_paths["vit-gpt2"], tmp_path / "trocr")
    sizes = {"d_model": 16, "decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 16}
    torch.manual_seed(0)
    model = transformers.VisionEncoderDecoderModel(
        encoder=transformers.ViTModel(transformers.ViTConfig(**tiny.VISION), add_pooling_layer=False),
        decoder=transformers.TrOCRForCausalLM(
            transformers.TrOCRConfig(vocab_size=257, use_cache=False, init_std=0.5, **sizes)
        ),
    )
    model.generation_config = transformers.GenerationConfig.from_pretrained(path, use_cache=False)
    model.save_pretrained(path)
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    with caplog.at_level(logging.WARNING, "transformers"):
        checkpoint = Checkpoint.load(path)
    assert "pooler" not in caplog.text

    lengths = []
    checkpoint.model.decoder.get_input_embeddings().register_forward_pre_hook(
        lambda _, x: lengths.append(x[0].shape[-1])
    )
    cached = checkpoint(images=images, **SEARCH)
    assert set(lengths) == {1}
    expected = checkpoint(images=images, use_cache=False, **SEARCH)
    assert cached == [[pytest.approx(each, abs=1e-4) for each in nbest] for nbest in expected]
