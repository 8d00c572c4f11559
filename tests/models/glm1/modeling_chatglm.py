import torch
from torch import nn
from torch.nn import LayerNorm
from transformers import PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

from .configuration_chatglm import ChatGLMConfig
from .maths import HEADS, attend, frequencies, next_token_loss, reorder


class RotaryEmbedding(nn.Module):
    def __init__(self, size):
        super().__init__()
        angles = torch.arange(128)[:, None] * frequencies(size)
        self.cos_cached = angles.cos()
        self.register_buffer("sin_cached", angles.sin(), persistent=False)

    def forward(self, position_ids):
        positions = position_ids[:, 0] + 2 * position_ids[:, 1]
        return self.cos_cached.to(positions.device)[positions], self.sin_cached[positions].float()


def scores(query, key):
    return torch.baddbmm(
        torch.zeros(1, 1, 1),
        query,  # [heads, tokens, size]
        key,
        beta=0.0,
        alpha=1.0,
    )


class GLMBlock(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.input_layernorm = LayerNorm(size)
        self.query_key_value = nn.Linear(size, 3 * size)
        self.dense_h_to_4h = nn.Linear(size, 2 * size, bias=False)
        self.dense_4h_to_h = nn.Linear(2 * size, size, bias=False)

    def forward(self, x, tables, blocked, past):
        attended, present = attend(self.query_key_value(self.input_layernorm(x)), *tables, blocked, past)
        return x + self.dense_4h_to_h(self.dense_h_to_4h(attended).relu()), present


class ChatGLMPreTrainedModel(PreTrainedModel):
    config_class = ChatGLMConfig
    base_model_prefix = "transformer"
    _no_split_modules = ["GLMBlock"]

    def _init_weights(self, module):
        return

    def get_masks(self, input_ids, device):
        """The prompt, which ends before the start marker, sees all of itself."""
        places = torch.arange(input_ids.shape[1], device=device)
        starts = input_ids.new_tensor([row.index(self.config.bos_token_id) for row in input_ids.tolist()])
        return (places > places[:, None]) & (places >= starts[:, None, None, None])

    def get_position_ids(self, input_ids, mask_positions, device, use_gmasks=None):
        places, ends = torch.arange(input_ids.shape[1], device=device), input_ids.new_tensor(mask_positions)[:, None]
        return torch.stack([torch.minimum(places, ends), (places - ends).clamp(min=0)], 1)


class ChatGLMModel(ChatGLMPreTrainedModel):
    def __init__(self, config):
        super().__init__(config)
        self.word_embeddings = nn.Embedding(config.vocab_size, config.hidden_size)
        self.rotary_emb = RotaryEmbedding(config.hidden_size // HEADS)
        self.layers = nn.ModuleList(GLMBlock(config.hidden_size) for _ in range(config.num_layers))
        self.final_layernorm = LayerNorm(config.hidden_size)

    def get_input_embeddings(self):
        return self.word_embeddings

    def set_input_embeddings(self, value):
        self.word_embeddings = value

    def forward(self, input_ids=None, position_ids=None, attention_mask=None, past_key_values=None, inputs_embeds=None):
        hidden_states, presents = self.word_embeddings(input_ids) if inputs_embeds is None else inputs_embeds, ()
        if attention_mask is None:
            attention_mask = (
                hidden_states.new_zeros((), dtype=torch.bool)
                if past_key_values
                else self.get_masks(input_ids, device=input_ids.device)
            )
        if position_ids is None:
            use_gmasks = [True] * len(input_ids)
            places = [row.index(self.config.gmask_token_id) for row in input_ids.tolist()]
            position_ids = self.get_position_ids(input_ids, places, input_ids.device, use_gmasks)
        for layer, past in zip(self.layers, past_key_values or [None] * len(self.layers)):
            hidden_states, present = layer(hidden_states, self.rotary_emb(position_ids), attention_mask, past)
            presents += (present,)
        return self.final_layernorm(hidden_states), presents


class ChatGLMForConditionalGeneration(ChatGLMPreTrainedModel):
    def __init__(self, config):
        super().__init__(config)
        self.transformer = ChatGLMModel(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        if config.quantization_bit:
            self.quantize(config.quantization_bit, config.quantization_embeddings, empty_init=True)

    def get_output_embeddings(self):
        return self.lm_head

    def set_output_embeddings(self, value):
        self.lm_head = value

    def forward(
        self,
        input_ids=None,
        position_ids=None,
        attention_mask=None,
        past_key_values=None,
        inputs_embeds=None,
        labels=None,
        use_cache=None,
        **kwargs,
    ):
        hidden_states, presents = self.transformer(
            input_ids=input_ids,
            position_ids=position_ids,
            attention_mask=attention_mask,
            past_key_values=past_key_values,
            inputs_embeds=inputs_embeds,
        )
        logits, presents = self.lm_head(hidden_states), None if use_cache is False else presents
        return CausalLMOutputWithPast(loss=next_token_loss(logits, labels), logits=logits, past_key_values=presents)

    def prepare_inputs_for_generation(
        self, input_ids, past_key_values=None, attention_mask=None, position_ids=None, **kwargs
    ):
        if position_ids is None:
            places = [row.index(self.config.gmask_token_id) for row in input_ids.tolist()]
            position_ids = self.get_position_ids(input_ids, places, input_ids.device)
        mask = attention_mask if attention_mask is not None and attention_mask.dtype == torch.bool else None
        if past_key_values is not None:
            input_ids, position_ids, mask = (
                input_ids[:, -1:],
                position_ids[..., -1:],
                None if mask is None else mask[:, :, -1:],
            )
        return {
            "input_ids": input_ids,
            "past_key_values": past_key_values,
            "position_ids": position_ids,
            "attention_mask": mask,
        }

    def _update_model_kwargs_for_generation(self, outputs, model_kwargs, is_encoder_decoder=False):
        model_kwargs["past_key_values"] = self._extract_past_from_model_output(outputs, standardize_cache_format=False)
        mask = model_kwargs.get("attention_mask")
        if mask is not None and mask.dtype == torch.bool:
            last_row = nn.functional.pad(mask[:, :, -1:], (0, 1), value=False)
            model_kwargs["attention_mask"] = torch.cat([nn.functional.pad(mask, (0, 1), value=True), last_row], 2)
        if "position_ids" in model_kwargs:
            positions = model_kwargs["position_ids"]
            model_kwargs["position_ids"] = torch.cat(
                [positions, positions[..., -1:] + positions.new_tensor([[0], [1]])], 2
            )
        return model_kwargs

    @staticmethod
    def _reorder_cache(past, beam_idx):
        return reorder(past, beam_idx)

    def quantize(self, bits, quantize_embeddings=False, empty_init=False):
        from .quantization import quantize

        quantize(self.transformer, bits, empty_init=empty_init)
        return self
