"""`diversity="embedding"` when the model's embedding is not a plain matrix."""

import pytest
import torch

import dbs_hf
from tests.architectures import assert_same_output, build_inputs, build_model, generate_diverse


def assert_uses_matrix(matrix, model, name):
    inputs = build_inputs(name, model)
    output = generate_diverse(model, inputs, diversity="embedding", diversity_penalty=2.0)
    assert_same_output(
        output, generate_diverse(model, inputs, diversity=dbs_hf.EmbeddingDiversity(matrix), diversity_penalty=2.0)
    )
    assert not output.sequences.equal(generate_diverse(model, inputs, diversity=2.0).sequences)


@pytest.mark.parametrize("name", ["Llama", "T5"])
def test_offloaded_embedding_matches_explicit_matrix(name, tmp_path):
    accelerate = pytest.importorskip("accelerate")
    model = build_model(name)
    matrix = model.get_input_embeddings().weight.detach().clone()
    accelerate.disk_offload(model, tmp_path, execution_device="cpu")
    assert model.get_input_embeddings().weight.is_meta
    assert_uses_matrix(matrix, model, name)


def test_torchao_embedding_matches_explicit_matrix():
    quantization = pytest.importorskip("torchao.quantization")
    model = build_model("Llama")
    config = quantization.IntxWeightOnlyConfig(torch.int8, quantization.PerAxis(0))
    quantization.quantize_(model, config, lambda module, _: isinstance(module, torch.nn.Embedding))
    assert_uses_matrix(model.get_input_embeddings().weight.dequantize(), model, "Llama")


@pytest.mark.filterwarnings("ignore:Embedding size")
@pytest.mark.parametrize("class_name", ["Embedding8bit", "EmbeddingNF4"])
def test_bitsandbytes_embedding_matches_explicit_matrix(class_name):
    bitsandbytes = pytest.importorskip("bitsandbytes")
    model = build_model("Llama")
    plain = model.get_input_embeddings()
    quantised = getattr(bitsandbytes.nn, class_name)(*plain.weight.shape)
    quantised.load_state_dict(plain.state_dict())
    model.set_input_embeddings(quantised.to("cpu"))
    assert not quantised.weight.is_floating_point()
    assert_uses_matrix(quantised(torch.arange(40)), model, "Llama")


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_pytorch_quantised_embedding_matches_explicit_matrix():
    quantization = pytest.importorskip("torch.ao.quantization")
    model, config = build_model("Llama"), {torch.nn.Embedding: quantization.float_qparams_weight_only_qconfig}
    quantization.quantize_dynamic(model, config, inplace=True)
    assert_uses_matrix(model.get_input_embeddings()(torch.arange(40)), model, "Llama")


@pytest.mark.skipif(torch.__version__ < "2.7", reason="this PyTorch shards on GPUs only")
def test_sharded_embedding_matches_explicit_matrix():
    from torch.distributed import HashStore, destroy_process_group, init_device_mesh, init_process_group
    from torch.distributed.fsdp import fully_shard

    model = build_model("Llama")
    matrix = model.get_input_embeddings().weight.detach().clone()
    init_process_group("gloo", store=HashStore(), rank=0, world_size=1)
    try:
        fully_shard(model.get_input_embeddings(), mesh=init_device_mesh("cpu", (1,)), reshard_after_forward=True)
        assert hasattr(model.get_input_embeddings().weight, "full_tensor")
        assert_uses_matrix(matrix, model, "Llama")
    finally:
        destroy_process_group()
