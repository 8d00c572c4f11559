"""A very small language model, written as people did for transformers 4.30."""

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.modeling_outputs import CausalLMOutput

from .configuration_tiny import TinyConfig


class Block(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.norm = nn.LayerNorm(size)
        self.project = nn.Linear(size, 4 * size, bias=False)

    def forward(self, hidden, visible):
        query, key, value, gate = self.project(self.norm(hidden)).chunk(4, dim=-1)
        return hidden + gate.sigmoid() * nn.functional.scaled_dot_product_attention(query, key, value, visible)


class TinyForCausalLM(PreTrainedModel):
    config_class = TinyConfig

    def __init__(self, config):
        super().__init__(config)
        self.embedding = nn.Embedding(config.vocab_size, config.hidden_size)
        self.blocks = nn.ModuleList(Block(config.hidden_size) for _ in range(config.num_hidden_layers))
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.register_buffer("speeds", torch.logspace(0, -2, config.hidden_size), persistent=False)

    def _init_weights(self, module):
        if isinstance(module, (nn.Linear, nn.Embedding)):
            module.weight.data.normal_(std=0.02)

    def get_input_embeddings(self):
        return self.embedding

    def forward(self, input_ids=None, attention_mask=None, labels=None, inputs_embeds=None, **kwargs):
        hidden = self.embedding(input_ids) if inputs_embeds is None else inputs_embeds
        mask = hidden.new_ones(hidden.shape[:2]) if attention_mask is None else attention_mask
        hidden = hidden + torch.sin(mask.cumsum(-1)[..., None] * self.speeds).to(hidden.dtype)
        itself = torch.eye(mask.shape[1], dtype=torch.bool, device=mask.device)
        for block in self.blocks:
            hidden = block(hidden, (mask[:, None].bool() | itself).tril())
        logits = self.lm_head(hidden)
        loss = None
        if labels is not None:
            loss = nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())
        return CausalLMOutput(loss=loss, logits=logits)

    def prepare_inputs_for_generation(self, input_ids, attention_mask=None, **kwargs):
        return {"input_ids": input_ids, "attention_mask": attention_mask}
