import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.utils import is_torch_fx_available, logging

from .configuration_okapi import OkapiConfig
from .maths import HEADS, RMSNorm, attend, causal_mask, frequencies, next_token_loss, reorder

logger = logging.get_logger(__name__)
CAN_TRACE = is_torch_fx_available()


class Turns(nn.Module):
    def __init__(self, size, stretch):
        super().__init__()
        angles = torch.arange(64)[:, None] * frequencies(size) / stretch
        self.register_buffer("angles", angles.to(torch.get_default_dtype()), persistent=False)

    def forward(self, positions):
        return self.angles[positions].float()


class Block(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.norm = RMSNorm(size)
        self.query_key_value = nn.Linear(size, 3 * size, bias=False)
        self.c_proj = nn.Linear(size, size, bias=False)
        self.register_buffer("gain", torch.tensor(0.5), persistent=False)

    def forward(self, x, angles, blocked, past):
        attended, present = attend(self.query_key_value(self.norm(x)), angles.cos(), angles.sin(), blocked, past)
        return x + self.gain * self.c_proj(attended), present


class OkapiPreTrainedModel(PreTrainedModel):
    config_class = OkapiConfig
    _no_split_modules = ["Block"]

    def _init_weights(self, module):
        if isinstance(module, (nn.Linear, nn.Embedding)):
            module.weight.data.normal_(std=0.02)
        for name, weight in module.named_parameters():
            if name == "c_proj.weight":
                weight.data.normal_(std=0.01)


class OkapiForCausalLM(OkapiPreTrainedModel):
    _tied_weights_keys = ["lm_head.weight"]

    def __init__(self, config):
        super().__init__(config)
        size, stretch = config.hidden_size, 1 if config.rope_scaling is None else config.rope_scaling["factor"]
        self.wte = nn.Embedding(config.vocab_size, size, config.pad_token_id)
        self.turns = Turns(size // HEADS, stretch)
        self.h = nn.ModuleList(Block(size) for _ in range(config.num_hidden_layers))
        self.lm_head = nn.Linear(size, config.vocab_size, bias=False)
        self.post_init()

    def get_input_embeddings(self):
        return self.wte

    def get_output_embeddings(self):
        return self.lm_head

    def forward(
        self,
        input_ids=None,
        attention_mask=None,
        position_ids=None,
        past_key_values=None,
        inputs_embeds=None,
        labels=None,
        use_cache=None,
        output_attentions=None,
        output_hidden_states=None,
        return_dict=None,
    ):
        x = self.wte(input_ids) if inputs_embeds is None else inputs_embeds
        earlier = 0 if past_key_values is None else past_key_values[0][0].shape[2]
        if position_ids is None:
            position_ids = torch.arange(earlier, earlier + x.shape[1], device=x.device)[None]
        blocked, presents = causal_mask(x.shape[1], earlier, attention_mask, x.device), ()
        for index, _ in enumerate(self.get_head_mask(None, len(self.h))):
            past = past_key_values[index] if earlier else None
            x, present = self.h[index](x, self.turns(position_ids), blocked, past)
            presents += (present,)
        logits = self.lm_head(x)
        presents = presents if use_cache else None
        return CausalLMOutputWithPast(loss=next_token_loss(logits, labels), logits=logits, past_key_values=presents)

    def prepare_inputs_for_generation(self, input_ids, past_key_values=None, attention_mask=None, **kwargs):
        new = slice(None) if past_key_values is None else slice(-1, None)
        return {
            **kwargs,
            "input_ids": input_ids[:, new],
            "position_ids": (attention_mask.cumsum(-1) - 1).clamp(min=0)[:, new],
            "past_key_values": past_key_values,
            "attention_mask": attention_mask,
        }

    @staticmethod
    def _reorder_cache(past, beam_idx):
        return reorder(past, beam_idx)

    def chat(self, input_ids, generation_config, stream=False):
        if stream:
            from transformers_stream_generator.main import NewGenerationMixin, StreamGenerationConfig

            self.__class__.generate = NewGenerationMixin.generate
            self.__class__.sample_stream = NewGenerationMixin.sample_stream
            settings = StreamGenerationConfig(**generation_config.to_dict(), do_stream=True)

            def tokens():
                for token in self.generate(input_ids, generation_config=settings):
                    yield token.item()

            return tokens()
        self.__class__.generate = PreTrainedModel.generate
        return self.generate(input_ids, generation_config=generation_config)[0, input_ids.shape[1] :].tolist()
