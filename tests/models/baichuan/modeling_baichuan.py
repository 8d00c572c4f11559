from pathlib import Path

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

from .configuration_baichuan import BaichuanConfig
from .maths import HEADS, RMSNorm, attend, causal_mask, frequencies, next_token_loss, reorder


class BaichuanLayer(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.input_layernorm = RMSNorm(size)
        self.W_pack = nn.Linear(size, 3 * size, bias=False)
        self.gate_proj = nn.Linear(size, 2 * size, bias=False)
        self.down_proj = nn.Linear(2 * size, size, bias=False)

    def forward(self, x, angles, blocked, past):
        attended, present = attend(self.W_pack(self.input_layernorm(x)), angles.cos(), angles.sin(), blocked, past)
        return x + self.down_proj(self.gate_proj(attended).relu()), present


class NormHead(nn.Module):
    def __init__(self, size, rows):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(rows, size))

    def forward(self, x):
        return x @ nn.functional.normalize(self.weight).T


class BaichuanPreTrainedModel(PreTrainedModel):
    config_class = BaichuanConfig
    supports_gradient_checkpointing = True
    _no_split_modules = ["BaichuanLayer"]

    def _init_weights(self, module):
        if isinstance(module, (nn.Linear, nn.Embedding)) and module.weight.is_floating_point():
            module.weight.data.normal_(std=0.02)

    def _set_gradient_checkpointing(self, module, value=False):
        if isinstance(module, BaichuanForCausalLM):
            module.gradient_checkpointing = value


class BaichuanForCausalLM(BaichuanPreTrainedModel):
    def __init__(self, config):
        super().__init__(config)
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(BaichuanLayer(config.hidden_size) for _ in range(config.num_hidden_layers))
        self.lm_head = NormHead(config.hidden_size, config.vocab_size)
        self.gradient_checkpointing = False
        if hasattr(config, "quantization_config") and config.quantization_config["load_in_4bit"]:
            from .quantizer import quantize_offline

            quantize_offline(self)
        self.post_init()

    @classmethod
    def from_pretrained(cls, path, *args, config=None, **kwargs):
        if not hasattr(config, "quantization_config"):
            return super().from_pretrained(path, *args, config=config, **kwargs)
        from .quantizer import init_model_weight_int4

        return init_model_weight_int4(config, cls(config), torch.load(Path(path, "pytorch_model.bin"))).eval()

    def get_input_embeddings(self):
        return self.embed_tokens

    def set_input_embeddings(self, value):
        self.embed_tokens = value

    def get_output_embeddings(self):
        return self.lm_head

    def set_output_embeddings(self, value):
        self.lm_head = value

    def forward(
        self,
        input_ids=None,
        attention_mask=None,
        past_key_values=None,
        inputs_embeds=None,
        labels=None,
        use_cache=None,
        **kwargs,
    ):
        hidden_states, presents = self.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds, ()
        length, device = hidden_states.shape[1], hidden_states.device
        blocked = causal_mask(length, past_key_values[0][0].shape[2] if past_key_values else 0, attention_mask, device)
        positions = torch.arange(blocked.shape[-1], device=device)[None, -length:]
        angles = positions[..., None] * frequencies(self.config.hidden_size // HEADS, device)
        for layer, past in zip(self.layers, past_key_values or [None] * len(self.layers)):
            if self.gradient_checkpointing and self.training:
                hidden_states, _ = torch.utils.checkpoint.checkpoint(
                    layer, hidden_states, angles, blocked, past, use_reentrant=True
                )
            else:
                hidden_states, present = layer(hidden_states, angles, blocked, past)
                presents += (present,)
        logits, presents = self.lm_head(hidden_states), presents if use_cache else None
        return CausalLMOutputWithPast(loss=next_token_loss(logits, labels), logits=logits, past_key_values=presents)

    def prepare_inputs_for_generation(
        self, input_ids, past_key_values=None, attention_mask=None, use_cache=None, **kwargs
    ):
        input_ids = input_ids[:, -1:] if past_key_values else input_ids
        return {
            "input_ids": input_ids,
            "past_key_values": past_key_values,
            "attention_mask": attention_mask,
            "use_cache": use_cache,
        }

    @staticmethod
    def _reorder_cache(past, beam_idx):
        return reorder(past, beam_idx)

    def quantize(self, bits):
        from .quantizer import quantize_online

        return quantize_online(self, bits)
