"""Teacher forcing: an independent reference for the scores that a search returns."""

import torch


def select_input(inputs, index):
    """Return input `index` as a batch of one, without text padding."""
    count = len(inputs.get("input_ids", next(iter(inputs.values()))))
    selected = {name: value.chunk(count)[index] for name, value in inputs.items()}
    is_audio = "input_values" in selected or "input_features" in selected
    if not is_audio and (mask := selected.pop("attention_mask", None)) is not None:
        selected |= {
            name: selected[name][mask == 1][None]
            for name in ("input_ids", "mm_token_type_ids", "inputs_embeds")
            if name in selected
        }
    return selected


@torch.no_grad()
def compute_teacher_forced_logprobs(model, inputs, prompt, tokens):
    """Return the log-probability of each of `tokens`, from one forward pass with no KV cache and no padding."""
    if model.config.is_encoder_decoder:
        inputs = inputs | {"decoder_input_ids": torch.tensor([prompt + tokens], device=model.device)}
    else:
        ids = torch.tensor(
            [(inputs["input_ids"][0].tolist() if "input_ids" in inputs else prompt) + tokens], device=model.device
        )
        inputs = inputs | {"input_ids": ids}
        if "mm_token_type_ids" in inputs:
            inputs["mm_token_type_ids"] = torch.nn.functional.pad(inputs["mm_token_type_ids"], (0, len(tokens)))
    logits = model(**inputs).logits[0, -len(tokens) - 1 : -1]
    return logits.float().log_softmax(-1)[range(len(tokens)), tokens]


def get_generated_tokens(output):
    """Return (prompt, generated tokens) for each sequence, without trailing padding."""
    start = output.sequences.shape[1] - output.beam_indices.shape[1]
    lengths = (output.beam_indices >= 0).sum(1).tolist()
    return [(row[:start], row[start : start + n]) for row, n in zip(output.sequences.tolist(), lengths, strict=True)]


def assert_true_scores(model, inputs, output, tolerance=1e-4, length_penalty=1.0):
    sequences = get_generated_tokens(output)
    sequences_per_input = len(sequences) // len(inputs.get("input_ids", next(iter(inputs.values()))))
    expected = [
        compute_teacher_forced_logprobs(model, select_input(inputs, index // sequences_per_input), prompt, tokens).sum()
        / len(tokens) ** length_penalty
        for index, (prompt, tokens) in enumerate(sequences)
    ]
    torch.testing.assert_close(output.sequences_scores, torch.stack(expected), atol=tolerance, rtol=0)
