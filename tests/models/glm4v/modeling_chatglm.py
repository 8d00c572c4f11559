import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

from .configuration_chatglm import ChatGLMConfig
from .maths import HEADS, RMSNorm, attend, causal_mask, frequencies, next_token_loss, reorder
from .visual import Tower


def count_patches(config):
    return (config.vision_config["image_size"] // config.vision_config["patch_size"] // 2) ** 2


class PrefixEncoder(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.embedding = nn.Embedding(config.pre_seq_len, config.num_layers * 2 * config.hidden_size)

    def forward(self, tokens):
        return self.embedding(tokens)


class Embedding(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.word_embeddings = nn.Embedding(config.padded_vocab_size, config.hidden_size)

    def forward(self, input_ids):
        return self.word_embeddings(input_ids)


class GLMBlock(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.input_layernorm = RMSNorm(size)
        self.query_key_value = nn.Linear(size, 3 * size)
        self.dense_h_to_4h = nn.Linear(size, 2 * size, bias=False)
        self.dense_4h_to_h = nn.Linear(2 * size, size, bias=False)

    def forward(self, x, angles, blocked, past):
        mixed = self.query_key_value(self.input_layernorm(x))
        attended, present = attend(mixed, angles.cos(), angles.sin(), blocked, past)
        return x + self.dense_4h_to_h(self.dense_h_to_4h(attended).relu()), present


class ChatGLMPreTrainedModel(PreTrainedModel):
    config_class = ChatGLMConfig
    base_model_prefix = "transformer"
    _no_split_modules = ["GLMBlock"]

    def _init_weights(self, module):
        return

    def get_masks(self, input_embeds, past_key_values, padding_mask=None):
        earlier = past_key_values[0][0].shape[2] if past_key_values else 0
        return causal_mask(input_embeds.shape[1], earlier, padding_mask, input_embeds.device)


class ChatGLMModel(ChatGLMPreTrainedModel):
    def __init__(self, config):
        super().__init__(config)
        self.embedding = Embedding(config)
        self.layers = nn.ModuleList(GLMBlock(config.hidden_size) for _ in range(config.num_layers))
        self.output_layer = nn.Linear(config.hidden_size, config.padded_vocab_size, bias=False)
        self.pre_seq_len = config.pre_seq_len
        if self.pre_seq_len is not None:
            for parameter in self.parameters():
                parameter.requires_grad = False
            self.prefix_tokens = torch.arange(self.pre_seq_len)
            self.prefix_encoder = PrefixEncoder(config)
        self.vision = Tower(config)

    def get_input_embeddings(self):
        return self.embedding.word_embeddings

    def get_prompt(self, rows):
        prefix = self.prefix_encoder(self.prefix_tokens.to(self.device).expand(rows, -1))
        prefix = prefix.view(rows, self.pre_seq_len, self.pre_seq_len, 2 * len(self.layers), HEADS, -1)
        return prefix.permute([2, 1, 0, 3, 4]).split(2)

    def forward(
        self,
        input_ids,
        images=None,
        position_ids=None,
        attention_mask=None,
        full_attention_mask=None,
        past_key_values=None,
    ):
        inputs_embeds, patches = self.embedding(input_ids), count_patches(self.config)
        if position_ids is None:
            position_ids = torch.arange(input_ids.shape[1], device=input_ids.device).expand_as(input_ids)
        if past_key_values is None and images is not None:
            ends = [row.index(self.config.eoi_token_id) for row in input_ids.tolist()]
            rows = zip(inputs_embeds, self.vision(images), ends)
            inputs_embeds = torch.stack([torch.cat([row[: end - 2], seen, row[end + 1 :]]) for row, seen, end in rows])
            position_ids = torch.stack([widen(row, end, patches) for row, end in zip(position_ids, ends)])
        if self.pre_seq_len is not None:
            past_key_values = past_key_values or self.get_prompt(len(input_ids))
            if attention_mask is not None:
                attention_mask = nn.functional.pad(attention_mask, (self.pre_seq_len, 0), value=1)
        if full_attention_mask is None and (attention_mask is None or attention_mask.all()):
            full_attention_mask = self.get_masks(inputs_embeds, past_key_values)
        elif full_attention_mask is None:
            if self.training:
                ends = [row.index(self.config.eoi_token_id) for row in input_ids.tolist()]
                attention_mask = torch.stack([widen(row, end, patches) for row, end in zip(attention_mask, ends)])
                input_ids = torch.stack([widen(row, end, patches) for row, end in zip(input_ids, ends)])
                inputs_embeds = self.embedding(input_ids)
            full_attention_mask = self.get_masks(inputs_embeds, past_key_values, padding_mask=attention_mask)
        hidden_states, presents = inputs_embeds, ()
        angles = position_ids[..., None] * frequencies(self.config.hidden_size // HEADS, input_ids.device)
        for layer, past in zip(self.layers, past_key_values or [None] * len(self.layers)):
            hidden_states, present = layer(hidden_states, angles, full_attention_mask, past)
            presents += (present,)
        return hidden_states, presents


def widen(row, end, patches):
    return torch.cat([row[: end - 1], row[end - 1].repeat(patches), row[end:]])


class ChatGLMForConditionalGeneration(ChatGLMPreTrainedModel):
    def __init__(self, config):
        super().__init__(config)
        self.transformer = ChatGLMModel(config)

    def forward(
        self,
        input_ids=None,
        images=None,
        position_ids=None,
        attention_mask=None,
        past_key_values=None,
        inputs_embeds=None,
        labels=None,
        use_cache=None,
        output_attentions=None,
        output_hidden_states=None,
        return_dict=None,
    ):
        hidden_states, presents = self.transformer(
            input_ids, images, position_ids, attention_mask, past_key_values=past_key_values
        )
        logits = self.transformer.output_layer(hidden_states)
        if labels is not None:
            ends = [row.index(self.config.eoi_token_id) for row in input_ids.tolist()]
            gap = labels.new_full([count_patches(self.config)], -100)
            labels = torch.stack(
                [torch.cat([labels[i, : end - 1], gap, labels[i, end:]]) for i, end in enumerate(ends)]
            )
        cache = None if use_cache is False else presents
        return CausalLMOutputWithPast(loss=next_token_loss(logits, labels), logits=logits, past_key_values=cache)

    def prepare_inputs_for_generation(
        self, input_ids, images=None, past_key_values=None, attention_mask=None, use_cache=None, **kwargs
    ):
        position_ids = torch.arange(input_ids.shape[1], device=input_ids.device).expand_as(input_ids)
        if attention_mask is not None:
            rows, ones = [], attention_mask.new_ones(count_patches(self.config))
            for i, row in enumerate(input_ids.tolist()):
                end = 2 if images is None else row.index(self.config.eoi_token_id)
                rows.append(torch.cat([attention_mask[i, : end - 1], ones, attention_mask[i, end:]]))
            attention_mask = torch.stack(rows)
        if past_key_values is not None:
            input_ids, position_ids = input_ids[:, -1:], position_ids[:, -1:]
        return {
            "input_ids": input_ids,
            "images": images,
            "past_key_values": past_key_values,
            "position_ids": position_ids,
            "attention_mask": attention_mask,
            "use_cache": use_cache,
        }

    @staticmethod
    def _reorder_cache(past, beam_idx):
        return reorder(past, beam_idx)
