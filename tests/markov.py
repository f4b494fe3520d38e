"""A Transformers model that is a table of probabilities, so that expected results can be computed by hand."""

import torch
from transformers import GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutput

import dbs_hf
from tests.teacher_forcing import get_generated_tokens


class MarkovConfig(PreTrainedConfig):
    model_type = "markov"


class MarkovModel(PreTrainedModel, GenerationMixin):
    config_class = MarkovConfig

    def __init__(self, table):
        super().__init__(MarkovConfig(vocab_size=len(table), num_hidden_layers=1))
        self.table = torch.nn.Parameter(torch.as_tensor(table, dtype=torch.float32).log())
        self.batch_sizes = []

    def forward(self, input_ids, attention_mask=None, **kwargs):
        self.batch_sizes.append(len(input_ids))
        return CausalLMOutput(logits=self.table[input_ids])


def build_markov_model(table):
    """Row t of `table` gives the probabilities after token t. Token 0 ends a sequence and pads it."""
    model = MarkovModel(table).eval()
    model.generation_config.update(eos_token_id=0, pad_token_id=0, use_cache=False)
    return dbs_hf.enable(model)


def generate_hypotheses(model, start, **options):
    """Search from the token `start`, and return a list of (tokens, score, group)."""
    prompt = torch.tensor(start).view(-1, 1)
    options = {"num_return_sequences": options.get("num_beams"), "max_new_tokens": 4} | options
    output = model.generate(prompt, attention_mask=torch.ones_like(prompt), return_dict_in_generate=True, **options)
    tokens = [tuple(tokens) for _, tokens in get_generated_tokens(output)]
    return list(zip(tokens, output.sequences_scores.tolist(), output.group_ids.tolist(), strict=True))
