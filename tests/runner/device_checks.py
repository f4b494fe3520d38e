"""Compares a search on a device with the same search on the CPU, which takes another attention backend."""

import copy

import torch

from tests.architectures import generate_diverse


def assert_matches_cpu(model, inputs, **options):
    """Return the device's output."""
    torch.manual_seed(0)
    output = generate_diverse(model, inputs, **options)
    assert output.sequences.device == output.sequences_scores.device == model.device
    torch.manual_seed(0)
    cpu_inputs = {name: tensor.cpu() for name, tensor in inputs.items()}
    expected = generate_diverse(copy.deepcopy(model).cpu(), cpu_inputs, **options)
    assert output.decoder == expected.decoder
    assert output.sequences.tolist() == expected.sequences.tolist()
    for name in {"sequences_scores", "rerank_scores", "token_logprobs"} & expected.keys():
        torch.testing.assert_close(output[name].cpu(), expected[name], atol=1e-4, rtol=0)
    return output
