import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

from .configuration_zebra import ZebraConfig
from .maths import HEADS, RMSNorm, attend, causal_mask, frequencies, next_token_loss, reorder


class Stripe(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.norm = RMSNorm(size)
        self.mixer = nn.Linear(size, 3 * size, bias=False)
        self.widen = nn.Linear(size, 2 * size, bias=False)
        self.narrow = nn.Linear(2 * size, size, bias=False)

    def forward(self, x, angles, blocked, past):
        attended, present = attend(self.mixer(self.norm(x)), angles.cos(), angles.sin(), blocked, past)
        return x + self.narrow(self.widen(attended).relu()), present


class ZebraPreTrainedModel(PreTrainedModel):
    config_class = ZebraConfig
    _no_split_modules = ["Stripe"]

    def _init_weights(self, module):
        pass


class ZebraForCausalLM(ZebraPreTrainedModel):
    def __init__(self, config):
        super().__init__(config)
        self.lexicon = nn.Embedding(config.words, config.width)
        self.stripes = nn.ModuleList(Stripe(config.width) for _ in range(config.depth))
        self.readout = nn.Linear(config.width, config.words, bias=False)

    def get_input_embeddings(self):
        return self.lexicon

    def get_output_embeddings(self):
        return self.readout

    def forward(
        self, input_ids=None, attention_mask=None, past_key_values=None, inputs_embeds=None, labels=None, **kwargs
    ):
        x = self.lexicon(input_ids) if inputs_embeds is None else inputs_embeds
        earlier = past_key_values[0][0].shape[2] if past_key_values else 0
        blocked = causal_mask(x.shape[1], earlier, attention_mask, x.device)
        positions = torch.arange(earlier, earlier + x.shape[1], device=x.device)
        angles = positions[None, :, None] * frequencies(x.shape[-1] // HEADS, x.device)
        presents = ()
        for stripe, past in zip(self.stripes, past_key_values or [None] * len(self.stripes)):
            x, present = stripe(x, angles, blocked, past)
            presents += (present,)
        logits = self.readout(x)
        presents = presents if kwargs.get("use_cache") else None
        return CausalLMOutputWithPast(loss=next_token_loss(logits, labels), logits=logits, past_key_values=presents)

    def prepare_inputs_for_generation(
        self, input_ids, past_key_values=None, attention_mask=None, use_cache=None, **kwargs
    ):
        return {
            "input_ids": input_ids[:, -1:] if past_key_values else input_ids,
            "past_key_values": past_key_values,
            "attention_mask": attention_mask,
            "use_cache": use_cache,
        }

    @staticmethod
    def _reorder_cache(past, beam_idx):
        return reorder(past, beam_idx)
