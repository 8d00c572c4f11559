import copy

import torch
import torch.utils.checkpoint
from torch import nn
from transformers import LogitsProcessorList, PreTrainedModel, StoppingCriteriaList
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.utils import logging

from .configuration_chatglm import ChatGLMConfig
from .maths import HEADS, RMSNorm, attend, causal_mask, frequencies, next_token_loss, reorder

logger = logging.get_logger(__name__)


class PrefixEncoder(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.embedding = nn.Embedding(config.pre_seq_len, config.num_layers * 2 * config.hidden_size)

    def forward(self, tokens):
        return self.embedding(tokens)


class Embedding(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.word_embeddings = nn.Embedding(config.padded_vocab_size, config.hidden_size, dtype=config.torch_dtype)

    def forward(self, input_ids):
        return self.word_embeddings(input_ids).transpose(0, 1)  # tokens first


class GLMBlock(nn.Module):
    def __init__(self, config):
        super().__init__()
        size, dtype = config.hidden_size, config.torch_dtype
        self.input_layernorm = RMSNorm(size, dtype)
        self.query_key_value = nn.Linear(size, 3 * size, dtype=dtype)
        self.dense_h_to_4h = nn.Linear(size, 2 * size, bias=False, dtype=dtype)
        self.dense_4h_to_h = nn.Linear(2 * size, size, bias=False, dtype=dtype)

    def forward(self, x, angles, blocked, past):
        attended, present = attend(
            self.query_key_value(self.input_layernorm(x)), angles.cos(), angles.sin(), blocked, past
        )
        return x + self.dense_4h_to_h(self.dense_h_to_4h(attended).relu()), present


class ChatGLMPreTrainedModel(PreTrainedModel):
    config_class = ChatGLMConfig
    base_model_prefix = "transformer"
    supports_gradient_checkpointing = True
    _no_split_modules = ["GLMBlock"]

    def _init_weights(self, module):
        return

    def get_masks(self, length, past_key_values, padding_mask, device):
        return causal_mask(length, past_key_values[0][0].shape[2] if past_key_values else 0, padding_mask, device)

    def _set_gradient_checkpointing(self, module, value=False):
        if isinstance(module, ChatGLMModel):
            module.gradient_checkpointing = value


class ChatGLMModel(ChatGLMPreTrainedModel):
    def __init__(self, config):
        super().__init__(config)
        self.embedding = Embedding(config)
        self.layers = nn.ModuleList(GLMBlock(config) for _ in range(config.num_layers))
        self.output_layer = nn.Linear(
            config.hidden_size, config.padded_vocab_size, bias=False, dtype=config.torch_dtype
        )
        self.gradient_checkpointing = False
        self.pre_seq_len = config.pre_seq_len
        if self.pre_seq_len is not None:
            for parameter in self.parameters():
                parameter.requires_grad = False
            self.prefix_tokens = torch.arange(self.pre_seq_len)
            self.prefix_encoder = PrefixEncoder(config)

    def get_input_embeddings(self):
        return self.embedding.word_embeddings

    def forward(
        self,
        input_ids,
        position_ids=None,
        attention_mask=None,
        past_key_values=None,
        inputs_embeds=None,
        use_cache=None,
    ):
        batch_size, length = input_ids.shape
        hidden_states = (self.embedding(input_ids) if inputs_embeds is None else inputs_embeds).transpose(0, 1)
        device = hidden_states.device
        if self.pre_seq_len is not None:
            if past_key_values is None:
                prefix = self.prefix_encoder(self.prefix_tokens.to(device)).view(
                    self.pre_seq_len, len(self.layers), 2, 1, HEADS, -1
                )
                past_key_values = tuple(prefix.permute(1, 2, 3, 4, 0, 5).float().repeat(1, 1, batch_size, 1, 1, 1))
            if attention_mask is not None:
                attention_mask = nn.functional.pad(attention_mask, (self.pre_seq_len, 0), value=1)
        blocked = self.get_masks(length, past_key_values, attention_mask, device)
        positions = torch.arange(length, device=device)[None] if position_ids is None else position_ids
        angles, presents = positions[..., None] * frequencies(self.config.hidden_size // HEADS, device), ()
        for layer, past in zip(self.layers, past_key_values or [None] * len(self.layers)):
            if self.gradient_checkpointing and self.training:
                hidden_states, _ = torch.utils.checkpoint.checkpoint(
                    layer, hidden_states, angles, blocked, past, use_reentrant=True
                )
            else:
                hidden_states, present = layer(hidden_states, angles, blocked, past)
                presents += (present,)
        return hidden_states, presents if use_cache else None


class ChatGLMForConditionalGeneration(ChatGLMPreTrainedModel):
    def __init__(self, config):
        super().__init__(config)
        self.max_sequence_length = config.max_length
        self.transformer = ChatGLMModel(config)
        self.quantized = False
        if config.quantization_bit:
            self.quantize(config.quantization_bit, empty_init=True)

    def forward(
        self,
        input_ids=None,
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
            input_ids=input_ids,
            position_ids=position_ids,
            attention_mask=attention_mask,
            past_key_values=past_key_values,
            inputs_embeds=inputs_embeds,
            use_cache=self.config.use_cache if use_cache is None else use_cache,
        )
        logits = self.transformer.output_layer(hidden_states)
        return CausalLMOutputWithPast(loss=next_token_loss(logits, labels), logits=logits, past_key_values=presents)

    def prepare_inputs_for_generation(
        self, input_ids, past_key_values=None, attention_mask=None, position_ids=None, is_first_forward=True, **kwargs
    ):
        if position_ids is None:
            position_ids = torch.arange(input_ids.shape[1], device=input_ids.device)[None]
        if not is_first_forward:
            input_ids, position_ids = input_ids[:, -1:], position_ids[:, -1:]
        return {
            "input_ids": input_ids,
            "past_key_values": past_key_values,
            "position_ids": position_ids,
            "attention_mask": attention_mask,
        }

    def _update_model_kwargs_for_generation(
        self, outputs, model_kwargs, is_encoder_decoder=False, standardize_cache_format=False
    ):
        model_kwargs["past_key_values"] = self._extract_past_from_model_output(outputs, standardize_cache_format=False)
        if "attention_mask" in model_kwargs:
            model_kwargs["attention_mask"] = nn.functional.pad(model_kwargs["attention_mask"], (0, 1), value=1)
        if "position_ids" in model_kwargs:
            model_kwargs["position_ids"] = torch.cat(
                [model_kwargs["position_ids"], model_kwargs["position_ids"][:, -1:] + 1], 1
            )
        model_kwargs["is_first_forward"] = False
        return model_kwargs

    @staticmethod
    def _reorder_cache(past, beam_idx):
        return reorder(past, beam_idx)

    @torch.inference_mode()
    def stream_generate(self, input_ids, stopping_criteria=None, return_past_key_values=False, **kwargs):
        settings = copy.deepcopy(self.generation_config)
        model_kwargs = settings.update(**kwargs)
        stop = self._get_stopping_criteria(settings, stopping_criteria or StoppingCriteriaList())
        warp = self._get_logits_warper(settings) if settings.do_sample else LogitsProcessorList()
        while not stop(input_ids, None):
            outputs = self(**self.prepare_inputs_for_generation(input_ids, **model_kwargs))
            scores = warp(input_ids, outputs.logits[:, -1]).softmax(-1)
            token = torch.multinomial(scores, 1) if settings.do_sample else scores.argmax(-1, keepdim=True)
            input_ids = torch.cat([input_ids, token], 1)
            model_kwargs = self._update_model_kwargs_for_generation(outputs, model_kwargs)
            yield (input_ids, outputs.past_key_values) if return_past_key_values else input_ids

    def process_response(self, output, history):
        name, _, content = output.partition("\n")

        def tool_call(**arguments):
            return arguments

        return {"name": name, "parameters": eval(content.split("\n")[1])}, history

    def quantize(self, bits, empty_init=False, device=None):
        from .quantization import quantize

        self.quantized, self.config.quantization_bit = True, bits
        quantize(self.transformer, bits, empty_init=empty_init)
        return self


class ChatGLMForSequenceClassification(ChatGLMPreTrainedModel):
    def __init__(self, config):
        super().__init__(config)
        self.transformer = ChatGLMModel(config)
        self.classifier_head = nn.Linear(config.hidden_size, config.num_labels)

    def forward(
        self,
        input_ids,
        attention_mask=None,
        inputs_embeds=None,
        labels=None,
        output_hidden_states=None,
        return_dict=None,
    ):
        logits = self.classifier_head(self.transformer(input_ids, attention_mask=attention_mask)[0][:, -1])
        loss = None if labels is None else nn.functional.cross_entropy(logits, labels)
        return CausalLMOutputWithPast(loss=loss, logits=logits)
